"""The all-to-all under `opwright.distributed` and `opwright.nn.MoE`. It trusts its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import opwright

Move = Callable[[torch.Tensor], torch.Tensor]


def swap(parts: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Sends parts[w] to rank w, and returns what each rank sent here."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return received


def joining(rows: torch.Tensor, any_needs_grad: bool) -> torch.Tensor:
    """Gradients travel only if all ranks take part, so rows need one if those of any rank do."""
    return rows.detach().requires_grad_() if any_needs_grad and not rows.requires_grad else rows


class Exchange:
    """The way of rows to their experts' ranks and back, for the counts of `global_scatter`."""

    def __init__(
        self, local_count: torch.Tensor, global_count: torch.Tensor, group: dist.ProcessGroup | None
    ) -> None:
        workers = dist.get_world_size(group)
        arriving = global_count.reshape(workers, -1).long()
        self._group = group
        self._sent = local_count.reshape(workers, -1).sum(1).tolist()
        self._received = arriving.sum(1).tolist()
        # Rows arrive by sender, and are handed on by expert.
        experts = torch.arange(arriving.shape[1]).repeat(workers)
        experts = experts.repeat_interleave(arriving.flatten())
        self._order = opwright.assign_pos(experts, arriving.sum(0).cumsum(0))
        self.experts = experts[self._order]
        """The local expert of each row that `scatter` returns."""

    def scatter(self, rows: torch.Tensor) -> torch.Tensor:
        return _Moved.of(rows, self._scatter, self._gather)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return _Moved.of(rows, self._gather, self._scatter)

    def _scatter(self, rows: torch.Tensor) -> torch.Tensor:
        return self._all_to_all(rows, self._sent, self._received).index_select(0, self._order)

    def _gather(self, rows: torch.Tensor) -> torch.Tensor:
        by_sender = rows.new_empty(rows.shape).index_copy_(0, self._order, rows)
        return self._all_to_all(by_sender, self._received, self._sent)

    def _all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        size = math.prod(rows.shape[1:]) * rows.element_size()
        arriving, leaving = ([count * size for count in counts] for counts in (received, sent))
        dist.all_to_all_single(_bytes(result), _bytes(rows), arriving, leaving, self._group)
        return result


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Gloo knows only some dtypes."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Moved(torch.autograd.Function):
    """Gradients take the way back."""

    @classmethod
    def of(cls, rows: torch.Tensor, there: Move, back: Move) -> torch.Tensor:
        moved: torch.Tensor = cls.apply(rows, there, back)
        return moved

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, there: Move, back: Move) -> torch.Tensor:
        ctx.ways = back, there
        return there(rows)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Moved.of(grads[0], *ctx.ways), None, None
