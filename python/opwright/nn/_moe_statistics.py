"""The losses and counts that a call of `MoE` leaves on the layer."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch

from opwright._torch import private, recomputation


class MoEOutput(NamedTuple):
    """What `MoE` gives with `return_statistics=True`."""

    output: torch.Tensor
    balance_loss: torch.Tensor
    z_loss: torch.Tensor
    dropped_routes: torch.Tensor
    expert_count: torch.Tensor


def _statistic(name: str) -> property:
    def read(layer: KeepsStatistics) -> torch.Tensor | None:
        value: torch.Tensor | None = layer._statistics.get(name)
        if value is None or not (value.is_floating_point() and torch.is_grad_enabled()):
            return value
        if layer._statistics.get("is_reentrant"):
            value = _WithoutGraph.apply(value.detach().requires_grad_(), name)
        return value

    def write(layer: KeepsStatistics, value: torch.Tensor | None) -> None:
        layer._statistics = layer._statistics | {name: value}

    return property(read, write)


class KeepsStatistics(torch.nn.Module):
    balance_loss = _statistic("balance_loss")
    z_loss = _statistic("z_loss")
    dropped_routes = _statistic("dropped_routes")
    expert_count = _statistic("expert_count")

    def __init__(self) -> None:
        super().__init__()
        self._statistics: dict[str, Any] = {}
        self._of_last_call = self._statistics

    def _keep(self, result: MoEOutput) -> None:
        """Those of a recomputed call show until the backward pass ends, for its caller to read."""
        statistics: dict[str, Any] = {name: getattr(result, name) for name in MoEOutput._fields[1:]}
        self._statistics = statistics | {"is_reentrant": recomputation.is_reentrant(result.z_loss)}
        if torch.compiler.is_compiling() or not recomputation.is_in_backward():
            self._of_last_call = self._statistics
        else:
            private.after_backward(self._show_last_call)

    def _show_last_call(self) -> None:
        self._statistics = self._of_last_call

    def __getstate__(self) -> dict[str, Any]:
        """The losses belong to a graph, which can be neither copied nor pickled."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: state[name] for name in state if name not in ("_statistics", "_of_last_call")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_statistics": {}, "_of_last_call": {}})  # type: ignore[no-untyped-call]


class _WithoutGraph(torch.autograd.Function):
    """A loss that can be logged, but raises where it would silently train nothing."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, name: str) -> torch.Tensor:
        ctx.loss_name = name
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"MoE: `{ctx.loss_name}` has no gradient, since checkpointing with use_reentrant=True "
            "keeps no graph; pass return_statistics=True and return it from the checkpointed "
            "function, or set use_reentrant=False"
        )
