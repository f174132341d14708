from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright.nn._fused import refresh_weights
from opwright.nn._mamba_mixer import (
    Mixer,
    Shapes,
    count_heads,
    draw_step_biases,
    float32_parameter,
    step_range,
)
from opwright.nn._mamba_state import InferenceParams, MambaState
from opwright.nn._norms import RMSNormGated, normalised


class Mamba3(Mixer):
    """A Mamba-3 layer: a projection, the scan and a projection.

    The arguments and parameters are those of `mamba_ssm`.

    Args:
        expand: The heads are expand * d_model wide in all.
        rope_fraction: The share of the state's components that turn: 0.5 or 1.
        dt_min, dt_max, dt_init_floor: Step sizes start log-uniform, and at least at the floor.
        A_floor: The least decay rate.
        is_outproj_norm: Whether each head is normalised before the gate.
        is_mimo, mimo_rank: Whether a token has several inputs and outputs, and how many.
        fuse_pregate_headwise_norm, chunk_size, dropout, n_layer: Have no effect.
        layer_idx: The layer's key in `inference_params`.
        dtype: That of the projections. The others stay float32.
        A_activation: What makes the decay rates positive. "heavy_tail" is 1 + A above 0, and
            1 / (1 - A) below. Weights that `mamba_ssm` 2.3.2 has trained need "softplus".
        kwargs: Are ignored, with a warning.
    """

    _float32 = (
        *("dt_bias", "D", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"),
        *("B_norm", "C_norm", "norm"),
    )
    _undecayed = "dt_bias", "D"
    A_floor, A_activation = 1e-4, "heavy_tail"

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        A_activation: Literal["heavy_tail", "softplus"] = "heavy_tail",
        **kwargs: Any,
    ) -> None:
        super().__init__(d_model, d_state, expand, layer_idx)
        if kwargs:
            warnings.warn(f"Mamba3 ignores the arguments {', '.join(kwargs)}", stacklevel=2)
        if A_activation not in ("heavy_tail", "softplus"):
            raise ValueError(
                f'A_activation must be "heavy_tail" or "softplus", got {A_activation!r}'
            )
        if rope_fraction not in (0.5, 1):
            raise ValueError(f"rope_fraction must be 0.5 or 1, got {rope_fraction}")
        self.nheads = count_heads(self.d_inner, "expand * d_model", headdim, ngroups)
        self.headdim, self.ngroups, self.chunk_size = headdim, ngroups, chunk_size
        self.is_mimo, self.mimo_rank = is_mimo, mimo_rank if is_mimo else 1
        self.rotary_dim_divisor = round(2 / rope_fraction)
        if is_mimo and (mimo_rank < 1 or d_state % self.rotary_dim_divisor):
            raise ValueError(
                f"expected mimo_rank >= 1 and d_state a multiple of {self.rotary_dim_divisor}, "
                f"got {mimo_rank} and {d_state}"
            )
        self.A_floor, self.A_activation = A_floor, A_activation
        self._step_range = step_range(dt_min, dt_max, dt_init_floor)

        keys = self.mimo_rank * ngroups * d_state
        angles = d_state // self.rotary_dim_divisor
        self._widths = [self.d_inner] * 2 + [keys] * 2 + [self.nheads] * 3 + [angles]
        self.num_bc_heads, self.num_rope_angles = ngroups, angles
        self.is_outproj_norm = is_outproj_norm
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        wide: dict[str, Any] = {"device": device, "dtype": torch.float32}
        self.dt_bias = float32_parameter(self.nheads, device=device)
        self.D = float32_parameter(self.nheads, device=device)
        self.in_proj = torch.nn.Linear(d_model, sum(self._widths), bias=False, **like)
        self.B_bias = float32_parameter(self.nheads, self.mimo_rank, d_state, device=device)
        self.C_bias = float32_parameter(self.nheads, self.mimo_rank, d_state, device=device)
        self.B_norm = RMSNormGated(d_state, **wide)
        self.C_norm = RMSNormGated(d_state, **wide)
        if is_mimo:
            self.mimo_x = float32_parameter(self.nheads, mimo_rank, headdim, device=device)
            self.mimo_z = float32_parameter(self.nheads, mimo_rank, headdim, device=device)
            self.mimo_o = float32_parameter(self.nheads, mimo_rank, headdim, device=device)
        self.norm = RMSNormGated(self.d_inner, 1e-5, headdim, **wide) if is_outproj_norm else None
        self.out_proj = torch.nn.Linear(self.d_inner, d_model, bias=False, **like)
        self._initialise()
        self._mark()

    @torch.no_grad()
    def _initialise(self) -> None:
        draw_step_biases(self.dt_bias, self._step_range)
        for ones in self.D, self.B_bias, self.C_bias:
            ones.fill_(1)
        if self.is_mimo:
            self.mimo_x.fill_(1 / self.mimo_rank)
            self.mimo_z.fill_(1)
            self.mimo_o.fill_(1 / self.mimo_rank)

    def _cache_shapes(self, batch_size: int) -> Shapes:
        return [
            (batch_size, self.nheads, self._widths[-1]),
            (batch_size, self.nheads, self.headdim, self.d_state),
            (batch_size, self.mimo_rank, self.nheads, self.d_state),
            (batch_size, self.nheads, self.headdim),
        ]

    def _state_shapes(self, batch_size: int) -> Shapes:
        """As the scans have them: SISO's k has no axis of ranks."""
        angles, ssm, k, v = self._cache_shapes(batch_size)
        return [angles, ssm, k if self.is_mimo else (k[0], *k[2:]), v]

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        inplace_state: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """(angle_state, ssm_state, k_state, v_state). `dtype` is that of the last two; the first
        two, and by default all, are float32."""
        dtypes = [torch.float32] * 2 + [dtype or torch.float32] * 2
        return tuple(
            torch.zeros(shape, dtype=each, device=self.D.device if device is None else device)
            for shape, each in zip(self._cache_shapes(batch_size), dtypes, strict=True)
        )

    def forward(
        self,
        u: Tensor,
        state: MambaState | Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        *,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        """From u [b, S, d_model] to the same shape.

        With a state, `u` continues the sequences that it has seen. No gradient reaches those.
        `cu_seqlens` [n + 1] packs n sequences into one row; a state then is one for n. Without
        it and without a state, `seq_idx` [b, S], which may also come second, numbers the sequences
        in each row.
        """
        if isinstance(state, Tensor) and state.ndim == 2 and seq_idx is None:
            state, seq_idx = None, state
        return self._run(u, state, inference_params, seq_idx=seq_idx, cu_seqlens=cu_seqlens)

    def step(
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Takes [b, d_model] or [b, 1, d_model]. Returns the result, and the updated states."""
        return self._step_on_cache(u, angle_state, ssm_state, k_state, v_state)

    def _mix(
        self, u: Tensor, past: Sequence[Tensor], **packing: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        seq_idx, cu_seqlens = packing.get("seq_idx"), packing.get("cu_seqlens")
        if seq_idx is not None and cu_seqlens is None:
            if past:
                raise ValueError("Mamba3: with a state, pack by `cu_seqlens` and not by `seq_idx`")
            out, _ = self._mix(u.flatten(0, 1)[None], (), cu_seqlens=_edges_of(seq_idx))
            return out.view(u.shape), ()
        refresh_weights(self.B_norm, self.C_norm, self.norm)
        projected, inputs = self.in_proj(u), self._parameters_of_scan()
        if past:
            angles, ssm, k, v = past
            k = k[:, 0] if k.ndim == 4 and not self.is_mimo else k
            inputs.update(angle_state=angles, ssm_state=ssm, k_state=k, v_state=v)
        if past and cu_seqlens is None and self._can_step(projected):
            y = opwright.mamba3_step(**self._tokens(projected[:, 0]), **inputs)[:, None]
        else:
            inputs.update(self._tokens(projected), cu_seqlens=cu_seqlens)
            inputs.update({name: inputs[name].mT for name in ("ADT", "DT", "Trap")})
            if self.is_mimo:
                inputs["rotary_dim_divisor"] = self.rotary_dim_divisor
            scan: Any = opwright.mamba3_mimo if self.is_mimo else opwright.mamba3_siso_combined
            y = scan(**inputs, return_final_states=bool(past))
            if past:
                y, past = y[0], [new.view(old.shape) for new, old in zip(y[1:], past, strict=True)]
        return self.out_proj(y.flatten(2)), past

    def _tokens(self, projected: Tensor) -> dict[str, Any]:
        z, x, B, C, dt, A, trap, angles = projected.split(self._widths, -1)
        keys = (self.mimo_rank,) * self.is_mimo + (self.ngroups, self.d_state)
        step = functional.softplus(dt.float() + self.dt_bias)
        return {
            "Q": normalised(self.C_norm, C.unflatten(-1, keys)),
            "K": normalised(self.B_norm, B.unflatten(-1, keys)),
            "V": x.unflatten(-1, (-1, self.headdim)),
            "Z": z.unflatten(-1, (-1, self.headdim)),
            "ADT": -self._rates(A.float()).clamp(min=self.A_floor) * step,
            "DT": step,
            "Trap": trap,
            "Angles": angles.unsqueeze(-2).expand(*dt.shape, -1),
        }

    def _rates(self, A: Tensor) -> Tensor:
        if self.A_activation == "softplus":
            return functional.softplus(A)
        return A.relu() + (1 - A.clamp(max=0)).reciprocal()

    def _parameters_of_scan(self) -> dict[str, Any]:
        given: dict[str, Any] = {"D": self.D, "Q_bias": self.C_bias, "K_bias": self.B_bias}
        if self.is_mimo:
            given.update(MIMO_V=self.mimo_x, MIMO_Z=self.mimo_z, MIMO_Out=self.mimo_o)
        else:
            given.update(Q_bias=self.C_bias[:, 0], K_bias=self.B_bias[:, 0])
        if self.norm is not None:
            given.update(
                fuse_pregate_headwise_rms_norm=True,
                outproj_norm_weight=self.norm.weight,
                outproj_norm_eps=self.norm.eps,
            )
        return given

    def extra_repr(self) -> str:
        return f"d_state={self.d_state}, headdim={self.headdim}, ngroups={self.ngroups}"


def _edges_of(seq_idx: Tensor) -> Tensor:
    """The `cu_seqlens` of its rows laid end to end."""
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
