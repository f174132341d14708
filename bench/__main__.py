"""python -m bench [NAME...] [--threads N] [--json FILE]"""

from __future__ import annotations

import argparse
import importlib
import json
from pathlib import Path

from bench import install

# Modules of this package, each with a `compare` that yields tables.
COMPARISONS = "w8a8", "prelu", "compressor", "mamba", "moe", "models", "verify"


def _run(names: list[str], threads: int | None, path: Path) -> None:
    if "w8a8" in names:
        install.onednn()
    import torch

    import opwright as opw
    from opwright import _native

    torch.manual_seed(0)
    torch.set_num_threads(threads or opw.get_num_threads())  # and so OpenMP's, for all contenders
    machine = f"{_native.machine()[0]}, tier {opw.isa()}, {torch.get_num_threads()} threads"
    print(f"Opwright {opw.__version__} on {machine}")
    modules = [importlib.import_module(f"bench.{name}") for name in names]
    tables = {table.title: table.rows for module in modules for table in module.compare()}
    path.write_text(json.dumps({"machine": machine, "tables": tables}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Opwright and its peers")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS)}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--json", type=Path, default=Path("build/compare.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"no comparison is called {unknown.pop()}; expected {', '.join(COMPARISONS)}")
    _run(options.names or list(COMPARISONS), options.threads, options.json)


if __name__ == "__main__":
    main()
