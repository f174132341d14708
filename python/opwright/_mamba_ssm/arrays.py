"""Views, copies and checks that NumPy and torch spell differently. It never imports torch first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright import _host, _ops

Array = Any  # a NumPy array or a torch tensor

FLOATS = "float32", "bfloat16", "float16"


def _is_torch(x: Array) -> bool:
    return hasattr(x, "requires_grad")


def dtype_of(x: Array) -> str:
    return _host.dtype_name(x.dtype)


class Shapes:
    """Checks the float arguments of one call. A named size is the first that was seen for it."""

    def __init__(self, caller: str, **sizes: int) -> None:
        self._caller, self._sizes = caller, sizes

    def need(self, pattern: str, **arrays: Array) -> None:
        """`pattern` is names of sizes, as "b S H"."""
        axes = pattern.split()
        for name, x in arrays.items():
            self.need_floats(name, x)
            if len(x.shape) == len(axes):
                self._sizes = dict(zip(axes, x.shape, strict=True)) | self._sizes
            if list(x.shape) != [self._sizes.get(axis) for axis in axes]:
                known = ", ".join(str(self._sizes.get(axis, axis)) for axis in axes)
                raise ValueError(
                    f"{self._caller}: `{name}` must have shape [{', '.join(axes)}] = [{known}], "
                    f"got {list(x.shape)}"
                )

    def allow(self, pattern: str, **arrays: Array | None) -> None:
        self.need(pattern, **{name: x for name, x in arrays.items() if x is not None})

    def need_floats(self, name: str, x: Array) -> None:
        got = dtype_of(x) if hasattr(x, "dtype") else type(x).__name__
        if got not in FLOATS:
            raise TypeError(
                f"{self._caller}: `{name}` must be a tensor of float32, bfloat16 or float16, "
                f"got {got}"
            )


def split(x: Array, sizes: Sequence[int], axis: int = -1) -> Sequence[Array]:
    """The gradient of torch's `split` is one tensor; slices would have one each."""
    if _is_torch(x):
        return list(x.split(list(sizes), axis))
    before = (slice(None),) * (axis % x.ndim)
    edges = itertools.accumulate(sizes, initial=0)
    return [x[(*before, slice(*pair))] for pair in itertools.pairwise(edges)]


def joined(first: Array, second: Array) -> Array:
    """Along the last axis."""
    if not (_is_torch(first) or _is_torch(second)):
        return np.concatenate([first, second], -1)
    import torch

    return torch.cat([torch.as_tensor(first), torch.as_tensor(second)], -1)


def expanded(x: Array, shape: Sequence[int]) -> Array:
    return np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else x.expand(shape)


def zeros(like: Array, *shape: int) -> Array:
    """In float32."""
    return like.new_zeros(shape).float() if _is_torch(like) else np.zeros(shape, np.float32)


def check_writable(caller: str, name: str, x: Array) -> None:
    """For a call that writes several arguments, before it writes the first."""
    strides = x.stride() if _is_torch(x) else x.strides
    repeats = any(size > 1 and not stride for size, stride in zip(x.shape, strides, strict=True))
    if (repeats and 0 not in x.shape) or not (_is_torch(x) or x.flags.writeable):
        raise ValueError(
            f"{caller}: `{name}` is written, but it is read-only or its elements share memory"
        )


def detached(x: Array) -> Array:
    return x.detach() if _is_torch(x) else x


def copied(x: Array) -> Array:
    return x.detach().clone() if _is_torch(x) else np.array(x)


def converted(x: Array, dtype: str) -> Array:
    return x if dtype_of(x) == dtype else _ops.multiply_add(x, out_dtype=dtype)


def random_mask(like: Array, share_false: float) -> tuple[Array, Array]:
    """As bools and as floats, from the global generator of `like`'s package."""
    if not _is_torch(like):
        mask = np.random.random(like.shape) >= share_false
        return mask, mask.astype(np.float32)
    kept = zeros(like, *like.shape).uniform_() >= share_false
    return kept, kept.float()
