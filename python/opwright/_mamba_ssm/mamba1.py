"""A Mamba-1 layer after its first projection."""

from __future__ import annotations

from opwright import _ops
from opwright._mamba_ssm.arrays import Array, Shapes, dtype_of, expanded, split

_NAME = "mamba_inner_fn"


def mamba_inner_fn(
    xz: Array,
    conv1d_weight: Array,
    conv1d_bias: Array | None,
    x_proj_weight: Array,
    delta_proj_weight: Array,
    out_proj_weight: Array,
    out_proj_bias: Array | None,
    A: Array,
    B: Array | None = None,
    C: Array | None = None,
    D: Array | None = None,
    delta_bias: Array | None = None,
    B_proj_bias: Array | None = None,
    C_proj_bias: Array | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Array | None = None,
    c_rms_weight: Array | None = None,
    dt_rms_weight: Array | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Array:
    """`causal_conv1d_fn` with silu, the projections of its result, `selective_scan_fn`, `linear`.

    Args:
        xz: [b, 2 * dim, L]: x, then the gate z.
        conv1d_weight, conv1d_bias: [dim, 1, w] and [dim].
        x_proj_weight: [rank + N for each of B and C that is None, dim].
        delta_proj_weight: [dim, rank].
        out_proj_weight, out_proj_bias: [n, dim] and [n].
        A, B, C, D, delta_bias, delta_softplus: As in `selective_scan_fn`. By default B and C
            are projected, with the biases [N].
        checkpoint_lvl: Has no effect.
        b_rms_weight, c_rms_weight, dt_rms_weight: [N], [N] and [dim], for an RMS norm of each.

    Returns:
        [b, L, n].
    """
    shapes = Shapes(_NAME, one=1)
    shapes.need("dim N", A=A)
    shapes.need("b width L", xz=xz)
    shapes.need("dim one w", conv1d_weight=conv1d_weight)
    shapes.need("projected dim", x_proj_weight=x_proj_weight)
    shapes.need("dim rank", delta_proj_weight=delta_proj_weight)
    shapes.need("n dim", out_proj_weight=out_proj_weight)
    shapes.allow("n", out_proj_bias=out_proj_bias)
    shapes.allow("dim", conv1d_bias=conv1d_bias, dt_rms_weight=dt_rms_weight)
    shapes.allow("N", B_proj_bias=B_proj_bias, C_proj_bias=C_proj_bias)
    shapes.allow("N", b_rms_weight=b_rms_weight, c_rms_weight=c_rms_weight)
    (dim, N), rank = A.shape, delta_proj_weight.shape[1]
    if xz.shape[1] != 2 * dim:
        raise ValueError(f"{_NAME}: `xz` must have 2 * dim = {2 * dim} channels, got {xz.shape[1]}")
    widths = [N if given is None else 0 for given in (B, C)]
    unused = x_proj_weight.shape[0] - rank - sum(widths)
    if unused < 0 or (unused and all(widths)):
        raise ValueError(
            f"{_NAME}: `x_proj_weight` must have {rank + sum(widths)} rows, "
            f"got {x_proj_weight.shape[0]}"
        )

    def finished(tokens: Array, bias: Array | None, gain: Array | None) -> Array:
        """From [..., L, width] to [..., width, L]."""
        if bias is not None:
            bias = expanded(bias, tokens.shape)
            tokens = _ops.multiply_add(tokens, None, bias, out_dtype=dtype_of(tokens))
        if gain is not None:
            tokens = _ops.rmsnorm(tokens, gain, b_c_dt_rms_eps)
        return tokens.swapaxes(-1, -2)

    def keys(given: Array | None, made: Array, bias: Array | None, gain: Array | None) -> Array:
        if given is None:
            return finished(made, bias, gain)
        if gain is not None and given.ndim < 3:
            raise ValueError(f"{_NAME}: a `B` or `C` that is the same for all tokens has no norm")
        return finished(given.swapaxes(-1, -2), None, gain)

    x, z = split(xz, [dim, dim], 1)
    x = _ops.causal_conv1d_fn(x, conv1d_weight[:, 0], conv1d_bias, activation="silu")
    projected = _ops.linear(x.swapaxes(1, 2), x_proj_weight)
    low_rank, made_B, _, made_C = split(projected, [rank, widths[0], unused, widths[1]])
    y = _ops.selective_scan_fn(
        x,
        finished(_ops.linear(low_rank, delta_proj_weight), None, dt_rms_weight),
        A,
        keys(B, made_B, B_proj_bias, b_rms_weight),
        keys(C, made_C, C_proj_bias, c_rms_weight),
        D,
        z,
        delta_bias,
        delta_softplus,
    )
    return _ops.linear(y.swapaxes(1, 2), out_proj_weight, out_proj_bias)
