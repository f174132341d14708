"""Sweeps from Python and from pytest."""

from __future__ import annotations

import math
import os
import re
import unittest
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import opwright
from opwright import _native, _schema
from opwright.testing import _user_code
from opwright.testing._sweep import judging, results, text
from opwright.testing._sweep.case import Case, Words
from opwright.testing._sweep.device import Device
from opwright.testing._sweep.port import Port
from opwright.testing._sweep.progress import progress_bar
from opwright.testing._sweep.results import Findings, Run
from opwright.testing._sweep.running import Runner
from opwright.testing._sweep.subjects import DeclaredOp, OwnOp, Subject
from opwright.testing._sweep.suite import Choices, Suite
from opwright.testing._tolerance import Bound, Overrides
from opwright.testing._user_code import Function

FAILURES = "sweep-failures"

_Names = str | Iterable[Any] | None


@dataclass(frozen=True)
class SweepReport:
    """`print` shows it as the command does. It is true if the sweep passed."""

    _results: Findings

    @property
    def passed(self) -> bool:
        return self._results.result == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return text.terminal(self._results)

    def json(self) -> str:
        """What `opwright sweep --join` reads."""
        return results.to_json(self._results)

    def markdown(self) -> str:
        return text.markdown(self._results)

    def html(self) -> str:
        from opwright.testing._sweep import page

        return page.render(self._results)


@dataclass(frozen=True)
class SweepCase:
    """One case of `sweep_cases`. `str` names it."""

    _case: Case
    _suite: Suite = field(compare=False)

    def __repr__(self) -> str:
        return str(self._case)

    def check(
        self,
        port: Function,
        *,
        device: Any = None,
        atol: Bound = None,
        rtol: Bound = None,
        ulps: Bound = None,
    ) -> None:
        """Runs the port on this case, with the options of `sweep`.

        Raises:
            AssertionError: The port is wrong, or it raised. The message is the report.
            unittest.SkipTest: It does not support the case. pytest counts that as skipped.
        """
        __tracebackhide__ = True
        call, overrides = (
            self._suite.draw(self._case),
            Overrides.of(atol=atol, rtol=rtol, ulps=ulps),
        )
        trial = judging.try_case(Port(port, Device(device)), self._case, call, overrides)
        if trial.outcome.status == "unsupported":
            raise unittest.SkipTest(trial.outcome.reason)
        if trial.outcome.status == "FAIL":
            raise AssertionError(trial.details()) from trial.error


def listed(given: Any) -> tuple[Any, ...]:
    """One value, several, or text in which commas or blanks part them."""
    several = isinstance(given, (list, tuple, set, frozenset))
    values = () if given is None else given if several else [given]
    parts = (re.findall(r"[^\s,;]+", it) if isinstance(it, str) else [it] for it in values)
    return tuple(part for some in parts for part in some)


def subject_of(op: str | Function, inputs: Function | None) -> Subject:
    if isinstance(op, str):
        if inputs:
            raise ValueError("a function that makes the inputs needs a function as the golden")
        return DeclaredOp(_schema.find(op))
    if not inputs:
        raise ValueError("a function as the golden needs a function that makes its inputs")
    return OwnOp(op, inputs)


def runner_of(
    suite: Suite, ports: Sequence[tuple[Port, Run]], overrides: Overrides, folder: Path | None
) -> Runner:
    """A single port of one of our ops gets Opwright beside it."""
    subject, pairs = suite.subject, list(ports)
    is_ours = isinstance(subject, DeclaredOp)
    if is_ours and len(pairs) == 1:
        peer = Port(getattr(opwright, subject.name), Device(None))
        where = f"{peer.device.describe()}, {opwright.isa()}"
        pairs.append((peer, Run("Opwright", f"opwright:{subject.name}", where, is_peer=True)))
    golden = f"{f'Opwright {_native.version}' if is_ours else subject.name}, float64"
    found = Findings(subject.name, golden, suite.choices.seed, runs=[run for _, run in pairs])
    results.name_apart(found.runs)
    if not is_ours and suite.choices.gradients and len(suite.draw(suite.cases[0]).passes) < 2:
        found.notes.append("Gradients are not judged, since torch cannot differentiate the golden.")
    return Runner(suite, [port for port, _ in pairs], found, overrides, folder)


def sweep_cases(
    op: str | Function,
    words: str | Iterable[str] = (),
    *,
    inputs: Function | None = None,
    dtype: Any = None,
    layout: _Names = None,
    forward_only: bool = False,
    edges: bool = True,
    seed: int = 0,
) -> list[SweepCase]:
    """The cases of `sweep` that are not there for timing, as parameters for pytest:

    @pytest.mark.parametrize("case", sweep_cases("prelu"), ids=str)
    def test_my_prelu(case):
        case.check(my_prelu, device="cuda")
    """
    choices = Choices(
        Words.of(words), listed(dtype), listed(layout), not forward_only, edges, False, seed
    )
    suite = Suite(subject_of(op, inputs), choices)
    return [SweepCase(case, suite) for case in suite.cases]


def sweep(
    op: str | Function,
    port: Function | Sequence[Function] | Mapping[str, Function],
    words: str | Iterable[str] = (),
    *,
    inputs: Function | None = None,
    device: Any = None,
    dtype: Any = None,
    layout: _Names = None,
    forward_only: bool = False,
    edges: bool = True,
    timing: bool = True,
    seed: int = 0,
    peak: float | None = None,
    bandwidth: float | None = None,
    atol: Bound = None,
    rtol: Bound = None,
    ulps: Bound = None,
    save: str | os.PathLike[str] | None = FAILURES,
) -> SweepReport:
    """Does what `opwright sweep` does, with its options as keywords.

        report = sweep("rmsnorm", my_rmsnorm, "D=4096 dims=1,64,4096", device="cuda", dtype="bf16")
        assert report.passed, report

    Args:
        op: The name of an op, or a function as the golden of your own.
        port: A function, several, or a mapping from names to functions.
        words: Sizes and attributes, each with one value or a list.
        inputs: For your own op: a function from sizes to the arguments of the golden.
        peak, bandwidth: Of the device, in operations and bytes a second.
        save: The folder for the dumps of failures, or None.

    Raises:
        ValueError: The sweep cannot run as it is asked for.
    """
    for name, rate in ("peak", peak), ("bandwidth", bandwidth):
        if rate is not None and not results.LEAST_RATE <= rate < math.inf:
            raise ValueError(f"`{name}` counts each operation or byte of a second, got {rate}")
    functions = [port] if callable(port) else port
    named = (
        functions.items() if isinstance(functions, Mapping) else [(None, it) for it in functions]
    )
    if not named or not all(callable(function) for _, function in named):
        raise ValueError("`port` must be a function, several, or a mapping from names to functions")
    place, overrides = Device(device), Overrides.of(atol=atol, rtol=rtol, ulps=ulps)
    ports = [
        (
            Port(it, place),
            Run(
                name or short_name(_user_code.name_of(it)),
                _user_code.name_of(it),
                place.describe(),
                False,
                peak,
                bandwidth,
            ),
        )
        for name, it in named
    ]
    choices = Choices(
        Words.of(words), listed(dtype), listed(layout), not forward_only, edges, timing, seed
    )
    suite = Suite(subject_of(op, inputs), choices)
    runner = runner_of(suite, ports, overrides, None if save is None else Path(save))
    with progress_bar(suite.subject.name) as runner.progress:
        runner.run()
    return SweepReport(runner.results)


def short_name(port: str) -> str:
    return port.rpartition(":")[2]
