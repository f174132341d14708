"""Installs the peers that are no Python packages. It must not import torch."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path


def _install_onednn(prefix: Path) -> None:
    """conda-forge's build shares our OpenMP pool. Without conda, PyPI's TBB build serves."""
    print(f"Installing oneDNN in {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda:
        command = [conda, "create", "-qy", "-p", str(prefix), "--override-channels"]
        command += ["-c", "conda-forge", "onednn>=3.11", "onednn=*=omp*"]
    else:
        command = [sys.executable, "-m", "pip", "install", "-qI", "--prefix", str(prefix)]
        command += ["--no-warn-script-location", "onednn-devel>=2026"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    (prefix / "ready").touch()


def onednn() -> Path:
    """Its folder. The first call must come before torch loads the system's older libstdc++."""
    prefix = Path(os.environ.get("CACHE", "build")).resolve() / "onednn"
    if not (prefix / "ready").exists():
        _install_onednn(prefix)
    if (runtime := prefix / "lib/libstdc++.so.6").exists():
        ctypes.CDLL(str(runtime))
    return prefix
