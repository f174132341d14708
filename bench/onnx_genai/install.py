"""Installs ONNX Runtime GenAI, and converts models for it. All of it is kept in the cache."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from bench.cache import CACHE, kept
from bench.processes import quietly

VERSION = "0.18.0"
INT8, INT4, K_QUANT = "ORT, int8", "ORT, int4", "ORT, k_quant"

# The builder's precision and options. The products take int8 activations by default.
_RECIPES = {
    INT8: ("int8", "block_size=64"),
    INT4: ("int4", "block_size=64"),
    K_QUANT: ("int4", "algo_config=k_quant_last"),
}
_HOME = CACHE / f"onnxruntime-genai-{VERSION}"


def packages() -> Path:
    """A folder for `sys.path`. ONNX Runtime itself is the one of the other comparisons."""

    def install(new: Path) -> None:
        names = f"onnxruntime-genai=={VERSION}", "onnx-ir"
        quietly(sys.executable, "-m", "pip", "install", "--no-deps", "--target", new, *names)

    return kept(_HOME / f"imports-{sys.implementation.cache_tag}", install)


def can_convert(checkpoint: Path) -> bool:
    """The builder does not know Granite's mixture of experts."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    return bool(config["model_type"] != "granitemoe")


def model(checkpoint: Path, form: str) -> Path:
    """The folder of a snapshot from the hub in this form. Its head sees only the last token."""
    precision, *options = _RECIPES[form]

    def convert(new: Path) -> None:
        quietly(
            *(sys.executable, packages() / "onnxruntime_genai/models/builder.py"),
            *("--input", checkpoint, "--output", new, "--cache_dir", new.with_name("scratch")),
            *("--precision", precision, "--execution_provider", "cpu"),
            *("--extra_options", "hf_token=false", "prune_lm_head=true", *options),
            PYTHONPATH=os.pathsep.join([str(packages()), *sys.path]),
        )

    return kept(_HOME / checkpoint.name / "-".join(_RECIPES[form]), convert)


def weight_bytes(checkpoint: Path, form: str) -> int:
    return (model(checkpoint, form) / "model.onnx.data").stat().st_size
