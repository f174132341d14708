"""Replacing float layers by quantized ones."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from opwright.hf import _private as transformers_private
from opwright.hf._progress import shown
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import fixed_randn, results_match
from opwright.hf.quantize import _memory, _quantized_head, _rescaling
from opwright.hf.quantize._roles import path_to_root
from opwright.nn import GroupEmbedding, GroupLinear, QuantLinear
from opwright.nn._float_weight import FloatOrigin


def matrices_of(module: Any) -> list[torch.Tensor]:
    """Views of a linear layer's or of experts' weights, with the inputs last."""
    if hasattr(module, "weight"):
        return [module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()]
    names = _experts.weight_names(module)
    return [_experts.as_out_by_in(module, getattr(module, name).detach()) for name in names]


def untie(model: torch.nn.Module, name: str) -> None:
    """Keeps transformers from tying this layer's weight again."""
    for prefix in path_to_root(name)[1:]:
        owner: Any = model.get_submodule(prefix)
        key = f"{name}.weight".removeprefix(f"{prefix}." if prefix else "")
        for table in transformers_private.TIED_WEIGHT_TABLES:
            if isinstance(ties := getattr(owner, table, None), dict):
                setattr(owner, table, {a: b for a, b in ties.items() if key not in (a, b)})


def scale_of_rows(embedding: Any) -> float | None:
    """What an embedding multiplies its rows by. None if it does more than that, so that a
    `GroupEmbedding` cannot replace it. Its table may be on the meta device."""
    if not isinstance(embedding, torch.nn.Embedding) or embedding.max_norm is not None:
        return None
    if "forward" in vars(embedding) or len(list(embedding.parameters())) != 1:
        return None
    if type(embedding).forward is torch.nn.Embedding.forward:
        return 1.0
    scale = getattr(embedding, "embed_scale", None)
    if torch.is_tensor(scale) and scale.is_meta:
        scale = getattr(embedding, "scalar_embed_scale", None)
    if scale is None or not type(embedding).__name__.endswith("ScaledWordEmbedding"):
        return None
    table, ids = fixed_randn(3, 4), torch.arange(3, device="cpu")
    twin = copy.copy(embedding)
    vars(twin).update(weight=table, embed_scale=torch.as_tensor(scale), padding_idx=None)
    return float(scale) if results_match(lambda: table * scale, lambda: twin.forward(ids)) else None


def replace_layer(
    model: torch.nn.Module,
    name: str,
    layer: QuantLinear | GroupLinear | GroupEmbedding,
    dtype: torch.dtype,
    is_rescaled: bool = False,
) -> None:
    """Under every name that the old layer has. `dtype` is that of its float weight."""
    old: Any = model.get_submodule(name)
    if isinstance(layer, GroupEmbedding):
        if (scale := scale_of_rows(old)) is None:
            raise ValueError(f"`{name}` is a {type(old).__name__}, whose code we do not know")
        layer.embed_scale = scale
        layer._is_scale_a_tensor = torch.is_tensor(getattr(old, "embed_scale", None))
        layer._cast_scale()
    layer.train(old.training)
    layer._origin = FloatOrigin(name, dtype, isinstance(old, Conv1D), is_rescaled)
    _rescaling.hand_over(old, layer)
    for place, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(place, layer)
            untie(model, place)
    if isinstance(layer, GroupEmbedding):
        _quantized_head.refuse_resizing(model, {layer})
    else:
        _quantized_head.guard_if_head(model, name, old.weight)


def _to_int8(model: torch.nn.Module, name: str, is_rescaled: bool) -> None:
    layer: Any = model.get_submodule(name)
    if isinstance(layer, _experts.Experts):
        _experts.quantize(layer)
    else:
        [weight] = matrices_of(layer)
        linear = torch.nn.Linear(1, 1, bias=False, device="meta").train(layer.training)
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        quantized = QuantLinear.from_float(linear)
        quantized.bias = layer.bias
        replace_layer(model, name, quantized, weight.dtype, is_rescaled)


def _convert_one(model: torch.nn.Module, name: str, replace: Callable[[str], None]) -> None:
    weights = matrices_of(model.get_submodule(name))
    replace(name)
    for weight in weights:
        _memory.page_out(weight)


@torch.inference_mode(False)  # or the new weights could be neither loaded nor trained around
def convert_each(
    model: torch.nn.Module, names: list[str], replace: Callable[[str], None], progress: bool
) -> None:
    """One at a time, so that each float weight is freed before the next is read."""
    for name in shown(names, "Quantizing", "layer", progress):
        _convert_one(model, name, replace)
        _memory.after_layer()


def to_int8(model: torch.nn.Module, names: list[str], rescaled: set[str], progress: bool) -> None:
    convert_each(model, names, lambda name: _to_int8(model, name, name in rescaled), progress)
