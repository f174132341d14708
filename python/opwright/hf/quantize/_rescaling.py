"""Which modules smoothing has rescaled, and by what. An adapter is made for unscaled weights.

A module remembers its factors. A checkpoint has no place for them, so its config only names the
modules.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from opwright.hf._summary import with_stars

_ATTRIBUTE = "_rescaling"
_CONFIG_KEY = "smoothed_modules"
_WRAPPED = re.compile(r"\.(base_layer|original_module)")  # what PEFT adds to a name


class _Rescaling(NamedTuple):
    """The weight [outputs, inputs] was multiplied by both."""

    inputs: Tensor
    outputs: Tensor

    def of_weight(self) -> Tensor:
        return self.outputs[:, None] * self.inputs


def rescaling_of(module: torch.nn.Module) -> _Rescaling | None:
    return vars(module).get(_ATTRIBUTE)


def note(module: torch.nn.Module, inputs: Tensor | float = 1, outputs: Tensor | float = 1) -> None:
    old = rescaling_of(module) or _Rescaling(*torch.ones(2, 1, device="cpu"))
    vars(module)[_ATTRIBUTE] = _Rescaling(old.inputs * inputs, old.outputs * outputs)


def hand_over(old: torch.nn.Module, new: torch.nn.Module) -> None:
    if rescaling := rescaling_of(old):
        vars(new)[_ATTRIBUTE] = rescaling


def _patterns_in(model: Any) -> dict[torch.nn.Module, str]:
    """The same for a layer of each block, in a task's model and in its base, adapted or not."""
    prefix = f"{model.base_model_prefix}."
    return {
        module: with_stars(_WRAPPED.sub("", name)).removeprefix(prefix)
        for name, module in model.named_modules()
    }


def describe(model: Any, config: Any) -> None:
    patterns = {pattern for module, pattern in _patterns_in(model).items() if rescaling_of(module)}
    if patterns:
        setattr(config, _CONFIG_KEY, sorted(patterns.union(getattr(config, _CONFIG_KEY, ()))))


def rescaled_modules(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Also those whose factors are lost, as after `load`."""
    found = set(filter(rescaling_of, model.modules()))
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            places = _patterns_in(part)
            lost = set(getattr(part.config, _CONFIG_KEY, ())) - {places.get(m) for m in found}
            found |= {module for module, pattern in places.items() if pattern in lost}
    return found
