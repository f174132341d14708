"""The two RMS norms of `mamba_ssm`, which calls both `RMSNorm`."""

from __future__ import annotations

from typing import Any

import torch

import opwright


class RMSNormGated(torch.nn.RMSNorm):
    """`rmsnorm_gated` with a weight of its own."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        self.register_parameter("bias", None)
        self.group_size, self.norm_before_gate = group_size, norm_before_gate

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        settings: Any = self.eps, self.group_size, self.norm_before_gate
        out: torch.Tensor = opwright.rmsnorm_fn(x, self.weight, self.bias, z, *settings)
        return out


class RMSNorm(torch.nn.RMSNorm):
    """`rms_norm_fn` with a weight of its own. It drops out only in training."""

    eps: float

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
        self.register_parameter("bias", None)
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return opwright.rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )


def normalised(
    norm: torch.nn.RMSNorm,
    x: torch.Tensor,
    z: torch.Tensor | None = None,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> torch.Tensor:
    """With the weight and eps of `norm`, which may be torch's own."""
    eps = 1e-5 if norm.eps is None else norm.eps
    return opwright.rmsnorm_gated(x, norm.weight, None, z, eps, group_size, norm_before_gate)
