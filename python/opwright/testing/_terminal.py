"""A report for a terminal. Unlike Markdown and HTML, it must work with NumPy alone."""

from __future__ import annotations

from opwright.testing._judge import Report
from opwright.testing._tables import facts, notes, status, tables


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def render(report: Report) -> str:
    parts = [aligned([list(fact) for fact in facts(report)])]
    parts += [f"{table.title}\n{aligned([table.header, *table.rows])}" for table in tables(report)]
    parts += ["\n".join(notes(report))] * bool(notes(report))
    return f"{report.call.op.name}: {status(report.passed).upper()}\n" + "\n\n".join(parts)
