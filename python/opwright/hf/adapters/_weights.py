"""The matrices of a quantized module as the float model has them, and the way back."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from opwright.hf.adapters._rounding import to_groups, to_int8
from opwright.hf.layers import _experts
from opwright.hf.quantize._rescaling import rescaling_of
from opwright.nn import QuantLinear
from opwright.nn._codes import plain, unlinked
from opwright.nn._group_state import FIELDS
from opwright.nn._group_weights import HoldsGroups, Matrices
from opwright.nn._groups import dequantize
from opwright.nn._loading import State

_ABOUT_AS_WELL = 4  # a ratio of squared errors: one bit


def _is_experts(layer: Any) -> bool:
    return isinstance(layer, _experts.QuantExperts | _experts.GroupExperts)


def matrix_names(layer: Any) -> tuple[str, ...]:
    return _experts.weight_names(layer) if _is_experts(layer) else ("weight",)


def is_transposed(layer: Any) -> bool:
    """Whether the float model has the inputs first."""
    return bool(getattr(layer if _is_experts(layer) else layer._origin, "is_transposed", False))


def shape_of(layer: Any, name: str) -> tuple[int, ...]:
    if isinstance(layer, _experts.QuantExperts):
        return tuple(getattr(layer, name).shape)
    is_int8 = isinstance(layer, QuantLinear)
    *stack, outputs, inputs = layer._shape() if is_int8 else layer._matrices()[name].shape
    return (*stack, inputs, outputs) if is_transposed(layer) else (*stack, outputs, inputs)


def _codes_and_scale(layer: Any, name: str) -> tuple[Tensor, Tensor]:
    """Of an int8 matrix: [..., outputs, inputs] and [..., outputs, 1]."""
    if isinstance(layer, QuantLinear):
        return layer._unpack(), layer.weight_scale
    codes, scale = plain(getattr(layer, name)), getattr(layer, f"{name}_scale")
    return _experts.as_out_by_in(layer, codes), _experts.as_out_by_in(layer, scale)


def floats_of(layer: Any, name: str, dtype: torch.dtype) -> Tensor:
    """A dequantized copy, without the factors of smoothing."""
    if isinstance(layer, HoldsGroups):
        packed, form = layer._matrices()[name]
        if packed.ndim == 2:
            floats = dequantize(packed, form.in_features, dtype)
        else:
            floats = torch.stack([dequantize(one, form.in_features, dtype) for one in packed])
    else:
        floats = torch.mul(*_codes_and_scale(layer, name))
    if isinstance(layer, QuantLinear) and (rescaling := rescaling_of(layer)):
        floats = floats / rescaling.of_weight()
    return (floats.mT.contiguous() if is_transposed(layer) else floats).to(dtype)


def keys_of(name: str) -> set[str]:
    """Those that a matrix may have in a state dict."""
    return {name, *(f"{name}_{field}" for field in FIELDS)}


def snapshot(layer: Any, name: str) -> State:
    """A copy of one matrix, for `load_state_dict`."""
    state = layer.state_dict()
    return {key: unlinked(state[key]).clone() for key in state.keys() & keys_of(name)}


def quantized(layer: Any, name: str, floats: Tensor, keeps_small_changes: bool) -> State:
    """The entries that give the layer these floats, in its present bits and group size."""
    floats = floats.detach().float()
    floats = floats.mT if is_transposed(layer) else floats
    if isinstance(layer, QuantLinear) and (rescaling := rescaling_of(layer)):
        floats = floats * rescaling.of_weight()
    if not all(bound.isfinite() for bound in floats.aminmax()):
        raise ValueError(f"the new `{name}` holds NaN or infinity, so it cannot be quantized")
    if isinstance(layer, HoldsGroups):
        news = floats if floats.ndim == 3 else [floats]
        parts = map(to_groups, layer._matrices()[name].each(), news, repeat(keeps_small_changes))
        stack = Matrices.stacking(parts, len(floats)) if floats.ndim == 3 else Matrices.of(*parts)
        return {f"{name}_{field}": tensor for field, tensor in stack.entries().items()}
    codes, scale = to_int8(*_codes_and_scale(layer, name), floats, keeps_small_changes)
    if _is_experts(layer):
        codes, scale = _experts.as_out_by_in(layer, codes), _experts.as_out_by_in(layer, scale)
    return {name: codes, f"{name}_scale": scale}


def take(layer: Any, name: str, floats: Tensor) -> None:
    """Quantizes the floats into the layer, unless its codes fit every row about as well. They are
    then the same weights, and the old codes may have had a calibration."""

    def errors() -> Tensor:
        return floats_of(layer, name, torch.float32).sub_(floats.detach()).square_().sum(-1)

    old, old_errors = snapshot(layer, name), errors()
    layer.load_state_dict(quantized(layer, name, floats, keeps_small_changes=False), strict=False)
    if (old_errors <= _ABOUT_AS_WELL * errors()).all():
        layer.load_state_dict(old, strict=False)
