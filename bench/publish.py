"""Puts tables into the pages of docs/performance/, and reads them back.

A table's place is between `<!-- table KEY -->` and `<!-- end -->`, on whichever page has that mark.
One line of each page names the machine. A table that is from another one says so below itself.
"""

from __future__ import annotations

import re
import statistics
import textwrap
from pathlib import Path

from bench.table import Table
from opwright import _output

FOLDER = Path("docs/performance")

_PAGE_MACHINE = re.compile(r"Measured on (.+)\.\n")
_OWN_MACHINE = re.compile(r"This table is from (.+)\.\n\n")


def _place(text: str, mark: str) -> re.Match[str]:
    found = re.search(rf"<!-- {mark} -->\n(.*?)<!-- end -->", text, re.DOTALL)
    if not found:
        raise LookupError(f"the page has no place marked `<!-- {mark} -->`")
    return found


def filled(text: str, mark: str, content: str) -> str:
    start, end = _place(text, mark).span(1)
    return text[:start] + content + text[end:]


def page_of(key: str) -> Path:
    for page in sorted(FOLDER.glob("*.md")):
        if f"<!-- table {key} -->" in page.read_text("utf-8"):
            return page
    raise LookupError(f"{FOLDER} has no place for the table `{key}`")


def _tables(text: str) -> dict[str, tuple[str, str]]:
    """The text and the machine of each table that has been measured."""
    usual = _PAGE_MACHINE.search(_place(text, "machine")[1])
    tables = {}
    for key in re.findall(r"<!-- table (\S+) -->", text):
        content = _place(text, f"table {key}")[1]
        if content.strip() and (named := _OWN_MACHINE.search(content) or usual):
            tables[key] = _OWN_MACHINE.sub("", content), named[1]
    return tables


def with_table(text: str, table: Table, machine: str) -> str:
    content = "\n".join([textwrap.fill(f"{table.title}:", 100), "", *table.lines, "", ""])
    tables = _tables(text) | {table.key: (content, machine)}
    usual = statistics.mode(its for _, its in tables.values())
    for key, (content, its) in tables.items():
        note = "" if its == usual else f"This table is from {its}.\n\n"
        text = filled(text, f"table {key}", content + note)
    return filled(text, "machine", f"Measured on {usual}.\n")


def write(table: Table, machine: str) -> None:
    page = page_of(table.key)
    _output.write_text(page, with_table(page.read_text("utf-8"), table, machine))


def rows(key: str) -> list[dict[str, str]]:
    content = _place(page_of(key).read_text("utf-8"), f"table {key}")[1]
    lines = [line for line in content.splitlines() if line.startswith("| ")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]]


def machine(key: str) -> str:
    return _tables(page_of(key).read_text("utf-8"))[key][1]
