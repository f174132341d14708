"""The rules of attention and its caches."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._softmax import Tile, allow_roundings, overflowing_scores, scale_of, variances
from opwright.testing._tolerance import Expectations

_TILE_QUERIES = 64

# ---- Inputs for `opwright case` ----


def _draw_cache_places(args: Arguments, random: Generator) -> Results:
    """Anywhere from the new tokens alone to a full cache, whose blocks are in no order."""
    batch, tokens = args["k"].shape[:2]
    pages = args["block_table"].shape[1] if "block_table" in args else 1
    capacity = max(pages * args["k_cache"].shape[1], tokens)  # the op refuses a smaller one
    drawn = {"seqused_k": random.integers(tokens, capacity + 1, batch)}
    if "block_table" in args:
        drawn["block_table"] = random.permuted(args["block_table"])
    return drawn


def _capacity(args: Arguments) -> Array | int:
    if "cu_seqlens_k" in args:
        return np.asarray(np.diff(args["cu_seqlens_k"]).clip(0))
    return int(args["k"].shape[1] * (args["block_table"].shape[-1] if "block_table" in args else 1))


def _draw_owned_keys(args: Arguments, random: Generator) -> Results:
    """Up to a third of a sequence's room is unused at each end."""
    room, drawn = _capacity(args), Results()
    for name in (name for name in ("seqused_k", "leftpad_k") if name in args):
        unused = np.ceil(random.random(args[name].shape) * (room // 3))
        drawn[name] = unused if name == "leftpad_k" else room - unused
    return drawn


def _plant_scores(args: Arguments, _: Generator) -> Results:
    return overflowing_scores(args, ["k"], args["scale"])


# ---- Tolerances ----


def _sequences(args: Arguments) -> Iterator[tuple[int, range, range, Array, Array]]:
    """Each sequence's row of q, its queries there and their positions, then the positions of the
    keys that it owns and their places among all rows of k."""
    (B, Sq), size = args["q"].shape[:2], args["k"].shape[1]
    edges = args.get("cu_seqlens_q")
    count = B if edges is None else len(edges) - 1
    ends = args.get("seqused_k", np.broadcast_to(_capacity(args), count))
    for n, end in enumerate(ends):
        owned = np.arange(args["leftpad_k"][n] if "leftpad_k" in args else 0, end)
        if "block_table" in args:
            places = args["block_table"][n, owned // size] * size + owned % size
        else:
            places = owned + (args["cu_seqlens_k"][n] if "cu_seqlens_k" in args else n * size)
        row, tokens = (n, range(Sq)) if edges is None else (0, range(edges[n], edges[n + 1]))
        yield row, tokens, range(end - len(tokens), end), owned, places


def _blocks(args: Arguments) -> Iterator[tuple[int, slice, Array, Array, Array]]:
    """A row of q and a few of its queries; the positions and places of the keys that any of them
    sees; and the bias [H or 1, queries, keys], which hides those that one does not."""
    for row, tokens, positions, owned, places in _sequences(args):
        for first in range(0, len(tokens), _TILE_QUERIES):
            block = tokens[first : first + _TILE_QUERIES]
            queries = slice(block.start, block.stop)
            back = np.array(positions[first : first + _TILE_QUERIES])[:, None] - owned
            sees = ((back >= 0) | (not args["causal"])) & (back < (args["window"] or np.inf))
            used = sees.any(0)
            keys, bias = owned[used], np.where(sees[None, :, used], 0, -np.inf)
            if (mask := args.get("mask")) is not None:
                bias = np.where(mask[row % len(mask), :, queries][..., keys], bias, -np.inf)
            if (given := args.get("bias")) is not None:
                bias = bias + cast(given[row % len(given), :, queries][..., keys], "float64")
            yield row, queries, keys, places[used], bias


def _summed_variances(args: Arguments, expected: Expectations, *, is_eager: bool) -> Results:
    (B, Sq, H, D), (G, Dv) = args["q"].shape, args["v"].shape[2:]
    q, k, v = args["q"].swapaxes(1, 2), args["k"].reshape(-1, G, D), args["v"].reshape(-1, G, Dv)
    sinks = cast(args.get("sinks", np.full(H, -np.inf)), "float64")
    out_grad = args["out_grad"].swapaxes(1, 2) if "out_grad" in args else None
    lse_grad = cast(args.get("lse_grad", np.zeros((B, H, Sq))), "float64")
    scale = scale_of(args["scale"], q)
    sums = {name: np.zeros(it.golden.shape) for name, it in expected.items()}
    for row, queries, keys, places, bias in _blocks(args):
        for group in range(G):
            heads = slice(group * H // G, (group + 1) * H // G)
            at = row, heads, queries
            tile = Tile(
                q[at],
                k[places, group],
                v[places, group],
                bias[heads] if len(bias) > 1 else bias,
                sinks[heads],
                None if out_grad is None else out_grad[at],
                lse_grad[at],
            )
            with np.errstate(all="ignore"):
                found = variances(tile, scale, args["softcap"] or 0, is_eager=is_eager)
            for name in sums.keys() & found.keys():
                total: Array = sums[name]
                part = found[name]
                if name in ("out", "q_grad"):
                    total.swapaxes(1, 2)[at] = part
                elif name in ("k_grad", "v_grad"):
                    total.reshape(-1, *total.shape[2:])[places, group] += part
                elif name == "bias_grad":
                    for head, plane in enumerate(part, heads.start):
                        total[row % len(total), head % total.shape[1], queries][:, keys] += plane
                else:
                    total[at if name == "lse" else heads] += part
    return sums


RULES = {
    "attention": Rules(
        draw_indices=_draw_owned_keys,
        plant_edges=_plant_scores,
        is_forward_only=lambda args: "block_table" in args,
        adjust_tolerance=partial(allow_roundings, _summed_variances),
    ),
    "kv_cache_update": Rules(draw_indices=_draw_cache_places),
}
