"""Installs the peers that are no Python packages. It must not import torch."""

from __future__ import annotations

import asyncio
import ctypes
import os
import shutil
import sys
from pathlib import Path

import rattler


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
    prefix = Path(os.environ.get("CACHE", "build")).resolve() / "onednn"
    if not (prefix / "ready").exists():
        asyncio.run(_install_onednn(prefix))
    if (runtime := prefix / "lib/libstdc++.so.6").exists():
        ctypes.CDLL(str(runtime))
    return prefix
