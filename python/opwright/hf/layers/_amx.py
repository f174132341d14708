"""Where PyTorch's products beat ours: oneDNN multiplies 16-bit floats on Intel's matrix units."""

from __future__ import annotations

import torch

from opwright._torch import private as torch_private

_DTYPES = torch_private.amx_dtypes() if torch.backends.mkldnn.is_available() else set()

_MOST_ROWS = 8  # up to which a product waits for its weights, and not for arithmetic


def amx_is_faster(dtype: torch.dtype, rows: int) -> bool:
    """For `rows` rows times one matrix of weights, which are of `dtype`."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    return dtype in _DTYPES and rows > _MOST_ROWS
