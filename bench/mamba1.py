"""The Mamba-1 scan beside transformers' code and PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.mamba.modeling_mamba import mamba_selective_scan

import opwright as opw
from bench.table import Table
from bench.timing import race

# The time of transformers' backward pass grows with the square of the length.
TOKENS, N = 128, 16
CHANNELS = {"mamba-130m": 1536, "Jamba": 8192}

Scan = Callable[..., Tensor]


def _inputs(channels: int) -> list[Tensor]:
    """u, delta, A, B, C, D, z and delta_bias, in the layouts that transformers' mixers pass."""
    u, delta = torch.randn(2, 1, channels, TOKENS)
    A = -torch.arange(1.0, N + 1) * (0.5 + torch.rand(channels, N))
    B, C = torch.randn(1, TOKENS, 2 * N).mT.chunk(2, 1)
    z = torch.randn(1, TOKENS, 2 * channels).mT[:, channels:]
    return [u, delta, A, B, C, torch.randn(channels), z, torch.empty(channels).uniform_(-7, -2)]


def _loop(*inputs: Tensor) -> Tensor:
    """Token by token, with all of a step in the cache and a backward pass in linear time."""
    u, delta, A, B, C, D, z, delta_bias = inputs
    dt = functional.softplus(delta + delta_bias[:, None])
    by_token = (x.permute(2, 0, 1).contiguous() for x in (dt, dt * u, B, C))
    h, rates, ys = torch.zeros(()), A.T.contiguous(), []
    for step, x, key, query in zip(*by_token, strict=True):
        h = torch.addcmul(torch.exp(step[:, None] * rates) * h, key[..., None], x[:, None])
        ys.append((query[:, None] @ h)[:, 0])
    return (torch.stack(ys, -1) + D[:, None] * u) * functional.silu(z)


def _pass(scan: Scan, inputs: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_(grad is not None) for x in inputs]
    out = scan(*leaves)
    return (out,) if grad is None else (out, *torch.autograd.grad(out, leaves, grad))


def _scan_table() -> Table:
    peers = "transformers", "compiled", "loop"
    columns = "model", "pass", "Opwright ms", *(f"{peer} ms" for peer in peers), "ratio"
    table = Table("mamba1", f"`selective_scan_fn`, float32, L = {TOKENS}, N = {N}", *columns)
    ours: Scan = partial(opw.selective_scan_fn, delta_softplus=True)  # type: ignore[assignment]
    theirs = partial(mamba_selective_scan, delta_softplus=True, use_associative_scan=True)
    for model, channels in CHANNELS.items():
        torch.compiler.reset()
        inputs = _inputs(channels)
        for grad in None, torch.randn(1, channels, TOKENS):
            scans: dict[str, Scan] = {"ours": ours, "transformers": theirs, "loop": _loop}
            if grad is None:  # compiling the backward pass takes minutes
                scans["compiled"] = torch.compile(theirs, dynamic=False)
            passes = {name: partial(_pass, scan, inputs, grad) for name, scan in scans.items()}
            with warnings.catch_warnings(action="ignore"):  # of caches that the compiler looks into
                checked = passes.get("compiled", passes["loop"])()
            for got, want in zip(passes["ours"](), checked, strict=True):
                torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item())
            result = race(dict(passes), seconds=1.5, fewest_rounds=3)
            times = (result.seconds(n) * 1e3 if n in scans else "" for n in ("ours", *peers))
            ratio = result.speedup("ours", result.fastest(list(scans)[1:]))
            table.add(model, "forward" if grad is None else "and backward", *times, ratio)
    return table


def compare() -> Iterator[Table]:
    yield _scan_table()
