"""What the command line picks of the comparison with llama.cpp. It must not import torch."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
ROWS = "decoding", "long", "prompt", "batch", "busy", "bf16", "accuracy", "memory"


@dataclass(frozen=True)
class Selection:
    models: Sequence[str] = tuple(MODELS)
    rows: Sequence[str] = ROWS
    rounds: int | None = None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a part of `models`, which leaves docs/ alone").add_argument
    add("--model", dest="models", nargs="+", choices=MODELS, default=Selection.models)
    add("--rows", nargs="+", choices=ROWS, default=Selection.rows)
    add("--rounds", type=_positive, metavar="N")
