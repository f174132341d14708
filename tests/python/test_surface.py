"""What programs have been written against may grow, and never change otherwise."""

import shutil

import pytest

import surface
from support import ROOT


def test_nothing_public_was_removed_or_changed():
    recorded = surface.recorded()
    assert len(recorded) > 1000
    assert sorted(recorded - surface.current()) == []


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("*stream;", "*stream; int64_t more;", False),
        ("OPW_UINT8 =", "OPW_INT16 = 0x11000, OPW_UINT8 =", False),
        ("(int threads)", "(int count)", False),
        ("(int threads)", "(int64_t threads)", True),
        ("    void *pool; ", "    int64_t more; void *pool; ", True),
        ("uint64_t byte_offset;", "uint64_t byte_offset; int64_t more;", True),
        ("OPW_ERROR_TYPE = 2", "OPW_ERROR_TYPE = 9", True),
        ("OPW_API const char *opw_isa(void);", "", True),
    ],
)
def test_a_change_to_a_header_is_told_from_an_addition(tmp_path, old, new, breaks):
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    header = include / "opwright/core.h"
    assert header.read_text().count(old) == 1
    header.write_text(header.read_text().replace(old, new))
    assert bool(surface.of_headers() - surface.of_headers(include)) == breaks


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda x, y=1, w=0, *, v=0, z=2: 0, False),
        (lambda x, y=1, z=2: 0, False),
        (lambda x, /, y=1, *, z=2: 0, True),
        (lambda x, w=0, y=1, *, z=2: 0, True),
        (lambda x, y=3, *, z=2: 0, True),
        (lambda x, y=1, *, z=2, v: 0, True),
        (lambda x, y=1: 0, True),
    ],
)
def test_a_change_to_a_function_is_told_from_an_addition(later, breaks):
    before = set(surface.of_callable("f", lambda x, y=1, *, z=2: 0))
    assert bool(before - set(surface.of_callable("f", later))) == breaks
