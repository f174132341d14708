"""Float inputs with the ranges of real models, and with edges that a wrong port trips over.

docs/adding-an-op.md describes the fields of `Recipe`, which come from an op's declaration.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from opwright._schema import Op
from opwright.testing._arrays import FLOATS, Array, cast, ulp_at

# Each planted value takes one element in so many, and each planted row one row in so many.
_ELEMENTS_PER_VALUE, _ROWS_PER_EDGE = 128, 16


@dataclass(frozen=True)
class Recipe:
    normal: Sequence[float] | None = None
    uniform: Sequence[float] | None = None
    scales: tuple[int, float, float] | None = None
    fan_in: int | None = None
    rows: Sequence[float] = ()
    values: Sequence[float] = ()
    ties: bool = False
    stays_float32: bool = False


def recipes_of(op: Op) -> dict[str, Recipe]:
    return {name: Recipe(**fields) for name, fields in json.loads(op.data).items()}


def _has_axis(array: Array, axis: int) -> bool:
    return -array.ndim <= axis < array.ndim


def _ordinary(recipe: Recipe, plain: Array, random: Generator) -> Array:
    values = np.array(plain, np.float32, order="C")
    if recipe.normal:
        mean, deviation = recipe.normal
        values[...] = mean + deviation * random.standard_normal(values.shape, np.float32)
    elif recipe.uniform:
        low, high = recipe.uniform
        values[...] = low + (high - low) * random.random(values.shape, np.float32)
    if recipe.scales and _has_axis(values, recipe.scales[0]):
        axis, first, last = recipe.scales
        along = np.moveaxis(values, axis, -1)
        along *= np.geomspace(first, last, values.shape[axis], dtype=np.float32)
    if recipe.fan_in is not None and _has_axis(values, recipe.fan_in):
        values /= math.sqrt(values.shape[recipe.fan_in])
    return values


def _places(count: int, kinds: int, one_in: int, random: Generator) -> list[Array]:
    """Distinct places for each kind of edge. At least half of all stay ordinary, so where there
    are few, the last kinds get none."""
    each = max(count // max(one_in, 2 * kinds), 1)
    chosen = random.choice(count, min(each * kinds, count // 2), replace=False)
    return [chosen[kind * each : (kind + 1) * each] for kind in range(kinds)]


def _plant(recipe: Recipe, values: Array, random: Generator) -> None:
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    *scaled, tied = _places(len(rows), len(recipe.rows) + 1, _ROWS_PER_EDGE, random)
    places = _places(values.size, len(recipe.values), _ELEMENTS_PER_VALUE, random)
    for value, at in zip(recipe.values, places, strict=True):
        values.flat[at] = value
    if recipe.ties:  # each row keeps a few of its values, and repeats them
        kept = random.integers(0, max(rows.shape[1] // 4, 1), (len(tied), rows.shape[1]))
        rows[tied] = np.take_along_axis(rows[tied], kept, 1)
    for factor, at in zip(recipe.rows, scaled, strict=True):
        rows[at] = rows[at] * factor if factor else 0


def redrawn(recipe: Recipe, plain: Array, random: Generator, *, edges: bool) -> Array:
    """In the dtype of `plain`, whose values stay if the recipe names no distribution. What is too
    large for the dtype becomes its largest number."""
    dtype = plain.dtype.name
    if dtype not in FLOATS or not plain.size:
        return plain
    values = _ordinary(recipe, plain, random)
    if edges:
        _plant(recipe, values, random)
    if dtype in ("float16", "bfloat16"):
        largest = FLOATS[dtype].limit - ulp_at(np.float64(FLOATS[dtype].limit), dtype) / 2
        np.clip(values, -largest, largest, out=values, where=np.isfinite(values))
    return cast(values, dtype)
