"""E2M1 codes, two to a byte along k. Their forms differ in their scales and names."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from opwright.hf.checkpoint.formats._matrix import E8M0, FLOATS, Matrix, Shape, grid_of
from opwright.nn import Groups

# Twice the value of each code, which makes it an integer. A channel scale halves it again.
TWICE_E2M1 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
MXFP4_GROUP, NVFP4_GROUP = 32, 16


class _Fp4(Matrix):
    scale_roles: tuple[str, ...] = ("weight_scale",)
    scale_dtypes: tuple[str, ...]

    def check(self) -> Shape:
        shape = self.logical_shape()
        self.scale = self.need(*self.scale_roles)
        self.expect(self.scale, self.scale_dtypes, grid_of(shape, self.scheme.block))
        return shape

    def logical_shape(self) -> Shape:
        *outer, pairs = self.expect_axes(2, 3)
        return *outer, 2 * pairs

    def groups(self, expert: int | None, scale: Tensor, factor: float, scale_kind: str) -> Groups:
        n, k = self.shape[-2:]
        return Groups(
            self.values(self.codes, expert).view(torch.uint8).view(n, -1),
            scale,
            "u4",
            self.group_size,
            k,
            table=torch.tensor(TWICE_E2M1, dtype=torch.int8, device="cpu"),
            channel_scale=torch.full((n,), factor / 2, dtype=torch.float32, device="cpu"),
            scale_kind=scale_kind,
        )


class Mxfp4(_Fp4):
    """compressed-tensors': a power of two for each 32."""

    codes_role = "weight_packed"
    codes_dtypes: ClassVar[tuple[str, ...]] = ("U8",)
    scale_dtypes: tuple[str, ...] = E8M0

    def read(self, expert: int | None = None) -> Groups:
        return self.groups(expert, self.scales(self.scale, expert), 1, "float")


class GptOssFp4(Mxfp4):
    """Stacks [experts, outputs, groups, 16 bytes]."""

    codes_role, scale_roles = "weight_blocks", ("weight_scales",)

    def logical_shape(self) -> Shape:
        *outer, groups, _ = self.expect_axes(4)
        self.expect(self.codes, ["U8"], (*outer, groups, 16))
        return *outer, MXFP4_GROUP * groups


class DeepSeekFp4(Mxfp4):
    codes_role, codes_dtypes = "weight", ("I8", "U8")
    scale_roles, scale_dtypes = ("scale", "weight_scale_inv"), (*E8M0, *FLOATS)


class Nvfp4(_Fp4):
    """compressed-tensors': an E4M3 scale for each 16, divided by one of the whole matrix."""

    codes_role, codes_dtypes, scale_dtypes = "weight_packed", ("U8",), ("F8_E4M3",)
    global_role = "weight_global_scale"

    def check(self) -> Shape:
        shape = super().check()
        self.global_scale = self.need(self.global_role)
        self.expect(self.global_scale, FLOATS, *self.scalar_shapes(shape[:-2]))
        return shape

    def read(self, expert: int | None = None) -> Groups:
        factor = self.factor_of(self.scales(self.global_scale, expert).float())
        if not factor.isfinite():
            raise self.global_scale.fault("is zero, and the scales are divided by it")
        return self.groups(expert, self.e4m3_bytes(self.scale, expert), factor.item(), "e4m3")

    def factor_of(self, global_scale: Tensor) -> Tensor:
        return 1 / global_scale


class ModelOptFp4(Nvfp4):
    """NVFP4 whose global scale multiplies."""

    codes_role, global_role = "weight", "weight_scale_2"

    def factor_of(self, global_scale: Tensor) -> Tensor:
        return global_scale
