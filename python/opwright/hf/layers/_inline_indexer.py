"""The indexers of DeepSeek-V3.2, GLM, Qwen4 and their kin, which score inside their `forward`.

That runs unchanged, but its first product gives a stand-in for the tensor [B, S, H, n]. Each step
of the lightning indexer's formula is only noted, and the choice at the end calls our op. Any other
step gets the real tensor, from the model's own operations.
"""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opwright.hf.layers._attention_function import is_traced
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._indexer import best_entries
from opwright.hf.layers._swap import (
    Proxy,
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    names_in,
    results_match,
    with_globals,
)

_SELECTORS = {"select_indexer_tokens", "select_compression_indices"}
_TOPK = "select_topk_indices"

Changes = dict[str, Any] | None


class _Stage(enum.Enum):
    DOTS = enum.auto()  # [B, S, H, n]
    RECTIFIED = enum.auto()
    WEIGHTED = enum.auto()  # [B, S, 1, n]
    SUMMED = enum.auto()  # [B, S, n]
    MASKED = enum.auto()


def _real(value: Any) -> Any:
    return value.compute() if isinstance(value, _Scores) else value


def _call(scores: _Scores, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(scores.compute(), name)(*map(_real, args), **kwargs)


def _step(changes_for: Callable[..., Changes]) -> Callable[..., Any]:
    """Makes a method of a tensor from a function that says what it changes, or gives None."""

    def method(self: _Scores, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(_call, self, changes_for.__name__, *args, **kwargs)
        changes = changes_for(self, *args, **kwargs)
        return compute() if changes is None else replace(self, compute=compute, **changes)

    return method


@dataclass(frozen=True, eq=False)
class _Scores:
    q: Tensor  # [B, S, H, D]
    k: Tensor  # [B, n, 1, D]
    compute: Callable[[], Tensor]
    stage: _Stage = _Stage.DOTS
    w: Tensor | None = None  # [B, S, H]; None for ones
    hidden: Tensor | None = None  # [B, S, n]

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def shape(self) -> torch.Size:
        batch, tokens, heads, _ = self.q.shape
        axes = {_Stage.DOTS: [heads], _Stage.RECTIFIED: [heads], _Stage.WEIGHTED: [1]}
        return torch.Size([batch, tokens, *axes.get(self.stage, []), self.k.shape[1]])

    def _keeps_order(self, factor: Any) -> Changes:
        """A positive factor changes no choice."""
        return {} if isinstance(factor, float | int) and 0 < factor < math.inf else None

    @_step
    def __mul__(self, factor: Any) -> Changes:
        return self._keeps_order(factor)

    @_step
    def __truediv__(self, divisor: Any) -> Changes:
        return self._keeps_order(divisor)

    @_step
    def relu(self) -> Changes:
        return {"stage": _Stage.RECTIFIED} if self.stage is _Stage.DOTS else None

    @_step
    def __rmatmul__(self, w: Tensor) -> Changes:
        fits = w.shape == (*self.q.shape[:2], 1, self.q.shape[2]) and can_run(w)
        is_next = self.stage is _Stage.RECTIFIED
        return {"stage": _Stage.WEIGHTED, "w": w[:, :, 0]} if fits and is_next else None

    @_step
    def sum(self, dim: Any = None, *args: Any, **kwargs: Any) -> Changes:
        is_next = self.stage is _Stage.RECTIFIED and not args and not kwargs
        return {"stage": _Stage.SUMMED} if is_next and dim in (2, -2) else None

    @_step
    def squeeze(self, dim: Any = ...) -> Changes:
        is_next = self.stage is _Stage.WEIGHTED
        return {"stage": _Stage.SUMMED} if is_next and dim in (2, -2) else None

    @_step
    def masked_fill(self, mask: Tensor, value: Any) -> Changes:
        is_next = self.stage is _Stage.SUMMED and mask.shape == self.shape
        return {"stage": _Stage.MASKED, "hidden": mask} if is_next and value == -math.inf else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.nn.functional.relu:
            return args[0].relu()
        return function(*map(_real, args), **{k: _real(v) for k, v in (kwargs or {}).items()})

    __add__ = functools.partialmethod(_call, "__add__")
    __radd__ = functools.partialmethod(_call, "__radd__")
    __rmul__ = functools.partialmethod(_call, "__rmul__")
    __sub__ = functools.partialmethod(_call, "__sub__")
    __getitem__ = functools.partialmethod(_call, "__getitem__")


def _matmul(a: Any, b: Any, **kwargs: Any) -> Any:
    compute = functools.partial(torch.matmul, a, b, **kwargs)
    if kwargs or type(a) is not Tensor:
        return compute()
    if isinstance(b, _Scores):
        return b.__rmatmul__(a)
    fits = a.ndim == 4 and b.shape[:-1] == (len(a), 1, a.shape[3]) and a.dtype == b.dtype
    if fits and a.numel() and can_run(a, b):
        return _Scores(a, b.permute(0, 3, 1, 2), compute)
    return compute()


def _select_topk(theirs: Any, scores: Any, budget: int, deterministic: bool = False) -> Any:
    hidden = scores.hidden if isinstance(scores, _Scores) else None
    # A token of a packed sequence has hidden entries before those that it sees.
    if hidden is None or deterministic or budget < 1 or (hidden[..., :-1] > hidden[..., 1:]).any():
        return theirs(_real(scores), budget, deterministic)
    w = scores.q.new_ones(()).expand(scores.q.shape[:3]) if scores.w is None else scores.w
    return best_entries(scores.q, scores.k, w, hidden.shape[2] - hidden.sum(2), budget)


def _sample(select_topk: Any, matmul: Any) -> list[Tensor]:
    dots = matmul(fixed_randn(2, 7, 8, 5), fixed_randn(2, 1, 5, 6))
    hidden = torch.ones(2, 7, 6, dtype=torch.bool, device="cpu").triu()
    scores = dots.relu().sum(dim=-2).masked_fill(hidden, -math.inf)
    return [select_topk(scores, budget).sort().values for budget in (3, 9)]


def _writes_in_place(function: Any) -> bool:
    """A write to the stand-in would be lost, since each use of it computes a new tensor."""
    methods = (name for name in names_in(function) if hasattr(Tensor, name))
    return any(name.endswith("_") and not name.endswith("__") for name in methods)


def _our_forward(original: Any) -> Any:
    namespace = getattr(innermost(original.forward), "__globals__", {})
    used, theirs = names_in(original.forward), namespace.get(_TOPK)
    selectors = [name for name in _SELECTORS & used if _TOPK in names_in(namespace.get(name))]
    ours = functools.partial(_select_topk, theirs)
    if (
        not (theirs and selectors and used >= {"torch", "matmul", "relu"})
        or "masked_fill" in used  # it bends the scores, so they must exist
        or any(map(_writes_in_place, (original.forward, *map(namespace.get, selectors))))
        or inspect.signature(theirs).parameters.keys() != inspect.signature(ours).parameters.keys()
        or not results_match(lambda: _sample(ours, _matmul), lambda: _sample(theirs, torch.matmul))
    ):
        raise UnrecognisedError("it does not score and choose as we know")
    changes = {name: with_globals(namespace[name], {_TOPK: ours}) for name in selectors}
    return with_globals(original.forward, changes | {"torch": Proxy(torch, matmul=_matmul)})


class InlineIndexer(Replacement, kind="inline_indexer"):
    label = "lightning indexer"
    _our_forward: Callable[..., Any]

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return type(module).__name__.endswith("Indexer") and "relu" in names_in(
            type(module).forward
        )

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _our_forward(type(module))
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return {"_our_forward": _our_forward(original)}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or is_transformed():
            return self._original.forward(self, *args, **kwargs)
        return self._our_forward(*args, **kwargs)
