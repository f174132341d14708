"""Experts that no one kernel can run, such as those whose matrices differ in their schemes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import UnrecognisedError


class SeparateExperts(torch.nn.ModuleList):
    """Each expert is a `ModuleDict` of linear layers: the gate if there is one, up, and down."""

    activate: Callable[[Tensor], Tensor]

    @classmethod
    def replacing(
        cls, module: Any, experts: Iterable[dict[str, torch.nn.Module]]
    ) -> SeparateExperts:
        """`module` gives up its weights, and lives on as the activation."""
        _experts.Experts.recognise(module)
        names = _experts.weight_names(module)
        if module.state_dict().keys() - names or getattr(module, "has_post_expert_norm", False):
            raise UnrecognisedError("it has more than its matrices")
        new = cls(map(torch.nn.ModuleDict, experts))
        new.activate = functools.partial(_experts.activate, module)
        for name in names:
            delattr(module, name)
        return new

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        rows, offsets, _, row_of_route = opwright.moe_permute(hidden_states, top_k_index, len(self))
        results, bounds = [], offsets.tolist()
        for expert, (start, end) in zip(self, itertools.pairwise(bounds), strict=True):
            if start < end:
                *first, down = expert.children()
                projected = torch.cat([layer(rows[start:end]) for layer in first], -1)
                results.append(down(self.activate(projected)).to(rows.dtype))
        results.append(rows[bounds[-1] :])  # of routes to no expert, which are not read
        return opwright.moe_unpermute(torch.cat(results), row_of_route, top_k_weights)
