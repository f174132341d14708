"""The rules of the ops on Mamba-3's decays."""

import itertools

import numpy as np
from numpy.random import Generator

from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, error_bound, mark_padding


def _tokens_in_slots(args: Arguments, tokens: int, slots: int, length: int) -> Array:
    edges = args["cu_seqlens"].tolist() if "cu_seqlens" in args else [0, tokens]
    counts = np.zeros(slots, int)
    for i, (start, end) in enumerate(itertools.pairwise(edges)):
        used = counts[start // length + i :][: max(-((start - end) // length), 0)]
        used[:] = np.minimum(end - start - length * np.arange(used.size), length)
    return counts


def _clear_padding(args: Arguments, random: Generator) -> Results:
    """As in a real backward pass, so a port may sum over a short chunk's padding or skip it."""
    slots, length = args["dSSdA"].shape[2:4]
    tokens = args["ddt_out" if "ddt_out" in args else "ddA_cs"].shape[2]
    is_token = np.arange(length) < _tokens_in_slots(args, tokens, slots, max(length, 1))[:, None]
    return {"dSSdA": args["dSSdA"].astype(np.float32) * (is_token[:, None] & is_token[..., None])}


def _mark_unused_slots(args: Arguments, expected: Expectations) -> None:
    """Packed sequences leave some slots of `segsum` without a chunk."""
    if "cu_seqlens" in args and "segsum" in expected:
        slots = expected["segsum"].golden.shape[2]
        counts = _tokens_in_slots(args, args["da"].shape[2], slots, args["chunk_size"])
        mark_padding(expected, counts[None, None] == 0, "segsum")


def _allow_rounded_lambda(args: Arguments, expected: Expectations) -> None:
    """A port may round lambda to the dtype of `trap`. 1 - lambda inherits that error, however small
    it is itself, so each result may be off by a rounding of its terms, and one for their sum."""
    dt, factor, gamma = (
        np.abs(cast(args[name], "float64")) for name in ("dt", "dfactor", "dgamma_diag")
    )
    terms = np.nan_to_num(factor + gamma + np.roll(factor, 1, -1), posinf=0)
    for name, it in expected.items():
        scale = np.nan_to_num(dt, posinf=0) if name == "dtrap" else 1
        it.widen(error_bound(scale * terms, args["trap"].dtype.name, roundings=2))


RULES = {
    "dacs_segsum": Rules(adjust_tolerance=_mark_unused_slots),
    **dict.fromkeys(("bwd_segsum_dadt", "bwd_dadt_fused"), Rules(draw_indices=_clear_padding)),
    "bwd_dtrap_ddt": Rules(adjust_tolerance=_allow_rounded_lambda),
}
