"""group_linear beside the ceiling, our W8A8, ONNX Runtime and PyTorch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import opwright as opw
from bench import ceilings, onnx_runtime, torch_int4
from bench.low_bit_weights import FORMATS, Weights
from bench.memory import copies
from bench.selection import OfLowBit
from bench.table import Cell, Table
from bench.timing import Contenders, race, trial
from opwright.nn._quant_linear import block_size_for

_MOST_COLD_ROWS = 16  # 4-bit weights then get under 128 operations a byte
_CEILING_TARGET = 0.9  # with one row
_W8A8_TARGETS = {32: 0.6, 128: 0.8}  # by group size, from 64 rows on
_PEERS = "ONNX Runtime", "PyTorch"

# Long rounds go to the large layers, so each has only half of the 4-bit formats.
_SHAPES_OF = {
    "u4-32": ("2048x2048", "4096x4096", "4096x14336"),
    "u4-32z": ("2048x2048", "4096x4096", "14336x4096"),
    "u4-128": ("2048x2048", "4096x4096", "14336x4096"),
    "u4-128z": ("2048x2048", "4096x4096", "4096x14336"),
}

_Call = Callable[[], Tensor]


def _cases(part: OfLowBit) -> Iterator[tuple[str, str, list[int]]]:
    """A format, a shape and its numbers of rows. What the command line names is never left out."""
    for name, shape in itertools.product(part.formats, part.shapes):
        if part.shapes is not OfLowBit.shapes or shape in _SHAPES_OF.get(name, ["4096x4096"]):
            has_all_rows = part.m is not OfLowBit.m or name in _SHAPES_OF
            yield name, shape, sorted(part.m) if has_all_rows else [1, 512]


class _Layer:
    """A matrix as each contender takes it. If `cold`, they rotate through copies of it."""

    def __init__(self, w: Weights, cold: bool) -> None:
        self.w, self.cold = w, cold
        self._packed = itertools.cycle(copies(w.packed, cold=cold))
        self._int8 = itertools.cycle(copies(_int8_weights(*w.shape), cold=cold))
        self._runtime = functools.cache(partial(onnx_runtime.of_low_bit, w))
        self._torch = functools.cache(partial(torch_int4.products, w, cold=cold))

    def ours(self, x: Tensor) -> _Call:
        out = x.new_empty(len(x), self.w.shape[0])
        return lambda: opw.group_linear(x, next(self._packed), out=out)

    def w8a8(self, x: Tensor) -> _Call:
        n, k = self.w.shape
        scale, out, block_size = torch.ones(n), x.new_empty(len(x), n), block_size_for(k)
        return lambda: opw.quant_linear(x, next(self._int8), scale, None, block_size, out=out)

    def peers(self, x: Tensor) -> dict[str, tuple[_Call, int]]:
        """Those that have the format: a call of the fastest form, and the layers that it runs."""
        found: dict[str, tuple[_Call, int]] = {}
        if self.w.format.is_integer:
            a, n, levels = x.float().numpy(), self.w.shape[0], onnx_runtime.ACCURACY_LEVELS
            forms = {name: self._runtime(levels[name], cold=False).on(a, n) for name in levels}
            layers = self._runtime(levels[trial(forms)], cold=self.cold)
            found["ONNX Runtime"] = layers.on(a, n), layers.count
        if self.w.format.is_integer and self.w.format.bits == 4:
            forms = {name: partial(product, x) for name, product in self._torch().items()}
            found["PyTorch"] = forms[trial(forms)], 1
        return found


@functools.cache
def _int8_weights(n: int, k: int) -> Tensor:
    packed: Tensor = opw.pack(torch.randint(-127, 128, (n, k), dtype=torch.int8).T)
    return packed


def _figures(layer: _Layer, m: int, no_peers: bool) -> tuple[Cell, ...]:
    """The columns from "GOP/s" on."""
    w, (n, k) = layer.w, layer.w.shape
    x = torch.randn(m, k).bfloat16()
    peers = {} if no_peers else layer.peers(x)
    calls = {"Opwright": layer.ours(x)} | {name: call for name, (call, _) in peers.items()}
    for name, call in calls.items():
        w.check(name, x, call())
    contenders: Contenders = {"W8A8": layer.w8a8(x), **calls}

    result = race(contenders, seconds=0.7, fewest_rounds=5)
    seconds, to_w8a8 = result.seconds("Opwright"), result.speedup("Opwright", "W8A8")
    ratios = {name: result.speedup("Opwright", name) / count for name, (_, count) in peers.items()}

    share, met = "", {name: ratio > 1 for name, ratio in ratios.items()}
    if m == 1:
        line = f"group_linear 1 {n} {k} x=bfloat16 packed={w.format.layout()}"
        measured = ceilings.measure(line)[0]
        share = ceilings.share(measured)
        met["ceiling"] = measured["share_of_ceiling"] >= _CEILING_TARGET
    elif m > _MOST_COLD_ROWS and w.format.kind != "e4m3":  # which has no integer path
        met["W8A8"] = to_w8a8 >= _W8A8_TARGETS[w.format.group_size]
    missed = ", ".join(name for name, is_met in met.items() if not is_met)
    targets = f"missed: {missed}" if missed else "met" if met else ""
    to_peers = (ratios.get(name, "") for name in _PEERS)
    return 2 * m * n * k / seconds / 1e9, share, to_w8a8, *to_peers, targets


def compare(part: OfLowBit) -> Iterator[Table]:
    title = (
        f"`group_linear` on bf16, beside ONNX Runtime {onnx_runtime.VERSION} "
        f"and PyTorch {torch.__version__}"
    )
    ratios = [f"to {name}" for name in ("W8A8", *_PEERS)]
    table = Table("low-bit", title, "format", "m, n, k", "GOP/s", "ceiling", *ratios, "targets")
    for name, shape, rows in _cases(part):
        n, k = map(int, shape.split("x"))
        w = Weights(FORMATS[name], n, k)
        for cold, alike in itertools.groupby(rows, lambda m: m <= _MOST_COLD_ROWS):
            layer = _Layer(w, cold)
            for m in alike:
                table.add(name, f"{m}, {n}, {k}", *_figures(layer, m, part.no_peers))
    table.summarise(*(column for column in ratios[1:] if any(row[column] for row in table.rows)))
    yield table
