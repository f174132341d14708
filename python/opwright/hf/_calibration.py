"""From what a user gives as `calibration` to inputs of the model."""

from __future__ import annotations

import os
from pathlib import Path


def read_text(path: str | os.PathLike[str]) -> str:
    """The contents of a calibration file, which is UTF-8 with or without a byte order mark."""
    advice = "it is not UTF-8 text; save it as UTF-8"
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {advice} ({error.reason} at byte {error.start})") from None
    if "\0" in text:  # valid UTF-8, but what UTF-16 and binary files are full of
        raise ValueError(f"{path}: {advice} (it holds NUL bytes)")
    if not text.strip():
        raise ValueError(f"{path}: it has no text")
    return text
