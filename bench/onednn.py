"""oneDNN as a peer: called through bench/onednn.c."""

from __future__ import annotations

import ctypes
import functools
import itertools
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

from bench import install
from bench.int8_problem import Problem
from bench.memory import copies


@functools.cache
def _library() -> ctypes.CDLL:
    prefix = install.onednn()
    shim = Path("build/onednn.so").resolve()
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-ldnnl"]
    flags += [f"-Wl,--disable-new-dtags,-rpath,{prefix}/lib"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", shim, *flags], check=True)
    library = ctypes.CDLL(str(shim))
    library.matmul_size.restype = library.matmul_packed_size.restype = ctypes.c_size_t
    library.matmul_kernel.restype = library.onednn_version.restype = ctypes.c_char_p
    return library


def version() -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    runtime = _library().onednn_version(*map(ctypes.byref, parts))
    if runtime != b"OpenMP":
        raise RuntimeError("this oneDNN does not run on OpenMP, which would flatter us")
    return ".".join(str(part.value) for part in parts)


def _pointer(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _check(status: int) -> None:
    if status:
        raise RuntimeError("a call to oneDNN failed; ONEDNN_VERBOSE=all says why")


class _Matmul:
    """out = a @ b * b_scale * a_scale. A uint8 `a` has the zero point 128."""

    def __init__(
        self, a: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor, out: torch.Tensor
    ) -> None:
        library = _library()
        self._tensors = a, a_scale, b_scale, out
        self._handle = ctypes.create_string_buffer(library.matmul_size())
        sizes = map(ctypes.c_int64, (*out.shape, a.shape[1]))
        _check(
            library.matmul_create(self._handle, *sizes, a.dtype == torch.uint8, out.itemsize == 4)
        )
        _check(library.matmul_bind(self._handle, *map(_pointer, self._tensors)))
        self.kernel: str = library.matmul_kernel(self._handle).decode()
        self.packed_size: int = library.matmul_packed_size(self._handle)
        self.run = functools.partial(library.matmul_run, self._handle)

    def pack(self, column_major: torch.Tensor, packed: torch.Tensor) -> None:
        _check(_library().matmul_pack(self._handle, _pointer(column_major), _pointer(packed)))


def _contender(p: Problem, a: torch.Tensor) -> Callable[[], object]:
    matmul = _Matmul(a, p.a_scale, p.b_scale, p.out)
    if "ref" in matmul.kernel:
        raise RuntimeError(f"oneDNN fell back to {matmul.kernel}, which would flatter us")
    packed = torch.empty(matmul.packed_size, dtype=torch.uint8)
    matmul.pack(p.b, packed)
    weights = itertools.cycle([(_pointer(w), w) for w in copies(packed, cold=p.is_cold)])
    return lambda: matmul.run(next(weights)[0])


def contenders(p: Problem) -> dict[str, Callable[[], object]]:
    """With either kind of activations. They write to p.out."""
    return {"int8": _contender(p, p.a), "uint8": _contender(p, p.a.view(torch.uint8) ^ 128)}
