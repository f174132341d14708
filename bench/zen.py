"""quant_linear beside AMD's zentorch, in the Python that has it. Its only product with a scale for
each token also quantizes, as quant_linear does."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterator

import torch

import opwright as opw
from bench.int8_problem import ALL_SHAPES, Problem
from bench.memory import copies, copy_count
from bench.table import Table, send
from bench.timing import Contenders, race


def _theirs(p: Problem, x: torch.Tensor, *, prepacks: bool) -> Callable[[], torch.Tensor]:
    """Unless prepacked, weights are packed at their first use and then cached by address."""
    ops = torch.ops.zentorch
    prepare = ops.zentorch_weight_prepack_for_dynamic_qlinear if prepacks else torch.clone
    weights = [prepare(p.b.T) for _ in range(copy_count(p.b, cold=p.is_cold))]
    _ALIVE.extend((*weights, p.b, p.b_scale))
    turns, linear = itertools.cycle(weights), ops.zentorch_dynamic_qlinear.default

    def call() -> torch.Tensor:
        out: torch.Tensor = linear(x, next(turns), p.b_scale, is_weight_prepacked=prepacks)
        return out

    for _ in weights:
        call()
    return call


_ALIVE: list[torch.Tensor] = []  # its cache would take new weights at an old address for the old


def _send_row(p: Problem) -> None:
    x = torch.randn(p.a.shape).bfloat16()
    weights = itertools.cycle(copies(opw.pack(p.b), cold=p.is_cold))

    def ours() -> torch.Tensor:
        return opw.quant_linear(x, next(weights), p.b_scale)

    want = x[:8].float() @ p.b.float() * p.b_scale

    def is_right(call: Callable[[], torch.Tensor]) -> bool:
        return torch.allclose(call()[:8].float(), want, rtol=0, atol=0.03 * want.max().item())

    if not is_right(ours):
        raise RuntimeError(f"Opwright is wrong at {p.label}")
    forms = {"cached": _theirs(p, x, prepacks=False), "prepacked": _theirs(p, x, prepacks=True)}
    contenders: Contenders = {"ours": ours, **forms}
    result = race(contenders, seconds=1)
    ratio = result.speedup("ours", result.fastest(forms))
    wrong = " and ".join(name for name, call in forms.items() if not is_right(call))
    send(p.label, p.gops(result.seconds("ours")), ratio, wrong)


def compare() -> Iterator[Table]:
    from bench import cpu, install

    if not cpu.has("avx512_vnni"):
        print("zentorch's int8 products need AVX-512 VNNI")
        return
    python = install.zentorch()
    if not python:
        print("zentorch does not install on this machine")
        return
    title = "`quant_linear` on bf16 with packed weights, beside zentorch 2.14"
    table = Table("w8a8-zentorch", title, "m, n, k", "GOP/s", "ratio", "wrong in zentorch")
    table.add_from(
        python, __name__, OMP_NUM_THREADS=str(torch.get_num_threads()), OMP_PROC_BIND="true"
    )
    table.summarise("ratio")
    yield table


if __name__ == "__main__":
    importlib.import_module("zentorch")
    for shape in ALL_SHAPES[::2]:
        _send_row(Problem.draw(*shape))
