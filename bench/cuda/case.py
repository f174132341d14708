"""What a family's module lists in its `CASES`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Inputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Case:
    """`ours` and `peer` take what `make` gives, and return a tensor or a tuple of them.

    The peer is the best that plain PyTorch can do. It is also compiled, and both are recorded as
    CUDA graphs, so it must not wait for the GPU. Each result must be within `tolerance` times its
    largest magnitude of the peer's.
    """

    op: str
    shape: str
    make: Callable[[], Inputs]
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    tolerance: float = 0
    operations: float = 0  # of matrix products
    unit: torch.dtype = torch.bfloat16  # of their operands


def tensors_in(results: Any) -> Inputs:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
