"""Bounds on what a sound port loses by rounding, from the terms of a result and not from its size.

They hold to first order. A port may compute in float32, and round each intermediate to the dtype
of the op, as separate ops of torch do.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations


def wide(array: Any) -> Array:
    return cast(np.asarray(array), "float64")


def step_error(dtype: str) -> float:
    """The relative error of an intermediate: four operations in float32, then one rounding."""
    rounding = FLOATS[dtype].epsilon / 2
    return rounding + 4 * min(rounding, FLOAT32_ROUNDING)


def error_of_sum(errors: Array, axis: int | tuple[int, ...]) -> Array:
    """Of terms with these bounds on their errors. Roundings are independent, with a deviation of at
    most bound / sqrt(3), so four times the root of the squared bounds is seven deviations."""
    worst = errors.sum(axis, keepdims=True)
    return np.asarray(np.minimum(worst, 4 * np.sqrt(np.square(errors).sum(axis, keepdims=True))))


def error_of_adding(count: Any, squares: Array, total: Array, dtype: str = "float32") -> Array:
    """Of a running sum in `dtype`, from the sum of its terms' squares. Each of `count` additions
    rounds a partial sum. Those climb to the total, with an RMS of total / sqrt(3), and stray from
    that line by less than the root of `squares`. The bound is about six deviations."""
    partial = np.sqrt(squares) + np.abs(total) / np.sqrt(3)
    return np.asarray(np.sqrt(count) * FLOATS[dtype].epsilon * partial)


def allow(expected: Expectations, name: str, error: Any) -> None:
    """Adds to the tolerance of a result, if it is judged. What is not finite adds nothing."""
    if it := expected.get(name):
        error = np.nan_to_num(error, posinf=0)
        it.atol = it.atol + (error.reshape(it.golden.shape) if error.ndim else error)


def allow_sum(
    expected: Expectations,
    name: str,
    terms: Array,
    errors: Any,
    axis: int | tuple[int, ...],
    dtype: str = "float32",
) -> None:
    """For a result that sums `terms` in `dtype`, each of which may be off by its `errors`."""
    if (it := expected.get(name)) and terms.size:
        squares, total = (x.sum(axis, keepdims=True) for x in (np.square(terms), terms))
        dtype = "float64" if it.dtype == "float64" else dtype
        adding = error_of_adding(terms.size // total.size, squares, total, dtype)
        of_terms = error_of_sum(np.broadcast_to(errors, terms.shape), axis)
        allow(expected, name, np.hypot(adding, of_terms))  # the two are independent


def allow_product(
    expected: Expectations, name: str, a: Array, b: Array, roundings: int = 0
) -> None:
    """For a result that is a @ b with sums in float32, if each term may be rounded so often."""
    if it := expected.get(name):
        squares = np.square(a) @ np.square(b)
        adding = error_of_adding(a.shape[-1], squares, it.golden.reshape(squares.shape))
        allow(expected, name, adding + 4 * step_error(it.dtype) * np.sqrt(roundings * squares))
