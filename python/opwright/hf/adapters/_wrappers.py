"""PEFT's wrappers around quantized layers: preparing them, and quantizing what they hold."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from opwright._torch.private import (
    children_of,
    forward_hooks_of,
    forward_pre_hooks_of,
    parameters_of,
)
from opwright.hf import _private
from opwright.hf.adapters import _support
from opwright.hf.adapters._stand_ins import StandIn, layer_behind, standing_in
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.layers._swap import Replacement
from opwright.hf.quantize._rescaling import rescaling_of
from opwright.nn._float_weight import FloatOrigin

_TRAINED_WHOLE = {"modules_to_save", "token_adapter"}


def _places_of_wrappers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """The parent and the name of each outermost one, except within what PEFT trains whole."""
    for name, child in children_of(module).items():
        if hasattr(type(child), "get_base_layer"):
            yield module, name, child
        elif child is not None and _TRAINED_WHOLE.isdisjoint(children_of(child)):
            yield from _places_of_wrappers(child)


# ---- After PEFT has wrapped a quantized layer ----


def prepare(model: nn.Module) -> None:
    """The model has its stand-ins."""
    names = {module: name for name, module in model.named_modules()}
    layers = [module.layer for module in names if isinstance(module, StandIn)]
    borrowers = [layer for layer in layers if getattr(layer, "_lender", None) is not None]
    for _, _, wrapper in _places_of_wrappers(model):
        base = wrapper.get_base_layer()
        if not isinstance(base, StandIn) or isinstance(layer := base.layer, Replacement):
            continue
        dtype = next(base.parameters()).dtype
        origin = layer._origin or FloatOrigin(names[wrapper], dtype, False, False)
        layer._origin = dataclasses.replace(origin, dtype=dtype, is_adapted=True)
        vars(wrapper)["_tied_heads"] = [head for head in borrowers if head._lender is layer]
        if rescaling_of(layer) and _follow_smoothing not in forward_pre_hooks_of(wrapper).values():
            wrapper.register_forward_pre_hook(_follow_smoothing)


@dataclasses.dataclass(eq=False)
class _Times:
    """A hook that multiplies a module's result."""

    factors: Tensor

    def __call__(self, module: nn.Module, inputs: Any, result: Tensor) -> Tensor:
        return result * self.factors.to(result)


def _follow_smoothing(wrapper: Any, _: Any) -> None:
    """The layer's weight is diag(outputs) W diag(inputs), so B A gets the same factors around it,
    and keeps the values that it has on the float model. Hot swapping may replace B at any time."""
    rescaling = rescaling_of(layer_behind(wrapper.get_base_layer()))
    assert rescaling
    for parts, factors in zip((wrapper.lora_dropout, wrapper.lora_B), rescaling, strict=True):
        for part in parts.values() if len(factors) > 1 else ():
            if not any(isinstance(hook, _Times) for hook in forward_hooks_of(part).values()):
                part.register_forward_hook(_Times(factors))


# ---- Quantizing a model that has adapters ----


def _configs_in(model: nn.Module) -> list[Any]:
    return [c for module in model.modules() for c in vars(module).get("peft_config", {}).values()]


def _innermost(wrapper: Any) -> Any:
    return _innermost(wrapper.base_layer) if hasattr(wrapper.base_layer, "base_layer") else wrapper


@contextmanager
def taken_off(model: nn.Module, left: dict[str, str]) -> Iterator[set[nn.Module]]:
    """Meanwhile the model has its own names and structure, and so gets the formats that it would
    get without adapters. A wrapper that cannot hold a quantized layer stays.

    Args:
        left: Its keys are names in the bare model, and become those in the adapted one.

    Yields:
        The modules whose weights an adapter was made for.
    """
    configs = _configs_in(model) if "peft" in sys.modules else []
    fitting = [c for c in configs if c.is_prompt_learning or not _support.unsupported_part(c)]
    is_mixed = any(type(module).__name__ == "MixedModel" for module in model.modules())
    if not configs or len(fitting) < len(configs) or is_mixed or _private.peft_feature().reason:
        yield set()
        return
    kinds = *LINEAR, nn.Embedding, _experts.Experts
    places = [
        (children_of(parent), name, wrapper)
        for parent, name, wrapper in _places_of_wrappers(model)
        if isinstance(base := wrapper.get_base_layer(), kinds)
        or _experts.Experts.claims(base)
        or layer_behind(base) is not None
    ]
    adapted = {wrapper.get_base_layer() for _, _, wrapper in places}
    if any(getattr(config, "bias", "none") == "all" for config in configs):
        adapted |= {m for m in model.modules() if parameters_of(m).get("bias") is not None}
    try:
        for children, name, wrapper in places:
            children[name] = wrapper.get_base_layer()
        yield adapted
    finally:
        notes = {model.get_submodule(name): note for name, note in left.items()}
        for children, name, wrapper in places:
            if children[name] is not wrapper:
                children_of(_innermost(wrapper))["base_layer"] = children[name]
                children[name] = wrapper
        left.clear()
        left.update({name: notes[m] for name, m in model.named_modules() if m in notes})
        with standing_in(model):
            prepare(model)
