"""Converts or refuses a state dict before any part of a model is loaded from it.

Each of our layers checks its own entries, but `load_state_dict` fills other modules before it
reaches them. So each module that holds one of ours checks all that lies within it first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from opwright._torch.private import children_of, load_hooks_of
from opwright.hf.layers._linear import LINEAR
from opwright.hf.quantize._quantized_head import quantize_floats
from opwright.nn._codes import unlinked
from opwright.nn._group_state import entries_in, faults_of_groups, groups_of
from opwright.nn._loading import CheckedLoad, State, faults_of_codes, faults_of_floats


def guard_loading(model: torch.nn.Module) -> None:
    """Installs the check on each module that holds one of ours, and removes it from the others."""
    for module in model.modules():
        hooks = load_hooks_of(module)
        for key in [key for key, hook in hooks.items() if _is_guard(hook)]:
            del hooks[key]
        if any(isinstance(part, CheckedLoad) for part in module.modules() if part is not module):
            module.register_load_state_dict_pre_hook(_check_state_dict)


def _is_guard(hook: Any) -> bool:
    return getattr(hook, "hook", None) is _check_state_dict  # PyTorch wraps what it registers


def _faults_within(module: torch.nn.Module, state: State, prefix: str) -> Iterator[str]:
    """Skips a child that has other load hooks. It is checked later, after those have run."""
    if isinstance(module, CheckedLoad):
        yield from module._faults(state, prefix)
    else:
        yield from faults_of_floats(module, state, prefix)
    for name, child in children_of(module).items():
        if child is not None and all(map(_is_guard, load_hooks_of(child).values())):
            yield from _faults_within(child, state, f"{prefix}{name}.")


def _dequantize_for_float_layer(layer: torch.nn.Module, state: State, prefix: str) -> None:
    """If the layer is float and `state` has codes and scales for it, dequantizes those entries."""
    key = f"{prefix}weight"
    if not isinstance(layer, (*LINEAR, torch.nn.Embedding)) or f"{key}_scale" not in state:
        return
    is_transposed = isinstance(layer, Conv1D)
    shape = layer.weight.shape[::-1] if is_transposed else layer.weight.shape
    if not any(faults_of_codes(state, key, shape, (shape[0], 1))):
        floats = state[key] * state.pop(f"{key}_scale").float()
    elif not any(faults_of_groups(state, key, shape)):
        entries = {field: unlinked(state.pop(f"{key}_{field}")) for field in entries_in(state, key)}
        floats = groups_of(entries).dequantize()
    else:
        return
    floats = floats.to(layer.weight.dtype)
    state[key] = floats.T if is_transposed else floats


def _check_state_dict(module: torch.nn.Module, state: State, prefix: str, *_: Any) -> None:
    # Which layers stayed float depends on the options, the release and the trial of the head.
    for name, layer in module.named_modules(remove_duplicate=False):
        _dequantize_for_float_layer(layer, state, f"{prefix}{name}.")
        quantize_floats(layer, state, f"{prefix}{name}.")
    last = [*load_hooks_of(module).values()][-1]  # a later hook may still fix `state`
    if _is_guard(last) and (faults := list(_faults_within(module, state, prefix))):
        others = f" (and {len(faults) - 1} more)" if faults[1:] else ""
        raise RuntimeError(f"{type(module).__name__} refuses the state_dict: {faults[0]}{others}")
