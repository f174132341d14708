"""The contents of a report, as text for the terminal, Markdown and HTML to lay out."""

from __future__ import annotations

from dataclasses import dataclass

from opwright import _native
from opwright._printable import printable
from opwright.testing import _attrs, _untouched
from opwright.testing._call import Call
from opwright.testing._errors import Errors
from opwright.testing._judge import THREE_WAY_LIMITS, Report, Verdict

_MAX_METADATA = 12


@dataclass(frozen=True)
class Table:
    """Its cells may hold a user's text, made printable."""

    title: str
    header: list[str]
    rows: list[list[str]]


def status(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def golden_of(call: Call) -> str:
    return f"{call.op.name if call.golden else f'Opwright {_native.version}'}, float64"


def facts(report: Report) -> list[tuple[str, str]]:
    """The names and values at the head of a report. They may be text from a dump."""
    call = report.call
    lines = [("file", call.source), ("attrs", _attrs.to_json(call.op, call.attrs))]
    extras = [
        (k, v)
        for k, v in call.metadata.items()
        if v and k not in ("op", "attrs", _untouched.METADATA_KEY, *_attrs.names(call.op))
    ]
    lines += [(f"metadata {key[:24]}", value) for key, value in extras[:_MAX_METADATA]]
    if report.other:
        lines.append(("baseline" if report.criterion == "three-way" else "other", report.other))
    lines.append(("golden", f"{golden_of(call)}; {report.criterion} criterion"))
    if speed := report.speed:
        rates = f"{speed.gop_per_s:.4g} GOP/s, " * (not call.golden) + f"{speed.gb_per_s:.4g} GB/s"
        lines.append(("speed", f"{rates} in {speed.seconds * 1e3:.4g} ms"))
    return [
        (printable(name), printable(value, 1000 if name == "file" else 300))
        for name, value in lines
    ]


def _figures(errors: Errors) -> list[str]:
    outside = f"{errors.outside} of {errors.checked}"
    numbers = errors.max_abs, errors.max_rel, errors.rms, errors.max_ulps
    return [
        *(f"{number:.3g}" for number in numbers),
        outside + f" ({errors.misplaced} NaN/inf)" * bool(errors.misplaced),
    ]


def _summary(report: Report) -> Table:
    compared = ["compared"] * bool(report.other)
    figures = ["max abs", "max rel", "RMS", "max ULP", "outside"]
    rows = []
    for it in report.verdicts:
        tensor = [
            it.label,
            it.expected.dtype + str(list(it.expected.golden.shape)).replace(" ", ""),
        ]
        first = ["this - golden"] * bool(report.other)
        rows.append(
            [*tensor, it.expected.describe(), *first, *_figures(it.errors), status(it.passed)]
        )
        is_judged = report.criterion != "three-way" or not it.other_passed
        if it.other:
            verdict = status(it.other_passed) * is_judged
            rows.append(["", "", "", "other - golden", *_figures(it.other), verdict])
        if it.between:
            rows.append(["", "", "", "this - other", *_figures(it.between), ""])
    return Table("Errors", ["tensor", "type", "tolerance", *compared, *figures, "result"], rows)


def _ratios(report: Report) -> Table:
    header = [f"{name.replace('_', ' ')} (< {limit})" for name, limit in THREE_WAY_LIMITS.items()]
    rows = [
        [it.label, *(f"{ratio:.3g}" for ratio in it.ratios.values()), status(it.passed)]
        for it in report.verdicts
        if it.ratios
    ]
    return Table("Errors over those of the baseline", ["tensor", *header, "result"], rows)


def devices(verdict: Verdict) -> list[tuple[str, Errors, bool]]:
    """The name, errors and verdict of each device."""
    other = (
        [(f"{verdict.label} (other)", verdict.other, verdict.other_passed)] if verdict.other else []
    )
    return [(verdict.label, verdict.errors, verdict.passed), *other]


def _worst(report: Report) -> Table:
    """Several positions of a tensor that fails, and one of a tensor that passes."""
    rows = []
    for label, errors, passed in (device for it in report.verdicts for device in devices(it)):
        shown = [
            at
            for i, at in enumerate(errors.worst)
            if i == 0 or (not passed and at.of_tolerance > 1)
        ]
        for at in shown:
            values = [str(v) if isinstance(v, int) else f"{v:.9g}" for v in (at.got, at.expected)]
            rows.append([label, str(list(at.index)), *values, f"{at.of_tolerance:.3g}"])
    return Table("Worst positions", ["tensor", "index", "got", "golden", "error / tolerance"], rows)


def tables(report: Report) -> list[Table]:
    return [table for table in (_summary(report), _ratios(report), _worst(report)) if table.rows]


def notes(report: Report) -> list[str]:
    lines = []
    for label, errors, passed in (device for it in report.verdicts for device in devices(it)):
        if errors.outside > 1 and not passed:
            spans = ", ".join(f"{a}..{b}" if a < b else str(a) for a, b in errors.extent)
            lines.append(f"The wrong elements of {label} lie within [{spans}].")
    for it in report.verdicts:
        if padding := it.expected.golden.size - it.errors.checked:
            lines.append(f"{padding} elements of {it.label} are padding, and may hold anything.")
    return lines + report.notes
