"""attention beside PyTorch's scaled_dot_product_attention."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import opwright as opw
from bench.memory import copies
from bench.table import Table
from bench.timing import Contenders, race

# The heads, the groups and their width.
MODELS = {"GPT-2": (12, 12, 64), "Qwen2.5-0.5B": (14, 2, 64), "Llama-3-8B": (32, 8, 128)}
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}

Tensor = torch.Tensor
Function = Callable[[Tensor, Tensor, Tensor], Tensor]


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = opw.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True)
    assert isinstance(out, Tensor)
    return out.transpose(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.shape[2] > 1:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    # Its best form for a step: a group's heads go in as queries, so that it reads each key once.
    rows = q.view(*k.shape[:2], -1, q.shape[3])
    return functional.scaled_dot_product_attention(rows, k, v).reshape(q.shape)


FUNCTIONS = {"ours": _ours, "sdpa": _sdpa}


def _inputs(model: str, dtype: str, queries: int, keys: int) -> list[Tensor]:
    """As [B, heads, S, D], which is how transformers has them."""
    heads, groups, width = MODELS[model]
    sizes = (heads, queries), (groups, keys), (groups, keys)
    return [torch.randn(1, *size, width, dtype=DTYPES[dtype]) for size in sizes]


def _check(contenders: Contenders, dtype: str) -> None:
    allowed = 5e-2 if dtype == "bf16" else 1e-4
    torch.testing.assert_close(
        contenders["ours"](), contenders["sdpa"](), rtol=allowed, atol=allowed
    )


def _train(function: Function, leaves: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(function(*leaves), leaves, grad)


def _prompts(table: Table, *, with_backward: bool) -> Table:
    for model, dtype, tokens in itertools.product(MODELS, DTYPES, (512, 2048)):
        leaves = [x.requires_grad_(with_backward) for x in _inputs(model, dtype, tokens, tokens)]
        grad = torch.randn_like(leaves[0]) / 4
        contenders: Contenders = {
            name: partial(_train, function, leaves, grad)
            if with_backward
            else partial(function, *leaves)
            for name, function in FUNCTIONS.items()
        }
        _check(contenders, dtype)
        result = race(contenders, seconds=1, fewest_rounds=5)
        times = (result.seconds(name) * 1e3 for name in FUNCTIONS)
        table.add(model, dtype, str(tokens), *times, result.speedup("ours", "sdpa"))
    table.summarise("ratio")
    return table


def _step(function: Function, q: Tensor, caches: Iterator[Tensor]) -> Tensor:
    cache = next(caches)
    return function(q, cache[0], cache[1])


def _steps() -> Table:
    columns = "model", "dtype", "keys", "Opwright µs", "SDPA µs", "ratio", "Opwright GB/s"
    table = Table("attention-step", "One token, with the cache in memory", *columns)
    for model, dtype, keys in itertools.product(MODELS, DTYPES, (1024, 8192)):
        q, k, v = _inputs(model, dtype, 1, keys)
        caches = itertools.cycle(copies(torch.stack([k, v]), cold=True))
        contenders: Contenders = {
            name: partial(_step, function, q, caches) for name, function in FUNCTIONS.items()
        }
        _check(contenders, dtype)
        result = race(contenders, seconds=1)
        times = (result.seconds(name) * 1e6 for name in FUNCTIONS)
        speed = 2 * k.nbytes / result.seconds("ours") / 1e9
        table.add(model, dtype, str(keys), *times, result.speedup("ours", "sdpa"), speed)
    table.summarise("ratio")
    return table


def compare() -> Iterator[Table]:
    columns = "model", "dtype", "tokens", "Opwright ms", "SDPA ms", "ratio"
    yield _prompts(Table("attention-prompt", "A causal prompt", *columns), with_backward=False)
    yield _prompts(
        Table("attention-training", "Forward and backward", *columns), with_backward=True
    )
    yield _steps()
