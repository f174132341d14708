"""The tables of `rope`, from the model's own rotary module."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

_STEPS_AHEAD = 64

# Dynamic and longrope modules rewrite their frequencies, and then read them.
_REWRITING = threading.Lock()


class Rotary:
    """The module takes ten PyTorch calls, however few the positions. So in decoding, one call
    serves many steps, unless its frequencies depend on the positions (`is_dynamic`)."""

    def __init__(
        self, module: Any, layer_type: str | None, frequencies: Tensor, is_dynamic: bool
    ) -> None:
        self.module, self.is_dynamic = module, is_dynamic
        self._arguments = () if layer_type is None else (layer_type,)
        self._frequencies, self.pairs = frequencies, len(frequencies)
        # One attribute, so that threads see the tables together with what they were made of.
        self._ahead: tuple[Tensor, dict[tuple[int, ...], Tensor]] = frequencies, {}

    def table(self, position_ids: Tensor) -> Tensor:
        """float32 [B * S, 2, pairs]: the cosines and sines at positions [B, S] or [3, B, S]."""
        if self.is_dynamic:
            with _REWRITING:
                return self._compute(position_ids).flatten(0, 1)
        if position_ids.shape[1:] != (1,):
            return self._compute(position_ids).flatten(0, 1)
        positions = tuple([row[0] for row in position_ids.tolist()])
        frequencies, tables = self._ahead
        if positions not in tables or not torch.equal(frequencies, self._frequencies):
            steps = position_ids.T + torch.arange(_STEPS_AHEAD, device="cpu")[:, None]
            tables = dict(zip(map(tuple, steps.tolist()), self._compute(steps), strict=True))
            self._ahead = self._frequencies.clone(), tables
        return tables[positions]

    def _compute(self, position_ids: Tensor) -> Tensor:
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        cos, sin = self.module(like, position_ids, *self._arguments)
        pairs = self.pairs  # most modules give each angle twice
        return torch.stack((cos[..., :pairs], sin[..., :pairs]), dim=2)
