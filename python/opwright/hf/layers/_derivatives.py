"""Our ops have one reverse-mode derivative. A model's own code supplies the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opwright._torch import private as torch_private


def is_transformed() -> bool:
    """Whether the call is inside `torch.func` or forward-mode AD."""
    return torch_private.is_in_functorch(if_unknown=False) or torch_private.is_in_forward_ad()


class _TwiceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, theirs: Callable[..., Tensor], result: Tensor, *inputs: Any) -> Tensor:
        ctx.theirs = theirs
        ctx.autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        ctx.save_for_backward(*inputs)
        return result.detach()  # `result` itself would count as a view, which nobody may write to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, grad, *(None for _ in needed)
        # Views, since one input may be another, or be computed from it.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        # PyTorch's fused attention has no second derivative either.
        with torch.autocast("cpu", *ctx.autocast), sdpa_kernel(SDPBackend.MATH):
            result = ctx.theirs(*inputs)
        wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)


def twice_differentiable(result: Tensor, theirs: Callable[..., Tensor], *inputs: Any) -> Any:
    """`result`, whose backward pass goes through `theirs(*inputs)` if it must create a graph."""
    if not result.requires_grad or torch.compiler.is_compiling():
        return result
    return _TwiceDifferentiable.apply(theirs, result, *inputs)
