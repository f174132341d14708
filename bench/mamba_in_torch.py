"""The Mamba ops as good PyTorch: whole chunks as batched matrix products, and no larger temporary
than a state for each chunk. S must be a multiple of the chunk."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional


def cumsum_backward(
    ddA_cs: Tensor, ddA_cs_rev: Tensor, dA_cs: Tensor, dA_cs_rev: Tensor, chunk_size: int
) -> Tensor:
    """By products with triangles of ones."""
    ones = ddA_cs.new_ones(chunk_size, chunk_size)
    suffixes = (ddA_cs * dA_cs.exp()).view(-1, chunk_size) @ ones.tril()
    terms = (ddA_cs_rev * dA_cs_rev.exp()).view(-1, chunk_size)
    return suffixes.addmm_(terms, ones.triu(1)).view_as(ddA_cs)


def cumsum_backward_by_sums(
    ddA_cs: Tensor, ddA_cs_rev: Tensor, dA_cs: Tensor, dA_cs_rev: Tensor, chunk_size: int
) -> Tensor:
    sums = (ddA_cs * dA_cs.exp()).view(-1, chunk_size).flip(1).cumsum(1).flip(1)
    sums[:, 1:] += (ddA_cs_rev * dA_cs_rev.exp()).view(-1, chunk_size)[:, :-1].cumsum(1)
    return sums.view_as(ddA_cs)


def _decays(up_to: Tensor) -> Tensor:
    """exp(up_to[i] - up_to[j]) for j <= i, and 0 above."""
    return (up_to[..., :, None] - up_to[..., None, :]).tril().exp().tril()


def _states_before(updates: Tensor, decays: Tensor) -> Tensor:
    """Of each chunk, which is axis 1."""
    states = [torch.zeros_like(updates[:, 0])]
    for update, decay in zip(updates.unbind(1)[:-1], decays.unbind(1), strict=False):
        states.append(torch.addcmul(update, states[-1], decay[..., None, None]))
    return torch.stack(states, 1)


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    z: Tensor | None = None,
    chunk_size: int = 64,
) -> Tensor:
    """A group's heads share their scores, and are one matrix in the products with the state."""
    b, S, H, P = x.shape
    G, N = B.shape[2:]
    chunks = b, S // chunk_size, chunk_size, G
    dt = functional.softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
    q, k = (t.reshape(*chunks, N).transpose(2, 3) for t in (C, B))
    v = (x * dt[..., None]).view(*chunks, -1, P).transpose(2, 3)  # [b, c, G, L, H / G, P]
    up_to = (dt * A).view(*chunks, -1).transpose(2, 3).cumsum(3)
    within = (_decays(up_to.mT) * (q @ k.mT)[:, :, :, None]) @ v.transpose(3, 4)
    updates = (v * (up_to[:, :, :, -1:] - up_to).exp()[..., None]).flatten(4).mT @ k
    states = _states_before(updates.unflatten(3, (-1, P)), up_to[:, :, :, -1].exp())
    across = (q @ states.flatten(3, 4).mT).view_as(v)
    y = torch.addcmul(within.transpose(3, 4), across, up_to.exp()[..., None])
    y = torch.addcmul(y.transpose(2, 3).reshape(b, S, H, P), x, D[:, None])
    return y if z is None else y * functional.silu(z)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, is_mimo: bool) -> Tensor:
    count, half = cos.shape[-1], x.shape[-1] // 2
    if is_mimo:
        first, rest, second, last = x.split([count, half - count] * 2, -1)
        return torch.cat([first * cos - second * sin, rest, first * sin + second * cos, last], -1)
    pairs, rest = x.split([2 * count, 2 * (half - count)], -1)
    first, second = pairs.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    return torch.cat([pairs.flatten(-2), rest], -1)


def mamba3(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor,
    Z: Tensor,
    MIMO_V: Tensor | None = None,
    MIMO_Z: Tensor | None = None,
    MIMO_Out: Tensor | None = None,
) -> Tensor:
    """Tensors become [b, chunks, H, L, R, columns], and a chunk has 64 rows."""
    b, S, H, P = V.shape
    R = 1 if MIMO_V is None else MIMO_V.shape[1]
    L = 64 // R

    def by_head(t: Tensor) -> Tensor:
        chunks: Tensor = t.unflatten(1, (-1, L))
        return chunks.transpose(2, 3)

    theta = (Angles.tanh() * (math.pi * DT.mT[..., None])).cumsum(1, dtype=torch.float64)
    theta = by_head(theta.remainder(2 * math.pi).float())[..., None, :]
    cos, sin = theta.cos(), theta.sin()

    def rows_of(keys: Tensor, bias: Tensor) -> Tensor:
        G, N = keys.shape[-2:]
        keys = by_head(keys.reshape(b, S, R, G, N).transpose(2, 3))[:, :, :, None]
        biased = (keys + bias.view(G, -1, 1, R, N)).flatten(2, 3)
        return _turned(biased, cos, sin, MIMO_V is not None).flatten(3, 4)

    def spread(t: Tensor, weights: Tensor | None) -> Tensor:
        t = by_head(t)[..., None, :]
        return t if weights is None else t * weights[:, None]

    q, k, v = rows_of(Q, Q_bias), rows_of(K, K_bias), spread(V, MIMO_V)
    gamma = Trap.sigmoid() * DT
    factor = gamma + functional.pad((DT - gamma)[..., 1:], (0, 1))
    up_to, gamma, factor = by_head(ADT.mT).cumsum(3), by_head(gamma.mT), by_head(factor.mT)
    weights = (_decays(up_to) * factor[..., None, :]).diagonal_scatter(gamma, 0, -2, -1)
    scores = (q @ k.mT).view(b, -1, H, L, R, L, R) * weights[..., None, :, None]
    within = scores.view(b, -1, H, L * R, L * R) @ v.flatten(3, 4)
    carried = (up_to[..., -1:] - up_to).exp() * factor
    updates = (v * carried[..., None, None]).flatten(3, 4).mT @ k
    across = q @ _states_before(updates, up_to[..., -1].exp()).mT
    y: Tensor = torch.addcmul(within.view_as(v), across.view_as(v), up_to.exp()[..., None, None])
    y = torch.addcmul(y, v, D[:, None, None, None]) * functional.silu(spread(Z, MIMO_Z))
    y = y.squeeze(4) if MIMO_Out is None else (y * MIMO_Out[:, None]).sum(4)
    return y.transpose(2, 3).reshape(b, S, H, P)
