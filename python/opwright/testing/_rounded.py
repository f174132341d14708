"""Arithmetic that keeps count of the roundings of a device which stores every intermediate.

Roundings are independent, so their bounds add in squares. A rounding is uniform within half an ULP,
which lies between b / 2 and b for its bound b. So its deviation is 0.42 b, and 2.5 roots of the sum
of squares are six deviations.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations

_ROOTS = 2.5


def rounding(values: Any, dtype: str) -> Any:
    """The most that rounding to `dtype` moves numbers of this size."""
    return np.maximum(np.abs(values), FLOATS[dtype].tiny) * (FLOATS[dtype].epsilon / 2)


def finite(bound: Any) -> Any:
    """A bound that is NaN or infinite allows nothing."""
    return np.nan_to_num(bound, posinf=0)


@dataclass(frozen=True)
class Rounded:
    """Exact values, and the squared errors that a device may have in them. Each operator rounds."""

    values: Array
    squares: Array
    dtype: str

    @classmethod
    def of(cls, array: Array, dtype: str) -> Rounded:
        """An input. If it has another dtype, the device may convert it."""
        exact = cls(cast(array, "float64"), np.zeros(array.shape), dtype)
        return exact if array.dtype.name == dtype else exact.rounded()

    def off_by(self, error: Any) -> Rounded:
        return replace(self, squares=self.squares + np.square(error))

    def rounded(self, times: int = 1) -> Rounded:
        return self.off_by(np.sqrt(times) * rounding(self.values, self.dtype))

    def bound(self) -> Any:
        return finite(_ROOTS * np.sqrt(self.squares))

    def __getitem__(self, index: Any) -> Rounded:
        return Rounded(self.values[index], self.squares[index], self.dtype)

    def __setitem__(self, index: Any, part: Rounded) -> None:
        self.values[index], self.squares[index] = part.values, part.squares

    def transposed(self) -> Rounded:
        return Rounded(self.values.T, self.squares.T, self.dtype)

    def __add__(self, other: Rounded) -> Rounded:
        squares = self.squares + other.squares
        return Rounded(self.values + other.values, squares, self.dtype).rounded()

    def __sub__(self, other: Rounded) -> Rounded:
        return self + replace(other, values=-other.values)

    def __mul__(self, other: Rounded) -> Rounded:
        squares = self.squares * other.values**2 + self.values**2 * other.squares
        return Rounded(self.values * other.values, squares, self.dtype).rounded()

    def _noise_in_a_sum(self, terms: int) -> Any:
        """Sums are in float32, where each partial one is about as large as the terms' norm."""
        return self.squares + terms * np.square(FLOAT32_ROUNDING * self.values)

    def __matmul__(self, other: Rounded) -> Rounded:
        squares = self._noise_in_a_sum(len(other.values)) @ other.values**2
        if other.squares.any():
            squares += self.values**2 @ other.squares
        return Rounded(self.values @ other.values, squares, self.dtype).rounded()

    def sum(self, axis: int) -> Rounded:
        squares = self._noise_in_a_sum(self.values.shape[axis]).sum(axis)
        return Rounded(self.values.sum(axis), squares, self.dtype).rounded()

    def running_sum(self, axis: int) -> Rounded:
        """In `dtype`, as `index_add_` and atomic additions make it. In any order, a partial sum is
        at most that of the terms of one sign."""
        total = Rounded(self.values.sum(axis), self.squares.sum(axis), self.dtype)
        largest = (np.abs(self.values).sum(axis) + np.abs(total.values)) / 2
        additions = max(self.values.shape[axis] - 1, 0)
        return total.off_by(np.sqrt(additions) * rounding(largest, self.dtype))


def allow(expected: Expectations, **results: Rounded) -> None:
    """Widens the tolerance of those results that are judged."""
    for name in expected.keys() & results.keys():
        expected[name].widen(results[name].bound())
