"""A `DynamicCache` as the states of `step`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import cache_utils

from opwright.hf._cache import GrowingLayer, Layout, grow_in_place, is_state
from opwright.hf._patches import is_patched
from opwright.hf.programs._decoder import Decoder, KeyValues, Layer, MixerState, NgramState, State
from opwright.hf.programs._past_qwen4 import NGRAM_CONTEXT, NGRAM_CONV, IndexerPast, ngram_ids

_MIXER_LAYERS = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class Needs:
    """What a decoder keeps in a cache for a batch of that many rows."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self.rows, self.dtype = rows, decoder.dtype
        self.token_result = (rows, 1, decoder.width), decoder.residual_dtype
        self.attends = [layer.attention is not None for layer in decoder.layers]
        self.mixes = [layer.mixer is not None for layer in decoder.layers]
        attentions = [layer.attention for layer in decoder.layers if layer.attention]
        self.windows = [attention.window for attention in attentions]
        self.layouts = [
            Layout(rows, a.groups, a.key_width, a.value_width, decoder.dtype) for a in attentions
        ]
        self.indexers, self.max_length = decoder.indexers, decoder.max_length
        mixing = [layer for layer in decoder.layers if layer.mixer]
        self.mixer_states = list(map(self._specs_of, mixing))
        self.ngrams = {index: layer.ngrams for index, layer in enumerate(mixing) if layer.ngrams}

    def _specs_of(self, layer: Layer) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shapes and dtypes of `_states_of`."""
        assert layer.mixer
        specs: list[Any] = [(layer.mixer.recurrent_shape, torch.float32)]
        specs.append((layer.mixer.conv_shape, self.dtype))
        if layer.ngrams:
            specs += (layer.ngrams.conv_shape, self.dtype), ((layer.ngrams.context,), torch.int64)
        return [((self.rows, *shape), dtype) for shape, dtype in specs]


class Past:
    """One call's use of a cache: `reserve`, a step on `tensors`, `advance`, and so on; or `undo`.

    Without a cache, it only carries the padding.

    Attributes:
        length: The tokens before the next step, padding included.
    """

    def __init__(
        self, needs: Needs, cache: Any, padding: NDArray[np.int64] | None, ids: Tensor | None
    ) -> None:
        self._needs, self._cache, self._padding, self._ids = needs, cache, padding, ids
        self._indexed: IndexerPast | None = None
        self._ngram_tokens: dict[int, NDArray[np.int64]] = {}  # the context, then the call's ids
        self._done = 0  # of the call's tokens
        self._attending: list[Any] = []
        self._mixing: list[Any] = []
        self._saved: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._counters: list[Tensor] = []
        self._witness: Tensor | None = None
        self._counted = self._counted_before = 0
        self._has_saved = self._has_added_layers = self._is_final = False
        self.length, self._is_first = 0, True

    def open(self, count: int, length: int | None) -> bool:
        """Whether the cache suits `count` new tokens, with which a mask has the given `length`."""
        needs = self._needs
        if self._cache is not None and not self._open_cache(count, length):
            return False
        total = self.length + count
        if length not in (None, total) or total > (needs.max_length or total):
            return False
        if self._mixing and not self._open_mixers(count):
            return False
        if needs.ngrams:
            self._open_ngrams()
        return True

    def _open_cache(self, count: int, length: int | None) -> bool:
        needs, cache = self._needs, self._cache
        if (
            type(cache) is not cache_utils.DynamicCache
            or cache.offloading
            or is_patched(cache.update)
        ):
            return False
        if not cache.layers and cache.layer_class_to_replicate is cache_utils.DynamicLayer:
            self._has_added_layers = True
            cache.layers += [cache_utils.DynamicLayer() for _ in needs.attends]
        if len(cache.layers) != len(needs.attends):
            return False
        grow_in_place(cache)
        self._attending = list(compress(cache.layers, needs.attends))
        self._mixing = list(compress(cache.layers, needs.mixes))
        if self._attending:
            if not isinstance(self._attending[0], GrowingLayer):
                return False
            self.length = self._attending[0].get_seq_length()
        elif length is not None:
            self.length = length - count
        if not self.length:
            self._save()  # `reserve` initializes empty layers
        if needs.indexers:
            self._indexed = IndexerPast(needs.indexers, self._attending, needs.rows)
            if not self._indexed.suits(self.length, needs.dtype):
                return False
            self._keep(*self._indexed.tables())
        return True

    def _open_mixers(self, count: int) -> bool:
        if not all(getattr(m, "original", type(m)) in _MIXER_LAYERS for m in self._mixing):
            return False
        self._is_first = not self._mixing[0].has_previous_state[0]
        # A copy of the states at every token would cost as much as the mixers' own work.
        self._is_final = count == 1 and not self._is_first
        counters = [c for c in map(_counter_of, self._mixing) if c is not None]
        counts = set(map(int, counters))
        if counts and len(counts | {self.length} if self._attending else counts) > 1:
            raise ValueError(
                "the layers of its cache have seen different numbers of tokens, as they have "
                "after a call that was interrupted; the results may be wrong"
            )
        for layer, specs in zip(self._mixing, self._needs.mixer_states, strict=True):
            has_previous = [layer.has_previous_state.get(i) for i in range(len(specs) - 1)]
            if layer.record_past or set(has_previous) != {not self._is_first}:
                return False
            if self._is_first:
                self._keep(vars(layer), *[t for t in vars(layer).values() if type(t) is dict])
            if self._is_first and layer.conv_states[0] is None:
                recurrent, *convs = (torch.empty(s, dtype=t, device="cpu") for s, t in specs)
                layer.lazy_initialization(recurrent_states=recurrent)
                for index, conv in enumerate(convs):
                    layer.lazy_initialization(conv_states=conv, state_idx=index)
            for state, spec in zip(_states_of(layer, len(specs)), specs, strict=True):
                if not (is_state(state, *spec) and state.is_contiguous()):
                    return False
                if not self._is_final:
                    self._backups.append((state, state.clone()))
                if self._is_first:
                    state.zero_()
        if counters:
            self._counted = self._counted_before = counts.pop()
            self._counters = counters  # last, or Ctrl-C could make `undo` set them to 0
        return True

    def _open_ngrams(self) -> None:
        """Padding counts as separators, and so does all before the first token."""
        assert self._ids is not None
        ids = self._ids.clone().numpy()  # `numpy` forbids resizing a tensor, for good
        rows, count = ids.shape
        for index, ngrams in self._needs.ngrams.items():
            tokens = np.full((rows, ngrams.context + count), ngrams.separator)
            if not self._is_first:
                tokens[:, :-count] = self._mixing[index].conv_states[NGRAM_CONTEXT].tolist()
            is_real = True if self._padding is None else self._is_real(count)
            np.copyto(tokens[:, -count:], ids, where=is_real)
            self._ngram_tokens[index] = tokens

    def _is_real(self, count: int) -> NDArray[np.bool_]:
        """[B, count]: which of the next tokens are no padding."""
        assert self._padding is not None
        return np.arange(self.length, self.length + count) >= self._padding[:, None]

    def reserve(self, count: int) -> bool:
        """Whether each layer holds the keys that its attention sees, and now has room for more."""
        if not self._attending:
            return True
        needs, length = self._needs, self.length
        for layer, layout, window in zip(
            self._attending, needs.layouts, needs.windows, strict=True
        ):
            if not isinstance(layer, GrowingLayer) or not layer.reserve(layout, count):
                return False
            held = layer.end - layer.first
            if layer.is_sliding:
                is_ours = layer.sliding_window == window and layer.cumulative_length == length
                if not is_ours or not min(length, layer.sliding_window - 1) <= held <= length:
                    return False
            elif held != length:
                return False
        if not self._has_saved:
            self._save()  # not earlier, when a saved view would have made each layer move
        if self._indexed:
            self._indexed.reserve(needs.dtype, in_place=self._is_final)
        return True

    def _save(self) -> None:
        """Steps write only past a layer's end, so its attributes are all that must be kept."""
        self._keep(*map(vars, self._attending))
        self._has_saved = True

    def _keep(self, *tables: Any) -> None:
        self._saved += zip(tables, map(dict.copy, tables), strict=True)

    def form(self) -> tuple[Any, ...]:
        """With the shape of the tokens, it decides what `tensors` gives and `states` makes."""
        capacities = [layer.capacity for layer in self._attending]
        is_first = self._is_first and bool(self._mixing)
        return self._cache is None, self._padding is None, is_first, *capacities

    def tensors(self, count: int) -> list[Tensor]:
        """The inputs of a step on `count` tokens."""
        needs, padding = self._needs, self._padding
        tensors = []
        if self._indexed:
            tensors += self._indexed.tensors(self.length, count, padding)
        if self._attending:
            tensors.append(self._bounds(count))
            for layer in self._attending:
                tensors += layer.buffers
        elif padding is not None and needs.layouts:
            tensors.append(torch.from_numpy(np.stack([np.full_like(padding, count), padding])))
        if padding is not None and needs.mixer_states:
            tensors.append(torch.from_numpy(self._is_real(count)).to(needs.dtype))
        for index, ngrams in needs.ngrams.items():
            tokens = self._ngram_tokens[index][:, self._done :]
            tensors.append(ngram_ids(ngrams, tokens[:, : ngrams.context + count]))
            if self._mixing:
                tensors.append(self._mixing[index].conv_states[NGRAM_CONV])
        for layer in self._mixing:
            tensors += layer.conv_states[0], layer.recurrent_states[0]
        return tensors

    def _bounds(self, count: int) -> Tensor:
        """[2, layers, B]: the `end` and `start` of `KeyValues`."""
        bounds = np.empty((2, len(self._attending), self._needs.rows), np.int64)
        end, start = bounds
        end.T[:] = [layer.end + count for layer in self._attending]
        start.T[:] = [layer.first for layer in self._attending]
        if self._padding is not None:
            (end + (self._padding - self.length - count)).clip(start, end, out=start)
        return torch.from_numpy(bounds)

    def states(self, tensors: Iterator[Any]) -> list[State]:
        """Each layer's state, from `tensors` or from a program's inputs for them."""
        needs, has_cache, is_padded = (
            self._needs,
            self._cache is not None,
            self._padding is not None,
        )
        attentions: list[KeyValues | None] = [None] * len(needs.layouts)
        indexed = iter(self._indexed.states(tensors) if self._indexed else ())
        if attentions and has_cache:
            bounds = next(tensors)
            for index in range(len(attentions)):
                keys, values = next(tensors).swapaxes(1, 2), next(tensors).swapaxes(1, 2)
                attentions[index] = KeyValues(
                    keys, values, bounds[0, index], bounds[1, index], next(indexed, None)
                )
        elif attentions and is_padded:
            bounds = next(tensors)
            attentions = [KeyValues(None, None, bounds[0], bounds[1])] * len(attentions)
        mask = next(tensors) if is_padded and needs.mixer_states else None
        ngrams = {
            index: NgramState(next(tensors), next(tensors) if has_cache else None)
            for index in needs.ngrams
        }
        mixers = []
        for index in range(len(needs.mixer_states)):
            conv, recurrent = (next(tensors), next(tensors)) if has_cache else (None, None)
            mixers.append(MixerState(conv, recurrent, self._is_first, mask, ngrams.get(index)))

        states: list[Any] = []
        for attends, mixes in zip(needs.attends, needs.mixes, strict=True):
            parts: list[Any] = [attentions.pop(0)] if attends else []
            parts += [mixers.pop(0)] if mixes else []
            states.append(tuple(parts) if len(parts) == 2 else parts[0] if parts else None)
        return states

    def new_witness(self) -> Tensor | None:
        """If the step cannot be undone, a tensor for its result, which shows whether it has run."""
        if self._is_final:
            shape, dtype = self._needs.token_result
            self._witness = torch.full(shape, torch.nan, dtype=dtype, device="cpu")
        return self._witness

    def advance(self, count: int) -> None:
        for layer in self._attending:
            layer.advance(count)
        if self._indexed:
            self._indexed.advance()
        self._done += count
        for layer in self._mixing:
            layer.has_previous_state[0] = True
        for index, ngrams in self._needs.ngrams.items() if self._mixing else ():
            layer, context = self._mixing[index], self._ngram_tokens[index][:, self._done :]
            layer.conv_states[NGRAM_CONTEXT].copy_(torch.from_numpy(context[:, : ngrams.context]))
            layer.has_previous_state |= {NGRAM_CONV: True, NGRAM_CONTEXT: True}
        self._count(self._counted + count)
        self.length, self._is_first = self.length + count, False

    def _count(self, tokens: int) -> None:
        self._counted = tokens
        for counter in self._counters:
            counter.fill_(tokens)

    def undo(self) -> None:
        """A replay runs whole or not at all. If it has decoded in mixers, its token stays."""
        for tensor, backup in self._backups:
            tensor.copy_(backup)
        for table, saved in reversed(self._saved):
            table.clear()
            table.update(saved)
        if self._has_added_layers:
            self._cache.layers.clear()
        self._count(self._counted_before)
        self._done = 0
        if self._witness is not None and not self._witness.isnan().all():
            self.advance(1)


def _states_of(layer: Any, count: int) -> list[Any]:
    """The recurrent state, and then the first of `conv_states`."""
    return [layer.recurrent_states[0], *map(layer.conv_states.get, range(count - 1))]


def _counter_of(layer: Any) -> Tensor | None:
    """Of the tokens that a mixer has seen. Older versions of transformers have none."""
    return getattr(layer, "cumulative_length_linear", None)
