"""rmsnorm_rope and its gradient, at the width of DeepSeek-V4's compressor."""

from __future__ import annotations

import torch

import opwright
from bench.cuda.case import Case, Inputs

_BATCH, _ROWS, _WIDTH, _PAIRS = 16, 8192, 512, 32
_EPS = 1e-6


def _rows() -> torch.Tensor:
    return torch.randn(_BATCH, _ROWS, _WIDTH, dtype=torch.bfloat16, device="cuda")


def _make() -> Inputs:
    angles = torch.randn(_ROWS, _PAIRS, device="cuda")
    return _rows(), torch.randn(_WIDTH, device="cuda"), angles.cos(), angles.sin()


def _rotate(rows: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = rows[..., -2 * _PAIRS :].unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([rows[..., : -2 * _PAIRS], pairs.to(rows.dtype)], -1)


def _forward_in_torch(*inputs: torch.Tensor) -> torch.Tensor:
    x, weight, cos, sin = inputs
    return _rotate(torch.rms_norm(x, [_WIDTH], weight.to(x.dtype), _EPS), cos, sin)


def _backward_in_torch(*inputs: torch.Tensor) -> Inputs:
    x, weight, cos, sin, out_grad = inputs
    factor = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + _EPS)
    normed, turned = x * factor, _rotate(out_grad, cos, -sin)
    grad = turned * weight
    x_grad = factor * (grad - normed * (grad * normed).mean(-1, keepdim=True))
    return x_grad.to(x.dtype), (turned * normed).sum((0, 1))


_SHAPE = f"{_BATCH}x{_ROWS}x{_WIDTH} bfloat16"
CASES = [
    Case("rmsnorm_rope", _SHAPE, _make, opwright.rmsnorm_rope, _forward_in_torch, 2e-2),
    Case(
        "rmsnorm_rope_grad",
        _SHAPE,
        lambda: (*_make(), _rows()),
        opwright.rmsnorm_rope_grad,
        _backward_in_torch,
        2e-2,
    ),
]
