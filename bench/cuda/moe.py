"""prune_gate_by_capacity."""

from __future__ import annotations

import torch

import opwright
from bench.cuda.case import Case, Inputs


def _peer(ids: torch.Tensor, quotas: torch.Tensor) -> torch.Tensor:
    """A stable sort ranks each route among its expert's. Narrow keys take fewer radix passes."""
    experts = quotas.numel()
    keys, order = ids.to(torch.int16 if experts < 1 << 15 else torch.int32).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=ids.device))
    stays = torch.arange(ids.numel(), device=ids.device) < (starts + quotas)[keys.int()]
    return torch.empty_like(ids).scatter_(0, order, torch.where(stays, keys, -1).to(ids.dtype))


def _prune(routes: int, experts: int, dtype: torch.dtype = torch.int64, skew: int = 1) -> Case:
    def make() -> Inputs:
        ids = (torch.rand(routes, device="cuda") ** skew * experts).to(dtype).clamp(max=experts - 1)
        return ids, torch.full((experts,), routes // experts, dtype=dtype, device="cuda")

    def ours(ids: torch.Tensor, quotas: torch.Tensor) -> object:
        return opwright.prune_gate_by_capacity(ids, quotas, experts, 1)

    shape = f"{routes} {str(dtype).removeprefix('torch.')} routes, {experts} experts"
    return Case("prune_gate_by_capacity", shape + ", skewed" * (skew > 1), make, ours, _peer)


CASES = (
    _prune(1 << 12, 64),
    _prune(1 << 17, 256),
    _prune(1 << 20, 64),
    _prune(1 << 25, 64),
    _prune(1 << 25, 256, skew=8),
    _prune(1 << 25, 128, torch.int32),
)
