"""Makes the extension and PyTorch share one OpenMP runtime, whichever is imported first.

Two runtimes would each keep a pool of threads spinning. A torch wheel brings its own, so that one
is loaded, without importing torch, before the extension looks for any.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import sys
from pathlib import Path


def _load_torchs_runtime() -> None:
    if "torch" in sys.modules:
        return
    spec = importlib.util.find_spec("torch")
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        for library in sorted(Path(folder, "lib").glob("libgomp*.so*"))[:1]:
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


with contextlib.suppress(ImportError, OSError):  # then the system's runtime serves
    _load_torchs_runtime()
