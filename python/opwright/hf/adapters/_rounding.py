"""Quantizing weights that differ from quantized ones by an adapter.

The old weights lie exactly on their codes, so a change of less than half a step would round back to
them, and the adapter would vanish. Such a row keeps its scales, and each code moves with the
probability change / step. That keeps the change on average, at an error of under one step,
but for what would leave the range of the codes, which is cut off.
Without `keeps_small_changes`, each weight gets its nearest code.
"""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.nn import Groups

# Rounding to the nearest code keeps 99% of a change whose deviation is half a step, 66% at 0.3 of a
# step, and 9% at 0.2.
_SMALL_CHANGE = 0.5
_TOLERATED_LOSS = 0.1
_BLOCK = 1 << 16  # weights at a time, so that the temporaries stay in the cache


def _blocks_of(matrix: Tensor) -> list[slice]:
    rows = max(_BLOCK // matrix.shape[1], 16)
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _swallowed_rows(change: Tensor, nearest_change: Tensor, steps: Tensor) -> Tensor:
    """`steps` is `change` in steps between two codes. An unchanged row counts too."""
    dot = torch.linalg.vecdot
    is_kept = (dot(nearest_change, change) / dot(change, change) - 1).abs() <= _TOLERATED_LOSS
    is_small = dot(steps, steps) < steps.shape[1] * _SMALL_CHANGE**2
    rows: Tensor = is_small & ~is_kept
    return rows[:, None]


def _moved(codes: Tensor, steps: Tensor, low: int, high: int) -> Tensor:
    """The codes are the seed. So each run gives the same, and the next merge draws other numbers:
    with the same ones, a weight that drew a high one would rise at each merge and never fall."""
    source = torch.Generator().manual_seed(zlib.crc32(codes.cpu().clone().numpy().tobytes()))
    chance = torch.rand(steps.shape, generator=source, dtype=steps.dtype, device="cpu")
    moves = chance.to(steps.device).add_(steps).floor_()
    return moves.add_(codes).clamp_(low, high).to(codes.dtype)


def to_int8(
    old_codes: Tensor, old_scale: Tensor, new: Tensor, keeps_small_changes: bool
) -> tuple[Tensor, Tensor]:
    """Codes are [..., outputs, inputs], and scales [..., outputs, 1]."""
    old_codes, old_scale, floats = (t.flatten(0, -2) for t in (old_codes, old_scale, new))
    codes, scale = opwright.quantize_per_token(floats)
    scale = scale[:, None]
    for at in _blocks_of(floats) if keeps_small_changes else ():
        old = old_codes[at] * old_scale[at]
        change = floats[at] - old
        steps = (change / old_scale[at]).nan_to_num_()
        rows = _swallowed_rows(change, codes[at] * scale[at] - old, steps)
        codes[at] = _moved(old_codes[at], steps, -127, 127).where(rows, codes[at])
        scale[at] = old_scale[at].where(rows, scale[at])
    return codes.view(new.shape), scale.view(*new.shape[:-1], 1)


def to_groups(old: Groups, new: Tensor, keeps_small_changes: bool) -> Groups:
    """Any format but evenly spaced integers becomes those, on whose codes no weight lies."""
    is_even = old.kind != "e4m3" and old.scale_kind == "float"
    is_even = is_even and old.tensors().keys() <= {"codes", "scale", "zero"}
    dtype = old.scale.dtype if old.scale_kind == "float" else torch.float32
    symmetric = is_even and old.zero is None
    nearest = Groups.quantize(new.to(dtype), old.bits, old.group_size, symmetric=symmetric)
    if not (is_even and keeps_small_changes):
        return nearest
    blocks = _blocks_of(new)
    return Groups.cat(_mended(old.rows(at), new[at], nearest.rows(at)) for at in blocks)


def _mended(old: Groups, new: Tensor, nearest: Groups) -> Groups:
    floats = old.dequantize()
    change = new - floats
    step = old.scale.float().repeat_interleave(old.group_size, 1)[:, : old.in_features]
    steps = (change / step).nan_to_num_()
    rows = _swallowed_rows(change, nearest.dequantize() - floats, steps)
    if old.bits == 8:
        codes = _moved(old.codes, steps, 0, 255)
    else:  # two to a byte, from the low bits up
        steps = torch.nn.functional.pad(steps, (0, old.in_features % 2))
        low = _moved(old.codes & 15, steps[:, 0::2], 0, 15)
        codes = low | _moved(old.codes >> 4, steps[:, 1::2], 0, 15) << 4
    moved = old.tensors() | {"codes": codes}
    chosen: dict[str, Any] = {f: t.where(rows, getattr(nearest, f)) for f, t in moved.items()}
    return replace(old, **chosen)
