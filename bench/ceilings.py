"""Every op beside the ceiling, as opwright-bench measures it."""

from __future__ import annotations

import json
import statistics
import subprocess
from collections.abc import Iterator
from typing import Any

import torch

from bench.table import Table

_TOOL = "build/release/opwright-bench"
_C4A = "1024 4096 x=[1,1024,4096] coff=2"
_SCAN = "1 2048 24 64 1 128"
_COMPUTE_BOUND = {
    "`quant_matmul`": "quant_matmul 512 4096 4096 0 1 b=packed out_dtype=bfloat16",
    "`compressor`": f"compressor {_C4A}",
    "`compressor_grad`": f"compressor_grad {_C4A} d_cmp_kv=[1,256,512] "
    "softmax_score=[1,256,8,512] kv=[1,256,8,512]",
    "`mamba_chunk_scan_combined`": f"mamba_chunk_scan_combined {_SCAN}",
    "`mamba3_siso_combined`": f"mamba3_siso_combined {_SCAN} Na=32",
    "`moe_experts`": "moe_experts x=bfloat16[512,1024] k=2 gate_up_proj=[4,2048,1024] I=1024",
}


def measure(*problem: str, threads: int | None = None) -> list[dict[str, Any]]:
    """Of one problem line, or else of every op's own. The tool checks each result first."""
    command = _TOOL, "--json", "--threads", str(threads or torch.get_num_threads()), *problem
    results: list[dict[str, Any]] = json.loads(subprocess.check_output(command))["results"]
    return results


def share(result: dict[str, Any]) -> str:
    return f"{result['share_of_ceiling']:.0%} of {result['bound']}"


def bandwidth() -> float:
    """The bytes a second that memory gives right now, from a product that only waits for it."""
    result = measure("quant_matmul 1 4096 4096 0 1 b=packed")[0]
    if result["bound"] != "memory":
        raise RuntimeError(f"{result['problem']} is not bound by memory on this CPU")
    return float(result["gbps"] * 1e9 / result["share_of_ceiling"])


def _every_op() -> Table:
    table = Table("ceilings", "The problems of `make bench`", "problem", "ms", "ceiling")
    for result in (it for it in measure() if "conv1d" not in it["problem"]):  # see convolution.py
        table.add(f"`{result['problem']}`", f"{result['seconds'] * 1e3:.3g}", share(result))
    return table


def _second_thread() -> Table:
    title = "What a second thread multiplies the speed by"
    table = Table("second-thread", title, "op", "Opwright", "the ceiling", "if that doubles")
    for name, problem in _COMPUTE_BOUND.items():
        pairs = [[measure(problem, threads=count)[0] for count in (1, 2)] for _ in range(3)]
        gain, kept = (
            statistics.median(two[key] / one[key] for one, two in pairs)
            for key in ("gops", "share_of_ceiling")
        )
        table.add(name, gain, gain / kept, 2 * kept)
    return table


def compare() -> Iterator[Table]:
    yield _every_op()
    yield _second_thread()
