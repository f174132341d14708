"""Times on the GPU's own clock, with Python out of the way."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bench.cuda.case import Inputs

_FEWEST_CALLS = 10
_ROUNDS = 15


class Replay:
    """A CUDA graph that calls a function on each set of inputs in turn."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Inputs]) -> None:
        laps = -(-_FEWEST_CALLS // len(sets))
        self._calls, self._sets = laps * len(sets), sets
        function(*sets[0])  # what is set up at first use
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(laps):
                # Kept for a lap, so that results rotate through memory as inputs do.
                self._results = [function(*inputs) for inputs in sets]

    def seconds(self) -> float:
        """Of one call. The first replay keeps the GPU busy while the second is queued."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / self._calls

    def kernels(self) -> dict[str, float]:
        """The seconds that a call spends in each."""
        with profile(activities=[ProfilerActivity.CUDA]) as seen:
            self._graph.replay()
            torch.cuda.synchronize()
        return {
            event.key: event.device_time_total / 1e6 / self._calls
            for event in seen.key_averages()
            if event.device_time_total
        }


def race(contenders: dict[str, Replay]) -> dict[str, float]:
    """The median seconds of each, taken in turn."""
    rounds = [{name: it.seconds() for name, it in contenders.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def _seconds(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    return race({"it": Replay(function, [inputs])})["it"]


def copy_bandwidth() -> float:
    """Bytes read and written in a second, by the better of cudaMemcpy and a copying kernel."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / min(_seconds(copy, source) for copy in (torch.clone, torch.neg))


def product_rate(unit: torch.dtype) -> float:
    """Operations in a second of cuBLAS's product of two large random matrices."""
    size = 4096 if unit == torch.float32 else 8192
    a, b = (torch.randn(2, size, size, device="cuda") * 32).clamp(-127, 127).to(unit)
    return 2 * size**3 / _seconds(torch._int_mm if unit == torch.int8 else torch.mm, a, b.T)
