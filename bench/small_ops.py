"""The ops that no other comparison covers, each beside its formula in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, rand, randn
from torch.nn import functional

import opwright as opw
from bench import mamba_in_torch
from bench.table import Table
from bench.timing import race

T, E, K = 2048, 64, 8  # tokens, experts, and experts for a token
L = 16  # a chunk of decays


class Case(NamedTuple):
    op: str
    inputs: tuple[Tensor, ...]
    theirs: Callable[..., Any]
    options: dict[str, Any] | None = None
    ours: Callable[..., Any] | None = None  # if the op takes the inputs otherwise
    trains: bool = False


# ---- A decoder layer ----


def _add_norm(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x
    return functional.rms_norm(total, weight.shape, weight, 1e-6), total


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _rope(x: Tensor, position_ids: Tensor, *, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[position_ids, None], sin[position_ids, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _decoder_cases(tokens: int) -> Iterator[Case]:
    trains, H = tokens > 1, 2048
    (x, residual), (weight, bias) = randn(2, tokens, H), randn(2, H)
    yield Case(
        "rmsnorm",
        (x, weight, residual),
        _add_norm,
        ours=lambda x, w, r: opw.rmsnorm(x, w, residual=r, return_sum=True),
        trains=trains,
    )
    yield Case("layer_norm", (x, weight, bias), _layer_norm, trains=trains)
    yield Case("gated_activation", tuple(randn(2, tokens, 4 * H)), _swiglu, trains=trains)
    (cos, sin), ids = randn(2, T, 64), torch.randint(T, (tokens,))
    yield Case(
        "rope",
        (x.view(tokens, -1, 128), ids),
        partial(_rope, cos=cos, sin=sin),
        ours=lambda x, ids: opw.rope(x, cos, sin, ids),
        trains=trains,
    )
    yield Case("embedding", (ids, randn(T, H)), functional.embedding, trains=trains)


# ---- Mamba and the compressor ----


def _conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padded = functional.pad(x.mT, (0, 0, 3, 0))
    return functional.silu(sum((padded[:, i : i + T] * weight[:, i] for i in range(4)), bias)).mT


def _conv_update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], -1))
    return functional.silu((state * weight).sum(-1) + bias)


def _gated_norm(x: Tensor, weight: Tensor, bias: Tensor, z: Tensor) -> Tensor:
    return (functional.rms_norm(x, weight.shape, weight, 1e-6) + bias) * functional.silu(z)


def _norm_rope(x: Tensor, weight: Tensor, *, cos: Tensor, sin: Tensor) -> Tensor:
    u = functional.rms_norm(x, weight.shape, weight, 1e-6)
    a, b = u[:, -64::2], u[:, -63::2]
    return torch.cat(
        [u[:, :-64], torch.stack([a * cos - b * sin, a * sin + b * cos], 2).flatten(1)], 1
    )


def _decay_sums(da: Tensor) -> tuple[Tensor, ...]:
    up_to = da.unflatten(-1, (-1, L)).cumsum(-1)
    segsum = (up_to[..., :, None] - up_to[..., None, :]).tril()
    return up_to.flatten(-2), (up_to[..., -1:] - up_to).flatten(-2), segsum


def _segsum_backward(dSSdA: Tensor, segsum: Tensor, so_far: Tensor) -> Tensor:
    below = segsum.new_ones(L, L).triu() @ (dSSdA.mT * segsum.exp())
    return so_far + below.tril(-1).sum(-1).flatten(-2)


def _fused_backward(
    dSSdA: Tensor, segsum: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor
) -> Tensor:
    return _segsum_backward(dSSdA, segsum, mamba_in_torch.cumsum_backward(a, b, c, d, L))


def _trapezoid_backward(trap: Tensor, dt: Tensor, dfactor: Tensor, dgamma: Tensor) -> Any:
    own, g, p = trap.sigmoid(), dfactor + dgamma, functional.pad(dfactor[..., :-1], (1, 0))
    return own * g + (1 - own) * p, dt * (g - p) * own * (1 - own)


def _step(*inputs: Tensor) -> Tensor:
    Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, theta, h, last_k, last_v = inputs
    theta.add_(math.pi * Angles.tanh() * DT[..., None]).remainder_(2 * math.pi)
    cos, sin = theta.cos(), theta.sin()
    q, k = (
        torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
        for a, b in (u.unflatten(-1, (-1, 2)).unbind(-1) for u in (Q + Q_bias, K + K_bias))
    )
    decay, now = ADT.exp()[..., None], (Trap.sigmoid() * DT)[..., None]
    h.mul_(decay[..., None]).addcmul_((V * now)[..., None], k[..., None, :])
    h.addcmul_((last_v * decay * (DT[..., None] - now))[..., None], last_k[..., None, :])
    last_k.copy_(k)
    last_v.copy_(V)
    return (h * q[..., None, :]).sum(-1)


def _mamba_cases() -> Iterator[Case]:
    silu = {"activation": "silu"}
    taps = randn(1792, 4), randn(1792)
    yield Case("causal_conv1d_fn", (randn(1, T, 1792).mT, *taps), _conv, silu, trains=True)
    yield Case(
        "causal_conv1d_update", (randn(16, 1792), randn(16, 1792, 4), *taps), _conv_update, silu
    )
    rows = randn(T, 1536), randn(1536), randn(1536), randn(T, 1536)
    yield Case("rmsnorm_gated", rows, _gated_norm, trains=True)
    angles = {"cos": randn(512, 32), "sin": randn(512, 32)}
    rope = partial(_norm_rope, **angles)
    yield Case("rmsnorm_rope", (randn(512, 512), randn(512)), rope, angles, trains=True)

    da, *grads = -rand(8, 16, T) / 8, *randn(3, 8, 16, T)
    up_to, after, segsum = _decay_sums(da)
    chunk, squares = {"chunk_size": L}, (torch.randn_like(segsum), segsum)
    yield Case("dacs_segsum", (da,), _decay_sums, chunk)
    yield Case("bwd_segsum_dadt", (*squares, da), _segsum_backward)
    yield Case("bwd_dadt_fused", (*squares, *grads[:2], up_to, after), _fused_backward, chunk)
    yield Case("bwd_dtrap_ddt", (da, *grads), _trapezoid_backward)
    b, H, P, N = 16, 64, 64, 128
    token = *randn(2, b, 1, N), randn(b, H, P), -rand(b, H), *rand(2, b, H), *randn(2, H, N)
    states = rand(b, H, N // 2), randn(b, H, P, N), randn(b, H, N), randn(b, H, P)
    yield Case("mamba3_step", (*token, randn(b, H, N // 2), *states), _step)


# ---- Routing ----


def _gate(logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, index = logits.softmax(1).topk(K)
    return index, weights


def _router_loss(logits: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    balance = E * (logits.softmax(1).mean(0) * count / count.sum()).sum()
    return balance, logits.logsumexp(1).square().mean()


def _count(ids: Tensor) -> Tensor:
    return ids.flatten().bincount(minlength=E)


def _drop(index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    ids, order = index.flatten().sort(stable=True)
    counts = _count(ids)
    early = torch.arange(len(ids)) < (counts.cumsum(0) - counts + T // K)[ids]
    stays = torch.empty_like(early).scatter_(0, order, early).view_as(index)
    return index.where(stays, -1), weights * stays


def _permute(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index.flatten().argsort(stable=True) // K)


def _unpermute(rows: Tensor, row_of_route: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(row_of_route, rows, mode="sum", per_sample_weights=weights)


def _grouped(x: Tensor, weight: Tensor, *, sizes: list[int]) -> Tensor:
    return torch.cat([part @ w.T for part, w in zip(x.split(sizes), weight.unbind(), strict=True)])


def _limit(asked: Tensor, capacity: Tensor) -> Tensor:
    return (capacity - asked.cumsum(0) + asked).clamp(min=0).minimum(asked)


def _second_choice(prob: Tensor, values: Tensor, index: Tensor) -> Tensor:
    return torch.stack([index[:, 0], index[:, 1].where(2 * values[:, 1] >= prob, -1)], 1)


def _routing_cases() -> Iterator[Case]:
    logits = randn(T, E)
    index, weights = _gate(logits)
    count = _count(index)
    yield Case("moe_gate", (logits,), _gate, {"top_k": K}, trains=True)
    yield Case("moe_router_loss", (logits, count), _router_loss, trains=True)
    limits = {"num_experts": E, "capacity": T // K}
    yield Case("moe_drop_routes", (index, weights), _drop, limits, trains=True)
    yield Case(
        "moe_permute",
        (randn(T // 4, 1024), index[: T // 4]),
        _permute,
        ours=lambda x, index: opw.moe_permute(x, index, E)[0],
        trains=True,
    )
    routes = torch.randperm(2 * T).view(-1, K), weights[: T // 4]
    yield Case("moe_unpermute", (randn(2 * T, 1024), *routes), _unpermute, trains=True)
    sizes = [60, 70, 30, 96]
    offsets = {"offsets": torch.tensor([0, *sizes]).cumsum(0)}
    operands = randn(256, 2048).bfloat16(), randn(4, 512, 2048).bfloat16()
    yield Case("grouped_matmul", operands, partial(_grouped, sizes=sizes), offsets, trains=True)
    yield Case("number_count", (index,), _count, {"upper_range": E})
    yield Case(
        "assign_pos", (index, count.cumsum(0)), lambda x, _: x.flatten().argsort(stable=True)
    )
    yield Case("limit_by_capacity", (torch.randint(99, (8, E)), count), _limit, {"n_worker": 8})
    yield Case("random_routing", (rand(T), weights[:, :2], index[:, :2]), _second_choice)


# ---- Quantizing ----


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(-1)
    return (x * (127 / largest[:, None])).round().to(torch.int8), largest / 127


def _linear_grad(x: Tensor, b: Tensor, scale: Tensor, grad: Tensor) -> Tensor:
    return (grad * scale).to(x.dtype) @ b.T.to(x.dtype)


def _quant_cases() -> Iterator[Case]:
    yield Case("quantize_per_token", (randn(T, 4096),), _quantize)
    x, grad = randn(2, 256, 2048)
    inputs = x, torch.randint(-128, 128, (2048, 2048), dtype=torch.int8).T, rand(2048), grad
    yield Case(
        "quant_linear_grad", inputs, _linear_grad, ours=lambda *a: opw.quant_linear_grad(*a)[0]
    )


# ---- The race ----


def _results(function: Callable[..., Any], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    results = function(*inputs)
    return results if isinstance(results, tuple) else (results,)


def _pass(case: Case, function: Callable[..., Any], *, trains: bool) -> Callable[[], Any]:
    inputs = [x.clone().requires_grad_(trains and x.is_floating_point()) for x in case.inputs]
    if not trains:
        return partial(_results, function, inputs)
    leaves = [x for x in inputs if x.requires_grad]
    seeded = torch.Generator().manual_seed(0)
    grads = [
        torch.empty_like(y).copy_(randn(y.shape, generator=seeded))
        for y in _results(function, inputs)
        if y.requires_grad
    ]
    return lambda: torch.autograd.grad(
        [y for y in _results(function, inputs) if y.requires_grad], leaves, grads
    )


def _cells(case: Case, *, trains: bool) -> tuple[float, float]:
    torch.compiler.reset()
    functions = {
        "ours": case.ours or partial(getattr(opw, case.op), **(case.options or {})),
        "eager": case.theirs,
        "compiled": torch.compile(case.theirs, dynamic=False),
    }
    passes = {name: _pass(case, function, trains=trains) for name, function in functions.items()}
    for got, want in zip(passes["ours"](), passes["eager"](), strict=True):
        share = 0.02 if got.dtype == torch.bfloat16 else 1e-3
        atol = (
            share * want.abs().max().item() if got.is_floating_point() else got.dtype == torch.int8
        )
        torch.testing.assert_close(got, want, rtol=0, atol=atol, msg=lambda t: f"{case.op}: {t}")
    result = race(passes, seconds=0.7)
    return result.seconds("ours") * 1e6, result.speedup("ours", result.fastest(list(passes)[1:]))


def compare() -> Iterator[Table]:
    title = f"Beside the faster of eager and compiled PyTorch {torch.__version__}"
    table = Table(
        "small-ops", title, "op", "first input", "µs", "ratio", "with backward µs", "its ratio"
    )
    decoder = *_decoder_cases(1), *_decoder_cases(512)
    for case in *decoder, *_mamba_cases(), *_routing_cases(), *_quant_cases():
        backward = _cells(case, trains=True) if case.trains else ("", "")
        table.add(
            f"`{case.op}`", str(list(case.inputs[0].shape)), *_cells(case, trains=False), *backward
        )
    yield table
