"""Measures the errors of one tensor, in chunks that fit in cache, on several threads."""

from __future__ import annotations

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright import _native
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._tolerance import Expected, bound

_CHUNK = 1 << 15
_WORST_SHOWN = 5
_MAX_PERIODS = 1024  # that an angle may be off by; a huge wrong value could have any remainder
# Near a zero of the golden, relative errors are noise. The `floored` ones are relative to at least
# this fraction of the largest magnitude.
_FLOOR = 2.0**-10


@dataclass(frozen=True)
class Position:
    index: tuple[int, ...]
    got: float
    expected: float
    of_tolerance: float


@dataclass(frozen=True)
class Errors:
    """`misplaced` counts NaN and infinities that the other side does not have. These count
    as `outside` the tolerance, and stay out of the other figures."""

    checked: int
    outside: int
    misplaced: int
    max_abs: float
    max_rel: float
    rms: float
    max_ulps: float
    floored_max_rel: float
    floored_mean_rel: float
    worst: list[Position]
    extent: list[tuple[int, int]]  # on each axis, the first and last index with an element outside
    of_tolerance: Array  # each error over its bound; -1 for padding


def _chunk_of(values: Any, shape: tuple[int, ...], chunk: slice) -> Any:
    if np.shape(values) == shape:
        return np.ravel(values)[chunk]
    return np.broadcast_to(values, shape).flat[chunk] if np.ndim(values) else values


def _check_non_finite(got: Array, golden: Array, error: Array, limit: Array, dtype: str) -> Array:
    """Zeroes the errors that are not finite. Returns which of them are wrong."""
    at = np.flatnonzero(~np.isfinite(error))
    want, have, largest = golden[at], got[at], FLOATS[dtype].limit
    overflows = np.isinf(have) & (np.sign(have) * want + limit[at] >= largest)
    error[at] = 0
    wrong: Array = at[~((have == want) | (np.isnan(have) & np.isnan(want)) | overflows)]
    return wrong


def _measure_chunk(
    got: Array, golden: Array, expected: Expected, chunk: slice, ratios: Array
) -> Array:
    """Fills its part of `ratios`, error / tolerance. Returns five maxima, then five sums."""
    shape = expected.golden.shape
    got64, golden64 = cast(got[chunk], "float64"), cast(golden[chunk], "float64")
    error = np.abs(got64 - golden64)
    if expected.dtype not in FLOATS:
        error = np.maximum(error, got[chunk] != golden[chunk])  # doubles lose the low bits
    if expected.period:
        error = np.abs(
            error - expected.period * np.minimum(np.rint(error / expected.period), _MAX_PERIODS)
        )
    is_padding = _chunk_of(expected.is_padding, shape, chunk)
    padding = np.count_nonzero(is_padding) if np.ndim(is_padding) else error.size * bool(is_padding)
    if padding:
        error[is_padding] = 0
    limit, ulp = bound(expected, golden64, _chunk_of(expected.atol, shape, chunk))
    wrong = np.empty(0, np.intp)
    if not np.isfinite(error.max()):
        wrong = _check_non_finite(got64, golden64, error, limit, expected.dtype)
    out = ratios[chunk]
    np.fmax(error / limit, 0, out=out, casting="same_kind")  # 0 / 0 is no error
    out[wrong] = np.inf
    if padding:
        out[is_padding] = -1
    size = np.abs(golden64)
    floored = error / np.fmax(size, max(_FLOOR * expected.largest, 1e-300))
    size[size == 0] = np.inf
    largest = [
        np.fmax.reduce(x, initial=0) for x in (error, error / size, error / ulp, floored, out)
    ]
    counts = [error.size - padding, np.count_nonzero(out > 1), wrong.size]
    return np.array([*largest, *counts, np.square(error).sum(), floored.sum()], np.float64)


def _worst(got: Array, expected: Expected, ratios: Array, peaks: Array) -> list[Position]:
    places: list[int] = []
    for start in np.argsort(-peaks, kind="stable")[:_WORST_SHOWN] * _CHUNK:
        order = np.argsort(-ratios[start : start + _CHUNK], kind="stable")
        places += (start + order[:_WORST_SHOWN]).tolist()
    indices = [np.unravel_index(at, got.shape) for at in sorted(places, key=lambda at: -ratios[at])]
    shaped = ratios.reshape(got.shape)
    return [
        Position(tuple(map(int, i)), got[i].item(), expected.golden[i].item(), float(shaped[i]))
        for i in indices[:_WORST_SHOWN]
        if shaped[i] > 0
    ]


def _extent(is_outside: Array) -> list[tuple[int, int]]:
    axes = range(is_outside.ndim)
    hits = [np.flatnonzero(is_outside.any(tuple(a for a in axes if a != axis))) for axis in axes]
    return [(int(indices[0]), int(indices[-1])) for indices in hits]


def measure(got: Array, expected: Expected) -> Errors:
    expected = dataclasses.replace(expected, atol=np.asarray(expected.atol, order="C"))
    flat, golden, ratios = got.ravel(), expected.golden.ravel(), np.empty(got.size, np.float32)

    def measure_from(start: int) -> Array:
        with np.errstate(all="ignore"):
            return _measure_chunk(flat, golden, expected, slice(start, start + _CHUNK), ratios)

    with ThreadPoolExecutor(min(_native.get_num_threads(), 4)) as pool:  # the GIL limits scaling
        chunks = np.array(list(pool.map(measure_from, range(0, got.size, _CHUNK)))).reshape(-1, 10)
    max_abs, max_rel, max_ulps, floored_max = chunks[:, :4].max(0, initial=0).tolist()
    checked, outside, misplaced, squares, floored_sum = chunks[:, 5:].sum(0).tolist()
    shaped = ratios.reshape(got.shape)
    return Errors(
        checked=int(checked),
        outside=int(outside),
        misplaced=int(misplaced),
        max_abs=max_abs,
        max_rel=max_rel,
        rms=math.sqrt(squares / max(checked, 1)),
        max_ulps=max_ulps,
        floored_max_rel=floored_max,
        floored_mean_rel=floored_sum / max(checked, 1),
        worst=_worst(got, expected, ratios, chunks[:, 4]),
        extent=_extent(shaped > 1) if outside else [],
        of_tolerance=shaped,
    )
