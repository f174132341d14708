"""quant_matmul beside oneDNN, ONNX Runtime and PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch

import opwright as opw
from bench import ceilings, cpu, onednn, onnx_runtime
from bench.int8_problem import ALL_SHAPES, Problem
from bench.memory import copies
from bench.table import Table
from bench.timing import Contenders, race

_PLAIN_SHAPES = (1, 14336, 4096), (12, 768, 3072), (128, 3072, 768), (512, 3584, 3584)
_PLAIN_SHAPES_ON_ONE_THREAD = (3, 1536, 8960), (333, 1000, 1111)


# Without AVX-512 VNNI, oneDNN has no fast product with bf16 out, and PyTorch's `_int_mm` is a plain
# loop, far slower than its float32 product. oneDNN and ONNX Runtime also saturate there, unless the
# weights have only 7 bits.
_HAS_VNNI = cpu.has("avx512_vnni")
_OUT = "bfloat16" if _HAS_VNNI else "float32"
_OUT_DTYPE = getattr(torch, _OUT)


def _draw(shape: tuple[int, int, int]) -> Problem:
    p = Problem.draw(*shape, dtype=_OUT_DTYPE)
    return p if _HAS_VNNI else dataclasses.replace(p, b=p.b >> 1)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _scaled(sums: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    return (sums * b_scale * a_scale[:, None]).to(_OUT_DTYPE)


def _compiled() -> Callable[..., torch.Tensor]:
    """Compiling the product too would only wrap the same call of it."""
    torch.compiler.reset()
    return torch.compile(_scaled, dynamic=False)


def _in_torch(p: Problem, compiled: Callable[..., torch.Tensor]) -> Contenders:
    a, b, product = (p.a, p.b, torch._int_mm) if _HAS_VNNI else (p.a.float(), p.b.float(), torch.mm)
    weights = itertools.cycle(copies(b, cold=p.is_cold))

    def call(scale: Callable[..., torch.Tensor]) -> torch.Tensor:
        return scale(product(a, next(weights)), p.a_scale, p.b_scale)

    p.check("PyTorch", call(compiled))
    return {"eager": lambda: call(_scaled), "compiled": lambda: call(compiled)}


def _add_packed(table: Table, p: Problem, threads: int) -> None:
    packed = opw.pack(p.b)
    normal = dataclasses.replace(p, a=opw.quantize_per_token(torch.randn(p.a.shape))[0])
    ours, on_normal = p.ours(packed, p.out), normal.ours(packed, p.out)
    p.check("Opwright", ours())
    normal.check("Opwright", on_normal())
    of_onednn, of_torch = onednn.contenders(p), _in_torch(p, _compiled())
    for call in of_onednn.values():
        p.out.zero_()
        call()
        p.check("oneDNN", p.out)
    runtime, layers = onnx_runtime.of_int8(p)
    p.check("ONNX Runtime", runtime())
    contenders = {"ours": ours, "normal": on_normal, "runtime": runtime, **of_onednn, **of_torch}
    result = race(contenders, seconds=1.5)
    line = f"quant_matmul {p.label} 0 1 b=packed out_dtype={_OUT}"
    table.add(
        *(p.label, str(threads), p.gops(result.seconds("ours"))),
        ceilings.share(ceilings.measure(line)[0]),
        result.speedup("ours", result.fastest(of_onednn)),
        result.speedup("ours", "runtime") / layers,
        result.speedup("ours", result.fastest(of_torch)),
        result.speedup("normal", "ours"),
    )


def _packed() -> Table:
    title = (
        f"Packed weights, both scales and {_OUT} out, beside oneDNN {onednn.version()}, "
        f"ONNX Runtime {onnx_runtime.VERSION} and PyTorch {torch.__version__}"
    )
    ratios = "to oneDNN", "to ONNX Runtime", "to PyTorch", "gain on normal A"
    table = Table("w8a8-packed", title, "m, n, k", "threads", "GOP/s", "ceiling", *ratios)
    for threads, shapes in (torch.get_num_threads(), ALL_SHAPES), (1, ALL_SHAPES[::3]):
        with _threads(threads):
            for shape in shapes:
                _add_packed(table, _draw(shape), threads)
    table.summarise(*ratios)
    return table


def _add_plain(table: Table, drawn: Problem, threads: int) -> None:
    compiled = _compiled()
    layouts_of_a = {"row": drawn.a, "column": drawn.a.T.contiguous().T}
    layouts_of_b = {"column": drawn.b, "row": drawn.b.contiguous()}
    for (of_a, a), (of_b, b) in itertools.product(layouts_of_a.items(), layouts_of_b.items()):
        if len(a) == 1 and of_a == "column":
            continue
        p = dataclasses.replace(drawn, a=a, b=b)
        ours, peers = p.ours(b, None), _in_torch(p, compiled)
        p.check("Opwright", ours())
        result = race({"ours": ours, **peers}, seconds=1)
        ratio = result.speedup("ours", result.fastest(peers))
        table.add(p.label, str(threads), of_a, of_b, p.gops(result.seconds("ours")), ratio)


def _plain() -> Table:
    title = f"Plain weights, row-major or column-major, beside PyTorch {torch.__version__}"
    table = Table("w8a8-plain", title, "m, n, k", "threads", "A", "B", "GOP/s", "ratio")
    for threads, shapes in (
        (torch.get_num_threads(), _PLAIN_SHAPES),
        (1, _PLAIN_SHAPES_ON_ONE_THREAD),
    ):
        with _threads(threads):
            for shape in shapes:
                _add_plain(table, _draw(shape), threads)
    table.summarise("ratio")
    return table


def compare() -> Iterator[Table]:
    yield _packed()
    yield _plain()
