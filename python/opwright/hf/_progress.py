"""Progress on stderr: a bar for a person, and plain lines for a pipe or a log."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from tqdm.auto import tqdm

_T = TypeVar("_T")
_LINES = 4  # after the first


def shown(items: Collection[_T], title: str, unit: str, is_wanted: bool = True) -> Iterable[_T]:
    if not (is_wanted and items and sys.stderr):
        return items
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        bar: Iterable[_T] = tqdm(items, title, unit=unit)
        return bar
    return _with_lines(items, title)


def _with_lines(items: Collection[_T], title: str) -> Iterator[_T]:
    def say(done: int) -> None:
        with suppress(OSError):  # the work goes on if the reader has left
            print(f"{title}: {100 * done // total}% ({done}/{total})", file=sys.stderr, flush=True)

    total = len(items)
    say(0)
    for done, item in enumerate(items, 1):
        yield item
        if _LINES * done // total > _LINES * (done - 1) // total:
            say(done)
