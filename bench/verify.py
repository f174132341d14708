"""`opwright verify`, as a whole command, beside a float64 NumPy product of as many operations."""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.table import Table
from bench.timing import race

# The backward pass's operations alone count, though verifying it takes the forward pass too.
_CASES = {
    "quant_matmul 4096 4096 4096": 2 * 4096**3,
    "compressor C4A S=2048 H=4096": 8 * 2048 * 4096 * 1024,
    "compressor_grad C4A S=2048 H=4096": 8 * 2048 * 4096 * 1024,
}


def _opwright(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "opwright", *words], check=True, capture_output=True)


def compare() -> Iterator[Table]:
    table = Table(
        "verify",
        "`opwright verify` from start to report",
        "dump",
        "verify, s",
        "NumPy, s",
        "times as long",
    )
    with tempfile.TemporaryDirectory() as folder:
        case, path = Path(folder, "case.safetensors"), Path(folder, "dump.safetensors")
        for words, operations in _CASES.items():
            _opwright("case", *words.split(), "-o", case)
            _opwright("run", case, "-o", path)
            a, b = np.random.rand(operations // (2 * 4096**2), 4096), np.random.rand(4096, 4096)
            result = race(
                {
                    "verify": functools.partial(_opwright, "verify", path),
                    "NumPy": functools.partial(np.matmul, a, b),
                },
                fewest_rounds=5,
            )
            ratio = result.speedup("NumPy", over="verify")
            table.add(words, result.seconds("verify"), result.seconds("NumPy"), ratio)
    yield table
