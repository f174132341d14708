"""The names and formats of dtypes, and the memory that arrays take."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright import _host

Array: TypeAlias = NDArray[Any]


class Format(NamedTuple):
    epsilon: float  # the ULP of 1
    tiny: float  # the smallest normal number
    limit: float  # from here on, values round to infinity


FLOATS = {
    "float64": Format(2.0**-52, 2.0**-1022, math.inf),
    "float32": Format(2.0**-23, 2.0**-126, 2.0**128 - 2.0**103),
    "bfloat16": Format(2.0**-7, 2.0**-126, 2.0**128 - 2.0**119),
    "float16": Format(2.0**-10, 2.0**-14, 65520.0),
}
INTEGERS = {f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)}
_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, **INTEGERS}
_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{name[0] + str(8 * size): name for name, size in INTEGERS.items()},
}


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _BYTES[self.dtype]


def dtype_named(value: Any) -> str:
    """From a dtype, or a name such as `BF16` or `torch.half`."""
    name = value if isinstance(value, str) else _host.dtype_name(value)
    name = name.strip().lower().rpartition(".")[2]
    return _ALIASES.get(name, name)


def is_number(dtype: str) -> bool:
    return dtype in _BYTES


def spec_of(array: Array) -> Spec:
    return Spec(array.dtype.name, array.shape)


def as_array(value: Any) -> Array:
    """Of an array, or of a torch tensor on any device. It may share their memory."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if _host.dtype_name(value.dtype) == "bfloat16":
        return np.asarray(value.float().numpy(force=True), _host.numpy_dtype("bfloat16"))
    return np.asarray(value.numpy(force=True))


def as_tensor(array: Array) -> Any:
    """A copy as a torch tensor."""
    import torch

    copy = np.array(array, order="C")
    if copy.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def cast(array: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(_host.numpy_dtype(dtype), copy=False)


def ulp_at(values: Any, dtype: str) -> Any:
    """The ULP of `dtype` at float64 values."""
    powers = (np.asarray(values).view(np.int64) & 0x7FF << 52).view(np.float64)
    return np.maximum(powers, FLOATS[dtype].tiny) * FLOATS[dtype].epsilon


def check_memory(nbytes: int) -> None:
    """Under overcommit, allocating too much succeeds, and the process is killed later."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    with contextlib.suppress(OSError, ValueError):
        installed = min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if nbytes > 0.8 * installed:
        raise ValueError(
            f"this needs {nbytes / 1e9:.3g} GB of memory; there are {installed / 1e9:.3g} GB"
        )
