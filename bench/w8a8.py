"""quant_matmul beside oneDNN on packed weights, and beside PyTorch on plain ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import opwright as opw
from bench import onednn
from bench.memory import copies
from bench.table import Table
from bench.timing import Contenders, race

SHAPES = (
    *((m, 4096, 4096) for m in (1, 4, 16, 64, 256)),
    (512, 14336, 4096),
    (2048, 4096, 4096),
    (256, 512, 1024),
    (128, 768, 768),
    (333, 1000, 1111),
)


@dataclass
class Problem:
    a: torch.Tensor
    b: torch.Tensor
    a_scale: torch.Tensor
    b_scale: torch.Tensor
    out: torch.Tensor

    @classmethod
    def draw(cls, m: int, n: int, k: int) -> Problem:
        a, weight = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
        out = torch.empty(m, n, dtype=torch.bfloat16)
        return cls(a, weight.T, torch.rand(m) / 64, torch.rand(n) / 64, out)

    @property
    def is_cold(self) -> bool:
        return len(self.a) <= 64

    def gops(self, seconds: float) -> float:
        return 2 * self.out.numel() * self.a.shape[1] / seconds / 1e9

    def check(self, name: str, out: torch.Tensor) -> None:
        """Sampled rows, within one rounding of bf16."""
        rows = torch.linspace(0, len(self.a) - 1, 8).long()
        want = self.a[rows].double() @ self.b.double() * self.b_scale * self.a_scale[rows, None]
        torch.testing.assert_close(
            out[rows].double(), want, rtol=2**-7, atol=0, msg=lambda text: f"{name}: {text}"
        )


def _ours(p: Problem, b: torch.Tensor, out: torch.Tensor | None) -> Callable[[], torch.Tensor]:
    weights = itertools.cycle(copies(b, cold=p.is_cold))
    return lambda: opw.quant_matmul(
        p.a, next(weights), p.a_scale, p.b_scale, None, "bfloat16", out=out
    )


def _onednn(p: Problem, a: torch.Tensor) -> Callable[[], object]:
    matmul = onednn.Matmul(a, p.a_scale, p.b_scale, p.out)
    if "ref" in matmul.kernel:
        raise RuntimeError(f"oneDNN fell back to {matmul.kernel}, which would flatter us")
    packed = torch.empty(matmul.packed_size, dtype=torch.uint8)
    matmul.pack(p.b, packed)
    weights = itertools.cycle([(onednn.pointer(w), w) for w in copies(packed, cold=p.is_cold)])
    return lambda: matmul.run(next(weights)[0])


def _packed() -> Table:
    title = f"W8A8, packed weights, beside oneDNN {onednn.version()}"
    table = Table(title, "m, n, k", "Opwright GOP/s", "oneDNN GOP/s", "ratio")
    for shape in SHAPES:
        p = Problem.draw(*shape)
        peers = {"int8": _onednn(p, p.a), "uint8": _onednn(p, p.a.view(torch.uint8) ^ 128)}
        contenders: Contenders = {"ours": _ours(p, opw.pack(p.b), p.out), **peers}
        for name, function in contenders.items():
            p.out.zero_()
            function()
            p.check(name, p.out)
        result = race(contenders)
        peer = result.fastest(peers)
        speeds = (p.gops(result.seconds(name)) for name in ("ours", peer))
        table.add(", ".join(map(str, shape)), *speeds, result.speedup("ours", peer))
    table.summarise("ratio")
    return table


def _int_mm(
    a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor
) -> torch.Tensor:
    return (torch._int_mm(a, b) * b_scale * a_scale[:, None]).bfloat16()


def _torch(p: Problem, b: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    weights = itertools.cycle(copies(b, cold=p.is_cold))
    torch.compiler.reset()
    compiled = torch.compile(_int_mm, dynamic=False)
    return {
        "eager": lambda: _int_mm(p.a, next(weights), p.a_scale, p.b_scale),
        "compiled": lambda: compiled(p.a, next(weights), p.a_scale, p.b_scale),
    }


def _plain() -> Table:
    title = f"W8A8, plain weights, beside torch._int_mm of PyTorch {torch.__version__}"
    table = Table(title, "m, n, k", "B", "Opwright GOP/s", "PyTorch GOP/s", "ratio")
    for shape, layout in itertools.product(SHAPES[::2], ("column-major", "row-major")):
        p = Problem.draw(*shape)
        b = p.b.contiguous() if layout == "row-major" else p.b
        peers = _torch(p, b)
        contenders = {"ours": _ours(p, b, None), **peers}
        for name, function in contenders.items():
            p.check(name, function())
        result = race(dict(contenders), seconds=2)
        peer = result.fastest(peers)
        speeds = (p.gops(result.seconds(name)) for name in ("ours", peer))
        table.add(", ".join(map(str, shape)), layout, *speeds, result.speedup("ours", peer))
    table.summarise("ratio")
    return table


def compare() -> Iterator[Table]:
    yield _packed()
    yield _plain()
