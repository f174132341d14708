"""An encoder as plain data: the model's own tensors, and the numbers that its code would use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from opwright.hf.programs._decoder import Activation, Norm, Projection


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A token is the norm of the sum of its rows in these tables."""

    width: int
    words: Tensor
    positions: Tensor
    types: Tensor | None
    norm: Norm
    projection: Projection | None  # to the width of the layers

    # What a call gets that gives no positions or types.
    padding_id: int | None  # positions are counted from it, over the other tokens alone
    default_positions: Tensor  # int64 [1, S], for a model without that id
    default_types: Tensor | None  # int64 [1, S], by position


@dataclass(frozen=True, eq=False)
class Layer:
    """Each of its two norms follows a residual sum."""

    query: Projection
    key: Projection
    value: Projection
    head_width: int
    scale: float
    attention_output: Projection
    attention_norm: Norm
    up: Projection
    activation: Activation
    down: Projection
    output_norm: Norm


@dataclass(frozen=True, eq=False)
class Encoder:
    dtype: torch.dtype
    is_quantized: bool
    embeddings: Embeddings
    layers: tuple[Layer, ...]

    # The model's own code, which runs as it is.
    relative_bias: Callable[[Tensor], Tensor] | None  # from any [1, S] to [1, heads, S, S]
    pooler: Module | None

    # What it was read from, besides the config. After a change, it must be read again.
    modules: tuple[Module, ...]
    attributes: tuple[tuple[Module, str], ...]

    @property
    def width(self) -> int:
        return self.layers[-1].down.outputs
