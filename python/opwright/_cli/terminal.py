"""What the commands show. Text from a model or a file never reaches a terminal as commands."""

from __future__ import annotations

import re
import sys
from contextlib import suppress

from opwright._printable import printable

# ESC and the C1 controls start sequences, also at the far end of a pipe.
_SEQUENCES = r"\x1b\x80-\x9f"
# All other controls but tab and newline, and what reorders text. Joiners are part of many scripts.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069"


def show(text: str) -> None:
    """A piece of running text, at once."""
    unsafe = f"[{_SEQUENCES}{_CONTROLS * sys.stdout.isatty()}]"
    print(re.sub(unsafe, lambda found: printable(found[0]), text), end="", flush=True)


def remark(line: str) -> None:
    """On stderr. The work goes on if its reader has left."""
    with suppress(OSError):
        print(printable(line, 2000), file=sys.stderr, flush=True)


def complain(message: str, label: str = "") -> None:
    words = message.removeprefix("opwright: ").removeprefix("accelerate: ")
    remark(f"opwright: {label}{' '.join(map(str.strip, filter(None, words.splitlines())))}")
