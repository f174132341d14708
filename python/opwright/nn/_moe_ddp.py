"""A rank's share of the experts under DistributedDataParallel.

DDP copies rank 0's parameters to all ranks and averages each gradient, which would mix different
experts. So it is told to ignore them, and their gradients are averaged here: a shard's gradient
already sums the losses of its group, and only ranks that hold the same shard add theirs.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from opwright._torch import private
from opwright._torch.recomputation import is_in_backward
from opwright.nn import _moe_shards

if TYPE_CHECKING:
    from opwright.nn._moe_weights import Experts


@dataclass(frozen=True)
class _Average:
    """A shard's gradient is summed over `replicas`, if any, and divided by `ranks`."""

    replicas: dist.ProcessGroup | None
    ranks: int

    def __deepcopy__(self, memo: object) -> Self:
        return self


_AVERAGES = "_opwright_averages"  # an attribute of a DDP wrapper: an _Average for each shard
_last_used: weakref.WeakKeyDictionary[Experts, _Average | None] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """DDP asks only the root module what to ignore, and a layer does not know its root."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """DDP's constructor assigns `module` after `parameters_to_ignore`, and before it reads that."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    shards = _ignore_shards(parent, child)
    if not shards:
        return
    if private.uses_python_reducer(parent):
        raise RuntimeError("MoE: a layer with a `group` does not support DDP's Python reducer")
    groups: dict[Any, None] = dict.fromkeys(shard.group for shard in shards)
    of_group = {group: _average(group, parent.process_group) for group in groups}
    averages = {shard: of_group[shard.group] for shard in shards}
    setattr(parent, _AVERAGES, averages)
    for shard, average in averages.items():
        for parameter in shard.parameters() if average.replicas else ():
            dist.broadcast(parameter.detach(), group=average.replicas, group_src=0)


def _ignore_shards(ddp: DistributedDataParallel, root: torch.nn.Module) -> list[Experts]:
    """Those that the user has told DDP to ignore stay the user's business."""
    owners, shards = _moe_shards.owners(), []
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if parameter in owners and name not in ddp.parameters_to_ignore:
            # DDP spells a parameter of the root itself both with and without a dot.
            ddp.parameters_to_ignore |= {name, f".{name}"}
            shards.append(owners[parameter])
    return shards


def _average(group: dist.ProcessGroup, ddp_group: dist.ProcessGroup) -> _Average:
    ranks = dist.get_process_group_ranks(ddp_group)
    places: list[Any] = [None] * len(ranks)
    dist.all_gather_object(places, group.rank(), ddp_group)
    alike = [rank for rank, place in zip(ranks, places, strict=True) if place == group.rank()]
    replicas: Any = None
    if len(alike) > 1:
        replicas = dist.new_group(alike, use_local_synchronization=True)
    return _Average(replicas, len(ranks))


def averaging(shard: Experts, matrices: list[torch.Tensor]) -> list[torch.Tensor]:
    """The shard's `matrices`, with DDP's average as their gradient if the call came through DDP."""
    if not is_in_backward():  # checkpointing recomputes a call after DDP's forward has returned
        ddp = private.active_ddp()
        _last_used[shard] = getattr(ddp, _AVERAGES, {}).get(shard)
    average = _last_used.get(shard)
    return [_Averaged.apply(matrix, average) for matrix in matrices] if average else matrices


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor, average: _Average) -> torch.Tensor:
        ctx.average = average
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        grad = (grads[0] / ctx.average.ranks).contiguous()
        if ctx.average.replicas:
            dist.all_reduce(grad, group=ctx.average.replicas)
        return grad, None
