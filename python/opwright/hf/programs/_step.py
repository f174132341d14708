"""A decoder's forward pass, in public ops alone.

It runs on tensors, and a `Program` records it on symbols. So it looks at no value, and does
nothing to a tensor but take views.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import opwright
from opwright.hf.programs._decoder import (
    Attention,
    Branch,
    Decoder,
    KeyValues,
    Mixer,
    MixerState,
    Mlp,
    Moe,
    Norm,
    Projection,
    SharedTransformer,
    State,
)
from opwright.nn._quant_linear import block_size_for


def step(decoder: Decoder, tokens: Any, extra: Sequence[Any], states: Sequence[State]) -> Any:
    """The last hidden states [B, S, width] of ids [B, S], or of embeddings [B, S, width].

    `extra` is from `decoder.position_inputs`, and `states` has an entry for each layer.
    """
    # The hidden states are scale * x + residual. The next norm does that sum.
    embeddings, residual = _embed(decoder, tokens, extra)
    x, scale = _cast(embeddings, decoder.residual_dtype), decoder.embedding.scale
    for layer, state in zip(decoder.layers, states, strict=True):
        for block in layer.blocks:
            if block.shared and block.norm:
                x, residual = _shared(block.shared, x, residual, embeddings, extra, state)
                x = _norm(block.norm, x, residual=residual)
            else:
                x, residual = _enter(block.norm, x, scale, residual)
            x = _sum_of(block.branches, _cast(x, decoder.dtype), extra, state)
            x, scale = _cast(x, decoder.residual_dtype), block.scale
            if block.post_norm:
                x, residual = _norm(block.post_norm, x, post_residual=residual), None
    return _norm(decoder.norm, x, residual=residual, input_scale=scale)


def _embed(decoder: Decoder, tokens: Any, extra: Sequence[Any]) -> tuple[Any, Any]:
    """Those of the tokens, and of their positions if the model has any."""
    embedding = decoder.embedding
    if tokens.ndim == 2:
        tokens = _look_up(decoder, embedding.weight, tokens, embedding.row_scale)
    if embedding.positions is None:
        return tokens, None
    return tokens, _look_up(decoder, embedding.positions, extra[0])


def _look_up(decoder: Decoder, table: Any, ids: Any, scale: float = 1.0) -> Any:
    if table.is_floating_point():
        return opwright.embedding(ids, table, scale=scale)
    dtype: Any = decoder.dtype
    rows = opwright.group_embedding(ids, table, embedding_dim=decoder.width, out_dtype=dtype)
    return _times(rows, scale=scale)


def _enter(norm: Norm | None, x: Any, scale: float, residual: Any) -> Any:
    """A block's input, and the hidden states."""
    if residual is None and scale == 1:
        return x if norm is None else _norm(norm, x), x
    assert norm, "only a block with a norm after it lacks one before"
    return _norm(norm, x, residual=residual, input_scale=scale, return_sum=True)


def _shared(
    shared: SharedTransformer,
    x: Any,
    residual: Any,
    embeddings: Any,
    extra: Sequence[Any],
    state: State,
) -> tuple[Any, Any]:
    """Its result, and the hidden states."""
    batch, length, width = x.shape
    both = x.new_empty((batch, length, 2 * width))
    opwright.multiply_add(x, None, residual, out=both[..., :width])
    opwright.multiply_add(embeddings, out=both[..., width:])
    x = _sum_of([shared.attention], _norm(shared.attention_norm, both), extra, state)
    return _project(shared.output, _mlp(shared.mlp, _norm(shared.mlp_norm, x))), both[..., :width]


def _sum_of(branches: Sequence[Branch], x: Any, extra: Sequence[Any], state: Any) -> Any:
    key_values, mixer_state = state if type(state) is tuple else (state, state)
    total = None
    for branch in branches:
        match branch:
            case Attention():
                out = _attention(branch, x, extra, key_values)
            case Mixer():
                out = _mixer(branch, x, extra[-1], mixer_state)
            case Mlp():
                out = _mlp(branch, x)
            case Moe():
                out = _moe(branch, x)
        total = out if total is None else opwright.multiply_add(out, None, total, out_dtype=x.dtype)
    return total


# ---- The parts of all branches. Those with nothing to do make no call. ----


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else opwright.multiply_add(x, out_dtype=dtype)


def _times(x: Any, factor: Any = None, scale: float = 1.0) -> Any:
    if factor is None and scale == 1:
        return x
    factor = None if factor is None else factor.expand(x.shape)
    return opwright.multiply_add(x, factor, scale=scale, out_dtype=x.dtype)


def _norm(norm: Norm, x: Any, **sums: Any) -> Any:
    if norm.is_centred:
        return opwright.layer_norm(x, norm.weight, norm.bias, norm.eps, **sums)
    return opwright.rmsnorm(x, norm.weight, norm.eps, weight_offset=norm.weight_offset, **sums)


def _project(layer: Projection, x: Any, out: Any = None) -> Any:
    if layer.multiplier == 1 and layer.adapter is None:
        return _product(layer, x, out)
    addend = layer.adapter and _product(layer.adapter[1], _product(layer.adapter[0], x))
    return opwright.multiply_add(
        _product(layer, x), None, addend, scale=layer.multiplier, out_dtype=x.dtype, out=out
    )


def _product(layer: Projection, x: Any, out: Any = None) -> Any:
    if layer.activations is not None:
        return opwright.group_linear(x, layer.weight, layer.bias, layer.activations, out=out)
    if layer.scale is None:
        return opwright.linear(x, layer.weight, layer.bias, out=out)
    block_size = block_size_for(layer.inputs)
    return opwright.quant_linear(x, layer.weight, layer.scale, layer.bias, block_size, out=out)


def _project_side_by_side(layers: Sequence[Projection], x: Any) -> Any:
    out = x.new_empty((*x.shape[:-1], sum(layer.outputs for layer in layers)))
    first = 0
    for layer in layers:
        _project(layer, x, out[..., first : first + layer.outputs])
        first += layer.outputs
    return out


# ---- Attention ----


def _attention(attention: Attention, x: Any, tables: Sequence[Any], state: KeyValues | None) -> Any:
    q, k, v = _queries_keys_values(attention, _times(x, scale=attention.input_multiplier), tables)
    keys, values, end, start = state or KeyValues(None, None, None, None)
    if keys is not None:
        opwright.kv_cache_update(keys, values, k, v, seqused_k=end)
        k, v = keys, values
    out = opwright.attention(
        q,
        k,
        v,
        causal=True,
        scale=attention.scale,
        window=attention.window,
        softcap=attention.softcap,
        sinks=attention.sinks,
        seqused_k=end,
        leftpad_k=start,
    )
    return _project(attention.output, out.reshape(*x.shape[:2], attention.output.inputs))


def _queries_keys_values(attention: Attention, x: Any, tables: Sequence[Any]) -> list[Any]:
    """Each is [B, S, heads, D]."""
    batch, length, _ = x.shape
    tokens, width = batch * length, attention.key_width
    k_start, v_start = attention.heads, attention.heads + attention.groups
    qkv = _project_side_by_side(attention.qkv, x).reshape(tokens, v_start + attention.groups, width)
    q, k, v = qkv[:, :k_start], qkv[:, k_start:v_start], qkv[:, v_start:]
    to_rotate = [qkv[:, :v_start]]
    if attention.qk_norms:
        q, k = to_rotate = list(map(_norm_heads, attention.qk_norms, (q, k)))
    if attention.rotary is not None:
        table = tables[attention.rotary]
        for heads in to_rotate:
            opwright.rope(heads, table[:, 0], table[:, 1], out=heads)
    return [heads.reshape(batch, length, *heads.shape[1:]) for heads in (q, k, v)]


def _norm_heads(norm: Norm, heads: Any) -> Any:
    tokens, count, width = heads.shape
    if len(norm.weight) == width:
        return _norm(norm, heads)
    return _norm(norm, heads.reshape(tokens, count * width)).reshape(tokens, count, width)


# ---- Mamba-2 ----


def _mixer(mixer: Mixer, x: Any, all_rates: Any, state: MixerState | None) -> Any:
    state = state or MixerState(None, None, is_first=True)
    batch, length, _ = x.shape
    heads, P, N = mixer.ssm_shape
    inner, keys = heads * P, mixer.groups * N
    mask = None if state.mask is None or length == 1 else state.mask[..., None]
    projected = _project(mixer.input, _times(x, mask, mixer.input_multiplier))
    projected = _times(projected, mixer.multipliers)
    z, dt = projected[..., :inner], projected[..., -heads:]
    xBC = _times(_convolve(mixer, projected[..., inner:-heads], state.conv), mask)
    # Before its norm, the scan's result may exceed the range of float16.
    values = _cast(xBC[..., :inner], torch.float32 if x.dtype == torch.float16 else x.dtype)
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
    return _project(mixer.output, _cast(y, x.dtype))


def _convolve(mixer: Mixer, x: Any, history: Any) -> Any:
    weights = mixer.conv_weight, mixer.conv_bias
    if history is None:
        return opwright.causal_conv1d_fn(x.mT, *weights, activation="silu").mT
    out = x.new_empty(x.shape)
    opwright.causal_conv1d_update(x.mT, history, *weights, "silu", out=out.mT)
    return out


def _scan(mixer: Mixer, x: Any, dt: Any, A: Any, B: Any, C: Any, z: Any, state: MixerState) -> Any:
    """As in transformers, a single later token is not subject to `dt_limit`."""
    batch, length, heads, P = x.shape
    if length == 1 and not state.is_first:
        return opwright.selective_state_update(
            state.ssm,
            x[:, 0],
            dt.mT.expand(batch, heads, P),
            A[:, None, None].expand(mixer.ssm_shape),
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
        initial_states=None if state.is_first else state.ssm,
        dt_softplus=True,
        dt_limit=mixer.dt_limit,
        return_final_states=True,
    )
    if state.ssm is not None:
        opwright.multiply_add(final_states, out=state.ssm)
    return y


# ---- Feed-forward layers ----


def _mlp(mlp: Mlp, x: Any) -> Any:
    gate, width = _project(mlp.first[0], x), mlp.down.inputs
    up = _project(mlp.first[1], x) if len(mlp.first) == 2 else None
    if gate.shape[-1] != width:
        gate, up = gate[..., :width], gate[..., width:]
    out = _project(mlp.down, opwright.gated_activation(gate, up, mlp.activation, out=gate))
    if mlp.output_gate is None:
        return out
    # The weight of a lone expert is the sigmoid of its logit.
    logits = _project(mlp.output_gate, x).reshape(-1, 1)
    _, gate = opwright.moe_gate(logits, 1, scoring="sigmoid")
    return _times(out, gate.reshape(*x.shape[:2], 1))


def _moe(moe: Moe, x: Any) -> Any:
    batch, length, width = x.shape
    rows = x.reshape(batch * length, width)
    gate: Any = opwright.moe_sparsemixer if "jitter_eps" in moe.routing else opwright.moe_gate
    routes = gate(_logits(moe, rows), **moe.routing)
    rows = _project(moe.latent[0], rows) if moe.latent else rows
    rows = _experts_op(moe.weights[0].dtype)(rows, *routes, *moe.weights, **moe.options)
    rows = _project(moe.latent[1], rows) if moe.latent else rows
    return rows.reshape(batch, length, width)


def _experts_op(weights: torch.dtype) -> Any:
    if weights == torch.uint8:
        return opwright.group_moe_experts
    return opwright.quant_moe_experts if weights == torch.int8 else opwright.moe_experts


def _logits(moe: Moe, rows: Any) -> Any:
    if not moe.routes_in_float32:
        return _project(moe.router, rows)
    weight = moe.router.weight
    if weight.dtype != torch.float32:  # `out` makes a program repeat this, not keep one copy
        weight = opwright.multiply_add(
            weight, out=rows.new_empty(weight.shape, dtype=torch.float32)
        )
    return opwright.linear(_cast(rows, torch.float32), weight)
