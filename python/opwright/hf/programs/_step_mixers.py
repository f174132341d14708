"""The mixers of a step: a short convolution, and then a recurrence."""

from __future__ import annotations

from typing import Any

import torch

import opwright
from opwright.hf.programs._decoder import DeltaNet, Mixer, MixerState
from opwright.hf.programs._step_parts import cast, copy, project, times

_NO_STATE = MixerState(None, None, is_first=True)


def padding_mask(state: MixerState, length: int) -> Any:
    """[B, S, 1] or None. As in transformers, a single token is never masked."""
    return None if state.mask is None or length == 1 else state.mask[..., None]


def _convolve(mixer: Mixer | DeltaNet, x: Any, history: Any, activation: Any = "silu") -> Any:
    if activation not in ("silu", None):
        return opwright.gated_activation(_convolve(mixer, x, history, None), None, activation)
    weights = mixer.conv_weight, mixer.conv_bias
    if history is None:
        return opwright.causal_conv1d_fn(x.mT, *weights, activation=activation).mT
    out = x.new_empty(x.shape)
    opwright.causal_conv1d_update(x.mT, history, *weights, activation, out=out.mT)
    return out


# ---- Mamba-2 ----


def mamba2(mixer: Mixer, x: Any, all_rates: Any, state: MixerState | None) -> Any:
    state = state or _NO_STATE
    batch, length, _ = x.shape
    heads, P, N = mixer.recurrent_shape
    inner, keys = heads * P, mixer.groups * N
    mask = padding_mask(state, length)
    projected = project(mixer.input, times(x, mask, mixer.input_multiplier))
    projected = times(projected, mixer.multipliers)
    z, dt = projected[..., :inner], projected[..., -heads:]
    xBC = times(_convolve(mixer, projected[..., inner:-heads], state.conv), mask)
    # Before its norm, the scan's result may exceed the range of float16.
    values = cast(xBC[..., :inner], torch.float32 if x.dtype == torch.float16 else x.dtype)
    y = _scan(
        mixer,
        values.reshape(batch, length, heads, P),
        dt,
        all_rates[mixer.first_head : mixer.first_head + heads],
        xBC[..., inner:-keys].reshape(batch, length, mixer.groups, N),
        xBC[..., -keys:].reshape(batch, length, mixer.groups, N),
        None if mixer.norm else z.reshape(batch, length, heads, P),
        state,
    ).reshape(batch, length, inner)
    if norm := mixer.norm:
        settings = norm.eps, norm.group_size, norm.is_before_gate
        opwright.rmsnorm_gated(y, norm.weight, None, z, *settings, out=y)
    return project(mixer.output, cast(y, x.dtype))


def _scan(mixer: Mixer, x: Any, dt: Any, A: Any, B: Any, C: Any, z: Any, state: MixerState) -> Any:
    """As in transformers, a single later token is not subject to `dt_limit`."""
    batch, length, heads, P = x.shape
    if length == 1 and not state.is_first:
        return opwright.selective_state_update(
            state.recurrent,
            x[:, 0],
            dt.mT.expand(batch, heads, P),
            A[:, None, None].expand(mixer.recurrent_shape),
            B[:, 0],
            C[:, 0],
            mixer.D[:, None].expand(heads, P),
            None if z is None else z[:, 0],
            mixer.dt_bias[:, None].expand(heads, P),
            dt_softplus=True,
        )
    y, final_states = opwright.mamba_chunk_scan_combined(
        x,
        dt,
        A,
        B,
        C,
        D=mixer.D,
        z=z,
        dt_bias=mixer.dt_bias,
        initial_states=None if state.is_first else state.recurrent,
        dt_softplus=True,
        dt_limit=mixer.dt_limit,
        return_final_states=True,
    )
    if state.recurrent is not None:
        opwright.multiply_add(final_states, out=state.recurrent)
    return y


# ---- The gated delta rule ----


def delta_net(net: DeltaNet, x: Any, state: MixerState | None) -> Any:
    state = state or _NO_STATE
    batch, length, _ = x.shape
    heads, K, V = net.recurrent_shape
    x = times(x, padding_mask(state, length))
    projected = [project(layer, x) for layer in net.inputs]
    qkv, z, beta, g = projected if len(projected) == 4 else _sorted_by_kind(net, *projected)
    qkv, keys = _convolve(net, qkv, state.conv, net.conv_activation), net.key_heads * K
    q, k = (qkv[..., i : i + keys].reshape(batch, length, net.key_heads, K) for i in (0, keys))
    v = qkv[..., 2 * keys :].reshape(batch, length, heads, V)
    gates: dict[str, Any] = {
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "use_gate_in_kernel": True,
        "A_log": net.A_log,
        "dt_bias": net.dt_bias,
    }
    if state.recurrent is None:
        o, _ = opwright.chunk_gated_delta_rule(q, k, v, g, beta, **gates)
    else:
        o = opwright.delta_rule_update(state.recurrent, q, k, v, g, beta, **gates)
    by_key_head = batch * length, net.key_heads, heads // net.key_heads, V
    y, z = o.reshape(by_key_head), z.reshape(by_key_head)
    norm, activation = net.norm, net.gate_activation
    opwright.rmsnorm_gated(y, norm.weight, None, z, norm.eps, activation=activation, out=y)
    return project(net.output, o.reshape(batch, length, heads * V))


def _sorted_by_kind(net: DeltaNet, qkvz: Any, gates: Any) -> list[Any]:
    """qkv, z, beta and g, from Qwen3-Next's projections. Only z stays where it is."""
    batch, length, _ = qkvz.shape
    heads, K, V = net.recurrent_shape
    H, each = net.key_heads, heads // net.key_heads
    qkvz = qkvz.reshape(batch, length, H, 2 * (K + each * V))
    qkv = qkvz.new_empty((batch, length, net.conv_shape[0]))
    for first, width in (0, K), (K, K), (2 * K, each * V):
        place = qkv[..., H * first : H * (first + width)].reshape(batch, length, H, width)
        copy(qkvz[..., first : first + width], place)
    beta_g = gates.new_empty((batch, length, 2, H, each))
    copy(gates.reshape(batch, length, H, 2, each).swapaxes(2, 3), beta_g)
    beta_g = beta_g.reshape(batch, length, 2, heads)
    return [qkv, qkvz[..., -each * V :], beta_g[:, :, 0], beta_g[:, :, 1]]
