"""python -m bench.commit REVISION [OP...]: this checkout's speed beside that of a commit.

Both builds run each benchmark shape of the older one in turn, and each keeps its best time. Shapes
that seem slower get more turns, for both alike, since a noisy machine only ever adds time.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.table import Table

OURS = Path("build/release")
SLOWER = 0.97
FEWEST_TURNS, MOST_TURNS = 2, 6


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


def _seconds(problem: str, build: Path) -> float:
    report = json.loads(_output(build / "opwright-bench", "--json", *problem.split()))
    return float(report["results"][0]["seconds"])


def _tiny_run_seconds(program: Path, build: Path) -> float:
    return float(_output(program, env=os.environ | {"LD_LIBRARY_PATH": str(build)}))


def _race(seconds: Callable[[Path], float], theirs: Path) -> tuple[float, float]:
    """Our time in microseconds, and our speed as a multiple of theirs."""
    best = dict.fromkeys((theirs, OURS), float("inf"))
    for turn in range(1, MOST_TURNS + 1):
        best = {build: min(least, seconds(build)) for build, least in reversed(best.items())}
        if turn >= FEWEST_TURNS and best[theirs] / best[OURS] >= SLOWER:
            break
    return best[OURS] * 1e6, best[theirs] / best[OURS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.commit", description=__doc__)
    parser.add_argument("revision", metavar="REVISION")
    parser.add_argument("ops", nargs="*", metavar="OP")
    options = parser.parse_args()
    folder = _check_out(options.revision)
    theirs, program = folder / OURS, folder / "tiny_run"
    # Built with the older headers, so this also shows that such a program still runs.
    flags = "-O2", f"-I{folder}/include", f"-L{theirs}", "-lopwright", "-lm"
    _output("cc", "bench/tiny_run.c", "-o", program, *flags)

    table = Table("", f"Beside {options.revision}", "problem", "µs", "ratio")
    for problem in _problems(theirs, options.ops):
        table.add(problem, *_race(functools.partial(_seconds, problem), theirs))
    if table.rows:
        table.summarise("ratio")
    microseconds, ratio = _race(functools.partial(_tiny_run_seconds, program), theirs)
    print(f"- a tiny planned run: {1000 * microseconds:.0f} ns, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
