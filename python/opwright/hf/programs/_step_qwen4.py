"""What only Qwen4's step has: streams of hidden states, n-gram embeddings, and an indexer's cache.

Streams are [B, S, n, width].
"""

from __future__ import annotations

from typing import Any

import torch

import opwright
from opwright.hf.programs._decoder import Entries, GatedResidual, Indexer, MixerState, Ngrams, Norm
from opwright.hf.programs._step_mixers import padding_mask
from opwright.hf.programs._step_parts import copy, look_up, mean, normalise, project, times

# ---- Streams ----


def _normalise_each(norm: Norm, streams: Any) -> Any:
    """`rmsnorm` has one weight for all rows, and here each stream has its own."""
    x = opwright.rmsnorm(streams, None, norm.eps)
    offset = times(x, scale=norm.weight_offset)
    return opwright.multiply_add(x, norm.weight.expand(x.shape), offset, out_dtype=x.dtype)


def _side_by_side(streams: Any) -> Any:
    batch, length, count, width = streams.shape
    return streams.reshape(batch, length, count * width)


def mix_streams(residual: GatedResidual, streams: Any) -> tuple[Any, Any]:
    """A block's input, and the gates [B, S, n] for `inject`."""
    normed, share = _normalise_each(residual.norm, streams), 1 / streams.shape[2]
    low = times(project(residual.down, _side_by_side(normed)), scale=share)
    logits = project(residual.up, opwright.gated_activation(low, out=low)).reshape(streams.shape)
    mixed = mean(opwright.gated_activation(logits, normed, "sigmoid", out=logits))
    if residual.inject is None:
        return mixed, None
    gates = opwright.multiply_add(project(residual.inject, _side_by_side(normed)), scale=share)
    return mixed, opwright.gated_activation(gates, None, "sigmoid", out=gates)


def inject(streams: Any, x: Any, gates: Any) -> Any:
    x, gates = x[:, :, None].expand(streams.shape), gates[..., None].expand(streams.shape)
    return opwright.multiply_add(x, gates, streams, scale=2, out_dtype=x.dtype)


# ---- N-gram embeddings ----


def add_ngrams(ngrams: Ngrams, streams: Any, state: MixerState) -> Any:
    """Each stream takes the embeddings' value as far as it agrees with their key."""
    assert state.ngrams
    batch, length, _, width = shape = streams.shape
    ids, inputs = state.ngrams.ids, ngrams.key.inputs
    rows = look_up(ngrams.table, ids, inputs // ids.shape[2], streams.dtype)
    rows = rows.reshape(batch, length, inputs)
    keys = _normalise_each(ngrams.key_norm, project(ngrams.key, rows).reshape(shape))
    products = opwright.multiply_add(keys, _normalise_each(ngrams.query_norm, streams))
    weights = torch.full((1, width), width**-0.5, dtype=torch.float32, device="cpu")
    gates = opwright.gated_activation(opwright.linear(products, weights), None, "sigmoid_sqrt")
    values = times(project(ngrams.value, rows)[:, :, None].expand(shape), gates)
    mask = padding_mask(state, length)
    values = times(values, None if mask is None else mask[..., None])
    normed = _side_by_side(_normalise_each(ngrams.conv_norm, values))
    convolved = _convolve_dilated(ngrams, normed, state.ngrams.conv).reshape(shape)
    total = opwright.multiply_add(values, None, convolved)
    return opwright.multiply_add(total, None, streams, out_dtype=streams.dtype)


def _convolve_dilated(ngrams: Ngrams, x: Any, history: Any) -> Any:
    """float32 [B, S, channels], after silu."""
    batch, length, channels = x.shape
    past = ngrams.conv_shape[1]
    tokens = x.new_empty((batch, past + length, channels))
    if history is None:
        zero = torch.zeros((), dtype=x.dtype, device="cpu")
        copy(zero.expand(batch, past, channels), tokens[:, :past])
    else:
        copy(history.mT, tokens[:, :past])
    copy(x, tokens[:, past:])
    if history is not None:
        copy(tokens[:, length:], history.mT)
    total: Any = None if ngrams.conv_bias is None else ngrams.conv_bias.detach().expand(x.shape)
    for tap, weight in enumerate(ngrams.conv_weight.T):
        first = tap * ngrams.dilation
        total = opwright.multiply_add(
            tokens[:, first : first + length], weight.expand(x.shape), total
        )
    return opwright.gated_activation(total, out=total)


# ---- The indexer ----


def update_entries(indexer: Indexer, x: Any, table: Any, state: Entries) -> None:
    """An entry is the normalised mean of its group's keys, rotated as the first of them."""
    batch, length, _ = x.shape
    ratio, width, pairs = indexer.ratio, indexer.width, indexer.pairs
    tokens = x.new_empty((batch, ratio + length, indexer.token_width))
    copy(state.tail, tokens[:, :ratio])
    copy(project(indexer.projection, x)[..., -width:], tokens[:, ratio:, :width])
    angles = tokens[:, ratio:, width:].reshape(batch, length, 2, 2, pairs)
    copy(table.reshape(batch, length, 2, 1, pairs).expand(angles.shape), angles)

    tokens = tokens.reshape(batch * (ratio + length), indexer.token_width)
    opwright.embedding(state.members[:, -1], tokens, out=state.tail)
    groups = opwright.embedding(state.members[:, :-1], tokens)
    count = groups.shape[1]
    groups = groups.reshape(batch * count, ratio, indexer.token_width)
    entries = normalise(indexer.norm, mean(groups[..., :width]))[:, None]
    cos, sin = (groups[:, 0, first : first + pairs] for first in (width, width + 2 * pairs))
    entries = opwright.rope(entries, cos, sin, out=entries).reshape(batch, count, 1, width)
    cache = state.entries[:, :, None]  # as one group of keys, whose values have no channels
    opwright.kv_cache_update(cache, cache[..., :0], entries, entries[..., :0], seqused_k=state.end)
