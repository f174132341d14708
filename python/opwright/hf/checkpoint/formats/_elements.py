"""An element for each weight, in the shape of the float weight: int8, FP8 or the value itself."""

from __future__ import annotations

from typing import ClassVar, Self

import torch
from torch import Tensor

from opwright.hf.checkpoint._files import CONFIG, Stored
from opwright.hf.checkpoint.formats import _fields
from opwright.hf.checkpoint.formats._matrix import (
    E8M0,
    FLOATS,
    GROUP_MULTIPLE,
    WHOLE,
    Matrix,
    Shape,
)
from opwright.nn import Groups


class _Elements(Matrix):
    scale_roles: tuple[str, ...] = ("weight_scale",)
    scale_dtypes: tuple[str, ...] = FLOATS

    def check(self) -> Shape:
        shape = self.expect_axes(2, 3)
        self.scale = self.need(*self.scale_roles)
        shapes = self.scale_shapes(shape, self.block)
        if self.block[1] == WHOLE and self.scale.shape not in shapes:
            shapes.append((*shape[:-2], 1, shape[-1]))  # a scale for each column
            self.is_flipped = True
        self.expect(self.scale, self.scale_dtypes, *shapes)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_flipped else shape

    def flipped(self) -> Self | None:
        """Only scales that cover several rows can also be read along the other axis."""
        is_scalar = self.scale.shape in self.scalar_shapes(self.shape[:-2])
        if not is_scalar and (self.block[1] == WHOLE or self.block[0] % GROUP_MULTIPLE):
            return None
        if other := super().flipped():
            other.shape = *self.shape[:-2], self.shape[-1], self.shape[-2]
            other.block = self.block if self.block[1] == WHOLE else self.block[::-1]
        return other

    def upright(self, values: Tensor) -> Tensor:
        return values.T.contiguous() if self.is_flipped and values.ndim == 2 else values

    def row_scales(self, expert: int | None) -> Tensor:
        return self.for_each_row(self.upright(self.scales(self.scale, expert)), self.block[0])


class Fp8(_Elements):
    """E4M3. `weight_scale_inv` multiplies, despite its name."""

    codes_dtypes = ("F8_E4M3",)
    scale_roles = "weight_scale", "weight_scale_inv", "scale", "qscale_weight"
    scale_dtypes = *FLOATS, *E8M0

    def _has_row_blocks(self) -> bool:
        """Whether a block is a part of one row. We save those with the outputs first,
        whatever the layout of the float weight."""
        return self.scheme.block[0] == 1 and self.scheme.block[1] != WHOLE

    def flipped(self) -> Self | None:
        return Matrix.flipped(self) if self._has_row_blocks() else super().flipped()

    def upright(self, values: Tensor) -> Tensor:
        return values if self._has_row_blocks() else super().upright(values)

    def read(self, expert: int | None = None) -> Groups:
        codes = self.upright(self.e4m3_bytes(self.codes, expert))
        return Groups(codes, self.row_scales(expert), "e4m3", self.group_size, self.shape[-1])


class Int8(_Elements):
    """compressed-tensors' `int-quantized`: signed codes and zeros, a byte each even at 4 bits."""

    codes_dtypes: ClassVar[tuple[str, ...]] = ("I8",)

    def check(self) -> Shape:
        shape = super().check()
        self.zero, self.g_idx = self.zero_point(), None
        if self.zero:
            self.expect(self.zero, ["I8"], self.scale.shape)
        if self.scheme.is_reordered:
            self.g_idx = self.expect(self.need("weight_g_idx"), ["I32"], (*shape[:-2], shape[-1]))
        return shape

    def read(self, expert: int | None = None) -> Groups:
        bits, scale, zero = self.scheme.bits, self.row_scales(expert), None
        if self.zero:
            zero = self.for_each_row(self.upright(unsigned(self, self.zero, expert)), self.block[0])
        codes = self.unsigned_codes(expert, scale, zero)
        if (order := self.order(self.g_idx, expert)) is not None:
            codes = codes[:, order]
        codes = _fields.packed(codes, bits)
        return Groups(codes, scale, f"u{bits}", self.group_size, self.shape[-1], zero, order=order)

    def unsigned_codes(self, expert: int | None, scale: Tensor, zero: Tensor | None) -> Tensor:
        codes = self.upright(unsigned(self, self.codes, expert))
        if self.scheme.is_w8a8 and not scale.all() and (codes[scale[:, 0] == 0] != 128).any():
            raise self.codes.fault("has a scale of zero for codes that are not zero")
        return codes


class Dense(Int8):
    """compressed-tensors' `dense`: (code - zero) * scale, rounded to a float. Even bfloat16 is then
    off by under half a step, since |code - zero| < 256. So rounding gives the codes back."""

    codes_dtypes = FLOATS
    looks_like_floats = True
    _CHUNK = 1 << 22  # weights at a time, which bounds the float32 temporaries

    def unsigned_codes(self, expert: int | None, scale: Tensor, zero: Tensor | None) -> Tensor:
        values, levels = self.upright(self.values(self.codes, expert)), 1 << self.scheme.bits
        codes = torch.empty(values.shape, dtype=torch.uint8, device="cpu")
        n, k = values.shape
        group_of_column = torch.arange(k, device="cpu") // self.group_size
        count = max(self._CHUNK // k, 1)
        for rows in (slice(first, first + count) for first in range(0, n, count)):
            steps = scale[rows].float()[:, group_of_column]
            offset = levels // 2 if zero is None else zero[rows].float()[:, group_of_column]
            chunk = (
                (values[rows] / steps).nan_to_num_(0).round_().add_(offset).clamp_(0, levels - 1)
            )
            codes[rows] = chunk
            if not chunk.sub_(offset).mul_(steps).to(values.dtype).equal(values[rows]):
                raise self.codes.fault(f"is not made of multiples of `{self.scale.key}`")
        return codes


def unsigned(matrix: Matrix, stored: Stored, expert: int | None) -> Tensor:
    """int8 values, offset so that the least of the scheme's width is 0."""
    bits = matrix.scheme.bits
    values = matrix.values(stored, expert).view(torch.uint8).add_(1 << bits - 1)
    if bits < 8 and values.max() >> bits:
        raise stored.fault(f"has wider values ({CONFIG}: its scheme is {matrix.scheme.name})")
    return values
