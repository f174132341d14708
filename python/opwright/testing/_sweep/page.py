"""The report of a sweep as one page with no script and no outside file."""

from __future__ import annotations

import collections
import math
from typing import Any

from opwright._printable import printable
from opwright.testing import _html
from opwright.testing._sweep import tables
from opwright.testing._sweep.results import Findings

# Distinct also to those who confuse red and green.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"
_INTENSITY = 4  # operations a byte; an op with fewer is plotted in bytes a second
_MOST_LABELS = 7

_Points = list[tuple[float, float]]


def _round_numbers(low: float, high: float) -> list[float]:
    """Ticks for a logarithmic axis, from below `low` to above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [step * 10.0**p for p in powers for step in ((1,) if high > 30 * low else (1, 2, 5))]
    return [
        it
        for it in ticks
        if max(t for t in ticks if t < low) <= it <= min(t for t in ticks if t > high)
    ]


def _place(value: float, ends: list[float]) -> float:
    """From 0 to 1 along a logarithmic axis."""
    return math.log(value / ends[0]) / math.log(ends[-1] / ends[0]) if ends[0] < ends[-1] else 0.5


def _plot(title: str, size_name: str, unit: str, lines: dict[int, _Points]) -> dict[str, Any]:
    sizes = sorted({size for points in lines.values() for size, _ in points})
    rates = [rate for points in lines.values() for _, rate in points]
    ticks = _round_numbers(min(rates), max(rates))
    return {
        "title": printable(title),
        "size_name": printable(size_name),
        "unit": unit,
        "sizes": [
            (_place(it, sizes), f"{it:.0f}")
            for it in sizes[:: math.ceil(len(sizes) / _MOST_LABELS)]
        ],
        "rates": [(_place(it, ticks), f"{it:g}") for it in ticks],
        "lines": {
            index: [
                (_place(size, sizes), _place(rate, ticks), rate) for size, rate in sorted(points)
            ]
            for index, points in lines.items()
        },
    }


def _plots(results: Findings) -> list[dict[str, Any]]:
    """One for each curve and pass, with a line for each run."""
    curves: dict[tuple[str, str], list[tuple[int, float, Any]]] = collections.defaultdict(list)
    for name, passes, found in tables.timings(results):
        case = results.cases[name]
        for run, timing in found:
            index = next(i for i, it in enumerate(results.runs) if it is run)
            curves[f"{case.curve}, {passes}", case.size_name].append((index, case.size, timing))
    plots = []
    for (title, size_name), points in curves.items():
        is_arithmetic = any(it.operations > _INTENSITY * it.bytes for _, _, it in points)
        lines: dict[int, _Points] = collections.defaultdict(list)
        for index, size, it in points:
            rate = (it.operations if is_arithmetic else it.bytes) / it.seconds / 1e9
            if 1e-30 < rate < 1e30 and 1 <= size < 1e30:
                lines[index].append((size, rate))
        if lines:
            plots.append(_plot(title, size_name, "GOP/s" if is_arithmetic else "GB/s", lines))
    return plots


def render(results: Findings) -> str:
    name, result = tables.title(results)
    return _html.template("sweep.html.j2").render(
        op=name,
        result=result,
        facts=tables.facts(results),
        notes=tables.notes(results),
        tables=tables.tables(results),
        shrunk=list(tables.shrunk(results)),
        every_case=tables.every_case(results),
        plots=_plots(results),
        runs=[
            (printable(it.name, 60), _COLOURS[i % len(_COLOURS)])
            for i, it in enumerate(results.runs)
        ],
    )
