"""aclnn's names for the compressor, `opwright bench`, and torch's count of operations."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opwright as opw
import samples
from opwright._schema import OPS
from opwright.testing import assert_matches
from support import run_python

GRADIENTS = "dX", "dWkv", "dWgate", "dApe"


@pytest.fixture
def forward():
    random = np.random.default_rng(0)
    shapes = {"x": (2, 8, 16), "wkv": (8, 16), "wgate": (8, 16), "ape": (4, 8)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(("optional", "out"), [("", ""), ("Optional", "Out")])
def test_by_name_calls_take_the_names_of_aclnn(forward, optional, out):
    start = np.zeros(2, np.int32)
    named = {f"startPos{optional}": start, "cmpRatio": 4, "coff": 2}
    ours = {"start_pos": start, "cmp_ratio": 4, "coff": 2}
    expected = opw.compressor(**forward, **ours, return_saved=True)
    got = opw.call("Compressor", **forward, **named, gradEnabled=True, stateCacheStrideDim0=0)
    np.testing.assert_equal(got, expected)

    dout, score, kv = expected
    del forward["ape"]
    expected = opw.compressor_grad(**forward, d_cmp_kv=dout, softmax_score=score, kv=kv, **ours)
    places = {name + out: np.empty_like(it) for name, it in zip(GRADIENTS, expected, strict=True)}
    opw.call("CompressorGrad", **forward, dCmpKv=dout, softmaxScore=score, kv=kv, **named, **places)
    np.testing.assert_equal(tuple(places.values()), expected)


def test_dumps_take_the_names_of_aclnn(forward):
    dout, score, kv = opw.compressor(**forward, return_saved=True)
    assert_matches(
        forward | {"cmpKvOut": dout, "softmaxScore": score},
        op="Compressor",
        attrs={"cmpRatio": 4, "gradEnabled": True},
    )
    del forward["ape"]
    dump = forward | {"dCmpKv": dout, "softmaxScore": score, "kv": kv}
    dump |= zip(GRADIENTS, opw.call("CompressorGrad", **dump), strict=True)
    assert_matches(dump, op="CompressorGrad")
    with pytest.raises(AssertionError, match=r"grad\.wgate .*FAIL"):
        assert_matches(dump | {"dWgate": dump["dWkv"]}, op="CompressorGrad")


def test_opwright_bench_is_the_tool():
    def bench(*words):
        command = [sys.executable, "-m", "opwright", "bench", *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    done = bench("quant_matmul", "256", "512", "1024", "0", "1", "0")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Compare success.")
    done = bench("Compressor", "8", "16", "x=[1,8,16]", "startPosOptional={-1}")
    assert done.returncode == 2
    assert "`start_pos`" in done.stderr


def counted(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_a_product_counts_as_torchs_own_forward_and_backward():
    x, weight = torch.randn(5, 7, requires_grad=True), torch.randn(3, 7, requires_grad=True)
    for step in (
        lambda linear: linear(x, weight),
        lambda linear: linear(x, weight).sum().backward(),
    ):
        assert counted(step, opw.linear) == counted(step, torch.nn.functional.linear) > 0


@pytest.mark.parametrize("op", [op.name for op in OPS if "pack" not in op.name])
def test_every_op_reports_its_operations(op):
    assert counted(getattr(torch.ops.opwright, op), *samples.of(op)[0]) > 0


def test_the_counter_may_be_imported_after_the_ops():
    run_python("""
        import opwright, sys, torch
        assert "torch.utils.flop_counter" not in sys.modules
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            opwright.linear(torch.ones(5, 7), torch.ones(3, 7))
        assert counter.get_total_flops() == 210
    """)
