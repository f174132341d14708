"""What a device may do otherwise than Opwright's kernels, beyond an op's declared tolerance."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import opwright
from opwright.testing._arrays import Array, cast
from opwright.testing._attrs import forward_of
from opwright.testing._call import Call
from opwright.testing._tolerance import Expected, largest_finite, rounding_of, widen

_Values = dict[str, Any]
_Expectations = dict[str, Expected]
_FLOAT32_ROUNDINGS = 4 * 2.0**-24


def _free(expected: _Expectations, padding: Array, *names: str) -> None:
    """`padding` has the leading axes of these results."""
    for it in (expected[name] for name in names if name in expected):
        it.free = padding.reshape(padding.shape + (1,) * (it.golden.ndim - padding.ndim))


def _magnitudes(array: Array) -> Array:
    """In float64, with 0 for NaN and infinity."""
    return np.nan_to_num(np.abs(cast(array, "float64")), posinf=0)


def _scaled_sums(values: _Values, expected: _Expectations) -> None:
    """The scales and the bias may be applied in another order."""
    for it in (expected[name] for name in ("out", "scale") if name in expected):
        it.rtol = _FLOAT32_ROUNDINGS
        if "bias" in values:
            it.atol = it.atol + _FLOAT32_ROUNDINGS * _magnitudes(values["bias"])


def _int8_product(values: _Values, expected: _Expectations) -> None:
    """Blocks may be added in any order, and with or without fma. To first order, that is off by at
    most (blocks + 4) * 2^-24 * (the sum of the magnitudes of all products and of the bias)."""
    _scaled_sums(values, expected)
    if not (size := values.get("block_size")) or "out" not in expected:
        return
    b = opwright.unpack(values["b"]) if values["b"].dtype == np.uint8 else values["b"]
    if "x" in values:
        x = _magnitudes(values["x"])
    else:
        block_scales = _magnitudes(values["a_block_scale"]).repeat(size, 1)[:, : len(b)]
        x = _magnitudes(values["a"]) * block_scales * _magnitudes(values["a_scale"])[:, None]
    total = x @ _magnitudes(b) * _magnitudes(values["b_scale"])
    total += _magnitudes(values["bias"]) if "bias" in values else 0
    it = expected["out"]
    it.atol = it.atol + (math.ceil(len(b) / size) + 4) * 2.0**-24 * total


def _compressor(values: _Values, expected: _Expectations) -> None:
    """Rows that are not emitted need not be written."""
    emitted = next((expected[n] for n in ("cmp_kv", "softmax_score", "kv") if n in expected), None)
    if emitted is None:
        return
    x, ratio, is_packed = values["x"], values["cmp_ratio"], "cu_seqlens" in values
    lengths = np.diff(values["cu_seqlens"]) if is_packed else np.full(x.shape[0], x.shape[1])
    start = np.asarray(values.get("start_pos", 0), np.int64)
    windows = (start + values.get("seqused", lengths)) // ratio - start // ratio
    rows = np.arange(emitted.golden.shape[0 if is_packed else 1])
    padding = rows >= (windows.sum() if is_packed else windows[:, None])
    _free(expected, padding, "cmp_kv", "softmax_score", "kv")


def _scan(values: _Values, expected: _Expectations) -> None:
    """With 16-bit values, a device feeds its matrix units in that dtype."""
    dtype = values["V" if "V" in values else "x"].dtype.name
    for name, it in expected.items():
        if it.is_sensitive and dtype != "float32" and name != "final_angle_state":
            widen(it, 2 * rounding_of(it.magnitude, dtype))
        if name in ("A_grad", "dt_bias_grad"):  # each token adds a difference of long sums
            widen(it, np.maximum(1e-3 * it.magnitude, 8 * rounding_of(it.magnitude, dtype)))
    _angles(values, expected)


def _angles(values: _Values, expected: _Expectations) -> None:
    for it in (expected[n] for n in ("final_angle_state", "angle_state") if n in expected):
        it.period = it.largest = it.magnitude = 2 * math.pi
        widen(it, 2e-5 * it.largest)


def _step(values: _Values, expected: _Expectations) -> None:
    if "state_batch_indices" in values:
        _free(expected, values["state_batch_indices"] < 0, "out")
    _angles(values, expected)


def _segsum(values: _Values, expected: _Expectations) -> None:
    """Slots without a chunk."""
    if "cu_seqlens" in values and "segsum" in expected:
        edges, length = values["cu_seqlens"].tolist(), values["chunk_size"]
        unused = np.ones((1, 1, expected["segsum"].golden.shape[2]), bool)
        for i, (start, end) in enumerate(itertools.pairwise(edges)):
            unused[..., start // length + i :][..., : -((start - end) // length)] = False
        _free(expected, unused, "segsum")


def _gate(values: _Values, expected: _Expectations) -> None:
    """Where a score is near 1, the gradient's terms cancel."""
    if "logits_grad" in expected:
        largest = largest_finite(cast(values["top_k_weights_grad"], "float64"))
        widen(expected["logits_grad"], _FLOAT32_ROUNDINGS * abs(values["scale"]) * largest)


def _router_loss(values: _Values, expected: _Expectations) -> None:
    """Under an even load, the terms of the balance loss's gradient cancel."""
    if "logits_grad" in expected and "balance_loss_grad" in values:
        term = largest_finite(cast(values["balance_loss_grad"], "float64"))
        widen(expected["logits_grad"], _FLOAT32_ROUNDINGS * term / max(len(values["logits"]), 1))


def _permute(values: _Values, expected: _Expectations) -> None:
    if (ids := values.get("top_k_index")) is not None:
        used = np.count_nonzero((ids >= 0) & (ids < values["num_experts"]))
        _free(expected, np.arange(ids.size) >= used, "rows", "route_of_row")


def _assign(values: _Values, expected: _Expectations) -> None:
    _free(expected, expected["out"].golden < 0, "out")


def _grouped(values: _Values, expected: _Expectations) -> None:
    rows, offsets = np.arange(values["x"].shape[0]), values["offsets"]
    _free(expected, (rows < offsets[0]) | (rows >= offsets[-1]), "out", "x_grad")


def _experts(values: _Values, expected: _Expectations) -> None:
    ids = values["top_k_index"]
    _free(expected, (ids < 0) | (ids == values["down_proj"].shape[0]), "gate_up")


_FREEDOMS: dict[str, Callable[[_Values, _Expectations], None]] = {
    **dict.fromkeys(("quant_matmul", "quant_linear"), _int8_product),
    **dict.fromkeys(("mamba_chunk_scan_combined", "mamba3_siso_combined", "mamba3_mimo"), _scan),
    **dict.fromkeys(("selective_state_update", "mamba3_step"), _step),
    "quantize_per_token": _scaled_sums,
    "compressor": _compressor,
    "dacs_segsum": _segsum,
    "moe_gate": _gate,
    "moe_router_loss": _router_loss,
    "moe_permute": _permute,
    "assign_pos": _assign,
    "grouped_matmul": _grouped,
    "moe_experts": _experts,
}


def grant(call: Call, expected: _Expectations) -> None:
    if freedom := _FREEDOMS.get(forward_of(call.op).name):
        freedom(call.inputs | call.attrs, expected)
