"""Reports as one page with no script and no outside file."""

from __future__ import annotations

import math
from html import escape
from pathlib import Path

import numpy as np

from opwright.testing._arrays import Array
from opwright.testing._errors import Errors
from opwright.testing._judge import Report
from opwright.testing._tables import Table, facts, notes, sides, tables, word

# The classes of error / tolerance. Blue is within the tolerance, red beyond it.
_EDGES = np.array([-1, 0, *(4.0**power for power in range(-4, 4)), 3e38], np.float32)
_CLASSES = (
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
_FIRST_OUTSIDE = 7
_MAP_WIDTH, _MAP_HEIGHT, _MOST_ROWS, _MOST_COLUMNS = 512, 256, 64, 128

_TITLE = "<title>Opwright accuracy report</title>"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c1c22; background: #fff;
       max-width: 1120px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 32px 0 8px } h2 { font-size: 15px; margin: 24px 0 6px }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 16px 3px 0; vertical-align: top; white-space: nowrap }
thead th { border-bottom: 1px solid #999 }
.facts th { font-weight: normal; color: #555 }
.facts td { white-space: normal; overflow-wrap: anywhere }
.pass { color: #17692f } .FAIL { color: #c01c1c; font-weight: bold }
.plots { display: flex; flex-wrap: wrap; gap: 8px 24px }
figure { margin: 0; max-width: 570px } figcaption { color: #555; font-size: 12px }
svg { max-width: 100%; height: auto; font-size: 11px } svg text { fill: #444 }
svg g { shape-rendering: crispEdges }
"""


def _classes(usage: Array) -> Array:
    return np.searchsorted(_EDGES, usage)


def _label(x: float, y: float, text: object, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'


def _figure(width: int, height: int, parts: list[str], caption: str) -> str:
    box = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img"'
    return f"<figure><svg {box}>{''.join(parts)}</svg><figcaption>{caption}</figcaption></figure>"


def _histogram(usage: Array) -> str:
    """Heights are logarithmic, so that one element shows beside millions."""
    up_to = [np.count_nonzero(usage <= edge) for edge in _EDGES]
    counts = np.diff([0, *up_to, usage.size]).tolist()
    step, floor, parts = 42, _MAP_HEIGHT + 18, []
    for i, (count, (name, colour)) in enumerate(zip(counts, _CLASSES, strict=True)):
        height = (_MAP_HEIGHT - 14) * math.log(1 + count) / math.log(1 + max(counts))
        x = i * step + 3
        parts.append(_label(x + 19, floor + 14, name))
        if count:
            box = f'x="{x}" y="{floor - height:.1f}" width="38" height="{height:.1f}"'
            parts.append(f'<rect {box} fill="{colour}" stroke="#777" stroke-width=".5"/>')
            short = f"{count / 1e6:.3g}M" if count >= 1e6 else count
            parts.append(_label(x + 19, round(floor - height - 4), short))
    x = _FIRST_OUTSIDE * step + 1
    parts.append(f'<path d="M{x} 4V{floor}" stroke="#c01c1c" stroke-dasharray="4 3"/>')
    parts.append(_label(x + 5, 12, "tolerance", "start"))
    caption = "Elements by error / tolerance, up to each figure. The scale is logarithmic."
    return _figure(len(_CLASSES) * step + 8, floor + 22, parts, caption)


def _block(length: int, most: int) -> int:
    """A power of two, so that cells line up with a kernel's tiles."""
    return 1 << max(math.ceil(length / most) - 1, 0).bit_length()


def _runs(cells: Array, kind: int) -> str:
    """A path over the cells of one class."""
    rows, columns = np.nonzero(np.diff(cells == kind, prepend=False, append=False))
    runs = zip(rows[::2], columns[::2], columns[1::2], strict=True)
    return "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)


def _map(usage: Array) -> str:
    matrix = usage.reshape(-1, usage.shape[-1] if usage.ndim else 1)
    rows, columns = matrix.shape
    tall, wide = _block(rows, _MOST_ROWS), _block(columns, _MOST_COLUMNS)
    bands = np.array([matrix[row : row + tall].max(0) for row in range(0, rows, tall)])
    cells = _classes(np.maximum.reduceat(bands, np.arange(0, columns, wide), axis=1))
    left, top, height = 52, 18, min(_MAP_HEIGHT, 32 * len(cells))
    across, down = _MAP_WIDTH / cells.shape[1], height / len(cells)
    parts = [f'<g transform="translate({left} {top}) scale({across:g} {down:g})">']
    parts += [f'<path fill="{_CLASSES[k][1]}" d="{_runs(cells, k)}"/>' for k in np.unique(cells)]
    parts.append(
        f'</g><path d="M{left} {top}h{_MAP_WIDTH}v{height}H{left}z" fill="none" stroke="#777"/>'
    )
    if len(wrong := np.argwhere(cells >= _FIRST_OUTSIDE)) <= 8:  # or they would be specks
        for row, column in wrong:
            centre = f'cx="{left + (column + 0.5) * across:g}" cy="{top + (row + 0.5) * down:g}"'
            parts.append(f'<circle {centre} r="9" fill="none" stroke="#c01c1c" stroke-width="2"/>')
    for cell in range(0, cells.shape[1], _block(cells.shape[1], 8)):
        parts.append(_label(left + cell * across, top - 5, cell * wide, "start"))
    for cell in range(0, len(cells), _block(len(cells), 8)):
        parts.append(_label(left - 5, top + cell * down + 9, cell * tall, "end"))
    down_axes = f"Down: the leading axes {list(usage.shape[:-1])}, flattened. " * (usage.ndim > 1)
    caption = (
        f"{down_axes}Across: the last axis. A cell is the worst of {tall} \u00d7 {wide} elements."
    )
    return _figure(left + _MAP_WIDTH + 12, top + height + 22, parts, caption)


def _plots(label: str, errors: Errors, passed: bool) -> str:
    title = f'<h2>{label}: <span class="{word(passed)}">{word(passed)}</span></h2>'
    return f'{title}<div class="plots">{_histogram(errors.usage)}{_map(errors.usage)}</div>'


def _table(table: Table) -> str:
    def cell(text: str) -> str:
        kind = f' class="{text}"' * (text in (word(True), word(False)))
        return f"<td{kind}>{escape(text)}</td>"

    head = "".join(f"<th>{escape(name)}</th>" for name in table.header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    whole = f"<table><thead><tr>{head}</tr></thead>{body}</table>"
    return f'<h2>{table.title}</h2><div class="scroll">{whole}</div>'


def section(report: Report) -> str:
    verdict = word(report.passed)
    lines = "".join(f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in facts(report))
    devices = [side for it in report.verdicts for side in sides(it) if side[1].usage.size]
    summary, *details = map(_table, tables(report))
    return "\n".join(
        [
            f'<h1>{report.call.op.name}: <span class="{verdict}">{verdict.upper()}</span></h1>',
            f'<table class="facts">{lines}</table>',
            summary,
            *(f"<p>{escape(note)}</p>" for note in notes(report)),
            *(_plots(*side) for side in devices if not side[2]),
            *details,
            *(_plots(*side) for side in devices if side[2]),
        ]
    )


def unusable(message: str) -> str:
    return f'<h1><span class="FAIL">UNUSABLE</span></h1><p>{escape(message)}</p>'


def page(sections: list[str]) -> str:
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"{_TITLE}\n<style>{_STYLE}</style>",
            *sections,
            "</html>\n",
        ]
    )


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _TITLE.encode() in file.read(512)
