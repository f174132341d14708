"""transformers' rules that rename, stack and split weights between a checkpoint and a model.

They know only the weights. So a column of scales or of row numbers goes through them under its
weight's name.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from opwright.hf import _private as transformers_private
from opwright.hf._private import rename_source_key
from opwright.hf.checkpoint._files import Stored


def _rules_of(model: Any, key_mapping: Any = None) -> tuple[list[Any], list[Any]]:
    """The rules that only rename a tensor, and those that also stack, split or transpose it."""
    transformers_private.CHECKPOINTS.check()
    rules = transformers_private.conversion_rules_of(model, key_mapping)
    renamings = [rule for rule in rules if isinstance(rule, transformers_private.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, transformers_private.WeightConverter)]
    return renamings, converters


def _rules_for_stacking(converters: list[Any]) -> list[Any]:
    """Quantizers store a linear layer for each expert even where float checkpoints have stacks, as
    Qwen3-VL's do. They name them as in Qwen2-MoE, whose rules serve if the model has none."""
    if any("experts.*" in pattern for rule in converters for pattern in rule.source_patterns):
        return []
    return list(transformers_private.conversion_rules_of_type("qwen2_moe"))


class Renaming:
    """Maps a checkpoint's tensors to a model's.

    Args:
        key_mapping: That of `from_pretrained`.
        may_stack: Whether the model's experts are laid out as `_rules_for_stacking` assume.

    Attributes:
        unused: The names in `parts` that the model does not have.
        unknown_to_transformers: Those that only `_rules_for_stacking` can form.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, Stored],
        key_mapping: Any = None,
        may_stack: bool = False,
    ) -> None:
        renamings, converters = _rules_of(model, key_mapping)
        added = _rules_for_stacking(converters) if may_stack else []
        converters += added
        self._model, state = model, model.state_dict()
        self._rules = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._patterns: dict[str, Any] = {}
        self.parts: dict[str, list[Stored]] = {}  # by the first model tensor that they form
        for key in sorted(tensors, key=transformers_private.dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            name, self._patterns[key] = (
                (key, None) if name not in state and key in state else (name, pattern)
            )
            self.parts.setdefault(name, []).append(tensors[key])
        self.unused = self.parts.keys() - state.keys()
        self.unknown_to_transformers = {
            name
            for name, (first, *_) in self.parts.items()
            if self._rules.get(self._patterns[first.key]) in added
        }
        self.used_rules = [rule for rule in (*renamings, *converters) if rule.was_used()]

    def convert(
        self, name: str, tensor_for: Callable[[Stored], Tensor], place_of: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Applies the rule for `name` to `tensor_for(part)` of each of its stored parts.

        Some rules transpose or split to fit a parameter's shape. `place_of` gives the parameter.
        """
        parts = self.parts[name]
        if not self._patterns[parts[0].key]:
            return {name: tensor_for(parts[0])}
        rule: Any = copy.deepcopy(self._rules[self._patterns[parts[0].key]])
        for stored in parts:
            rule.add_tensor(name, stored.key, self._patterns[stored.key], tensor_for(stored))
        model = SimpleNamespace(config=self._model.config, get_parameter=place_of)
        try:
            made = rule.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise parts[0].fault(f"does not fit the other parts of `{name}`: {error}") from None
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What saving makes of these tensors, were they the model's parameters of those names."""
    view = copy.copy(model)
    view.get_parameter = tensors.__getitem__
    stored: dict[str, Tensor] = transformers_private.revert_weight_conversion(view, tensors)
    return stored


def scales_as_stored(model: Any, scales: dict[str, Tensor]) -> dict[str, Tensor]:
    """From scales by the name of their weight, to scales by their own stored name."""
    stored = as_stored(model, scales)
    # Older versions of transformers drop every axis of size 1 when they split a stack.
    return {f"{key}_scale": s[:, None] if s.ndim == 1 else s for key, s in stored.items()}


def converted_on_loading(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of these stored weights that a rule would stack, join, split or transpose."""
    rules = _rules_of(model)
    return [key for key in keys if rename_source_key(key, *rules)[1]]


def misread_by_transformers(model: Any, codes: Iterable[str], floats: Iterable[str]) -> str | None:
    """A tensor that its own loader would not bring to its layer, given these stored weights.

    It applies a converter for `.weight` to the scale as well, but not a renaming. It takes the
    parts of any other such converter for packed codes, and drops them. And when it dequantizes, it
    takes the first `weight` in a name for the tensor's.
    """
    rules = _rules_of(model)
    for key in codes:
        name, converted_by = rename_source_key(key, *rules)
        follows = converted_by or rename_source_key(f"{key}_scale", *rules)[0] == f"{name}_scale"
        if not follows or not key.endswith(".weight") or "weight." in name:
            return f"{key}_scale"
    for key in floats:
        if (rename_source_key(key, *rules)[1] or "").endswith(".weight"):
            return key
    return None
