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
class Indexer:
    """Qwen4's. It pools each `ratio` tokens into an entry of the cache. In a sequence of more than
    `Decoder.max_length` tokens it would choose among those, and attention see only the chosen."""

    projection: Projection  # to the queries, and then to one key
    norm: Norm  # of an entry
    ratio: int
    budget: int  # the tokens of the chosen entries
    pairs: int  # that are rotated

    @property
    def width(self) -> int:
        return len(self.norm.weight)

    @property
    def token_width(self) -> int:
        """A token that waits for its group keeps its key, its cosines twice and its sines twice."""
        return self.width + 4 * self.pairs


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
    is_gated: bool = False  # each head of q is followed by one whose sigmoid scales the result
    indexer: Indexer | None = None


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
    recurrent_shape: tuple[int, int, int]  # heads, P, N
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
class DeltaNet:
    """A mixer on the gated delta rule."""

    # To qkv, z, beta and g. Or to qkvz and (beta, g), whose parts lie key head by key head.
    inputs: tuple[Projection, ...]
    output: Projection
    conv_shape: tuple[int, int]  # of one sequence's state: the channels of q, k and v, and the taps
    recurrent_shape: tuple[int, int, int]  # value heads, K, V
    key_heads: int
    conv_weight: Tensor  # of `conv_shape`
    conv_bias: Tensor | None
    conv_activation: Activation
    A_log: Tensor
    dt_bias: Tensor
    norm: Norm  # of each head's result
    gate_activation: Literal["silu", "sigmoid"]  # of z, which scales that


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


Branch = Attention | Mixer | DeltaNet | Mlp | Moe


@dataclass(frozen=True, eq=False)
class SharedTransformer:
    """Zamba2's. It reads x beside the embeddings, and has no residual sums."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    output: Projection


@dataclass(frozen=True, eq=False)
class GatedResidual:
    """Qwen4's hidden states are n streams. With u = norm(streams), a block's input is the mean of
    u * sigmoid(up(silu(down(u) / n))), and stream i gains 2 sigmoid(inject(u)_i / n) of its result.
    """

    norm: Norm  # of each stream, with a weight [n, width]
    down: Projection
    up: Projection
    inject: Projection | None  # None after the last layer


@dataclass(frozen=True, eq=False)
class Ngrams:
    """Qwen4's embeddings of each token's n-grams, which it adds to the streams before a layer."""

    context: int  # the tokens before a token in its longest n-gram
    separator: int  # an n-gram stops at this token, which also stands for those that it lacks
    multipliers: Tensor  # int64 [context + 1], of the hash
    sizes: Tensor  # int64 [heads]: each head's rows of the table; the heads of bigrams come first
    offsets: Tensor  # the first of those rows
    table: Tensor  # as `Embedding.weight`
    key: Projection  # to a key for each stream
    value: Projection
    key_norm: Norm  # all three are of each stream
    query_norm: Norm
    conv_norm: Norm
    conv_weight: Tensor  # [channels, taps]
    conv_bias: Tensor | None
    dilation: int

    @property
    def conv_shape(self) -> tuple[int, int]:
        """Of one sequence's state."""
        channels, taps = self.conv_weight.shape
        return channels, (taps - 1) * self.dilation


@dataclass(frozen=True, eq=False)
class Block:
    """x + scale * post_norm(sum of branch(norm(x + shared(x))))"""

    norm: Norm | None
    branches: tuple[Branch, ...]
    post_norm: Norm | None
    scale: float
    shared: SharedTransformer | None = None
    gated_residual: GatedResidual | None = None  # in place of all but the branches


@dataclass(frozen=True, eq=False)
class Layer:
    """The blocks that share one layer of the cache. `attention` and `mixer` are among them."""

    blocks: tuple[Block, ...]
    attention: Attention | None
    mixer: Mixer | DeltaNet | None
    ngrams: Ngrams | None = None  # only beside a mixer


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
    norm: Norm | GatedResidual
    positions_follow_cache: bool  # or else the model's default ones start from 0 in every call
    has_position_axes: bool  # an image's tokens have a position in time, height and width

    # What it was read from, besides the config. After a change, it must be read again.
    modules: tuple[Module, ...]
    tensors: tuple[Tensor, ...]  # it holds views of some, so they must stay where they are
    attributes: tuple[tuple[Module, str], ...]

    @property
    def is_quantized(self) -> bool:
        return not all(tensor.is_floating_point() for tensor in self.tensors)

    @property
    def indexers(self) -> list[Indexer]:
        attentions = (layer.attention for layer in self.layers if layer.attention)
        return [attention.indexer for attention in attentions if attention.indexer]

    @property
    def max_length(self) -> int | None:
        """The longest sequence, with its padding, in which no indexer has to drop an entry.

        Its scores are sums of a few relu and so are often tied at 0. Which of those entries
        transformers drops is an accident of `torch.topk`, which no other code would repeat.
        """
        return min((indexer.budget + indexer.ratio - 1 for indexer in self.indexers), default=None)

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


class Entries(NamedTuple):
    """What an `Indexer` keeps, in transformers' layout. Both tensors are updated in place.

    A row's tail and then its new tokens are numbered, through all rows, as [B, ratio + S].
    """

    entries: Any  # [B, capacity, width]
    tail: Any  # [B, ratio, token_width]: the tokens after the last whole group, and then zeros
    members: Any  # int64 [B, ceil(S / ratio) + 1, ratio]: of each new entry, and of the next tail
    end: Any  # int64 [B]: one past the last new entry


class KeyValues(NamedTuple):
    keys: Any  # [B, capacity, groups, key_width], written in place; None without a cache
    values: Any
    end: Any  # int64 [B]: one past the last new token
    start: Any  # int64 [B]: the first key that is no padding; or None
    indexed: Entries | None = None


class NgramState(NamedTuple):
    ids: Any  # int64 [B, S, heads]: the rows of `Ngrams.table`
    conv: Any  # as that of `MixerState`


class MixerState(NamedTuple):
    """Both states have transformers' layout, start as zeros, and are updated in place. Without a
    cache they are None."""

    conv: Any  # [B, *conv_shape] in the decoder's dtype
    recurrent: Any  # float32 [B, *recurrent_shape]
    is_first: bool  # no token has entered them yet
    mask: Any = None  # floats [B, S]: 0 for a new token that is padding, and else 1
    ngrams: NgramState | None = None


# A layer with attention beside a mixer has the pair.
State = KeyValues | MixerState | tuple[KeyValues, MixerState] | None
