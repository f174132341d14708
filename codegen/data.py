"""Reads `data`: how `opwright case` and `sweep` draw an op's float inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from codegen.schema import Op
from codegen.source import Value


def _reals(value: Value) -> list[float]:
    return [item.real() for item in value.items()]


def _pair(value: Value, expected: str) -> list[float]:
    if not value.is_list or len(value.items()) != 2:
        value.fail(f"expected {expected}")
    return _reals(value)


def _normal(value: Value) -> list[float]:
    return _pair(value, "[mean, deviation]") if value.is_list else [0, value.real()]


def _scales(value: Value) -> list[float]:
    if len(items := value.items()) != 3 or min(items[1].real(), items[2].real()) <= 0:
        value.fail("expected [axis, first, last], with positive factors")
    return [items[0].integer(), items[1].real(), items[2].real()]


_READERS: dict[str, Callable[[Value], Any]] = {
    "normal": _normal,
    "uniform": lambda value: _pair(value, "[low, high]"),
    "scales": _scales,
    "fan_in": Value.integer,
    "rows": _reals,
    "values": _reals,
    "ties": Value.boolean,
    "stays_float32": Value.boolean,
}


def read_data(op: Op, value: Value) -> dict[str, dict[str, Any]]:
    floats = [it.name for it in op.inputs if any("float" in dtype for dtype in it.dtypes)]
    data = {}
    for name, entry in value.pairs():
        fields = entry.fields((), _READERS)
        if {"normal", "uniform"} <= fields.keys():
            entry.fail("give `normal` or `uniform`, not both")
        chosen = name.choice(floats, f"a float input of `{op.name}`")
        data[chosen] = {key: _READERS[key](field) for key, field in fields.items()}
    return data
