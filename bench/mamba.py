"""The Mamba ops beside PyTorch and transformers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

import opwright as opw
from bench import mamba_in_torch
from bench.memory import copies
from bench.table import Table
from bench.timing import Contenders, race

TOKENS, H, P, N = 2048, 24, 64, 128

Inputs = dict[str, Any]
Scan = Callable[..., Any]


def _check(got: tuple[torch.Tensor, ...], want: tuple[torch.Tensor, ...]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def _in_turn(function: Callable[..., object], sets: list[tuple[Any, ...]]) -> Callable[[], object]:
    turns = itertools.cycle(sets)
    return lambda: function(*next(turns))


def _cumsum() -> Table:
    columns = "chunk", "Opwright ms", "eager ms", "compiled ms", "ratio"
    table = Table("cumsum", "`bwd_dadt_cumsum_fused` on float32 [16, 32, 2048]", *columns)
    scales = 1, 1, 0.1, 0.1
    tensors = [copies(scale * torch.randn(16, 32, 2048), cold=False)[0] for scale in scales]
    for chunk in (16, 64):
        torch.compiler.reset()
        ours: Any = partial(opw.bwd_dadt_cumsum_fused, *tensors, chunk_size=chunk)
        contenders: Contenders = {"ours": ours}
        forms: Any = mamba_in_torch.cumsum_backward, mamba_in_torch.cumsum_backward_by_sums
        for form in forms:
            for mode, function in ("eager", form), ("compiled", torch.compile(form, dynamic=False)):
                contenders[f"{mode} {form.__name__}"] = partial(function, *tensors, chunk)
                _check((ours(),), (function(*tensors, chunk),))
        result = race(contenders)
        peers = [result.fastest(n for n in contenders if mode in n) for mode in ("eager", "comp")]
        times = (result.seconds(name) * 1e3 for name in ("ours", *peers))
        table.add(str(chunk), *times, result.speedup("ours", result.fastest(peers)))
    return table


def _mamba2_inputs(tokens: int) -> Inputs:
    return {
        "x": torch.randn(1, tokens, H, P),
        "dt": torch.randn(1, tokens, H),
        "A": -1 - 3 * torch.rand(H),
        "B": torch.randn(1, tokens, 1, N),
        "C": torch.randn(1, tokens, 1, N),
        "D": torch.randn(H),
        "dt_bias": torch.full((H,), -4.0),
        "dt_softplus": True,
    }


def _mamba3_inputs(tokens: int, rank: int | None) -> Inputs:
    ranks = (rank,) if rank else ()
    inputs = {name: torch.randn(1, tokens, *ranks, 1, N) for name in ("Q", "K")}
    inputs |= {name: torch.randn(H, *ranks, N) for name in ("Q_bias", "K_bias")}
    inputs |= {name: torch.randn(1, tokens, H, P) for name in ("V", "Z")}
    inputs |= {name: torch.randn(H, *ranks, P) for name in ("MIMO_V", "MIMO_Z", "MIMO_Out") if rank}
    step = torch.rand(1, H, tokens) / 10
    inputs |= {"ADT": -step, "DT": step.clone(), "Trap": torch.randn_like(step)}
    return inputs | {"Angles": torch.randn(1, tokens, H, N // 4), "D": torch.randn(H)}


def _by_token(inputs: Inputs) -> Inputs:
    return inputs | {n: inputs[n].movedim(1, -1).contiguous().movedim(-1, 1) for n in "xBC"}


def _pass(scan: Scan, inputs: Inputs, grad: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    leaves = [v.requires_grad_(grad is not None) for v in inputs.values() if torch.is_tensor(v)]
    out = scan(**inputs)
    return (out,) if grad is None else (out, *torch.autograd.grad(out, leaves, grad))


def _in_transformers(x: torch.Tensor, **others: Any) -> Any:
    return mamba2_chunk_scan(x, chunk_size=256, **others)


def _scans() -> Table:
    columns = "scan", "pass", "Opwright ms", "eager ms", "compiled ms", "transformers ms", "ratio"
    table = Table("scans", f"float32, S = {TOKENS:,}, H = {H}, P = {P}, N = {N}", *columns)
    mamba2: tuple[Scan, Scan] = opw.mamba_chunk_scan_combined, mamba_in_torch.mamba2
    cases: dict[str, tuple[Scan, Scan, Inputs]] = {
        "Mamba-2": (*mamba2, _mamba2_inputs(TOKENS)),
        "Mamba-2, tokens at stride 1": (*mamba2, _by_token(_mamba2_inputs(TOKENS))),
        "Mamba-3 SISO": (
            opw.mamba3_siso_combined,
            mamba_in_torch.mamba3,
            _mamba3_inputs(TOKENS, None),
        ),
        "Mamba-3 MIMO, R = 4": (opw.mamba3_mimo, mamba_in_torch.mamba3, _mamba3_inputs(TOKENS, 4)),
    }
    for name, (ours, theirs, inputs) in cases.items():
        torch.compiler.reset()
        scans = {"ours": ours, "eager": theirs, "compiled": torch.compile(theirs, dynamic=False)}
        if "x" in inputs:
            scans["transformers"] = _in_transformers
        for grad in None, torch.randn(1, TOKENS, H, P):
            passes = {key: partial(_pass, scan, inputs, grad) for key, scan in scans.items()}
            _check(passes["ours"](), passes["eager"]())
            result = race(dict(passes))
            keys = "ours", "eager", "compiled", "transformers"
            times = (result.seconds(key) * 1e3 if key in scans else "" for key in keys)
            ratio = result.speedup("ours", result.fastest(list(scans)[1:]))
            table.add(name, "forward" if grad is None else "and backward", *times, ratio)
    return table


def _steadiness() -> Table:
    columns = "scan", "pass", f"S = {10 * TOKENS:,}", "strong decay", "decay into subnormals"
    title = f"The time for a token, as a multiple of that at S = {TOKENS:,} with mild decay"
    table = Table("scan-steadiness", title, *columns)
    scans: dict[str, tuple[Scan, Callable[[int], Inputs], str]] = {
        "Mamba-2": (opw.mamba_chunk_scan_combined, _mamba2_inputs, "A"),
        "Mamba-3 SISO": (opw.mamba3_siso_combined, partial(_mamba3_inputs, rank=None), "ADT"),
    }
    for (name, (scan, make, decay)), trains in itertools.product(scans.items(), (False, True)):
        usual = make(TOKENS)
        cases = [usual, make(10 * TOKENS), *(usual | {decay: usual[decay] * k} for k in (500, 50))]
        lengths = [TOKENS, 10 * TOKENS, TOKENS, TOKENS]
        grads = [torch.randn(1, length, H, P) if trains else None for length in lengths]
        result = race({str(i): partial(_pass, scan, cases[i], grads[i]) for i in range(4)})
        ratios = (result.speedup("0", str(i)) * TOKENS / lengths[i] for i in (1, 2, 3))
        table.add(name, "and backward" if trains else "forward", *ratios)
    return table


def _update() -> Table:
    columns = "b", "Opwright GB/s", "in-place multiply GB/s", "share"
    title = f"`selective_state_update` on 64 float32 heads of [{P}, {N}] that come from memory"
    table = Table("state-update", title, *columns)
    for b in (1, 16):
        states = [(state,) for state in copies(torch.randn(b, 64, P, N), cold=True)]
        x, dt, A = torch.randn(b, 64, P), torch.rand(b, 64, 1), -torch.rand(64, 1, 1)
        B, C = torch.randn(2, b, 1, N)
        ours: Any = partial(
            opw.selective_state_update, x=x, dt=dt.expand_as(x), A=A.expand(-1, P, N), B=B, C=C
        )
        want = ((dt[..., None] * A).exp() * states[0][0] + (dt * x)[..., None] * B[:, None]) @ C.mT[
            :, None
        ]
        _check((ours(*states[0]),), (want[..., 0],))
        multiply = _in_turn(lambda state: state.mul_(-1), states)
        result = race({"ours": _in_turn(ours, states), "multiply": multiply})
        speeds = (2 * states[0][0].nbytes / result.seconds(n) / 1e9 for n in ("ours", "multiply"))
        table.add(str(b), *speeds, result.speedup("ours", "multiply"))
    return table


def compare() -> Iterator[Table]:
    yield _cumsum()
    yield _scans()
    yield _steadiness()
    yield _update()
