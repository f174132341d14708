"""When PyTorch's GEMM is faster than ours: oneDNN runs 16-bit floats on Intel's AMX units."""

from __future__ import annotations

import torch

from opwright._torch import private as torch_private

_DTYPES = torch_private.amx_dtypes() if torch.backends.mkldnn.is_available() else set()

_MAX_ROWS = 8  # up to this, a GEMM is bound by memory bandwidth, so AMX gains nothing


def amx_is_faster(dtype: torch.dtype, rows: int) -> bool:
    """For `rows` rows times one matrix of weights, which are of `dtype`."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    return dtype in _DTYPES and rows > _MAX_ROWS
