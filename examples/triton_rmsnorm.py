"""A port of `rmsnorm` to Triton, with its gradients. Without a GPU, Triton's interpreter runs it:

TRITON_INTERPRET=1 opwright sweep rmsnorm residual=none --port examples/triton_rmsnorm.py:rmsnorm
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _forward(x: Any, weight: Any, out: Any, width: Any, eps: Any, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, 0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + eps) * gain, inside)


@triton.jit
def _backward(
    x: Any, weight: Any, dout: Any, dx: Any, terms: Any, width: Any, eps: Any, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row, grad = tl.load(x + at, inside, 0).to(tl.float32), tl.load(dout + at, inside, 0)
    factor = tl.rsqrt(tl.sum(row * row) / width + eps)
    unit = row * factor
    unit_grad = grad.to(tl.float32) * tl.load(weight + columns, inside, 0).to(tl.float32)
    tl.store(dx + at, factor * (unit_grad - unit * tl.sum(unit * unit_grad) / width), inside)
    tl.store(terms + at, grad.to(tl.float32) * unit, inside)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = x.shape[1], eps, triton.next_power_of_2(x.shape[1])
        out = torch.empty_like(x)
        _forward[(len(x),)](x, weight, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = ctx.saved_tensors
        dx, terms = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        _backward[(len(x),)](x, weight, dout.contiguous(), dx, terms, *ctx.sizes)
        return dx, terms.sum(0).to(weight.dtype), None


def rmsnorm(input: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    """The sweep counts the options that are missing here as unsupported."""
    if weight is None:
        raise NotImplementedError("it needs a weight")
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return _Norm.apply(rows, weight.contiguous(), eps).view(input.shape)
