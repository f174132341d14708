"""The short convolution that Mamba-1 and Mamba-2 have before their scans, and its history."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright.nn._fused import check_plain, refresh_weights
from opwright.nn._mamba_mixer import Mixer, Shapes, check_sizes


class _BoundedConv1d(torch.nn.Conv1d):
    """It keeps its `conv_init`, since tools reset a model's modules one by one, in any order."""

    bound: float | None = None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bound is not None:
            torch.nn.init.uniform_(self.weight, -self.bound, self.bound)


def convolution(
    channels: int, taps: int, bias: bool, bound: float | None = None, **like: Any
) -> torch.nn.Conv1d:
    check_sizes(d_conv=taps)
    options = {"padding": taps - 1, "groups": channels, "bias": bias, **like}
    if bound is None:
        return torch.nn.Conv1d(channels, channels, taps, **options)
    conv = _BoundedConv1d(channels, channels, taps, **options)
    conv.bound = bound
    conv.reset_parameters()
    return conv


class ConvolvingMixer(Mixer):
    """A state's history has the d_conv - 1 tokens that are needed; a cache's has d_conv."""

    conv1d: torch.nn.Conv1d
    activation = "silu"

    @property
    def _width(self) -> int:
        return self.conv1d.kernel_size[0]

    def _ssm_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _state_shapes(self, batch_size: int) -> Shapes:
        history = batch_size, self.conv1d.in_channels, self._width - 1
        return [history, (batch_size, *self._ssm_shape())]

    def _cache_shapes(self, batch_size: int) -> Shapes:
        history = batch_size, self.conv1d.in_channels, self._width
        return [history, (batch_size, *self._ssm_shape())]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """(conv_state, ssm_state) in `dtype`. By default, that of the convolution and float32."""
        history, ssm = self._cache_shapes(batch_size)
        weight = self.conv1d.weight
        return (
            weight.new_zeros(history, dtype=dtype or weight.dtype),
            weight.new_zeros(ssm, dtype=dtype or torch.float32),
        )

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, ...]:
        """Takes [b, 1, d_model] or [b, d_model]. Returns the result, and the updated states."""
        return self._step_on_cache(hidden_states, conv_state, ssm_state)

    def _taps(self) -> tuple[Tensor, Tensor | None]:
        check_plain(self, "conv1d", torch.nn.Conv1d)
        refresh_weights(self.conv1d)
        return self.conv1d.weight[:, 0], self.conv1d.bias

    def _convolve(self, signal: Tensor, history: Tensor | None, seq_idx: Tensor | None) -> Tensor:
        """`signal` and the result are [b, S, channels]."""
        if history is not None:
            history = history[..., history.shape[2] - self._width + 1 :]
        out: Tensor = opwright.causal_conv1d_fn(
            signal.mT, *self._taps(), seq_idx, history, activation="silu"
        )
        return out.mT

    def _convolve_in_place(self, token: Tensor, history: Tensor) -> Tensor:
        return opwright.causal_conv1d_update(token, history, *self._taps(), "silu")


def next_history(history: Tensor, signal: Tensor, seq_idx: Tensor | None) -> Tensor:
    """With zeros for tokens of an earlier sequence. Those in `history` are of sequence 0."""
    length = history.shape[2]
    start = max(signal.shape[1] - length, 0)
    newest = signal[:, start:].detach().mT
    kept = length - newest.shape[2]
    tokens = torch.cat([history[..., length - kept :].float(), newest.float()], 2)
    if seq_idx is None:
        return tokens
    ids = functional.pad(seq_idx[:, None, start:], (kept, 0))
    return tokens.masked_fill(ids != ids[..., -1:], 0)
