"""A call of `MoE` whose experts are spread over the ranks of a process group."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist

import opwright
from opwright._exchange import Exchange, joining, swap
from opwright._torch import private
from opwright.nn._moe_weights import Experts

_DTYPES = torch.float32, torch.bfloat16, torch.float16
# How far a row sum of the router may differ between ranks, in units of the row's norm. Rounding
# stays far below it, even after a long training on unlike CPUs.
_ROUTER_TOLERANCE = 1e-3


class Pool(NamedTuple):
    """What all ranks bring to one call."""

    counts: torch.Tensor
    tokens: int
    any_x_needs_grad: bool
    any_experts_need_grad: bool


class Ranks:
    """The steps of the layer that involve the other ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"MoE: `group` must be a process group of this rank, got {group!r}")
        self.group, self.count = group, group.size()

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pool(
        self, router: torch.Tensor, experts: Experts, x: torch.Tensor, counts: torch.Tensor
    ) -> Pool:
        """All ranks raise unless they have one router, and one dtype: rows travel as bytes."""
        if private.is_managed_by_fsdp(experts):
            raise RuntimeError(
                "MoE: FSDP takes the experts of all ranks for one tensor, so it must ignore those "
                "of a layer with a `group`"
            )
        learns = any(parameter.requires_grad for parameter in experts.parameters())
        facts = [len(x), x.requires_grad, learns, *(x.dtype == dtype for dtype in _DTYPES)]
        rows = router.detach().float()
        parts = torch.tensor(facts), counts, rows.sum(1), rows.norm(dim=1)
        mine = torch.cat([part.double() for part in parts])
        told = swap(mine.expand(self.count, -1), self.group)
        all_facts, all_counts, sums, norms = told.split([len(part) for part in parts], 1)
        tokens, needing, learning, *users = all_facts.sum(0).long().tolist()
        if self.count not in users:
            used = " and ".join(str(dtype) for dtype, n in zip(_DTYPES, users, strict=True) if n)
            raise ValueError(f"MoE: all ranks must compute in one dtype, got {used}")
        if ((sums - sums[0]).abs() > _ROUTER_TOLERANCE * norms[0]).any():
            raise RuntimeError(
                "MoE: `gate.weight` differs between the ranks. They must start alike, add up its "
                "gradient, and clip by one norm, as opwright.distributed.clip_grad_norm_ does"
            )
        return Pool(all_counts.sum(0).long(), tokens, needing > 0, learning > 0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prune(
        self, index: torch.Tensor, weights: torch.Tensor, experts: int, capacity: int, policy: str
    ) -> torch.Tensor:
        """The routes that stay when the tokens of all ranks compete."""
        held = experts // self.count
        if policy == "weight":
            return self._prune_by_weight(index, weights.detach(), experts, capacity)
        # Under `choice`, each choice of each rank is a sender of its own, with quotas of its own.
        rounds = index.shape[1] if policy == "choice" else 1
        queues = index + torch.arange(rounds) * experts
        wishes = opwright.number_count(queues, rounds * experts).view(rounds, self.count, held)
        requests = swap(wishes.transpose(0, 1), self.group).transpose(0, 1)
        grants = opwright.limit_by_capacity(
            requests, torch.full((held,), capacity), rounds * self.count
        )
        quotas = swap(grants.transpose(0, 1), self.group).transpose(0, 1)
        kept = opwright.prune_gate_by_capacity(queues, quotas, held, rounds * self.count)
        return index.masked_fill(kept < 0, -1)

    def _prune_by_weight(
        self, index: torch.Tensor, weights: torch.Tensor, experts: int, capacity: int
    ) -> torch.Tensor:
        """The weights travel to their experts' ranks, and the verdicts come back."""
        rows, offsets, _, row_of_route = opwright.moe_permute(
            weights.reshape(-1, 1), index.reshape(-1, 1), experts
        )
        exchange = self._exchange(offsets)
        kept, _ = opwright.moe_drop_routes(
            exchange.experts[:, None], exchange.scatter(rows), experts, capacity, "weight"
        )
        return index.masked_fill(exchange.gather(kept < 0)[row_of_route].view(index.shape), -1)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self,
        experts: Experts,
        x: torch.Tensor,
        index: torch.Tensor,
        weights: torch.Tensor,
        pool: Pool,
    ) -> torch.Tensor:
        rows, offsets, _, row_of_route = opwright.moe_permute(x, index, experts.num_experts)
        exchange = self._exchange(offsets)
        arrived = exchange.scatter(joining(rows[: int(offsets[-1])], pool.any_x_needs_grad))
        results = experts(arrived, exchange.experts[:, None], weights.new_ones(len(arrived), 1))
        returned = exchange.gather(joining(results, pool.any_experts_need_grad))
        return opwright.moe_unpermute(returned, row_of_route, weights)

    def _exchange(self, offsets: torch.Tensor) -> Exchange:
        local_count = offsets.diff().view(self.count, -1)
        return Exchange(local_count, swap(local_count, self.group), self.group)
