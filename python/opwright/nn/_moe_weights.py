"""The two modules that hold the weights of `MoE`."""

from __future__ import annotations

import copy
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn import functional

import opwright
from opwright._torch import private
from opwright.nn import _moe_ddp, _moe_shards
from opwright.nn._float32 import KeepsFloat32

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class Router(KeepsFloat32, torch.nn.Linear):
    """Gives logits in float32: in 16 bits, those of many experts tie or change places."""

    e_score_correction_bias: torch.Tensor | None
    _float32 = ("e_score_correction_bias",)

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        selection_bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(hidden_size, num_experts, False, device, dtype)
        bias = torch.zeros(num_experts, dtype=torch.float32, device=device)
        self.register_buffer("e_score_correction_bias", bias if selection_bias else None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for bias in self.buffers(recurse=False):
            bias.zero_()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            return functional.linear(input.float(), self.weight.float())


def no_rows(width: int) -> torch.Tensor:
    return torch.empty(0, width, dtype=torch.float32, device="cpu")


class Experts(torch.nn.Module):
    """The experts with the global ids in `held`: all, or as a shard one rank's share."""

    group: dist.ProcessGroup | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        group: dist.ProcessGroup | None,
        activation: Activation,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        held = range(num_experts) if group is None else _moe_shards.share(num_experts, group)
        self.num_experts, self.held, self.activation = num_experts, held, activation
        nothing = no_rows(0)
        opwright.moe_experts(
            nothing, nothing.long(), nothing, nothing[None], nothing[None], activation=activation
        )
        up = torch.empty(len(held), 2 * intermediate_size, hidden_size, device=device, dtype=dtype)
        self.gate_up_proj = torch.nn.Parameter(up)
        self.down_proj = torch.nn.Parameter(up.new_empty(len(held), hidden_size, intermediate_size))
        self.reset_parameters()
        if len(held) < num_experts:
            self.group = group
            self._register_shard()

    def _register_shard(self) -> None:
        _moe_shards.register(self)
        _moe_ddp.install()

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
        matrices: list[torch.Tensor] = [self.gate_up_proj, self.down_proj]
        if self.group is not None:
            matrices = _moe_ddp.averaging(self, matrices)
        return opwright.moe_experts(x, index, weights, *matrices, activation=self.activation)

    def extra_repr(self) -> str:
        held = f"{self.held.start} to {self.held.stop - 1} of {self.num_experts}"
        return f"{held}, intermediate_size={self.down_proj.shape[2]}, {self.activation}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Experts:
        """A copy of a shard is a shard of the same group."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.group)] = self.group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        if twin.group is not None:
            twin._register_shard()
        return twin

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.group is not None and not keep_vars:
            for key in (prefix + name for name in private.parameters_of(self)):
                destination[key] = _moe_shards.as_sharded(destination[key], self.group)

    def take_share(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Cuts this module's entries down to the experts that it holds, or raises."""
        for key in (prefix + name for name in private.parameters_of(self)):
            if isinstance(state_dict.get(key), torch.Tensor):
                state_dict[key] = _moe_shards.own_part(state_dict[key], self, key)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.take_share(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)
