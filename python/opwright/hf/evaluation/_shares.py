"""Each quantized layer's share of a model's error, from one backward pass.

Given the same input, a layer and its float twin differ by an error e. Scale each layer's error by
a factor a of its own. Near the float model the loss L is a quadratic form of these factors, so at
a = 1 Euler's theorem gives L = sum over the layers of (dL/da) / 2. Those terms are the shares.
Trying each layer in float would take a pass for each, and be no less noisy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

import opwright
from opwright._printable import printable
from opwright.hf._progress import shown
from opwright.hf.checkpoint._format import is_quantized
from opwright.hf.evaluation._distance import Outputs, chunks_of, log_probabilities
from opwright.hf.evaluation._task import Task

_WINDOW, _TOKENS = 128, 512  # a backward pass holds a window's activations
_MOST_CANCELLING = 3  # the shares' absolute sum, where their plain sum is 1
_RESCALED = (
    "the float model's layers cannot stand in for them: calibration has rescaled them, or they "
    "are of another model"
)


class UnrankableError(Exception):
    """Says why the layers have no shares."""


def twins_of(model: Module, reference: Module) -> dict[str, Module]:
    """The float form of each quantized layer, by its name."""
    floats, vectors = dict(reference.named_modules()), dict(reference.named_parameters())
    for name, vector in model.named_parameters():
        other = vectors.get(name) if vector.ndim == 1 else None
        if other is not None and not torch.allclose(vector, other.to(vector), 0.02, 1e-4):
            raise UnrankableError(_RESCALED)
    names = [name for name, module in model.named_modules() if is_quantized(module)]
    if not names:
        raise UnrankableError("none is quantized")
    if absent := [name for name in names if name not in floats]:
        raise UnrankableError(f"the float model has no `{absent[0]}`")
    return {name: floats[name] for name in names}


def shares_of(
    model: Module, reference: Module, twins: dict[str, Module], task: Task, progress: bool
) -> dict[str, float]:
    """They add up to 1. An error that cancels others has a negative share."""
    windows = task.windows(_WINDOW)
    count = max(_TOKENS // len(windows[0]), 1)
    windows = windows[:: max(len(windows) // count, 1)][:count]  # from all over the text
    slopes: Counter[Any] = Counter()
    for window in shown(windows, "Ranking the layers", "window", progress):
        want = task.run(reference, window)
        try:
            slopes.update(_slopes(model, want, twins, task, window))
        except (RuntimeError, TypeError) as error:  # the figures need no backward pass
            words = printable(" ".join(str(error).split()))
            raise UnrankableError(f"its backward pass fails: {words}") from None
    total = sum(slopes.values())
    if not total * _MOST_CANCELLING > sum(map(abs, slopes.values())):
        raise UnrankableError("their errors are lost in the noise, or " + _RESCALED)
    return {name: slopes[name] / total for name in twins}


def _slopes(
    model: Module, want: Outputs, twins: dict[str, Module], task: Task, window: list[int]
) -> dict[str, float]:
    """dL/da for each layer. The hooks add e times a - 1, which is 0."""
    excess = {name: torch.zeros((), requires_grad=True) for name in twins}
    with ExitStack() as hooks, _frozen(model), torch.enable_grad(), _OurProducts():
        for name, twin in twins.items():
            hook = _scaling_error(twin, excess[name])
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(hook, with_kwargs=True)
            )
        output, gradient = _loss_gradient(want, task.run(model, window))
        slopes = torch.autograd.grad(output, list(excess.values()), gradient, allow_unused=True)
    return {name: float(s) for name, s in zip(twins, slopes, strict=True) if s is not None}


def _scaling_error(twin: Module, excess: Tensor) -> Callable[..., Tensor]:
    def hook(_: Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        with torch.no_grad():
            error: Tensor = output - twin(*args, **kwargs).to(output.dtype)
        return output + excess * error

    return hook


def _loss_gradient(want: Outputs, got: Outputs) -> tuple[Tensor, Tensor]:
    """An output, and the gradient there of 1 - cosine, or else of the KL divergence."""
    if want.embedding is not None and got.embedding is not None:
        loss = 1 - torch.cosine_similarity(want.embedding, got.embedding, 0)
        return loss, torch.ones_like(loss)
    assert want.logits is not None
    assert got.logits is not None
    gradient = torch.empty_like(got.logits)
    for rows in chunks_of(gradient):
        theirs, ours = (log_probabilities(t[rows].detach()) for t in (want.logits, got.logits))
        gradient[rows] = ours.exp() - theirs.exp()
    return got.logits, gradient


class _OurProducts(TorchFunctionMode):
    """With gradients, layers that stay float run PyTorch's products. In 16 bits those are so slow
    on many CPUs that a head would take longer than all the rest."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            input, weight = args[:2]
            if weight.ndim == 2 and weight.dtype == input.dtype and weight.itemsize == 2:
                return opwright.linear(*args)
        return function(*args, **kwargs or {})


@contextmanager
def _frozen(model: Module) -> Iterator[None]:
    """Or the backward pass would also compute the gradients of the float weights."""
    with ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield
