"""The rules of the delta rule's ops."""

import numpy as np

from opwright.testing._families import Rules
from opwright.testing._families.mamba import draw_state_indices
from opwright.testing._golden import Arguments
from opwright.testing._tolerance import Expectations, error_bound, mark_padding


def _adjust(args: Arguments, expected: Expectations) -> None:
    """With 16-bit inputs, a device rounds the operands of its matrix products to that dtype: the
    keys, the scores, the written values and the state."""
    dtype = args["v"].dtype.name
    for name, it in expected.items():
        if it.may_widen and dtype != "float32":
            it.widen(error_bound(it.magnitude, dtype, roundings=4))
        if name in ("A_log_grad", "dt_bias_grad"):  # each token adds a difference of long sums
            it.widen(np.maximum(1e-3 * it.magnitude, error_bound(it.magnitude, dtype, roundings=8)))
    if "state_batch_indices" in args:
        lacks_state = args["state_batch_indices"] < 0
        if "cu_seqlens" in args:
            lacks_state = np.repeat(lacks_state, np.diff(args["cu_seqlens"]))[None]
        mark_padding(expected, lacks_state, "o")


_SCANS = "chunk_gated_delta_rule", "chunk_kda"
_RECURRENT = "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"
RULES = {
    **dict.fromkeys((*_SCANS, *_RECURRENT), Rules(adjust_tolerance=_adjust)),
    "delta_rule_update": Rules(draw_indices=draw_state_indices, adjust_tolerance=_adjust),
}
