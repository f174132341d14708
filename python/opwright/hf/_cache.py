"""Layers of a `DynamicCache` that grow in place, where transformers' own copy themselves per token.

Keys and values lie in buffers [rows, groups, capacity, width], and `.keys` and `.values` are views
that are made when asked for. One rule keeps the behaviour of the originals: a buffer is written
only while no view of it is alive. Otherwise the layer first moves to a new one. So all methods
but `update` are inherited, and work by reading and assigning the two attributes.
"""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from opwright._torch import private as torch_private
from opwright.hf._patches import is_patched

# A short sequence starts with this much room. The rows of a large batch share the second number.
_MIN_CAPACITY, _MIN_CAPACITY_OF_A_BATCH = 256, 1024

# It also holds an indexer's entries. Older versions of transformers lack it.
COMPRESSED_LAYER: Any = getattr(cache_utils, "DynamicCompressedLayer", None)


class Layout(NamedTuple):
    """All about a layer's keys and values but their number."""

    rows: int
    groups: int
    key_width: int
    value_width: int
    dtype: torch.dtype


def _capacity_for(length: int, rows: int) -> int:
    """Powers of two, since each capacity needs its own program. The eighth to spare keeps a
    sliding layer from moving at every token."""
    least = min(_MIN_CAPACITY, _MIN_CAPACITY_OF_A_BATCH // max(rows, 1))
    return max(least, 1 << (length + length // 8).bit_length())


def is_state(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether a step may update it in place."""
    if type(tensor) is not Tensor or tensor.shape != shape or tensor.dtype != dtype:
        return False
    is_frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return tensor.is_cpu and not (tensor.requires_grad or is_frozen)


def _layout_of(keys: Any, values: Any) -> Layout | None:
    """None for tensors that a buffer cannot stand in for."""
    for tensor in (keys, values):
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.requires_grad:
            return None
    if keys.ndim != 4 or keys.shape[:-1] != values.shape[:-1] or keys.dtype != values.dtype:
        return None
    rows, groups, _, key_width = keys.shape
    return Layout(rows, groups, key_width, values.shape[3], keys.dtype)


def _is_in(buffer: Tensor, tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.untyped_storage() is buffer.untyped_storage()


def _position_in(buffer: Tensor, tensor: Tensor) -> int | None:
    """The n for which the tensor, of the buffer's layout, is `buffer[:, :, n : n + length]`."""
    if not _is_in(buffer, tensor) or tensor.stride() != buffer.stride():
        return None
    position, channel = divmod(int(tensor.storage_offset()), buffer.shape[3])
    return None if channel or position + tensor.shape[2] > buffer.shape[2] else position


class GrowingLayer(cache_utils.DynamicLayer):
    """A mixin for a layer of transformers. The layer's tokens are `buffers[:, :, first:end]`."""

    original: ClassVar[Any]
    buffers: tuple[Tensor, ...] = ()  # keys and values
    first = end = capacity = 0
    _layout: Layout | None = None
    # `.keys` and `.values`, once read or assigned. Until the next `reserve`, they are what counts.
    _shown: tuple[Any, ...] | None = None

    # Of transformers' sliding layers.
    sliding_window: int
    cumulative_length: int
    record_past: bool

    @property
    def keys(self) -> Any:
        return self._show()[0]

    @keys.setter
    def keys(self, tensor: Any) -> None:
        self._assign(tensor, self.values)

    @property
    def values(self) -> Any:
        return self._show()[1]

    @values.setter
    def values(self, tensor: Any) -> None:
        self._assign(self.keys, tensor)

    def _views(self, first: int) -> tuple[Tensor, ...]:
        # With `.data`, autograd takes them for tensors of their own, whatever mode made them.
        return tuple(buffer[:, :, first : self.end].data for buffer in self.buffers)

    def _show(self) -> tuple[Any, ...]:
        if self._shown is None:
            self._shown = self._views(self.first)
        return self._shown

    def _assign(self, *tensors: Any) -> None:
        self._shown = tensors
        if torch_private.is_traced() or not all(map(_is_in, self.buffers, tensors)):
            self.buffers = ()

    def get_seq_length(self) -> int:
        if self._shown is None and not self.is_sliding:
            return self.end - self.first
        return self.original.get_seq_length(self)  # type: ignore[no-any-return]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layout = None if torch_private.is_traced() else _layout_of(key_states, value_states)
        if layout is None or not self.reserve(layout, count := key_states.shape[2]):
            return self.original.update(self, key_states, value_states, *args, **kwargs)
        first = self.first
        if self.is_sliding and self.record_past:
            first = max(first, self.end - self.sliding_window + 1)
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, self.end : self.end + count] = states
        self.advance(count)
        visible = self._views(first)
        self._shown = visible if first == self.first else self._views(self.first)
        return visible

    def reserve(self, layout: Layout, count: int) -> bool:
        """Makes `buffers[:, :, end : end + count]` free to write, if the layout is the layer's."""
        if self._shown is not None and not self._take_back(layout, count):
            return False
        if layout != self._layout:
            return False
        length = self.end - self.first + count
        is_wasteful = self.capacity > _MIN_CAPACITY and self.capacity > 4 * length
        if is_wasteful or self.end + count > self.capacity:
            self._move(self._views(self.first), layout, count)
        return True

    def advance(self, count: int) -> None:
        """Takes in the tokens that were written after `reserve`."""
        self.end += count
        if self.is_sliding:
            self.cumulative_length += count
            if not self.record_past:
                self.first = max(self.first, self.end - self.sliding_window + 1)

    def _take_back(self, layout: Layout, count: int) -> bool:
        """Makes the buffers hold what `.keys` and `.values` hold, and drops those."""
        if not self.is_initialized:
            self.lazy_initialization(*[torch.empty(0, dtype=layout.dtype, device="cpu")] * 2)
        if all(t.shape == (0,) and t.dtype == layout.dtype and t.is_cpu for t in self._show()):
            self._move((), layout, count)
            return True
        if _layout_of(*self._show()) != layout:
            return False
        positions = set(map(_position_in, self.buffers, self._show()))
        if layout != self._layout or len(positions) != 1 or (first := positions.pop()) is None:
            self._move(self._show(), layout, count)
            return True
        vars(self).update(first=first, end=first + self.keys.shape[2], capacity=0, _shown=None)
        if not any(map(torch_private.may_share_memory, self.buffers)):
            self.capacity = self.buffers[0].shape[2]
        return True

    def _move(self, tensors: tuple[Tensor, ...], layout: Layout, count: int) -> None:
        """Copies keys and values to the start of new buffers, with room for `count` more."""
        rows, groups, *widths, dtype = layout
        length = tensors[0].shape[2] if tensors else 0
        capacity = _capacity_for(length + count, rows)
        with torch.inference_mode(False):  # or they could be written in that mode alone
            buffers = tuple(
                torch.empty(rows, groups, capacity, width, dtype=dtype, device="cpu")
                for width in widths
            )
        for buffer, tensor in zip(buffers, tensors, strict=False):
            buffer[:, :, :length] = tensor
        vars(self).update(
            buffers=buffers, first=0, end=length, capacity=capacity, _layout=layout, _shown=None
        )

    # A copy is a layer of transformers' own class.

    def _plain_state(self, keys: Any, values: Any) -> dict[str, Any]:
        state = {
            name: value for name, value in vars(self).items() if name not in vars(GrowingLayer)
        }
        return state | {"keys": keys, "values": values}

    def __copy__(self) -> Any:
        layer = object.__new__(self.original)
        vars(layer).update(self._plain_state(*self._show()))
        return layer

    def __reduce_ex__(self, protocol: Any) -> Any:
        tensors = map(_without_spare_room, self._show())
        arguments = (self.sliding_window,) if self.is_sliding else ()
        return self.original, arguments, self._plain_state(*tensors)


def _without_spare_room(tensor: Any) -> Any:
    """A view would be pickled with all of its storage."""
    if type(tensor) is not Tensor or tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_GROWING: dict[type, type] = {
    original: type(
        original.__name__, (GrowingLayer, original), {"original": original, "__module__": __name__}
    )
    for original in (
        cache_utils.DynamicLayer,
        cache_utils.DynamicSlidingWindowLayer,
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
        COMPRESSED_LAYER,
    )
    if original is not None
}


def grow_in_place(cache: Any) -> None:
    """Gives the plain layers of a `DynamicCache` spare room. Anything else stays as it is."""
    if torch_private.is_traced() or type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return
    if _GROWING.keys().isdisjoint(map(type, cache.layers)):
        return
    layer: Any
    for layer in cache.layers:
        if (growing := _GROWING.get(type(layer))) and not is_patched(layer.update):
            layer._shown = layer.keys, layer.values
            layer.__class__ = growing
            del vars(layer)["keys"], vars(layer)["values"]
