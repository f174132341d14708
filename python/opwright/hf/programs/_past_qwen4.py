"""What only Qwen4 keeps in a cache: its indexers' entries, and the tokens of its n-grams.

The indices that a step needs for them follow from the lengths and ids, and are computed here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opwright.hf._cache import COMPRESSED_LAYER, is_state
from opwright.hf.programs._decoder import Entries, Indexer, Ngrams

_STREAM = "indexer"  # the key of its entries and its tail in a layer of the cache
NGRAM_CONV, NGRAM_CONTEXT = 1, 2  # among a layer's `conv_states`; the first is the mixer's


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class IndexerPast:
    """A layer's entries [B, ceil(length / ratio), width] are the start of a larger buffer."""

    def __init__(self, indexers: Sequence[Indexer], layers: Sequence[Any], rows: int) -> None:
        self._indexers, self._layers, self._rows = indexers, layers, rows
        self._ratio = indexers[0].ratio  # they have all checked it against the config
        self._buffers: list[Tensor] = []

    def suits(self, length: int, dtype: torch.dtype) -> bool:
        rows, ratio = self._rows, self._ratio
        for indexer, layer in zip(self._indexers, self._layers, strict=True):
            if getattr(layer, "original", None) is not COMPRESSED_LAYER or layer.record_past:
                return False
            entries, tail = (table.get(_STREAM) for table in _tables_of(layer))
            if not length and entries is None and tail is None:
                continue
            if not is_state(entries, (rows, _ceil_div(length, ratio), indexer.width), dtype):
                return False
            if not is_state(tail, (rows, ratio, indexer.token_width), dtype):
                return False
        return True

    def tables(self) -> list[dict[str, Any]]:
        return [table for layer in self._layers for table in _tables_of(layer)]

    def reserve(self, dtype: torch.dtype, in_place: bool) -> None:
        """Unless `in_place`, the step gets copies, and the old `tables` stay valid."""
        rows, ratio, buffers = self._rows, self._ratio, []
        for indexer, layer in zip(self._indexers, self._layers, strict=True):
            entries, tail = (table.get(_STREAM) for table in _tables_of(layer))
            shape = rows, _ceil_div(layer.capacity, ratio), indexer.width
            buffer = _buffer_of(entries, shape) if in_place else None
            if buffer is None:
                buffer = torch.zeros(shape, dtype=dtype, device="cpu")
                if entries is not None:
                    buffer[:, : entries.shape[1]] = entries
            buffers.append(buffer)
            if tail is None:
                tail = buffer.new_zeros(rows, ratio, indexer.token_width)
            elif not (in_place and tail.is_contiguous()):
                tail = tail.clone(memory_format=torch.contiguous_format)
            layer.compression_tails[_STREAM] = tail
        self._buffers = buffers

    def tensors(self, length: int, count: int, padding: NDArray[np.int64] | None) -> list[Tensor]:
        ratio, new_entries = self._ratio, _ceil_div(count, self._ratio)
        padding = np.zeros(self._rows, np.int64) if padding is None else padding
        entries, waiting = np.divmod(np.maximum(length - padding, 0)[:, None], ratio)
        skipped = (padding - length).clip(0, count)[:, None]
        ready = waiting + count - skipped
        # The place of each member among a row's real tokens that are not yet pooled.
        places = np.tile(np.arange((new_entries + 1) * ratio), (self._rows, 1))
        places[:, -ratio:] += (ready // ratio - new_entries) * ratio
        members = np.where(places < waiting, places, places - waiting + ratio + skipped)
        members[places >= ready] = ratio - 1  # a tail always ends in zeros
        members += np.arange(self._rows)[:, None] * (ratio + count)
        indices = members.reshape(self._rows, -1, ratio), entries[:, 0] + new_entries
        tensors = list(map(torch.from_numpy, indices))
        for buffer, layer in zip(self._buffers, self._layers, strict=True):
            tensors += buffer, layer.compression_tails[_STREAM]
        return tensors

    def states(self, tensors: Iterator[Any]) -> list[Entries]:
        members, end = next(tensors), next(tensors)
        return [Entries(next(tensors), next(tensors), members, end) for _ in self._layers]

    def advance(self) -> None:
        """After the keys and values have."""
        for buffer, layer in zip(self._buffers, self._layers, strict=True):
            count = _ceil_div(layer.get_seq_length(), self._ratio)
            layer.compressed_states[_STREAM] = buffer[:, :count]


def _tables_of(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return layer.compressed_states, layer.compression_tails


def _buffer_of(entries: Any, shape: tuple[int, int, int]) -> Tensor | None:
    """The dense tensor of that shape which they are the start of."""
    rows, capacity, width = shape
    strides = capacity * width, width, 1
    size = rows * strides[0] * entries.element_size()
    is_start = entries.stride() == strides and entries.untyped_storage().nbytes() == size
    return entries.as_strided(shape, strides) if is_start and not entries.storage_offset() else None


def ngram_ids(ngrams: Ngrams, tokens: NDArray[np.int64]) -> Tensor:
    """[B, S, heads], for the last S of the tokens [B, context + S].

    The hash of an n-gram is the xor of multiplier[i] * (the token i places back), for i < n.
    """
    context, (first, *multipliers) = ngrams.context, ngrams.multipliers.tolist()
    mixed, hashes = tokens[:, context:] * first, []
    has_ended = np.zeros(mixed.shape, bool)
    for back, multiplier in enumerate(multipliers, 1):
        earlier = tokens[:, context - back : -back]
        has_ended |= earlier == ngrams.separator
        mixed = mixed ^ np.where(has_ended, ngrams.separator, earlier) * multiplier
        hashes.append(mixed)
    by_head = np.stack(hashes, 2).repeat(len(ngrams.sizes) // context, 2)
    return torch.from_numpy(by_head % ngrams.sizes.tolist() + ngrams.offsets.tolist())
