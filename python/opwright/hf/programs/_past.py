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

from opwright.hf._cache import GrowingLayer, Layout, grow_in_place
from opwright.hf._patches import is_patched
from opwright.hf.programs._decoder import Decoder, KeyValues, MixerState, State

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
        self.mixer_states = [
            (((rows, *mixer.conv_shape), decoder.dtype), ((rows, *mixer.ssm_shape), torch.float32))
            for layer in decoder.layers
            if (mixer := layer.mixer)
        ]


class Past:
    """One call's use of a cache: `reserve`, a step on `tensors`, `advance`, and so on; or `undo`.

    Without a cache, it only carries the padding.

    Attributes:
        length: The tokens before the next step, padding included.
    """

    def __init__(self, needs: Needs, cache: Any, padding: NDArray[np.int64] | None) -> None:
        self._needs, self._cache, self._padding = needs, cache, padding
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
        needs, cache = self._needs, self._cache
        if cache is None:
            return length in (None, count)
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
        if length not in (None, self.length + count):
            return False
        if not self.length:
            self._save()  # `reserve` initializes empty layers
        return not self._mixing or self._open_mixers(count)

    def _open_mixers(self, count: int) -> bool:
        if not all(getattr(m, "original", type(m)) in _MIXER_LAYERS for m in self._mixing):
            return False
        self._is_first = not self._mixing[0].has_previous_state[0]
        # A copy of the states at every token would cost as much as the mixers' own work.
        self._is_final = count == 1 and not self._is_first
        for layer, specs in zip(self._mixing, self._needs.mixer_states, strict=True):
            if layer.record_past or layer.has_previous_state[0] == self._is_first:
                return False
            if self._is_first:
                tables = [table for table in vars(layer).values() if type(table) is dict]
                self._saved += [(table, table.copy()) for table in (*tables, vars(layer))]
            if self._is_first and layer.conv_states[0] is None:
                conv, ssm = (torch.empty(shape, dtype=t, device="cpu") for shape, t in specs)
                layer.lazy_initialization(conv_states=conv, recurrent_states=ssm)
            for state, spec in zip(_states_of(layer), specs, strict=True):
                if type(state) is not Tensor or (state.shape, state.dtype) != spec:
                    return False
                if state.requires_grad or not state.is_cpu or not state.is_contiguous():
                    return False
                if not self._is_final:
                    self._backups.append((state, state.clone()))
                if self._is_first:
                    state.zero_()
        if counters := [c for c in map(_counter_of, self._mixing) if c is not None]:
            self._counted = self._counted_before = int(counters[0])
            self._counters = counters  # last, or Ctrl-C could make `undo` set them to 0
        return True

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
        return True

    def _save(self) -> None:
        """Steps write only past a layer's end, so its attributes are all that must be kept."""
        states: list[Any] = list(map(vars, self._attending))
        self._saved += zip(states, map(dict.copy, states), strict=True)
        self._has_saved = True

    def form(self) -> tuple[Any, ...]:
        """With the shape of the tokens, it decides what `tensors` gives and `states` makes."""
        capacities = [layer.capacity for layer in self._attending]
        is_first = self._is_first and bool(self._mixing)
        return self._cache is None, self._padding is None, is_first, *capacities

    def tensors(self, count: int) -> list[Tensor]:
        """The inputs of a step on `count` tokens."""
        needs, padding = self._needs, self._padding
        tensors = []
        if self._attending:
            tensors.append(self._bounds(count))
            for layer in self._attending:
                tensors += layer.buffers
        elif padding is not None and needs.layouts:
            tensors.append(torch.from_numpy(np.stack([np.full_like(padding, count), padding])))
        if padding is not None and needs.mixer_states:
            is_real = np.arange(self.length, self.length + count) >= padding[:, None]
            tensors.append(torch.from_numpy(is_real).to(needs.dtype))
        for layer in self._mixing:
            tensors += _states_of(layer)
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
        if attentions and has_cache:
            bounds = next(tensors)
            for index in range(len(attentions)):
                keys, values = next(tensors).swapaxes(1, 2), next(tensors).swapaxes(1, 2)
                attentions[index] = KeyValues(keys, values, bounds[0, index], bounds[1, index])
        elif attentions and is_padded:
            bounds = next(tensors)
            attentions = [KeyValues(None, None, bounds[0], bounds[1])] * len(attentions)
        mask = next(tensors) if is_padded and needs.mixer_states else None

        states: list[Any] = []
        for attends, mixes in zip(needs.attends, needs.mixes, strict=True):
            parts: list[Any] = [attentions.pop(0)] if attends else []
            if mixes:
                conv, ssm = (next(tensors), next(tensors)) if has_cache else (None, None)
                parts.append(MixerState(conv, ssm, self._is_first, mask))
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
        for layer in self._mixing:
            layer.has_previous_state[0] = True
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
        if self._witness is not None and not self._witness.isnan().all():
            self.advance(1)


def _states_of(layer: Any) -> tuple[Any, Any]:
    return layer.conv_states[0], layer.recurrent_states[0]


def _counter_of(layer: Any) -> Tensor | None:
    """Of the tokens that a mixer has seen. Older versions of transformers have none."""
    return getattr(layer, "cumulative_length_linear", None)
