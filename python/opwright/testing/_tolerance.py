"""How far each element may be from the golden: atol + rtol * |golden| + ulps * ULP(golden)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright import _native
from opwright.testing import _names
from opwright.testing._arrays import FLOATS, Array, cast, ulp_at
from opwright.testing._call import Call

FLOAT32_ROUNDING = 2.0**-24  # the relative error of one
# The smallest tolerance for an inexact result. Our kernels may sum in float64; a device need not.
_MIN_TOLERANCE = 2e-5
_OUTLIER = 4  # a row whose maximum is over this many times the median of the rows' maxima


@dataclass
class Expected:
    """The golden of one result, and its tolerance."""

    golden: Array
    dtype: str  # that of the op's result, however the dump stores it
    largest: float = 0  # the largest finite magnitude
    magnitude: float | Array = 0  # what tolerances are relative to; see `_magnitudes`
    atol: float | Array = 0
    rtol: float = 0
    ulps: float = 0
    is_padding: Array | bool = False  # elements that may hold anything
    period: float | None = None  # errors count modulo this
    may_widen: bool = False  # whether badly conditioned inputs may widen `atol`

    def widen(self, atol: Any) -> None:
        """Raises `atol` to at least this, except where it is zero."""
        self.atol = np.maximum(self.atol, atol) * (self.atol != 0)

    def terms(self) -> dict[str, float]:
        return {"atol": float(np.max(self.atol, initial=0)), "rtol": self.rtol, "ulps": self.ulps}

    def describe(self) -> str:
        atol, rtol, ulps = self.terms().values()
        terms = [f"{atol:.2g}"] * (atol > FLOATS["float32"].tiny) + [f"{rtol:.2g} rel"] * (rtol > 0)
        if not terms and ulps <= 0.5:
            return "exact"
        return " + ".join(terms + [f"{ulps:g} ULP"] * (ulps > 0))


Expectations = dict[str, Expected]


def mark_padding(expected: Expectations, mask: Array, *names: str) -> None:
    """`mask` has the leading axes of the results with these names."""
    for it in (expected[name] for name in names if name in expected):
        it.is_padding = mask.reshape(mask.shape + (1,) * (it.golden.ndim - mask.ndim))


def largest_finite(values: Array) -> float:
    ends = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
    if np.isfinite(ends).all():
        return float(np.abs(ends).max())
    return largest_finite(values[np.isfinite(values)])


def _magnitudes(values: Array) -> Any:
    """The largest finite magnitude. If some rows or columns are outliers, it is an array in which
    the others have a smaller one, so that an outlier does not loosen their tolerance."""
    if not values.size:
        return 0.0
    sizes = np.abs(values).reshape(-1, values.shape[-1] if values.ndim else 1)
    if not np.isfinite(sizes.max()):
        sizes[~np.isfinite(sizes)] = 0
    result = largest = float(sizes.max())
    for peaks in (sizes.max(1, keepdims=True), sizes.max(0, keepdims=True)) if largest else ():
        if (typical := _OUTLIER * np.median(peaks[peaks > 0])) < largest:
            result = np.minimum(result, np.maximum(peaks, typical))
    return np.broadcast_to(result, sizes.shape).reshape(values.shape) if np.ndim(result) else result


def error_bound(magnitude: Any, dtype: str, tolerance: float = 0, roundings: int = 0) -> Any:
    """The absolute error that `tolerance: [tolerance, roundings]` allows at each magnitude."""
    bounds = np.array(magnitude, np.float64, order="C")
    _native.tolerance_bounds(bounds, dtype, tolerance, roundings)
    return bounds


def declared(call: Call, name: str, golden: Array) -> Expected:
    """The tolerance in the op's declaration. Subnormal float32 may be flushed to zero."""
    param = next(p for pass_op in call.passes for p in _names.results_of(pass_op) if p.name == name)
    dtype = call.specs[name].dtype
    if dtype not in FLOATS:
        return Expected(golden, dtype)
    # Elements of a cache that the op does not write get no `atol`, and do not count as magnitude.
    written = golden != cast(call.inputs[name], "float64") if param.in_place else True
    values = golden if written is True else np.where(written, golden, 0)
    flushed = 0 if dtype in ("float64", "float16") else FLOATS["float32"].tiny
    if not param.tolerance:
        return Expected(golden, dtype, largest_finite(values), atol=flushed, ulps=0.5)
    tolerance = param.tolerance if dtype == "float64" else max(param.tolerance, _MIN_TOLERANCE)
    magnitude = _magnitudes(values)
    least = flushed or FLOATS["float64"].tiny  # so that a golden of zeros can be widened too
    atol = (error_bound(magnitude, dtype, tolerance, param.roundings) + least) * written
    return Expected(golden, dtype, np.max(magnitude), magnitude, atol, ulps=1, may_widen=True)


def bound(expected: Expected, golden: Array, atol: Any) -> tuple[Any, Any]:
    """For a chunk of the golden as float64: the bound, and the ULP."""
    ulp = ulp_at(golden, expected.dtype) if expected.dtype in FLOATS else 1.0
    limit = atol + expected.ulps * ulp
    return limit + expected.rtol * np.abs(golden) if expected.rtol else limit, ulp


Bound = float | Mapping[str, float] | None
"""A term of the tolerance, for all float results or by their names."""


@dataclass(frozen=True)
class Overrides:
    """The user's terms of the bound, by the name of a result, or by "" for all float ones."""

    terms: dict[str, dict[str, float]]

    @classmethod
    def of(cls, **given: Bound) -> Overrides:
        terms: dict[str, dict[str, float]] = {}
        for term, values in given.items():
            by_name = values if isinstance(values, Mapping) else {"": values}
            for name, value in by_name.items():
                if value is not None and not 0 <= value < math.inf:
                    raise ValueError(f"{term} must be a finite number of 0 or more, got {value}")
                if value is not None:
                    terms.setdefault(name, {})[term] = value
        return cls(terms)

    def apply(self, call: Call, expected: Expectations) -> None:
        """Any term replaces the whole default, except for the half ULP of rounding to the dtype."""
        by_result = dict[str, dict[str, float]]()
        for key in filter(None, self.terms):
            if not (name := call.result_named(key)):
                raise ValueError(f"a tolerance is given for `{key}`, no result of {call.op.name}")
            by_result.setdefault(name, {}).update(self.terms[key])
        for name, it in expected.items():
            is_float = it.dtype in FLOATS
            if terms := (self.terms.get("", {}) if is_float else {}) | by_result.get(name, {}):
                it.atol, it.rtol = terms.get("atol", 0), terms.get("rtol", 0)
                it.ulps, it.may_widen = max(terms.get("ulps", 0), 0.5 * is_float), False
