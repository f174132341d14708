"""What a scale per block of activations costs, beside one per token."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

import opwright as opw
from bench.int8_problem import ALL_SHAPES
from bench.memory import copies
from bench.table import Table
from bench.timing import race
from opwright.nn._quant_linear import block_size_for

_FEW_ROWS = 4
_EXPERTS, _ROUTES, _HIDDEN, _WIDTH = 32, 8, 1024, 512  # those of Granite 3.1 1B

_Call = Callable[..., torch.Tensor]


def _quantized(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return opw.quantize_per_token(torch.randn(shape) / shape[-1] ** 0.5)


def _linear(m: int, n: int, k: int) -> _Call:
    x, (codes, scale) = torch.randn(m, k).bfloat16(), _quantized(n, k)
    weights = itertools.cycle(copies(opw.pack(codes.T), cold=m <= 64))
    out = x.new_empty(m, n)
    return lambda block_size: opw.quant_linear(x, next(weights), scale, None, block_size, out=out)


def _experts(tokens: int) -> _Call:
    x, shares = torch.randn(tokens, _HIDDEN).bfloat16(), torch.rand(tokens, _ROUTES)
    routes = torch.rand(tokens, _EXPERTS).topk(_ROUTES).indices
    up, up_scale = _quantized(_EXPERTS, 2 * _WIDTH, _HIDDEN)
    down, down_scale = _quantized(_EXPERTS, _HIDDEN, _WIDTH)
    weights = zip(*(itertools.cycle(copies(w, cold=True)) for w in (up, down)), strict=True)

    def call(block_size: int | None) -> torch.Tensor:
        up, down = next(weights)
        matrices = up, up_scale, down, down_scale
        return opw.quant_moe_experts(x, routes, shares, *matrices, block_size=block_size)

    return call


def _add(table: Table, label: str, call: _Call, inputs: int) -> None:
    size = block_size_for(inputs)
    want = call(None).float()
    if not (call(size).float() - want).norm() < 0.05 * want.norm():
        raise RuntimeError(f"the two disagree at {label}")
    result = race({"block": partial(call, size), "token": partial(call, None)}, seconds=2)
    table.add(
        label, str(size), f"{result.seconds('block') * 1e3:.3g}", result.speedup("block", "token")
    )


def compare() -> Iterator[Table]:
    columns = "block", "ms", "ratio"
    few = Table("blocks-few", "`quant_linear` with few rows", "m, n, k", *columns)
    for m, n, k in (shape for shape in ALL_SHAPES if shape[0] <= _FEW_ROWS):
        _add(few, f"{m}, {n}, {k}", _linear(m, n, k), k)
    few.summarise("ratio")
    yield few

    many = Table("blocks-many", "`quant_linear` with more rows", "m, n, k", *columns)
    for m, n, k in (shape for shape in ALL_SHAPES if shape[0] > _FEW_ROWS):
        _add(many, f"{m}, {n}, {k}", _linear(m, n, k), k)
    many.summarise("ratio")
    yield many

    title = "`quant_moe_experts` on plain weights, at the size of Granite 3.1 1B"
    experts = Table("blocks-experts", title, "tokens", *columns)
    for tokens in (1, 8, 32, 512):
        _add(experts, str(tokens), _experts(tokens), _HIDDEN)
    yield experts
