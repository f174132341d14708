"""Mamba-2 mixers. Each runs its own `forward`, in which the scans and convolutions are ours."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    names_in,
    needs_grad,
    results_match,
    with_globals,
)

Function = Callable[..., Any]

_ACTIVATIONS: tuple[Any, ...] = None, "silu", "swish"

# Newer versions of transformers call the functions of `_FUNCTIONS` through these.
_WRAPPERS = "causal_conv1d_forward", "mamba2_scan_forward"


def _scan(
    theirs: Function,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    if initial_states is not None and torch.is_grad_enabled():
        initial_states = initial_states.clone()  # autograd saves it, and the cache overwrites it
    return opwright.mamba_chunk_scan_combined(
        hidden_states.float(),  # for a float32 result: before the norm, it may overflow float16
        dt,
        A,
        B,
        C,
        D=D,
        z=kwargs.get("z"),
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=kwargs.get("seq_idx"),
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        return_final_states=return_final_states,
    )


def _state_update(
    theirs: Function,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if needs_grad(state, hidden_states, dt, A, B, C, D, dt_bias, z):
        return theirs(state, hidden_states, dt, A, B, C, D, dt_bias, dt_softplus, z)
    x = hidden_states.float()  # as in the scan
    return opwright.selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)


def _convolve(
    theirs: Function,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    if dilation != 1:
        return theirs(hidden_states, weight, bias, activation, dilation=dilation, **kwargs)
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is not None and (history := hidden_states.shape[2] - seq_idx.shape[1]) > 0:
        seq_idx = torch.nn.functional.pad(seq_idx, (history, 0))
    if activation in _ACTIVATIONS:
        return opwright.causal_conv1d_fn(
            hidden_states, weight, bias, seq_idx, activation=activation
        )
    return theirs.__globals__["ACT2FN"][activation](
        opwright.causal_conv1d_fn(hidden_states, weight, bias, seq_idx)
    )


def _convolve_update(
    theirs: Function,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    **kwargs: Any,
) -> Any:
    tensors = hidden_states, conv_state, weight, bias
    if activation not in _ACTIVATIONS or needs_grad(*tensors):
        return theirs(*tensors, activation)
    return opwright.causal_conv1d_update(*tensors, activation)


def _no_fused_layer(*args: Any, **kwargs: Any) -> None:
    """Returning None makes the mixer run its unfused steps, even if a GPU package is installed."""


def _sample_scan(scan: Function) -> Any:
    x, B, C = fixed_randn(2, 9, 4, 3), fixed_randn(2, 9, 2, 5), fixed_randn(2, 9, 2, 10)[..., ::2]
    dt, A, D, bias = (
        fixed_randn(2, 9, 4),
        -fixed_randn(4).abs(),
        fixed_randn(5)[1:],
        fixed_randn(6)[2:],
    )
    return scan(x, dt, A, B, C, 4, D, bias, fixed_randn(2, 4, 3, 5), True, (0.2, 1.5), True)


def _sample_state_update(update: Function) -> Any:
    state, (x, dt), (B, C) = (
        fixed_randn(2, 4, 3, 5),
        fixed_randn(2, 2, 4, 3) / 2,
        fixed_randn(2, 2, 2, 5),
    )
    return update(
        state, x, dt, -fixed_randn(4, 3, 5).abs(), B, C, *fixed_randn(2, 4, 3), True
    ), state


def _sample_convolve(convolve: Function) -> Any:
    return convolve(fixed_randn(2, 3, 9), fixed_randn(3, 4), fixed_randn(3), "silu")


def _sample_convolve_update(update: Function) -> Any:
    state = fixed_randn(2, 3, 4)
    return update(fixed_randn(2, 3, 1), state, fixed_randn(3, 4), fixed_randn(3), "silu"), state


_FUNCTIONS: dict[str, tuple[Function, Callable[[Function], Any]]] = {
    "mamba2_chunk_scan": (_scan, _sample_scan),
    "mamba2_selective_state_update": (_state_update, _sample_state_update),
    "causal_conv1d_fn": (_convolve, _sample_convolve),
    "causal_conv1d_update": (_convolve_update, _sample_convolve_update),
}


def _checked_replacement(name: str, namespace: dict[str, Any]) -> Function:
    function, sample = _FUNCTIONS[name]
    theirs = innermost(namespace[name])
    ours = functools.partial(function, theirs)
    takes_all = (
        inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys()
    )
    if not takes_all or not results_match(lambda: sample(ours), lambda: sample(theirs)):
        raise UnrecognisedError(f"its `{name}` is not the one that we know")
    return ours


def _forward_on_our_functions(original: Any) -> Any:
    namespace = getattr(innermost(original.forward), "__globals__", {})
    used = names_in(original.forward)
    wrappers = {
        name: innermost(namespace[name]) for name in _WRAPPERS if name in used & namespace.keys()
    }
    used = used.union(*map(names_in, wrappers.values()))
    if not _FUNCTIONS.keys() <= used & namespace.keys():
        raise UnrecognisedError("its `forward` does not call the Mamba-2 functions that we know")
    changes = {name: _checked_replacement(name, namespace) for name in _FUNCTIONS}
    changes["mamba2_split_conv1d_scan_combined"] = _no_fused_layer
    changes |= {name: with_globals(wrapper, changes) for name, wrapper in wrappers.items()}
    return with_globals(original.forward, changes)


class Mixer(Replacement, kind="mamba2"):
    label = "Mamba-2 scan, state update and convolution"
    conv1d: torch.nn.Conv1d
    _our_forward: Function

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in ("A_log", "conv1d", "in_proj", "out_proj"))

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _forward_on_our_functions(type(module))
        if module.conv1d.weight.shape[-1] > 64:
            raise UnrecognisedError("its convolution has over 64 taps")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return {"_our_forward": _forward_on_our_functions(original)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_packed_otherwise = kwargs.get("cu_seqlens") is not None and kwargs.get("seq_idx") is None
        if can_run(self.conv1d.weight) and not is_packed_otherwise:
            return self._our_forward(*args, **kwargs)
        return self._original.forward(self, *args, **kwargs)
