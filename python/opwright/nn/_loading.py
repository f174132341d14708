"""Checking a state dict before any of it is loaded.

PyTorch converts each tensor to the dtype of its place, one at a time. Floats would be cut to codes
of 0, codes would be taken for values, and one weight's codes could meet another's scales.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from opwright._torch import private

State = dict[str, Any]


def faults_of_floats(module: torch.nn.Module, state: State, prefix: str) -> Iterator[str]:
    """Of what `state` holds for the module's own float parameters."""
    for name, parameter in module.named_parameters(recurse=False):
        is_codes = getattr(state.get(prefix + name), "dtype", None) == torch.int8
        if is_codes and parameter.is_floating_point():
            yield f"{prefix}{name} holds int8 codes, but its layer is not quantized"


def refuse_codes(layer: torch.nn.Module, state: State, prefix: str) -> None:
    """For a float layer whose parts are plain modules, before any of them is loaded."""
    for name, module in layer.named_modules():
        for fault in faults_of_floats(module, state, f"{prefix}{name}." if name else prefix):
            raise RuntimeError(f"{type(layer).__name__} refuses the state_dict: {fault}")


def faults_of_shape(state: State, key: str, shape: Sequence[int]) -> Iterator[str]:
    if key not in state:
        return
    if not isinstance(state[key], torch.Tensor):
        yield f"{key} must be a tensor, got {type(state[key]).__name__}"
    elif list(state[key].shape) != list(shape):
        yield f"size mismatch for {key}: expected {list(shape)}, got {list(state[key].shape)}"


def faults_of_codes(
    state: State, key: str, shape: Sequence[int], scale_shape: Sequence[int]
) -> Iterator[str]:
    """Of an int8 weight and its scales, which load together or not at all."""
    scale_key = f"{key}_scale"
    codes, scale = state.get(key), state.get(scale_key)
    if isinstance(codes, torch.Tensor) and codes.dtype != torch.int8:
        yield f"{key} must be int8, got {codes.dtype}; load float weights first, then quantize"
    elif isinstance(scale, torch.Tensor) and not scale.is_floating_point():
        yield f"{scale_key} must be floats, got {scale.dtype}"
    elif (key in state) != (scale_key in state):
        given, absent = (key, scale_key) if key in state else (scale_key, key)
        yield f'Missing key "{absent}": it must be loaded together with "{given}"'
    else:
        yield from faults_of_shape(state, key, shape)
        yield from faults_of_shape(state, scale_key, scale_shape)


if TYPE_CHECKING:
    _Module = torch.nn.Module
else:
    _Module = object


class CheckedLoad(_Module):
    """A mixin for a module that loads nothing of its own if `_faults` finds anything."""

    def _faults(self, state: State, prefix: str) -> Iterator[str]:
        return faults_of_floats(self, state, prefix)

    def _load_checked(
        self, state: State, prefix: str, assign: bool, missing_keys: list[str]
    ) -> None:
        """Loads or adapts some of `state`. PyTorch loads what remains in it."""

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        reports = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        hooks = private.load_hooks_of(self)
        for hook in hooks.values():  # they may rename keys, so they come first
            hook(state_dict, prefix, *reports)
        if faults := list(self._faults(state_dict, prefix)):
            error_msgs += faults
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        self._load_checked(state_dict, prefix, assign, missing_keys)
        try:
            vars(self).update(private.as_attributes(load_state_dict_pre_hooks={}))
            super()._load_from_state_dict(state_dict, prefix, *reports)
        finally:
            vars(self).update(private.as_attributes(load_state_dict_pre_hooks=hooks))
