"""Llama-4's experts.

The model stacks them, as [experts, inputs, outputs]. In a quantized checkpoint, transformers and
vLLM look for three linear layers per expert instead, whether those are int8 or not.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opwright.hf._private import SequentialLlama4TextExperts


def stacked_experts(model: torch.nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: m for name, m in modules if type(m).__name__ == "Llama4TextExperts"}


def split_tensors(model: torch.nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict, with views of a linear layer's weight in place of the stacks."""
    state = dict(state)
    for name in stacked_experts(model):
        if f"{name}.gate_up_proj" in state:
            gate, up = state.pop(f"{name}.gate_up_proj").chunk(2, -1)
            stacks = {"gate": gate, "up": up, "down": state.pop(f"{name}.down_proj")}
            for part, stack in stacks.items():
                state |= {f"{name}.{i}.{part}_proj.weight": w.T for i, w in enumerate(stack)}
    return state


def split_modules(model: Any, stored_names: Iterable[str]) -> dict[str, Any]:
    """Gives a model that is still empty a layer per expert, if the checkpoint has that layout.

    Returns the modules that it took out.
    """
    if not any(".experts.0." in name for name in stored_names):
        return {}
    taken = stacked_experts(model)
    for name in taken:
        layers = SequentialLlama4TextExperts(model.config.get_text_config())
        model.set_submodule(name, layers)
    return taken


def restack_floats(model: Any, taken: dict[str, Any]) -> None:
    """Puts a module back wherever none of its experts turned out to be int8."""
    for name, module in taken.items():
        experts = model.get_submodule(name)
        parts = [(expert.gate_proj, expert.up_proj, expert.down_proj) for expert in experts]
        if all(isinstance(layer, torch.nn.Linear) for layers in parts for layer in layers):
            gate, up, down = (
                torch.stack([layer.weight.detach().T for layer in layers])
                for layers in zip(*parts, strict=True)
            )
            module.gate_up_proj = torch.nn.Parameter(torch.cat([gate, up], -1))
            module.down_proj = torch.nn.Parameter(down)
            model.set_submodule(name, module.eval())
