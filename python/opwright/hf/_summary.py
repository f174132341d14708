from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass(repr=False)
class Summary:
    """What a call did to a model. It prints as a short table.

    Attributes:
        replaced: What each changed module, by name, runs on now.
        left: Why each other module that might have been changed, or quantized, was not.
        bytes_before: The size of the parameters and buffers before quantizing, or else None.
        bytes_after: Their size after it.
        calibration: What calibration saw and did, or None if there was none.
        path: How a transformers model runs in inference: "programs", or "modules, since" and the
            reason. None for any other model, and after `restore`.
        loop: Whose loop `generate` runs around the programs, or None without them.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    # Plain defaults belong to the class, so they also serve pickles that lack the field.
    bytes_before: int | None = None
    bytes_after: int | None = None
    calibration: str | None = None
    path: str | None = None
    loop: str | None = None

    def __repr__(self) -> str:
        lines = _table("Replaced", self.replaced) if self.replaced else ["Replaced nothing."]
        if self.left:
            lines += _table("Left alone", self.left)
        if self.path:
            lines.append(f"Path: {self.path}")
        if self.loop:
            lines.append(f"The loop of generate: {self.loop}")
        if self.calibration:
            lines.append(f"Calibration: {self.calibration}")
        if self.bytes_before is not None and self.bytes_after is not None:
            before, after = map(size_in_words, (self.bytes_before, self.bytes_after))
            lines.append(f"Size: {before} before, {after} after")
        return "\n".join(lines)


def bytes_of(model: torch.nn.Module) -> int:
    """A tensor that several modules share counts once."""
    tensors = (*model.parameters(), *model.buffers())
    return sum(t.numel() * t.element_size() for t in tensors if not torch.nn.parameter.is_lazy(t))


def size_in_words(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.2f} {name}"


def with_stars(name: str) -> str:
    """A glob for the modules whose names differ from this one only in numbers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _table(title: str, notes: dict[str, str]) -> list[str]:
    """A line for each group of modules whose names differ only in numbers."""
    patterns = [(with_stars(name), note) for name, note in notes.items()]
    counts, names = Counter(patterns), dict(zip(patterns, notes, strict=True))
    rows = [
        (count, (group[0] if count > 1 else names[group]) or "(the model)", group[1])
        for group, count in counts.items()
    ]
    width = max(len(name) for _, name, _ in rows)
    return [f"{title}:", *(f"{count:5} x {name:{width}}  {note}" for count, name, note in rows)]
