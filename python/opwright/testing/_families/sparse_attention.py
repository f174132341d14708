"""The rules of DeepSeek-V4's sparse attention."""

import itertools
from functools import partial

import numpy as np
from numpy.random import Generator

from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.indexer import draw_entries
from opwright.testing._golden import Arguments, Results
from opwright.testing._softmax import Tile, allow_roundings, overflowing_scores, scale_of, variances
from opwright.testing._tolerance import Expectations

_TILE_QUERIES = 16  # few, since each may take other keys

# ---- Inputs for `opwright case` ----


def _draw_keys(args: Arguments, random: Generator) -> Results:
    """As an indexer gives them: no key twice, fewer for earlier queries, and then -1."""
    (batch, queries), drawn = args["q"].shape[:2], {}
    later = np.arange(queries)[::-1]  # the tokens after each query
    for part, ratio in ("ori", 1), ("cmp", args["cmp_ratio"]):
        if (name := f"{part}_sparse_indices") in args and f"{part}_kv" in args:
            rows = np.full(batch, args[f"{part}_kv"].shape[1])
            first = args.get(f"leftpad_{part}_kv", 0 * rows)[:, None]
            owned = args.get(f"seqused_{part}_kv", rows)[:, None] - first
            indices = draw_entries(args[name].shape, (owned - later // ratio).clip(0), random)
            drawn[name] = np.where(indices < 0, -1, indices + first[..., None, None])
    return drawn


def _plant_scores(args: Arguments, _: Generator) -> Results:
    return overflowing_scores(args, ["ori_kv", "cmp_kv"], args["softmax_scale"])


# ---- Tolerances ----


def _counted(indices: Array, rows: int) -> Array:
    counts = np.zeros((len(indices), rows + 1))  # -1 goes to the last column
    np.add.at(counts, (np.arange(len(indices))[:, None], indices), 1)
    return counts[:, :-1]


def _times_taken(args: Arguments, b: int, queries: Array) -> Array:
    """How often each of these queries takes each row of `ori_kv`, and then of `cmp_kv`."""

    def given(name: str, default: int) -> int:
        return int(args[name][b]) if name in args else default

    rows, ratio = args["ori_kv"].shape[1], args["cmp_ratio"]
    first, end = given("leftpad_ori_kv", 0), given("seqused_ori_kv", rows)
    later = args["q"].shape[1] - 1 - queries[:, None]
    if "ori_sparse_indices" in args:
        recent = _counted(args["ori_sparse_indices"][b, queries, 0], rows)
    else:
        j, p = np.arange(rows), end - 1 - later
        left, right = (args[f"ori_win_{side}"] for side in ("left", "right"))
        is_near = ((p - j <= left) | (left < 0)) & ((j - p <= right) | (right < 0))
        recent = is_near & (j >= first) & (j < end)
    if "cmp_kv" not in args:
        return recent

    n = args["cmp_kv"].shape[1]
    owned, most = given("seqused_cmp_kv", n), args.get("cmp_topk_length")
    if "cmp_sparse_indices" in args:
        indices = args["cmp_sparse_indices"][b, queries, 0]
        if most is not None:
            indices = np.where(np.arange(indices.shape[1]) < most[b, queries], indices, -1)
        return np.hstack([recent, _counted(indices, n)])
    length = owned * ratio + given("cmp_residual_kv", end - first - owned * ratio)
    complete = (length - later) // ratio if most is None else most[b, queries]
    return np.hstack([recent, np.arange(n) < np.minimum(complete, owned)])


def _summed_variances(args: Arguments, _: Expectations, *, is_eager: bool) -> Results:
    """As for `attention`. A key's gradient has the errors of both its roles."""
    q, out_grad = args["q"], args.get("out_grad")
    (B, Sq, H), rows = q.shape[:3], args["ori_kv"].shape[1]
    kv = np.concatenate([args[name] for name in ("ori_kv", "cmp_kv") if name in args], 1)
    sinks = cast(args.get("sinks", np.full(H, -np.inf)), "float64")
    lse_grad = cast(args.get("softmax_lse_grad", np.zeros((B, 1, Sq, H))), "float64")
    in_out, in_q, in_kv, in_lse, in_sinks = (
        np.zeros(it.shape) for it in (q, q, kv, lse_grad, sinks)
    )
    for b, first in itertools.product(range(B), range(0, Sq, _TILE_QUERIES)):
        queries = np.arange(first, min(first + _TILE_QUERIES, Sq))
        times = _times_taken(args, b, queries)
        used = times.any(0)
        with np.errstate(all="ignore"):
            tile = Tile(
                q[b, queries].swapaxes(0, 1),
                kv[b, used, 0],
                kv[b, used, 0],
                np.log(times[None, :, used], dtype=np.float64),
                sinks,
                None if out_grad is None else out_grad[b, queries].swapaxes(0, 1),
                lse_grad[b, 0, queries].T,
            )
            found = variances(
                tile, scale_of(args["softmax_scale"], q), softcap=0, is_eager=is_eager
            )
        in_out[b, queries], in_lse[b, 0, queries] = found["out"].swapaxes(0, 1), found["lse"].T
        if out_grad is not None:
            in_q[b, queries] = found["q_grad"].swapaxes(0, 1)
            in_kv[b, used, 0] += found["k_grad"] + found["v_grad"]
            in_sinks += found["sinks_grad"]
    sums = {"out": in_out, "softmax_lse": in_lse, "q_grad": in_q, "sinks_grad": in_sinks}
    return sums | {"ori_kv_grad": in_kv[:, :rows], "cmp_kv_grad": in_kv[:, rows:]}


RULES = {
    "sparse_flash_mla": Rules(
        draw_indices=_draw_keys,
        plant_edges=_plant_scores,
        adjust_tolerance=partial(allow_roundings, _summed_variances),
    )
}
