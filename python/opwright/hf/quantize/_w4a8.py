"""`quantize="w4a8"`: low-bit layers, in the schemes of `_recipe` and with scales from a search."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.hf.layers import _experts
from opwright.hf.quantize import _convert, _importance, _recipe, _roles
from opwright.nn import GroupEmbedding, GroupLinear, Groups


def _groups_of(weight: Tensor, scheme: _recipe.Scheme, importance: Tensor | None) -> Groups:
    size = scheme.group_size or weight.shape[1]
    return Groups.quantize(weight, scheme.bits, size, importance, scheme.symmetric)


@dataclass
class _Quantizer:
    model: torch.nn.Module
    schemes: dict[str, _recipe.Scheme]
    importance: _importance.Importance
    tied: dict[str, list[str]]  # for each embedding, the heads that will share its matrix

    def convert(self, name: str) -> None:
        layer = self.model.get_submodule(name)
        if isinstance(layer, _experts.Experts):
            _experts.set_groups(layer, self._each_expert(name, 0), self._each_expert(name, 1))
        elif isinstance(layer, torch.nn.Embedding):
            self._convert_embedding(name, layer)
        else:
            self._replace(name, GroupLinear.from_groups(self._groups(name), layer.bias))  # type: ignore[arg-type]

    def _each_expert(self, name: str, index: int) -> Iterator[Groups]:
        measured = self.importance.get(name)
        for expert, weight in enumerate(self._matrix(name, index)):
            importance = measured[index][expert] if measured else None
            yield _groups_of(weight, self.schemes[name], importance)

    def _convert_embedding(self, name: str, layer: torch.nn.Embedding) -> None:
        """A lookup weighs all channels alike, so a head decides what matters."""
        heads: list[Any] = self.tied[name]
        groups = self._groups(heads[0] if heads else name)
        embedding = GroupEmbedding.from_groups(groups, layer.weight.dtype, layer.padding_idx)
        self._replace(name, embedding)
        for head in heads:
            bias: Any = self.model.get_submodule(head).bias
            self._replace(head, GroupLinear.sharing(embedding, bias))

    def _matrix(self, name: str, index: int = 0) -> Tensor:
        return _convert.matrices_of(self.model.get_submodule(name))[index]

    def _groups(self, name: str) -> Groups:
        importance = self.importance[name][0] if name in self.importance else None
        return _groups_of(self._matrix(name), self.schemes[name], importance)

    def _replace(self, name: str, layer: GroupLinear | GroupEmbedding) -> None:
        _convert.replace_layer(self.model, name, layer, self._matrix(name).dtype)


def quantize(
    model: torch.nn.Module,
    layers: list[str],
    embeddings: dict[str, list[str]],
    group_size: int | None,
    measured: _importance.Importance,
    progress: bool,
) -> None:
    """`embeddings` gives for each the heads among `layers` that are tied to it."""
    heads = (name for name in _roles.heads_of(model) if name in layers)
    guesses = {name: _importance.guess_for_head(model, name) for name in heads}
    importance = {name: [guess] for name, guess in guesses.items() if guess is not None} | measured
    schemes = _recipe.schemes_for(model, [*embeddings, *layers], group_size)
    sharing = {head for tied in embeddings.values() for head in tied}
    steps = [name for name in schemes if name not in sharing]
    quantizer = _Quantizer(model, schemes, importance, embeddings)
    _convert.convert_each(model, steps, quantizer.convert, progress)
