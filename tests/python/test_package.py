"""The package without PyTorch: arrays, errors, the command, and the built files."""

import array
import gc
import inspect
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import opwright as opw
from opwright._cli import main
from opwright._schema import OPS
from support import BUILD, run, run_python

HALF = np.float32([0.5])


class OnlyDLPack:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self.source.__dlpack__()


def test_numpy_is_all_that_is_needed():
    run_python("""
        import sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None
        import numpy as np, opwright
        assert opwright.prelu(np.float16(-2), np.float16([2])) == -4
        try:
            opwright.nn
        except ImportError as error:
            assert "opwright[torch]" in str(error)
        else:
            raise AssertionError
    """)
    run_python("import sys, opwright; assert 'torch' not in sys.modules")


def test_any_buffer_or_dlpack_array_is_taken_without_a_copy():
    x = np.float32([-2, 0, 4, 0])[2::-2]
    for wrap in (memoryview, OnlyDLPack, OldDLPack):
        assert opw.prelu(wrap(x), array.array("f", [0.5])).tolist() == [4, -1]
    opw.prelu(x, HALF, out=OnlyDLPack(x))
    assert x.tolist() == [4, -1]
    unaligned = np.frombuffer(bytearray(9), np.float32, offset=1)
    assert opw.prelu(x, HALF, out=unaligned).tolist() == [4, -0.5]


def test_read_only_arrays_are_inputs_only():
    x = np.float32([-2])
    with pytest.raises(ValueError, match="read-only"):
        opw.prelu(HALF, HALF, out=OldDLPack(x))
    x.flags.writeable = False
    assert opw.prelu(x, HALF) == -1
    for out in (x, OnlyDLPack(x)):
        with pytest.raises(ValueError, match="prelu: `out` is written, but it is read-only"):
            opw.prelu(HALF, HALF, out=out)
    assert x == -2


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        ([1.0], {}, TypeError, "`x` must be an array or a tensor, got list"),
        (None, {}, TypeError, "`x` is missing"),
        (np.zeros(2, ">f4"), {}, TypeError, "`x` has dtype >f4"),
        (np.zeros(2, "M8[s]"), {}, TypeError, "`x` has dtype datetime64"),
        (np.zeros(2), {}, TypeError, "`alpha` must be float64 like `x`, got float32"),
        (np.zeros(2, "f4,u1")["f0"], {}, ValueError, "stride of 5 bytes"),
        (np.zeros([1] * 9, "f4"), {}, ValueError, "0 to 8 axes, got 9"),
        (np.zeros((1, 3, 2), "f4"), {"mode": "channel"}, ValueError, "`alpha` must have 3"),
        (np.zeros(2, "f4"), {"mode": 1}, TypeError, "`mode` must be a string, got 1"),
        (np.zeros(2, "f4"), {"mode": "all\0"}, TypeError, "`mode` must be a string"),
        (np.zeros(2, "f4"), {"out": np.zeros(3, "f4")}, ValueError, r"`out` must have shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(x, options, error, words):
    with pytest.raises(error, match=words):
        opw.prelu(x, HALF, **options)


def test_calls_keep_no_references():
    x, out = np.ones(4, np.float32), np.ones(4, np.float32)
    before = [sys.getrefcount(item) for item in (x, out, HALF)]
    for _ in range(100):
        opw.prelu(OnlyDLPack(x), HALF, out=out)
        opw.prelu_grad(x, HALF, x)
        with pytest.raises(ValueError, match="axes"):
            opw.prelu(x, HALF, mode="channel", out=out)
    gc.collect()
    assert [sys.getrefcount(item) for item in (x, out, HALF)] == before


def test_the_gil_is_released():
    """With switching all but off, this thread runs again only if the op lets go."""
    x, done = np.ones(1 << 22, np.float32), []
    worker = threading.Thread(target=lambda: done.append(opw.reference.prelu(x, HALF, out=x)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        assert not done
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert done


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_functions_look_handwritten(op):
    function = getattr(opw, op.name)
    signature = str(inspect.signature(function)).replace("'", '"').replace(" inf", ' float("inf")')
    assert f"{op.name}{signature} ->" in op.signature
    assert op.doc.split("\n")[0] in function.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
    assert f"def {op.name}(" in Path(opw.__file__).with_name("_ops.pyi").read_text()


def test_the_command(capsys):
    info = run(
        sys.executable, "-m", "opwright", "info", env={"OPWRIGHT_MAX_ISA": "portable"}
    ).stdout
    assert all(word in info for word in (opw.__version__, "CPU", "tier     portable", "threads"))
    assert main(["ops"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(OPS)
    assert main(["ops", "prelu_grad"]) == 0
    page = capsys.readouterr().out
    assert all(word in page for word in ("prelu_grad(x, alpha", "bfloat16", "Alpha@GRAD"))
    assert main(["ops", "relu"]) == 2
    assert "prelu" in capsys.readouterr().err
    refused = run(
        sys.executable, "-m", "opwright", "info", env={"OPWRIGHT_MAX_ISA": "sse"}, expect=2
    )
    assert "must be portable, avx2," in refused.stderr


def test_the_binaries_export_and_need_little():
    extension = Path(opw.__file__).with_name("_native.abi3.so")
    for library, prefix in ((BUILD / "libopwright.so", "opw_"), (extension, "PyInit_")):
        symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split()
        assert symbols
        assert [name for name in symbols if not name.startswith(prefix)] == []
        needed = [
            line for line in run("readelf", "-d", library).stdout.split("\n") if "NEEDED" in line
        ]
        allowed = ("libc.", "libm.", "omp.", "libpthread.", "ld-linux")
        assert [line for line in needed if not any(name in line for name in allowed)] == []
