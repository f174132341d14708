"""Float modules in the places of quantized ones, for as long as PEFT works on a model.

PEFT chooses its targets, wrappers and layouts by the classes and parameters that it finds. Seeing
those of the float model, it makes the very adapter that it would make there.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opwright._torch.private import as_attributes, children_of, parameters_of
from opwright.hf.adapters import _weights
from opwright.hf.checkpoint._format import is_quantized
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import Replacement, original_of, swap
from opwright.hf.quantize import _rescaling
from opwright.nn import GroupEmbedding
from opwright.nn._codes import read_only
from opwright.nn._loading import State

_READ_ONLY = "PEFT writes to the weight of a quantized layer; add this adapter before `accelerate`"


class _ScaledEmbedding(nn.Embedding):
    """The float form of a `GroupEmbedding` that has an `embed_scale`."""

    embed_scale = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


def _without_weights(layer: Any) -> nn.Module:
    """A module of the class that `layer` has replaced."""
    twin: Any
    if isinstance(layer, Replacement):
        twin = object.__new__(original_of(layer))
        tables = as_attributes(parameters={}, buffers={}, modules=dict(children_of(layer)))
        vars(twin).update(vars(layer), **tables)
        return twin  # type: ignore[no-any-return]
    if isinstance(layer, GroupEmbedding):
        kind = nn.Embedding if layer.embed_scale == 1 else _ScaledEmbedding
        twin = kind(layer.num_embeddings, layer.embedding_dim, layer.padding_idx, device="meta")
        if kind is _ScaledEmbedding:
            twin.embed_scale = layer.embed_scale
        return twin  # type: ignore[no-any-return]
    with torch.device("meta"):
        if _weights.is_transposed(layer):
            return Conv1D(layer.out_features, layer.in_features)
        return nn.Linear(layer.in_features, layer.out_features, bias=False)


def _biases_of(layer: Any) -> dict[str, Any]:
    return {name: bias for name, bias in parameters_of(layer).items() if name.endswith("bias")}


def _twin_with(layer: Any, weight_of: Callable[[str], nn.Parameter]) -> Any:
    """It shares the layer's biases."""
    twin = _without_weights(layer)
    weights = {name: weight_of(name) for name in _weights.matrix_names(layer)}
    parameters_of(twin).update(weights | _biases_of(layer))
    twin.training = layer.training
    return twin


def float_twin(layer: Any, dtype: torch.dtype) -> Any:
    """A float module that holds the dequantized weights, frozen."""
    twin = _twin_with(layer, lambda n: nn.Parameter(_weights.floats_of(layer, n, dtype), False))
    if isinstance(layer, Replacement):
        swap(twin, _experts.Experts, layer._opwright)
    return twin


class StandIn(nn.Module):
    """A mixin for a float module whose weights take no memory: they are one NaN, repeated.

    Weights that are loaded or assigned are quantized into the layer. A deep copy, as of
    `modules_to_save`, is a real float module.

    Attributes:
        shows_values: Whether reading a weight by its name dequantizes the layer's.
    """

    _holds_codes = True
    layer: Any
    shows_values = False

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if self.shows_values and name in _weights.matrix_names(self.layer):
            return read_only(_weights.floats_of(self.layer, name, value.dtype), _READ_ONLY)  # type: ignore[arg-type]
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _weights.matrix_names(self.layer):
            if name in _biases_of(self.layer):
                setattr(self.layer, name, value)
            super().__setattr__(name, value)
        elif value is not parameters_of(self)[name]:
            self._quantize(name, value)

    def _quantize(self, name: str, floats: Tensor) -> None:
        if not floats.is_floating_point() or floats.shape != parameters_of(self)[name].shape:
            raise ValueError(
                f"the adapter's `{name}` for a quantized layer must be floats of the shape "
                f"{list(parameters_of(self)[name].shape)}, got {floats.dtype} {list(floats.shape)}"
            )
        _weights.take(self.layer, name, floats)

    def _load_from_state_dict(self, state: State, prefix: str, *rest: Any) -> None:
        for name in _weights.matrix_names(self.layer):
            if prefix + name in state:
                self._quantize(name, state.pop(prefix + name))
        super()._load_from_state_dict(state, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        dtype = parameters_of(self)[_weights.matrix_names(self.layer)[0]].dtype
        return copy.deepcopy(float_twin(self.layer, dtype), memo)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


@functools.cache
def _stand_in_class(original: type) -> type:
    return type(original.__name__, (StandIn, original), {"__module__": original.__module__})


def layer_behind(module: Any) -> Any:
    """The quantized layer that a module is or stands in for, or None."""
    if isinstance(module, StandIn):
        return module.layer
    return module if is_quantized(module) else None


def _stand_ins_for(model: nn.Module) -> dict[nn.Module, StandIn]:
    dtypes = list(dict.fromkeys(p.dtype for p in model.parameters() if p.is_floating_point()))
    dtypes = dtypes or [torch.get_default_dtype()]

    @functools.cache  # so that layers which share a matrix are seen to be tied
    def outline(holder: Any, name: str) -> nn.Parameter:
        # A cast of each parameter's `data`, as PEFT's for training, does not reach the layer.
        known = getattr(getattr(holder, "_origin", None), "dtype", None)
        device = next(holder.buffers()).device
        nan = torch.full(
            (), torch.nan, dtype=known if known in dtypes else dtypes[0], device=device
        )
        return nn.Parameter(nan.expand(_weights.shape_of(holder, name)), requires_grad=False)

    stand_ins = {}
    for layer in filter(is_quantized, model.modules()):
        twin = _twin_with(layer, functools.partial(outline, getattr(layer, "_holder", layer)))
        vars(twin)["layer"] = layer
        _rescaling.hand_over(layer, twin)
        twin.__class__ = _stand_in_class(twin.__class__)
        stand_ins[layer] = twin
    return stand_ins


def exchange(model: nn.Module, new_for_old: dict[Any, Any]) -> None:
    """Wherever they are in the model now. No hook is told."""
    for parent in list(model.modules()):
        children = children_of(parent)
        children.update({name: new_for_old[c] for name, c in children.items() if c in new_for_old})


@contextmanager
def standing_in(model: nn.Module, shows_values: bool = False) -> Iterator[None]:
    stand_ins = _stand_ins_for(model)
    try:
        exchange(model, stand_ins)
        for module in model.modules():
            if isinstance(module, StandIn):  # an outer call may have made it
                module.shows_values = shows_values
        yield
    finally:
        exchange(model, {stand_in: layer for layer, stand_in in stand_ins.items()})


@contextmanager
def on_floats(wrapper: Any, dtype: torch.dtype) -> Iterator[Any]:
    """Puts the `float_twin` of its quantized layer into one of PEFT's wrappers, and gives it."""
    base = wrapper.get_base_layer()
    twin = float_twin(layer_behind(base), dtype)
    try:
        exchange(wrapper, {base: twin})
        yield twin
    finally:
        exchange(wrapper, {twin: base})
