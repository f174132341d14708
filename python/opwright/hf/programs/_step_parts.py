"""What all parts of a step are made of. Those with nothing to do make no call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import opwright
from opwright.hf.programs._decoder import Norm, Projection
from opwright.nn._quant_linear import block_size_for


def look_up(table: Any, ids: Any, width: int, dtype: Any, scale: float = 1.0) -> Any:
    if table.is_floating_point():
        return opwright.embedding(ids, table, scale=scale)
    rows = opwright.group_embedding(ids, table, embedding_dim=width, out_dtype=dtype)
    return times(rows, scale=scale)


def copy(x: Any, out: Any) -> None:
    opwright.multiply_add(x, out_dtype=out.dtype, out=out)


def mean(x: Any) -> Any:
    """Along the last axis but one, which is short. The sum is in float32."""
    count, total = x.shape[-2], None
    for i in range(count):
        dtype = x.dtype if i == count - 1 else torch.float32
        total = opwright.multiply_add(x[..., i, :], None, total, scale=1 / count, out_dtype=dtype)
    return total


def cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else opwright.multiply_add(x, out_dtype=dtype)


def times(x: Any, factor: Any = None, scale: float = 1.0) -> Any:
    if factor is None and scale == 1:
        return x
    factor = None if factor is None else factor.expand(x.shape)
    return opwright.multiply_add(x, factor, scale=scale, out_dtype=x.dtype)


def normalise(norm: Norm, x: Any, **sums: Any) -> Any:
    if norm.is_centred:
        return opwright.layer_norm(x, norm.weight, norm.bias, norm.eps, **sums)
    return opwright.rmsnorm(x, norm.weight, norm.eps, weight_offset=norm.weight_offset, **sums)


def project(layer: Projection, x: Any, out: Any = None) -> Any:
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


def project_side_by_side(layers: Sequence[Projection], x: Any) -> Any:
    out = x.new_empty((*x.shape[:-1], sum(layer.outputs for layer in layers)))
    first = 0
    for layer in layers:
        project(layer, x, out[..., first : first + layer.outputs])
        first += layer.outputs
    return out
