"""DeepSeek-V4's routers. Both return logits, weights and experts, and transformers' hooks record
the first."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright._torch import private as torch_private
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._linear import ours_is_faster
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    results_match,
)

_Routes = tuple[Tensor, Tensor, Tensor]


def _route(
    router: Any, scoring: Any, hidden_states: Tensor, input_ids: Tensor | None = None
) -> _Routes:
    x, weight = hidden_states.reshape(-1, router.hidden_dim), router.weight
    logits = (opwright.linear if ours_is_faster(x, weight) else functional.linear)(x, weight)
    choice: dict[str, Any] = (
        {"bias": router.e_score_correction_bias}
        if input_ids is None
        else {"expert_ids": router.tid2eid, "token_ids": input_ids.reshape(-1)}
    )
    scale = router.routed_scaling_factor
    index, weights = opwright.moe_gate(
        logits, router.top_k, scoring=scoring, normalize=True, scale=scale, **choice
    )
    return logits, weights.to(logits.dtype), index


def _by_expert(routes: _Routes) -> tuple[Tensor, Tensor]:
    """transformers gives a token's experts in no particular order."""
    logits, weights, index = routes
    return logits, torch.zeros_like(logits).scatter_add(1, index, weights)


def _recognise(router: Any, buffers: dict[str, Tensor], *token_ids: Tensor) -> dict[str, Any]:
    """Compares each scoring with a copy of the router that has random weights and these buffers."""
    own = [name for name, _ in (*router.named_parameters(), *router.named_buffers())]
    if own == ["weight", *buffers]:
        experts, width = router.weight.shape
        twin, x = copy.copy(router), fixed_randn(2, 4, width)
        weight = fixed_randn(experts, width) * 2 / width**0.5
        vars(twin).update(
            torch_private.as_attributes(parameters={"weight": weight}, buffers=buffers)
        )
        for scoring in ("sqrtsoftplus", "sigmoid"):
            if results_match(
                partial(lambda s: _by_expert(_route(twin, s, x, *token_ids)), scoring),
                lambda: _by_expert(twin.forward(x, *token_ids)),
            ):
                return {"scoring": scoring}
    raise UnrecognisedError("it is no router that we know")


class TopKRouter(Replacement, kind="top_k_router"):
    label = "router"
    weight: Tensor
    e_score_correction_bias: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return type(module).__name__ == "DeepseekV4TopKRouter"

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        return _recognise(module, {"e_score_correction_bias": fixed_randn(module.num_experts) / 3})

    def forward(self, hidden_states: Tensor) -> Any:
        tensors = hidden_states, self.weight, self.e_score_correction_bias
        if can_run(*tensors) and not is_transformed():
            return _route(self, self._opwright["scoring"], hidden_states)
        return self._original.forward(self, hidden_states)


class HashRouter(Replacement, kind="hash_router"):
    label = "hash router"
    weight: Tensor
    tid2eid: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return type(module).__name__ == "DeepseekV4HashRouter"

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        table = (100 * fixed_randn(5, module.top_k)).long() % module.num_experts
        token_ids = torch.arange(8, device="cpu").view(2, 4) * 3 % len(table)
        return _recognise(module, {"tid2eid": table}, token_ids)

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None) -> Any:
        ids = self.tid2eid, input_ids
        has_ids = all(it is not None and it.dtype in (torch.int32, torch.int64) for it in ids)
        if has_ids and can_run(hidden_states, self.weight) and not is_transformed():
            return _route(self, self._opwright["scoring"], hidden_states, input_ids)
        return self._original.forward(self, hidden_states, input_ids)
