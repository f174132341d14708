"""Handing the memory of replaced weights back to the system."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_PAGEOUT = 21
_SPILL: ContextVar[Callable[[], None] | None] = ContextVar("spill", default=None)


def page_out(weight: torch.Tensor) -> None:
    """For a view of a mapped file, which stays in memory as long as any other view of it lives."""
    if _LIBC and weight.data_ptr() and not weight.untyped_storage().resizable():
        skipped = -weight.data_ptr() % mmap.PAGESIZE
        length = max(weight.nbytes - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(
            ctypes.c_void_p(weight.data_ptr() + skipped), ctypes.c_size_t(length), _MADV_PAGEOUT
        )


def trim_heap() -> None:
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def is_exhausted(error: Exception) -> bool:
    """PyTorch reports a lack of memory as a RuntimeError."""
    return isinstance(error, MemoryError) or "allocate memory" in str(error)


def after_layer() -> None:
    """The quantizer calls this each time that it has replaced a layer."""
    if spill := _SPILL.get():
        spill()
    trim_heap()


@contextmanager
def spilling(spill: Callable[[], None]) -> Iterator[None]:
    """Meanwhile `spill` is called after each layer, and may move that out of memory."""
    token = _SPILL.set(spill)
    try:
        yield
    finally:
        _SPILL.reset(token)
