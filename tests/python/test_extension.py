"""The extension beside other versions of Python and other users of OpenMP."""

import re
import sys
from pathlib import Path

import pytest
import torch

import opwright
from support import ROOT, run, run_python


def test_no_macro_returns_a_constant_without_a_reference():
    """Those of Python 3.12 do, so a wheel built there would free 3.11's None."""
    for path in (ROOT / "python/extension").glob("*.[ch]"):
        assert not re.findall(r"(?<!#undef )Py_RETURN_\w+", path.read_text()), path.name


def test_ctrl_c_is_not_taken_for_a_bad_attribute():
    class Interrupted:
        def __float__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        opwright.rmsnorm(torch.ones(4), eps=Interrupted())


def test_a_call_keeps_the_references_to_none():
    before = sys.getrefcount(None)
    for _ in range(1000):
        opwright.set_num_threads(0)
    assert abs(sys.getrefcount(None) - before) < 500


def test_a_library_that_needs_a_new_openmp_loads_later(tmp_path):
    source, library = tmp_path / "new.c", tmp_path / "libnew.so"
    source.write_text("#include <omp.h>\nvoid *get(void) { return omp_alloc(8, 0); }\n")
    run("cc", "-shared", "-fPIC", "-fopenmp", source, "-o", library)
    if b"OMP_5.0.1" not in library.read_bytes():
        pytest.skip("this compiler's OpenMP runtime has no version OMP_5.0.1")
    run_python(f"import opwright, ctypes; ctypes.CDLL({str(library)!r})")


def test_the_runtime_of_torch_serves_where_the_system_has_none():
    if not (Path(torch.__file__).parent / "lib/libgomp.so.1").exists():
        pytest.skip("this torch brings no OpenMP runtime")
    run_python("""
        import sys

        class NoRuntime:
            def find_spec(name, *_):
                if name == "opwright._native" and "libgomp" not in open("/proc/self/maps").read():
                    raise ImportError("libgomp.so.1: cannot open shared object file")

        sys.meta_path.insert(0, NoRuntime)
        import opwright
        assert "torch" not in sys.modules
    """)
