"""quant_linear_grad."""

from __future__ import annotations

import torch
from torch import Tensor

import opwright
from bench.cuda.case import Case, Inputs

_SIZE = 4096


def _make() -> Inputs:
    b = torch.randint(-127, 128, (_SIZE, _SIZE), dtype=torch.int8, device="cuda").T
    out_grad = torch.randn(_SIZE, _SIZE, dtype=torch.bfloat16, device="cuda")
    return b, torch.rand(_SIZE, device="cuda") / 127, out_grad


def _ours(b: Tensor, b_scale: Tensor, out_grad: Tensor) -> object:
    return opwright.quant_linear_grad(out_grad, b, b_scale, out_grad)[0]  # x gives only its shape


def _peer(b: Tensor, b_scale: Tensor, out_grad: Tensor) -> Tensor:
    """In float32, as the op promises."""
    return ((out_grad * b_scale) @ b.T.float()).to(out_grad.dtype)


CASES = (
    Case(
        "quant_linear_grad",
        f"{_SIZE}x{_SIZE}x{_SIZE} bfloat16, against float32",
        _make,
        _ours,
        _peer,
        tolerance=2**-7,
        operations=3 * 2 * _SIZE**3,  # a product for each term
    ),
)
