"""Finds an OpenMP runtime for the extension on a system that has none.

The system's runtime, that of our manylinux wheel and torch's are all `libgomp.so.1`, so the process
gets whichever is loaded first, and one pool of threads. torch's is old, and libraries that need a
newer one would then fail to load. So it is only our last resort.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
from pathlib import Path

try:
    importlib.import_module("opwright._native")
except ImportError:  # if this does not help, the next import reports it
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        for library in Path(torch.origin).parent.glob("lib/libgomp.so.1"):
            ctypes.CDLL(str(library))
