"""Tolerances for results that many roundings reach, each with its own weight.

A rounding moves a value x by at most u |x|, and counts here as a variance of (u x)^2. Variances of
independent roundings add up. Three times the root of their sum is a strict bound for up to nine
of them, and for more it is about seven standard deviations, since few roundings move x that far.
"""

from __future__ import annotations

import numpy as np

from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._golden import Results
from opwright.testing._tolerance import Expectations


def rounding_variance(dtype: str) -> float:
    """u^2"""
    return (FLOATS[dtype].epsilon / 2) ** 2


def finite(values: Array) -> Array:
    """With zeros for the others, which are judged by where they are."""
    return np.where(np.isfinite(values), values, 0)


def squares(values: Array) -> Array:
    """In float32, so that an op which is linear in them can sum variances."""
    with np.errstate(over="ignore"):
        return finite(cast(values, "float32") ** 2)


def allow(expected: Expectations, variances: Results) -> None:
    """Raises the tolerance of each of these results that is judged to its bound."""
    for name in expected.keys() & variances.keys():
        bound = 3 * np.sqrt(finite(variances[name]), dtype=np.float64)
        expected[name].atol = np.maximum(expected[name].atol, bound)
