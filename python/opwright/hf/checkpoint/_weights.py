"""Which stored rows make up each quantized weight of a model.

transformers' rules may stack, join, split, interleave or transpose stored weights. They cannot
work on packed codes, but a column of row numbers goes through them as the weight would.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opwright.hf import _private as transformers_private
from opwright.hf.checkpoint._files import Stored
from opwright.hf.checkpoint._pretrained import mismatch
from opwright.hf.checkpoint._renaming import Renaming
from opwright.hf.checkpoint.formats._matrix import Matrix, Shape
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.quantize._convert import matrices_of

_PER_PART = 1 << 40  # a row's number is that of its part times this, plus its index in the part


class Floats:
    """A float part of a weight or of experts whose other parts are quantized."""

    def __init__(self, stored: Stored) -> None:
        self.key, self.codes, self.shape, self.is_flipped = stored.key, stored, stored.shape, False

    def flipped(self) -> Floats:
        other = copy.copy(self)
        other.shape, other.is_flipped = (*self.shape[:-2], *self.shape[:-3:-1]), True
        return other

    def read(self, expert: int | None = None) -> Tensor:
        values = self.codes.copy(expert)
        return values.T if self.is_flipped else values


Part = Matrix | Floats
Source = tuple[Part, int | None]  # with the expert, if the part is a stack


@dataclass(frozen=True)
class Weight:
    """`rows` has the number of a stored row for each output, and for each expert of a stack."""

    owner: str
    name: str
    parts: Sequence[Part]
    rows: Tensor
    is_tied: bool = False  # to the weight whose parts these are

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.name}".removeprefix(".")

    @property
    def is_w8a8(self) -> bool:
        return all(isinstance(part, Matrix) and part.scheme.is_w8a8 for part in self.parts)

    def experts(self) -> Iterator[Weight]:
        return (replace(self, rows=rows) for rows in self.rows)

    def sources(self) -> tuple[list[Source], Tensor | None]:
        """Of one matrix: what to read, and which rows of that to take, unless it is all in turn."""
        sources: list[Source] = []
        picks, count = torch.empty_like(self.rows), 0
        numbers, indices = self.rows // _PER_PART, self.rows % _PER_PART
        for number in dict.fromkeys(numbers.unique_consecutive().tolist()):
            part, is_of_part = self.parts[number], numbers == number
            n = part.shape[-2]
            for expert in (indices[is_of_part] // n).unique().tolist():
                sources.append((part, expert if len(part.shape) == 3 else None))
                picks = (indices % n + count).where(is_of_part & (indices // n == expert), picks)
                count += n
        return sources, None if picks.equal(torch.arange(count, device="cpu")) else picks


def is_experts(module: Any) -> bool:
    return _experts.Experts.claims(module) and hasattr(module, "has_gate")


def is_matrix(model: Any, key: str) -> bool:
    """Whether it is the weight of a linear layer or of experts."""
    module = model.get_submodule(key.rpartition(".")[0])
    return (isinstance(module, LINEAR) or is_experts(module)) and bool(_layout_of(model, key))


def _layout_of(model: Any, key: str) -> tuple[Shape, bool] | None:
    """A weight's shape with the inputs last, and whether a checkpoint has them first."""
    owner, _, name = key.rpartition(".")
    try:
        module, parameter = model.get_submodule(owner), model.get_parameter(key)
    except AttributeError:
        return None
    if isinstance(module, LINEAR) and name == "weight":
        return matrices_of(module)[0].shape, False
    if is_experts(module) and name in _experts.weight_names(module):
        return _experts.as_out_by_in(module, parameter).shape, module.is_transposed
    return (parameter.shape, False) if parameter.ndim == 2 else None


def weights_of(model: Any, renaming: Renaming, matrices: dict[str, Matrix]) -> list[Weight]:
    """Both weights of an experts module are among them if either is quantized."""
    names = [
        name
        for name, parts in renaming.parts.items()
        if name not in renaming.unused and any(part.key in matrices for part in parts)
    ]
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
        if is_experts(module := model.get_submodule(owner)):
            both = (f"{owner}.{name}" for name in _experts.weight_names(module))
            names += [name for name in both if name in renaming.parts]
    weights = []
    for name in dict.fromkeys(names):
        parts = [matrices.get(part.key) or Floats(part) for part in renaming.parts[name]]
        try:
            weights += _traced(model, renaming, name, parts)
        except ValueError as fault:
            flipped = [other for part in parts if (other := part.flipped())]
            if len(flipped) < len(parts):
                raise
            try:
                weights += _traced(model, renaming, name, flipped)
            except ValueError:
                raise fault from None
    return weights + _tied_to(model, weights, renaming)


def _traced(model: Any, renaming: Renaming, name: str, parts: Sequence[Part]) -> list[Weight]:
    numbers = {part.key: number for number, part in enumerate(parts)}

    def rows_of(stored: Stored) -> Tensor:
        number = numbers[stored.key]
        shape = torch.Size(parts[number].shape[:-1])
        rows = torch.arange(shape.numel(), device="cpu").view(*shape, 1) + number * _PER_PART
        return rows.mT if parts[number].is_flipped else rows

    def place_of(key: str) -> Tensor:
        if not (layout := _layout_of(model, key)):
            raise parts[0].codes.fault(
                f"is quantized, but {type(model).__name__} has no such linear layer"
            )
        place = torch.empty(*layout[0][:-1], 1, dtype=torch.int64, device="meta")
        return place.mT if layout[1] else place

    place_of(name)
    weights = []
    for key, rows in renaming.convert(name, rows_of, place_of).items():
        place_of(key)
        shape, is_transposed = _layout_of(model, key) or ((), False)
        rows = rows.mT if is_transposed else rows
        if rows.shape[-1] != 1:
            raise parts[0].codes.fault("has a scale per input")
        for part in parts:
            if (got := (*rows.shape[:-1], part.shape[-1])) != shape:
                raise mismatch(part.codes, key, got, shape)
        owner, _, last = key.rpartition(".")
        weights.append(Weight(owner, last, parts, rows[..., 0]))
    return weights


def _tied_to(model: Any, weights: list[Weight], renaming: Renaming) -> list[Weight]:
    """The weights that are not stored, since they are tied to one of these."""
    by_key = {weight.key: weight for weight in weights}
    groups: dict[str, list[str]] = {}
    for target, source in transformers_private.ties_of(model).items():
        groups.setdefault(source, [source]).append(target)
    tied = []
    for keys in groups.values():
        stored = [key for key in keys if key in by_key or key in renaming.parts]
        if stored and (weight := by_key.get(stored[0])):
            for owner, _, name in (key.rpartition(".") for key in keys if key not in stored):
                tied.append(replace(weight, owner=owner, name=name, is_tied=True))
    return tied
