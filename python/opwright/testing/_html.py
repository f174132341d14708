"""Reports as one page with no script and no outside file. templates/ has the markup."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from opwright.testing._arrays import Array
from opwright.testing._judge import Report
from opwright.testing._tables import devices, facts, notes, status, tables

_TITLE = "Opwright accuracy report"
# The bins of error / tolerance. Blue is within the tolerance, red beyond it.
_EDGES = np.array([-1, 0, *(4.0**power for power in range(-4, 4)), 3e38], np.float32)
_BINS = (
    ("padding", "#d4d4d8"),
    ("0", "#ffffff"),
    ("1/256", "#e6f0fa"),
    ("1/64", "#d0e2f4"),
    ("1/16", "#b3d0ec"),
    ("1/4", "#8fb9e0"),
    ("1", "#659cd0"),
    ("4", "#f59e42"),
    ("16", "#ea6a2a"),
    ("64", "#d42f24"),
    ("more", "#9c1030"),
    ("NaN, \u221e", "#c400d6"),
)
_FIRST_FAILING_BIN = 7
_MAX_ROWS, _MAX_COLUMNS, _MAX_TICKS, _MAX_CIRCLED = 64, 128, 8, 8


def _counts(ratios: Array) -> Any:
    return np.diff([0, *(np.count_nonzero(ratios <= e) for e in _EDGES), ratios.size]).tolist()


def _step(length: int, max_steps: int) -> int:
    """A power of two, so that cells line up with a kernel's tiles."""
    return 1 << max(math.ceil(length / max_steps) - 1, 0).bit_length()


def _svg_path(mask: Array) -> str:
    """A rectangle for each horizontal stretch of true cells."""
    rows, columns = np.nonzero(np.diff(mask, prepend=False, append=False))
    stretches = zip(rows[::2], columns[::2], columns[1::2], strict=True)
    return "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in stretches)


def _error_map(ratios: Array) -> dict[str, Any]:
    """The tensor as a grid of cells, each with the bin of its worst element."""
    matrix = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    tall, wide = _step(len(matrix), _MAX_ROWS), _step(matrix.shape[1], _MAX_COLUMNS)
    bands = np.array([matrix[row : row + tall].max(0) for row in range(0, len(matrix), tall)])
    worst = np.maximum.reduceat(bands, np.arange(0, matrix.shape[1], wide), axis=1)
    cells, (rows, columns) = np.searchsorted(_EDGES, worst), worst.shape
    failing = np.argwhere(cells >= _FIRST_FAILING_BIN).tolist()
    return {
        "shape": (rows, columns),
        "cell_shape": (tall, wide),
        "leading_axes": list(ratios.shape[:-1]),
        "paths": {int(index): _svg_path(cells == index) for index in np.unique(cells)},
        "circled": failing if len(failing) <= _MAX_CIRCLED else [],  # a few are easy to overlook
        "row_ticks": range(0, rows, _step(rows, _MAX_TICKS)),
        "column_ticks": range(0, columns, _step(columns, _MAX_TICKS)),
    }


def section(report: Report) -> dict[str, Any]:
    """What the page shows of a report. It keeps none of the tensors alive."""
    plots = [
        {"label": label, "status": status(ok), "counts": _counts(it), "map": _error_map(it)}
        for verdict in report.verdicts
        for label, errors, ok in devices(verdict)
        if (it := errors.of_tolerance).size
    ]
    head = {"op": report.call.op.name, "status": status(report.passed), "facts": facts(report)}
    return head | {"tables": tables(report), "notes": notes(report), "plots": plots}


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opwright.testing"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(BINS=_BINS, FIRST_FAILING_BIN=_FIRST_FAILING_BIN, log1p=math.log1p)
    return environment.get_template(name)


def render(sections: list[dict[str, Any]]) -> str:
    """The section of an unusable dump has only an `error`."""
    return template("report.html.j2").render(title=_TITLE, sections=sections)


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return f"<title>{_TITLE}</title>".encode() in file.read(512)
