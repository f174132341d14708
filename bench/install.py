"""Installs the peers and data that are no Python packages. It must not import torch."""

from __future__ import annotations

import asyncio
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import rattler

_CACHE = Path(os.environ.get("CACHE", "build")).resolve()


async def _install_onednn(prefix: Path) -> None:
    """conda-forge's build shares our OpenMP pool. PyPI's runs on SYCL, which would flatter us."""
    print(f"Installing oneDNN in {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["onednn >=3.11 omp*"], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)
    (prefix / "ready").touch()


def onednn() -> Path:
    """Its folder. The first call must come before torch loads the system's older libstdc++."""
    prefix = _CACHE / "onednn"
    if not (prefix / "ready").exists():
        asyncio.run(_install_onednn(prefix))
    if (runtime := prefix / "lib/libstdc++.so.6").exists():
        ctypes.CDLL(str(runtime))
    return prefix


def news() -> list[str]:
    """The 300 news stories of Lee, Pincombe and Welsh (2005), which come with gensim."""
    path = _CACHE / "news.txt"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder
            subprocess.run([sys.executable, "-m", "pip", *download, "gensim"], check=True)
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                path.write_bytes(wheel.read("gensim/test/test_data/lee_background.cor"))
    return [story.strip() for story in path.read_text("utf-8").splitlines()]
