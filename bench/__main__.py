"""python -m bench [NAME...]: Opwright beside its peers and the ceiling."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import sys
import time
from pathlib import Path
from typing import Any

from bench import install, selection

# Modules of this package, each with a `compare` that yields tables.
COMPARISONS = (
    *("w8a8", "zen", "tiers", "scale_blocks", "low_bit", "prelu", "compressor", "mamba", "mamba1"),
    *("moe", "delta", "attention", "deepseek_v4", "small_ops", "ceilings", "accuracy", "models"),
    *("convolution", "families", "embeddings", "lora", "verify"),
)


@dataclasses.dataclass
class Options:
    names: list[str]
    threads: int | None
    machine: str | None
    json: Path
    keep_docs: bool
    resume: bool
    parts: dict[str, Any]  # of the comparisons that can be narrowed


def _run(options: Options) -> None:
    if {"w8a8", "tiers"} & set(options.names):
        install.onednn()
    import torch

    import opwright as opw
    from bench import publish, record, summary
    from opwright import _native

    torch.manual_seed(0)
    torch.set_num_threads(options.threads or opw.get_num_threads())  # and so OpenMP's, for all
    cpu = options.machine or _native.machine()[0]
    machine = f"{cpu}, `{opw.isa()}`, {torch.get_num_threads()} cores"
    print(f"Opwright {opw.__version__} on {machine}")
    results = record.Record(options.json, machine, record.commit())
    if options.resume:
        try:
            results.resume()
        except ValueError as error:
            sys.exit(str(error))
    names, start = (
        [name for name in options.names if name not in results.published],
        time.monotonic(),
    )
    for index, name in enumerate(names, 1):
        minutes = (time.monotonic() - start) / 60
        print(f"\n## {name} ({index} of {len(names)}, after {minutes:.0f} minutes)")
        compare = importlib.import_module(f"bench.{name}").compare
        for table in compare(options.parts[name]) if name in options.parts else compare():
            results.add(table)
            if not options.keep_docs:
                publish.write(table, machine)
        if not options.keep_docs:
            results.finish(name)
    print(f"\nWrote {options.json}")
    if not options.keep_docs:
        print(f"Wrote {publish.FOLDER}/")
        summary.main()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(COMPARISONS)}")
    add("--threads", type=int)
    add("--machine", metavar="TEXT", help="what the pages call this CPU")
    add("--json", type=Path, default=Path("build/compare.json"), metavar="FILE")
    add("--keep-docs", action="store_true", help="leave docs/ and the README alone")
    add("--resume", action="store_true", help="skip what the last run finished")
    selection.add_options(parser)
    given = vars(parser.parse_args())
    parts = selection.take_parts(given)
    options = Options(**given, parts=selection.WHOLE | parts)
    for name in parts:
        if options.names != [name]:
            parser.error(f"the options for a part of `{name}` must follow that name alone")
        options.keep_docs = True
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"no comparison is called {unknown.pop()}; expected {', '.join(COMPARISONS)}")
    options.names = options.names or list(COMPARISONS)
    _run(options)


if __name__ == "__main__":
    main()
