"""prelu and its gradient, with a slope for each channel."""

from __future__ import annotations

import torch

import opwright
from bench.cuda.case import Case, Inputs


def _forward(x: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = opwright.prelu(x, alpha, mode="channel")
    return out


def _backward(x: torch.Tensor, alpha: torch.Tensor, out_grad: torch.Tensor) -> Inputs:
    return tuple(opwright.prelu_grad(x, alpha, out_grad, mode="channel"))


def _backward_in_torch(x: torch.Tensor, alpha: torch.Tensor, out_grad: torch.Tensor) -> Inputs:
    """What autograd runs."""
    x_grad, terms = torch.ops.aten._prelu_kernel_backward(out_grad, x, alpha.view(1, -1, 1, 1))
    return x_grad, terms.sum((0, 2, 3))


def _cases(shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> list[Case]:
    def images() -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout).normal_()

    def make() -> Inputs:
        return images(), torch.rand(shape[1], dtype=dtype, device="cuda")

    words = ["x".join(map(str, shape)), str(dtype).removeprefix("torch.")]
    name = " ".join([*words, "channels last"] if layout == torch.channels_last else words)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    return [
        Case("prelu", name, make, _forward, torch.prelu),
        Case(
            "prelu_grad",
            name,
            lambda: (*make(), images()),
            _backward,
            _backward_in_torch,
            tolerance,
        ),
    ]


CASES = [
    *_cases((64, 64, 112, 112), torch.float32, torch.contiguous_format),
    *_cases((128, 64, 112, 112), torch.bfloat16, torch.contiguous_format),
    *_cases((128, 64, 112, 112), torch.bfloat16, torch.channels_last),
    *_cases((1024, 2048, 7, 7), torch.bfloat16, torch.contiguous_format),
    *_cases((32, 3, 1024, 1024), torch.float16, torch.channels_last),
]
