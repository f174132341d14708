"""The errors of one tensor. It goes in pieces that stay in cache, on all threads."""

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

_PIECE = 1 << 15
_WORST = 5
_MOST_TURNS = 1024  # of an angle that was not reduced; junk would have any remainder
# Next to a zero of the golden, relative errors are noise. A ratio of them needs a floor.
_FLOOR = 2.0**-10


@dataclass(frozen=True)
class Position:
    index: tuple[int, ...]
    got: float
    expected: float
    of_tolerance: float


@dataclass(frozen=True)
class Errors:
    """Misplaced NaN and infinities count as `outside`, and stay out of the other figures."""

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
    usage: Array  # each error over its bound; -1 where anything is right


def _piece_of(values: Any, shape: tuple[int, ...], piece: slice) -> Any:
    if np.shape(values) == shape:
        return np.ravel(values)[piece]
    return np.broadcast_to(values, shape).flat[piece] if np.ndim(values) else values


def _settle_non_finite(got: Array, golden: Array, error: Array, limit: Array, dtype: str) -> Array:
    """Zeroes the errors that are not finite. Returns which of them are wrong."""
    odd = np.flatnonzero(~np.isfinite(error))
    ours, theirs, largest = golden[odd], got[odd], FLOATS[dtype].limit
    overflows = np.isinf(theirs) & (np.sign(theirs) * ours + limit[odd] >= largest)
    error[odd] = 0
    wrong: Array = odd[~((theirs == ours) | (np.isnan(theirs) & np.isnan(ours)) | overflows)]
    return wrong


def _measure_piece(
    got: Array, golden: Array, expected: Expected, piece: slice, usage: Array
) -> Array:
    shape = expected.golden.shape
    theirs, ours = cast(got[piece], "float64"), cast(golden[piece], "float64")
    error = np.abs(theirs - ours)
    if expected.dtype not in FLOATS:
        error = np.maximum(error, got[piece] != golden[piece])  # doubles lose the low bits
    if expected.period:
        error = np.abs(
            error - expected.period * np.minimum(np.rint(error / expected.period), _MOST_TURNS)
        )
    free = _piece_of(False if expected.free is None else expected.free, shape, piece)
    if frees := np.count_nonzero(np.broadcast_to(free, error.shape)) if np.any(free) else 0:
        error[free] = 0
    limit, ulp = bound(expected, ours, _piece_of(expected.atol, shape, piece))
    wrong = np.empty(0, np.intp)
    if not np.isfinite(error.max()):
        wrong = _settle_non_finite(theirs, ours, error, limit, expected.dtype)
    shares = usage[piece]
    np.fmax(error / limit, 0, out=shares, casting="same_kind")  # 0 / 0 is no error
    shares[wrong] = np.inf
    if frees:
        shares[free] = -1
    size = np.abs(ours)
    floored = error / np.fmax(size, max(_FLOOR * expected.largest, 1e-300))
    size[size == 0] = np.inf
    largest = [
        np.fmax.reduce(x, initial=0) for x in (error, error / size, error / ulp, floored, shares)
    ]
    counts = [error.size - frees, np.count_nonzero(shares > 1), wrong.size]
    return np.array([*largest, *counts, np.square(error).sum(), floored.sum()], np.float64)


def _worst(got: Array, expected: Expected, usage: Array, peaks: Array) -> list[Position]:
    places: list[int] = []
    for start in np.argsort(-peaks, kind="stable")[:_WORST] * _PIECE:
        order = np.argsort(-usage[start : start + _PIECE], kind="stable")
        places += (start + order[:_WORST]).tolist()
    indices = [np.unravel_index(at, got.shape) for at in sorted(places, key=lambda at: -usage[at])]
    shares = usage.reshape(got.shape)
    return [
        Position(tuple(map(int, i)), got[i].item(), expected.golden[i].item(), float(shares[i]))
        for i in indices[:_WORST]
        if shares[i] > 0
    ]


def _extent(is_outside: Array) -> list[tuple[int, int]]:
    axes = range(is_outside.ndim)
    hits = [np.flatnonzero(is_outside.any(tuple(a for a in axes if a != axis))) for axis in axes]
    return [(int(indices[0]), int(indices[-1])) for indices in hits]


def measure(got: Array, expected: Expected) -> Errors:
    expected = dataclasses.replace(expected, atol=np.asarray(expected.atol, order="C"))
    flat, golden, usage = got.ravel(), expected.golden.ravel(), np.empty(got.size, np.float32)

    def measure_from(start: int) -> Array:
        with np.errstate(all="ignore"):
            return _measure_piece(flat, golden, expected, slice(start, start + _PIECE), usage)

    with ThreadPoolExecutor(min(_native.get_num_threads(), 4)) as pool:  # more fight for the GIL
        pieces = np.array(list(pool.map(measure_from, range(0, got.size, _PIECE)))).reshape(-1, 10)
    max_abs, max_rel, max_ulps, floored_max = pieces[:, :4].max(0, initial=0).tolist()
    checked, outside, misplaced, squares, floored_sum = pieces[:, 5:].sum(0).tolist()
    shares = usage.reshape(got.shape)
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
        worst=_worst(got, expected, usage, pieces[:, 4]),
        extent=_extent(shares > 1) if outside else [],
        usage=shares,
    )
