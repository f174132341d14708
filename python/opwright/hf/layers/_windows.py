"""A sliding window as the keys of each query, in place of a mask of all queries times all keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opwright.hf.layers._swap import (
    UnrecognisedError,
    names_in,
    results_match,
    with_globals,
)

_TABLE = "ALL_MASK_ATTENTION_FUNCTIONS"


@dataclass(frozen=True)
class Window:
    """
    Attributes:
        indices: [B, Sq, 1, window]: the keys that a query sees, and -1 for those that are hidden.
        keys: How many there are in all.
        dtype: That of the mask which it stands for.
    """

    indices: Tensor
    keys: int
    dtype: torch.dtype

    def mask(self) -> Tensor:
        """As an eager function takes it."""
        places = self.indices.transpose(1, 2) % (self.keys + 1)  # -1 goes to a spare column
        lowest = torch.finfo(self.dtype).min
        mask = places.new_full((*places.shape[:3], self.keys + 1), lowest, dtype=self.dtype)
        return mask.scatter_(3, places, 0)[..., :-1]


def _window_of(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    local_size: int,
    dtype: torch.dtype,
    device: torch.device,
    **unused: Any,
) -> Window:
    """Is called like `eager_mask`, but asks `mask_function` only about the keys in each window."""
    arange = functools.partial(torch.arange, device=device)
    rows, queries = arange(batch_size)[:, None, None], arange(q_length)[None, :, None] + q_offset
    keys = queries + arange(1 - min(local_size, kv_length), 1)
    held = keys.clamp(kv_offset, kv_offset + kv_length - 1)
    is_seen = (keys == held) & mask_function(rows, arange(1), queries, held)
    if attention_mask is not None:
        unfilled = max(kv_offset + kv_length - attention_mask.shape[1], 0)  # of a static cache
        is_seen = is_seen & functional.pad(attention_mask, (0, unfilled))[rows, held]
    indices = torch.where(is_seen, keys - kv_offset, -1).expand(batch_size, -1, -1)
    return Window(indices[:, :, None], kv_length, dtype)


def giving_windows(create_mask: Any) -> Any:
    """A copy of `create_sliding_window_causal_mask` for eager attention, which makes a `Window`."""
    if _TABLE not in names_in(create_mask):
        raise UnrecognisedError("its masks are not made in a way that we know")
    return with_globals(create_mask, {_TABLE: {"eager": _window_of}})


def check_windows(create_mask: Any, config: Any) -> None:
    """Tries padding and packed sequences. `config` has eager attention and a short window."""
    x, places = torch.zeros(2, 9, 1, device="cpu"), torch.arange(9, device="cpu")
    ours = giving_windows(create_mask)
    padded = config, x, torch.stack([places % 4 > 0, places < 7]), None, None
    packed = config, x, None, None, places[None] % 5
    if not results_match(
        lambda: [ours(*call).mask() for call in (padded, packed)],
        lambda: [create_mask(*call) for call in (padded, packed)],
    ):
        raise UnrecognisedError("its sliding mask is not one that we know")
