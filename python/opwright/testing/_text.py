"""A report for a terminal, as Markdown and as JSON."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from opwright.testing import _attrs
from opwright.testing._errors import Errors
from opwright.testing._judge import Report, Verdict
from opwright.testing._tables import facts, notes, tables, word


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def terminal(report: Report) -> str:
    parts = [_aligned([list(fact) for fact in facts(report)])]
    parts += [f"{table.title}\n{_aligned([table.header, *table.rows])}" for table in tables(report)]
    parts += ["\n".join(notes(report))] * bool(notes(report))
    return f"{report.call.op.name}: {word(report.passed).upper()}\n" + "\n\n".join(parts)


def code(text: str) -> str:
    """Inside a code span, Markdown has no links, mentions or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def markdown(report: Report) -> str:
    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells).replace('FAIL', '**FAIL**')} |"

    parts = [f"### `{report.call.op.name}`: {word(report.passed).upper()}"]
    parts.append("\n".join(f"- {code(f'{name}: {value}')}" for name, value in facts(report)))
    for table in tables(report):
        rows = [row([cells[0] and code(cells[0]), *cells[1:]]) for cells in table.rows]
        parts += [
            f"{table.title}:",
            "\n".join([row(table.header), "|" + "---|" * len(table.header), *rows]),
        ]
    return "\n\n".join(parts + notes(report))


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else str(value)


def _errors(errors: Errors) -> dict[str, Any]:
    return {
        **{name: getattr(errors, name) for name in ("checked", "outside", "misplaced", "extent")},
        **{n: _number(getattr(errors, n)) for n in ("max_abs", "max_rel", "rms", "max_ulps")},
        "worst": [
            {
                "index": at.index,
                "got": _number(at.got),
                "expected": _number(at.expected),
                "of_tolerance": _number(at.of_tolerance),
            }
            for at in errors.worst
        ],
    }


def _tensor(it: Verdict) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": it.label, "dtype": it.expected.dtype}
    entry["shape"] = it.expected.golden.shape
    entry |= {"passed": it.passed, "tolerance": it.expected.terms(), **_errors(it.errors)}
    if it.other:
        entry["other"] = {"passed": it.other_passed, **_errors(it.other)}
    if it.between:
        entry["between"] = _errors(it.between)
    if it.ratios:
        entry["ratios"] = {name: _number(ratio) for name, ratio in it.ratios.items()}
    return entry


def data(report: Report) -> dict[str, Any]:
    call = report.call
    entry = {
        "file": call.source,
        "passed": report.passed,
        "op": call.op.name,
        "attrs": json.loads(_attrs.to_json(call.op, call.attrs)),
        "metadata": call.metadata,
        "criterion": report.criterion,
        "against": report.other,
        "tensors": list(map(_tensor, report.verdicts)),
        "notes": notes(report),
    }
    if speed := report.speed:
        entry["speed"] = {
            **vars(speed),
            "gop_per_s": _number(speed.gop_per_s),
            "gb_per_s": _number(speed.gb_per_s),
        }
    return entry
