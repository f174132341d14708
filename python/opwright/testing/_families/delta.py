"""The rules of the delta rule's ops."""

import numpy as np
from numpy.random import Generator

from opwright.testing._arrays import cast
from opwright.testing._data import Recipe, redrawn
from opwright.testing._families import Rules
from opwright.testing._families.mamba import draw_state_indices
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, error_bound, largest_finite, mark_padding


def _plant_raw_gates(args: Arguments, random: Generator) -> Results:
    """Before a fused gate, g and beta have either sign, and e^g may overflow."""
    planted = {}
    if args["use_gate_in_kernel"] and "g" in args:
        planted["g"] = redrawn(Recipe((0, 2), values=(100, -100)), args["g"], random, edges=True)
    if args["use_beta_sigmoid_in_kernel"] and "beta" in args:
        planted["beta"] = redrawn(
            Recipe((0, 2), values=(100, -100)), args["beta"], random, edges=True
        )
    return planted


def _allow_cancelling_in_the_norm(args: Arguments, expected: Expectations) -> None:
    """The l2 norm's gradient is r (dn - n (n . dn)), with r = 1 / |x|. With K = 1 its terms cancel,
    and with K = 2 they may. Each is about r times the sizes of an output and of its gradient."""
    for name in "q", "k":
        if (
            (it := expected.get(f"{name}_grad"))
            and args["use_qk_l2norm_in_kernel"]
            and args[name].shape[-1] <= 2
        ):
            norms = np.linalg.norm(cast(args[name], "float64"), axis=-1, keepdims=True)
            terms = largest_finite(args["v"]) * np.sqrt(args["v"].shape[-1] / (norms**2 + 1e-6))
            it.widen(error_bound(np.broadcast_to(terms, it.golden.shape), it.dtype, 2e-5, 1))


def _adjust(args: Arguments, expected: Expectations) -> None:
    """With 16-bit inputs, a device rounds the operands of its matrix products to that dtype: the
    keys, the scores, the written values and the state."""
    dtype = args["v"].dtype.name
    for name, it in expected.items():
        if it.may_widen and dtype != "float32":
            it.widen(error_bound(it.magnitude, dtype, roundings=4))
        if name in ("A_log_grad", "dt_bias_grad"):  # each token adds a difference of long sums
            it.widen(np.maximum(1e-3 * it.magnitude, error_bound(it.magnitude, dtype, roundings=8)))
    _allow_cancelling_in_the_norm(args, expected)
    if "state_batch_indices" in args:
        lacks_state = args["state_batch_indices"] < 0
        if "cu_seqlens" in args:
            lacks_state = np.repeat(lacks_state, np.diff(args["cu_seqlens"]))[None]
        mark_padding(expected, lacks_state, "o")


_SCANS = "chunk_gated_delta_rule", "chunk_kda"
_RECURRENT = "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"
RULES = {
    **dict.fromkeys(
        (*_SCANS, *_RECURRENT), Rules(plant_edges=_plant_raw_gates, adjust_tolerance=_adjust)
    ),
    "delta_rule_update": Rules(
        draw_indices=draw_state_indices, plant_edges=_plant_raw_gates, adjust_tolerance=_adjust
    ),
}
