"""From a call to its report."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from opwright.testing import _choices, _freedoms, _golden, _names
from opwright.testing._arrays import FLOATS, Array, cast, check_memory, spec_of
from opwright.testing._call import Call, check_fit, golden_bytes
from opwright.testing._errors import Errors, measure
from opwright.testing._golden import Progress, Results
from opwright.testing._tolerance import Expected, Overrides, declared, largest_finite, widen

CRITERIA = "elementwise", "three-way"
THREE_WAY_LIMITS = {"max_rel": 10, "mean_rel": 2, "rms": 2}

# A result may be as far off as moving the inputs by 64 float32 roundings takes it, but no further
# than this share of its largest magnitude.
_DISTURBANCE, _MOST_SENSITIVE = 2.0**-18, 1e-3


@dataclass
class Verdict:
    label: str
    expected: Expected
    errors: Errors
    passed: bool
    other: Errors | None = None  # of the other dump, or of the baseline
    other_passed: bool = True
    between: Errors | None = None
    ratios: dict[str, float] | None = None


@dataclass
class Speed:
    seconds: float
    operations: float
    bytes: int

    @property
    def gop_per_s(self) -> float:
        return self.operations / self.seconds / 1e9

    @property
    def gb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e9


@dataclass
class Report:
    call: Call
    criterion: str
    other: str | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    speed: Speed | None = None

    @property
    def passed(self) -> bool:
        return all(verdict.passed and verdict.other_passed for verdict in self.verdicts)


class _Goldens:
    """The golden of one call, as each device's results should be held to it."""

    def __init__(
        self, call: Call, wanted: set[str], overrides: Overrides, progress: Progress | None
    ) -> None:
        self._call, self._wanted, self._overrides, self._progress = (
            call,
            wanted,
            overrides,
            progress,
        )
        self._known: dict[tuple[bool, int], Results] = {}
        self.other_choices = 0

    def _compute(self, got: Results, *, disturbed: bool) -> Results:
        call, has_choices = self._call, _choices.has_choices(self._call.op.name)

        def choose(want: Results) -> None:
            changed = _choices.follow(call.op.name, call.inputs | call.attrs, got, want)
            self.other_choices = self.other_choices if self._known else changed

        key = disturbed, id(got) * has_choices
        if key not in self._known:
            if disturbed:
                check_memory(
                    2 * golden_bytes(call)
                    + sum(5 * a.size + a.nbytes for a in call.inputs.values())
                )
                call = dataclasses.replace(
                    call, inputs=_golden.disturbed(call.inputs, _DISTURBANCE)
                )
            self._known[key] = _golden.compute(
                call, self._wanted, choose=choose if has_choices else None, progress=self._progress
            )
        return self._known[key]

    def hold(self, got: Results, *, may_widen: bool) -> dict[str, tuple[Expected, Errors]]:
        call, golden = self._call, self._compute(got, disturbed=False)
        for name, array in got.items():
            check_fit(call.label(name), spec_of(array), spec_of(golden[name]))
        expected = {name: declared(call, name, golden[name]) for name in got}
        _freedoms.grant(call, expected)
        self._overrides.apply(call, expected)
        held = {}
        for name, it in expected.items():
            errors, most = measure(got[name], it), _MOST_SENSITIVE * it.largest
            could_help = errors.outside and not errors.misplaced and errors.max_abs <= 2 * most
            if (
                may_widen
                and it.is_sensitive
                and could_help
                and not _choices.has_choices(call.op.name)
            ):
                with np.errstate(invalid="ignore"):
                    moved = np.abs(self._compute(got, disturbed=True)[name] - it.golden)
                if it.period:
                    moved = np.minimum(moved, np.abs(it.period - moved))
                widen(it, min(largest_finite(np.asarray(moved)), most))
                errors = measure(got[name], it)
            held[name] = it, errors
        return held


def _three_way(errors: Errors, baseline: Errors, expected: Expected) -> dict[str, float]:
    """No baseline is taken for better than the rounded golden."""

    def figures(of: Errors) -> tuple[float, float, float]:
        return of.floored_max_rel, of.floored_mean_rel, of.rms

    rounded = measure(cast(expected.golden, expected.dtype), expected)
    floors = map(max, figures(baseline), figures(rounded))
    return {
        name: ours / floor if floor else math.inf if ours else 0
        for name, ours, floor in zip(THREE_WAY_LIMITS, figures(errors), floors, strict=True)
    }


def _between(got: Array, other: Array, expected: Expected) -> Errors | None:
    if got.shape != other.shape:
        return None
    golden = cast(other, expected.golden.dtype.name)
    return measure(got, dataclasses.replace(expected, golden=golden))


def _notes(call: Call, other_choices: int) -> list[str]:
    notes = []
    if absent := [call.label(name) for name in call.usual_results() if name not in call.results]:
        notes.append(f"Not in the dump, so not judged: {', '.join(absent)}.")
    for name, array in call.results.items():
        stored, made = array.dtype.name, call.specs[name].dtype
        if stored in FLOATS and FLOATS[stored].epsilon > FLOATS[made].epsilon:
            notes.append(f"{call.label(name)} is stored as {stored}, but judged as {made}.")
    if other_choices:
        notes.append(
            f"In {other_choices} places the device chose otherwise than Opwright, as it may."
        )
    return notes


def judge(
    call: Call,
    other: Call | None,
    criterion: str,
    overrides: Overrides,
    progress: Progress | None = None,
) -> Report:
    """Under three-way, the baseline is `other`, or else Opwright's kernels."""
    if criterion not in CRITERIA:
        raise ValueError(f"the criterion must be {' or '.join(CRITERIA)}, got {criterion!r}")
    is_three_way = criterion == "three-way"
    if is_three_way and overrides.terms:
        raise ValueError("the three-way criterion takes no atol, rtol or ulps")
    report = Report(call, criterion, other.source if other else None)
    theirs = {name: a for name, a in other.results.items() if name in call.results} if other else {}
    if is_three_way and not other:
        computed = _golden.compute(call, call.results, kernels=True)
        theirs, report.other = {name: computed[name] for name in call.results}, "Opwright's kernels"

    goldens = _Goldens(call, set(call.results), overrides, progress)
    ours = goldens.hold(call.results, may_widen=not is_three_way)
    held = goldens.hold(theirs, may_widen=not is_three_way) if theirs else {}
    for name, (expected, errors) in ours.items():
        verdict = Verdict(call.label(name), expected, errors, passed=not errors.outside)
        if name in held:
            verdict.other = held[name][1]
            verdict.other_passed = not (
                verdict.other.misplaced if is_three_way else verdict.other.outside
            )
            verdict.between = _between(call.results[name], theirs[name], expected)
        if is_three_way and verdict.other and expected.dtype in FLOATS:
            verdict.ratios = ratios = _three_way(errors, verdict.other, expected)
            is_within = all(ratios[key] < limit for key, limit in THREE_WAY_LIMITS.items())
            verdict.passed = is_within and not errors.misplaced
        report.verdicts.append(verdict)
    report.notes = _notes(call, goldens.other_choices)
    if other and (lacking := [call.label(name) for name in call.results if name not in theirs]):
        report.notes.append(
            f"Not in the other dump, so held to the tolerance alone: {', '.join(lacking)}."
        )
    return report


def speed(call: Call, seconds: float) -> Speed:
    """Of the passes whose results the dump holds. Each tensor of a pass is moved once."""
    result = Speed(seconds, 0, 0)
    sizes = {name: spec.nbytes for name, spec in call.specs.items() if -1 not in spec.shape}
    sizes = {name: a.nbytes for name, a in call.results.items()} | sizes
    sizes |= {name: array.nbytes for name, array in call.inputs.items()}
    for stage in call.stages:
        written = [p for p in _names.results_of(stage) if p.name in call.results]
        if written:
            moved = [*(param for param in stage.inputs if not param.shape_only), *written]
            result.operations += call.operations[stage.name]
            result.bytes += sum(sizes.get(param.name, 0) for param in moved)
    return result
