from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.nn._fused import refresh_weights
from opwright.nn._mamba_conv import ConvolvingMixer, convolution, next_history
from opwright.nn._mamba_mixer import count_heads, draw_step_biases, float32_parameter, step_range
from opwright.nn._mamba_state import InferenceParams, MambaState
from opwright.nn._norms import RMSNormGated, normalised


class Mamba2(ConvolvingMixer):
    """A Mamba-2 layer: a projection, a short convolution, the scan, a gated norm and a projection.

    The arguments are those of `mamba_ssm`. The parameters are also those of transformers.

    Args:
        conv_init: The convolution's weights start uniform within this bound.
        expand: The layer is expand * d_model wide inside.
        d_ssm: How much of that goes through the scan; the rest is a gated MLP. By default all.
        A_init_range: The decay rates start uniform in it.
        D_has_hdim: Whether `D` has a value for each channel, and not for each head.
        rmsnorm, norm_before_gate: Whether each group of heads is normalised, and when.
        dt_min, dt_max, dt_init_floor: Step sizes start log-uniform, and at least at the floor.
        dt_limit: The range of the step sizes.
        chunk_size, use_mem_eff_path, sequence_parallel: Have no effect.
        layer_idx: The layer's key in `inference_params`.
        process_group: None, or a group of one: the layer is not split among processes.
        dtype: That of the projections and the convolution. The others stay float32.
    """

    _float32 = "dt_bias", "D", "A_log", "norm"
    _undecayed = "dt_bias", "D", "A_log"
    A_init_range: Sequence[float] = 1, 16
    D_has_hdim, rmsnorm, norm_before_gate = False, True, False

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, expand, layer_idx)
        if process_group is not None and process_group.size() > 1:
            raise NotImplementedError("Mamba2 cannot be split among a `process_group`")
        width, name = (self.d_inner, "expand * d_model") if d_ssm is None else (d_ssm, "d_ssm")
        if not 0 < width <= self.d_inner:
            raise ValueError(
                f"d_ssm must be in [1, expand * d_model = {self.d_inner}], got {width}"
            )
        if len(A_init_range) != 2 or not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range must be (low, high) above 0, got {A_init_range}")
        self.nheads = count_heads(width, name, headdim, ngroups)
        self.d_conv, self.d_ssm, self.headdim, self.ngroups = d_conv, width, headdim, ngroups
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.dt_limit, self.A_init_range, self.conv_init = tuple(dt_limit), A_init_range, conv_init
        self.chunk_size, self.use_mem_eff_path = chunk_size, use_mem_eff_path
        self._step_range = step_range(dt_min, dt_max, dt_init_floor)

        keys = 2 * ngroups * d_state
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.dt_bias = float32_parameter(self.nheads, device=device)
        self.D = float32_parameter(width if D_has_hdim else self.nheads, device=device)
        self.in_proj = torch.nn.Linear(d_model, 2 * self.d_inner + keys + self.nheads, bias, **like)
        self.conv1d = convolution(width + keys, d_conv, conv_bias, conv_init, **like)
        self.A_log = float32_parameter(self.nheads, device=device)
        if rmsnorm:
            group = width // ngroups
            self.norm = RMSNormGated(width, 1e-5, group, norm_before_gate, device, torch.float32)
        self.out_proj = torch.nn.Linear(self.d_inner, d_model, bias, **like)
        self._initialise()
        self._mark()

    @property
    def _scanned(self) -> int:
        return self.nheads * self.headdim

    @torch.no_grad()
    def _initialise(self) -> None:
        draw_step_biases(self.dt_bias, self._step_range)
        self.D.fill_(1)
        self.A_log.uniform_(*self.A_init_range).log_()

    def _ssm_shape(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state

    def forward(
        self,
        u: Tensor,
        state: MambaState | int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        *,
        seqlen: int | None = None,
    ) -> Tensor:
        """From u [b, S, d_model] to the same shape.

        With a state, `u` continues the sequences that it has seen. No gradient reaches those.
        `seq_idx` [b, S] numbers the sequences that are packed into each row. `cu_seqlens` [n + 1]
        packs n into one row; a state then is one for n. With `seqlen`, which may also come second,
        `u` is [b * seqlen, d_model].
        """
        if isinstance(state, int) and seqlen is None:
            state, seqlen = None, state
        if seqlen is None:
            return self._run(u, state, inference_params, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
        if u.ndim != 2 or seqlen < 1 or u.shape[0] % seqlen:
            raise ValueError(
                f"Mamba2: `u` must be [b * seqlen, d_model] with seqlen = {seqlen}, "
                f"got {list(u.shape)}"
            )
        rows = u.reshape(u.shape[0] // seqlen, seqlen, u.shape[1])
        out = self._run(rows, state, inference_params, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
        return out.flatten(0, 1)

    def _mix(
        self, u: Tensor, past: Sequence[Tensor], **packing: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        seq_idx, cu_seqlens = packing.get("seq_idx"), packing.get("cu_seqlens")
        projected, bypass = self.in_proj(u), self.d_inner - self._scanned
        widths = [bypass, bypass, self._scanned, self.conv1d.in_channels, self.nheads]
        z0, x0, z, signal, dt = projected.split(widths, -1)
        is_clamped = tuple(self.dt_limit) != (0, math.inf)  # which the step does not do
        if past and cu_seqlens is not None:
            y, past = self._scan_each(signal, dt, past, cu_seqlens)
        elif past and seq_idx is None and not is_clamped and self._can_step(projected):
            y = self._step(signal[:, 0], dt[:, 0], *past)[:, None]
        else:
            y, past = self._scan(signal, dt, past, seq_idx, cu_seqlens)
        y = self._gate(y.flatten(2), z).to(z.dtype)
        if bypass:
            y = torch.cat([opwright.gated_activation(z0, x0), y], -1)
        return self.out_proj(y), past

    def _gate(self, y: Tensor, z: Tensor) -> Tensor:
        if not self.rmsnorm:
            return opwright.gated_activation(z.to(y.dtype), y)
        refresh_weights(self.norm)
        return normalised(self.norm, y, z, self._scanned // self.ngroups, self.norm_before_gate)

    def _split(self, signal: Tensor) -> tuple[Tensor, ...]:
        keys = self.ngroups * self.d_state
        x, B, C = signal.split([self._scanned, keys, keys], -1)
        if x.dtype == torch.float16:
            x = x.float()  # the scan's result is like x, and may pass 65504 before the norm
        groups = self.ngroups, self.d_state
        return x.unflatten(-1, (-1, self.headdim)), B.unflatten(-1, groups), C.unflatten(-1, groups)

    def _skip(self) -> Tensor:
        return self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D

    def _scan(
        self,
        signal: Tensor,
        dt: Tensor,
        past: Sequence[Tensor],
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        if cu_seqlens is not None and seq_idx is None:  # the scan checks it, but resets nothing
            tokens = torch.arange(signal.shape[1], device=signal.device)
            seq_idx = torch.bucketize(tokens, cu_seqlens.sort().values, right=True)[None]
        history, ssm = past or (None, None)
        x, B, C = self._split(self._convolve(signal, history, seq_idx))
        scanned = opwright.mamba_chunk_scan_combined(
            x,
            dt,
            -self.A_log.float().exp(),
            B,
            C,
            D=self._skip(),
            dt_bias=self.dt_bias,
            initial_states=ssm,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            return_final_states=bool(past),
        )
        if history is None:
            return scanned, ()
        return scanned[0], (next_history(history, signal, seq_idx), scanned[1])

    def _scan_each(
        self, signal: Tensor, dt: Tensor, past: Sequence[Tensor], cu_seqlens: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The scan takes one initial state for a row, so each packed sequence gets a call."""
        edges = cu_seqlens.tolist()
        lengths = [end - start for start, end in itertools.pairwise(edges)]
        if edges[0] != 0 or edges[-1] != signal.shape[1] or min(lengths, default=0) < 0:
            raise ValueError(
                f"Mamba2: `cu_seqlens` must go from 0 to S = {signal.shape[1]} and not decrease, "
                f"got {cu_seqlens}"
            )
        if not lengths:
            return self._scan(signal, dt, ())[0], past
        pieces = zip(signal.split(lengths, 1), dt.split(lengths, 1), strict=True)
        ys, finals = zip(
            *(self._scan(*piece, [t[i : i + 1] for t in past]) for i, piece in enumerate(pieces)),
            strict=True,
        )
        return torch.cat(ys, 1), [torch.cat(rows) for rows in zip(*finals, strict=True)]

    def _step(self, signal: Tensor, dt: Tensor, history: Tensor, ssm: Tensor) -> Tensor:
        x, B, C = self._split(self._convolve_in_place(signal, history))
        return opwright.selective_state_update(
            ssm,
            x,
            dt[..., None].expand_as(x),
            (-self.A_log.float().exp())[:, None, None].expand(ssm.shape[1:]),
            B,
            C,
            self.D.view(self.nheads, -1).expand(x.shape[1:]),
            dt_bias=self.dt_bias[:, None].expand(x.shape[1:]),
            dt_softplus=True,
        )

    def extra_repr(self) -> str:
        return f"d_state={self.d_state}, headdim={self.headdim}, ngroups={self.ngroups}"
