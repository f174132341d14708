"""From the layers' shares of the error to a skip list, and the model that it would give."""

from __future__ import annotations

import copy
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch.nn import Module

from opwright.hf._summary import bytes_of, with_stars

_MOST_ENTRIES, _LEAST_SHARE = 4, 0.02
_MOST_GROWTH = 0.15  # of the quantized model's size


class Part(NamedTuple):
    """Layers that stay float together: one, those that are tied, or all of one role."""

    entries: list[str]  # of a skip list
    layers: set[str]
    share: float
    growth: int  # in bytes, if they stay float


class Parts:
    """The ways to skip a quantized model's layers, by falling share.

    Attributes:
        layers: Each layer, with those that are tied to it.
        roles: For each role that several layers have, all of them.
    """

    def __init__(
        self, model: Module, reference: Module, twins: dict[str, Module], shares: dict[str, float]
    ) -> None:
        self._model, self._twins, self._shares = model, twins, shares
        theirs = dict(reference.named_parameters(remove_duplicate=False))
        # A twin's weight that the model holds already, as a head's is in float embeddings.
        self._held = {
            id(theirs[name]): ours
            for name, ours in model.named_parameters()
            if name.rpartition(".")[0] not in twins
            and name in theirs
            and theirs[name].dtype == ours.dtype
        }
        tied: dict[int, list[str]] = defaultdict(list)
        for name, twin in twins.items():
            tied[id(next(twin.parameters()))].append(name)
        self.layers = _ranked([self._part(names, names) for names in tied.values()])
        globs = dict.fromkeys(map(with_stars, twins))
        roles = [self._part([g], [n for n in twins if fnmatchcase(n, g)]) for g in globs]
        self.roles = _ranked([role for role in roles if len(role.layers) > 1])

    def _part(self, entries: list[str], names: list[str]) -> Part:
        floats = {id(t): t.nbytes for name in names for t in self._twins[name].parameters()}
        codes = sum(bytes_of(self._model.get_submodule(name)) for name in names)
        share = sum(self._shares[name] for name in names)
        return Part(
            entries, set(names), share, sum(floats[t] for t in floats.keys() - self._held) - codes
        )

    def to_skip(self) -> list[Part]:
        """The largest shares that are worth their bytes, as long as they fit into the allowed
        growth. The layer that costs most always fits, and is the last resort."""
        room, worst = _MOST_GROWTH * bytes_of(self._model), self.layers[0]
        chosen: list[Part] = []
        for part in filter(self._is_worth_it, _ranked(self.layers + self.roles)):
            is_new = all(part.layers.isdisjoint(other.layers) for other in chosen)
            if is_new and (part.growth <= room or part is worst):
                chosen.append(part)
                room -= part.growth
        return chosen[:_MOST_ENTRIES] or [worst]

    def _is_worth_it(self, part: Part) -> bool:
        """Whether it gains more for each byte than all layers together do. A role must do so
        without its worst layer, which can be had alone."""
        share, growth = part.share, part.growth
        if part in self.roles:
            worst = next(layer for layer in self.layers if layer.layers & part.layers)
            share, growth = share - worst.share, growth - worst.growth
        return share >= _LEAST_SHARE and share * sum(p.growth for p in self.layers) > growth

    def model_without(self, parts: list[Part]) -> Module:
        """What quantizing would give if it skipped these. It shares all weights with the others."""
        model, skipped = self._model, set().union(*(part.layers for part in parts))
        twins = [self._twins[name] for name in skipped]
        tensors = (t for part in (model, *twins) for t in (*part.parameters(), *part.buffers()))
        memo: dict[int, Any] = {id(t): t for t in tensors} | self._held
        for name, twin in self._twins.items():
            layer = model.get_submodule(name)
            memo[id(layer)] = copy.deepcopy(twin, memo) if name in skipped else layer
        return copy.deepcopy(model, memo)


def _ranked(parts: list[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: -part.share)
