"""quant_matmul beside oneDNN, both capped to a lower tier. A cap holds for a whole process."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from bench import cpu, install
from bench.table import Table, send

# oneDNN's name for each tier, and the CPU flag that it needs.
_CAPS = {
    "avx2": ("AVX2", "avx2"),
    "avx2_vnni": ("AVX2_VNNI", "avx_vnni"),
    "avx512": ("AVX512_CORE", "avx512bw"),
}
_SHAPES = (1, 4096, 4096), (16, 4096, 4096), (128, 3072, 768), (512, 3584, 3584)


def _send_rows() -> None:
    install.onednn()
    import torch

    import opwright as opw
    from bench import onednn
    from bench.int8_problem import Problem
    from bench.timing import race

    for shape in _SHAPES:
        p = Problem.draw(*shape, dtype=torch.float32)
        ours, peers = p.ours(opw.pack(p.b), p.out), onednn.contenders(p)
        p.check("Opwright", ours())
        result = race({"ours": ours, **peers}, seconds=1)
        peer = result.fastest(peers)
        peers[peer]()
        sums = "exact" if p.is_right(p.out) else "wrong"
        speed = p.gops(result.seconds("ours"))
        send(f"`{opw.isa()}`", p.label, speed, result.speedup("ours", peer), sums)


def compare() -> Iterator[Table]:
    import torch

    title = "Packed weights and float32 out, beside oneDNN under the same cap"
    table = Table("w8a8-tiers", title, "cap", "m, n, k", "GOP/s", "ratio", "oneDNN's sums")
    for tier, (cap, flag) in _CAPS.items():
        if cpu.has(flag):
            caps = {"OPWRIGHT_MAX_ISA": tier, "ONEDNN_MAX_CPU_ISA": cap}
            threads = str(torch.get_num_threads())
            table.add_from(sys.executable, __name__, OMP_NUM_THREADS=threads, **caps)
    yield table


if __name__ == "__main__":
    _send_rows()
