"""Puts tables into docs/performance.md, and reads them back."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from bench.table import Table
from opwright import _output

PAGE = Path("docs/performance.md")


def _place(page: str, key: str) -> re.Match[str]:
    found = re.search(rf"<!-- table {key} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if not found:
        raise LookupError(f"{PAGE} has no place for the table `{key}`")
    return found


def with_table(page: str, table: Table, machine: str) -> str:
    start, end = _place(page, table.key).span(1)
    caption = textwrap.fill(f"{table.title} ({machine}):", 100)
    return page[:start] + "\n".join([caption, "", *table.lines, "", ""]) + page[end:]


def rows(page: str, key: str) -> list[dict[str, str]]:
    lines = [line for line in _place(page, key)[1].splitlines() if line.startswith("| ")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]]


def machine(page: str, key: str) -> str:
    """What the table's caption names."""
    caption = _place(page, key)[1].partition("\n\n")[0].replace("\n", " ")
    return caption.partition(" (")[2].removesuffix("):")


def write(table: Table, machine: str) -> None:
    _output.write_text(PAGE, with_table(PAGE.read_text("utf-8"), table, machine))
