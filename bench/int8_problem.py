"""W8A8 problems at the sizes of real layers, and Opwright on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import opwright as opw
from bench.memory import copies

# m, n and k. Each model's layers are spread over the range of m.
SHAPES = {
    "Llama-3 8B": (
        *((1, 14336, 4096), (4, 4096, 14336), (16, 4096, 4096), (64, 1024, 4096)),
        *((256, 4096, 14336), (2048, 4096, 4096)),
    ),
    "Qwen2.5 7B": ((2, 18944, 3584), (32, 3584, 18944), (512, 3584, 3584)),
    "Qwen2.5 3B": ((8, 11008, 2048), (128, 2048, 11008)),
    "Qwen2.5 1.5B": ((3, 1536, 8960), (1024, 8960, 1536)),
    "Qwen2.5 0.5B": ((1, 896, 896), (24, 4864, 896), (256, 896, 4864)),
    "GPT-2": ((1, 2304, 768), (12, 768, 3072), (128, 3072, 768), (1024, 768, 768)),
    "ragged": ((7, 2501, 1999), (77, 5003, 777), (333, 1000, 1111)),
}
ALL_SHAPES = sorted(shape for shapes in SHAPES.values() for shape in shapes)


@dataclass
class Problem:
    a: torch.Tensor
    b: torch.Tensor
    a_scale: torch.Tensor
    b_scale: torch.Tensor
    out: torch.Tensor

    @classmethod
    def draw(cls, m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Problem:
        a, weight = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
        out = torch.empty(m, n, dtype=dtype)
        return cls(a, weight.T, torch.rand(m) / 64, torch.rand(n) / 64, out)

    @property
    def label(self) -> str:
        return ", ".join(map(str, (*self.out.shape, self.a.shape[1])))

    @property
    def is_cold(self) -> bool:
        return len(self.a) <= 64

    def gops(self, seconds: float) -> float:
        return 2 * self.out.numel() * self.a.shape[1] / seconds / 1e9

    def is_right(self, out: torch.Tensor) -> bool:
        """Sampled rows and columns, within one rounding of bf16."""
        rows, columns = (torch.linspace(0, size - 1, 64).long() for size in out.shape)
        sums = self.a[rows].double() @ self.b[:, columns].double()
        want = sums * self.b_scale[columns] * self.a_scale[rows, None]
        return torch.allclose(out[rows][:, columns].double(), want, rtol=2**-7, atol=0)

    def check(self, name: str, out: torch.Tensor) -> None:
        if not self.is_right(out):
            raise RuntimeError(f"{name} is wrong at {self.label}")

    def ours(self, b: torch.Tensor, out: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        weights = itertools.cycle(copies(b, cold=self.is_cold))
        return lambda: opw.quant_matmul(
            self.a, next(weights), self.a_scale, self.b_scale, None, self.out.dtype, out=out
        )
