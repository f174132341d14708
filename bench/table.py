"""Markdown tables that are printed as their rows arrive."""

from __future__ import annotations

import statistics


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        self.title, self.columns = title, columns
        self.rows: list[dict[str, str | float]] = []
        print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)

    def add(self, *cells: str | float) -> None:
        self.rows.append(dict(zip(self.columns, cells, strict=True)))
        texts = (c if isinstance(c, str) else f"{c:.{0 if c >= 50 else 2}f}" for c in cells)
        print(f"| {' | '.join(texts)} |", flush=True)

    def summarise(self, column: str) -> None:
        ratios = [float(row[column]) for row in self.rows]
        mean = statistics.geometric_mean(ratios)
        print(f"\n{column}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}.", flush=True)
