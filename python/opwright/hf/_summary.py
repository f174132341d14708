from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Summary:
    """What a call did to a model. It prints as a short table.

    Attributes:
        replaced: What each changed module, by name, runs on now.
        left: Why each module that might have been changed was not.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = _table("Replaced", self.replaced) if self.replaced else ["Replaced nothing."]
        return "\n".join(lines + (_table("Left alone", self.left) if self.left else []))


def _table(title: str, notes: dict[str, str]) -> list[str]:
    """A line for each group of modules whose names differ only in numbers."""
    patterns = [(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), note) for name, note in notes.items()]
    counts, names = Counter(patterns), dict(zip(patterns, notes, strict=True))
    rows = [
        (count, (group[0] if count > 1 else names[group]) or "(the model)", group[1])
        for group, count in counts.items()
    ]
    width = max(len(name) for _, name, _ in rows)
    return [f"{title}:", *(f"{count:5} x {name:{width}}  {note}" for count, name, note in rows)]
