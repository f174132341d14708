from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Literal

import torch
import torch.distributed as dist

import opwright
from opwright.nn._loading import refuse_codes
from opwright.nn._moe_ranks import Ranks
from opwright.nn._moe_statistics import KeepsStatistics, MoEOutput
from opwright.nn._moe_weights import Activation, Experts, Router, no_rows

_Experts = Experts  # the name by which older pickles know it
_NO_LIMIT = 2**63 - 1


class MoE(KeepsStatistics):
    """A router and its gated experts, in place of a feed-forward block: [..., H] to [..., H].

    The routing arguments are those of `moe_gate` and `moe_drop_routes`. With a `capacity_factor`,
    an expert keeps at most `capacity(tokens)` routes. `renormalize` then scales a token's remaining
    weights to a sum of `scale`. A token that keeps no route gives zeros; the residual connection is
    the caller's. Routing is in float32, whatever the dtype.

    `normalize` is on by default unless `top_k` is 1, where it would make every weight a constant
    and leave the router no gradient from the output.

    Each call leaves these on the layer:

        balance_loss, z_loss    scalars with gradients, to be weighted and added to the loss
        dropped_routes          how many routes were dropped
        expert_count            the routes to each expert before dropping

    Parameters have the names that transformers gives them: `gate.weight`, `experts.gate_up_proj`,
    `experts.down_proj`, and with `selection_bias` the buffer `gate.e_score_correction_bias`.

    With a process `group`, rank w holds the w-th share of the experts and passes its own tokens.
    The results are those of one process on the tokens of all ranks in order. `expert_count` covers
    all ranks; the other three, and the gradient of `gate.weight`, are this rank's part of a sum.
    DistributedDataParallel averages all gradients, and leaves each rank its experts. A state dict
    holds them as DTensors.
    """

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
        scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax",
        normalize: bool | None = None,
        scale: float = 1.0,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        group_top_k: int = 1,
        activation: Activation = "silu",
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.capacity_factor, self.min_capacity = capacity_factor, min_capacity
        self.drop_policy, self.renormalize = drop_policy, renormalize
        self.scoring, self.scale = scoring, scale
        self.normalize = top_k != 1 if normalize is None else normalize
        self.num_groups, self.top_groups, self.group_top_k = num_groups, top_groups, group_top_k
        self._ranks = None if group is None else Ranks(group)
        self._check(intermediate_size)
        self.gate = Router(hidden_size, num_experts, selection_bias, device, dtype)
        self.experts = Experts(
            hidden_size, intermediate_size, num_experts, group, activation, device, dtype
        )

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
        routes = self._choose(no_rows(self.num_experts), None)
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
        return _capacity(tokens * self.top_k, self.num_experts, self._ratio, self.min_capacity)

    def forward(
        self,
        hidden_states: torch.Tensor,
        mask: torch.Tensor | None = None,
        return_statistics: bool = False,
    ) -> torch.Tensor | MoEOutput:
        """From [..., H] to the same shape.

        Args:
            mask: [...], false or 0 for padding, like an attention mask. Padding gives zeros, and
                the rest is as if it were not there.
            return_statistics: Returns the losses and counts in a `MoEOutput`, instead of leaving
                them on the layer. Checkpointing needs this if it is reentrant or compiled.
        """
        self._check_inputs(hidden_states, mask)
        x = hidden_states.reshape(-1, self.hidden_size)
        if mask is None:
            out, *statistics = self._run(x, False)
        else:
            rows = mask.flatten().nonzero()[:, 0]
            out, *statistics = self._run(x.index_select(0, rows), True)
            out = out.new_zeros(x.shape).index_copy_(0, rows, out)
        result = MoEOutput(out.view(hidden_states.shape), *statistics)
        if return_statistics:
            return result
        self._keep(result)
        return result.output

    def _check_inputs(self, hidden_states: torch.Tensor, mask: torch.Tensor | None) -> None:
        if hidden_states.ndim == 0 or hidden_states.shape[-1] != self.hidden_size:
            raise ValueError(
                f"MoE: the input must be [..., {self.hidden_size}], got {list(hidden_states.shape)}"
            )
        if mask is None:
            return
        # A float mask may be an additive one, in which 0 marks the tokens that count.
        if not isinstance(mask, torch.Tensor) or mask.is_floating_point():
            kind = mask.dtype if isinstance(mask, torch.Tensor) else type(mask).__name__
            raise TypeError(f"MoE: `mask` must be a tensor of bools or integers, got {kind}")
        if mask.shape != hidden_states.shape[:-1]:
            raise ValueError(
                f"MoE: `mask` must be {list(hidden_states.shape[:-1])}, got {list(mask.shape)}"
            )

    def _run(self, x: torch.Tensor, is_masked: bool) -> MoEOutput:
        logits = self.gate(x)
        index, weights = self._choose(logits, self.gate.e_score_correction_bias)
        counts, tokens = opwright.number_count(index, self.num_experts), x.shape[0]
        if self._ranks:
            if torch.is_autocast_enabled("cpu"):
                x = x.to(torch.get_autocast_dtype("cpu"))  # before it travels
            pool = self._ranks.pool(self.gate.weight, self.experts, x, counts)
            counts, tokens = pool.counts, pool.tokens
        index, weights = self._drop(index, weights, tokens, is_masked)
        balance_loss, z_loss = opwright.moe_router_loss(logits, counts)
        if self._ranks:
            share = x.shape[0] / max(tokens, 1)
            balance_loss, z_loss = balance_loss * share, z_loss * share
            out = self._ranks.run(self.experts, x, index, weights, pool)
        else:
            out = self.experts(x, index, weights)
        return MoEOutput(out, balance_loss, z_loss, (index < 0).sum(), counts)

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
        self, index: torch.Tensor, weights: torch.Tensor, tokens: int, is_masked: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._ratio is None and not self.renormalize:
            return index, weights
        experts, policy, capacity = self.num_experts, self.drop_policy, _NO_LIMIT
        if self._ratio is not None and is_masked and not self._ranks:
            rule = f"{self._ratio[0]}/{self._ratio[1]}", self.min_capacity, policy
            index = _within_capacity(index, weights.detach(), experts, *rule)
        elif (limit := self.capacity(tokens)) is not None:
            capacity = min(limit, tokens)  # a token takes an expert at most once
            if self._ranks:
                index = self._ranks.prune(index, weights, experts, capacity, policy)
        index, weights = opwright.moe_drop_routes(
            index, weights, experts, capacity, policy, self.renormalize
        )
        return index, weights * self.scale if self.renormalize else weights

    def extra_repr(self) -> str:
        text = f"top_k={self.top_k}, scoring={self.scoring!r}"
        if self.capacity_factor is not None:
            text += f", capacity_factor={self.capacity_factor}, drop_policy={self.drop_policy!r}"
        return text

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Another rank's experts are refused before the router changes."""
        refuse_codes(self, state_dict, prefix)
        if isinstance(self.experts, Experts):
            self.experts.take_share(state_dict, prefix + "experts.")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if type(self.gate) is torch.nn.Linear:  # as in older pickles
            self.gate.__class__ = Router


def _capacity(routes: int, experts: int, factor: tuple[int, int], least: int) -> int:
    return max(least, -(-routes * factor[0] // (experts * factor[1])))


@torch.library.custom_op("opwright::_within_capacity", mutates_args=())
def _within_capacity(
    index: torch.Tensor, weights: torch.Tensor, experts: int, factor: str, least: int, policy: str
) -> torch.Tensor:
    """The routes that stay. An op, since a compiler cannot know how many tokens a mask leaves."""
    limit = _capacity(index.numel(), experts, Fraction(factor).as_integer_ratio(), least)
    return opwright.moe_drop_routes(index, weights, experts, min(limit, len(index)), policy)[0]  # type: ignore[call-overload,no-any-return]


_within_capacity.register_fake(lambda index, *_: torch.empty_like(index))
