"""A decoder as plain data: the model's own tensors, and the numbers that its code would use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from opwright.hf.programs._rotary import Rotary

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer."""

    inputs: int
    outputs: int
    weight: Tensor  # floats [outputs, inputs], or packed int8 or low-bit codes
    bias: Tensor | None
    scale: Tensor | None = None  # of each int8 channel
    activations: Any = None  # that of `group_linear`, for low-bit codes
    multiplier: float = 1.0  # of its result
    adapter: tuple[Projection, Projection] | None = None  # a low-rank product that is added


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    eps: float
    weight_offset: float = 0.0
    is_centred: bool = False  # a layer norm
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Attention:
    qkv: tuple[Projection, ...]  # side by side, their results are q, k and v
    output: Projection
    heads: int
    groups: int
    key_width: int
    value_width: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    qk_norms: tuple[Norm, Norm] | None  # each over a head or over all, as its width says
    rotary: int | None  # an index into `Decoder.rotaries`
    input_multiplier: float = 1.0


@dataclass(frozen=True, eq=False)
class GatedNorm:
    weight: Tensor
    eps: float
    group_size: int
    is_before_gate: bool


@dataclass(frozen=True, eq=False)
class Mixer:
    """Mamba-2."""

    input: Projection  # to z, x, B, C and dt
    output: Projection
    conv_shape: tuple[int, int]  # of one sequence's state: channels, taps
    ssm_shape: tuple[int, int, int]  # heads, P, N
    groups: int
    conv_weight: Tensor  # of `conv_shape`
    conv_bias: Tensor | None
    first_head: int  # among all those of `Decoder.log_rates`
    D: Tensor
    dt_bias: Tensor
    dt_limit: tuple[float, float]
    norm: GatedNorm | None
    input_multiplier: float = 1.0
    multipliers: Tensor | None = None  # of each result of `input`


@dataclass(frozen=True, eq=False)
class Mlp:
    first: tuple[Projection, ...]  # gate and up, apart or as one; or up alone
    down: Projection
    activation: Activation
    output_gate: Projection | None = None  # to one number, whose sigmoid scales the result


@dataclass(frozen=True, eq=False)
class Moe:
    router: Projection
    routing: Mapping[str, Any]  # the keywords of `moe_gate`, or that of `moe_sparsemixer`
    weights: tuple[Tensor, ...]  # both matrices; int8 ones are each followed by their scales
    options: Mapping[str, Any]  # the keywords of the op for such `weights`
    routes_in_float32: bool = False
    latent: tuple[Projection, Projection] | None = None  # into the experts' width, and back


Branch = Attention | Mixer | Mlp | Moe


@dataclass(frozen=True, eq=False)
class SharedTransformer:
    """Zamba2's. It reads x beside the embeddings, and has no residual sums."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    output: Projection


@dataclass(frozen=True, eq=False)
class Block:
    """x + scale * post_norm(sum of branch(norm(x + shared(x))))"""

    norm: Norm | None
    branches: tuple[Branch, ...]
    post_norm: Norm | None
    scale: float
    shared: SharedTransformer | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """The blocks that share one layer of the cache. `attention` and `mixer` are among them."""

    blocks: tuple[Block, ...]
    attention: Attention | None
    mixer: Mixer | None


@dataclass(frozen=True, eq=False)
class Embedding:
    weight: Tensor  # floats, or packed low-bit codes; so are `positions`
    row_scale: float  # of rows that are looked up
    scale: float  # of those, and of embeddings that the caller gives
    positions: Tensor | None  # learned ones


@dataclass(frozen=True, eq=False)
class Decoder:
    dtype: torch.dtype
    residual_dtype: torch.dtype  # between the blocks, and of the result
    width: int
    embedding: Embedding
    rotaries: tuple[Rotary, ...]
    log_rates: tuple[Tensor, ...]  # each mixer's log(-A)
    layers: tuple[Layer, ...]
    norm: Norm
    positions_follow_cache: bool  # or else the model's default ones start from 0 in every call

    # What it was read from, besides the config. After a change, it must be read again.
    modules: tuple[Module, ...]
    tensors: tuple[Tensor, ...]  # it holds views of some, so they must stay where they are
    attributes: tuple[tuple[Module, str], ...]

    @property
    def is_quantized(self) -> bool:
        return not all(tensor.is_floating_point() for tensor in self.tensors)

    def position_inputs(self, position_ids: Tensor) -> tuple[Tensor, ...]:
        """The `extra` of `step`: the positions [B, S] themselves, or a table for each rotary and
        then the mixers' A. All are dense, and their shapes follow from B and S."""
        if self.embedding.positions is not None:
            return (position_ids.contiguous(),)
        tables = [rotary.table(position_ids) for rotary in self.rotaries]
        if self.log_rates:  # anew in each call, since weights may change in place
            tables.append(torch.cat(self.log_rates).detach().float().exp_().neg_())
        return tuple(tables)


# ---- What a layer keeps between steps. The tensors may be those of a `Program`. ----


class KeyValues(NamedTuple):
    keys: Any  # [B, capacity, groups, key_width], written in place; None without a cache
    values: Any
    end: Any  # int64 [B]: one past the last new token
    start: Any  # int64 [B]: the first key that is no padding; or None


class MixerState(NamedTuple):
    """Both states have transformers' layout, start as zeros, and are updated in place. Without a
    cache they are None."""

    conv: Any  # [B, *conv_shape] in the decoder's dtype
    ssm: Any  # float32 [B, *ssm_shape]
    is_first: bool  # no token has entered them yet
    mask: Any = None  # floats [B, S]: 0 for a new token that is padding, and else 1


# A layer with attention beside a mixer has the pair.
State = KeyValues | MixerState | tuple[KeyValues, MixerState] | None
