"""What the extension needs from Python, and what the generated functions call."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import _native

run = _native.run
reference = _native.reference

# opwright._torch replaces these two, so that torch.compile traces `dispatch`.
is_compiling: Callable[[], bool] = bool
dispatch: Callable[..., Any] = run
# And this one, which then raises while activation checkpointing recomputes a call.
unless_recomputed: Callable[[Any, str, str], Any] = lambda value, op, name: value  # noqa: E731

ALL = ...  # an output mask that makes results of the intermediate outputs too

_CACHE_LINE = 64


class DefaultDType(str):
    """The default of a dtype argument. Unlike one that was asked for, it yields to `out`."""

    __slots__ = ()


def pair(op: str, name: str, value: Any) -> tuple[Any, Any]:
    if value is None:
        return None, None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{op}: `{name}` must be a pair, got {value!r}")
    return value[0], value[1]


def members(op: str, name: str, value: Any, *singles: Any) -> Any:
    """`value` is a tuple that stands for the arguments `singles`."""
    if not isinstance(value, (tuple, list)) or len(value) != len(singles):
        got = len(value) if isinstance(value, (tuple, list)) else type(value).__name__
        raise TypeError(f"{op}: `{name}` must be a tuple of {len(singles)} tensors, got {got}")
    if any(single is not None for single in singles):
        raise TypeError(f"{op}: give `{name}` or its members, not both")
    return value


def unflattened(value: Any, model: Any, rank: int) -> Any:
    """A vector gets the last `rank` axes of `model`. Whatever does not fit is left to the op."""
    if getattr(value, "ndim", None) != 1:
        return value
    shape = tuple(getattr(model, "shape", ()))[-rank:]
    return value.reshape(shape) if value.shape[0] == math.prod(shape) else value


def also_in_order(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lets a function take its positional arguments in a second order.

    The first of `names` that differs is required and keyword-only in the function's own order. So
    a call that has an argument in that place, and does not name it, can only mean the second.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        own = inspect.signature(function).parameters
        fork = next(i for i, (a, b) in enumerate(zip(names, own, strict=False)) if a != b)
        op = function.__name__

        @functools.wraps(function)
        def call(*values: Any, **named: Any) -> Any:
            if len(values) <= fork or names[fork] in named:
                return function(*values, **named)
            if len(values) > len(names):
                raise TypeError(f"{op} takes {len(names)} positional arguments, got {len(values)}")
            return function(**dict(zip(names, values, strict=False)), **named)

        return call

    return decorate


def either(op: str, name: str, value: Any, out: Any) -> Any:
    """`name` is another word for `out`."""
    if value is not None and out is not None:
        raise TypeError(f"{op}: give `{name}` or `out`, not both")
    return out if value is None else value


def check_place(op: str, name: str, target: Any) -> None:
    """Before the op runs, since checkpointing may stop a recomputation right after it."""
    if target is not None:
        unless_recomputed(target, op, name)


def place(op: str, name: str, target: Any, results: Any, position: int) -> Any:
    """Moves one of the results into `target`, which may be an input too."""
    if target is None:
        return results
    result = results[position]
    placed = *results[:position], target, *results[position + 1 :]
    if hasattr(result, "_record_copy"):
        result._record_copy(op, name, target)
        return placed
    is_array = isinstance(result, np.ndarray)
    if isinstance(target, np.ndarray) != is_array or getattr(target, "dtype", None) != result.dtype:
        kind = "array" if is_array else "tensor"
        raise TypeError(f"{op}: `{name}` must be a {dtype_name(result.dtype)} {kind}")
    if target.shape != result.shape:
        raise ValueError(
            f"{op}: `{name}` must have shape {list(result.shape)}, got {list(target.shape)}"
        )
    target[...] = unless_recomputed(result, op, name)
    return placed


def asked_for(results: Any, *flags: Any) -> Any:
    chosen = tuple(result for result, flag in zip(results, flags, strict=True) if flag)
    return chosen[0] if len(chosen) == 1 else chosen


def dtype_name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    name: str = np.dtype(dtype).name
    return name


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("NumPy has bfloat16 only through `pip install ml_dtypes`") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _empty(shape: tuple[int, ...], dtype: str, model: object) -> NDArray[Any]:
    if type(model) is np.ndarray:
        return np.empty_like(model, numpy_dtype(dtype))
    if dtype == "uint8" and len(shape) == 1:
        # Packed weights are read in whole cache lines, and NumPy aligns only to 16 bytes.
        padded = np.empty(shape[0] + _CACHE_LINE, np.uint8)
        return padded[-padded.ctypes.data % _CACHE_LINE :][: shape[0]]
    return np.empty(shape, numpy_dtype(dtype))


def _export_dlpack(array: Any) -> object:
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        return array.__dlpack__()


_native.bind_host(
    {
        "default_dtype_type": DefaultDType,
        "dtype_name": dtype_name,
        "empty": _empty,
        "export_dlpack": _export_dlpack,
    }
)
