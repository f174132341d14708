"""The cases of `opwright case` and `sweep` pass right ports, and fail wrong ones.

Right ports run on a part of each sweep; with OPWRIGHT_TEST_WHOLE_SWEEPS set, on all of it.
"""

import functools
import os

import pytest

import opwright as opw
from opwright._schema import OPS, find
from opwright.testing import _case
from opwright.testing._sweep.case import Case, Words
from opwright.testing._sweep.device import Device
from opwright.testing._sweep.judging import try_case
from opwright.testing._sweep.port import Port
from opwright.testing._sweep.subjects import DeclaredOp
from opwright.testing._sweep.suite import Choices, Suite
from opwright.testing._tolerance import Overrides
from ports import FAULTS, RIGHT

IS_WHOLE = bool(os.environ.get("OPWRIGHT_TEST_WHOLE_SWEEPS"))
SEED = int(os.environ.get("OPWRIGHT_TEST_SEED", "0"))
FORWARD_OPS = [op.name for op in OPS if not op.is_gradient]


@functools.cache
def suite_of(op):
    return Suite(DeclaredOp(find(op)), Choices(Words.of(""), timed=False, seed=SEED))


def tried(function, case, call, goldens):
    return try_case(Port(function, Device("cpu")), case, call, Overrides({}), goldens)


@pytest.mark.parametrize("op", FORWARD_OPS)
def test_the_kernels_and_right_ports_pass(op):
    suite, functions = suite_of(op), [getattr(opw, op), *RIGHT.get(op, ())]
    judged, failures = set(), []
    for index, case in enumerate(suite.cases):
        is_chosen = IS_WHOLE or index < 3 or index % 10 == 3
        due = [it for it in functions if is_chosen or it not in judged]
        call, goldens = due and suite.draw(case), {}
        for function in due:
            outcome = tried(function, case, call, goldens).outcome
            judged |= {function} if outcome.status != "unsupported" else set()
            if outcome.status == "FAIL" or (outcome.status != "pass" and function is functions[0]):
                failures.append(f"{function.__name__} on {case}: {outcome.reason}")
    assert not failures, "\n".join(failures)
    assert judged == set(functions)


@functools.lru_cache(16)
def drawn(op, words, dtype):
    """As by `opwright case`, with a place for its goldens."""
    dtypes = {"": dtype} if dtype else {}
    return _case.draw(op, words, dtypes=dtypes, seed=SEED, forward_only=False), {}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda it: f"{it.op}: {it.name}")
def test_a_wrong_port_fails(fault):
    op, words = find(fault.op), tuple(fault.words.split())
    in_16_bits = ["bfloat16"] * ("bfloat16" in DeclaredOp(op).dtypes() and not fault.is_subtle)
    for dtype in None, *in_16_bits:
        trial = tried(fault.function, Case(), *drawn(op, words, dtype))
        assert trial.report, trial.outcome.reason  # it fails by its values, and not by raising
        assert not trial.report.passed, dtype
    assert any(set(words) <= set(str(case).split()) for case in suite_of(fault.op).cases)


@pytest.mark.parametrize("op", [op for op in FORWARD_OPS if find(op).variants])
def test_the_sweep_has_each_declared_variant(op):
    """It drops invalid cases without a word."""
    for words in find(op).variants:
        assert any(set(words.split()) <= set(str(case).split()) for case in suite_of(op).cases), (
            words
        )
