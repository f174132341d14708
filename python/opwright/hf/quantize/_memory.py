"""Handing the memory of replaced weights back to the system. Both steps are only hints."""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_PAGEOUT = 21


def page_out(weight: torch.Tensor) -> None:
    """For a view of a mapped file, which stays in memory as long as any other view of it lives."""
    if _LIBC and not weight.untyped_storage().resizable():
        skipped = -weight.data_ptr() % mmap.PAGESIZE
        length = max(weight.nbytes - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(
            ctypes.c_void_p(weight.data_ptr() + skipped), ctypes.c_size_t(length), _MADV_PAGEOUT
        )


def trim_heap() -> None:
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
