"""The bits and the group size that W4A8 gives each layer.

They follow from the model's names and shapes, and the weight of its last norm. So they are the same
on every machine, with or without calibration, and whichever layers are skipped or quantized.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from opwright._features import MissingNameError
from opwright.hf.checkpoint._low_bit_config import reads_experts
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.quantize import _importance, _roles
from opwright.hf.quantize._convert import matrices_of
from opwright.nn import GroupLinear, QuantLinear

_GROUP_UNIT = 16  # of which the kernels take multiples
# The inputs of attention have outliers, so small groups gain most there for their bytes.
_GROUP_SIZE, _ATTENTION_GROUP_SIZE, _HEAD_GROUP_SIZE = 64, 32, 64
_OUTLIER = 8  # times the median weight of a norm
# Of the weights that a token passes through: the most for one narrow role, and for all together.
_NARROW_SHARE, _ALL_NARROW_SHARE = 0.04, 0.1
_MIN_BLOCKS = 16  # with fewer, the last one is too much of the model
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_VALUES = {"v", "wv", "value"}  # a word in the name of attention's value projection


class Scheme(NamedTuple):
    bits: int
    group_size: int | None  # None for one group a row
    symmetric: bool


_INT8 = Scheme(8, None, symmetric=True)  # the fastest form of 8 bits


def check_group_size(group_size: object) -> None:
    if isinstance(group_size, bool) or not isinstance(group_size, int):
        raise TypeError(f"accelerate: `group_size` must be an integer, got {group_size!r}")
    if group_size <= 0 or group_size % _GROUP_UNIT:
        raise ValueError(
            f"accelerate: `group_size` must be a positive multiple of {_GROUP_UNIT}, such as 32, "
            f"64 or 128, got {group_size}"
        )


def _fitted(scheme: Scheme, module: torch.nn.Module) -> Scheme:
    """transformers reads no short last group, so the size must divide the number of inputs."""
    assert scheme.group_size
    inputs = [matrix.shape[-1] for matrix in matrices_of(module)]
    if max(inputs) <= scheme.group_size:
        return scheme._replace(group_size=None)
    size = math.gcd(scheme.group_size, *inputs)
    return _INT8 if size % _GROUP_UNIT else scheme._replace(group_size=size)


def _weights_per_token(module: Any) -> float:
    if isinstance(module, QuantLinear | GroupLinear):
        return int(module.in_features * module.out_features)
    if isinstance(module, LINEAR) and hasattr(module, "weight"):  # other quantizers delete it
        return 0 if torch.nn.parameter.is_lazy(module.weight) else module.weight.numel()
    if isinstance(module, _experts.GroupExperts):
        shapes: list[Any] = [stack.shape for stack in module._matrices().values()]
    elif isinstance(module, _experts.Experts | _experts.QuantExperts):
        shapes = [getattr(module, name).shape for name in _experts.weight_names(module)]
    else:
        return 0
    chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    return sum((chosen if isinstance(chosen, int) else e) * n * k for e, n, k in shapes)


def _role(name: str) -> str:
    """The same for a layer of each block."""
    return _INDEX.sub("*", name)


def _narrow_roles(model: torch.nn.Module, heads: list[str]) -> set[str]:
    """Such as the keys and values of grouped attention. As much passes through them as through a
    wide layer, so their errors cost as much, and 8 bits cost little."""
    sizes: Counter[str] = Counter()
    for name, module in model.named_modules():
        sizes[_role(name)] += 0 if name in heads else int(_weights_per_token(module))
    total, taken, narrow = sizes.total(), 0, set()
    for role, size in reversed(sizes.most_common()):
        taken += size
        if size <= _NARROW_SHARE * total and taken <= _ALL_NARROW_SHARE * total:
            narrow.add(role)
    return narrow


def _is_in_last_mlp(model: torch.nn.Module, name: str) -> bool:
    """It has the largest activations, and nothing but the head follows to correct its errors."""
    index = _INDEX.search(name)
    if not index or _ATTENTION.search(name, index.end()):
        return False
    blocks = len(list(model.get_submodule(name[: index.start()].removesuffix(".")).children()))
    return blocks >= _MIN_BLOCKS and int(index[0]) == blocks - 1


def _makes_values(name: str) -> bool:
    """Of all layers of a block, this one loses most for each weight, even where it is wide."""
    return not _VALUES.isdisjoint(name.rpartition(".")[2].split("_"))


def _has_outliers(model: torch.nn.Module, head: str) -> bool:
    """In its input. A group's activations share a scale too, so an outlier coarsens them all."""
    squares = _importance.guess_for_head(model, head)
    return squares is not None and bool(squares.max() > _OUTLIER**2 * squares.median())


def _must_be_alike(model: torch.nn.Module, name: str) -> bool:
    """Whether transformers can read these experts at all. It then takes one symmetric scheme for
    the experts of all blocks."""
    for place in reversed(_roles.path_to_root(name)[1:]):
        if isinstance(owner := model.get_submodule(place), PreTrainedModel):
            with suppress(MissingNameError):  # then no checkpoint can be written either
                return reads_experts(owner, name.removeprefix(place).removeprefix("."))
    return False


def schemes_for(
    model: torch.nn.Module, names: list[str], group_size: int | None
) -> dict[str, Scheme]:
    """`names` are those of linear layers, experts and embeddings. A `group_size` holds for all
    that get 4 bits."""
    heads = _roles.heads_of(model)
    narrow = _narrow_roles(model, heads)

    def scheme_for(name: str) -> Scheme:
        module = model.get_submodule(name)
        size = group_size or (_ATTENTION_GROUP_SIZE if _ATTENTION.search(name) else _GROUP_SIZE)
        if name in heads and _has_outliers(model, name):
            return _fitted(Scheme(8, _GROUP_UNIT, symmetric=True), module)
        if name in heads or isinstance(module, torch.nn.Embedding):
            return _fitted(Scheme(8, _HEAD_GROUP_SIZE, symmetric=True), module)
        if isinstance(module, _experts.Experts) and _must_be_alike(model, name):
            return _fitted(Scheme(4, size, symmetric=True), module)
        if _role(name) in narrow or _makes_values(name) or _is_in_last_mlp(model, name):
            return _INT8
        return _fitted(Scheme(4, size, symmetric=False), module)

    return {name: scheme_for(name) for name in names}
