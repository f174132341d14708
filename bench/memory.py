"""Memory that treats all contenders alike."""

from __future__ import annotations

import math
import mmap

import torch

COLD_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20


def huge_empty(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """On huge pages where the system has them."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(pages, dtype=torch.uint8)
    return raw[-raw.data_ptr() % _HUGE_PAGE :][:size].view(dtype).view(shape)


def copy_count(tensor: torch.Tensor, *, cold: bool) -> int:
    """One; or if `cold`, so many that each copy has left the caches by its turn."""
    return math.ceil(COLD_BYTES / tensor.nbytes) if cold else 1


def copies(tensor: torch.Tensor, *, cold: bool) -> list[torch.Tensor]:
    """Of a dense tensor."""
    count = copy_count(tensor, cold=cold)
    pool = huge_empty(count, math.ceil(tensor.numel() / 64) * 64, dtype=tensor.dtype)
    return [row.as_strided(tensor.shape, tensor.stride()).copy_(tensor) for row in pool]
