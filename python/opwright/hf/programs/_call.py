"""The arguments of a base model's `forward`, as far as `step` can honour them."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from opwright.hf import _private as transformers_private
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._swap import UnrecognisedError
from opwright.hf.programs._decoder import Decoder

# What a call or a config may ask for besides the last hidden states.
INNER_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"

_CACHE_NAMES = "cache", "past_key_values", "cache_params"
_HONOURED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_HONOURED |= {"use_cache", "return_dict"}
_NGRAM_IDS = "ple_input_ids"
_MASK_DTYPES = torch.int64, torch.bool, torch.int32, torch.uint8, torch.float32, torch.float64


class Call(NamedTuple):
    tokens: Tensor  # int64 ids [B, S], or embeddings [B, S, width]; dense
    cache: Any
    position_ids: Tensor | None = None  # int64 [B, S] or [3, B, S]; by default after the cache's
    padding: NDArray[np.int64] | None = None  # [B]: how many of a row's first tokens are padding
    length: int | None = None  # with the cached tokens, if a mask has told it
    ids: Tensor | None = None  # int64 [B, S], for n-grams: `tokens` may be embeddings


class Parameters:
    """Those of a `forward`."""

    def __init__(self, forward: Any) -> None:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        self.names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._optional = {*self.names, *INNER_OUTPUTS}

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], honoured: set[str]
    ) -> dict[str, Any] | None:
        """The arguments by name, or None if one that is not `honoured` asks for something."""
        given = dict(zip(self.names, args, strict=False), **kwargs) if args else kwargs
        if len(given) != len(args) + len(kwargs):
            return None
        for name in given.keys() - honoured:
            is_off = given[name] is None or (given[name] is False and name in INNER_OUTPUTS)
            if not is_off or name not in self._optional:
                return None
        return given


class Signature:
    """Reads the calls of one decoder."""

    def __init__(self, forward: Any, config: Any, decoder: Decoder) -> None:
        self._parameters = Parameters(forward)
        self.cache_name = next((n for n in _CACHE_NAMES if n in self._parameters.names), "")
        if not self.cache_name:
            raise UnrecognisedError("its `forward` takes no cache that we know")
        self._has_ngrams = any(layer.ngrams for layer in decoder.layers)
        self._honoured = {*_HONOURED, self.cache_name, *[_NGRAM_IDS] * self._has_ngrams}
        self._has_position_axes = decoder.has_position_axes
        self._config, self._width, self._dtype = config, decoder.width, decoder.dtype
        self._use_cache = getattr(config, "use_cache", None)
        self._return_dict = getattr(config, "return_dict", True)
        self._needs_positions = bool(decoder.rotaries) and not decoder.positions_follow_cache
        # A padding token sees no key. Eager code then averages all values, unless it has sinks.
        is_eager = transformers_private.attention_implementation_of(config) == "eager"
        attentions = [layer.attention for layer in decoder.layers if layer.attention]
        self._pads_differently = is_eager and any(a.sinks is None for a in attentions)
        self._is_quantized = decoder.is_quantized

    def wants_tuple(self, kwargs: dict[str, Any]) -> bool:
        return kwargs.get("return_dict", self._return_dict) is False

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None leaves the call to the modules, and so do all its mistakes."""
        if (given := self._parameters.bind(args, kwargs, self._honoured)) is None:
            return None
        row = self._width, self._dtype
        tokens = tokens_of(given.get("input_ids"), given.get("inputs_embeds"), *row)
        if tokens is None:
            return None
        rows, count = tokens.shape[:2]
        if not self._is_quantized and amx_is_faster(self._dtype, rows * count):
            return None

        mask, padding, length = given.get("attention_mask"), None, None
        if mask is not None:
            if not is_plain_mask(mask):
                return None
            length = mask.shape[1]
            if len(mask) != rows or length < count:
                return None
            flags = mask.clone().numpy()  # `numpy` forbids resizing a tensor, for good
            if not (flags == 1).all():
                padding = _left_padding(flags)
                if padding is None or (self._pads_differently and padding.max() > length - count):
                    return None

        positions = given.get("position_ids")
        if positions is not None:
            positions = self._positions(positions, rows, count, may_be_packed=mask is None)
            if positions is None:
                return None

        ids = None
        if self._has_ngrams:
            ids = given.get("input_ids") if given.get(_NGRAM_IDS) is None else given[_NGRAM_IDS]
            ids = tokens_of(ids, None, *row)
            if ids is None or ids.shape != (rows, count):
                return None

        cache, use_cache = given.get(self.cache_name), given.get("use_cache")
        use_cache = self._use_cache if use_cache is None else use_cache
        if cache is None:
            cache = DynamicCache(config=self._config) if use_cache else None
        elif not use_cache or (positions is None and self._needs_positions):
            return None  # models differ in what they do then
        return Call(tokens, cache, positions, padding, length, ids)

    def _positions(self, given: Any, rows: int, count: int, may_be_packed: bool) -> Tensor | None:
        """With axes, they may be [3, B, S], or [4, B, S] where the first count the tokens."""
        has_axes = self._has_position_axes and is_plain(given, 3) and len(given) in (1, 3, 4)
        if not (has_axes or is_plain(given, 2)) or given.dtype != torch.int64:
            return None
        if given.shape[-1] != count or given.shape[-2] not in (1, rows):
            return None
        counting = given if not has_axes else given[0] if len(given) == 4 else None
        if may_be_packed and count > 1 and counting is not None and (counting.diff() != 1).any():
            return None
        if has_axes:
            first, *others = given.tolist()[-3:]  # those of text are equal
            given = given[-1] if all(other == first for other in others) else given[-3:]
        positions: Tensor = given
        return (
            positions if given.shape[-2] == rows else positions.expand(*given.shape[:-2], rows, -1)
        )


def tokens_of(ids: Any, embeddings: Any, width: int, dtype: torch.dtype) -> Tensor | None:
    """Whichever of the two is given, as a dense tensor; or None if it does not suit."""
    if embeddings is None:
        tokens, suits = ids, is_plain(ids, 2) and ids.dtype in (torch.int64, torch.int32)
    else:
        tokens, suits = embeddings, ids is None and is_plain(embeddings, 3)
        suits = suits and (tokens.shape[2], tokens.dtype) == (width, dtype)
        suits = suits and not (tokens.requires_grad and torch.is_grad_enabled())
    if not suits or not tokens.numel():
        return None
    return (tokens.long() if embeddings is None else tokens.detach()).contiguous()  # type: ignore[no-any-return]


def is_plain_mask(mask: Any) -> bool:
    return is_plain(mask, 2) and mask.dtype in _MASK_DTYPES and not mask.requires_grad


def is_plain(tensor: Any, ndim: int) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.ndim == ndim


def _left_padding(mask: NDArray[Any]) -> NDArray[np.int64] | None:
    """None unless each row is zeros and then at least one 1."""
    padding: NDArray[np.int64] = mask.argmax(1)
    return padding if (mask == (np.arange(mask.shape[1]) >= padding[:, None])).all() else None
