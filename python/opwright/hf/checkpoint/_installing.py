"""Reads the quantized weights, one matrix at a time, into the layers that run them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opwright.hf.checkpoint import _row_numbers
from opwright.hf.checkpoint._weights import Floats, StoredWeight, is_experts
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.layers._separate_experts import SeparateExperts
from opwright.hf.layers._swap import UnrecognisedError, swap
from opwright.hf.quantize import _choose, _convert, _probe
from opwright.nn import GroupEmbedding, GroupLinear, Groups, QuantLinear


class _NoSingleFormError(Exception):
    """Says why some parts cannot be one packed matrix."""


def install(model: Any, weights: list[StoredWeight]) -> dict[str, str]:
    """The weights are on the meta device so far. Returns what the user must know, by layer."""
    by_module: dict[Any, dict[str, StoredWeight]] = {}
    for weight in weights:
        by_module.setdefault(model.get_submodule(weight.owner), {}).setdefault(weight.name, weight)
    installer, linear = _Installer(model), {}
    for module, own in by_module.items():
        if is_experts(module):
            installer.experts(module, [own[name] for name in _experts.weight_names(module)])
            continue
        for weight in own.values():
            if reason := _why_float(model, weight):
                installer.dequantize(weight, reason)
            elif isinstance(module, LINEAR):
                linear[weight.owner] = weight
            else:
                installer.layer(weight)
    floats = _probe.layers_read_directly(model, linear)  # only now can the rest of the model run
    # Reading takes room for a few copies, so the largest go first, while there is the most.
    for name, weight in sorted(linear.items(), key=lambda item: -len(item[1].rows)):
        if name in floats:
            installer.dequantize(weight, floats[name])
        else:
            installer.layer(weight)
    return installer.notes


def _why_float(model: Any, weight: StoredWeight) -> str | None:
    module = model.get_submodule(weight.owner)
    if isinstance(module, LINEAR) and weight.name == "weight":
        return _choose.why_float(model, weight.owner)
    if _convert.scale_of_rows(module) is not None:
        return None
    return f"Opwright has no quantized {type(module).__name__}"


class _Installer:
    def __init__(self, model: Any) -> None:
        self.model, self.dtype = model, model.dtype
        self.notes: dict[str, str] = {}
        self._embeddings: list[tuple[StoredWeight, GroupEmbedding]] = []

    def dequantize(self, weight: StoredWeight, reason: str) -> None:
        module = self.model.get_submodule(weight.owner)
        floats = torch.empty_like(getattr(module, weight.name), device="cpu")
        if is_experts(module):
            for out, one in zip(
                _experts.as_out_by_in(module, floats), weight.experts(), strict=True
            ):
                _write_floats(out, one)
        else:
            is_conv1d = isinstance(module, LINEAR) and not isinstance(module, torch.nn.Linear)
            _write_floats(floats.T if is_conv1d else floats, weight)
        setattr(module, weight.name, torch.nn.Parameter(floats))
        if not weight.is_float:
            self.notes[weight.owner] = f"made float, since {reason}"

    def layer(self, weight: StoredWeight) -> None:
        """A linear layer, or an embedding."""
        old = self.model.get_submodule(weight.owner)
        try:
            if isinstance(old, LINEAR):
                new: Any = self._tied_or_own(weight)
                new.bias = old.bias
            else:
                new = GroupEmbedding.from_groups(_groups(weight), self.dtype, old.padding_idx)
                self._embeddings.append((weight, new))
        except _NoSingleFormError as reason:
            self.dequantize(weight, str(reason))
        else:
            _convert.replace_layer(self.model, weight.owner, new, self.dtype)

    def _tied_or_own(self, weight: StoredWeight) -> torch.nn.Module:
        """A writer may store a tied matrix twice, for loaders that cannot tie quantized layers."""
        for source, embedding in self._embeddings:
            if source.parts is weight.parts:
                return GroupLinear.sharing(embedding)
        layer = _linear(weight)
        for _, embedding in self._embeddings:
            if isinstance(layer, GroupLinear) and layer._packed.equal(embedding._packed):
                return GroupLinear.sharing(embedding)
        return layer

    def experts(self, module: Any, weights: list[StoredWeight]) -> None:
        owner = weights[0].owner
        try:
            _fuse(module, weights)
            return
        except (UnrecognisedError, _NoSingleFormError) as error:
            reason = str(error)
        if not all(weight.is_float for weight in weights):
            with suppress(UnrecognisedError):
                self.model.set_submodule(owner, self._separate(module, weights).eval())
                self.notes[owner] = f"run one by one, which is slower, since {reason}"
                return
        for weight in weights:
            self.dequantize(weight, reason)

    def _separate(self, module: Any, weights: list[StoredWeight]) -> SeparateExperts:
        """Each layer gets the name under which it is stored, so that it is saved there again."""

        def layers_of(expert: tuple[StoredWeight, ...]) -> Iterator[tuple[str, torch.nn.Module]]:
            for weight in expert:
                sources, picks = weight.sources()
                if picks is not None or any(index is not None for _, index in sources):
                    raise UnrecognisedError("they are stored as stacks")
                for part, _ in sources:
                    rows = _row_numbers.column_for(0, part.shape)[:, 0]
                    alone = replace(weight, parts=[part], rows=rows)
                    yield part.key.split(".")[-2], self._any_linear(alone)

        experts = zip(*(weight.experts() for weight in weights), strict=True)
        return SeparateExperts.replacing(module, (dict(layers_of(expert)) for expert in experts))

    def _any_linear(self, weight: StoredWeight) -> torch.nn.Module:
        (part,) = weight.parts
        if not isinstance(part, Floats):
            return _linear(weight)
        outputs, inputs = part.shape
        layer = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(part.read().to(self.dtype))
        return layer


# ---- One matrix ----


def _groups(weight: StoredWeight) -> Groups:
    sources, picks = weight.sources()
    parts = [part.read(expert) for part, expert in sources]
    quantized = [part for part in parts if isinstance(part, Groups)]
    if len(quantized) < len(parts):
        raise _NoSingleFormError("a part of it is stored as floats")
    try:
        groups = Groups.cat(quantized) if parts[1:] else quantized[0]
    except ValueError as error:
        raise _NoSingleFormError(f"its parts are quantized differently ({error})") from None
    return groups if picks is None else groups.rows(picks)


def _int8(groups: Groups) -> tuple[Tensor, Tensor]:
    """The signed codes and the scales [outputs, 1] of a W8A8 matrix. It uses up `groups`."""
    return groups.codes.bitwise_xor_(128).view(torch.int8), groups.scale.float()


def _linear(weight: StoredWeight) -> torch.nn.Module:
    if not weight.is_w8a8:
        return GroupLinear.from_groups(_groups(weight))
    codes, scale = _int8(_groups(weight))
    layer = QuantLinear(codes.shape[1], len(codes), bias=False, device="meta")
    layer.load_state_dict({"weight": codes, "weight_scale": scale}, assign=True)
    return layer


def _write_floats(out: Tensor, weight: StoredWeight) -> None:
    sources, picks = weight.sources()
    parts = (part.read(expert) for part, expert in sources)
    floats = [p.dequantize(out.dtype) if isinstance(p, Groups) else p.to(out.dtype) for p in parts]
    rows = torch.cat(floats) if floats[1:] else floats[0]
    out.copy_(rows if picks is None else rows[picks])


# ---- Experts ----


def _fuse(module: Any, weights: list[StoredWeight]) -> None:
    """Gives the module its matrices for one kernel, or leaves it as it is."""
    settings = _experts.Experts.recognise(module)
    if not settings["activation"]:
        raise UnrecognisedError("Opwright's kernel lacks their activation")
    if not all(weight.is_w8a8 for weight in weights):
        _experts.set_groups(module, *map(_of_one_form, weights))
        return
    stacks = [_int8_stack(weight) for weight in weights]
    swap(module, _experts.QuantExperts, settings)
    for weight, stack in zip(weights, stacks, strict=True):
        _experts.set_codes(module, weight.name, *stack)


def _of_one_form(stack: StoredWeight) -> Iterator[Groups]:
    forms = set()
    for groups in map(_groups, stack.experts()):
        dtypes = ((name, tensor.dtype) for name, tensor in groups.tensors().items())
        forms.add((groups.kind, groups.group_size, groups.scale_kind, *dtypes))
        if len(forms) > 1:
            raise _NoSingleFormError("its experts are quantized differently")
        yield groups


def _int8_stack(weight: StoredWeight) -> tuple[Tensor, Tensor]:
    rows = weight.rows
    codes = rows.new_empty(*rows.shape, weight.parts[0].shape[-1], dtype=torch.int8)
    scale = rows.new_empty(*rows.shape, 1, dtype=torch.float32)
    for index, expert in enumerate(weight.experts()):
        codes[index], scale[index] = _int8(_groups(expert))
    return codes, scale[..., 0]
