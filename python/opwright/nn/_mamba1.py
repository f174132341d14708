from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright.nn._fused import check_plain, refresh_weights
from opwright.nn._mamba_conv import ConvolvingMixer, convolution, next_history
from opwright.nn._mamba_mixer import (
    StepRange,
    check_sizes,
    draw_step_biases,
    float32_parameter,
    step_range,
)
from opwright.nn._mamba_state import InferenceParams, MambaState


class _StepProjection(torch.nn.Linear):
    """It initialises itself, since tools reset a model's modules one by one, in any order."""

    def __init__(
        self, rank: int, width: int, steps: StepRange, scale: float, is_constant: bool, **like: Any
    ) -> None:
        self._steps, self._bound, self._is_constant = steps, scale / math.sqrt(rank), is_constant
        super().__init__(rank, width, **like)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.uniform_(self._bound if self._is_constant else -self._bound, self._bound)
        draw_step_biases(self.bias, self._steps)


class Mamba(ConvolvingMixer):
    """A Mamba-1 layer: a projection, a short convolution, the selective scan and a projection.

    The arguments and parameters are those of `mamba_ssm`.

    Args:
        expand: The scan has expand * d_model channels.
        dt_rank: The rank of the step sizes' projection; "auto" is d_model / 16, rounded up.
        dt_min, dt_max, dt_init_floor: Step sizes start log-uniform, and at least at the floor.
        dt_init, dt_scale: That projection starts at dt_scale / sqrt(dt_rank), or uniform within it.
        use_fast_path: Has no effect.
        layer_idx: The layer's key in `inference_params`.
        dtype: That of the projections and the convolution. `A_log` and `D` stay float32.
    """

    _float32 = _undecayed = "A_log", "D"

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | Literal["auto"] = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: Literal["random", "constant"] = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, expand, layer_idx)
        if dt_init not in ("random", "constant"):
            raise ValueError(f'dt_init must be "random" or "constant", got {dt_init!r}')
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        check_sizes(dt_rank=self.dt_rank)
        self.d_conv, self.use_fast_path = d_conv, use_fast_path
        steps, width = step_range(dt_min, dt_max, dt_init_floor), self.d_inner
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = torch.nn.Linear(d_model, 2 * width, bias, **like)
        self.conv1d = convolution(width, d_conv, conv_bias, **like)
        self.x_proj = torch.nn.Linear(width, self.dt_rank + 2 * d_state, bias=False, **like)
        is_constant = dt_init == "constant"
        self.dt_proj = _StepProjection(self.dt_rank, width, steps, dt_scale, is_constant, **like)
        self.A_log = float32_parameter(width, d_state, device=device)
        self.D = float32_parameter(width, device=device)
        self.out_proj = torch.nn.Linear(width, d_model, bias, **like)
        self._initialise()
        self._mark()

    @torch.no_grad()
    def _initialise(self) -> None:
        self.A_log.fill_(1).copy_(self.A_log.cumsum(1).log())
        self.D.fill_(1)

    def _mark(self) -> None:
        """Upstream's models set all biases to zero that lack `_no_reinit`."""
        super()._mark()
        if isinstance(bias := getattr(self.dt_proj, "bias", None), torch.nn.Parameter):
            vars(bias).setdefault("_no_reinit", True)

    def _ssm_shape(self) -> tuple[int, ...]:
        return self.d_inner, self.d_state

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: InferenceParams | MambaState | None = None,
        *,
        state: MambaState | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        """From [b, S, d_model] to the same shape.

        With a state, which may also come second, the tokens continue the sequences that it has
        seen. No gradient reaches those. `seq_idx` [b, S] numbers the sequences in each row.
        """
        if isinstance(inference_params, MambaState) and state is None:
            state, inference_params = inference_params, None
        return self._run(hidden_states, state, inference_params, seq_idx=seq_idx)

    def _mix(
        self, u: Tensor, past: Sequence[Tensor], **packing: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        check_plain(self, "dt_proj", torch.nn.Linear)
        refresh_weights(self.dt_proj)
        seq_idx, projected = packing.get("seq_idx"), self.in_proj(u)
        signal, z = projected.chunk(2, -1)
        if past and seq_idx is None and self._can_step(projected):
            return self.out_proj(self._step(signal[:, 0], z[:, 0], *past)[:, None]), past
        history, ssm = past or (None, None)
        x = self._convolve(signal, history, seq_idx)
        dt, B, C = self._select(x)
        scanned = opwright.selective_scan_fn(
            x.mT,
            dt.mT,
            -self.A_log.float().exp(),
            B.mT,
            C.mT,
            self.D,
            z.mT,
            self.dt_proj.bias,
            delta_softplus=True,
            return_last_state=bool(past),
            initial_state=ssm,
            seq_idx=seq_idx,
        )
        if history is None:
            return self.out_proj(scanned.mT), ()
        return self.out_proj(scanned[0].mT), (next_history(history, signal, seq_idx), scanned[1])

    def _select(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scan adds the step sizes' bias, in float32."""
        low_rank, B, C = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1)
        return functional.linear(low_rank, self.dt_proj.weight), B, C

    def _step(self, signal: Tensor, z: Tensor, history: Tensor, ssm: Tensor) -> Tensor:
        x = self._convolve_in_place(signal, history)
        dt, B, C = self._select(x)
        A, bias = -self.A_log.float().exp(), self.dt_proj.bias
        return opwright.selective_state_update(ssm, x, dt, A, B, C, self.D, z, bias, True)

    def extra_repr(self) -> str:
        return f"d_state={self.d_state}"
