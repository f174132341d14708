"""Mamba-2 mixers. Each runs its own `forward`, in which the scans and convolutions are ours."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers._mixers import CONVOLUTIONS, BaseMixer, Function, Substitute, forward_with
from opwright.hf.layers._swap import fixed_randn, needs_grad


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


_SUBSTITUTES = CONVOLUTIONS | {
    "mamba2_chunk_scan": Substitute(_scan, _sample_scan),
    "mamba2_selective_state_update": Substitute(_state_update, _sample_state_update),
}


class Mixer(BaseMixer, kind="mamba2"):
    label = "Mamba-2 scan, state update and convolution"

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in ("A_log", "conv1d", "in_proj", "out_proj"))

    @classmethod
    def forward_for(cls, original: Any) -> Any:
        return forward_with(
            original,
            _SUBSTITUTES,
            "Mamba-2",
            wrappers=["mamba2_scan_forward"],
            fused_layers=["mamba2_split_conv1d_scan_combined"],
        )
