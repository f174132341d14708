"""A decoder's forward pass, in public ops alone.

It runs on tensors, and a `Program` records it on symbols. So it looks at no value, and does
nothing to a tensor but take views.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import opwright
from opwright.hf.programs._decoder import (
    Attention,
    Branch,
    Decoder,
    KeyValues,
    Mlp,
    Moe,
    Norm,
    Projection,
    State,
)
from opwright.nn._quant_linear import block_size_for


def step(decoder: Decoder, tokens: Any, extra: Sequence[Any], states: Sequence[State]) -> Any:
    """The last hidden states [B, S, width] of ids [B, S], or of embeddings [B, S, width].

    `extra` is from `decoder.position_inputs`, and `states` has an entry for each layer.
    """
    # The hidden states are scale * x + residual. The next norm does that sum.
    x, residual = _embed(decoder, tokens, extra)
    scale = decoder.embedding.scale
    angles = [(table[:, 0], table[:, 1]) for table in extra[: len(decoder.rotaries)]]
    for layer, state in zip(decoder.layers, states, strict=True):
        for block in layer.blocks:
            if residual is None and scale == 1:
                x, residual = x if block.norm is None else _norm(block.norm, x), x
            else:
                assert block.norm
                x, residual = _norm(
                    block.norm, x, residual=residual, input_scale=scale, return_sum=True
                )
            x, scale = _branch(block.branches[0], x, angles, state), block.scale
            if block.post_norm:
                x, residual = _norm(block.post_norm, x, post_residual=residual), None
    return _norm(decoder.norm, x, residual=residual, input_scale=scale)


def _embed(decoder: Decoder, tokens: Any, extra: Sequence[Any]) -> tuple[Any, Any]:
    """Those of the tokens, and of their positions if the model has any."""
    embedding = decoder.embedding
    if tokens.ndim == 2:
        tokens = opwright.embedding(tokens, embedding.weight, scale=embedding.row_scale)
    if embedding.positions is None:
        return tokens, None
    return tokens, opwright.embedding(extra[0], embedding.positions)


def _norm(norm: Norm, x: Any, **sums: Any) -> Any:
    if norm.is_centred:
        return opwright.layer_norm(x, norm.weight, norm.bias, norm.eps, **sums)
    return opwright.rmsnorm(x, norm.weight, norm.eps, weight_offset=norm.weight_offset, **sums)


def _project(layer: Projection, x: Any, out: Any = None) -> Any:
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


def _branch(branch: Branch, x: Any, angles: Sequence[tuple[Any, Any]], state: Any) -> Any:
    if isinstance(branch, Attention):
        return _attention(branch, x, angles, state)
    return _mlp(branch, x) if isinstance(branch, Mlp) else _moe(branch, x)


# ---- Attention ----


def _attention(
    attention: Attention, x: Any, angles: Sequence[tuple[Any, Any]], state: KeyValues | None
) -> Any:
    q, k, v = _queries_keys_values(attention, x, angles)
    keys, values, end, start = state or (None, None, None, None)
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


def _queries_keys_values(
    attention: Attention, x: Any, angles: Sequence[tuple[Any, Any]]
) -> list[Any]:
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
        for heads in to_rotate:
            opwright.rope(heads, *angles[attention.rotary], out=heads)
    return [heads.reshape(batch, length, *heads.shape[1:]) for heads in (q, k, v)]


def _norm_heads(norm: Norm, heads: Any) -> Any:
    tokens, count, width = heads.shape
    if len(norm.weight) == width:
        return _norm(norm, heads)
    return _norm(norm, heads.reshape(tokens, count * width)).reshape(tokens, count, width)


# ---- Feed-forward layers ----


def _mlp(mlp: Mlp, x: Any) -> Any:
    parts, width = [_project(layer, x) for layer in mlp.first], mlp.down.inputs
    if mlp.first[0].outputs == 2 * width:
        parts = [parts[0][..., :width], parts[0][..., width:]]
    hidden = opwright.gated_activation(*parts, activation=mlp.activation, out=parts[0])
    return _project(mlp.down, hidden)


def _moe(moe: Moe, x: Any) -> Any:
    batch, length, width = x.shape
    rows = x.reshape(batch * length, width)
    routes = opwright.moe_gate(_project(moe.router, rows), **moe.routing)
    experts: Any = opwright.moe_experts if len(moe.weights) == 2 else opwright.quant_moe_experts
    return experts(rows, *routes, *moe.weights, **moe.options).reshape(batch, length, width)
