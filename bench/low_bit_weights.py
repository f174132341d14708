"""Random weights in the low-bit formats, and the check of a product with them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import opwright as opw

_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # twice E2M1's values


@dataclass(frozen=True)
class Format:
    kind: Literal["u4", "u8", "e4m3"]
    group_size: int
    has_zero: bool = False
    is_fp4: bool = False
    scale_dtype: torch.dtype = torch.bfloat16

    @property
    def bits(self) -> int:
        return 4 if self.kind == "u4" else 8

    @property
    def is_integer(self) -> bool:
        return self.kind != "e4m3" and not self.is_fp4

    def layout(self) -> str:
        """For a problem line of opwright-bench."""
        scale = str(self.scale_dtype).removeprefix("torch.")
        more = "-zero" * self.has_zero + "-fp4" * self.is_fp4
        return f"{self.kind}-g{self.group_size}-{scale}{more}"


FORMATS = {
    "u4-32": Format("u4", 32),
    "u4-32z": Format("u4", 32, has_zero=True),
    "u4-128": Format("u4", 128),
    "u4-128z": Format("u4", 128, has_zero=True),
    "u8-128": Format("u8", 128),
    "mxfp4": Format("u4", 32, is_fp4=True),
    "fp8": Format("e4m3", 128, scale_dtype=torch.float32),
}


def two_a_byte(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


class Weights:
    """A matrix [n, k], where k is a multiple of twice the group size. `codes` has a byte each."""

    def __init__(self, format: Format, n: int, k: int) -> None:
        self.format, self.shape = format, (n, k)
        groups, levels = (n, k // format.group_size), 2**format.bits
        self.codes = torch.randint(levels, (n, k), dtype=torch.uint8)
        if format.kind == "e4m3":
            self.codes[self.codes & 0x7F == 0x7F] = 0  # NaN
        self.scale = ((1 + torch.rand(groups)) / 256).to(format.scale_dtype)
        self.zero = torch.randint(levels, groups, dtype=torch.uint8) if format.has_zero else None

    def stored_codes(self) -> Tensor:
        return two_a_byte(self.codes) if self.format.bits == 4 else self.codes

    @functools.cached_property
    def packed(self) -> Tensor:
        packed: Tensor = opw.pack_groups(
            self.stored_codes(),
            self.scale,
            kind=self.format.kind,
            group_size=self.format.group_size,
            zero=self.zero,
            table=torch.tensor(_FP4, dtype=torch.int8) if self.format.is_fp4 else None,
        )
        return packed

    def _rows(self, rows: Tensor) -> Tensor:
        """In float64."""
        codes = self.codes[rows].view(len(rows), -1, self.format.group_size)
        if self.format.kind == "e4m3":
            values = codes.view(torch.float8_e4m3fn).double()
        elif self.format.is_fp4:
            values = torch.tensor(_FP4).double()[codes.long()]
        elif self.zero is None:
            values = codes.double() - 2 ** (self.format.bits - 1)
        else:
            values = codes.double() - self.zero[rows, :, None]
        return (values * self.scale[rows, :, None]).flatten(1)

    def check(self, name: str, x: Tensor, out: Tensor) -> None:
        """Sampled rows and columns. int8 activations and bf16 results cost under 1% of the norm."""
        rows, columns = (torch.linspace(0, size - 1, 64).long() for size in out.shape)
        want = x[rows].double() @ self._rows(columns).T
        if not (out[rows][:, columns] - want).norm() < 0.02 * want.norm():
            raise RuntimeError(f"{name} is wrong at {len(x)} rows of {self.shape}, {self.format}")
