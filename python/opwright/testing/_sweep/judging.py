"""One port on one case, and a failing case made as small as it will go."""

from __future__ import annotations

import hashlib
import importlib.util
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opwright import _output
from opwright.testing import _attrs, _dump, _judge, _load, _terminal, _user_code
from opwright.testing._arrays import spec_of
from opwright.testing._call import Call, WrongShapeError
from opwright.testing._sweep.case import LAYOUTS, Case, size_word
from opwright.testing._sweep.port import Port, WrongAnswerError, answers
from opwright.testing._sweep.results import Outcome, TensorError
from opwright.testing._sweep.suite import Suite
from opwright.testing._tolerance import Overrides

_SHRINKING_SECONDS = 8


@dataclass
class Trial:
    case: Case
    call: Call  # with the port's results, if it gave any
    outcome: Outcome
    report: _judge.Report | None = None
    error: BaseException | None = None  # that the port raised

    @property
    def kind(self) -> str:
        """Of a failure: the first tensor that is wrong, or its reason without the numbers. Errors
        of rounding are a kind of their own, so that a gross error never shrinks into them."""
        wrong = [it for it in self.report.verdicts if not it.passed] if self.report else []
        if not wrong:
            return re.sub(r"\d+", "", self.outcome.reason)
        return next((it.label for it in wrong if not it.seems_rounded_again), "rounding")

    def details(self) -> str:
        return _terminal.render(self.report) if self.report else self.outcome.reason


def _outcome_of(report: _judge.Report) -> Outcome:
    tensors = [
        TensorError(
            it.label,
            it.passed,
            it.errors.max_abs,
            it.errors.rms,
            float(it.errors.of_tolerance.max(initial=0)),
        )
        for it in report.verdicts
    ]
    failed = [it for it in report.verdicts if not it.passed]
    reason = "; ".join(
        f"{it.label}: {it.errors.outside} of {it.errors.checked} wrong"
        + f", {it.errors.misplaced} by NaN or infinity" * bool(it.errors.misplaced)
        for it in failed
    )
    if failed and all(it.seems_rounded_again for it in failed):
        reason += ", as by one more 16-bit rounding"
    backward = report.call.passes[1:]
    lacks = any(not report.call.results.keys() & {p.name for p in it.outputs} for it in backward)
    return Outcome("FAIL" if failed else "pass", reason, lacks, tensors)


def try_case(
    port: Port, case: Case, call: Call, overrides: Overrides, goldens: _judge.Goldens | None = None
) -> Trial:
    try:
        found = answers(port, call, case.layout)
    except NotImplementedError as error:
        return Trial(
            case, call, Outcome("unsupported", " ".join(str(error).split()) or "no reason")
        )
    except WrongAnswerError as error:
        return Trial(case, call, Outcome("FAIL", str(error)))
    except (Exception, SystemExit) as error:  # the user's code may fail in any way
        reason = f"it raised {_user_code.describe(error)}"
        named, takes_any = port.parameters()
        names = [it.name for it in call.op.inputs if it.name in call.inputs]
        if isinstance(error, TypeError) and not takes_any and not named.keys() >= {*names}:
            reason += f"; a port gets its arguments by name: {', '.join(names)}"
        return Trial(case, call, Outcome("FAIL", reason), error=error)
    trials = []
    for results in found:
        answered = replace(call.with_results(results), source=str(case))
        try:
            for name, array in results.items():
                _load.check_shape(call, name, spec_of(array))
            report = _judge.judge(answered, None, "elementwise", overrides, goldens=goldens)
        except WrongShapeError as error:
            return Trial(case, answered, Outcome("FAIL", str(error)))
        trials.append(Trial(case, answered, _outcome_of(report), report))
    if failed := next((it for it in trials if it.outcome.status == "FAIL"), None):
        failed.outcome.lacks_gradients = trials[0].outcome.lacks_gradients
    return failed or trials[0]


def _simpler(suite: Suite, case: Case) -> Iterator[Case]:
    """Cases that are one step simpler, the larger steps first."""
    yield replace(case, layout=LAYOUTS[0])
    yield replace(case, gradients=False)
    yield replace(case, edges=False)
    yield replace(case, dtype=suite.subject.dtypes()[0])
    sizes = suite.subject.sizes(case.words)
    for word in case.words:
        if word.partition("=")[0] not in sizes and word not in suite.choices.words.fixed:
            yield replace(case, words=tuple(it for it in case.words if it != word))
    for smaller in (lambda n: 1, lambda n: n // 2, lambda n: 3 * n // 4, lambda n: n - 1):
        for name, axes in sizes.items():
            for axis in (axis for axis, size in enumerate(axes) if size > 1):
                less = [*axes[:axis], smaller(axes[axis]), *axes[axis + 1 :]]
                yield case.with_words(size_word(name, less))


def shrink(suite: Suite, port: Port, failed: Trial, overrides: Overrides) -> Trial:
    """Takes a simpler case whenever it fails in the same way."""
    deadline, tried = time.monotonic() + _SHRINKING_SECONDS, {failed.case}
    candidates = _simpler(suite, failed.case)
    while time.monotonic() < deadline and (case := next(candidates, None)):
        if case in tried:
            continue
        tried.add(case)
        try:
            call = suite.draw(case)
            suite.subject.check_values(call)
        except ValueError:
            continue
        trial = try_case(port, case, call, overrides)
        if trial.outcome.status == "FAIL" and trial.kind == failed.kind:
            failed, candidates = trial, _simpler(suite, case)
    return failed


def save(trial: Trial, source: str, folder: Path) -> Path:
    """A dump that `opwright verify` reads. Its name follows from its contents, so it replaces no
    other."""
    call = trial.call
    metadata = {"op": call.op.name, "attrs": _attrs.to_json(call.op, call.attrs)}
    metadata |= {"source": source, "case": str(trial.case), "failure": trial.outcome.reason}
    tensors = {call.input_label(name): array for name, array in call.inputs.items()}
    tensors |= {call.label(name): array for name, array in call.results.items()}
    digest = hashlib.blake2b(repr(metadata).encode(), digest_size=4)
    for array in tensors.values():
        digest.update(array.tobytes())
    stem = re.sub(r"\W", "", call.op.name.rpartition(":")[2])
    suffix = "safetensors" if importlib.util.find_spec("safetensors") else "npz"
    path = folder / f"{stem}-{digest.hexdigest()}.{suffix}"
    with _output.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with _dump.writer(str(path), [], force=True) as write:
        write(metadata, tensors)
    return path
