"""The two ways to keep what Mamba layers have seen: a state for each, or upstream's one for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opwright.nn._state import State

_NAMES = {2: ("conv_state", "ssm_state"), 4: ("angle_state", "ssm_state", "k_state", "v_state")}


def _named(name: str) -> property:
    def get(state: MambaState) -> torch.Tensor:
        names = _NAMES[len(state.tensors)]
        if name not in names:
            raise AttributeError(f"this layer's state has no `{name}`, but {', '.join(names)}")
        return state.tensors[names.index(name)]

    return property(get)


class MambaState(State):
    """What a Mamba layer remembers between calls. Make one with `new_state`.

    Its tensors are float32, with a row for each sequence. The next call overwrites or replaces
    them, so clone what is to be kept.
    """

    conv_state = _named("conv_state")
    ssm_state = _named("ssm_state")
    angle_state = _named("angle_state")
    k_state = _named("k_state")
    v_state = _named("v_state")

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """All of them, in the order in which the layer's `step` takes them."""
        return tuple(self._tensors)

    def reorder(self, indices: torch.Tensor | Sequence[int]) -> None:
        """Sequence i becomes what `indices[i]` was. It may repeat and drop some, as beams do."""
        self._tensors = [_rows(tensor, indices) for tensor in self._tensors]


@dataclass
class InferenceParams:
    """The states of a model's layers, by `layer_idx`, as `mamba_ssm` keeps them.

    A call at a `seqlen_offset` of 0 starts new sequences, and any other continues them. The caller
    advances it. Mamba layers need neither of the two maxima.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: torch.Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()

    def reorder(self, indices: torch.Tensor | Sequence[int]) -> None:
        """As `MambaState.reorder`, for all layers."""

        def reordered(value: Any) -> Any:
            if isinstance(value, (tuple, list)):
                return tuple(map(reordered, value))
            return None if value is None else _rows(value, indices)

        caches = {key: reordered(cache) for key, cache in self.key_value_memory_dict.items()}
        self.lengths_per_sample = reordered(self.lengths_per_sample)
        self.key_value_memory_dict.update(caches)


def _rows(tensor: torch.Tensor, indices: torch.Tensor | Sequence[int]) -> torch.Tensor:
    rows = torch.as_tensor(indices, device=tensor.device)
    if rows.ndim != 1 or (len(rows) and rows.dtype not in (torch.int32, torch.int64)):
        raise TypeError(
            f"reorder: `indices` must be a list of integers, got {rows.dtype}{list(rows.shape)}"
        )
    if len(outside := rows[(rows < 0) | (rows >= len(tensor))]):
        raise ValueError(f"reorder: `indices` must be in [0, {len(tensor)}), got {int(outside[0])}")
    return tensor.index_select(0, rows.long())
