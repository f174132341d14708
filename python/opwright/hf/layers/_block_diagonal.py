"""DeepSeek-V4's grouped output projection: an `nn.Linear` by its class, but no linear layer."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    results_match,
)


def _project(layer: Any, x: Tensor) -> Tensor:
    return opwright.block_diagonal_linear(x, layer.weight.unflatten(0, (layer.n_groups, -1)))


class BlockDiagonal(Replacement, kind="block_diagonal"):
    label = "block-diagonal linear"
    weight: Tensor
    n_groups: int

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.Linear) and hasattr(module, "n_groups")

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        if "weight" not in torch_private.parameters_of(module):
            raise UnrecognisedError("it has a parametrization")
        if module.bias is not None:
            raise UnrecognisedError("it has a bias")
        x = fixed_randn(2, 4, 3, 5)
        twin = SimpleNamespace(weight=fixed_randn(6, 5), bias=None, n_groups=3)
        if not results_match(lambda: _project(twin, x), lambda: type(module).forward(twin, x)):
            raise UnrecognisedError("it is no grouped projection that we know")
        return {}

    def forward(self, x: Tensor) -> Any:
        weight = self.weight
        if (
            can_run(x, weight)
            and (x.dtype == weight.dtype or torch.is_autocast_enabled("cpu"))
            and not amx_is_faster(weight.dtype, x.shape[:-2].numel())
            and not is_transformed()
        ):
            return _project(self, x)
        return self._original.forward(self, x)
