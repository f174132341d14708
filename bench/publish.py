"""Puts tables into docs/performance.md, and draws the README's chart from that page."""

from __future__ import annotations

import re
import statistics
import textwrap
from pathlib import Path

from bench.table import Table
from opwright import _output

PAGE, CHART = Path("docs/performance.md"), Path("docs/speed.svg")

# The label, the table, its column of ratios, and text that selects its rows.
BARS = (
    ("W8A8, packed weights\nbeside oneDNN", "w8a8-packed", "to oneDNN", ""),
    ("W8A8, plain weights\nbeside torch._int_mm", "w8a8-plain", "ratio", ""),
    ("Mixture of experts, forward\nbeside PyTorch", "moe-bfloat16", "ratio", ""),
    ("Mixture of experts, with backward\nbeside PyTorch", "moe-backward", "ratio", ""),
    ("Mamba scans, forward\nbeside PyTorch", "scans", "ratio", "forward"),
    ("Mamba scans, with backward\nbeside PyTorch", "scans", "ratio", "and backward"),
    ("KV compressor, with backward\nbeside PyTorch", "compressor-backward", "ratio", ""),
    ("PReLU, with backward\nbeside PyTorch", "prelu-backward", "ratio", ""),
)


def _place(page: str, key: str) -> re.Match[str]:
    found = re.search(rf"<!-- table {key} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if not found:
        raise LookupError(f"{PAGE} has no place for the table `{key}`")
    return found


def with_table(page: str, table: Table, machine: str) -> str:
    start, end = _place(page, table.key).span(1)
    caption = textwrap.fill(f"{table.title} ({machine}):", 100)
    return page[:start] + "\n".join([caption, "", *table.lines, "", ""]) + page[end:]


def ratios(page: str, key: str, column: str, words: str) -> list[float]:
    lines = [line for line in _place(page, key)[1].splitlines() if line.startswith("| ")]
    head, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return [float(row[head.index(column)]) for row in rows if words in " ".join(row)]


def write(table: Table, machine: str) -> None:
    _output.write_text(PAGE, with_table(PAGE.read_text("utf-8"), table, machine))


def draw() -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    page = PAGE.read_text("utf-8")
    groups = [ratios(page, *bar[1:]) for bar in BARS]
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    for row, group in enumerate(groups):
        mean = statistics.geometric_mean(group)
        axes.barh(row, mean - 1, 0.6, left=1, color="#9ecae1")
        axes.plot(group, [row] * len(group), "o", color="#08519c", markersize=3, alpha=0.7)
        axes.text(max(group) * 1.06, row, f"{mean:.2f}x", va="center", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [1, 1.5, 2, 3, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(0.9 * min(1, *map(min, groups)), 1.5 * max(map(max, groups)))
    axes.set_yticks(range(len(BARS)), [bar[0] for bar in BARS])
    axes.invert_yaxis()
    axes.set_title("Opwright's speed, as a multiple of the peer's best", loc="left", weight="bold")
    axes.set_xlabel("A dot is one shape; a bar and its figure are the geometric mean.")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    settings = mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opwright"})
    with settings, _output.new_file(CHART) as new:
        figure.savefig(new, format="svg", metadata={"Date": None, "Creator": None})
