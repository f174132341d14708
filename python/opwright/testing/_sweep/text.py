"""The report of a sweep for a terminal, and as Markdown."""

from __future__ import annotations

import re
import textwrap

from opwright.testing._sweep import tables
from opwright.testing._sweep.results import Findings
from opwright.testing._tables import Table
from opwright.testing._terminal import aligned

MARKDOWN_MARK = "<!-- opwright sweep -->"
# Cells that can hold no markup: figures, and our own words.
_PLAIN = re.compile(r"(?:[\w ,%/+-]|(?<=\d)\.(?=\d))*", re.ASCII)


def terminal(results: Findings) -> str:
    parts = [aligned([list(fact) for fact in tables.facts(results)])]
    parts += [f"{it.title}\n{aligned([it.header, *it.rows])}" for it in tables.tables(results)]
    parts += [
        f"{head}\n" + textwrap.indent("\n".join(lines), "  ")
        for head, lines in tables.shrunk(results)
    ]
    parts += ["\n".join(tables.notes(results))] * bool(tables.notes(results))
    name, result = tables.title(results)
    verdict = f"{name}: {result.upper()}"
    return "\n\n".join([f"{verdict}\n{parts[0]}", *parts[1:], verdict])


def markdown(results: Findings) -> str:
    from tabulate import tabulate

    from opwright.testing._markdown import code

    def cell(text: str) -> str:
        if _PLAIN.fullmatch(text) and "_" not in text:
            return text.replace("FAIL", "**FAIL**")
        return code(text).replace("|", "\\|")

    def table(it: Table) -> str:
        rows = [[*map(cell, row)] for row in it.rows]
        return tabulate(rows, [*map(cell, it.header)], "github", disable_numparse=True)

    name, result = tables.title(results)
    parts = [MARKDOWN_MARK, f"### {code(name)}: {result.upper()}"]
    parts.append("\n".join(f"- {code(f'{key}: {value}')}" for key, value in tables.facts(results)))
    parts += map(code, tables.notes(results))
    for it in tables.tables(results):
        parts += [f"#### {it.title}", table(it)]
    for head, lines in tables.shrunk(results):
        parts += [code(head), textwrap.indent("\n".join(lines), "    ")]
    parts += [
        "<details><summary>Every case</summary>",
        table(tables.every_case(results)),
        "</details>",
    ]
    return "\n\n".join(parts)
