"""python -m bench.commit REVISION [OP...]: this checkout's speed beside that of a commit.

Both libraries run each benchmark shape of the older one, in turns in one process: from one process
to the next, a time varies by far more than most changes make it.
"""

from __future__ import annotations

import argparse
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.table import Table

OURS = Path("build/release")
TINY_TURNS = 5


def _output(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def _check_out(revision: str) -> Path:
    folder = Path("build/commits", _output("git", "rev-parse", "--short", revision).strip())
    folder.mkdir(parents=True, exist_ok=True)
    _output("git", "archive", "--output", folder / "source.tar", revision)
    _output("tar", "-xf", folder / "source.tar", "-C", folder)
    _output("make", "-C", folder, "all")
    return folder


def _problems(build: Path, ops: list[str]) -> Iterator[str]:
    for line in _output(build / "opwright-bench", "--list").splitlines():
        if not line.startswith(" "):
            op = line.split()[0]
        elif not ops or op in ops:
            yield f"{op} {line.strip()}"


def _compare_ops(theirs: Path, ops: list[str], table: Table) -> None:
    program, library = OURS / "beside", "libopwright.so"
    archives = OURS / "tools/problem/libopwright_problem.a", OURS / "libopwright.a"
    flags = "-O2", "-Iinclude", "-Isrc", "-Itools", "-fopenmp", "-ldl", "-lm"
    _output("cc", "bench/beside.c", *archives, "-o", program, *flags)
    for problem in _problems(theirs, ops):
        seconds, ratio = _output(program, OURS / library, theirs / library, problem).split()
        table.add(problem, float(seconds) * 1e6, float(ratio))
    if table.rows:
        table.summarise("ratio")


def _compare_tiny_run(folder: Path) -> None:
    """The program has the older headers, so this also shows that such a one still runs."""
    program, builds = folder / "tiny_run", (OURS, folder / OURS)
    flags = "-O2", f"-I{folder}/include", f"-L{builds[1]}", "-lopwright", "-lm"
    _output("cc", "bench/tiny_run.c", "-o", program, *flags)
    environments = [os.environ | {"LD_LIBRARY_PATH": str(build)} for build in builds]
    turns = [[float(_output(program, env=env)) for env in environments] for _ in range(TINY_TURNS)]
    ours, theirs = map(min, zip(*turns, strict=True))
    print(f"- a tiny planned run: {ours * 1e9:.0f} ns, ratio {theirs / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.commit", description=__doc__)
    parser.add_argument("revision", metavar="REVISION")
    parser.add_argument("ops", nargs="*", metavar="OP")
    options = parser.parse_args()
    folder = _check_out(options.revision)
    table = Table("", f"Beside {options.revision}", "problem", "µs", "ratio")
    _compare_ops(folder / OURS, options.ops, table)
    _compare_tiny_run(folder)


if __name__ == "__main__":
    main()
