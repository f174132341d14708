"""An encoder's forward pass, in public ops alone, on tensors or on the symbols of a `Program`.

The tokens of all sequences lie in one list. Nothing attends to padding, so it gets no keys or
values, and leaving it out of the list changes no other result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

import opwright
from opwright.hf.programs._step_parts import copy, look_up, normalise, project
from opwright.hf.programs.encoders._encoder import Encoder, Layer


class Packing(NamedTuple):
    """For each sequence, its tokens in the list and how many of those are no padding."""

    tokens: tuple[int, ...]
    keys: tuple[int, ...]


class Inputs(NamedTuple):
    tokens: Any  # ids [T], or embeddings [T, width]
    positions: Any  # [T]
    types: Any  # [T], or None
    keys: Any  # the places in the list of the tokens that are no padding, or None for all
    bias: Any  # [1, heads, S, S] by place in a sequence, or None


def step(encoder: Encoder, inputs: Inputs, packing: Packing) -> Any:
    """The last hidden states [T, width]."""
    x, attend = _embed(encoder, inputs), _attention_for(packing, inputs.bias)
    for layer in encoder.layers:
        seen = x if inputs.keys is None else opwright.embedding(inputs.keys, x)
        x = normalise(layer.attention_norm, _attention(layer, x, seen, attend), residual=x)
        x = normalise(layer.output_norm, _mlp(layer, x), residual=x)
    return x


def _embed(encoder: Encoder, inputs: Inputs) -> Any:
    tables, x = encoder.embeddings, inputs.tokens
    row = tables.width, encoder.dtype
    if x.ndim == 1:
        x = look_up(tables.words, x, *row)
    if tables.types is not None:
        types = look_up(tables.types, inputs.types, *row)
        x = opwright.multiply_add(x, None, types, out_dtype=encoder.dtype)
    x = normalise(tables.norm, x, residual=look_up(tables.positions, inputs.positions, *row))
    return project(tables.projection, x) if tables.projection else x


def _attention(layer: Layer, x: Any, seen: Any, attend: Callable[..., Any]) -> Any:
    q, k, v = (
        project(projection, rows).reshape(1, rows.shape[0], -1, layer.head_width)
        for projection, rows in ((layer.query, x), (layer.key, seen), (layer.value, seen))
    )
    mixed = attend(q, k, v, scale=layer.scale)
    return project(layer.attention_output, mixed.reshape(-1, layer.value.outputs))


def _attention_for(packing: Packing, bias: Any) -> Callable[..., Any]:
    if len(packing.tokens) == 1:
        its_bias = None if bias is None else bias[:, :, : packing.tokens[0], : packing.keys[0]]
        return partial(opwright.attention, bias=its_bias)
    edges = [[0, *accumulate(counts)] for counts in packing]
    if bias is not None:
        return partial(_attend_one_by_one, edges, bias)
    of_queries, of_keys = torch.tensor(edges, device="cpu")
    return partial(opwright.attention, cu_seqlens_q=of_queries, cu_seqlens_k=of_keys)


def _attend_one_by_one(
    edges: list[list[int]], bias: Any, q: Any, k: Any, v: Any, scale: float
) -> Any:
    """Packed sequences can have no bias."""
    out = q.new_empty(q.shape)
    for (start, stop), (first, end) in zip(*map(pairwise, edges), strict=True):
        operands = q[:, start:stop], k[:, first:end], v[:, first:end]
        its_bias = bias[:, :, : stop - start, : end - first]
        copy(opwright.attention(*operands, scale=scale, bias=its_bias), out[:, start:stop])
    return out


def _mlp(layer: Layer, x: Any) -> Any:
    inner = project(layer.up, x)
    return project(layer.down, opwright.gated_activation(inner, None, layer.activation, out=inner))
