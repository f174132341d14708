"""What a linear layer is for, judged by its name and its position in the model.

Routers, gates and classifiers hold few weights, and a small error in them changes a decision. So
they stay float. The names here are those of transformers' models.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel

from opwright.hf import _private as transformers_private
from opwright.hf.layers._linear import LINEAR

_ROUTER_CLASS = re.compile(r"(Router|Gating|Scorer)$")
_GATE_CLASS = re.compile(r"(Gate|GatedResidual|GatedRMSNorm)$")
_GATE_WORDS = {"gate", "g", "wg", "igate", "fgate", "ogate"}
_ATTENTION_WORDS = {"q", "k", "v", "o", "kv", "query", "key", "value", "out"}
_CLASSIFIER = re.compile(r"(?![qkv]_)(\w+_)?(classifier|class_embed|head|logit|score)s?")
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_HEAD_COUNTS = "num_heads", "n_heads", "num_attention_heads", "num_v_heads"


def path_to_root(name: str) -> list[str]:
    """The names of a module and of its ancestors, ending with "" for the root."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def own_heads(part: Any) -> list[torch.nn.Module]:
    """The output embeddings of a transformers model. With several codebooks they are a list."""
    output = part.get_output_embeddings()
    return [] if output is None else list(output.modules())


def heads_of(model: torch.nn.Module) -> list[str]:
    """The names of the language-model heads of all transformers models in this module."""
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    heads = {head for part in parts for head in own_heads(part)}
    return [name for name, module in model.named_modules() if module in heads]


def owner_of(model: torch.nn.Module, name: str) -> Any:
    """The innermost transformers model that holds a head."""
    owners = map(model.get_submodule, path_to_root(name)[1:])
    return next(owner for owner in owners if isinstance(owner, PreTrainedModel))


def is_decoder(part: Any) -> bool:
    return bool(part.can_generate() and not part.config.is_encoder_decoder)


def embeddings_of(model: torch.nn.Module) -> list[str]:
    """The names of the token embeddings of all transformers models in this module."""
    tables = set()
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            with suppress(NotImplementedError, AttributeError):  # it has none
                tables.add(id(part.get_input_embeddings()))
    named = model.named_modules()
    return [name for name, m in named if id(m) in tables and isinstance(m, torch.nn.Embedding)]


class _Location:
    """Where a layer is in the innermost transformers model that holds it, or else in `model`."""

    def __init__(self, model: torch.nn.Module, name: str, outputs: int) -> None:
        root = next(
            owner
            for owner in path_to_root(name)[1:]
            if not owner or isinstance(model.get_submodule(owner), PreTrainedModel)
        )
        inner = name.removeprefix(root).removeprefix(".")
        self.root: Any = model.get_submodule(root)
        self.names, self.outputs = inner.split("."), outputs
        self.layer, self.parent, *_ = steps = list(
            map(self.root.get_submodule, path_to_root(inner))
        )
        self.path = steps[:-1]  # the layer and its owners, without the root

    def is_inside(self, class_name: re.Pattern[str]) -> bool:
        return any(class_name.search(type(module).__name__) for module in self.path)

    def has_an_output_for_each(self, counts: tuple[str, ...]) -> bool:
        return any(vars(self.parent).get(count) == self.outputs for count in counts)


def _is_router(place: _Location) -> bool:
    return (
        any("router" in name.split("_") for name in place.names)
        or (place.names[-1] == "gate" and hasattr(place.parent, "experts"))
        or place.is_inside(_ROUTER_CLASS)
        or place.has_an_output_for_each(_EXPERT_COUNTS)
    )


def _is_in_task_head(place: _Location) -> bool:
    root = place.root
    if any(map(_CLASSIFIER.fullmatch, place.names)):
        return True
    if not isinstance(root, PreTrainedModel):
        return False
    if root.base_model is not root and root.base_model not in place.path:
        return True
    # Some models do not say which part is their base, or have the head inside it.
    if all(getattr(root.config, size, 0) != place.outputs for size in ("num_labels", "vocab_size")):
        return False
    return place.layer is [module for module in root.modules() if isinstance(module, LINEAR)][-1]


def _is_gate(place: _Location) -> bool:
    """Not the gate of an MLP, which is one half of its up projection."""
    name, parent = place.names[-1], place.parent
    words = set(name.split("_"))
    if place.is_inside(_GATE_CLASS) or place.outputs == 1:
        return True
    if words & _ATTENTION_WORDS:  # their sizes match a count of heads only by chance
        return False
    is_in_mlp = (
        "up" in words
        or ("gate" in words and hasattr(parent, name.replace("gate", "up")))
        or (name == "gate_proj" and type(parent).__name__.endswith("MLP"))
    )
    is_named_so = bool(words & _GATE_WORDS) and not is_in_mlp
    return is_named_so or place.has_an_output_for_each(_HEAD_COUNTS)


def role_of(model: torch.nn.Module, name: str, outputs: int) -> str | None:
    """What keeps a layer other than the language-model head float, such as "a router"."""
    place = _Location(model, name, outputs)
    if _is_router(place):
        return "a router"
    if _is_in_task_head(place):
        return "in a task head"
    return "a gate" if _is_gate(place) else None


def is_kept_in_float32(model: torch.nn.Module, name: str) -> bool:
    """Whether transformers keeps the layer in float32 even in a bfloat16 model."""
    for owner in path_to_root(name)[1:]:
        keys = transformers_private.float32_modules_of(model.get_submodule(owner))
        if any(f".{key}." in f".{name.removeprefix(owner)}.weight." for key in keys):
            return True
    return False
