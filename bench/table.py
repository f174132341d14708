"""Markdown tables that are printed as their rows arrive."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

Cell = str | float


def line(cells: Sequence[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def head(columns: Sequence[str]) -> tuple[str, str]:
    return line(columns), "|" + "---|" * len(columns)


def _text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:.{0 if cell >= 50 else 2}f}"


class Table:
    """`key` names its place in docs/performance/, if it has one."""

    def __init__(self, key: str, title: str, *columns: str) -> None:
        self.key, self.title, self.columns = key, title, columns
        self.rows: list[dict[str, Cell]] = []
        self.lines: list[str] = []
        print(f"\n{title}\n")
        self._write(*head(columns))

    def _write(self, *lines: str) -> None:
        self.lines += lines
        print(*lines, sep="\n", flush=True)

    def add(self, *cells: Cell) -> None:
        self.rows.append(dict(zip(self.columns, cells, strict=True)))
        self._write(line([_text(cell) for cell in cells]))

    def add_from(self, python: Path | str, module: str, **environment: str) -> None:
        """The rows that a module sends, when it runs in a process of its own."""
        command = python, "-m", module
        with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as run:
            for row in run.stdout or ():
                self.add(*json.loads(row))
        if run.returncode:
            raise RuntimeError(f"{module} failed")

    def note(self, text: str) -> None:
        self._write("", f"- {text}")

    def summarise(self, *columns: str) -> None:
        self._write("")
        for column in columns:
            ratios = [float(row[column]) for row in self.rows if row[column] != ""]
            mean = statistics.geometric_mean(ratios)
            self._write(f"- {column}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


def verdict(target: float, is_met: bool) -> str:
    return f"{target}{'' if is_met else ', missed'}"


def send(*cells: Cell) -> None:
    """The other end of `Table.add_from`."""
    print(json.dumps(cells), flush=True)
