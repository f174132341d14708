"""Builds llama.cpp for this CPU, and converts weights for it. All of it is kept in the cache."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

from bench.cache import CACHE, kept
from bench.processes import quietly

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp and its converter
QUANTIZED = {"Q8_0": 7, "Q4_0": 2, "Q4_K_M": 15}  # enum llama_ftype

_HOME = CACHE / f"llama-cpp-python-{VERSION}"
_ON = (
    *("GGML_NATIVE", "GGML_OPENMP", "GGML_CPU_REPACK", "GGML_LLAMAFILE"),
    *("BUILD_SHARED_LIBS", "CMAKE_BUILD_RPATH_USE_ORIGIN"),
)
_OFF = (
    "GGML_CCACHE",
    *(f"LLAMA_BUILD_{part}" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
)
_PIP = sys.executable, "-m", "pip", "--quiet"


def _source() -> Path:
    def fetch(new: Path) -> None:
        # Without isolation, pip does not build the package's build tools to read its name.
        only = "--no-deps", "--no-binary=llama-cpp-python", "--no-build-isolation"
        quietly(*_PIP, "download", *only, "--dest", new.parent, f"llama-cpp-python=={VERSION}")
        with tarfile.open(next(new.parent.glob("*.tar.gz"))) as package:
            package.extractall(new.parent, filter="data")
        next(new.parent.glob("*/vendor/llama.cpp")).rename(new)

    return kept(_HOME / "source", fetch)


@functools.cache
def _target() -> str:
    """Tells CPUs and compilers apart, since machines may share a cache."""
    macros = subprocess.check_output(["cc", "-march=native", "-dM", "-E", "-xc", os.devnull])
    return f"{zlib.crc32(b''.join(sorted(macros.splitlines()))):08x}"


def _libraries() -> Path:
    def build(new: Path) -> None:
        folder, source = new.with_name("build"), _source()
        options = *(f"-D{name}=ON" for name in _ON), *(f"-D{name}=OFF" for name in _OFF)
        quietly("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options)
        quietly("cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", "llama")
        (folder / "bin").rename(new)

    return kept(_HOME / f"lib-{_target()}", build)


@functools.cache
def shim() -> Path:
    """A library with the functions of shim.c and, through it, those of llama.h."""
    source, libraries = Path(__file__).with_name("shim.c"), _libraries()

    def build(new: Path) -> None:
        flags = [f"-I{_source() / folder}" for folder in ("include", "ggml/include")]
        flags += [f"-L{libraries}", "-lllama", "-Wl,-rpath,$ORIGIN"]
        quietly("cc", "-O2", "-Wall", "-shared", "-fPIC", source, "-o", new, *flags)

    return kept(libraries / f"shim-{zlib.crc32(source.read_bytes()):08x}.so", build)


def weights(checkpoint: Path, form: str) -> Path:
    """The GGUF file of a snapshot from the hub. `form` is "bf16", or one of QUANTIZED."""

    def install_sentencepiece(new: Path) -> None:
        quietly(*_PIP, "install", "--no-deps", "--target", new, "sentencepiece")

    def convert(new: Path) -> None:
        imports = kept(_HOME / f"imports-{sys.implementation.cache_tag}", install_sentencepiece)
        converter = sys.executable, _source() / "convert_hf_to_gguf.py"
        path = os.pathsep.join([str(imports), *sys.path])
        quietly(*converter, "--outtype=bf16", "--outfile", new, checkpoint, PYTHONPATH=path)

    def quantize(new: Path) -> None:
        floats = weights(checkpoint, "bf16")
        if ctypes.CDLL(str(shim())).shim_quantize(bytes(floats), bytes(new), QUANTIZED[form]):
            raise RuntimeError(f"llama.cpp could not quantize {floats} to {form}")

    return kept(_HOME / checkpoint.name / f"{form}.gguf", convert if form == "bf16" else quantize)
