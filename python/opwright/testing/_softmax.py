"""What the kinds of attention share: their edge, and the errors that a sound port may make."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, error_bound
from opwright.testing._variance import allow, finite, rounding_variance

_FAR = 104  # in float32, e^104 is infinite and e^-104 is zero
_MOST_FOR_SCORES = 9  # roundings of the largest magnitude
_SHARED_CHANNEL, _LONE_CHANNEL = 2, 16
_ORDINARY = 4  # other keys stay below this in a channel


def scale_of(scale: float | None, q: Array) -> float:
    return scale or 1 / math.sqrt(q.shape[-1])


def far_scores(args: Arguments, keys: list[str], scale: float | None) -> tuple[Results, Array]:
    """Inputs where one query has all its scores far above 0 and one far below, and the shifts
    [B, Sq, H]. The keys of the first group agree in a channel, in which those two queries are
    large. No more are, since a port that rounds their scores to 16 bits has lost their softmax."""
    q, scale = args["q"].copy(), scale_of(scale, args["q"])
    shifts = np.zeros(q.shape[:3])
    size = 2.0 ** math.ceil(math.log2(_FAR / _SHARED_CHANNEL / abs(scale)))
    if shifts.size < 4 or q.shape[-1] < 2 or size > 2**13:  # or float16 products would overflow
        return {}, shifts
    planted = {name: args[name].copy() for name in keys if name in args}
    for k in planted.values():
        k[:, :, 0, 0] = _SHARED_CHANNEL
    for token, sign in ((-1, 0, 0), -1), ((0, -1, 0), 1):
        q[token][0], shifts[token] = sign * size, sign * size * _SHARED_CHANNEL * scale
    return planted | {"q": q}, shifts


def _lone_score(args: Arguments, key: str, scale: float | None, back: int) -> Results:
    """The query `back` places before the last gets one score far above its others, with the key
    at that place. No rounding can reorder it, and it comes after the first blocks of keys."""
    q, k = args["q"].copy(), args[key].copy()
    size = 2.0 ** math.ceil(math.log2(_FAR / (_LONE_CHANNEL - _ORDINARY) / abs(scale_of(scale, q))))
    is_short = min(q.shape[1], k.shape[1], q.shape[-1] - 1) <= back
    if q[..., 0].size < 4 or is_short or not k.size or size > 2**11:
        return {}
    q[0, ..., back] = q[0, -1 - back, 0] = 0  # no other query meets that channel
    q[0, -1 - back, 0, back], k[0, -1 - back, 0, back] = size, _LONE_CHANNEL
    return {"q": q, key: k}


def overflowing_scores(args: Arguments, keys: list[str], scale: float | None) -> Results:
    """In 16 bits, a query with far scores would need a tolerance as large as its gradients, so
    there is only the lone score."""
    if args["q"].dtype != np.float32:
        return _lone_score(args, keys[0], scale, 0)
    far = far_scores(args, keys, scale)[0]
    return far | _lone_score(args | far, keys[0], scale, 1)


@dataclass(frozen=True)
class Tile:
    """Some queries of the heads that share their keys."""

    q: Array  # [heads, queries, D]
    k: Array  # [keys, D]
    v: Array  # [keys, Dv]
    bias: Array  # [heads or 1, queries, keys], with -infinity for a hidden key
    sinks: Array  # [heads]
    out_grad: Array | None  # [heads, queries, Dv]
    lse_grad: Array  # [heads, queries]


def variances(tile: Tile, scale: float, softcap: float, *, is_eager: bool) -> Results:
    """Those of the tile's share of each result of `attention` and its gradient op.

    A device may round to the dtype of q: P, out, dP and dS, and in eager code also the scaled q
    and the score after each step. Dot products are summed in float32.

    An error e in the scores changes P by P (e - sum of P e), and out by the sum
    of P e (v - out). In dS = P (dP - delta), each of the two terms brings its own error, however
    much they cancel.
    """
    dtype = tile.q.dtype.name
    unit: float | Array = rounding_variance(dtype)
    single = rounding_variance("float32")
    underflow = unit * FLOATS[dtype].tiny ** 2
    q, k, v = (finite(cast(it, "float64")) for it in (tile.q, tile.k, tile.v))
    q, sinks = scale * q, tile.sinks[:, None, None]

    x = q @ k.T
    capped = softcap * np.tanh(x / softcap) if softcap else x
    slope = 1 - (capped / softcap) ** 2 if softcap else 1
    s = capped + tile.bias
    top = finite(np.maximum(s.max(-1, keepdims=True, initial=-np.inf), sinks))
    P, sunk = np.exp(s - top), np.exp(sinks - top)
    total = P.sum(-1, keepdims=True) + sunk
    P, sunk, s = finite(P / total), finite(sunk / total), finite(s)
    out = P @ v

    in_score = unit if is_eager else single
    if not is_eager:  # where one key outweighs all others, P is 1 and out is its value, exactly
        is_exact = (P == 1).any(-1, keepdims=True) & ((P > 0).sum(-1, keepdims=True) > 1)
        unit = np.where(is_exact, single, unit)
    in_x = (2 * in_score + single * q.shape[-1]) * (x**2 + q**2 @ k.T**2)
    in_s = in_x * slope**2 + in_score * (s**2 + (s - top) ** 2 + 3 * bool(softcap) * capped**2)
    own = P**2 * in_s  # the variance of P e
    own_sunk = sunk**2 * (in_score * finite(sinks - top) ** 2 + 2 * unit)
    in_sum = own.sum(-1, keepdims=True) + own_sunk
    # P is rounded after its sum is taken, and a backward pass finds it again from lse.
    late = P**2 * (2 * unit + single * (q.shape[-1] * x**2 + top**2)) + underflow * (P > 0)
    in_out = (own @ v**2 - 2 * out * (own @ v) + in_sum * out**2).clip(0) + late @ v**2
    found = {"out": in_out, "lse": (in_sum + unit + single * top**2)[..., 0]}
    if tile.out_grad is None:
        return found

    g = finite(cast(tile.out_grad, "float64"))
    dP, mean = g @ v.T, (g * out).sum(-1, keepdims=True)
    delta = mean - tile.lse_grad[..., None]
    in_P = own * (1 - P) ** 2 + P**2 * (in_sum - own).clip(0) + late
    spread = (dP - delta) ** 2
    in_dP = P**2 * (unit * dP**2 + single * v.shape[-1] * (g**2 @ v.T**2))
    in_delta = (own * (dP - mean) ** 2 + in_dP + late * dP**2).sum(-1, keepdims=True)
    in_delta += unit * (((g * out) ** 2).sum(-1, keepdims=True) + delta**2) + own_sunk * mean**2
    in_dS = in_P * spread + in_dP + P**2 * in_delta + underflow * (P > 0)
    in_dx = in_dS * slope**2 + underflow * (P > 0) / scale**2
    if softcap:  # the slope is 1 - t^2 of a rounded t
        in_dx += P**2 * spread * (4 * unit + 4 * in_x * (slope / softcap) ** 2)
    return found | {
        # The error of delta is the same for all keys of a query.
        "q_grad": scale**2 * (in_dx @ k**2 + in_delta * ((P * slope) @ k) ** 2),
        "k_grad": (in_dx.swapaxes(1, 2) @ q**2).sum(0),
        "v_grad": (in_P.swapaxes(1, 2) @ g**2).sum(0),
        "sinks_grad": (sunk**2 * (in_delta + in_sum * delta**2) + own_sunk * delta**2).sum((1, 2)),
        "bias_grad": in_dS,
    }


def allow_roundings(
    summed: Callable[..., Results], args: Arguments, expected: Expectations
) -> None:
    """`summed` adds up the variances of all tiles. A fused kernel gets its whole bound. That of
    eager code grows with the scores until it would hide real faults, so it has a limit."""
    allow(expected, summed(args, expected, is_eager=False))
    if (dtype := args["q"].dtype.name) != "float32":
        for name, variance in summed(args, expected, is_eager=True).items():
            if it := expected.get(name):
                most = error_bound(it.magnitude, dtype, roundings=_MOST_FOR_SCORES)
                allow(expected, {name: np.minimum(variance, (most / 3) ** 2)})
