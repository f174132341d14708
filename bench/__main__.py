"""python -m bench [FAMILY...] [--threads N] [--json FILE]"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch

import opwright as opw
from bench import prelu, w8a8
from opwright import _native

COMPARISONS = {"w8a8": w8a8.compare, "prelu": prelu.compare}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make compare ARGS=...", description="Opwright and its peers"
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS)}")
    parser.add_argument("--threads", type=int, default=opw.get_num_threads())
    parser.add_argument("--json", type=Path, default=Path("build/compare.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"no comparison is called {unknown.pop()}; expected {', '.join(COMPARISONS)}")

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)  # and so OpenMP's, for all contenders
    machine = f"{_native.machine()[0]}, tier {opw.isa()}, {options.threads} threads"
    print(f"Opwright {opw.__version__} on {machine}")
    tables = [table for name in options.names or COMPARISONS for table in COMPARISONS[name]()]
    report = {"machine": machine, "tables": {table.title: table.rows for table in tables}}
    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
