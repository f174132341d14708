"""The loop of a sweep: each case on each port, then the timing, then the shrinking."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from opwright import _native
from opwright.testing import _judge, _user_code
from opwright.testing._call import Call
from opwright.testing._sweep import judging, timing
from opwright.testing._sweep.case import Case, digest_of
from opwright.testing._sweep.judging import Trial
from opwright.testing._sweep.port import Port
from opwright.testing._sweep.results import CaseFacts, Findings, Outcome, Run, Shrunk, Timing
from opwright.testing._sweep.suite import Suite
from opwright.testing._tolerance import Overrides

_MOST_SHRUNK = 3  # kinds of failure, for each port
_SLOW_SECONDS = 0.5  # past this for one call, a port skips the larger sizes that we chose to time

Progress = Callable[[int, int, str], None]
"""Takes the cases that are done, the number of all, and what is running now."""


def _facts(case: Case, call: Call) -> CaseFacts:
    facts = CaseFacts(case.group, case.dtype, digest_of(call))
    if case.timed_size:
        values = dict(word.partition("=")[::2] for word in case.words)
        sizes = _native.parse_dims(values.get(case.timed_size, ""))
        rest = [it for it in case.words if not (sizes and it.startswith(f"{case.timed_size}="))]
        facts.curve = str(replace(case, words=tuple(rest), edges=True))
        facts.size_name, facts.size = case.timed_size, float(math.prod(sizes or [1]))
    return facts


@dataclass
class Runner:
    suite: Suite
    ports: list[Port]
    results: Findings  # with a run for each port; it is filled as the cases run
    overrides: Overrides
    folder: Path | None  # for the dumps of failures
    progress: Progress = lambda *_: None
    _slow: set[tuple[int, str | None]] = field(default_factory=set)  # ports and curves
    _failures: dict[tuple[int, str], Case] = field(default_factory=dict)  # the first of each kind

    def run(self) -> None:
        cases = self.suite.cases
        for done, case in enumerate(cases):
            self.progress(done, len(cases), str(case))
            self._run_case(case)
        self.results.is_complete = True
        for index, run in enumerate(self.results.runs):
            firsts = [case for (port, _), case in self._failures.items() if port == index]
            for case in firsts[: _MOST_SHRUNK * (not run.is_peer)]:
                self.progress(len(cases), len(cases), f"shrinking {case}")
                self._shrink(self.ports[index], run, case)

    @staticmethod
    def name_of(case: Case) -> str:
        return str(case) + " (timed)" * (case.group == "timed")

    def _run_case(self, case: Case) -> None:
        call, name = self.suite.draw(case), self.name_of(case)
        facts = self.results.cases[name] = _facts(case, call)
        goldens, passed = _judge.Goldens(), dict[int, Trial]()
        for index, (port, run) in enumerate(zip(self.ports, self.results.runs, strict=True)):
            if case.group == "timed" and (index, facts.curve) in self._slow:
                run.outcomes[name] = Outcome("skipped", "a smaller size was slow already")
                continue
            trial = judging.try_case(port, case, call, self.overrides, goldens)
            run.outcomes[name] = trial.outcome
            if trial.outcome.status == "pass":
                passed[index] = trial
            elif trial.outcome.status == "FAIL":
                self._failures.setdefault((index, trial.kind), case)
        if case.timed_size:
            self._time(passed, facts, training=False)
            trained = {i: it for i, it in passed.items() if not it.outcome.lacks_gradients}
            self._time(trained if len(call.passes) > 1 else {}, facts, training=True)

    def _time(self, trials: dict[int, Trial], facts: CaseFacts, *, training: bool) -> None:
        """Only what is right is timed, and Opwright only beside a port."""
        trials = {i: it for i, it in trials.items() if it.outcome.status == "pass"}
        if all(self.results.runs[index].is_peer for index in trials):
            return
        first, ports = next(iter(trials.values())), [self.ports[index] for index in trials]
        try:
            seconds = timing.median_seconds(ports, first.call, first.case.layout, training=training)
        except timing.PortFailedError as error:
            outcome = list(trials.values())[error.index].outcome
            outcome.status = "FAIL"
            outcome.reason = f"called again, it raised {_user_code.describe(error.cause)}"
            self._time(trials, facts, training=training)
            return
        for (index, trial), taken in zip(trials.items(), seconds, strict=True):
            work = _judge.speed(trial.call, taken, trial.call.passes[: 1 + training])
            passes = "training" if training else "forward"
            trial.outcome.timings.append(Timing(passes, taken, work.operations, work.bytes))
            if taken > _SLOW_SECONDS:
                self._slow.add((index, facts.curve))

    def _shrink(self, port: Port, run: Run, case: Case) -> None:
        trial = judging.try_case(port, case, self.suite.draw(case), self.overrides)
        outcome = run.outcomes[self.name_of(case)]
        if trial.outcome.status != "FAIL":
            outcome.reason += " (but not when it ran again: a race, or memory that it never wrote?)"
            return
        trial = judging.shrink(self.suite, port, trial, self.overrides)
        outcome.shrunk = Shrunk(str(trial.case), trial.details())
        try:
            if self.folder:
                source = f"{run.port} on {run.device}"
                outcome.shrunk.dump = str(judging.save(trial, source, self.folder))
        except ValueError as error:
            self.results.notes.append(f"No dump was saved: {error}.")
