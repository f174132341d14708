"""Norms and activations."""

from __future__ import annotations

import copy
import inspect
import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright._torch import private as torch_private
from opwright.hf.layers._derivatives import is_transformed, twice_differentiable
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    needs_grad,
    results_match,
)


def _normalise(module: Any, settings: dict[str, Any], x: Tensor, gate: Tensor | None) -> Tensor:
    eps, group = getattr(module, settings["eps"]), settings["group_size"]
    gating = settings["gate_last"], settings.get("activation", "silu")
    return opwright.rmsnorm_gated(x, module.weight, None, gate, eps, group, *gating)


def _arguments(module: Any) -> list[str]:
    return list(inspect.signature(innermost(type(module).forward)).parameters)[1:]


def _with_weight(module: Any, weight: Tensor) -> Any:
    twin = copy.copy(module)
    vars(twin).update(torch_private.as_attributes(parameters={"weight": weight}))
    return twin


def _recognise_norm(module: Any, is_gated: bool) -> dict[str, Any]:
    """Compares each form of RMS norm with a copy of the module that has random weights. One input
    row is so small that eps matters."""
    weights = dict(module.named_parameters())
    eps = next((name for name in ("variance_epsilon", "eps") if hasattr(module, name)), None)
    arguments = ["hidden_states", "gate"] if is_gated else ["hidden_states"]
    if list(weights) == ["weight"] and eps and _arguments(module) == arguments:
        width = len(module.weight)
        twin = _with_weight(module, fixed_randn(width))
        x = fixed_randn(2, 2, width) * torch.tensor([[1], [1e-3]], device="cpu")
        gate = fixed_randn(3, 2, width)[1:] if is_gated else None
        groups = getattr(module, "group_size", 0), width // getattr(module, "n_groups", 1), 0
        for act, group, gate_last in itertools.product(("silu", "sigmoid"), groups, (False, True)):
            settings = {"eps": eps, "group_size": group, "gate_last": gate_last, "activation": act}
            theirs = partial(twin.forward, *(x, gate)[: 1 + is_gated])
            if results_match(partial(_normalise, twin, settings, x, gate), theirs):
                return settings
    raise UnrecognisedError("it is no RMS norm that we know")


class GatedNorm(Replacement, kind="gated_norm"):
    label = "gated RMS norm"
    weight: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return type(module).__name__.endswith("RMSNormGated")

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        return _recognise_norm(module, is_gated=True)

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        if can_run(hidden_states, self.weight) and not is_transformed():
            return _normalise(self, self._opwright, hidden_states, gate)
        return self._original.forward(self, hidden_states, gate)


class Norm(Replacement, kind="norm"):
    label = "RMS norm"
    weight: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        # The name comes first, since asking a quantized layer for its weight unpacks it.
        is_named_so = type(module).__name__.endswith("RMSNorm")
        if not is_named_so or "weight" in dict(module.named_buffers(recurse=False)):
            return False  # Falcon-Mamba's norms have such a weight, and do not use it
        return hasattr(module, "weight") and hasattr(module, "variance_epsilon")

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        return _recognise_norm(module, is_gated=False)

    def forward(self, hidden_states: Tensor) -> Any:
        # If input and weight differ in dtype, models disagree on the dtype of the result.
        weight = self.weight
        if not can_run(hidden_states) or hidden_states.dtype != weight.dtype or is_transformed():
            return self._original.forward(self, hidden_states)
        result = _normalise(self, self._opwright, hidden_states, None)
        return twice_differentiable(result, self._run_theirs, hidden_states, weight)

    def _run_theirs(self, hidden_states: Tensor, weight: Tensor) -> Any:
        return self._original.forward(_with_weight(self, weight), hidden_states)


class LayerNorm(Replacement, kind="layer_norm"):
    """With gradients PyTorch's is the faster one, up to thousands of rows."""

    label = "layer norm, unless it needs gradients"
    weight: Tensor
    bias: Tensor | None
    eps: float

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        is_plain = type(module) is torch.nn.LayerNorm
        return is_plain and isinstance(module.weight, Tensor) and module.weight.ndim == 1

    def forward(self, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        suits = can_run(input) and input.dtype == weight.dtype and not input.is_nested
        # A compiler fuses PyTorch's with the ops around it.
        is_special = torch.compiler.is_compiling() or is_transformed()
        if not suits or is_special or needs_grad(input, weight, bias):
            return self._original.forward(self, input)
        return opwright.layer_norm(input, weight, bias, self.eps)


class Gelu(Replacement, kind="gelu"):
    """GPT-2 computes its GELU with eight elementwise ops, each a pass over the tensor."""

    label = "GELU in one pass"

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return type(module).__name__ == "NewGELUActivation"

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        x = 3 * fixed_randn(100)
        if not results_match(partial(cls.forward, module, x), partial(module.forward, x)):
            raise UnrecognisedError("it is no GELU that we know")
        return {}

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, approximate="tanh")


class PReLU(Replacement, kind="prelu"):
    label = "PReLU"
    weight: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.PReLU)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        if type(module).forward is not torch.nn.PReLU.forward:
            raise UnrecognisedError("it has a `forward` of its own")
        return {}

    def forward(self, input: Tensor) -> Any:
        if not can_run(input, self.weight):
            return self._original.forward(self, input)
        if self.weight.numel() == 1:
            return opwright.prelu(input, self.weight)
        return opwright.prelu(input, self.weight, mode="channel")
