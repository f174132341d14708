"""Mamba-1 mixers. Each runs its own `forward`, in which the scans and convolutions are ours."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers._mixers import CONVOLUTIONS, BaseMixer, Function, Substitute, forward_with
from opwright.hf.layers._swap import fixed_randn, needs_grad
from opwright.nn._quantized import Quantized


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
    return opwright.selective_scan_fn(
        hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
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
        if torch.compiler.is_compiling():
            return super().forward(hidden_states, *args, **kwargs)
        cache = args[0] if args else kwargs.get("cache", kwargs.get("cache_params"))
        if self._drops_state(cache, hidden_states.shape[1]):
            warnings.warn(
                "transformers' Mamba-1 layers start a call of several tokens from a state of zero, "
                "even if the cache has one, and accelerate keeps that. To continue a cache, pass "
                "one token at a time.",
                stacklevel=1,
            )
        return BaseMixer.forward(_without_fused_branch(self), hidden_states, *args, **kwargs)

    def _drops_state(self, cache: Any, tokens: int) -> bool:
        """The tokens whose states a cache records are steps, which do continue its state."""
        if tokens == 1 or cache is None or not cache.has_previous_state(self.layer_idx):
            return False
        recorded = getattr(cache, "get_recurrent_states_to_keep", None)  # 5.17 lacks it
        return recorded is None or tokens > recorded(self.layer_idx)
