"""The extension beside other versions of Python and other users of OpenMP."""

import re
import sys

import opwright
from support import ROOT


def test_no_macro_returns_a_constant_without_a_reference():
    """Those of Python 3.12 do, so a wheel built there would free 3.11's None."""
    for path in (ROOT / "python/extension").glob("*.[ch]"):
        assert not re.findall(r"(?<!#undef )Py_RETURN_\w+", path.read_text()), path.name


def test_a_call_keeps_the_references_to_none():
    before = sys.getrefcount(None)
    for _ in range(1000):
        opwright.set_num_threads(0)
    assert abs(sys.getrefcount(None) - before) < 500
