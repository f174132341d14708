"""AWQ's `gemm` version: `qweight` [k, n / 8] and `qzeros`, both packed along n."""

from __future__ import annotations

import torch
from torch import Tensor

from opwright.hf.checkpoint.formats import _fields
from opwright.hf.checkpoint.formats._matrix import FLOATS, Matrix, Shape, grid_of
from opwright.nn import Groups


def _by_output(rows: Tensor) -> Tensor:
    """From [words, 8 fields, ...] to [outputs, ...]. The fields are outputs 0 2 4 6 1 3 5 7."""
    return torch.unflatten(rows, 1, (2, 4)).transpose(1, 2).flatten(0, 2)


class Awq(Matrix):
    codes_role, codes_dtypes = "qweight", ("I32",)

    def check(self) -> Shape:
        k, words = self.expect_axes(2)
        n, groups = grid_of((8 * words, k), self.scheme.block)
        self.scale = self.expect(self.need("scales"), FLOATS, (groups, n))
        self.zero = self.expect(self.need("qzeros"), ["I32"], (groups, words))
        return n, k

    def read(self, expert: int | None = None) -> Groups:
        n, k = self.shape
        words = self.codes.read()
        words = torch.nn.functional.pad(words, (0, 0, 0, -k % 8)) if k % 8 else words
        along_k = _fields.transpose_squares(words, 4).view(-1, n).T.contiguous()
        codes = _by_output(along_k.view(8, n // 8, -1).transpose(0, 1))
        zero = _fields.unpacked(self.zero.read(), n, 4).T.contiguous().view(n // 8, 8, -1)
        scale = self.scales(self.scale, None).T.contiguous()
        codes = _fields.as_bytes(codes, k, 4)
        return Groups(codes, scale, "u4", self.group_size, k, _by_output(zero))
