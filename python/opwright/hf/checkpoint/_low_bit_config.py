"""The `config_groups` for low-bit weights, and which of those transformers can read.

For it to open a model, a quantizer must keep to this:
- The group size divides the number of inputs.
- If `reads_experts`, experts have no zeros, and all have the same bits and group size.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import torch

from opwright.hf.checkpoint import _compressed
from opwright.hf.checkpoint._low_bit import HeldWeight, stored_keys
from opwright.hf.checkpoint._renaming import (
    as_stored,
    converted_on_loading,
    misread_by_transformers,
)
from opwright.hf.layers import _experts

_NUMBER = re.compile(r"(?<![^.])(\d+)(?![^.])")

# ---- Groups of layers ----


def config_groups(
    model: Any, weights: Iterable[HeldWeight], is_saving: bool
) -> list[dict[str, Any]]:
    """Those of experts come first, since transformers takes the first for all experts. The widest
    codes follow: with `dequantize=True` it takes the next group for all other layers, and would
    fail on narrower codes, but misread wider ones.

    Args:
        is_saving: Whether the targets include the stored names, which vLLM matches.
    """
    alike: dict[tuple[bool, int, str], list[HeldWeight]] = {}
    for weight in weights:
        order = not weight.is_experts, -weight.form.bits, json.dumps(weight.scheme())
        alike.setdefault(order, []).append(weight)
    groups = []
    for _, members in sorted(alike.items(), key=lambda item: item[0]):
        keys = [weight.key for weight in members]
        keys += stored_keys(model, members) if is_saving else ()
        layers = [key.removesuffix(".weight") for key in keys]
        if members[0].is_experts:
            layers = [re.sub(r"(?<=\.experts\.)\d+", "*", layer) for layer in layers]
            layers += [weight.key.rpartition(".")[0] for weight in members]
        target = _pattern_for(layers, model.base_model_prefix)
        if not members[0].is_experts:  # that word marks the group of the routed experts
            target = target.replace("experts", "expert[s]")
        groups.append({"targets": [f"re:{target}"], **members[0].scheme()})
    return groups


def _pattern_for(layers: list[str], base_model: str) -> str:
    """One for all, since transformers warns of each target that it does not find.

    `AutoModel` opens a task model's checkpoint and the reverse, so the base model's prefix is
    optional.
    """
    numbers: dict[tuple[str, str], list[str]] = {}  # by what is before and after the first number
    for layer in dict.fromkeys(layer.removeprefix(f"{base_model}.") for layer in layers):
        before, number, after = [*_NUMBER.split(layer, maxsplit=1), "", ""][:3]
        numbers.setdefault((before, after), []).append(number)
    endings: dict[str, list[str]] = {}
    for (before, after), own in numbers.items():
        endings.setdefault(re.escape(before) + _one_of(own), []).append(re.escape(after))
    families = [start + _one_of(own) for start, own in endings.items()]
    prefix = f"({re.escape(base_model)}\\.)?" if base_model else ""
    return f"{prefix}{_one_of(families)}$".replace(r"\*", r"\d+")


def _one_of(patterns: list[str]) -> str:
    return f"({'|'.join(patterns)})" if patterns[1:] else patterns[0]


def format_of(groups: list[dict[str, Any]]) -> str:
    """Of the whole config. Embeddings and tied heads, which cannot be packed, do not count."""
    formats = {group["format"] for group in groups} - {_compressed.DENSE}
    if len(formats) > 1:
        return "mixed-precision"
    return str(formats.pop() if formats else _compressed.PACKED)


# ---- What transformers can read ----


def reads_experts(model: Any, name: str) -> bool:
    """Whether it can read these float experts of a transformers model once they are low-bit.

    It dequantizes only those that it stacks from a linear layer for each expert.
    """
    module = model.get_submodule(name)
    shapes = {f"{name}.{own}": getattr(module, own).shape for own in _experts.weight_names(module)}
    stacks = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return _are_stacked_on_loading(model, as_stored(model, stacks))


def _are_stacked_on_loading(model: Any, stored: dict[str, torch.Tensor]) -> bool:
    are_layers = all(key.endswith(".weight") and t.ndim == 2 for key, t in stored.items())
    return are_layers and len(converted_on_loading(model, stored)) == len(stored)


def _misread_layer(model: Any, keys: Iterable[str]) -> str | None:
    """A rule that splits or joins would treat `weight_shape` and packed zeros as rows."""
    keys = list(keys)
    return next(iter(converted_on_loading(model, keys)), misread_by_transformers(model, keys, ()))


def prefers_own_names(model: Any, weights: Iterable[HeldWeight]) -> bool:
    """Whether transformers can read the layers under their names in the model, but not under
    those of its float checkpoints."""
    layers = [weight for weight in weights if not weight.is_experts]
    is_misread = _misread_layer(model, stored_keys(model, layers)) is not None
    return is_misread and not converted_on_loading(model, [weight.key for weight in layers])


def unreadable(model: Any, weights: Iterable[HeldWeight]) -> str | None:
    """Low-bit weights of this model that it would misread, or fail on without saying why."""
    layers: list[HeldWeight] = []
    experts: list[HeldWeight] = []
    for weight in weights:
        (experts if weight.is_experts else layers).append(weight)
        form, size = weight.form, weight.scheme()["weights"].get("group_size", 1)
        if weight.needs_weight and not _compressed.can_keep_weight(form):
            return "packed embeddings or tied weights"
        if form.order is not None:
            return "reordered columns"
        if form.in_features % size:
            return f"groups of {size} in a row of {form.in_features}"
    if experts and not _are_stacked_on_loading(model, stored_keys(model, experts)):
        return "low-bit experts that are stored as stacks"
    if len({json.dumps(weight.scheme()) for weight in experts}) > 1:
        return "experts in several formats"
    for weight in experts[:1]:
        arguments = weight.scheme()["weights"]
        if not arguments["symmetric"] or arguments["strategy"] in ("tensor_group", "block"):
            return "experts with zeros, blocks or a global scale"
    return _misread_layer(model, stored_keys(model, layers))
