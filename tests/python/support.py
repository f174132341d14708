import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def run(*command, expect=0, env=None, **options):
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=environment,
        timeout=900,
        **options,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def assert_identical(got, want):
    assert type(got) is type(want)
    if isinstance(got, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    else:
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
