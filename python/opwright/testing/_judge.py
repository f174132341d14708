"""Compares the results of a call with the golden, and gives a verdict for each tensor."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from opwright._schema import Op
from opwright.testing import _golden, _names, _untouched
from opwright.testing._arrays import FLOATS, Array, cast, check_memory, spec_of
from opwright.testing._call import Call, check_result, golden_bytes
from opwright.testing._errors import Errors, measure
from opwright.testing._families import rules_of
from opwright.testing._golden import Progress, Results
from opwright.testing._tolerance import Expected, Overrides, declared, largest_finite

CRITERIA = "elementwise", "three-way"
THREE_WAY_LIMITS = {"max_rel": 10, "mean_rel": 2, "rms": 2, "max_abs": 4}

# To find how badly a call is conditioned, its inputs are perturbed by 64 float32 roundings. The
# tolerance may grow to the change in the golden, but not past a fraction of the largest magnitude.
_PERTURBATION, _MAX_WIDENING = 2.0**-18, 1e-3
# Under three-way, the baseline's errors count as at least this fraction of the largest magnitude.
_MIN_BASELINE_ERROR = 2.0**-20
# A baseline whose RMS error is over this fraction of the golden's RMS fails itself.
_MAX_BASELINE_ERROR = 0.25


Goldens = dict[tuple[bool, frozenset[str]], Results]
"""By whether the inputs were perturbed, and by the results that were asked for."""


@dataclass
class Verdict:
    label: str
    expected: Expected
    errors: Errors
    passed: bool
    other: Errors | None = None  # of the other dump, or of the baseline
    other_passed: bool = True
    between: Errors | None = None  # this dump against the other
    ratios: dict[str, float] | None = None  # under three-way: its errors over the baseline's

    @property
    def seems_rounded_again(self) -> bool:
        """Whether it fails by no more than one further rounding to 16 bits would explain: of an
        intermediate as large as the result, to the result's dtype or, from float32, to bfloat16.
        Such errors are spread over the tensor, so in float32 most elements must be off."""
        it, errors = self.expected, self.errors
        if self.passed or errors.misplaced or it.dtype not in FLOATS:
            return False
        is_16_bit = it.dtype in ("bfloat16", "float16")
        rounding = FLOATS[it.dtype if is_16_bit else "bfloat16"].epsilon * it.largest
        allowed = np.max(it.atol, initial=0) + it.ulps * FLOATS[it.dtype].epsilon * it.largest
        is_spread = is_16_bit or errors.outside > errors.checked / 8
        return bool(is_spread and errors.max_abs <= allowed + rounding)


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
class _Comparer:
    """Compares the results of one or two devices with the golden of a call, which it caches."""

    call: Call
    overrides: Overrides
    progress: Progress | None
    goldens: Goldens
    other_choices: int | None = None  # elements where the first device chose another right answer

    def _match_choice(self, got: Results, want: Results) -> None:
        rules = rules_of(self.call.op)
        name = next((name for name in rules.choice_results if name in got), None)
        if rules.match_choice and name:
            before = want[name].flatten()
            rules.match_choice(self.call.inputs | self.call.attrs, got, want)
            if self.other_choices is None:
                after = want[name].ravel()
                self.other_choices = int(np.count_nonzero(before[: after.size] != after))

    def _compute(self, got: Results, *, perturbed: bool) -> Results:
        """A golden that follows a device's choices serves no other."""
        call, follows_choices = self.call, rules_of(self.call.op).match_choice
        key = perturbed, frozenset(call.results)
        if follows_choices or key not in self.goldens:
            if perturbed:
                copies = sum(5 * array.size + array.nbytes for array in call.inputs.values())
                check_memory(2 * golden_bytes(call) + copies)
                call = replace(call, inputs=_golden.perturbed(call.inputs, _PERTURBATION))
            choose = functools.partial(self._match_choice, got)
            self.goldens[key] = _golden.compute(
                call, call.results, choose=choose, progress=self.progress
            )
        return self.goldens[key]

    def _widen(self, name: str, it: Expected, got: Results) -> None:
        with np.errstate(invalid="ignore"):
            change = np.abs(self._compute(got, perturbed=True)[name] - it.golden)
        if it.period:
            change = np.minimum(change, np.abs(it.period - change))
        if it.largest:
            it.widen(min(largest_finite(change / it.magnitude), _MAX_WIDENING) * it.magnitude)

    def compare(self, got: Results, *, may_widen: bool) -> dict[str, tuple[Expected, Errors]]:
        call, rules = self.call, rules_of(self.call.op)
        golden = self._compute(got, perturbed=False)
        for name, array in got.items():
            check_result(call.label(name), spec_of(array), spec_of(golden[name]))
        expected = {name: declared(call, name, golden[name]) for name in got}
        if rules.adjust_tolerance:
            rules.adjust_tolerance(call.inputs | call.attrs, expected)
        self.overrides.apply(call, expected)
        may_widen &= not rules.match_choice  # perturbed inputs would break the ties
        compared = {}
        for name, it in expected.items():
            errors = measure(got[name], it)
            is_close = not errors.misplaced and errors.max_abs <= 2 * _MAX_WIDENING * it.largest
            if may_widen and it.may_widen and errors.outside and is_close:
                self._widen(name, it, got)
                errors = measure(got[name], it)
            compared[name] = it, errors
        return compared


def _three_way(verdict: Verdict, baseline: Errors) -> None:
    def figures(of: Errors) -> tuple[float, ...]:
        return of.floored_max_rel, of.floored_mean_rel, of.rms, of.max_abs

    it, errors = verdict.expected, verdict.errors
    best = measure(cast(np.asarray(it.golden + _MIN_BASELINE_ERROR * it.largest), it.dtype), it)
    floors = map(max, figures(baseline), figures(best))
    verdict.ratios = {
        name: error / floor if floor else math.inf if error else 0
        for name, error, floor in zip(THREE_WAY_LIMITS, figures(errors), floors, strict=True)
    }
    is_within = all(verdict.ratios[name] < limit for name, limit in THREE_WAY_LIMITS.items())
    verdict.passed = is_within and not errors.misplaced
    size = measure(np.zeros(it.golden.shape), it).rms
    is_far_off = baseline.misplaced or baseline.rms > _MAX_BASELINE_ERROR * size
    verdict.other_passed = not (baseline.outside and is_far_off)


def _between(got: Array, other: Array, expected: Expected) -> Errors | None:
    if got.shape != other.shape:
        return None
    golden = cast(other, expected.golden.dtype.name)
    return measure(got, replace(expected, golden=golden))


def _seems_widened(array: Array) -> bool:
    """Whether float32 values have at most the digits of a 16-bit float."""
    is_single = array.dtype == np.float32
    return bool(is_single and array.any() and not (array.view(np.uint32) & 0x1FFF).any())


def _is_narrow(array: Array) -> bool:
    return array.dtype.name in FLOATS and array.dtype != np.float64


def _notes(report: Report, other_choices: int) -> list[str]:
    call, notes = report.call, []
    failed = {
        it.label for it in report.verdicts if not it.passed and it.expected.dtype == "float32"
    }
    if absent := [call.label(name) for name in call.default_results() if name not in call.results]:
        notes.append(f"Not in the dump, so not judged: {', '.join(absent)}.")
    if rounded := [it.label for it in report.verdicts if it.seems_rounded_again]:
        notes.append(
            f"The errors of {', '.join(rounded)} look like one more 16-bit rounding than the "
            "tolerance allows: of an intermediate, of a running sum, or in TF32 products."
        )
    for name, array in call.results.items():
        stored, made = array.dtype.name, call.specs[name].dtype
        if stored in FLOATS and FLOATS[stored].epsilon > FLOATS[made].epsilon:
            notes.append(f"{call.label(name)} is stored as {stored}, but judged as {made}.")
        if call.label(name) in failed and _seems_widened(array):
            notes.append(f"{call.label(name)} holds 16-bit values; if it was widened, see --dtype.")
    if narrow := [
        it.label for it in report.verdicts if _is_narrow(it.expected.golden) and call.golden
    ]:
        notes.append(f"The golden gave {', '.join(narrow)} in fewer bits than float64.")
    if not any(it.errors.checked for it in report.verdicts):
        notes.append("These results have no element that could be wrong.")
    if other_choices:
        notes.append(
            f"In {other_choices} places the device chose otherwise than Opwright, as it may."
        )
    return notes


def _drop_untouched(call: Call | None, compared: dict[str, tuple[Expected, Errors]]) -> list[str]:
    """Returns their labels."""
    if not call or not call.is_dump:
        return []
    names = _untouched.find(call, {name: it for name, (it, _) in compared.items()})
    for name in names:
        del compared[name]
    return [call.label(name) for name in names]


def judge(
    call: Call,
    other: Call | None,
    criterion: str,
    overrides: Overrides,
    progress: Progress | None = None,
    goldens: Goldens | None = None,
) -> Report:
    """Under three-way, the baseline is `other`, or else Opwright's kernels. Several judgements of
    the same inputs may share `goldens`, which starts empty."""
    if criterion not in CRITERIA:
        raise ValueError(f"the criterion must be {' or '.join(CRITERIA)}, got {criterion!r}")
    is_three_way = criterion == "three-way"
    if is_three_way and overrides.terms:
        raise ValueError("the three-way criterion takes no atol, rtol or ulps")
    report = Report(call, criterion, other.source if other else None)
    second = {name: a for name, a in other.results.items() if name in call.results} if other else {}
    if is_three_way and not other:
        computed = _golden.compute(call, call.results, kernels=True)
        second, report.other = {name: computed[name] for name in call.results}, "Opwright's kernels"

    comparer = _Comparer(call, overrides, progress, {} if goldens is None else goldens)
    compared = comparer.compare(call.results, may_widen=not is_three_way)
    second_compared = comparer.compare(second, may_widen=not is_three_way) if second else {}
    untouched = _drop_untouched(call, compared)
    try:
        _drop_untouched(other, second_compared)
    except ValueError as error:
        raise ValueError(f"in the other dump, {error}") from None
    for name, (expected, errors) in compared.items():
        verdict = Verdict(call.label(name), expected, errors, passed=not errors.outside)
        if name in second_compared:
            verdict.other = second_compared[name][1]
            verdict.other_passed = not verdict.other.outside
            verdict.between = _between(call.results[name], second[name], expected)
        if is_three_way and verdict.other and expected.dtype in FLOATS:
            _three_way(verdict, verdict.other)
        report.verdicts.append(verdict)
    report.notes = _notes(report, comparer.other_choices or 0)
    if untouched:
        report.notes.append(f"Still the golden, so not judged: {', '.join(untouched)}.")
    if other and (
        lacking := [call.label(name) for name in compared if name not in second_compared]
    ):
        report.notes.append(
            f"Not in the other dump, so held to the tolerance alone: {', '.join(lacking)}."
        )
    return report


def speed(call: Call, seconds: float, passes: list[Op] | None = None) -> Speed:
    """Of the passes whose results the dump holds. Each tensor of a pass is moved once."""
    result = Speed(seconds, 0, 0)
    sizes = {name: spec.nbytes for name, spec in call.specs.items() if -1 not in spec.shape}
    sizes = {name: a.nbytes for name, a in call.results.items()} | sizes
    sizes |= {name: array.nbytes for name, array in call.inputs.items()}
    for pass_op in passes or call.passes:
        written = [p for p in _names.results_of(pass_op) if p.name in call.results]
        if written:
            moved = [*(param for param in pass_op.inputs if not param.shape_only), *written]
            result.operations += call.operations[pass_op.name]
            result.bytes += sum(sizes.get(param.name, 0) for param in moved)
    return result
