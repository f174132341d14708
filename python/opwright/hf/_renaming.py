"""Scales through transformers' renaming, stacking and splitting of stored weights.

Its rules know only the weights. A column of scales must go the same way.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from opwright.hf._files import Stored


class Renaming:
    """From the tensors of a checkpoint to those of a model."""

    def __init__(self, model: Any, tensors: dict[str, Stored]) -> None:
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._model, state = model, model.state_dict()
        self._rules = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._patterns: dict[str, Any] = {}
        self.parts: dict[str, list[Stored]] = {}  # by the first of the tensors that they make
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            name, self._patterns[key] = (
                (key, None) if name not in state and key in state else (name, pattern)
            )
            self.parts.setdefault(name, []).append(tensors[key])

    def convert(
        self, name: str, stand_in: Callable[[Stored], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """What becomes of some tensor in place of each part."""
        parts = self.parts[name]
        if not self._patterns[parts[0].key]:
            return {name: stand_in(parts[0])}
        rule: Any = copy.deepcopy(self._rules[self._patterns[parts[0].key]])
        for stored in parts:
            rule.add_tensor(name, stored.key, self._patterns[stored.key], stand_in(stored))
        try:
            made = rule.convert(name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            raise parts[0].fault(f"does not fit the other parts of `{name}`: {error}") from None
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class _KeepColumns:
    """The last step in saving scales. Older versions drop every axis of size 1 when they split."""

    @property
    def reverse_op(self) -> _KeepColumns:
        return self

    def convert(self, tensors: dict[str, torch.Tensor], **options: Any) -> dict[str, torch.Tensor]:
        return {
            key: t[:, None] if torch.is_tensor(t) and t.ndim == 1 else t
            for key, t in tensors.items()
        }


def save_scales_like_weights(model: Any) -> None:
    """Gives each rule for saving a weight a twin for its scale."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    known = [rule._original_source_patterns for rule in rules]
    twins = []
    for rule in rules:
        sides = rule._original_source_patterns, rule._original_target_patterns
        sources, targets = (
            [re.sub(r"(weight|proj)(\$?)$", r"\1_scale\2", p) for p in side] for side in sides
        )
        if sources not in known and targets != sides[1]:
            twin = type(rule)(
                sources,
                targets,
                *([[_KeepColumns(), *rule.operations]] if hasattr(rule, "operations") else []),
            )
            twin.scope_prefix, twin.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
            twins.append(twin)
    model._weight_conversions = [*rules, *twins]
