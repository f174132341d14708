"""What the command line picks of `models` and of `low_bit`. It must not import torch."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


@dataclass(frozen=True)
class OfModels:
    models: Sequence[str] = tuple(MODELS)
    schemes: Sequence[str] = ("w8a8", "w4a8")
    rows: Sequence[str] = (
        *("decoding", "prompt", "transformers", "onnx", "long", "batch", "busy", "bf16"),
        *("accuracy", "calibration", "memory"),
    )
    rounds: int | None = None


@dataclass(frozen=True)
class OfLowBit:
    formats: Sequence[str] = ("u4-32", "u4-32z", "u4-128", "u4-128z", "u8-128", "mxfp4", "fp8")
    shapes: Sequence[str] = ("2048x2048", "4096x4096", "14336x4096", "4096x14336")
    m: Sequence[int] = (1, 4, 16, 64, 512)
    no_peers: bool = False


WHOLE: dict[str, Any] = {"models": OfModels(), "low_bit": OfLowBit()}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a part of `models`, which leaves docs/ alone").add_argument
    add("--model", dest="models", nargs="+", choices=OfModels.models)
    add("--scheme", dest="schemes", nargs="+", choices=OfModels.schemes)
    add("--rows", nargs="+", choices=OfModels.rows)
    add("--rounds", type=_positive, metavar="N")
    add = parser.add_argument_group("a part of `low_bit`, which leaves docs/ alone").add_argument
    add("--format", dest="formats", nargs="+", choices=OfLowBit.formats)
    add("--shape", dest="shapes", nargs="+", choices=OfLowBit.shapes, help="n and k")
    add("--m", nargs="+", type=int, choices=OfLowBit.m)
    add("--no-peers", action="store_true", default=None, help="without ONNX Runtime and PyTorch")


def take_parts(given: dict[str, Any]) -> dict[str, Any]:
    """Removes these options from the parsed ones. Returns the part of each narrowed comparison."""
    parts = {}
    for name, whole in WHOLE.items():
        options = {field: given.pop(field) for field in vars(whole)}
        if chosen := {field: value for field, value in options.items() if value is not None}:
            parts[name] = dataclasses.replace(whole, **chosen)
    return parts
