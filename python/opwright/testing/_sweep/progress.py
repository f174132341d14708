"""Showing how far a sweep has got."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import time
from collections.abc import Iterator

from opwright._printable import printable
from opwright.testing._sweep.running import Progress


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere, a line for each tenth of the cases once a sweep is slow."""
    start, shown = time.monotonic(), 0

    def print_lines(done: int, total: int, _: str) -> None:
        nonlocal shown
        if time.monotonic() - start > 2 and 10 * done // total > shown:
            shown = 10 * done // total
            print(f"{title}: {done} of {total} cases", file=sys.stderr, flush=True)

    if not sys.stderr.isatty() or not importlib.util.find_spec("tqdm"):
        yield print_lines
        return
    from tqdm import tqdm

    layout = "{n}/{total} |{bar:20}| {elapsed} {desc}"
    with tqdm(bar_format=layout, leave=False, dynamic_ncols=True) as bar:

        def show(done: int, total: int, now: str) -> None:
            bar.total, bar.n = total, done
            bar.set_description_str(printable(now))

        yield show
