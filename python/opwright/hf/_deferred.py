"""A tensor that has a shape and a dtype, but whose values are read each time an op needs them.

A model of such tensors takes no memory, and yet can be inspected, run and quantized by the same
code as any other. A view of one is deferred too. One that is written to stays in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from opwright._torch.private import make_wrapper_subclass, written_by

_RECENT = 2  # code often goes to and fro between the two stacks of a module of experts


class Deferred(Tensor):
    _recent: ClassVar[dict[_Values, Tensor]] = {}
    _defers_all: ClassVar[bool] = False  # not per thread, since transformers loads in several
    _source: _Values

    @staticmethod
    def of(like: Tensor, read: Callable[[], Tensor]) -> Deferred:
        """Each call of `read` gives a new tensor with the layout of `like`, which may be meta."""
        return _wrap(like, _Values(read))

    def read(self) -> Tensor:
        return self._source.compute()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return Deferred.of(self, lambda: self.read().clone())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = args, kwargs or {}
        if written := written_by(op, *operands):
            _map(_Values.keep, written)
        elif op.is_view or cls._defers_all:
            try:
                layouts = _call(op, _each(_as_meta, (Tensor, torch.device), operands))
            except RuntimeError:  # the result depends on the values, or the operands are bad
                layouts = None
            results = layouts if isinstance(layouts, list | tuple) else [layouts]
            if all(isinstance(result, Tensor) for result in results):
                return _defer(op, _map(lambda values: values, operands), layouts)
        return _call(op, _map(_Values.recall, operands))


class _Values:
    """The result of `function(*args, **kwargs)`, where the operands may be `_Values` too."""

    def __init__(self, function: Any, operands: Any = ((), {}), is_view: bool = False) -> None:
        self.function, self.operands, self.is_view = function, operands, is_view
        self.kept: Tensor | None = None

    def _from(self, get: Callable[[_Values], Tensor]) -> Tensor:
        if self.kept is not None:
            return self.kept
        result: Tensor = _call(self.function, _each(get, _Values, self.operands))
        return result

    def compute(self) -> Tensor:
        return self._from(_Values.compute)

    def recall(self) -> Tensor:
        """A loop over the slices of a tensor reads it once."""
        if self.is_view or self.kept is not None:
            return self._from(_Values.recall)
        recent = Deferred._recent
        if (tensor := recent.pop(self, None)) is None:
            while len(recent) >= _RECENT:
                del recent[next(iter(recent))]
            tensor = self.compute()
        recent[self] = tensor
        return tensor

    def keep(self) -> Tensor:
        self.kept = self._from(_Values.keep if self.is_view else _Values.compute)
        return self.kept


def _call(function: Any, operands: Any) -> Any:
    return function(*operands[0], **operands[1])


def _each(function: Callable[[Any], Any], kinds: Any, value: Any) -> Any:
    """Applies `function` to the items of these kinds in nested operands."""
    if isinstance(value, list | tuple):
        return [_each(function, kinds, item) for item in value]
    if isinstance(value, dict):
        return {key: _each(function, kinds, item) for key, item in value.items()}
    return function(value) if isinstance(value, kinds) else value


def _map(function: Callable[[_Values], Any], operands: Any) -> Any:
    return _each(lambda tensor: function(tensor._source), Deferred, operands)


def _as_meta(value: Tensor | torch.device) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(0, dtype=value.dtype, device="meta").as_strided(*_layout(value))
    return torch.device("meta")


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@torch.inference_mode(False)  # or it could not be a view of an ordinary tensor
def _wrap(like: Tensor, values: _Values) -> Deferred:
    tensor: Deferred = make_wrapper_subclass(
        Deferred, *_layout(like), dtype=like.dtype, device="cpu"
    )
    tensor._source = values
    return tensor


def _defer(op: Any, operands: Any, layouts: Any) -> Any:
    if isinstance(layouts, Tensor):
        return _wrap(layouts, _Values(op, operands, op.is_view))

    def one_result(index: int, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)[index]

    return type(layouts)(
        _wrap(layout, _Values(partial(one_result, index), operands, op.is_view))
        for index, layout in enumerate(layouts)
    )


@contextmanager
def deferring_all_ops() -> Iterator[None]:
    """Casts, stacks and whatever else is made of deferred tensors are deferred too."""
    try:
        Deferred._defers_all = True
        yield
    finally:
        Deferred._defers_all = False


@contextmanager
def reading() -> Iterator[None]:
    """At its end, the tensors that were read last are freed."""
    try:
        yield
    finally:
        Deferred._recent.clear()
