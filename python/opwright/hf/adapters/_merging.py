"""Merging an adapter into a quantized layer: PEFT's own code runs on the dequantized weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opwright.hf.adapters import _weights
from opwright.hf.adapters._stand_ins import layer_behind, on_floats
from opwright.hf.quantize import _quantized_head

_QUANTIZES_AGAIN = (
    "{} re-quantizes the weights, which adds rounding errors. For the best accuracy, keep the "
    "adapter apart, or merge it into the float model and quantize that"
)
_UNMERGED = "_unmerged_codes"


def _place_of(wrapper: Any) -> tuple[Any, str]:
    """The quantized layer, and the name of the matrix that the wrapper adapts."""
    return layer_behind(wrapper.get_base_layer()), getattr(wrapper, "parameter_name", "weight")


@contextmanager
def _all_or_nothing(wrapper: Any, layer: Any) -> Iterator[None]:
    merged = list(wrapper.merged_adapters)
    biases = [(p, p.detach().clone()) for p in layer.parameters() if p.is_floating_point()]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    except BaseException:
        wrapper.merged_adapters[:] = merged
        for bias, values in biases:
            bias.data = values
        raise


def _quantize_again(wrapper: Any, twin: Any, what: str) -> None:
    layer, name = _place_of(wrapper)
    entries = _weights.quantized(layer, name, getattr(twin, name), keeps_small_changes=True)
    warnings.warn(_QUANTIZES_AGAIN.format(what), stacklevel=1)  # one place, so it is shown once
    for head in layer, *vars(wrapper).get("_tied_heads", ()):
        _quantized_head.part(head)
    layer.load_state_dict(entries, strict=False)


def merge(wrapper: Any, merge_floats: Callable[[], object]) -> None:
    (layer, name), count = _place_of(wrapper), len(wrapper.merged_adapters)
    with _all_or_nothing(wrapper, layer):
        with on_floats(wrapper, torch.float32) as twin:
            merge_floats()
        if len(wrapper.merged_adapters) > count:
            if not count:
                vars(wrapper)[_UNMERGED] = _weights.snapshot(layer, name)
            _quantize_again(wrapper, twin, "merging into a quantized layer")


def unmerge(wrapper: Any, unmerge_floats: Callable[[], object]) -> None:
    """The old codes come back exactly, if the layer had any before the merge."""
    (layer, _), was_merged = _place_of(wrapper), wrapper.merged
    with _all_or_nothing(wrapper, layer):
        with on_floats(wrapper, torch.float32) as twin:
            unmerge_floats()  # which also takes care of the biases
        entries = vars(wrapper).pop(_UNMERGED, None)
        if was_merged and entries:
            layer.load_state_dict(entries, strict=False)
        elif was_merged:
            _quantize_again(wrapper, twin, "unmerging an adapter that was merged before quantizing")
