"""A Mamba-2 layer after its first projection."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opwright import _ops
from opwright._mamba_ssm.arrays import Array, Shapes, converted, dtype_of, joined, split

_NAME = "mamba_split_conv1d_scan_combined"


def mamba_split_conv1d_scan_combined(
    zxbcdt: Array,
    conv1d_weight: Array,
    conv1d_bias: Array | None,
    dt_bias: Array,
    A: Array,
    D: Array,
    chunk_size: int,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: Any = "silu",
    rmsnorm_weight: Array | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Array | None = None,
    outproj_bias: Array | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    """`causal_conv1d_fn`, `mamba_chunk_scan_combined`, `rmsnorm_gated` and `linear` in a row.

    Args:
        zxbcdt: [b, S, width]: z0 and x0 of M columns each, z, x, B, C and dt. M may be 0;
            silu(z0) * x0 passes the scan by, and comes before its result.
        conv1d_weight, conv1d_bias: [H * P + 2 * G * N, w] and [H * P + 2 * G * N], for x, B and C.
        dt_bias, A: [H]. The step sizes go through softplus.
        D: [H, P], or [H] with P in `headdim`.
        initial_states: [b, H, P, N]. The convolution starts from zeros.
        rmsnorm_weight: [H * P], for a norm of each of the G = `ngroups` groups. Without it, z only
            gates.
        outproj_weight, outproj_bias: [n, M + H * P] and [n].

    Returns:
        [b, S, n], or [b, S, M + H * P] without `outproj_weight`. With `return_final_states`, that
        and the scan's last states in float32.
    """
    shapes = Shapes(_NAME)
    shapes.need("b S width", zxbcdt=zxbcdt)
    shapes.need("channels w", conv1d_weight=conv1d_weight)
    shapes.allow("channels", conv1d_bias=conv1d_bias)
    shapes.need("H P" if getattr(D, "ndim", 1) > 1 else "H", D=D)
    H, P, G = D.shape[0], D.shape[1] if D.ndim > 1 else headdim, ngroups
    if P is None:
        raise ValueError(f"{_NAME}: `headdim` is needed, since `D` has one value for each head")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError(f"{_NAME}: `outproj_bias` needs `outproj_weight`")
    b, S, width = zxbcdt.shape
    channels, inner = conv1d_weight.shape[0], H * P
    N, M = _state_and_bypass_widths(width, channels, H, P, G)
    shapes = Shapes(_NAME, inner=inner, mixed=M + inner)
    shapes.allow("inner", rmsnorm_weight=rmsnorm_weight)
    shapes.allow("n mixed", outproj_weight=outproj_weight)
    shapes.allow("n", outproj_bias=outproj_bias)

    z0, x0, z, signal, dt = split(zxbcdt, [M, M, inner, channels, H])
    signal = _ops.causal_conv1d_fn(
        signal.swapaxes(1, 2), conv1d_weight, conv1d_bias, seq_idx, activation=activation
    )
    x, B, C = split(signal.swapaxes(1, 2), [inner, G * N, G * N])
    has_norm = rmsnorm_weight is not None
    if has_norm and dtype_of(x) == "float16":
        x = converted(x, "float32")  # the scan's result is like x, and may pass 65504
    scanned = _ops.mamba_chunk_scan_combined(
        x.reshape(b, S, H, P),
        dt,
        A,
        B.reshape(b, S, G, N),
        C.reshape(b, S, G, N),
        chunk_size,
        D,
        None if has_norm else z.reshape(b, S, H, P),
        dt_bias,
        initial_states,
        seq_idx,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=return_final_states,
    )
    y: Array = (scanned[0] if return_final_states else scanned).reshape(b, S, inner)
    if rmsnorm_weight is not None:
        y = _ops.rmsnorm_gated(
            y, rmsnorm_weight, None, z, rmsnorm_eps, inner // G, norm_before_gate
        )
        y = converted(y, dtype_of(zxbcdt))
    if M:
        y = joined(_ops.gated_activation(z0, x0), y)
    if outproj_weight is not None:
        y = _ops.linear(y, outproj_weight, outproj_bias)
    return (y, scanned[1]) if return_final_states else y


def _state_and_bypass_widths(width: int, channels: int, H: int, P: int, G: int) -> tuple[int, int]:
    """N and M."""
    if G < 1 or H % G:
        raise ValueError(f"{_NAME}: `ngroups` must divide the {H} heads, got {G}")
    keys, bypass = channels - H * P, width - channels - H * P - H
    if P < 0 or keys < 0 or keys % (2 * G):
        raise ValueError(
            f"{_NAME}: `conv1d_weight` must have H * P + 2 * G * N = {H * P} + {2 * G} * N rows, "
            f"got {channels}"
        )
    if bypass < 0 or bypass % 2:
        raise ValueError(
            f"{_NAME}: `zxbcdt` must have {width - bypass} columns, or an even number more, "
            f"got {width}"
        )
    return keys // (2 * G), bypass // 2
