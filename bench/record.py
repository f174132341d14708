"""A run's figures as a JSON file, from which an interrupted run goes on."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

from bench.table import Table
from opwright import _output


def commit() -> str:
    """Empty outside a git checkout."""
    command = "git rev-parse --short HEAD"
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()


class Record:
    def __init__(self, path: Path, machine: str, commit: str) -> None:
        self._path = path
        self._origin = {"machine": machine, "commit": commit}
        self._tables: dict[str, Any] = {}
        self.published: list[str] = []  # the comparisons whose tables are all in the docs

    def resume(self) -> None:
        if not self._path.exists():
            raise ValueError(f"there is no run to resume: {self._path} does not exist")
        old = json.loads(self._path.read_text("utf-8"))
        for what, now in self._origin.items():
            if old.get(what) != now:
                raise ValueError(
                    f"cannot resume: the {what} was {old.get(what)}, and is {now}. "
                    f"That run finished: {' '.join(old.get('published', ())) or 'nothing'}"
                )
        self._tables, self.published = old["tables"], old["published"]

    def add(self, table: Table) -> None:
        self._tables[table.key] = {"title": table.title, "rows": table.rows}
        self._save()

    def finish(self, name: str) -> None:
        self.published.append(name)
        self._save()

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        content = self._origin | {"published": self.published, "tables": self._tables}
        _output.write_text(self._path, json.dumps(content, indent=1))
