"""The matrices of a quantized module as the float model has them, and the way back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers import _experts
from opwright.hf.quantize._rescaling import rescaling_of
from opwright.nn import Groups, QuantLinear
from opwright.nn._codes import plain, unlinked
from opwright.nn._group_state import FIELDS
from opwright.nn._group_weights import HoldsGroups, Matrices
from opwright.nn._groups import dequantize
from opwright.nn._loading import State

# Rounding to the nearest code keeps 99% of a change whose deviation is half a step, 66% at 0.3 of a
# step, and 9% at 0.2.
_SMALL_CHANGE = 0.5
_TOLERATED_LOSS = 0.1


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
    if not floats.isfinite().all():
        raise ValueError(f"the new `{name}` holds NaN or infinity, so it cannot be quantized")
    if isinstance(layer, HoldsGroups):
        pairs = zip(
            layer._matrices()[name].each(), floats.reshape(-1, *floats.shape[-2:]), strict=True
        )
        parts = (_as_groups(old, new, keeps_small_changes) for old, new in pairs)
        stack = Matrices.stacking(parts, len(floats)) if floats.ndim == 3 else Matrices.of(*parts)
        return {f"{name}_{field}": tensor for field, tensor in stack.entries().items()}
    codes, scale = _as_int8(*_codes_and_scale(layer, name), floats, keeps_small_changes)
    if _is_experts(layer):
        codes, scale = _experts.as_out_by_in(layer, codes), _experts.as_out_by_in(layer, scale)
    return {name: codes, f"{name}_scale": scale}


# ---- Rounding ----
#
# The old weights lie exactly on their codes, so a change of less than half a step would round back
# to them, and an adapter would vanish. Such a row keeps its scales, and each code moves with the
# probability change / step. That keeps the change on average, at an error of under one step.


def _swallowed_rows(old: Tensor, new: Tensor, nearest: Tensor, steps: Tensor) -> Tensor:
    """`steps` is the change from `old` to `new`, in steps between two codes."""
    change = new - old
    kept = ((nearest - old) * change).sum(-1) / change.square().sum(-1)
    is_small = steps.square().mean(-1) < _SMALL_CHANGE**2
    return (is_small & ~((kept - 1).abs() <= _TOLERATED_LOSS))[..., None]


def _moved(codes: Tensor, steps: Tensor, low: int, high: int) -> Tensor:
    """The same on every run. torch's global generator is unused."""
    chance = torch.rand(steps.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    moves = steps.floor() + (chance.to(steps.device) < steps - steps.floor())
    return (codes + moves).clamp(low, high).to(codes.dtype)


def _moved_in_bytes(codes: Tensor, steps: Tensor, bits: int) -> Tensor:
    """4-bit codes lie two to a byte, from the low bits up."""
    if bits == 8:
        return _moved(codes, steps, 0, 255)
    pairs = torch.stack([codes & 15, codes >> 4], -1)
    steps = torch.nn.functional.pad(steps, (0, steps.shape[1] % 2)).view_as(pairs)
    low, high = _moved(pairs, steps, 0, 15).unbind(-1)
    return low | high << 4


def _as_int8(
    old_codes: Tensor, old_scale: Tensor, new: Tensor, keeps_small_changes: bool
) -> tuple[Tensor, Tensor]:
    codes, scale = opwright.quantize_per_token(new)
    scale = scale[..., None]
    if not keeps_small_changes:
        return codes, scale
    old = old_codes * old_scale
    steps = ((new - old) / old_scale).nan_to_num()
    rows = _swallowed_rows(old, new, codes * scale, steps)
    return _moved(old_codes, steps, -127, 127).where(rows, codes), old_scale.where(rows, scale)


def _as_groups(old: Groups, new: Tensor, keeps_small_changes: bool) -> Groups:
    """Other formats than evenly spaced integers become those, so their weights lie on no codes."""
    is_even = old.kind != "e4m3" and old.scale_kind == "float"
    is_even = is_even and old.tensors().keys() <= {"codes", "scale", "zero"}
    dtype = old.scale.dtype if old.scale_kind == "float" else torch.float32
    symmetric = is_even and old.zero is None
    nearest = Groups.quantize(new.to(dtype), old.bits, old.group_size, symmetric=symmetric)
    if not (is_even and keeps_small_changes):
        return nearest
    floats = old.dequantize()
    step = old.scale.float().repeat_interleave(old.group_size, 1)[:, : old.in_features]
    steps = ((new - floats) / step).nan_to_num()
    rows = _swallowed_rows(floats, new, nearest.dequantize(), steps)
    moved = replace(old, codes=_moved_in_bytes(old.codes, steps, old.bits))
    chosen: dict[str, Any] = {
        field: tensor.where(rows, getattr(nearest, field))
        for field, tensor in moved.tensors().items()
    }
    return replace(old, **chosen)
