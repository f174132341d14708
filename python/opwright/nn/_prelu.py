from __future__ import annotations

from typing import Any

import torch

import opwright
from opwright import _schema


class PReLU(torch.nn.Module):
    """`torch.nn.PReLU` with the same arguments and state dict.

    Args:
        num_parameters: 1, or the number of channels.
        init: The initial slope.
        data_format: "NCHW" has the channels on axis 1, whatever the strides; "NHWC" on the last.
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        formats = _schema.find("prelu").attrs[0].choices
        if data_format not in formats:
            raise ValueError(
                f"data_format must be one of {', '.join(formats)}, got {data_format!r}"
            )
        self.num_parameters = num_parameters
        self.init = init
        self.data_format: Any = data_format
        self.weight = torch.nn.Parameter(torch.empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, self.init)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.num_parameters == 1:
            return opwright.prelu(input, self.weight, self.data_format, "all")
        return opwright.prelu(input, self.weight, self.data_format, "channel")

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}, data_format={self.data_format!r}"
