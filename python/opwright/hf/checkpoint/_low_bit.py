"""For saving: the low-bit weights of a model, and the tensors that a checkpoint holds for them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from opwright.hf import _private as transformers_private
from opwright.hf.checkpoint import _compressed, _row_numbers
from opwright.hf.checkpoint._renaming import as_stored
from opwright.hf.layers import _experts
from opwright.nn import GroupEmbedding, Groups
from opwright.nn._codes import unlinked
from opwright.nn._group_state import FIELDS, Entries, entries_in, faults_of_groups, groups_of
from opwright.nn._group_weights import HoldsGroups


@dataclass(frozen=True, eq=False)
class HeldWeight:
    """One matrix or stack of a low-bit module.

    Attributes:
        key: The name that it has in the float model.
        shape: [outputs, inputs], after the experts of a stack.
        form: That of each matrix, on the meta device.
        source: The key of the embedding whose matrix it shares, or else its own.
        needs_weight: Whether it is an embedding, or the config ties it to another.
        is_omitted: Whether its codes are those of that other, and need not be stored again.
        as_group: Whether other experts have longer rows in groups of its size. One scheme must
            describe them all.
    """

    key: str
    module: Any
    shape: tuple[int, ...]
    form: Groups
    source: str
    needs_weight: bool = False
    is_omitted: bool = False
    as_group: bool = False

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3

    def scheme(self) -> dict[str, Any]:
        return _compressed.scheme_of(self.form, self.needs_weight, self.as_group)

    def in_float_layout(self, tensor: Tensor) -> Tensor:
        return _experts.as_out_by_in(self.module, tensor) if self.is_experts else tensor

    def placeholder(self) -> Tensor:
        return self.in_float_layout(torch.empty(self.shape, device="meta"))


def declared_ties(model: Any) -> dict[str, str]:
    """What transformers would tie in a new model with this config: the source of each weight."""
    ties: dict[str, str] = {}
    for name, part in model.named_modules(remove_duplicate=False):
        if isinstance(part, PreTrainedModel) and getattr(part.config, "tie_word_embeddings", False):
            prefix, own = f"{name}." if name else "", transformers_private.class_ties_of(part)
            ties |= {prefix + target: prefix + source for target, source in own.items()}
    return ties


def weights_of(model: Any) -> dict[str, HeldWeight]:
    """By their keys. It reads no values."""
    places = [
        (n, m) for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, HoldsGroups)
    ]
    names = {module: name for name, module in reversed(places)}
    weights = {}
    for name, module in places:
        for own, matrices in module._matrices().items():
            key = f"{name}.{own}"
            source = f"{names[module._lender]}.{own}" if module._lender in names else key
            weights[key] = HeldWeight(
                key,
                module,
                matrices.shape,
                matrices.form,
                source,
                isinstance(module, GroupEmbedding),
            )
    experts = [weight for weight in weights.values() if weight.is_experts]
    sizes = {w.form.group_size for w in experts if w.form.group_size < w.form.in_features}
    weights |= {w.key: replace(w, as_group=True) for w in experts if w.form.group_size in sizes}
    for target, source in ({} if drops_ties(model, weights) else declared_ties(model)).items():
        for key in weights.keys() & {target, source}:
            is_omitted = key == target and _is_stored_once(weights[key], source)
            weights[key] = replace(weights[key], needs_weight=True, is_omitted=is_omitted)
    return weights


def _is_stored_once(weight: HeldWeight | None, source: str) -> bool:
    return bool(weight and weight.source == source and _compressed.can_keep_weight(weight.form))


def drops_ties(model: Any, weights: dict[str, HeldWeight]) -> bool:
    """Whether the checkpoint's `tie_word_embeddings` must be false, and can be.

    The flag governs all of a model's ties, and some encoder-decoders also take it to mean that they
    scale their output.
    """
    ties = declared_ties(model).items()
    if all(_is_stored_once(weights.get(a), b) for a, b in ties if weights.keys() & {a, b}):
        return False
    has_others = any(not weights.keys() & tie for tie in model.all_tied_weights_keys.items())
    return not has_others and not model.config.is_encoder_decoder


def stored_keys(model: Any, weights: list[HeldWeight]) -> dict[str, Tensor]:
    """The float tensors that would be stored for them, on the meta device."""
    return as_stored(model, {weight.key: weight.placeholder() for weight in weights})


# ---- From a state dict to stored tensors ----


def take_entries(weights: dict[str, HeldWeight], state: dict[str, Tensor]) -> dict[str, Entries]:
    """Moves the entries of these weights out of `state`, which may be that of a part of the model.

    A head that shares a matrix goes with its embedding.
    """
    taken = {}
    for key, weight in weights.items():
        if weight.source == key:
            for fault in faults_of_groups(state, key, weight.shape):
                raise ValueError(f"save_pretrained: `state_dict` does not fit: {fault}")
            if entries := entries_in(state, key):
                taken[key] = {field: unlinked(tensor) for field, tensor in entries.items()}
        for field in FIELDS:
            state.pop(f"{key}_{field}", None)
    return {key: taken[weight.source] for key, weight in weights.items() if weight.source in taken}


def stored_tensors(
    model: Any, weights: dict[str, HeldWeight], entries: dict[str, Entries]
) -> dict[str, Tensor]:
    """It uses up `entries`, so that the codes are not held twice."""
    stored: dict[str, Tensor] = {}
    for weight, places in _places(model, [weights[key] for key in entries]).items():
        own = entries.pop(weight.key)
        for key, rows in places.items():
            try:
                tensors = _tensors_for(weight, own, rows)
            except ValueError as error:
                raise ValueError(f"save_pretrained: `{key}` cannot be stored: {error}") from None
            if weight.source != weight.key:  # safetensors refuses tensors that share memory
                tensors = {role: tensor.clone() for role, tensor in tensors.items()}
            stored |= {key + role.removeprefix("weight"): t for role, t in tensors.items()}
    return stored


def _places(model: Any, weights: list[HeldWeight]) -> dict[HeldWeight, dict[str, Tensor]]:
    """For each weight, the numbers of the rows in each of its stored tensors: [n] for a matrix, and
    for a stack [E, n, 1] or, if its floats are stored transposed, [E, 1, n]."""
    columns = {
        weight.key: weight.in_float_layout(_row_numbers.column_for(number, weight.shape))
        for number, weight in enumerate(weights)
    }
    places: dict[HeldWeight, dict[str, Tensor]] = {weight: {} for weight in weights}
    shapes = stored_keys(model, weights)
    for key, column in as_stored(model, columns).items():
        number, *others = {number for number, _ in _row_numbers.matrices_in(column)[0]}
        weight, shape = weights[number], shapes[key].shape
        if others or len(shape) not in (2, 3) or column.numel() * weight.shape[-1] != shape.numel():
            raise ValueError(
                f"save_pretrained: `{key}` is not whole rows of one low-bit weight; "
                "pass save_original_format=False"
            )
        places[weight][key] = column if len(shape) == 3 else column.flatten()
    return places


def _tensors_for(weight: HeldWeight, entries: Entries, rows: Tensor) -> dict[str, Tensor]:
    if rows.ndim == 3:
        parts = [_tensors_for(weight, entries, one.flatten()) for one in rows]
        stacks = {role: torch.stack([part[role] for part in parts]) for role in parts[0]}
        # Whole bytes with a scale per channel keep the layout of the floats, as in W8A8.
        is_like_floats = "weight" in stacks and weight.scheme()["weights"]["strategy"] == "channel"
        is_transposed = is_like_floats and rows.shape[-1] != 1
        return {role: stack.mT if is_transposed else stack for role, stack in stacks.items()}
    (_, expert), *others = _row_numbers.matrices_in(rows)[0]
    if others:
        raise ValueError("it has rows of several experts; pass save_original_format=False")
    groups = groups_of(entries, expert if weight.is_experts else ()).rows(
        _row_numbers.rows_in(rows)
    )
    if groups.codes.is_meta:
        raise ValueError("it is on the meta device")
    if replace(weight, form=groups).scheme() != weight.scheme():
        raise ValueError("`state_dict` has it in another format than its layer")
    dtype = weight.module._float_dtype() if weight.needs_weight else None
    return _compressed.tensors_of(groups, dtype, weight.is_omitted)
