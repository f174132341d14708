from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

import opwright
from opwright.nn._float32 import KeepsFloat32
from opwright.nn._fused import check_plain, refresh_weights
from opwright.nn._state import State

_NORM_EPS = 1e-5
_LEAST_RATE = 1e-4


class MambaState(State):
    """What a `Mamba2` or `Mamba3` remembers between calls. Make one with `new_state`."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors


class _Mamba(KeepsFloat32):
    dt_bias: torch.nn.Parameter
    D: torch.nn.Parameter

    def __init__(
        self, d_model: int, d_state: int, expand: int, headdim: int, ngroups: int, device: Any
    ) -> None:
        super().__init__()
        self.d_model, self.d_state, self.headdim, self.ngroups = d_model, d_state, headdim, ngroups
        self.d_inner = expand * d_model
        if min(d_model, d_state, expand, headdim, ngroups) < 1:
            raise ValueError("d_model, d_state, expand, headdim and ngroups must be at least 1")
        if self.d_inner % (headdim * ngroups):
            raise ValueError(
                f"headdim * ngroups = {headdim * ngroups} must divide "
                f"expand * d_model = {self.d_inner}"
            )
        self.nheads = self.d_inner // headdim
        self.dt_bias = _parameter(self.nheads, device=device)
        self.D = _parameter(self.nheads, device=device)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Of the layer's own parameters. Step sizes start log-uniform in [0.001, 0.1]."""
        step = torch.empty_like(self.dt_bias).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_bias.copy_(step.expm1().log())
        self.D.fill_(1)

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        raise NotImplementedError

    def new_state(self, batch_size: int) -> MambaState:
        """The state before any token, in float32."""
        shapes = self._state_shapes(batch_size)
        return MambaState([self.D.new_zeros(shape, dtype=torch.float32) for shape in shapes])

    def _check(self, u: torch.Tensor, state: MambaState | None, sequences: int | None) -> None:
        name = type(self).__name__
        if u.ndim != 3 or u.shape[2] != self.d_model:
            raise ValueError(f"{name}: `u` must be [b, S, {self.d_model}], got {list(u.shape)}")
        if not (state is None or isinstance(state, MambaState)):
            raise TypeError(f"{name}: `state` must come from new_state, got {type(state).__name__}")
        shapes = self._state_shapes(len(u) if sequences is None else sequences)
        if state and [tuple(tensor.shape) for tensor in state._tensors] != shapes:
            raise ValueError(f"{name}: `state` was made for another batch size or shape of layer")

    def _can_step(self, projected: torch.Tensor) -> bool:
        """The steps work in place, and so have no gradient."""
        trains = projected.requires_grad or (
            torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        )
        return projected.shape[1] == 1 and not trains

    def extra_repr(self) -> str:
        return f"d_state={self.d_state}, headdim={self.headdim}, ngroups={self.ngroups}"


class Mamba2(_Mamba):
    """A Mamba-2 layer: a projection, a short convolution, the scan, a gated norm and a projection.

    The parameters have the names and shapes of `mamba_ssm` and transformers.

    Args:
        expand: The heads are expand * d_model wide in all.
        dt_limit: The range of the step sizes.
        dtype: That of the projections and the convolution. The others stay float32.
    """

    _float32 = "dt_bias", "D", "A_log", "norm"

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        *,
        d_conv: int = 4,
        expand: int = 2,
        headdim: int = 64,
        ngroups: int = 1,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, expand, headdim, ngroups, device)
        if d_conv < 1:
            raise ValueError(f"d_conv must be at least 1, got {d_conv}")
        self.dt_limit = tuple(dt_limit)
        channels = self.d_inner + 2 * ngroups * d_state
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = torch.nn.Linear(d_model, self.d_inner + channels + self.nheads, bias, **like)
        self.conv1d = torch.nn.Conv1d(
            channels, channels, d_conv, groups=channels, bias=conv_bias, **like
        )
        self.A_log = _parameter(self.nheads, device=device)
        self.norm = torch.nn.RMSNorm(self.d_inner, _NORM_EPS, device=device, dtype=torch.float32)
        self.out_proj = torch.nn.Linear(self.d_inner, d_model, bias, **like)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.A_log.uniform_(1, 16).log_()

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        channels, _, taps = self.conv1d.weight.shape
        return [
            (batch_size, channels, taps - 1),
            (batch_size, self.nheads, self.headdim, self.d_state),
        ]

    def forward(
        self,
        u: torch.Tensor,
        state: MambaState | None = None,
        *,
        seq_idx: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From u [b, S, d_model] to the same shape.

        With a state, `u` continues the sequences that it has seen. No gradient reaches those.
        `seq_idx` [b, S] numbers the sequences that are packed into each row.
        """
        self._check(u, state, None)
        check_plain(self, "conv1d", torch.nn.Conv1d)
        refresh_weights(self.conv1d, self.norm)
        projected = self.in_proj(state._unless_recomputed(u, self) if state else u)
        z, signal, dt = projected.split([self.d_inner, self.conv1d.in_channels, self.nheads], -1)
        is_clamped = self.dt_limit != (0, math.inf)  # which the step does not do
        if state and seq_idx is None and not is_clamped and self._can_step(projected):
            y = self._step(signal[:, 0], dt[:, 0], *state._tensors)[:, None]
        else:
            y = self._scan(signal, dt, state, seq_idx)
        y = _norm(self.norm, y.flatten(2), z, self.d_inner // self.ngroups)
        out: torch.Tensor = self.out_proj(y.to(z.dtype))
        return out

    def _split(self, signal: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keys = self.ngroups * self.d_state
        x, B, C = signal.split([self.d_inner, keys, keys], -1)
        if x.dtype == torch.float16:
            x = x.float()  # the scan's result is like x, and may pass 65504 before the norm
        groups = self.ngroups, self.d_state
        return x.unflatten(-1, (-1, self.headdim)), B.unflatten(-1, groups), C.unflatten(-1, groups)

    def _scan(
        self,
        signal: torch.Tensor,
        dt: torch.Tensor,
        state: MambaState | None,
        seq_idx: torch.Tensor | None,
    ) -> torch.Tensor:
        history, ssm = state._tensors if state else (None, None)
        convolved = opwright.causal_conv1d_fn(
            signal.mT,
            self.conv1d.weight[:, 0],
            self.conv1d.bias,
            seq_idx,
            history,
            return_final_states=bool(state),
            activation="silu",
        )
        x, B, C = self._split((convolved[0] if state else convolved).mT)
        scanned = opwright.mamba_chunk_scan_combined(
            x,
            dt,
            -self.A_log.float().exp(),
            B,
            C,
            D=self.D,
            dt_bias=self.dt_bias,
            initial_states=ssm,
            seq_idx=seq_idx,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            return_final_states=bool(state),
        )
        if state:
            state._tensors = [convolved[1].detach().float(), scanned[1].detach()]
        y: torch.Tensor = scanned[0] if state else scanned
        return y

    def _step(
        self, signal: torch.Tensor, dt: torch.Tensor, history: torch.Tensor, ssm: torch.Tensor
    ) -> torch.Tensor:
        weight, bias = self.conv1d.weight[:, 0], self.conv1d.bias
        x, B, C = self._split(opwright.causal_conv1d_update(signal, history, weight, bias, "silu"))
        return opwright.selective_state_update(
            ssm,
            x,
            dt[..., None].expand_as(x),
            (-self.A_log.float().exp())[:, None, None].expand(ssm.shape[1:]),
            B,
            C,
            self.D[:, None].expand(x.shape[1:]),
            dt_bias=self.dt_bias[:, None].expand(x.shape[1:]),
            dt_softplus=True,
        )


class Mamba3(_Mamba):
    """A Mamba-3 layer: a projection, the scan and a projection.

    The parameters have the names and shapes of `mamba_ssm`.

    Args:
        expand: The heads are expand * d_model wide in all.
        rope_fraction: The share of the state's components that turn: 0.5 or 1.
        is_outproj_norm: Whether each head is normalised before the gate.
        is_mimo, mimo_rank: Whether a token has several inputs and outputs, and how many.
        dtype: That of the projections. The others stay float32.
    """

    _float32 = (
        *("dt_bias", "D", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"),
        *("B_norm", "C_norm", "norm"),
    )

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        *,
        expand: int = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model, d_state, expand, headdim, ngroups, device)
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"rope_fraction must be 0.5 or 1, got {rope_fraction}")
        self.is_mimo, self.mimo_rank = is_mimo, mimo_rank if is_mimo else 1
        self.rotary_dim_divisor = round(2 / rope_fraction)
        if is_mimo and (mimo_rank < 1 or d_state % self.rotary_dim_divisor):
            raise ValueError(
                f"expected mimo_rank >= 1 and d_state a multiple of {self.rotary_dim_divisor}, "
                f"got {mimo_rank} and {d_state}"
            )
        keys = self.mimo_rank * ngroups * d_state
        angles = d_state // self.rotary_dim_divisor
        self._widths = [self.d_inner] * 2 + [keys] * 2 + [self.nheads] * 3 + [angles]
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        wide: dict[str, Any] = {"device": device, "dtype": torch.float32}
        self.in_proj = torch.nn.Linear(d_model, sum(self._widths), bias=False, **like)
        self.B_bias = _parameter(self.nheads, self.mimo_rank, d_state, device=device)
        self.C_bias = _parameter(self.nheads, self.mimo_rank, d_state, device=device)
        self.B_norm = torch.nn.RMSNorm(d_state, _NORM_EPS, **wide)
        self.C_norm = torch.nn.RMSNorm(d_state, _NORM_EPS, **wide)
        if is_mimo:
            self.mimo_x = _parameter(self.nheads, mimo_rank, headdim, device=device)
            self.mimo_z = _parameter(self.nheads, mimo_rank, headdim, device=device)
            self.mimo_o = _parameter(self.nheads, mimo_rank, headdim, device=device)
        self.norm = torch.nn.RMSNorm(self.d_inner, _NORM_EPS, **wide) if is_outproj_norm else None
        self.out_proj = torch.nn.Linear(self.d_inner, d_model, bias=False, **like)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.B_bias.fill_(1)
        self.C_bias.fill_(1)
        if self.is_mimo:
            self.mimo_x.fill_(1 / self.mimo_rank)
            self.mimo_z.fill_(1)
            self.mimo_o.fill_(1 / self.mimo_rank)

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        ranks = (self.mimo_rank,) if self.is_mimo else ()
        return [
            (batch_size, self.nheads, self._widths[-1]),
            (batch_size, self.nheads, self.headdim, self.d_state),
            (batch_size, *ranks, self.nheads, self.d_state),
            (batch_size, self.nheads, self.headdim),
        ]

    def forward(
        self,
        u: torch.Tensor,
        state: MambaState | None = None,
        *,
        cu_seqlens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From u [b, S, d_model] to the same shape.

        With a state, `u` continues the sequences that it has seen. No gradient reaches those.
        `cu_seqlens` [n + 1] packs n sequences into one row; a state then is one for n.
        """
        self._check(u, state, None if cu_seqlens is None else len(cu_seqlens) - 1)
        refresh_weights(self.B_norm, self.C_norm, self.norm)
        projected = self.in_proj(state._unless_recomputed(u, self) if state else u)
        inputs = self._parameters_of_scan()
        if state:
            names = "angle_state", "ssm_state", "k_state", "v_state"
            inputs.update(zip(names, state._tensors, strict=True))
        if state and cu_seqlens is None and self._can_step(projected):
            y = opwright.mamba3_step(**self._tokens(projected[:, 0]), **inputs)[:, None]
        else:
            inputs.update(self._tokens(projected), cu_seqlens=cu_seqlens)
            inputs.update({name: inputs[name].mT for name in ("ADT", "DT", "Trap")})
            if self.is_mimo:
                inputs["rotary_dim_divisor"] = self.rotary_dim_divisor
            scan: Any = opwright.mamba3_mimo if self.is_mimo else opwright.mamba3_siso_combined
            y = scan(**inputs, return_final_states=bool(state))
            if state:
                y, state._tensors = y[0], [final.detach() for final in y[1:]]
        out: torch.Tensor = self.out_proj(y.flatten(2))
        return out

    def _tokens(self, projected: torch.Tensor) -> dict[str, Any]:
        z, x, B, C, dt, A, trap, angles = projected.split(self._widths, -1)
        keys = (self.mimo_rank,) * self.is_mimo + (self.ngroups, self.d_state)
        step, A = functional.softplus(dt.float() + self.dt_bias), A.float()
        rate = A.relu() + 1 / (1 - A.clamp(max=0))  # 1 + A above 0, and 1 / (1 - A) below
        return {
            "Q": _norm(self.C_norm, C.unflatten(-1, keys)),
            "K": _norm(self.B_norm, B.unflatten(-1, keys)),
            "V": x.unflatten(-1, (-1, self.headdim)),
            "Z": z.unflatten(-1, (-1, self.headdim)),
            "ADT": -rate.clamp(min=_LEAST_RATE) * step,
            "DT": step,
            "Trap": trap,
            "Angles": angles.unsqueeze(-2).expand(*dt.shape, -1),
        }

    def _parameters_of_scan(self) -> dict[str, Any]:
        given: dict[str, Any] = {"D": self.D, "Q_bias": self.C_bias, "K_bias": self.B_bias}
        if self.is_mimo:
            given.update(MIMO_V=self.mimo_x, MIMO_Z=self.mimo_z, MIMO_Out=self.mimo_o)
        else:
            given.update(Q_bias=self.C_bias[:, 0], K_bias=self.B_bias[:, 0])
        if self.norm is not None:
            given.update(
                fuse_pregate_headwise_rms_norm=True,
                outproj_norm_weight=self.norm.weight.view(-1, self.headdim),
                outproj_norm_eps=self.norm.eps,
            )
        return given


def _parameter(*shape: int, device: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))


def _norm(
    norm: torch.nn.RMSNorm, x: torch.Tensor, z: torch.Tensor | None = None, group_size: int = 0
) -> torch.Tensor:
    eps = _NORM_EPS if norm.eps is None else norm.eps
    return opwright.rmsnorm_gated(x, norm.weight, None, z, eps, group_size, norm_before_gate=False)
