"""prelu beside PyTorch and beside a plain copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

import opwright as opw
from bench.memory import huge_empty
from bench.table import Table
from bench.timing import Contenders, race

SHAPES = (8, 64, 56, 56), (64, 64, 112, 112)
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

Function = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _ours(x: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return opw.prelu(x, alpha, mode="channel")


def _call_cost() -> Table:
    table = Table(
        "prelu-call",
        "One call on a [2, 3, 4] tensor, beside `F.prelu`",
        "slopes",
        "Opwright µs",
        "PyTorch µs",
        "cost",
    )
    x = torch.randn(2, 3, 4)
    for mode, alpha in (("all", torch.rand(1)), ("channel", torch.rand(3))):
        # No keywords on either side: `partial` would copy a dict for them at each call.
        ours = partial(opw.prelu, x, alpha, "NCHW", mode)  # type: ignore[call-overload, unused-ignore]
        theirs = partial(functional.prelu, x, alpha)
        torch.testing.assert_close(ours(), theirs(), rtol=0, atol=0)
        result = race({"ours": ours, "torch": theirs}, seconds=2)
        times = (result.seconds(name) * 1e6 for name in ("ours", "torch"))
        table.add(mode, *times, result.speedup("torch", "ours"))
    return table


def _step(
    function: Function, x: torch.Tensor, alpha: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(function(x, alpha), (x, alpha), grad)


def _against_torch(*, with_backward: bool) -> Table:
    title = f"float32 with a slope per channel, forward{' and backward' * with_backward}"
    key = "prelu-backward" if with_backward else "prelu-forward"
    table = Table(key, title, "x", "layout", "Opwright ms", "eager ms", "compiled ms", "ratio")
    for shape, (layout, memory_format) in itertools.product(SHAPES, LAYOUTS.items()):
        x, grad = (torch.randn(shape).to(memory_format=memory_format) for _ in range(2))
        leaves = x.requires_grad_(with_backward), torch.rand(shape[1], requires_grad=with_backward)
        torch.compiler.reset()
        compiled = torch.compile(lambda x, alpha: functional.prelu(x, alpha), dynamic=False)
        functions = {"ours": _ours, "eager": functional.prelu, "compiled": compiled}
        contenders: Contenders = {
            name: partial(_step, function, *leaves, grad)
            if with_backward
            else partial(function, *leaves)
            for name, function in functions.items()
        }
        torch.testing.assert_close(
            contenders["ours"](), contenders["eager"](), rtol=1e-3, atol=1e-2
        )
        result = race(contenders)
        ratio = result.speedup("ours", result.fastest(("eager", "compiled")))
        table.add(
            str(list(shape)), layout, *(result.seconds(name) * 1e3 for name in functions), ratio
        )
    return table


def _against_copy() -> Table:
    columns = "x", "layout", "Opwright GB/s", "copy GB/s", "share"
    title = "Forward with `out=`, beside the fastest of `copy_`, `torch.neg` and `memcpy`"
    table = Table("prelu-copy", title, *columns)
    n, c, h, w = SHAPES[-1]
    for layout, shape in (("NCHW", (n, c, h, w)), ("NHWC", (n, h, w, c))):
        x, out = (huge_empty(*shape, dtype=torch.float32).normal_() for _ in range(2))
        alpha = torch.rand(c)
        ours = partial(
            opw.call, "prelu", x=x, alpha=alpha, data_format=layout, mode="channel", out=out
        )
        want = functional.prelu(x.movedim(layout.index("C"), 1), alpha).movedim(
            1, layout.index("C")
        )
        torch.testing.assert_close(ours(), want, rtol=0, atol=0)
        copiers: Contenders = {
            "copy_": partial(out.copy_, x),
            "neg": partial(torch.neg, x, out=out),
            "memcpy": partial(out.numpy().__setitem__, ..., x.numpy()),
        }
        result = race({"ours": ours, **copiers})
        copy = result.fastest(copiers)
        speeds = (2 * x.nbytes / result.seconds(name) / 1e9 for name in ("ours", copy))
        table.add(str(list(SHAPES[-1])), layout, *speeds, result.speedup("ours", copy))
    return table


def compare() -> Iterator[Table]:
    yield _call_cost()
    yield _against_torch(with_backward=False)
    yield _against_copy()
    yield _against_torch(with_backward=True)
