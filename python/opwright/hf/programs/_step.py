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
    DeltaNet,
    GatedResidual,
    KeyValues,
    Layer,
    Mixer,
    Mlp,
    Moe,
    Norm,
    SharedTransformer,
    State,
)
from opwright.hf.programs._step_mixers import delta_net, mamba2
from opwright.hf.programs._step_parts import (
    cast,
    look_up,
    normalise,
    project,
    project_side_by_side,
    times,
)
from opwright.hf.programs._step_qwen4 import add_ngrams, inject, mix_streams, update_entries


def step(
    decoder: Decoder,
    tokens: Any,
    extra: Sequence[Any],
    states: Sequence[State],
    trace: list[Any] | None = None,
) -> Any:
    """The last hidden states [B, S, width] of ids [B, S], or of embeddings [B, S, width].

    `extra` is from `decoder.position_inputs`, and `states` has an entry for each layer. Each layer
    appends its input to a `trace`.
    """
    embeddings, residual = _embed(decoder, tokens, extra)
    if isinstance(decoder.norm, GatedResidual):
        return _step_in_streams(decoder.layers, decoder.norm, embeddings, extra, states, trace)
    # The hidden states are scale * x + residual. The next norm does that sum.
    x, scale = cast(embeddings, decoder.residual_dtype), decoder.embedding.scale
    for layer, state in zip(decoder.layers, states, strict=True):
        if trace is not None:
            trace.append(opwright.multiply_add(x, None, residual, scale=scale, out_dtype=x.dtype))
        for block in layer.blocks:
            if block.shared and block.norm:
                x, residual = _shared(block.shared, x, residual, embeddings, extra, state)
                x = normalise(block.norm, x, residual=residual)
            else:
                x, residual = _enter(block.norm, x, scale, residual)
            x = _sum_of(block.branches, cast(x, decoder.dtype), extra, state)
            x, scale = cast(x, decoder.residual_dtype), block.scale
            if block.post_norm:
                x, residual = normalise(block.post_norm, x, post_residual=residual), None
    return normalise(decoder.norm, x, residual=residual, input_scale=scale)


def _step_in_streams(
    layers: Sequence[Layer],
    last: GatedResidual,
    embeddings: Any,
    extra: Sequence[Any],
    states: Sequence[Any],
    trace: list[Any] | None,
) -> Any:
    streams = embeddings[:, :, None].expand(*embeddings.shape[:2], *last.norm.weight.shape)
    for layer, state in zip(layers, states, strict=True):
        if trace is not None:
            trace.append(streams)
        if layer.ngrams:
            streams = add_ngrams(layer.ngrams, streams, state)
        for block in layer.blocks:
            assert block.gated_residual
            x, gates = mix_streams(block.gated_residual, streams)
            streams = inject(streams, _sum_of(block.branches, x, extra, state), gates)
    return mix_streams(last, streams)[0]


def _embed(decoder: Decoder, tokens: Any, extra: Sequence[Any]) -> tuple[Any, Any]:
    """Those of the tokens, and of their positions if the model has any."""
    embedding, row = decoder.embedding, (decoder.width, decoder.dtype)
    if tokens.ndim == 2:
        tokens = look_up(embedding.weight, tokens, *row, embedding.row_scale)
    if embedding.positions is None:
        return tokens, None
    return tokens, look_up(embedding.positions, extra[0], *row)


def _enter(norm: Norm | None, x: Any, scale: float, residual: Any) -> Any:
    """A block's input, and the hidden states."""
    if residual is None and scale == 1:
        return x if norm is None else normalise(norm, x), x
    assert norm, "only a block with a norm after it lacks one before"
    return normalise(norm, x, residual=residual, input_scale=scale, return_sum=True)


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
    x = _sum_of([shared.attention], normalise(shared.attention_norm, both), extra, state)
    return project(shared.output, _mlp(shared.mlp, normalise(shared.mlp_norm, x))), both[
        ..., :width
    ]


def _sum_of(branches: Sequence[Branch], x: Any, extra: Sequence[Any], state: Any) -> Any:
    key_values, mixer_state = state if type(state) is tuple else (state, state)
    total = None
    for branch in branches:
        match branch:
            case Attention():
                out = _attention(branch, x, extra, key_values)
            case Mixer():
                out = mamba2(branch, x, extra[-1], mixer_state)
            case DeltaNet():
                out = delta_net(branch, x, mixer_state)
            case Mlp():
                out = _mlp(branch, x)
            case Moe():
                out = _moe(branch, x)
        total = out if total is None else opwright.multiply_add(out, None, total, out_dtype=x.dtype)
    return total


# ---- Attention ----


def _attention(attention: Attention, x: Any, tables: Sequence[Any], state: KeyValues | None) -> Any:
    x = times(x, scale=attention.input_multiplier)
    q, k, v, *gate = _queries_keys_values(attention, x, tables)
    keys, values, end, start, indexed = state or KeyValues(None, None, None, None)
    if attention.indexer and indexed:
        assert attention.rotary is not None
        update_entries(attention.indexer, x, tables[attention.rotary], indexed)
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
    if gate:
        out = opwright.gated_activation(gate[0], out, "sigmoid")
    return project(attention.output, out.reshape(*x.shape[:2], attention.output.inputs))


def _queries_keys_values(attention: Attention, x: Any, tables: Sequence[Any]) -> list[Any]:
    """Each is [B, S, heads, D], as is the gate, which follows them if there is one."""
    batch, length, _ = x.shape
    tokens, width = batch * length, attention.key_width
    k_start = attention.heads * (2 if attention.is_gated else 1)
    v_start = k_start + attention.groups
    qkv = project_side_by_side(attention.qkv, x).reshape(tokens, v_start + attention.groups, width)
    q, k, v = qkv[:, :k_start], qkv[:, k_start:v_start], qkv[:, v_start:]
    to_rotate, gate = [qkv[:, :v_start]], []
    if attention.is_gated:
        q, gate = q[:, ::2], [q[:, 1::2]]
        to_rotate = [q, k]
    if attention.qk_norms:
        q, k = to_rotate = list(map(_norm_heads, attention.qk_norms, (q, k)))
    if attention.rotary is not None:
        table = tables[attention.rotary]
        for heads in to_rotate:
            opwright.rope(heads, table[:, 0], table[:, 1], out=heads)
    return [heads.reshape(batch, length, *heads.shape[1:]) for heads in (q, k, v, *gate)]


def _norm_heads(norm: Norm, heads: Any) -> Any:
    tokens, count, width = heads.shape
    if len(norm.weight) == width:
        return normalise(norm, heads)
    return normalise(norm, heads.reshape(tokens, count * width)).reshape(tokens, count, width)


# ---- Feed-forward layers ----


def _mlp(mlp: Mlp, x: Any) -> Any:
    gate, width = project(mlp.first[0], x), mlp.down.inputs
    up = project(mlp.first[1], x) if len(mlp.first) == 2 else None
    if gate.shape[-1] != width:
        gate, up = gate[..., :width], gate[..., width:]
    out = project(mlp.down, opwright.gated_activation(gate, up, mlp.activation, out=gate))
    if mlp.output_gate is None:
        return out
    # The weight of a lone expert is the sigmoid of its logit.
    logits = project(mlp.output_gate, x).reshape(-1, 1)
    _, gate = opwright.moe_gate(logits, 1, scoring="sigmoid")
    return times(out, gate.reshape(*x.shape[:2], 1))


def _moe(moe: Moe, x: Any) -> Any:
    batch, length, width = x.shape
    rows = x.reshape(batch * length, width)
    gate: Any = opwright.moe_sparsemixer if "jitter_eps" in moe.routing else opwright.moe_gate
    routes = gate(_logits(moe, rows), **moe.routing)
    rows = project(moe.latent[0], rows) if moe.latent else rows
    rows = _experts_op(moe.weights[0].dtype)(rows, *routes, *moe.weights, **moe.options)
    rows = project(moe.latent[1], rows) if moe.latent else rows
    return rows.reshape(batch, length, width)


def _experts_op(weights: torch.dtype) -> Any:
    if weights == torch.uint8:
        return opwright.group_moe_experts
    return opwright.quant_moe_experts if weights == torch.int8 else opwright.moe_experts


def _logits(moe: Moe, rows: Any) -> Any:
    if not moe.routes_in_float32:
        return project(moe.router, rows)
    weight = moe.router.weight
    if weight.dtype != torch.float32:  # `out` makes a program repeat this, not keep one copy
        weight = opwright.multiply_add(
            weight, out=rows.new_empty(weight.shape, dtype=torch.float32)
        )
    return opwright.linear(cast(rows, torch.float32), weight)
