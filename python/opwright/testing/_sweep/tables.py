"""The report of a sweep, as text for the terminal, Markdown and HTML to lay out."""

from __future__ import annotations

import collections
import math
import typing
from collections.abc import Iterator

from opwright._printable import printable
from opwright.testing._sweep.results import Findings, Run, Shrunk, Status, TensorError, Timing
from opwright.testing._tables import Table

_MOST_FAILURES = 12


def _table(title: str, header: list[str], rows: list[list[str]]) -> Table:
    return Table(title, [*map(printable, header)], [[*map(printable, row)] for row in rows])


def title(results: Findings) -> tuple[str, str]:
    return printable(results.op), results.result


def facts(results: Findings) -> list[tuple[str, str]]:
    lines = [("golden", results.golden), ("seed", str(results.seed))]
    for run in results.runs:
        peak = [f"peak {run.peak / 1e9:,.6g} GOP/s"] if run.peak else []
        bandwidth = [f"bandwidth {run.bandwidth / 1e9:,.6g} GB/s"] if run.bandwidth else []
        lines.append((run.name, ", ".join([f"{run.port} on {run.device}", *peak, *bandwidth])))
    return [(printable(name), printable(value)) for name, value in lines]


def _tests(results: Findings) -> Table:
    def counts(run: Run, cases: list[str]) -> str:
        found = collections.Counter(
            run.outcomes[it].status if it in run.outcomes else "not run" for it in cases
        )
        order = *typing.get_args(Status), "not run"
        return ", ".join(f"{found[it]} {it}" for it in order if found[it]) or "-"

    groups = collections.defaultdict(list)
    for name, case in results.cases.items():
        groups[case.group].append(name)
    rows = [
        [group, str(len(cases)), *(counts(run, cases) for run in results.runs)]
        for group, cases in (groups | {"all": list(results.cases)}).items()
    ]
    if results.is_complete:
        rows.append(["result", "", *(run.result for run in results.runs)])
    return _table("Tests", ["cases of", "count", *(run.name for run in results.runs)], rows)


def _accuracy(results: Findings) -> Table:
    found: dict[tuple[str, str], list[list[TensorError]]] = {}
    for index, run in enumerate(results.runs):
        for case, outcome in run.outcomes.items():
            for it in outcome.tensors:
                key = results.cases[case].dtype, it.name
                found.setdefault(key, [[] for _ in results.runs])[index].append(it)

    def worst(errors: list[TensorError]) -> list[str]:
        if not errors:
            return ["-"] * 3
        ratio = f"{max(it.of_tolerance for it in errors):.3g}"
        flag = " FAIL" * (not all(it.passed for it in errors))
        return [str(len(errors)), f"{max(it.max_abs for it in errors):.2g}", ratio + flag]

    dtypes = list(dict.fromkeys(dtype for dtype, _ in found))
    rows = [
        [*key, *(cell for errors in found[key] for cell in worst(errors))]
        for key in sorted(found, key=lambda key: dtypes.index(key[0]))
        if any(
            errors for errors, run in zip(found[key], results.runs, strict=True) if not run.is_peer
        )
    ]
    header = [
        it for run in results.runs for it in (f"{run.name}: cases", "max abs", "error / tolerance")
    ]
    return _table("Accuracy, at its worst over the cases", ["dtype", "tensor", *header], rows)


def timings(results: Findings) -> Iterator[tuple[str, str, list[tuple[Run, Timing]]]]:
    """For each timed case and pass, the runs that have a time."""
    for case in results.cases:
        by_pass = collections.defaultdict(list)
        for run in (run for run in results.runs if case in run.outcomes):
            for it in run.outcomes[case].timings:
                if 0 < it.seconds < math.inf:
                    by_pass[it.passes].append((run, it))
        for passes, found in by_pass.items():
            yield case, passes, found


def _speed(results: Findings) -> Table:
    def share(rate: float, limit: float | None) -> str:
        return f"{100 * rate / limit:.3g}%" if rate and limit else ""

    rows = []
    for case, passes, found in timings(results):
        last, base = found[-1]
        for run, it in found:
            operations, size = it.operations / it.seconds, it.bytes / it.seconds
            is_first = run is found[0][0]
            rows.append([
                case.removesuffix(" (timed)").removesuffix(" no-edges") * is_first,
                passes * is_first,
                run.name,
                f"{it.seconds * 1e3:.4g}",
                f"{operations / 1e9:.4g}" * bool(operations),
                share(operations, run.peak),
                f"{size / 1e9:.4g}",
                share(size, run.bandwidth),
                f"{base.seconds / it.seconds:.3g}x {last.name}" * (run is not last),
            ])  # fmt: skip
    header = ["case", "pass", "port", "ms", "GOP/s", "of peak", "GB/s", "of bandwidth", "speed"]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return _table("Speed", [header[i] for i in used], [[row[i] for i in used] for row in rows])


def _left_out(results: Findings) -> Table:
    found = collections.defaultdict(list)
    for run in results.runs:
        for case, it in run.outcomes.items():
            if it.status in ("unsupported", "skipped"):
                found[run.name, it.status, it.reason].append(case)
    rows = [
        [run, status, str(len(cases)), why, cases[0]] for (run, status, why), cases in found.items()
    ]
    return _table("Not judged", ["port", "status", "cases", "reason", "such as"], rows)


def _failures(results: Findings) -> Table:
    rows = []
    for run in results.runs:
        failed = [(case, it.reason) for case, it in run.outcomes.items() if it.status == "FAIL"]
        rows += [[run.name, case, reason] for case, reason in failed[:_MOST_FAILURES]]
        if len(failed) > _MOST_FAILURES:
            rows.append([run.name, f"and {len(failed) - _MOST_FAILURES} more", ""])
    return _table("Failures", ["port", "case", "what is wrong"], rows)


def tables(results: Findings) -> list[Table]:
    parts = _tests, _accuracy, _speed, _left_out, _failures
    return [table for part in parts if (table := part(results)).rows]


def every_case(results: Findings) -> Table:
    def cells(run: Run, case: str) -> list[str]:
        it = run.outcomes.get(case)
        ratios = [tensor.of_tolerance for tensor in it.tensors] if it else []
        return [it.status if it else "-", f"{max(ratios):.3g}" if ratios else ""]

    rows = [
        [case, *(c for run in results.runs for c in cells(run, case))] for case in results.cases
    ]
    header = [name for run in results.runs for name in (run.name, "error / tolerance")]
    return _table("Every case", ["case", *header], rows)


def shrunk(results: Findings) -> Iterator[tuple[str, list[str]]]:
    """A heading and the lines of a report, for each failure that was shrunk."""
    seen = list[tuple[str, Shrunk]]()
    for run in results.runs:
        for it in (it.shrunk for it in run.outcomes.values() if it.shrunk):
            if (run.name, it) not in seen:
                seen.append((run.name, it))
                saved = f", saved as {it.dump}" * bool(it.dump)
                lines = [printable(line, 1000) for line in it.report.splitlines()]
                yield printable(f"{run.name} fails as small as {it.case}{saved}", 1000), lines


def notes(results: Findings) -> list[str]:
    lines = ["The sweep was interrupted."] * (not results.is_complete)
    for run in (run for run in results.runs if not run.is_peer):
        if count := sum(it.lacks_gradients for it in run.outcomes.values()):
            lines.append(
                f"{run.name} has no autograd in {count} cases: their gradients are not judged."
            )
    return [printable(line, 1000) for line in lines + results.notes]
