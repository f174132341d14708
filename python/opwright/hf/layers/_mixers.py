"""What all mixers share. A mixer is a layer that passes a state from token to token, after a short
causal convolution. Each runs its own `forward`, in which some module-level functions are ours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opwright
from opwright.hf.layers._derivatives import is_transformed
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
MAX_TAPS = 64  # of `causal_conv1d_fn`


class Substitute(NamedTuple):
    """Stands in for a function of transformers, once both have agreed on a sample."""

    ours: Function  # takes their function, then all its arguments
    sample: Callable[[Function], Any]  # calls either, and returns all that it gave or wrote


# ---- The convolution ----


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


def _sample_convolve(convolve: Function) -> Any:
    return convolve(fixed_randn(2, 3, 9), fixed_randn(3, 4), fixed_randn(3), "silu")


def _sample_convolve_update(update: Function) -> Any:
    state = fixed_randn(2, 3, 4)
    return update(fixed_randn(2, 3, 1), state, fixed_randn(3, 4), fixed_randn(3), "silu"), state


CONVOLUTIONS = {
    "causal_conv1d_fn": Substitute(_convolve, _sample_convolve),
    "causal_conv1d_update": Substitute(_convolve_update, _sample_convolve_update),
}


# ---- A mixer's `forward` ----


def _no_fused_layer(*args: Any, **kwargs: Any) -> None:
    """Returning None makes the mixer run its unfused steps, even if a GPU package is installed."""


def _checked(name: str, substitute: Substitute, namespace: dict[str, Any]) -> Function:
    theirs, sample = innermost(namespace[name]), substitute.sample
    ours = functools.partial(substitute.ours, theirs)
    takes_all = (
        inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys()
    )
    if not takes_all or not results_match(lambda: sample(ours), lambda: sample(theirs)):
        raise UnrecognisedError(f"its `{name}` is not the one that we know")
    return ours


def forward_with(
    original: Any,
    substitutes: Mapping[str, Substitute],
    subject: str,
    wrappers: Iterable[str] = (),
    fused_layers: Iterable[str] = (),
) -> Any:
    """A copy of a class's `forward` that calls all of `substitutes`, or an `UnrecognisedError`.

    Args:
        subject: What the functions compute, for the error.
        wrappers: Functions through which some versions of transformers call the substituted ones.
        fused_layers: Functions that would run the whole layer on a GPU package's kernel.
    """
    namespace = getattr(innermost(original.forward), "__globals__", {})
    used = names_in(original.forward)
    between = {
        name: innermost(namespace[name])
        for name in ("causal_conv1d_forward", *wrappers)
        if name in used & namespace.keys()
    }
    used = used.union(*map(names_in, between.values()))
    if not substitutes.keys() <= used & namespace.keys():
        raise UnrecognisedError(f"its `forward` does not call the {subject} functions that we know")
    changes = {name: _checked(name, each, namespace) for name, each in substitutes.items()}
    changes |= dict.fromkeys(fused_layers, _no_fused_layer)
    changes |= {name: with_globals(wrapper, changes) for name, wrapper in between.items()}
    return with_globals(original.forward, changes)


class BaseMixer(Replacement):
    conv1d: torch.nn.Conv1d
    _our_forward: Function

    @classmethod
    def forward_for(cls, original: Any) -> Any:
        """The result of `forward_with` for a class."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        cls.forward_for(type(module))
        if module.conv1d.weight.shape[-1] > MAX_TAPS:
            raise UnrecognisedError(f"its convolution has over {MAX_TAPS} taps")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return {"_our_forward": cls.forward_for(original)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Their code may ignore `seq_idx`, so an op's error is better than its derivative.
        is_theirs = is_transformed() and kwargs.get("seq_idx") is None
        if self._can_run(kwargs) and not is_theirs:
            return self._our_forward(*args, **kwargs)
        return self._original.forward(self, *args, **kwargs)

    def _can_run(self, kwargs: Mapping[str, Any]) -> bool:
        is_packed_otherwise = kwargs.get("cu_seqlens") is not None and kwargs.get("seq_idx") is None
        return can_run(self.conv1d.weight) and not is_packed_otherwise
