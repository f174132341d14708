"""A user's function as the golden: in `assert_matches`, `verify` and `sweep`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dumps import Sample, cli, refused
from opwright.testing import assert_matches, sweep

OWN = """
import torch

def golden(x, w, temperature=1.0):
    return torch.softmax(x @ w.T / temperature, -1)

def make(M=9, N=20, K=6, cool=False):
    return {"x": torch.randn(M, K), "w": torch.randn(N, K), "temperature": 0.5 if cool else 1.0}

def right(x, w, temperature):
    return golden(x.float(), w.float(), temperature).to(x.dtype)

def drops_the_tail(x, w, temperature):
    whole = x.shape[1] // 8 * 8 or x.shape[1]
    return right(x[:, :whole], w[:, :whole], temperature)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("own")
    del sys.modules["own"]


def test_the_golden_runs_in_float64_on_what_its_parameters_name():
    seen = []

    def golden(x, index, scale=1):
        seen.append((x.dtype, index.dtype))
        return x[index].exp() * scale

    x, index = torch.randn(9, 5), torch.tensor([3, 1])
    tensors = {"x": x, "index": index, "out": golden(x, index, 2)}
    assert_matches(tensors, op=golden, attrs={"scale": 2})
    assert seen[1:] == [(torch.float64, torch.int64)]
    tensors["out"][1, 2] *= 1.001
    with pytest.raises(AssertionError, match=r"out +\[1, 2\]"):
        assert_matches(tensors, op=golden, attrs={"scale": 2})
    assert_matches(tensors, op=golden, attrs={"scale": 2}, rtol={"out": 0.01})


def test_a_golden_may_be_written_for_numpy_and_give_several_results():
    def golden(x):
        return x.astype(np.float64).max(axis=1, keepdims=True), x.argmax(axis=1)

    x = np.random.default_rng(0).random((4, 7), np.float32)
    tensors = {"x": x, "out.0": x.max(1, keepdims=True), "out.1": x.argmax(1)}
    assert_matches(tensors, op=golden)
    with pytest.raises(AssertionError, match=r"out\.1"):
        assert_matches(tensors | {"out.1": x.argmin(1)}, op=golden)


def test_gradients_come_from_the_goldens_autograd(own):
    x, w, dout = torch.randn(3, 4).requires_grad_(), torch.randn(5, 4), torch.randn(3, 5)
    (out := own.golden(x, w)).backward(dout)
    tensors = {"x": x, "w": w, "out": out, "dout": dout, "grad.x": x.grad}
    with torch.inference_mode():
        assert_matches(tensors, op=own.golden)
    with pytest.raises(AssertionError, match=r"grad\.x"):
        assert_matches(tensors | {"grad.x": -x.grad}, op=own.golden)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": None}, "`w` is missing"),
        ({"y": torch.ones(1)}, "has no parameter `y`"),
        ({"out": None}, "nothing to judge"),
        ({"out": torch.ones(5, 3)}, r"must have shape \[3, 5\]"),
        ({"w": torch.ones(5, 2)}, r"the golden own:golden failed: RuntimeError.*own\.py:5"),
        ({"grad.x": torch.ones(3, 4)}, "gradients need `dout`"),
    ],
)
def test_what_cannot_be_judged_is_named(own, change, cause):
    tensors = {"x": torch.ones(3, 4), "w": torch.ones(5, 4), "out": torch.full((3, 5), 0.2)}
    with pytest.raises(ValueError, match=cause):
        assert_matches(tensors | change, op=own.golden)


def test_verify_runs_only_code_that_the_command_line_names(own, tmp_path):
    x, w = torch.randn(3, 4).bfloat16(), torch.randn(5, 4).bfloat16()
    metadata = {"op": "own:golden", "golden": "own:golden"}
    save_file({"x": x, "w": w, "out": own.right(x, w, 0.5)}, "dump.safetensors", metadata)
    assert "no op is called" in refused("verify", "dump.safetensors")
    cli("verify", "dump.safetensors", "--golden", "own:golden", expect=1)
    words = "--golden", "own:golden", "--attr", "temperature=0.5", "--against", "dump.safetensors"
    assert "own:golden: PASS" in cli("verify", "dump.safetensors", *words, "--html", "r.html").out


def test_a_sweep_varies_the_sizes_of_the_function_that_makes_inputs(own):
    state = torch.get_rng_state()
    report = sweep(own.golden, own.right, inputs=own.make, dtype="f32,bf16", timing=False)
    assert report.passed, report
    assert {"float32 K=33", "float32 cool=True"} <= json.loads(report.json())["cases"].keys()
    assert "grad.w" in str(report)
    assert torch.equal(state, torch.get_rng_state())


def test_words_set_the_parameters_that_only_the_golden_has():
    def make(n=9):
        return {"x": torch.arange(float(n))}

    def golden(x, limit=100):
        return x.clamp(max=limit)

    options = {"inputs": make, "dtype": "f32", "timing": False, "save": None}
    assert sweep(golden, lambda x, limit: x.clamp(max=limit), "n=8,9 limit=4.5", **options).passed
    assert not sweep(golden, lambda x, limit: x + 0, "n=8,9 limit=4.5", **options).passed


def test_a_failure_of_ones_own_op_is_saved_for_verify(own):
    words = "--golden", "own:golden", "--inputs", "own:make", "--port", "own:drops_the_tail"
    report = json.loads(cli("sweep", *words, "K=8,30", "--dtype", "f32", "--json", expect=1).out)
    shrunk = report["runs"][0]["outcomes"]["float32 K=30"]["shrunk"]
    dump = Sample(Path(shrunk["dump"]))
    assert len(dump["in.x"]) == 1
    assert 8 < dump["in.x"].shape[1] < 16  # one tile and a tail, whose data decide how short
    cli("verify", shrunk["dump"], "--golden", "own:golden", expect=1)


def test_parameters_may_have_the_names_of_a_dumps_prefixes():
    x = np.ones(3, np.float32)
    assert_matches({"grad": x, "dout": x, "out": 2 * x}, op=lambda grad, dout: grad + dout)


def _scaled(x, table):
    return x * table, x.detach().sum(-1)


def _make_with_a_constant(n=2):
    return torch.randn(n, 3, requires_grad=True), torch.randn(n, 3)


def test_a_sweep_judges_the_gradients_that_the_inputs_require():
    options = {"inputs": _make_with_a_constant, "dtype": "f32", "timing": False, "save": None}
    assert sweep(_scaled, lambda x, table: _scaled(x, table.detach()), "n=2,3", **options)
    report = sweep(_scaled, lambda x, table: _scaled(x.detach(), table + 0 * x), "n=2,3", **options)
    assert "grad.x: " in str(report)


def test_shrinking_survives_a_tolerance_for_a_gradient():
    options = {"inputs": _make_with_a_constant, "dtype": "f32", "timing": False, "save": None}
    report = sweep(_scaled, lambda x, table: _scaled(x, -table), atol={"grad.x": 1e-3}, **options)
    assert "fails as small as" in str(report)


def test_a_golden_that_checks_its_inputs_still_gives_a_verdict():
    def golden(p):
        if p.sum() != 1:
            raise ValueError("no probabilities")
        return 2 * p

    p = np.ones(1, np.float32)
    with pytest.raises(AssertionError, match="FAIL"):
        assert_matches({"p": p, "out": 2.001 * p}, op=golden)
