"""Pruning and whole experts beside PyTorch and transformers."""

from __future__ import annotations

import itertools
import timeit
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import opwright as opw
from bench.memory import huge_empty
from bench.table import Table
from bench.timing import Contenders, Race, race

EXPERTS, TOP_K, HIDDEN, WIDTH = 64, 8, 2048, 1024

Experts = Callable[..., torch.Tensor]
Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# ---- Pruning ----


def prune_by_sorting(gate_idx: torch.Tensor, quota: torch.Tensor) -> torch.Tensor:
    ids, order = torch.sort(gate_idx, stable=True)
    counts = torch.zeros_like(quota).scatter_add_(0, ids, torch.ones_like(ids))
    end = counts.cumsum(0) - counts + quota
    kept = torch.where(torch.arange(len(ids)) < end[ids], ids, -1)
    return torch.empty_like(ids).scatter_(0, order, kept)


def _pruning() -> Table:
    columns = "routes", "Opwright ms", "eager ms", "compiled ms", "ratio", "ns a route", "with out="
    title = f"`prune_gate_by_capacity` on int64 ids of {EXPERTS} experts, beside a stable sort"
    table = Table("pruning", title, *columns)
    for routes in (1 << 20, 10 << 20):
        ids = torch.randint(EXPERTS, (routes,))
        quota = torch.randint(routes // EXPERTS * 2, (EXPERTS,))
        contenders: Contenders = {
            "ours": partial(opw.prune_gate_by_capacity, ids, quota, EXPERTS, 1),
            "reusing": partial(opw.prune_gate_by_capacity, ids, quota, EXPERTS, 1, out=ids.clone()),
            "eager": partial(prune_by_sorting, ids, quota),
            "compiled": partial(torch.compile(prune_by_sorting, dynamic=False), ids, quota),
        }
        torch.testing.assert_close(contenders["ours"](), contenders["eager"]())
        result = race(contenders)
        ours, reusing, eager, compiled = (result.seconds(name) * 1e3 for name in contenders)
        speedup = result.speedup("ours", result.fastest(("eager", "compiled")))
        each = (milliseconds * 1e6 / routes for milliseconds in (ours, reusing))
        table.add(str(routes), ours, eager, compiled, speedup, *each)
    return table


# ---- Experts ----


def _swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def by_loop(
    x: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    gate_up_proj: torch.Tensor,
    down_proj: torch.Tensor,
    linear: Product = functional.linear,
) -> torch.Tensor:
    """One sort, then a product per expert. `unbind` makes one gradient of all, not one of each."""
    ids, order = index.flatten().sort(stable=True)
    rows = x[order // index.shape[1]].split(ids.bincount(minlength=len(down_proj)).tolist())
    results = [
        linear(_swiglu(linear(part, gate_up)), down)
        for part, gate_up, down in zip(rows, gate_up_proj.unbind(), down_proj.unbind(), strict=True)
        if len(part)
    ]
    by_token = torch.cat(results)[order.argsort()].unflatten(0, index.shape)
    return torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]


def by_transformers(
    x: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    gate_up_proj: torch.Tensor,
    down_proj: torch.Tensor,
) -> torch.Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    is_transposed = not gate_up_proj.is_contiguous()
    module: Any = types.SimpleNamespace(
        num_experts=len(down_proj),
        gate_up_proj=gate_up_proj.mT if is_transposed else gate_up_proj,
        down_proj=down_proj.mT if is_transposed else down_proj,
        has_gate=True,
        has_bias=False,
        has_post_expert_norm=False,
        is_transposed=is_transposed,
        _is_expert_parallel=False,
        _apply_gate=_swiglu,
    )
    return grouped_mm_experts_forward(module, x, index, weights)


def _widened_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """On a CPU without bfloat16 instructions, this beats torch's own product."""
    return functional.linear(x.float(), weight.float()).to(x.dtype)


PEERS: dict[str, Experts] = {
    "loop": by_loop,
    "grouped_mm": by_transformers,
    "widened": partial(by_loop, linear=_widened_linear),
}


def _weights(n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    weights = huge_empty(EXPERTS, n, k, dtype=dtype)
    base = torch.randn(n + EXPERTS, k) / k**0.5
    for expert, matrix in enumerate(weights):
        matrix.copy_(base[expert : expert + n])
    return weights


def _routes(tokens: int, *, is_skewed: bool = False) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """So many that the weights of each come from memory. Skewed, most go to a few experts."""
    slope = torch.arange(EXPERTS) * -0.3 * is_skewed
    return [opw.moe_gate(torch.randn(tokens, EXPERTS) + slope, TOP_K) for _ in range(16)]


def _in_turn(
    function: Experts,
    x: torch.Tensor,
    routes: list[tuple[torch.Tensor, torch.Tensor]],
    *weights: torch.Tensor,
) -> Callable[[], torch.Tensor]:
    turns = itertools.cycle(routes)
    return lambda: function(x, *next(turns), *weights)


def _assert_close(got: Any, want: Any, share: float = 0.03) -> None:
    for ours, theirs in zip(got, want, strict=True):
        largest = max(float(theirs.max()), -float(theirs.min()))
        for left, right in zip(ours.chunk(EXPERTS), theirs.chunk(EXPERTS), strict=True):
            torch.testing.assert_close(left, right, rtol=0, atol=share * largest)


def _bearable(tokens: int, *matrices: torch.Tensor) -> dict[str, Experts]:
    """The peers. Where torch's own products by these matrices take too long, only the last."""
    samples = [(m.new_ones(8, m.shape[1]), m[:64]) for m in matrices]
    seconds = max(min(timeit.repeat(partial(functional.linear, *s), number=1)) for s in samples)
    times_as_much = tokens * TOP_K / 8 * 3 * WIDTH / 64
    return PEERS if seconds * times_as_much < 7 else {"widened": PEERS["widened"]}


def _contest(calls: Contenders) -> tuple[Race, list[str | float]]:
    """The race, and the cells from "Opwright ms" to "ratio". A peer far behind runs only twice."""
    peers = PEERS.keys() & calls
    seconds = {name: min(timeit.repeat(calls[name], number=1, repeat=2)) for name in peers}
    close = {name for name in peers if seconds[name] < 2 * min(seconds.values())}
    result = race({name: call for name, call in calls.items() if name not in peers - close})
    seconds |= {name: result.seconds(name) for name in result.rounds}
    times = [seconds[name] * 1e3 if name in seconds else "" for name in ("ours", *PEERS)]
    return result, [*times, result.speedup("ours", result.fastest(close))]


_CONTEST_COLUMNS = "Opwright ms", *(f"{name} ms" for name in PEERS), "ratio"


def _forward(gate_up: torch.Tensor, down: torch.Tensor, cases: list[tuple[str, int]]) -> Table:
    dtype = str(gate_up.dtype).removeprefix("torch.")
    title = f"`moe_experts` in {dtype}, {EXPERTS} experts, top {TOP_K}, H = {HIDDEN}, I = {WIDTH}"
    table = Table(
        f"moe-{dtype}", title, "tokens", "case", *_CONTEST_COLUMNS, "GB/s", "of torch.sum's"
    )
    transposed = gate_up.view(-1, HIDDEN, 2 * WIDTH).mT, down.view(-1, WIDTH, HIDDEN).mT
    for case, tokens in cases:
        x = torch.randn(tokens, HIDDEN).to(gate_up.dtype)
        routes = _routes(tokens, is_skewed=case == "skewed")
        weights = transposed if case == "transposed" else (gate_up, down)
        peers = _bearable(tokens, weights[0][0])
        calls = {name: _in_turn(function, x, routes, *weights) for name, function in peers.items()}
        ours = _in_turn(opw.moe_experts, x, routes, *weights)
        _assert_close([ours()] * len(calls), [call() for call in calls.values()])
        result, cells = _contest({"ours": ours, **calls, "read": gate_up.view(torch.float32).sum})
        used = sum(len(index.unique()) for index, _ in routes) / len(routes) / EXPERTS
        moved = used * (gate_up.nbytes + down.nbytes)
        share = result.speedup("ours", "read") * moved / gate_up.nbytes
        table.add(str(tokens), case, *cells, moved / result.seconds("ours") / 1e9, share)
    return table


def _training(gate_up: torch.Tensor, down: torch.Tensor) -> Table:
    table = Table("moe-backward", "In bf16, forward and backward", "tokens", *_CONTEST_COLUMNS)
    tokens = 512
    (index, weights), *_ = _routes(tokens)
    x, grad = torch.randn(2, tokens, HIDDEN).to(gate_up.dtype)
    leaves = [leaf.detach().requires_grad_() for leaf in (x, weights, gate_up, down)]

    def step(function: Experts) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(function(leaves[0], index, *leaves[1:]), leaves, grad)

    _assert_close(step(opw.moe_experts), step(PEERS["widened"]))
    functions: dict[str, Experts] = {"ours": opw.moe_experts}
    functions |= _bearable(tokens, gate_up[0], gate_up[0].T)
    _, cells = _contest({name: partial(step, function) for name, function in functions.items()})
    table.add(str(tokens), *cells)
    return table


def _int8_forms(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    codes, scale = opw.quantize_per_token(weights)
    packed = huge_empty(EXPERTS, opw.packed_size(*codes.shape[:0:-1]))
    for matrix, row in zip(codes, packed, strict=True):
        opw.pack(matrix.T, out=row)
    return codes, packed, scale


def _int8(gate_up: torch.Tensor, down: torch.Tensor) -> Table:
    columns = "tokens", "packed ms", "plain ms", "bfloat16 ms", "ratio"
    table = Table("moe-int8", "`quant_moe_experts` at that size, beside `moe_experts`", *columns)
    (up_codes, up_packed, up_scale), (codes, packed, scale) = map(_int8_forms, (gate_up, down))
    for tokens in (1, 32, 512):
        arguments = torch.randn(tokens, HIDDEN).bfloat16(), _routes(tokens)
        calls = {
            "packed": _in_turn(
                opw.quant_moe_experts, *arguments, up_packed, up_scale, packed, scale
            ),
            "plain": _in_turn(opw.quant_moe_experts, *arguments, up_codes, up_scale, codes, scale),
            "floats": _in_turn(opw.moe_experts, *arguments, gate_up, down),
        }
        _assert_close([calls["packed"](), calls["plain"]()], [calls["floats"]()] * 2, 0.05)
        result = race(dict(calls))
        times = (result.seconds(name) * 1e3 for name in calls)
        table.add(str(tokens), *times, result.speedup("packed", "floats"))
    return table


def _experts(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    return _weights(2 * WIDTH, HIDDEN, dtype), _weights(HIDDEN, WIDTH, dtype)


def compare() -> Iterator[Table]:
    yield _pruning()
    cases = [*itertools.product(("even", "transposed"), (1, 32, 512)), ("skewed", 512)]
    yield _forward(*_experts(torch.float32), cases[:3])
    weights = _experts(torch.bfloat16)
    yield _forward(*weights, cases)
    yield _training(*weights)
    yield _int8(*weights)
