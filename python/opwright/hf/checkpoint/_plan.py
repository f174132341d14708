"""Where a quantized checkpoint's tensors go in a model that transformers is loading.

transformers builds the model and reads its float tensors. The quantized weights are hidden from
it meanwhile, and read afterwards by the reader of their format.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from opwright._printable import printable
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._accelerate import accelerate
from opwright.hf.checkpoint import _llama4
from opwright.hf.checkpoint._contents import OF_A_QUANTIZER, Contents
from opwright.hf.checkpoint._files import CONFIG, Stored, bytes_of
from opwright.hf.checkpoint._installing import install
from opwright.hf.checkpoint._pretrained import drop_absent_pooler
from opwright.hf.checkpoint._renaming import Renaming
from opwright.hf.checkpoint._weights import StoredWeight, has_plain_experts, is_matrix, weights_of
from opwright.hf.checkpoint.formats._matrix import FLOATS, Matrix
from opwright.hf.quantize import _convert, _memory


def check_can_load() -> None:
    torch_private.check_quantized_layers()
    transformers_private.QUANTIZING.check()
    transformers_private.CHECKPOINTS.check()


class Plan:
    """Is made of a model that is still empty, and finished once transformers has filled it.

    In between, the quantized weights are plain attributes, and no parameters.

    Attributes:
        is_own_class: Whether the checkpoint names the model's class. Another class may lack parts
            of it, such as the head.
        unused: The float tensors for which it has no place, by the names that transformers reports.
        extra_layers: The matrices of layers that it does not have, such as those for more tokens.
    """

    def __init__(self, model: Any, contents: Contents, key_mapping: Any) -> None:
        self._contents = contents
        self.is_own_class = type(model).__name__ in (model.config.architectures or ())
        if contents.weights_file:
            vars(model.config).pop("transformers_weights", None)
        self.stacked = _llama4.split_modules(model, contents.tensors)
        self.renaming = Renaming(model, contents.tensors, key_mapping, has_plain_experts(model))
        parameters = model.named_parameters(remove_duplicate=False)
        self._floats = {name for name, parameter in parameters if parameter.is_floating_point()}
        self.weights = weights_of(model, self.renaming, contents.matrices)
        self._twins = dict(_names_when_tied(self.weights))
        self.unused: set[str] = set()
        self.extra_layers: set[str] = set()
        for name, parts in self.renaming.parts.items():
            for stored in parts:
                if name in self.renaming.unused:
                    self._sort_unused(model, name, stored)
                elif stored.key not in contents.matrices:
                    self._check_floats(model, name, stored)
        for weight in self.weights:
            module = model.get_submodule(weight.owner)
            parameter = getattr(module, weight.name)
            setattr(parameter, transformers_private.INITIALIZED_FLAG, True)
            setattr(module, weight.name, None)
            vars(module)[weight.name] = parameter  # for the model's own initialization to find
            _convert.untie(model, weight.owner)

    def correct(self, model: Any, report: dict[str, Any]) -> None:
        """In transformers' report of the loading, all quantized tensors are unexpected."""
        if self.is_own_class:
            drop_absent_pooler(model, report)
        unused = self.unused.intersection(report["unexpected_keys"])
        report["unexpected_keys"] = unused | self.extra_layers

    def finish(self, model: Any) -> list[str]:
        """Reads the quantized weights and accelerates the model. Gives what to warn of."""
        self._reveal(model)
        with torch.inference_mode(False), torch.no_grad():
            notes = install(model, self.weights)
        _llama4.restack_floats(model, self.stacked)
        _memory.trim_heap()
        accelerate(model)
        return [printable(words, 1000) for words in _warnings(self._contents, notes)]

    def _reveal(self, model: Any) -> None:
        for weight in self.weights:
            module = model.get_submodule(weight.owner)
            if hasattr(module, "base_layer"):  # from_pretrained has found PEFT's files too
                raise ValueError(
                    f"{self._contents.config_file.parent}: it holds an adapter for "
                    f"`{weight.owner}`, which is quantized; move the adapter to a folder of its "
                    "own, and give that to `load_adapter`"
                )
            if weight.name in vars(module):
                setattr(module, weight.name, vars(module).pop(weight.name))
        transformers_private.save_with_rules(model, self.renaming.used_rules)

    def _sort_unused(self, model: Any, name: str, stored: Stored) -> None:
        """Drops, reports or refuses a tensor that has no place. `name` is the renamed key."""
        contents = self._contents
        layer, _, role = stored.key.rpartition(".")
        is_in_matrix = f"{layer}.weight" in contents.matrices
        is_scale = role == "scale" and f"{layer}.weight" in contents.tensors
        if stored.key in contents.spare or transformers_private.is_never_loaded(model, name):
            return
        if twin := self._twins.get(name):
            is_same = bytes_of(twin.read()).equal(bytes_of(stored.read()))
            if twin.dtype != stored.dtype or not is_same:
                raise stored.fault(f"differs from `{twin.key}`, to whose codes its own are tied")
        elif _is_in_extra_layer(model, name, self.is_own_class):
            self.extra_layers.add(name)
        elif matrix := contents.matrices.get(stored.key):
            raise matrix.codes.fault(
                f"is quantized, but {type(model).__name__} has no such linear layer"
            )
        elif is_in_matrix and role == "bias":
            if not stored.is_zero():  # AutoGPTQ gives zeros to each layer without a bias
                raise stored.fault(f"is not zero, but by {CONFIG} the layer has no bias")
        elif is_in_matrix or is_scale or OF_A_QUANTIZER.search(stored.key) or stored.dtype == "I8":
            raise self._leftover(stored)
        else:
            self.unused.add(name)

    def _leftover(self, stored: Stored) -> ValueError:
        contents, key = self._contents, re.sub(r"_scale(_inv)?$", "", stored.key)
        if key == stored.key or key in contents.matrices or not key.endswith(("weight", "proj")):
            return stored.fault(f"belongs to another scheme than {CONFIG} names")
        is_int8 = all(scheme.is_w8a8 for scheme in contents.format.schemes)
        weight = contents.tensors.get(key)
        return stored.fault(
            f"has no {'int8' if is_int8 else 'quantized'} weight"
            + (f"; that is {weight.dtype}" if weight else "")
        )

    def _check_floats(self, model: Any, name: str, stored: Stored) -> None:
        """Refuses codes without a scale, which transformers would load as weights."""
        if name not in self._floats:
            return
        if stored.dtype not in (*FLOATS, "F64"):
            raise stored.fault(
                f"is {stored.dtype}, but must be floats, or codes of a scheme that {CONFIG} names"
            )
        has_scale = f"{stored.key}_scale" in self._contents.tensors  # and is refused for that
        if not has_scale and is_matrix(model, name) and _holds_codes(stored):
            raise stored.fault(f"holds int8 codes as {stored.dtype}, without their scale")


def _names_when_tied(weights: list[StoredWeight]) -> Iterator[tuple[str, Stored]]:
    """Writers leave out the codes of a tied layer, but store its scales and zeros again."""
    for weight in weights:
        if weight.is_tied and isinstance(matrix := weight.parts[0], Matrix):
            for stored in matrix.tensors:
                yield weight.key + stored.key.removeprefix(matrix.key), stored


def _is_in_extra_layer(model: Any, name: str, is_own_class: bool) -> bool:
    """Whether it lies past the end of a list of layers, in those that predict more tokens, or in
    any module that another class does without."""
    module, steps = model, name.split(".")
    for depth, step in enumerate(steps, 1):
        if not is_own_class and depth < len(steps) and getattr(module, step, None) is None:
            return True
        if not hasattr(module, step):
            return step.isdigit() if isinstance(module, torch.nn.ModuleList) else "mtp" in step
        module = getattr(module, step)
    return False


def _holds_codes(stored: Stored) -> bool:
    """Whether all values are integers, and not just -1, 0 and 1."""
    if len(stored.shape) < 2 or not stored.nbytes:
        return False
    first = stored.read(0)  # which nearly always settles it
    if not first.equal(first.round()):
        return False
    pieces = stored.read().flatten().split(1 << 16)
    is_whole = all(piece.equal(piece.round()) for piece in pieces)
    return is_whole and any(bool((piece.abs() > 1).any()) for piece in pieces)


def _warnings(contents: Contents, notes: dict[str, str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, note in notes.items():
        names.setdefault(f": {note}", []).append(name)
    for matrix in contents.matrices.values():
        for doubt in matrix.doubts:
            names.setdefault(f": {doubt}", []).append(matrix.key.removesuffix(".weight"))
    lines = [
        f"`{first}`" + f" and {len(others)} more" * bool(others) + words
        for words, (first, *others) in names.items()
    ]
    if ignored := " and ".join(dict.fromkeys(contents.format.ignored)):
        lines.append(
            f"its config asks for {ignored}, which Opwright ignores. The weights are exact, and "
            "activations are float or int8 with dynamic scales, so results differ a little from "
            "other runtimes'"
        )
    return lines
