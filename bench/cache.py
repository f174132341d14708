"""What is slow to fetch or to make, and is kept between runs."""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

_DEFAULT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opwright")
CACHE = Path(os.environ.get("CACHE") or _DEFAULT).resolve()


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """Unless it exists, `make` writes this file or folder at a path in an empty folder.

    It appears whole or not at all. A second run that needs it waits for the first.
    """
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            print(f"Making {path}", file=sys.stderr)
            scratch = path.with_name(f".{path.name}.part")
            shutil.rmtree(scratch, ignore_errors=True)  # of a killed run
            scratch.mkdir()
            try:
                make(scratch / path.name)
                (scratch / path.name).rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path
