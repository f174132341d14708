"""The compressor beside the same computation in PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import opwright as opw
from bench import cpu
from bench.table import Table
from bench.timing import Contenders, race

# D, cmp_ratio and coff.
SCENARIOS = {"C4A": (512, 4, 2), "C4Li": (128, 4, 2), "C128A": (512, 128, 1)}
TOKENS = 1024


def in_torch(
    x: torch.Tensor,
    wkv: torch.Tensor,
    wgate: torch.Tensor,
    ape: torch.Tensor,
    coff: int,
    products: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = functional.linear,
) -> torch.Tensor:
    """Whole windows from position 0: products in the dtype of x, the rest in float32 or wider."""
    wide = torch.promote_types(x.dtype, torch.float32)
    value, gate = (products(x, w).to(wide).unflatten(1, (-1, len(ape))) for w in (wkv, wgate))
    gate = gate + ape
    if coff == 2:

        def with_previous(windows: torch.Tensor, missing: float) -> torch.Tensor:
            ahead, own = windows.chunk(2, -1)
            return torch.cat(
                [functional.pad(ahead[:, :-1], (0, 0, 0, 0, 1, 0), value=missing), own], 2
            )

        value, gate = with_previous(value, 0), with_previous(gate, -torch.inf)
    pooled: torch.Tensor = (gate.softmax(2) * value).sum(2)
    return pooled.to(x.dtype)


def _ours(
    x: torch.Tensor, wkv: torch.Tensor, wgate: torch.Tensor, ape: torch.Tensor, coff: int
) -> torch.Tensor:
    return opw.compressor(x, wkv, wgate, None, ape, len(ape), coff=coff)


def _step(
    function: Callable[..., torch.Tensor],
    leaves: list[torch.Tensor],
    coff: int,
    grad: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    out = function(*leaves, coff)
    return (out,) if grad is None else (out, *torch.autograd.grad(out, leaves, grad))


def _against_torch(*, with_backward: bool) -> Table:
    dtype, label = (torch.bfloat16, "bf16") if cpu.has_bf16() else (torch.float32, "float32")
    title = f"{label}, {TOKENS:,} tokens, forward{' and backward' * with_backward}"
    place = "compressor-backward" if with_backward else "compressor-forward"
    table = Table(place, title, "scenario", "H", "Opwright ms", "eager ms", "compiled ms", "ratio")
    for (name, (width, ratio, coff)), hidden in itertools.product(SCENARIOS.items(), (4096, 7168)):
        weights = [(torch.randn(coff * width, hidden) / hidden**0.5).to(dtype) for _ in range(2)]
        leaves = [
            torch.randn(1, TOKENS, hidden).to(dtype),
            *weights,
            torch.randn(ratio, coff * width),
        ]
        leaves = [leaf.requires_grad_(with_backward) for leaf in leaves]
        grad = torch.randn(1, TOKENS // ratio, width).to(dtype) if with_backward else None
        torch.compiler.reset()
        functions: dict[str, Callable[..., torch.Tensor]] = {
            "ours": _ours,
            "eager": in_torch,
            "compiled": torch.compile(in_torch, dynamic=False),
        }
        steps = {
            key: partial(_step, function, leaves, coff, grad) for key, function in functions.items()
        }
        for got, want in zip(steps["ours"](), steps["eager"](), strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=0.03 * want.abs().max().item())
        contenders: Contenders = dict(steps)
        result = race(contenders)
        speedup = result.speedup("ours", result.fastest(("eager", "compiled")))
        table.add(name, str(hidden), *(result.seconds(key) * 1e3 for key in functions), speedup)
    table.summarise("ratio")
    return table


def compare() -> Iterator[Table]:
    yield _against_torch(with_backward=False)
    yield _against_torch(with_backward=True)
