"""The rules of the lightning indexer and its loss."""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._softmax import far_scores
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations
from opwright.testing._variance import finite

# A device's score may be off by this share of what it would be if no term cancelled another.
_SCORE_ERROR = 16 * FLOAT32_ROUNDING

# ---- Inputs for `opwright case` ----


def _lengths(args: Arguments, name: str, edges: str) -> Array:
    rows, length = args[name].shape[:2]
    return np.diff(args[edges]).clip(0) if edges in args else np.full(rows, length)


def _draw_lengths(args: Arguments, random: Generator) -> Results:
    """At least half of each sequence is used. Padding lies anywhere among the `positions`."""
    drawn = {}
    for name in "q", "k":
        most = _lengths(args, name, f"cu_seqlens_{name}")
        drawn[f"seqused_{name}"] = random.integers(-(-most // 2), most + 1)
    is_real = random.random(args["q"].shape[:2]) < 0.8
    past = max(args["k"].shape[1] * args["cmp_ratio"] - is_real.shape[1], 0)
    drawn["positions"] = np.where(is_real, past + is_real.cumsum(1) - 1, -1)
    return {name: array for name, array in drawn.items() if name in args}


def draw_entries(shape: tuple[int, ...], seen: Array, random: Generator) -> Array:
    """Indices [B, S, 1, topk] as an indexer gives them, from `seen` entries for each token."""
    indices = np.full((seen.size, shape[-1]), -1)
    for row, count in zip(indices, seen.flat, strict=True):
        row[:count] = random.choice(count, min(count, row.size), replace=False)
    return indices.reshape(shape)


def _draw_causal_entries(args: Arguments, keys: str, name: str, random: Generator) -> Array:
    """A sequence's tokens see more and more of its entries, and the last sees all."""
    lengths = _lengths(args, "q", "cu_seqlens_q"), _lengths(args, keys, "cu_seqlens_k")
    seen = [i * n // S for S, n in zip(*lengths, strict=True) for i in range(1, S + 1)]
    shape = args[name].shape  # if the sequences do not fill it, the op will say so
    return draw_entries(shape, np.resize(np.array(seen, int), shape[:2]), random)


def _draw_loss_inputs(args: Arguments, random: Generator) -> Results:
    """The target sums to less than 1, as it does beside a window."""
    indices = _draw_causal_entries(args, "k", "sparse_indices", random)
    shares = random.exponential(size=indices.shape) * (indices >= 0)
    target = shares / (shares.sum(-1, keepdims=True) + indices.shape[-1] / 2)
    return {"sparse_indices": indices, "attn_softmax_l1_norm": target}


def _plant_zero_targets(args: Arguments, random: Generator) -> Results:
    """0 log 0 is 0."""
    target = args["attn_softmax_l1_norm"]
    return {"attn_softmax_l1_norm": target * (random.random(target.shape) > 1 / 16)}


def _draw_target_inputs(args: Arguments, random: Generator) -> Results:
    name = "cmp_sparse_indices"
    return {name: _draw_causal_entries(args, "cmp_kv", name, random)}


def _plant_far_scores(args: Arguments, _: Generator) -> Results:
    """The lse moves with the scores, so only their difference has an exponential."""
    planted, shifts = far_scores(args, ["cmp_kv"], args["softmax_scale"])
    return planted | {"softmax_lse": args["softmax_lse"] + shifts[:, None]}


# ---- Several right answers ----


def _visible_entries(args: Arguments) -> tuple[Array, Array]:
    """For each token [B, S], its first entry in `k` and how many it sees. The op tells both, if
    each entry scores its place in `k`."""
    (B, S), n = args["q"].shape[:2], args["k"].shape[1]
    ones, places = np.ones((B, S, 1, 1), np.float32), np.arange(n, dtype=np.float32)
    probe = {"q": ones, "k": np.tile(places, (B, 1))[..., None, None], "w": ones[..., 0]}
    best = run_op(
        _schema.find("lightning_indexer"), args | probe | {"topk": 1, "return_value": True}
    )
    last, place = best["sparse_indices"][..., 0, 0], best["sparse_values"][..., 0, 0]
    return np.where(last < 0, 0, place - last).astype(int), last + 1


def _scores(q: Array, k: Array, w: Array) -> tuple[Array, Array]:
    """Those of one token, and how far off a device may be. Each has a value for each row of `k`."""
    q, k, w = (cast(array, "float64") for array in (q, k, w))
    with np.errstate(all="ignore"):
        scores = (np.maximum(k @ q.T, 0) * w).sum(1)
        errors = _SCORE_ERROR * np.abs(k) @ (np.abs(w) @ np.abs(q))
    return scores, np.where(np.isfinite(errors), errors, 0)


def _may_outrank(scores: Array, rivals: Array) -> bool:
    """Whether each of the first is at least each of the others, with NaN above all numbers."""
    numbers = scores[~np.isnan(scores)]
    return not numbers.size or bool(numbers.min() >= rivals.max(initial=-np.inf))


def _match_entries(args: Arguments, got: Results, want: Results) -> None:
    """A token's entries may stand in any order before the -1s. Each that the golden lacks must
    score as well as all that it displaces, up to rounding."""
    differs = (got["sparse_indices"] != want["sparse_indices"]).any((2, 3))
    if not differs.any():
        return
    firsts, seen = _visible_entries(args)
    for token in map(tuple, np.argwhere(differs)):
        row, best = got["sparse_indices"][token][0], want["sparse_indices"][token][0]
        count = np.count_nonzero(best >= 0)
        chosen = row[:count].astype(int)
        is_visible = (chosen >= 0) & (chosen < seen[token])
        if np.unique(chosen[is_visible]).size < count or (row[count:] != -1).any():
            continue
        entries = np.concatenate([chosen, np.setdiff1d(best[:count], chosen)])
        k = args["k"][token[0], firsts[token] + entries, 0]
        scores, errors = _scores(args["q"][token], k, args["w"][token])
        is_new = ~np.isin(entries, best)
        if _may_outrank((scores + errors)[is_new], (scores - errors)[count:]):
            best[:count] = chosen
            if args["return_value"] and "sparse_values" in want:
                want["sparse_values"][token][0, :count] = scores[:count]


def _allow_cancelling_heads(args: Arguments, expected: Expectations) -> None:
    """The weights have either sign, so a score may be far smaller than its terms."""
    if it := expected.get("sparse_values"):
        q, k, w = (np.abs(finite(cast(args[name], "float64"))) for name in ("q", "k", "w"))
        it.widen(_SCORE_ERROR * w[:, :, None] @ q @ k.max(1, initial=0)[..., None])


_LOSS = Rules(draw_indices=_draw_loss_inputs, plant_edges=_plant_zero_targets)
RULES = {
    "lightning_indexer": Rules(
        draw_indices=_draw_lengths,
        match_choice=_match_entries,
        choice_results=("sparse_indices",),
        adjust_tolerance=_allow_cancelling_heads,
    ),
    "lightning_indexer_loss": _LOSS,
    "sparse_lightning_indexer_kl_loss_grad": _LOSS,
    "lightning_indexer_target": Rules(
        draw_indices=_draw_target_inputs, plant_edges=_plant_far_scores
    ),
}
