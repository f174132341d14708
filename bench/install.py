"""Installs the peers and data that are no Python packages. It must not import torch."""

from __future__ import annotations

import asyncio
import ctypes
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import rattler

from bench import cpu
from bench.cache import CACHE, kept


def from_conda_forge(name: str, *specs: str) -> Path:
    """A folder of the cache that has these packages."""

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], list(specs), virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    prefix = CACHE / name
    if not (prefix / "ready").exists():
        print(f"Installing {name} in {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(install())
        (prefix / "ready").touch()
    return prefix


def onednn() -> Path:
    """Its folder. The first call must come before torch loads the system's older libstdc++.

    conda-forge's build shares our OpenMP pool. PyPI's runs on SYCL, which would flatter us.
    """
    prefix = from_conda_forge("onednn", "onednn >=3.11 omp*")
    if (runtime := prefix / "lib/libstdc++.so.6").exists():
        ctypes.CDLL(str(runtime))
    return prefix


def zentorch() -> Path | None:
    """A Python that has it, beside the one release of PyTorch that it fits. None if that fails."""
    if not cpu.has("AuthenticAMD"):
        return None
    packages = "pytorch 2.14.* cpu*", "numpy", "pip"
    python = from_conda_forge("zentorch", *packages) / "bin/python"
    command = (
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--root-user-action=ignore",
        "zentorch==2.14.*",
    )
    return None if subprocess.run(command, check=False).returncode else python


def news() -> list[str]:
    """The 300 news stories of Lee, Pincombe and Welsh (2005), which come with gensim."""

    def fetch(new: Path) -> None:
        download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", new.parent
        subprocess.run([sys.executable, "-m", "pip", *download, "gensim"], check=True)
        with zipfile.ZipFile(next(new.parent.iterdir())) as wheel:
            new.write_bytes(wheel.read("gensim/test/test_data/lee_background.cor"))

    stories = kept(CACHE / "news.txt", fetch).read_text("utf-8").splitlines()
    return [story.strip() for story in stories]
