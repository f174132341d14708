"""What an error in a weight costs: the mean square of the input that it multiplies.

With independent errors e, a layer's output is off by sum e^2 mean(x^2) in the square. That is the
sum which `quantize_groups` makes least.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf._progress import shown
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import fixed_randn
from opwright.hf.quantize import _calibration, _roles
from opwright.hf.quantize._convert import matrices_of

# For each layer by name, a tensor for each of its `matrices_of`: [inputs], or [experts, inputs].
Importance = dict[str, list[Tensor]]

# An input that a few tokens left idle may matter to others. So each gets this many more tokens, on
# which it is as large as the median input.
_PRIOR_TOKENS = 16


class _Squares:
    """The inputs of one matrix, or of a stack."""

    def __init__(self, weight: Tensor) -> None:
        matrices = len(weight) if weight.ndim == 3 else 1
        self.shape = *weight.shape[:-2], weight.shape[-1]
        self.sums = torch.zeros(matrices, weight.shape[-1], dtype=torch.float64, device="cpu")
        self.tokens = self.sums.new_zeros(matrices, 1)

    def add(self, rows: Tensor, matrix: int = 0) -> None:
        self.sums[matrix] += rows.double().nan_to_num(0, 0, 0).square().sum(0)
        self.tokens[matrix] += len(rows)

    def importance(self) -> Tensor:
        typical = self.sums.median(1, keepdim=True).values / self.tokens.clamp(min=1)
        sums = self.sums + _PRIOR_TOKENS * typical
        return (sums / sums.amax(1, keepdim=True)).nan_to_num(1).float().view(self.shape)


def _watch_linear(squares: list[_Squares], _: Any, args: Any, kwargs: Any) -> None:
    x = next(iter((*args, *kwargs.values())))
    squares[0].add(x.reshape(-1, x.shape[-1]))


def _watch_experts(squares: list[_Squares], module: Any, args: Any, kwargs: Any) -> None:
    """The kernel keeps the input of the second matrix to itself, so that is computed again."""
    routes = dict(zip(("hidden_states", "top_k_index"), args, strict=False)) | kwargs
    first = matrices_of(module)[0]
    x = routes["hidden_states"].to(first.dtype)
    rows, offsets, *_ = opwright.moe_permute(x, routes["top_k_index"], len(first))
    hidden = _experts.first_half(module, rows, offsets)
    for expert, (start, end) in enumerate(offsets.unfold(0, 2, 1).tolist()):
        squares[0].add(rows[start:end], expert)
        squares[1].add(hidden[start:end], expert)


def measure(
    model: torch.nn.Module, names: list[str], batches: list[_calibration.Batch], progress: bool
) -> tuple[Importance, str]:
    """For those of the linear layers and experts that run, and a report. It changes nothing."""
    seen = _calibration.describe(batches)
    layers = {name: model.get_submodule(name) for name in names}
    with _calibration.evaluating(model), ExitStack() as hooks:
        squares = {name: list(map(_Squares, matrices_of(layers[name]))) for name in names}
        for batch in batches:
            _calibration.add_decoder_inputs(model, batch)
        for name, layer in layers.items():
            watch = _watch_experts if isinstance(layer, _experts.Experts) else _watch_linear
            hook = partial(watch, squares[name])
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in shown(batches, "Calibrating", "batch", progress):
            batch.run(model)
    ran = {name: own for name, own in squares.items() if own[0].tokens.any()}
    report = f"{seen}; measured the inputs of {len(ran)} of {len(names)} layers"
    if idle := sum(int((own[0].tokens == 0).sum()) for own in ran.values()):
        report += f"; no token reached {idle} of the experts"
    return {name: [one.importance() for one in own] for name, own in ran.items()}, report


def guess_for_head(model: torch.nn.Module, name: str) -> Tensor | None:
    """The squared gain of the last norm. That alone makes some heads accurate in 8 bits: a few of
    GPT-2's channels are a hundred times the others."""
    inputs = matrices_of(model.get_submodule(name))[0].shape[1:]
    for norm in reversed(list(_roles.owner_of(model, name).modules())):
        weight = getattr(norm, "weight", None) if "norm" in type(norm).__name__.lower() else None
        if isinstance(weight, Tensor) and weight.shape == inputs:
            return (weight.detach().float() + int(_adds_one(norm))).square().nan_to_num(0)
    return None


def _adds_one(norm: Any) -> bool:
    """Whether it multiplies by 1 + weight, as Gemma's does. Others give zero for zero weights."""
    own = torch_private.parameters_of(norm).items()
    zeros = {name: t if t is None else torch.zeros(t.shape, device="cpu") for name, t in own}
    with suppress(Exception):  # unknown code may fail in any way
        twin = copy.copy(norm)
        vars(twin).update(torch_private.as_attributes(parameters=zeros))
        return bool(type(norm).forward(twin, fixed_randn(1, 1, len(norm.weight))).any())
    return False
