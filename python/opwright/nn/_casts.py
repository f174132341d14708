"""Tensors whose dtype a cast of their module must not change."""

from __future__ import annotations

from collections.abc import Callable

import torch


def keeping_dtypes(
    fn: Callable[[torch.Tensor], torch.Tensor], *fixed: torch.Tensor
) -> Callable[[torch.Tensor], torch.Tensor]:
    """For `Module._apply`: the `fixed` tensors follow `fn` to a device, but not to a dtype."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        result = fn(tensor)
        is_fixed = any(tensor is other for other in fixed)
        return tensor.to(result.device) if is_fixed and result.dtype != tensor.dtype else result

    return convert
