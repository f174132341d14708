"""compressed-tensors' `pack-quantized`: integers in words along k, offset by 8 or 128."""

from __future__ import annotations

from torch import Tensor

from opwright.hf.checkpoint._files import Stored
from opwright.hf.checkpoint.formats import _fields
from opwright.hf.checkpoint.formats._elements import unsigned
from opwright.hf.checkpoint.formats._matrix import FLOATS, Matrix, Shape, grid_of
from opwright.nn import Groups

_INTEGERS = "I64", "I32"


class Packed(Matrix):
    codes_role, codes_dtypes = "weight_packed", ("I32",)

    def check(self) -> Shape:
        scheme, stack = self.scheme, self.expect_axes(2, 3)[:-2]
        sizes = self.expect(self.need("weight_shape"), _INTEGERS, (len(stack) + 2,), (*stack, 2))
        n, k = sizes.read().flatten()[-2:].tolist()
        shape = *stack, n, k
        self.expect(self.codes, ["I32"], (*stack, n, _fields.words_for(k, scheme.bits)))
        self.scale = self.need("weight_scale")
        self.expect(self.scale, FLOATS, *self.scale_shapes(shape, scheme.block))
        self.zero = self.zero_point()
        if self.zero and self.zero.dtype == "I8":  # of old versions, or one for the tensor
            self.expect(self.zero, ["I8"], self.scale.shape)
        elif self.zero:
            groups = grid_of(shape, scheme.block)[-1]
            self.expect(self.zero, ["I32"], (*stack, _fields.words_for(n, scheme.bits), groups))
        self.g_idx = self.need("weight_g_idx") if scheme.is_reordered else self.find("weight_g_idx")
        if self.g_idx:
            self.expect(self.g_idx, _INTEGERS[::-1], (*stack, k))
            if (self.g_idx.read() == -1).all():  # its initial value
                self.g_idx = None
        return shape

    def read(self, expert: int | None = None) -> Groups:
        bits, k = self.scheme.bits, self.shape[-1]
        words = self.values(self.codes, expert)
        if (order := self.order(self.g_idx, expert)) is not None:
            words = _fields.reordered(words.T.contiguous(), order, bits).T
        scale = self.for_each_row(self.scales(self.scale, expert), self.scheme.block[0])
        zero = self._zeros(self.zero, expert) if self.zero else None
        codes = _fields.as_bytes(words, k, bits)
        return Groups(codes, scale, f"u{bits}", self.group_size, k, zero, order=order)

    def _zeros(self, stored: Stored, expert: int | None) -> Tensor:
        if stored.dtype == "I8":
            return self.for_each_row(unsigned(self, stored, expert), self.scheme.block[0])
        along_n = self.values(stored, expert).T
        return _fields.unpacked(along_n, self.shape[-2], self.scheme.bits).T.contiguous()
