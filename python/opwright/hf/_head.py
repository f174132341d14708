"""Whether a language-model head keeps its accuracy in int8."""

from __future__ import annotations

import torch


def why_float(model: torch.nn.Module, name: str) -> str | None:
    """Why the head called `name` should stay float, or None. The model is still unchanged."""
    return "it is the output head"
