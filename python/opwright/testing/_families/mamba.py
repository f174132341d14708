"""The rules of the Mamba ops."""

import itertools
import math

import numpy as np
from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, error_bound, mark_padding


def draw_state_indices(args: Arguments, random: Generator) -> Results:
    """No row of the state twice. Tokens beyond the number of rows get -1."""
    name = "conv_state_indices" if "conv_state" in args else "state_batch_indices"
    if (indices := args.get(name)) is None:
        return {}
    rows = next(len(args[it]) for it in ("conv_state", "ssm_state", "state") if it in args)
    drawn = random.permutation(max(indices.size, rows))[: indices.size]
    return {name: np.where(drawn < rows, drawn, -1)}


def _draw_edges(args: Arguments, random: Generator) -> Results:
    tokens = len(args["x"])
    edges = np.sort(random.integers(0, tokens + 1, args["cu_seqlens"].size))
    edges[:1], edges[-1:] = 0, tokens
    return {"cu_seqlens": edges}


def _wrap_angles(expected: Expectations) -> None:
    for it in (expected[n] for n in ("final_angle_state", "angle_state") if n in expected):
        it.period = it.largest = it.magnitude = 2 * math.pi
        it.widen(2e-5 * it.largest)


def _adjust_scan(args: Arguments, expected: Expectations) -> None:
    """With 16-bit inputs, a device rounds the operands of its matrix products to that dtype."""
    dtype = args["V" if "V" in args else "x"].dtype.name
    for name, it in expected.items():
        if it.may_widen and dtype != "float32" and name != "final_angle_state":
            it.widen(error_bound(it.magnitude, dtype, roundings=2))
        if name in ("A_grad", "dt_bias_grad"):  # each token adds a difference of long sums
            it.widen(np.maximum(1e-3 * it.magnitude, error_bound(it.magnitude, dtype, roundings=8)))
    _wrap_angles(expected)


def _adjust_step(args: Arguments, expected: Expectations) -> None:
    """The output of a token without a state is padding."""
    for name in args.keys() & {"state_batch_indices", "conv_state_indices"}:
        mark_padding(expected, args[name] < 0, "out")
    _wrap_angles(expected)


def _mark_unused_slots(args: Arguments, expected: Expectations) -> None:
    """Packed sequences leave some slots of `segsum` without a chunk."""
    if "cu_seqlens" in args and "segsum" in expected:
        edges, length = args["cu_seqlens"].tolist(), args["chunk_size"]
        unused = np.ones((1, 1, expected["segsum"].golden.shape[2]), bool)
        for i, (start, end) in enumerate(itertools.pairwise(edges)):
            unused[..., start // length + i :][..., : -((start - end) // length)] = False
        mark_padding(expected, unused, "segsum")


_SCAN = Rules(adjust_tolerance=_adjust_scan)
_STEP = Rules(draw_indices=draw_state_indices, adjust_tolerance=_adjust_step)
RULES = {
    **dict.fromkeys(("mamba_chunk_scan_combined", "mamba3_siso_combined", "mamba3_mimo"), _SCAN),
    **dict.fromkeys(("selective_state_update", "mamba3_step", "causal_conv1d_update"), _STEP),
    "causal_conv1d_varlen_states": Rules(draw_indices=_draw_edges),
    "dacs_segsum": Rules(adjust_tolerance=_mark_unused_slots),
}
