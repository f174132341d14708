from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist

import opwright
from opwright._exchange import Exchange, joining, swap

_Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_STATISTICS = "balance_loss", "z_loss", "dropped_routes", "expert_count"


class MoE(torch.nn.Module):
    """A router and its gated experts, in place of a feed-forward block: [..., H] to [..., H].

    The routing arguments are those of `moe_gate` and `moe_drop_routes`. With a `capacity_factor`,
    an expert keeps at most `capacity(tokens)` routes. `renormalize` then scales a token's remaining
    weights to a sum of `scale`. A token that keeps no route gives zeros; the residual connection is
    the caller's.

    Each call leaves these on the layer:

        balance_loss, z_loss    scalars with gradients, to be weighted and added to the loss
        dropped_routes          how many routes were dropped
        expert_count            the routes to each expert before dropping

    Parameters have the names that transformers gives them: `gate.weight`, `experts.gate_up_proj`,
    `experts.down_proj`, and with `selection_bias` the buffer `gate.e_score_correction_bias`.

    With a process `group`, rank w holds the w-th share of the experts and passes its own tokens.
    The results are those of one process on the tokens of all ranks in order. `expert_count` covers
    all ranks; the other three, and the gradient of `gate.weight`, are this rank's part of a sum.
    """

    balance_loss: torch.Tensor | None
    z_loss: torch.Tensor | None
    dropped_routes: torch.Tensor | None
    expert_count: torch.Tensor | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int = 2,
        *,
        capacity_factor: float | None = None,
        min_capacity: int = 0,
        drop_policy: Literal["position", "choice", "weight"] = "position",
        renormalize: bool = False,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        group_top_k: int = 1,
        activation: _Activation = "silu",
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.capacity_factor, self.min_capacity = capacity_factor, min_capacity
        self.drop_policy, self.renormalize = drop_policy, renormalize
        self.scoring, self.normalize, self.scale = scoring, normalize, scale
        self.num_groups, self.top_groups, self.group_top_k = num_groups, top_groups, group_top_k
        self._ranks = None if group is None else _Ranks(group)
        self._check(intermediate_size)
        self.gate = torch.nn.Linear(hidden_size, num_experts, False, device, dtype)
        bias = torch.zeros(num_experts, dtype=torch.float32, device=device)
        self.gate.register_buffer("e_score_correction_bias", bias if selection_bias else None)
        held = self._ranks.share(num_experts) if self._ranks else range(num_experts)
        self.experts = _Experts(
            hidden_size, intermediate_size, num_experts, held, activation, device, dtype
        )
        self.__dict__.update(dict.fromkeys(_STATISTICS))

    def _check(self, intermediate_size: int) -> None:
        """The ops judge the routing arguments, on no tokens."""
        for name, value, least in (
            ("hidden_size", self.hidden_size, 1),
            ("intermediate_size", intermediate_size, 1),
            ("num_experts", self.num_experts, 1),
            ("min_capacity", self.min_capacity, 0),
        ):
            if not isinstance(value, int) or value < least:
                raise ValueError(
                    f"MoE: `{name}` must be an integer of at least {least}, got {value!r}"
                )
        routes = self._choose(_no_rows(self.num_experts), None)
        opwright.moe_drop_routes(*routes, self.num_experts, 0, self.drop_policy)

    @property
    def capacity_factor(self) -> float | None:
        """It may change between calls, as from training to evaluation."""
        return self._factor

    @capacity_factor.setter
    def capacity_factor(self, factor: float | None) -> None:
        if factor is not None and not 0 < factor < math.inf:
            raise ValueError(f"MoE: `capacity_factor` must be positive or None, got {factor}")
        self._factor = factor
        self._ratio = None if factor is None else Fraction(str(factor)).as_integer_ratio()

    def capacity(self, tokens: int) -> int | None:
        """max(min_capacity, ceil(tokens * top_k / num_experts * capacity_factor)), or None.

        The factor counts as the decimal that it prints as, so 50 * 1.1 is 55.
        """
        if self._ratio is None:
            return None
        above, below = self._ratio
        return max(self.min_capacity, -(-tokens * self.top_k * above // (self.num_experts * below)))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if hidden_states.ndim == 0 or hidden_states.shape[-1] != self.hidden_size:
            raise ValueError(
                f"MoE: the input must be [..., {self.hidden_size}], got {list(hidden_states.shape)}"
            )
        x = hidden_states.reshape(-1, self.hidden_size)
        logits = self.gate(x)
        bias = cast("torch.Tensor | None", self.gate.e_score_correction_bias)
        index, weights = self._choose(logits, bias)
        counts, tokens = opwright.number_count(index, self.num_experts), x.shape[0]
        if self._ranks:
            x = x.to(logits.dtype)  # under autocast, before it travels
            pool = self._ranks.pool(self.experts, x, counts)
            counts, tokens = pool.counts, pool.tokens
        index, weights = self._drop(index, weights, tokens)
        self.balance_loss, self.z_loss = opwright.moe_router_loss(logits, counts)
        self.dropped_routes, self.expert_count = (index < 0).sum(), counts
        if self._ranks:
            share = x.shape[0] / max(tokens, 1)
            self.balance_loss, self.z_loss = self.balance_loss * share, self.z_loss * share
            out: torch.Tensor = self._ranks.run(self.experts, x, index, weights, pool)
        else:
            out = self.experts(x, index, weights)
        return out.view(hidden_states.shape)

    def _choose(
        self, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return opwright.moe_gate(
            logits,
            self.top_k,
            bias=bias,
            scoring=self.scoring,
            normalize=self.normalize,
            scale=self.scale,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_top_k=self.group_top_k,
        )

    def _drop(
        self, index: torch.Tensor, weights: torch.Tensor, tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        limit = self.capacity(tokens)
        if limit is None and not self.renormalize:
            return index, weights
        # A token takes an expert at most once, so a capacity of `tokens` drops nothing.
        capacity = tokens if limit is None else min(limit, tokens)
        if limit is not None and self._ranks:
            index = self._ranks.prune(index, weights, self.num_experts, capacity, self.drop_policy)
        index, weights = opwright.moe_drop_routes(
            index, weights, self.num_experts, capacity, self.drop_policy, self.renormalize
        )
        return index, weights * self.scale if self.renormalize else weights

    def extra_repr(self) -> str:
        text = f"top_k={self.top_k}, scoring={self.scoring!r}"
        if self.capacity_factor is not None:
            text += f", capacity_factor={self.capacity_factor}, drop_policy={self.drop_policy!r}"
        return text

    def __getstate__(self) -> dict[str, Any]:
        """The losses belong to a graph, which can be neither copied nor pickled."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, **dict.fromkeys(_STATISTICS)}


def _no_rows(width: int) -> torch.Tensor:
    return torch.empty(0, width, dtype=torch.float32, device="cpu")


class _Experts(torch.nn.Module):
    """The experts with the global ids in `held`."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        held: range,
        activation: _Activation,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.num_experts, self.held, self.activation = num_experts, held, activation
        nothing = _no_rows(0)
        opwright.moe_experts(
            nothing, nothing.long(), nothing, nothing[None], nothing[None], activation=activation
        )
        up = torch.empty(len(held), 2 * intermediate_size, hidden_size, device=device, dtype=dtype)
        self.gate_up_proj = torch.nn.Parameter(up)
        self.down_proj = torch.nn.Parameter(up.new_empty(len(held), hidden_size, intermediate_size))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As torch.nn.Linear, with a seed per expert, so that sharding changes no weight."""
        seeds = torch.randint(1 << 62, (self.num_experts,), device="cpu").tolist()
        for at, expert in enumerate(() if self.down_proj.is_meta else self.held):
            generator = torch.Generator(self.down_proj.device).manual_seed(seeds[expert])
            for weight in self.gate_up_proj[at], self.down_proj[at]:
                bound = weight.shape[1] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)

    def forward(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return opwright.moe_experts(
            x, index, weights, self.gate_up_proj, self.down_proj, activation=self.activation
        )

    def extra_repr(self) -> str:
        held = f"{self.held.start} to {self.held.stop - 1} of {self.num_experts}"
        return f"{held}, intermediate_size={self.down_proj.shape[2]}, {self.activation}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A shard also takes its part of the state of all experts."""
        state = dict(state_dict)
        is_shard = len(self.held) < self.num_experts
        for key in (prefix + name for name in self._parameters):
            if is_shard and getattr(state.get(key), "shape", ())[:1] == (self.num_experts,):
                state[key] = state[key][self.held.start : self.held.stop].clone()
        super()._load_from_state_dict(state, prefix, *rest)


class _Pool(NamedTuple):
    """What all ranks bring to one call."""

    counts: torch.Tensor
    tokens: int
    any_x_needs_grad: bool
    any_experts_need_grad: bool


class _Ranks:
    """The steps of the layer that involve the other ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"MoE: `group` must be a process group of this rank, got {group!r}")
        self.group, self.count = group, group.size()

    def __deepcopy__(self, memo: object) -> _Ranks:
        return self

    def share(self, experts: int) -> range:
        if experts % self.count:
            raise ValueError(f"MoE: {experts} experts cannot be shared among {self.count} ranks")
        size = experts // self.count
        return range(self.group.rank() * size, (self.group.rank() + 1) * size)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pool(self, experts: _Experts, x: torch.Tensor, counts: torch.Tensor) -> _Pool:
        """Rows travel as bytes, so all ranks raise unless they agree on the dtype."""
        learns = any(parameter.requires_grad for parameter in experts.parameters())
        mine = [len(x), x.requires_grad, learns, *(x.dtype == dtype for dtype in _DTYPES)]
        sums = torch.cat([counts, torch.tensor(mine)])
        dist.all_reduce(sums, group=self.group)
        tokens, needing, learning, *users = sums[len(counts) :].tolist()
        if self.count not in users:
            used = " and ".join(str(dtype) for dtype, n in zip(_DTYPES, users, strict=True) if n)
            raise ValueError(f"MoE: all ranks must compute in one dtype, got {used}")
        return _Pool(sums[: len(counts)], tokens, needing > 0, learning > 0)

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
        experts: _Experts,
        x: torch.Tensor,
        index: torch.Tensor,
        weights: torch.Tensor,
        pool: _Pool,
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
