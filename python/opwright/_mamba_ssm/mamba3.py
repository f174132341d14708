"""Upstream's three kernels for one token of Mamba-3. `mamba3_step` does all of it in one op."""

from __future__ import annotations

from collections.abc import Sequence

from opwright import _host, _ops
from opwright._mamba_ssm.arrays import Array, Shapes, check_writable, copied, detached, zeros


def apply_rotary_qk_inference_fwd(
    q: Array,
    k: Array,
    angle_state: Array,
    angle_proj: Array,
    dt: Array,
    bias_q: Array | None = None,
    bias_k: Array | None = None,
    inplace: bool = False,
    conjugate: bool = False,
    rotate_pairwise: bool = True,
) -> tuple[Array, Array, Array]:
    """`mamba3_rotate`. With `inplace` it writes its results to `q`, `k` and `angle_state`."""
    results = _ops.mamba3_rotate(
        q, k, angle_state, angle_proj, dt, bias_q, bias_k, conjugate, rotate_pairwise
    )
    if not inplace:
        return results
    caller, places = "apply_rotary_qk_inference_fwd", {"q": q, "k": k, "angle_state": angle_state}
    for name, place in places.items():
        check_writable(caller, name, place)
    for (name, place), result in zip(places.items(), results, strict=True):
        place[...] = _host.unless_recomputed(result, caller, name)
    return q, k, angle_state


def mamba3_step_fn(
    state: Array,
    Bstate: Array,
    Xstate: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array,
    x: Array,
    dt: Array,
    trap: Array,
    xproj: Array,
    outproj: Array | None = None,
    state_out: Array | None = None,
    out: Array | None = None,
    z: Array | None = None,
    zproj: Array | None = None,
    tile_D: int = 64,
    num_warps: int = 2,
) -> Array | None:
    """`mamba3_step` on keys and queries that `apply_rotary_qk_inference_fwd` has turned.

    With X(x, B) = the sum over r of outer(x * xproj[r], B[r]), each head computes

        h = exp(A * dt) * (state + (1 - trap) * dt * X(Xstate, Bstate)) + trap * dt * X(x, B)
        o[r] = (h . C[r] + D * x * xproj[r]) * silu(z * zproj[r])
        out = sum over r of o[r] * outproj[r]

    Args:
        state, state_out: [b, H, P, N]. h goes to `state_out`, or else to `state`.
        Bstate, B, C: [b, R, H, N].
        Xstate, x, z: [b, H, P]. The caller copies `x` and `B` to `Xstate` and `Bstate` afterwards.
        A, dt, trap: [b, H]. `trap` has been through the sigmoid.
        D: [H].
        xproj, outproj, zproj: [R, H, P].
        out: [b, H, P], or [b, R, H, P] for o without `outproj`.
        tile_D, num_warps: Have no effect.

    Returns:
        None, or the result if there is no `out`.
    """
    caller = "mamba3_step_fn"
    shapes = Shapes(caller)
    shapes.need("b H P N", state=state)
    shapes.need("b R H N", Bstate=Bstate, B=B, C=C)
    shapes.need("b H P", Xstate=Xstate, x=x)
    shapes.need("b H", A=A, dt=dt, trap=trap)
    shapes.need("R H P", xproj=xproj)
    shapes.allow("H", D=D)
    shapes.allow("b H P", z=z)
    shapes.allow("R H P", outproj=outproj, zproj=zproj)
    shapes.allow("b H P N", state_out=state_out)
    shapes.allow("b R H P" if outproj is None else "b H P", out=out)
    b, R, H, N = B.shape
    if R < 1 or N % 2:
        raise ValueError(f"{caller}: R must be at least 1 and N even, got {R} and {N}")
    for name, place in ("out", out), ("state_out", state_out):
        if place is not None:
            check_writable(caller, name, place)

    def by_head(weights: Array | None) -> Array:
        return None if weights is None else weights.swapaxes(0, 1)

    if state_out is not None:
        state_out[...] = detached(state)
    no_bias = zeros(x, H, R, N)
    result = _ops.mamba3_step(
        Q=C,
        K=B,
        V=x,
        ADT=_ops.multiply_add(A, dt),
        DT=dt,
        Trap=trap,
        Q_bias=no_bias,
        K_bias=no_bias,
        Angles=zeros(x, b, H, 0),
        angle_state=zeros(x, b, H, 0),
        ssm_state=state if state_out is None else state_out,
        k_state=copied(Bstate),
        v_state=copied(Xstate),
        D=D,
        Z=z,
        MIMO_V=by_head(xproj),
        MIMO_Z=by_head(zproj),
        MIMO_Out=by_head(outproj),
        trap_after_sigmoid=True,
    )
    if out is None:
        return result
    out[...] = result
    return None


def mamba3_siso_step(
    Q: Array,
    K: Array,
    V: Array,
    ADT: Array,
    DT: Array,
    Trap: Array,
    Q_bias: Array,
    K_bias: Array,
    Angles: Array,
    D: Array | None = None,
    Z: Array | None = None,
    Input_States: Sequence[Array] | None = None,
) -> tuple[Array, list[Array]]:
    """`mamba3_siso_combined` without the S axis. Returns its result, and a list of new states."""
    shapes = Shapes("mamba3_siso_step")
    shapes.need("b G N", Q=Q, K=K)
    shapes.need("b H P", V=V)
    shapes.need("b H", ADT=ADT, DT=DT, Trap=Trap)
    shapes.need("b H Na", Angles=Angles)
    shapes.allow("b H P", Z=Z)
    out, *states = _ops.mamba3_siso_combined(
        Q[:, None],
        K[:, None],
        V[:, None],
        ADT[..., None],
        DT[..., None],
        Trap[..., None],
        Q_bias,
        K_bias,
        Angles[:, None],
        D,
        None if Z is None else Z[:, None],
        Input_States,
        return_final_states=True,
    )
    return out[:, 0], states
