"""What all modules with packed weights have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch.nn import Module

from opwright.nn._float_weight import FloatOrigin
from opwright.nn._loading import CheckedLoad


class Quantized(CheckedLoad):
    """A mixin for a module whose `__getstate__` gives its packed weights as plain tensors."""

    _origin: FloatOrigin | None = None  # set by opwright.hf

    def describe(self) -> str:
        """For the summary of `opwright.hf.accelerate`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self._origin is not None:
            dtype = fn(torch.empty(0, dtype=self._origin.dtype, device="cpu")).dtype
            self._origin = dataclasses.replace(self._origin, dtype=dtype)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _reduce_sharing(self) -> tuple[Any, ...]:
        """For another process, which shares every tensor with this module, as a shallow copy does.

        Unpacked codes would not follow when either side loads a state dict, and would be freed
        before a spawned process has mapped them.
        """
        return object.__new__, (type(self),), Module.__getstate__(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__setstate__(Module.__getstate__(self))  # type: ignore[no-untyped-call]
        return twin

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_sharing)  # it looks up the exact class


def has_same_bytes(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `new` is a copy of the packed `old`. After `to_empty` it is not, though memory that
    was used before may even start with the same header."""
    return not old.is_meta and torch.equal(old.cpu(), new)


def without_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.dtype == torch.float64 else tensor.detach()
