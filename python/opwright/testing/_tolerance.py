"""How far each element may be from the golden: atol + rtol * |golden| + ulps * ULP(golden)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.testing import _names
from opwright.testing._arrays import FLOATS, Array, cast, last_place
from opwright.testing._call import Call

# Our kernels may sum in float64, and a device need not.
_LEAST_SHARE = 2e-5
_OUTLIER = 4  # times the median


@dataclass
class Expected:
    golden: Array
    dtype: str  # that of the op's result, however the dump stores it
    largest: float = 0
    magnitude: float | Array = 0  # arrays broadcast to the golden
    atol: float | Array = 0
    rtol: float = 0
    ulps: float = 0
    free: Array | None = None  # where anything is right
    period: float | None = None
    is_sensitive: bool = False  # whether the conditioning of the inputs may widen `atol`

    def terms(self) -> dict[str, float]:
        return {"atol": float(np.max(self.atol, initial=0)), "rtol": self.rtol, "ulps": self.ulps}

    def words(self) -> str:
        atol, rtol, ulps = self.terms().values()
        terms = [f"{atol:.2g}"] * (atol > FLOATS["float32"].tiny) + [f"{rtol:.2g} rel"] * (rtol > 0)
        if not terms and ulps <= 0.5:
            return "exact"
        return " + ".join(terms + [f"{ulps:g} ULP"] * (ulps > 0))


def largest_finite(values: Array) -> float:
    ends = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
    if np.isfinite(ends).all():
        return float(np.abs(ends).max())
    return largest_finite(values[np.isfinite(values)])


def magnitudes(values: Array) -> Any:
    """The largest finite magnitude. A row or column that stands out keeps its own to itself: the
    others get that of a typical one."""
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


def rounding_of(magnitude: Any, dtype: str) -> Any:
    return np.maximum(magnitude, FLOATS[dtype].tiny) * FLOATS[dtype].epsilon / 2


def declared(call: Call, name: str, golden: Array) -> Expected:
    """From the op's table. Subnormal float32 may be flushed to zero."""
    param = next(p for stage in call.stages for p in _names.results_of(stage) if p.name == name)
    dtype = call.specs[name].dtype
    if dtype not in FLOATS:
        return Expected(golden, dtype)
    # What an op leaves alone in a cache must stay, and says nothing of the magnitude.
    written = golden != cast(call.inputs[name], "float64") if param.in_place else True
    values = golden if written is True else np.where(written, golden, 0)
    flushed = 0 if dtype in ("float64", "float16") else FLOATS["float32"].tiny
    if not param.tolerance:
        return Expected(golden, dtype, largest_finite(values), atol=flushed, ulps=0.5)
    share = param.tolerance if dtype == "float64" else max(param.tolerance, _LEAST_SHARE)
    magnitude = magnitudes(values)
    atol = (share * magnitude + param.roundings * rounding_of(magnitude, dtype) + flushed) * written
    return Expected(golden, dtype, np.max(magnitude), magnitude, atol, ulps=1, is_sensitive=True)


def widen(expected: Expected, atol: Any) -> None:
    """Raises `atol` to at least this, except where it is zero."""
    expected.atol = np.maximum(expected.atol, atol) * (expected.atol != 0)


def bound(expected: Expected, golden: Array, atol: Any) -> tuple[Any, Any]:
    """For a piece of the golden as float64: the bound, and the ULP."""
    ulp = last_place(golden, expected.dtype) if expected.dtype in FLOATS else 1.0
    limit = atol + expected.ulps * ulp
    return limit + expected.rtol * np.abs(golden) if expected.rtol else limit, ulp


@dataclass(frozen=True)
class Overrides:
    """The user's terms of the bound, by the name of a result, or by "" for all float ones."""

    terms: dict[str, dict[str, float]]

    @classmethod
    def of(cls, **given: float | Mapping[str, float] | None) -> Overrides:
        terms: dict[str, dict[str, float]] = {}
        for term, values in given.items():
            by_name = values if isinstance(values, Mapping) else {"": values}
            for name, value in by_name.items():
                if value is not None and not 0 <= value < math.inf:
                    raise ValueError(f"{term} must be a finite number of 0 or more, got {value}")
                if value is not None:
                    terms.setdefault(name, {})[term] = value
        return cls(terms)

    def apply(self, call: Call, expected: dict[str, Expected]) -> None:
        """Any term replaces the whole default, but for the rounding that the dtype forces."""
        table, by_result = _names.slots(call.op), dict[str, dict[str, float]]()
        for key in filter(None, self.terms):
            slot = next((table[k] for k in (f"out.{key}", key) if k in table), None)
            if not slot or not slot.is_result:
                raise ValueError(f"a tolerance is given for `{key}`, no result of {call.op.name}")
            by_result.setdefault(slot.name, {}).update(self.terms[key])
        for name, it in expected.items():
            is_float = it.dtype in FLOATS
            if terms := (self.terms.get("", {}) if is_float else {}) | by_result.get(name, {}):
                it.atol, it.rtol = terms.get("atol", 0), terms.get("rtol", 0)
                it.ulps, it.is_sensitive = max(terms.get("ulps", 0), 0.5 * is_float), False
