"""From a call to its report."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from opwright.testing import _choices, _freedoms, _golden, _names
from opwright.testing._arrays import FLOATS, Array, cast, check_memory, spec_of
from opwright.testing._call import Call, check_fit, golden_bytes
from opwright.testing._errors import Errors, measure
from opwright.testing._golden import Progress, Results
from opwright.testing._tolerance import Expected, Overrides, declared, largest_finite, widen

CRITERIA = "elementwise", "three-way"
THREE_WAY_LIMITS = {"max_rel": 10, "mean_rel": 2, "rms": 2, "max_abs": 4}

# A result may be as far off as moving the inputs by 64 float32 roundings takes it, but no further
# than this share of its largest magnitude.
_DISTURBANCE, _MOST_SENSITIVE = 2.0**-18, 1e-3
# The errors of a baseline count as at least the first share of the largest magnitude. One whose RMS
# error is more than the second share of the golden's RMS is broken itself.
_BEST_BASELINE, _WORST_BASELINE = 2.0**-20, 0.25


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


@dataclass
class _Goldens:
    """The golden of one call, as each device's results should be held to it."""

    call: Call
    overrides: Overrides
    progress: Progress | None
    other_choices: int = 0  # of the first device
    _known: dict[tuple[bool, int], Results] = field(default_factory=dict)

    def _compute(self, got: Results, *, disturbed: bool) -> Results:
        call, has_choices = self.call, _choices.has_choices(self.call.op.name)

        def choose(want: Results) -> None:
            changed = _choices.follow(call.op.name, call.inputs | call.attrs, got, want)
            self.other_choices = self.other_choices if self._known else changed

        key = disturbed, id(got) * has_choices
        if key not in self._known:
            if disturbed:
                copies = sum(5 * array.size + array.nbytes for array in call.inputs.values())
                check_memory(2 * golden_bytes(call) + copies)
                call = replace(call, inputs=_golden.disturbed(call.inputs, _DISTURBANCE))
            self._known[key] = _golden.compute(
                call, call.results, choose=choose if has_choices else None, progress=self.progress
            )
        return self._known[key]

    def _widen(self, name: str, it: Expected, got: Results) -> None:
        with np.errstate(invalid="ignore"):
            moved = np.abs(self._compute(got, disturbed=True)[name] - it.golden)
        if it.period:
            moved = np.minimum(moved, np.abs(it.period - moved))
        if it.largest:
            widen(it, min(largest_finite(moved / it.magnitude), _MOST_SENSITIVE) * it.magnitude)

    def hold(self, got: Results, *, may_widen: bool) -> dict[str, tuple[Expected, Errors]]:
        call, golden = self.call, self._compute(got, disturbed=False)
        for name, array in got.items():
            check_fit(call.label(name), spec_of(array), spec_of(golden[name]))
        expected = {name: declared(call, name, golden[name]) for name in got}
        _freedoms.grant(call, expected)
        self.overrides.apply(call, expected)
        may_widen &= not _choices.has_choices(call.op.name)  # other inputs would break their ties
        held = {}
        for name, it in expected.items():
            errors = measure(got[name], it)
            is_narrow = not errors.misplaced and errors.max_abs <= 2 * _MOST_SENSITIVE * it.largest
            if may_widen and it.is_sensitive and errors.outside and is_narrow:
                self._widen(name, it, got)
                errors = measure(got[name], it)
            held[name] = it, errors
        return held


def _three_way(verdict: Verdict, baseline: Errors) -> None:
    def figures(of: Errors) -> tuple[float, ...]:
        return of.floored_max_rel, of.floored_mean_rel, of.rms, of.max_abs

    it, errors = verdict.expected, verdict.errors
    best = measure(cast(np.asarray(it.golden + _BEST_BASELINE * it.largest), it.dtype), it)
    floors = map(max, figures(baseline), figures(best))
    verdict.ratios = {
        name: ours / floor if floor else math.inf if ours else 0
        for name, ours, floor in zip(THREE_WAY_LIMITS, figures(errors), floors, strict=True)
    }
    is_within = all(verdict.ratios[name] < limit for name, limit in THREE_WAY_LIMITS.items())
    verdict.passed = is_within and not errors.misplaced
    size = measure(np.zeros(it.golden.shape), it).rms
    is_broken = baseline.outside and (baseline.misplaced or baseline.rms > _WORST_BASELINE * size)
    verdict.other_passed = not is_broken


def _between(got: Array, other: Array, expected: Expected) -> Errors | None:
    if got.shape != other.shape:
        return None
    golden = cast(other, expected.golden.dtype.name)
    return measure(got, replace(expected, golden=golden))


def _seems_widened(array: Array) -> bool:
    """Whether float32 values have at most the digits of a 16-bit float."""
    is_single = array.dtype == np.float32
    return bool(is_single and array.any() and not (array.view(np.uint32) & 0x1FFF).any())


def _notes(report: Report, other_choices: int) -> list[str]:
    call, notes = report.call, []
    failed = {
        it.label for it in report.verdicts if not it.passed and it.expected.dtype == "float32"
    }
    if absent := [call.label(name) for name in call.usual_results() if name not in call.results]:
        notes.append(f"Not in the dump, so not judged: {', '.join(absent)}.")
    for name, array in call.results.items():
        stored, made = array.dtype.name, call.specs[name].dtype
        if stored in FLOATS and FLOATS[stored].epsilon > FLOATS[made].epsilon:
            notes.append(f"{call.label(name)} is stored as {stored}, but judged as {made}.")
        if call.label(name) in failed and _seems_widened(array):
            notes.append(f"{call.label(name)} holds 16-bit values; if it was widened, see --dtype.")
    if not any(it.errors.checked for it in report.verdicts):
        notes.append("These results have no element that could be wrong.")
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

    goldens = _Goldens(call, overrides, progress)
    ours = goldens.hold(call.results, may_widen=not is_three_way)
    held = goldens.hold(theirs, may_widen=not is_three_way) if theirs else {}
    for name, (expected, errors) in ours.items():
        verdict = Verdict(call.label(name), expected, errors, passed=not errors.outside)
        if name in held:
            verdict.other = held[name][1]
            verdict.other_passed = not verdict.other.outside
            verdict.between = _between(call.results[name], theirs[name], expected)
        if is_three_way and verdict.other and expected.dtype in FLOATS:
            _three_way(verdict, verdict.other)
        report.verdicts.append(verdict)
    report.notes = _notes(report, goldens.other_choices)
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
