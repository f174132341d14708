"""For loading: which stored rows make up each quantized weight of a model."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opwright.hf import _private as transformers_private
from opwright.hf.checkpoint import _row_numbers
from opwright.hf.checkpoint._files import Stored
from opwright.hf.checkpoint._pretrained import mismatch
from opwright.hf.checkpoint._renaming import Renaming
from opwright.hf.checkpoint.formats._matrix import Matrix, Shape
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.quantize._convert import matrices_of


class Floats:
    """A float part of a weight or of experts whose other parts are quantized."""

    def __init__(self, stored: Stored) -> None:
        if len(stored.shape) not in (2, 3):
            raise stored.fault(f"must be a matrix or a stack of them, got {list(stored.shape)}")
        self.key, self.codes, self.shape, self.is_flipped = stored.key, stored, stored.shape, False

    def flipped(self) -> Floats:
        other = copy.copy(self)
        other.shape, other.is_flipped = (*self.shape[:-2], *self.shape[:-3:-1]), True
        return other

    def read(self, expert: int | None = None) -> Tensor:
        values = self.codes.read(expert)
        return values.T if self.is_flipped else values


Part = Matrix | Floats
Source = tuple[Part, int | None]  # with the expert, if the part is a stack


@dataclass(frozen=True)
class StoredWeight:
    """`rows` is [outputs] or [experts, outputs]: for each, the number of a row of the `parts`."""

    owner: str
    name: str
    parts: Sequence[Part]
    rows: Tensor
    is_tied: bool = False  # whether it is not stored, and has the parts of the weight that is

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.name}".removeprefix(".")

    @property
    def is_float(self) -> bool:
        return all(isinstance(part, Floats) for part in self.parts)

    @property
    def is_w8a8(self) -> bool:
        return all(isinstance(part, Matrix) and part.scheme.is_w8a8 for part in self.parts)

    def experts(self) -> Iterator[StoredWeight]:
        return (replace(self, rows=rows) for rows in self.rows)

    def sources(self) -> tuple[list[Source], Tensor | None]:
        """Of one matrix: what to read, and which rows of that to take, unless it is all in turn."""
        matrices, matrix_of_row = _row_numbers.matrices_in(self.rows)
        sources: list[Source] = []
        starts = [0]
        for number, expert in matrices:
            part = self.parts[number]
            sources.append((part, expert if len(part.shape) == 3 else None))
            starts.append(starts[-1] + part.shape[-2])
        picks = self.rows.new_tensor(starts)[matrix_of_row] + _row_numbers.rows_in(self.rows)
        return sources, None if picks.equal(torch.arange(starts[-1], device="cpu")) else picks


def is_experts(module: Any) -> bool:
    return _experts.Experts.claims(module) and hasattr(module, "has_gate")


def has_plain_experts(model: Any) -> bool:
    """Whether it has experts, and each is the rows of its gate and then those of up, and down."""
    modules = list(filter(is_experts, model.modules()))
    return bool(modules) and all(
        m.has_gate and getattr(m, "is_concatenated", True) and not (m.has_bias or m.is_transposed)
        for m in modules
    )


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


def weights_of(model: Any, renaming: Renaming, matrices: dict[str, Matrix]) -> list[StoredWeight]:
    """Those that transformers cannot read. If one weight of experts is such, so is the other."""
    quantized = {n for n, parts in renaming.parts.items() if any(p.key in matrices for p in parts)}
    ours = (quantized | renaming.unknown_to_transformers) - renaming.unused
    names = [name for name in renaming.parts if name in ours]
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
        if is_experts(module := model.get_submodule(owner)):
            both = (f"{owner}.{name}" for name in _experts.weight_names(module))
            names += [name for name in both if name in renaming.parts]
    weights = []
    for name in dict.fromkeys(names):
        parts = [matrices.get(part.key) or Floats(part) for part in renaming.parts[name]]
        try:
            weights += _traced(model, renaming, name, parts)
        except ValueError as fault:  # a header does not tell which axis has the inputs
            flipped = [other for part in parts if (other := part.flipped())]
            if len(flipped) < len(parts):
                raise
            try:
                weights += _traced(model, renaming, name, flipped)
            except ValueError:
                raise fault from None
    return weights + _tied_to(model, weights, renaming)


def _traced(model: Any, renaming: Renaming, name: str, parts: Sequence[Part]) -> list[StoredWeight]:
    """The weights that the rule for `name` makes of these parts."""
    numbers = {part.key: number for number, part in enumerate(parts)}

    def rows_of(stored: Stored) -> Tensor:
        number = numbers[stored.key]
        rows = _row_numbers.column_for(number, parts[number].shape)
        return rows.mT if parts[number].is_flipped else rows

    def place_of(key: str) -> Tensor:
        if not (layout := _layout_of(model, key)):
            raise parts[0].codes.fault(
                f"is quantized, but {type(model).__name__} has no such linear layer"
            )
        place = torch.empty(*layout[0][:-1], 1, dtype=torch.int64, device="meta")
        return place.mT if layout[1] else place

    place_of(name)  # for its check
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
        weights.append(StoredWeight(owner, last, parts, rows[..., 0]))
    return weights


def _tied_to(model: Any, weights: list[StoredWeight], renaming: Renaming) -> list[StoredWeight]:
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
