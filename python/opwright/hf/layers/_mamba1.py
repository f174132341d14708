"""Mamba-1 mixers. Each runs its own `forward`, in which the scans and convolutions are ours."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers._mixers import CONVOLUTIONS, BaseMixer, Function, Substitute, forward_with
from opwright.hf.layers._swap import fixed_randn, needs_grad
from opwright.nn._quantized import Quantized

# transformers gives its scan no state, so a call of several tokens would forget the cache's.
# This has one for each scan that the mixer will run: Zamba's has a scan for each head.
_CONTINUED_STATES: ContextVar[Iterator[Tensor] | None] = ContextVar("states", default=None)


def _scan(
    theirs: Function,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Any:
    states = None if torch.compiler.is_compiling() else _CONTINUED_STATES.get()
    state = None if states is None else next(states)
    return opwright.selective_scan_fn(
        hidden_states,
        dt,
        A,
        B,
        C,
        D,
        z,
        delta_bias,
        delta_softplus,
        return_last_state,
        initial_state=state,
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
    tensors = state, hidden_states, dt, A, B, C, D
    if needs_grad(*tensors, dt_bias, z):
        return theirs(*tensors, dt_bias, dt_softplus, z)
    return opwright.selective_state_update(*tensors, z, dt_bias, dt_softplus)


def _sample_scan(scan: Function) -> Any:
    (u, dt, z), (B, C), (D, bias) = (
        fixed_randn(3, 2, 4, 9) / 2,
        fixed_randn(2, 2, 5, 9),
        fixed_randn(2, 4),
    )
    return scan(u, dt, -fixed_randn(4, 5).abs(), B, C, D, z, bias, True, True)


def _sample_state_update(update: Function) -> Any:
    state, (x, dt, z), (B, C) = fixed_randn(2, 4, 5), fixed_randn(3, 2, 4), fixed_randn(2, 2, 5)
    return update(state, x, dt, -fixed_randn(4, 5).abs(), B, C, *fixed_randn(2, 4), True, z), state


_SUBSTITUTES = CONVOLUTIONS | {
    "mamba_selective_scan": Substitute(_scan, _sample_scan),
    "mamba_selective_state_update": Substitute(_state_update, _sample_state_update),
}


def _without_fused_branch(mixer: Any) -> Any:
    """In training, a mixer gathers weights for a GPU's kernel, which would dequantize them at each
    call. Nothing else in it depends on its own `training`."""
    if not mixer.training or not any(isinstance(part, Quantized) for part in mixer.modules()):
        return mixer
    twin = copy.copy(mixer)
    twin.training = False
    return twin


class Mamba1Mixer(BaseMixer, kind="mamba1"):
    label = "Mamba-1 scan, state update and convolution"
    layer_idx: int

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        has_steps = hasattr(module, "dt_proj") or hasattr(module, "dt_proj_weight")
        return has_steps and all(hasattr(module, name) for name in ("A_log", "conv1d", "in_proj"))

    @classmethod
    def forward_for(cls, original: Any) -> Any:
        return forward_with(
            original,
            _SUBSTITUTES,
            "Mamba-1",
            wrappers=["mamba_scan_forward"],
            fused_layers=["mamba_inner_fn"],
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("seq_idx") is not None:  # which would reach the convolution, but not the scan
            return self._original.forward(self, hidden_states, *args, **kwargs)
        cache = args[0] if args else kwargs.get("cache", kwargs.get("cache_params"))
        if (
            hidden_states.shape[1] > 1
            and cache is not None
            and cache.has_previous_state(self.layer_idx)
            and self._can_run(kwargs)
        ):
            return self._continue(cache, hidden_states, *args, **kwargs)
        mixer = self if torch.compiler.is_compiling() else _without_fused_branch(self)
        return BaseMixer.forward(mixer, hidden_states, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _continue(self, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The state is cloned, since autograd saves it and the cache overwrites it."""
        state = _state_in(cache, self.layer_idx).clone()
        token = _CONTINUED_STATES.set(iter(state.unbind(1) if state.ndim == 4 else [state]))
        try:
            return self._our_forward(*args, **kwargs)
        finally:
            _CONTINUED_STATES.reset(token)


def _state_in(cache: Any, layer: int) -> Tensor:
    if hasattr(cache, "get_recurrent_state"):  # which knows a cache that records its past
        state: Tensor = cache.get_recurrent_state(layer, state_idx=0)
    else:
        state = cache.layers[layer].recurrent_states[0]
    return state
