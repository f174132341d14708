"""A report as Markdown."""

from __future__ import annotations

import re

from tabulate import tabulate

from opwright._printable import printable
from opwright.testing._judge import Report
from opwright.testing._tables import facts, notes, status, tables


def code(text: str) -> str:
    """Inside a code span, Markdown has no links, mentions or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def render(report: Report) -> str:
    parts = [f"### {code(printable(report.call.op.name))}: {status(report.passed).upper()}"]
    parts.append("\n".join(f"- {code(f'{name}: {value}')}" for name, value in facts(report)))
    for table in tables(report):
        rows = [
            [tensor and code(tensor), *(cell.replace("FAIL", "**FAIL**") for cell in cells)]
            for tensor, *cells in table.rows
        ]
        parts += [f"{table.title}:", tabulate(rows, table.header, "github", disable_numparse=True)]
    return "\n\n".join(parts + notes(report))


def render_unusable(message: str) -> str:
    return f"### UNUSABLE\n\n{code(message)}"
