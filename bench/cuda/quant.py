"""W8A8 beside `torch._int_mm`, whose scaling `torch.compile` fuses into one more kernel."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

import opwright
from bench.cuda.case import Case, Inputs

_DTYPE = torch.bfloat16


def _floats(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=_DTYPE, device="cuda")


def _codes(*shape: int) -> Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8, device="cuda")


def _scales(count: int) -> Tensor:
    return torch.rand(count, device="cuda") / 100


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(-1).float()
    return (x * (127 / peak[:, None])).round().to(torch.int8), peak / 127


def _multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    # `_int_mm` takes more than 16 rows, and n and k in multiples of 8.
    if m <= 16 or k % 8:
        a = pad(a, (0, -k % 8, 0, 32 - m if m <= 16 else 0))
    if n % 8 or k % 8:
        b = pad(b.T, (0, -k % 8, 0, -n % 8)).T
    return (torch._int_mm(a, b)[:m, :n] * b_scale * a_scale[:, None] + bias).to(_DTYPE)


def _linear(x: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor) -> Tensor:
    a, a_scale = _quantize(x)
    return _multiply(a, b, a_scale, b_scale, bias)


def _matmul_case(m: int, n: int, k: int, *, row_major_b: bool = False) -> Case:
    def make() -> Inputs:
        b = _codes(k, n) if row_major_b else _codes(n, k).T
        return _codes(m, k), b, _scales(m), _scales(n), _floats(n)

    shape = f"{m} x {n} x {k}" + (", row-major b" if row_major_b else "")
    ours = functools.partial(opwright.quant_matmul, out_dtype=_DTYPE)
    return Case("quant_matmul", shape, make, ours, _multiply, 2**-7, 2 * m * n * k, torch.int8)


def _linear_case(m: int, n: int, k: int, block_size: int | None = None) -> Case:
    def make() -> Inputs:
        return _floats(m, k), _codes(n, k).T, _scales(n), _floats(n)

    # PyTorch has no int8 product with scale blocks, so it does less work than we do.
    blocks = f", blocks of {block_size} (peer: per token)" if block_size else ""
    ours = functools.partial(opwright.quant_linear, block_size=block_size)
    shape = f"{m} x {n} x {k}{blocks}"
    return Case("quant_linear", shape, make, ours, _linear, 2**-5, 2 * m * n * k, torch.int8)


CASES = [
    Case(
        "quantize_per_token",
        "32768 x 4096",
        lambda: (_floats(32768, 4096),),
        opwright.quantize_per_token,
        _quantize,
        tolerance=1.5 / 127,  # PyTorch divides by way of the reciprocal, which moves a few codes
    ),
    _matmul_case(1, 14336, 4096),
    _matmul_case(16, 4096, 14336),
    _matmul_case(256, 4096, 4096),
    _matmul_case(4096, 14336, 4096),
    _matmul_case(333, 1000, 1111),
    _matmul_case(2048, 4096, 4096, row_major_b=True),
    _linear_case(2048, 4096, 14336),
    _linear_case(1, 14336, 4096, 128),
    _linear_case(256, 14336, 4096, 128),
    _linear_case(2048, 4096, 4096, 128),
]
