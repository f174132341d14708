"""The cases of `opwright case` and `sweep` pass right ports, and fail wrong ones.

Right ports run on a part of each sweep; with OPWRIGHT_TEST_WHOLE_SWEEPS set, on all of it.
"""

import functools
import os
import unittest

import pytest

import opwright as opw
from opwright._schema import OPS, find
from opwright.testing import _case, sweep_cases
from opwright.testing._sweep.case import Case
from opwright.testing._sweep.device import Device
from opwright.testing._sweep.judging import try_case
from opwright.testing._sweep.port import Port
from opwright.testing._sweep.subjects import DeclaredOp
from opwright.testing._tolerance import Overrides
from ports import FAULTS, RIGHT

IS_WHOLE = bool(os.environ.get("OPWRIGHT_TEST_WHOLE_SWEEPS"))
SEED = int(os.environ.get("OPWRIGHT_TEST_SEED", "0"))
FORWARD_OPS = [op.name for op in OPS if not op.is_gradient]


@functools.cache
def cases_of(op):
    return sweep_cases(op, seed=SEED)


@pytest.mark.parametrize("op", FORWARD_OPS)
def test_the_kernels_and_right_ports_pass(op):
    cases = cases_of(op)
    for function in getattr(opw, op), *RIGHT.get(op, ()):
        judged = 0
        for case in cases if IS_WHOLE else cases[:3] + cases[3::6]:
            try:
                case.check(function)
                judged += 1
            except unittest.SkipTest:
                assert function in RIGHT.get(op, ())
            except AssertionError as error:
                pytest.fail(f"{function.__name__} on {case}: {error}", pytrace=False)
        assert judged


@pytest.mark.parametrize("fault", FAULTS, ids=lambda it: f"{it.op}: {it.name}")
def test_a_wrong_port_fails(fault):
    op, words = find(fault.op), tuple(fault.words.split())
    in_16_bits = ["bfloat16"] * ("bfloat16" in DeclaredOp(op).dtypes() and not fault.is_subtle)
    for dtypes in {}, *({"": dtype} for dtype in in_16_bits):
        call = _case.draw(op, words, dtypes=dtypes, seed=SEED, forward_only=False)
        trial = try_case(Port(fault.function, Device("cpu")), Case(), call, Overrides({}))
        assert trial.report, trial.outcome.reason  # it fails by its values, and not by raising
        assert not trial.report.passed, dtypes
    assert any(set(words) <= set(str(case).split()) for case in cases_of(fault.op))


@pytest.mark.parametrize("op", [op for op in FORWARD_OPS if find(op).variants])
def test_the_sweep_has_each_declared_variant(op):
    """It drops invalid cases without a word."""
    for words in find(op).variants:
        assert any(set(words.split()) <= set(str(case).split()) for case in cases_of(op)), words
