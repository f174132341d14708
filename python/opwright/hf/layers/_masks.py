"""Reads off a dense attention mask which keys each query sees.

All layers of a model get the same mask, so its reading is kept while the mask lives. PyTorch does
not count the writes made in inference mode or through NumPy, so a reading is reused only if the
mask still has the same bytes.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# Beside a larger term, a score loses bits in float32, and each implementation loses its own.
MAX_BIAS = 256.0


@dataclass(frozen=True)
class Reading:
    """
    Attributes:
        blind: Up to which query some see no key, or only keys with a bias beyond `MAX_BIAS`.
        is_bias: Whether the mask does more than hide keys. The fields below are then unused.
        start, stop: The range of each sequence's keys, [B or 1].
        visible: The mask as bytes, if it hides more than `causal`, `window` and that range do.
    """

    blind: int = 0
    is_bias: bool = False
    causal: bool = False
    window: int | None = None
    start: NDArray[np.int64] | None = None
    stop: NDArray[np.int64] | None = None
    visible: NDArray[np.uint8] | None = None

    def arguments(self, batch: int, queries: int) -> dict[str, Any]:
        """Those of `opwright.attention`, for the last so many queries."""
        arguments: dict[str, Any] = {"causal": self.causal, "window": self.window}
        for name, edges in (("leftpad_k", self.start), ("seqused_k", self.stop)):
            if edges is not None:
                arguments[name] = torch.from_numpy(edges.repeat(batch // len(edges)))
        if self.visible is not None:
            arguments["mask"] = last_rows(torch.from_numpy(self.visible), queries)
        return arguments


def last_rows(terms: Tensor, queries: int) -> Tensor:
    """Of a mask or bias [., ., Sq or 1, Sk]."""
    if terms.shape[2] == queries:
        return terms
    return terms[:, :, -queries:].expand(-1, -1, queries, -1)


def _count_blind(is_blind: Any) -> int:
    """For [B, H, Sq]. A single row stands for any number of queries."""
    rows = np.flatnonzero(is_blind.any((0, 1)))
    if not len(rows):
        return 0
    return sys.maxsize if is_blind.shape[2] == 1 else int(rows[-1]) + 1


def _read_booleans(visible: NDArray[np.bool_]) -> Reading:
    """Finds the tightest bounds. They hide nothing visible, so a count tells if they are exact."""
    batch, heads, queries, keys = visible.shape
    sees, count = visible.any(-1), np.count_nonzero(visible)
    first = np.where(sees, visible.argmax(-1), keys)
    end = np.where(sees, keys - visible[..., ::-1].argmax(-1), 0)
    stop = end.max((1, 2))
    start = np.minimum(first.min((1, 2)), stop)
    bounded, window = (stop - start).sum() * heads * queries, None

    # Query i is at position i + past. A static cache has unused keys after the last query's.
    past = max(int((end - 1 - np.arange(queries)).max()), 0)
    causal = bool(bounded > count) and queries > 1 and past + queries <= keys
    if causal:
        ends = past + 1 + np.arange(queries)
        window, stop = int((ends - first).max(initial=1)), np.full(batch, past + queries)
        bounded = (ends - np.maximum(start[:, None], ends - window)).clip(0).sum() * heads
    return Reading(
        blind=_count_blind(~sees),
        causal=causal,
        window=window,
        start=start if start.any() else None,
        stop=stop if (stop < keys).any() else None,
        visible=visible.astype(np.uint8) if bounded > count else None,
    )


def _read_floats(terms: NDArray[Any], lowest: float, needs_grad: bool) -> Reading:
    peak = terms.max(-1)
    if not needs_grad and ((peak == 0) | (peak <= lowest)).all():
        visible = terms == 0
        if np.count_nonzero(visible) + np.count_nonzero(terms <= lowest) == terms.size:
            return _read_booleans(visible)
    return Reading(blind=_count_blind(~(abs(peak) <= MAX_BIAS)), is_bias=True)


def _bits_of(mask: Tensor) -> NDArray[Any]:
    """A dense array, in which an axis that the mask only repeats has one entry."""
    if mask.requires_grad:
        mask = mask.detach()
    array = (mask.view(torch.uint16) if mask.dtype == torch.bfloat16 else mask).numpy()
    if 0 in array.strides:
        array = array[tuple(slice(None if stride else 1) for stride in array.strides[:3])]
    return np.ascontiguousarray(array)


_READINGS: Any = WeakTensorKeyDictionary()


def read(mask: Tensor) -> Reading:
    """For [B, H, Sq, Sk] with booleans that show a key, or floats that are added to its score.

    It works in NumPy, so that a checkpointed layer runs the same torch ops each time.
    """
    bits, needs_grad = _bits_of(mask), mask.requires_grad and torch.is_grad_enabled()
    form = bits.shape, mask.dtype, needs_grad
    old_form, old_bytes, old_reading = _READINGS.get(mask, (None, None, None))
    if old_form == form and old_bytes == bits.data:
        reading: Reading = old_reading
        return reading

    if mask.dtype == torch.bool:
        reading = _read_booleans(bits)
    else:
        is_bfloat16 = mask.dtype == torch.bfloat16
        terms = (bits.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else bits
        lowest = torch.finfo(mask.dtype).min
        reading = _read_floats(terms.astype(np.float32, copy=False), lowest, needs_grad)
    if not reading.is_bias:  # which is mostly one layer's own, and as fast to read as to compare
        _READINGS[mask] = form, bytearray(bits.data), reading  # a bytearray compares by memcmp
    return reading
