"""Float linear layers, where the float engine beats PyTorch's BLAS."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

import opwright
from opwright import _native
from opwright._torch import private as torch_private
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    needs_grad,
    original_of,
    results_match,
)

LINEAR = torch.nn.Linear, Conv1D

_MIN_WEIGHTS = 1 << 17  # in a smaller layer, the overhead of our Python call exceeds the gain
_LARGE_WEIGHTS = 1 << 22
_FEW_ROWS = 8


def _max_rows(dtype: torch.dtype, isa: str, mkl_is_slow: bool) -> float:
    """The most input rows for which our GEMM is faster than PyTorch's BLAS.

    With few rows, BLAS reads the weights well below memory bandwidth. It has no tuned 16-bit GEMM
    for AVX2, and MKL is not tuned for every CPU.
    """
    if dtype != torch.float32:
        return math.inf if isa == "avx2" else _FEW_ROWS
    if mkl_is_slow and torch.backends.mkl.is_available() and isa != "portable":
        return math.inf if isa.startswith("avx512") else 256
    return _FEW_ROWS


_MAX_ROWS = {
    dtype: _max_rows(dtype, opwright.isa(), _native.mkl_is_slow())
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
}


def ours_is_faster(input: Tensor, weight: Tensor, is_frozen: bool = False) -> bool:
    """Whether `opwright.linear` should stand in for PyTorch's product. With gradients, it does only
    for a layer that `is_frozen`, as under an adapter."""
    rows = input.shape[:-1].numel()
    is_special = (
        (torch.is_grad_enabled() and not is_frozen)
        or torch.is_autocast_enabled("cpu")
        or torch.compiler.is_compiling()
        or is_transformed()
    )
    most = _MAX_ROWS.get(weight.dtype, 0)
    # Where BLAS is slow on more than a few rows, it is so on any number in a large layer.
    has_no_limit = most > _FEW_ROWS and weight.numel() >= _LARGE_WEIGHTS
    suits = not is_special and (has_no_limit or rows <= most) and input.dtype == weight.dtype
    return suits and can_run(input, weight) and not amx_is_faster(weight.dtype, rows)


def is_plain(layer: torch.nn.Module) -> bool:
    """Whether its class computes just the product and the bias."""
    original = original_of(layer)
    if original.forward in (torch.nn.Linear.forward, Conv1D.forward):
        return True
    return original.__name__ == "FalconLinear" and _computes_linear(original.forward)


@functools.cache
def _computes_linear(forward: Any) -> bool:
    x, twin = fixed_randn(2, 5), SimpleNamespace(weight=fixed_randn(3, 5), bias=fixed_randn(3))
    return results_match(lambda: x @ twin.weight.T + twin.bias, lambda: forward(twin, x))


class _FrozenProduct(torch.autograd.Function):
    """It is linear in the input, so it keeps none, and its gradient is such a product too."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(weight)
        return opwright.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _FrozenProduct.apply(grad, ctx.saved_tensors[0].T, None), None, None


class Linear(Replacement, kind="linear"):
    label = "linear, unless it is being trained"
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def claims(cls, module: Any) -> bool:
        weight = getattr(module, "weight", None) if isinstance(module, LINEAR) else None
        is_large = weight is not None and weight.numel() >= _MIN_WEIGHTS
        return is_large and is_plain(module)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        if "weight" not in torch_private.parameters_of(module):
            raise UnrecognisedError("it has a parametrization")
        return {}

    def forward(self, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if not ours_is_faster(input, weight, is_frozen=not needs_grad(weight, bias)):
            return self._original.forward(self, input)
        product: Any = _FrozenProduct.apply if needs_grad(input) else opwright.linear
        return product(input, weight.T if isinstance(self, Conv1D) else weight, bias)
