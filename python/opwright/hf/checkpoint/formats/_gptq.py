"""GPTQ: `qweight` [k * bits / 32, n], packed along k, and `qzeros`, packed along n."""

from __future__ import annotations

from torch import Tensor

from opwright.hf.checkpoint._files import CONFIG
from opwright.hf.checkpoint.formats import _fields
from opwright.hf.checkpoint.formats._matrix import FLOATS, Matrix, Shape, grid_of
from opwright.nn import Groups


class GptqV2(Matrix):
    codes_role, codes_dtypes = "qweight", ("I32",)

    def check(self) -> Shape:
        bits, (words, n) = self.scheme.bits, self.expect_axes(2)
        k = words * 32 // bits
        self.g_idx = self.need("g_idx") if self.scheme.is_reordered else self.find("g_idx")
        if self.g_idx:
            lengths = range(k, k - 32 // bits, -1)  # the last word may be padded
            (k,) = self.expect(self.g_idx, ["I32", "I64"], *zip(lengths)).shape
        groups = grid_of((n, k), self.scheme.block)[1]
        self.scale = self.expect(self.need("scales"), FLOATS, (groups, n))
        self.zero = self.expect(self.need("qzeros"), ["I32"], (groups, _fields.words_for(n, bits)))
        return n, k

    def read(self, expert: int | None = None) -> Groups:
        bits, (n, k) = self.scheme.bits, self.shape
        words = self.codes.read()
        if (order := self.order(self.g_idx, None)) is not None:
            words = _fields.reordered(words, order, bits)
        zero = self.zeros_of(_fields.unpacked(self.zero.read(), n, bits))
        if self.scheme.is_symmetric and (zero != 1 << bits - 1).any():
            raise self.zero.fault(
                f"has zeros off the middle, but {CONFIG} says `sym`; that or its "
                "`checkpoint_format` is wrong"
            )
        return Groups(
            _fields.as_bytes(words.T, k, bits),
            self.scales(self.scale, None).T.contiguous(),
            f"u{bits}",
            self.group_size,
            k,
            None if self.scheme.is_symmetric else zero.T.contiguous(),
            order=order,
        )

    def zeros_of(self, fields: Tensor) -> Tensor:
        return fields


class GptqV1(GptqV2):
    """Stores each zero less 1."""

    def zeros_of(self, fields: Tensor) -> Tensor:
        ones = (1 << self.scheme.bits) - 1
        if fields.max() == ones:
            self.doubts.add(
                "an all-ones field in `qzeros`. Opwright reads it as a zero of 0, as GPTQModel "
                "does, but older writers of GPTQ v1 damaged the zeros beside it"
            )
        return (fields + 1) & ones
