"""A report as JSON."""

from __future__ import annotations

import json
import math
from typing import Any

from opwright.testing import _attrs
from opwright.testing._errors import Errors
from opwright.testing._judge import Report, Verdict
from opwright.testing._tables import notes


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else str(value)


def _errors(errors: Errors) -> dict[str, Any]:
    return {
        **{name: getattr(errors, name) for name in ("checked", "outside", "misplaced", "extent")},
        **{n: _number(getattr(errors, n)) for n in ("max_abs", "max_rel", "rms", "max_ulps")},
        "worst": [
            {
                "index": at.index,
                "got": _number(at.got),
                "expected": _number(at.expected),
                "of_tolerance": _number(at.of_tolerance),
            }
            for at in errors.worst
        ],
    }


def _tensor(it: Verdict) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": it.label, "dtype": it.expected.dtype}
    entry["shape"] = it.expected.golden.shape
    entry |= {"passed": it.passed, "tolerance": it.expected.terms(), **_errors(it.errors)}
    if it.other:
        entry["other"] = {"passed": it.other_passed, **_errors(it.other)}
    if it.between:
        entry["between"] = _errors(it.between)
    if it.ratios:
        entry["ratios"] = {name: _number(ratio) for name, ratio in it.ratios.items()}
    return entry


def entry_of(report: Report) -> dict[str, Any]:
    call = report.call
    entry = {
        "file": call.source,
        "passed": report.passed,
        "op": call.op.name,
        "attrs": json.loads(_attrs.to_json(call.op, call.attrs)),
        "metadata": call.metadata,
        "criterion": report.criterion,
        "against": report.other,
        "tensors": list(map(_tensor, report.verdicts)),
        "notes": notes(report),
    }
    if speed := report.speed:
        entry["speed"] = {
            **vars(speed),
            "gop_per_s": _number(speed.gop_per_s),
            "gb_per_s": _number(speed.gb_per_s),
        }
    return entry
