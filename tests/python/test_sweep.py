"""`opwright sweep` as a porter uses it. test_ports.py shows that its cases tell ports apart."""

import importlib.util
import json
import os
import subprocess
import sys
import unittest
import weakref

import pytest
import torch

import opwright as opw
from dumps import Sample, cli, refused
from opwright.testing import sweep, sweep_cases
from opwright.testing._sweep.case import Words
from support import ROOT

FEW = "dims=3,40", "N=8", "--dtype", "f32"
OP = "multiply_add"
PORTS = """
def right(input, factor=None, addend=None, scale=1):
    print("a port may print")
    return opwright.multiply_add(input, factor, addend, scale=scale)

def off_when_long(**arguments):
    return opwright.multiply_add(**arguments) * (1.5 if len(arguments["input"]) > 20 else 1)

def raises_when_long(**arguments):
    if len(arguments["input"]) > 20:
        raise RuntimeError("<b>|\\x1b[31m @someone")
    return opwright.multiply_add(**arguments)

def short_only(**arguments):
    if len(arguments["input"]) > 20:
        raise NotImplementedError("at most 20 rows")
    return opwright.multiply_add(**arguments)

def nothing(**arguments):
    raise NotImplementedError

def interrupted(**arguments):
    if len(arguments["input"]) > 20:
        raise KeyboardInterrupt
    return opwright.multiply_add(**arguments)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one, with the module `mine`."""
    (tmp_path / "mine.py").write_text("import opwright\n" + PORTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("mine", None)


def swept(*words, expect):
    return json.loads(cli("sweep", *words, "--json", expect=expect).out)


def outcomes(report, run=0):
    return (report if isinstance(report, dict) else json.loads(report.json()))["runs"][run][
        "outcomes"
    ]


def reasons(report, status="FAIL"):
    return {it["reason"] for it in outcomes(report).values() if it["status"] == status}


def quick(op, port, words="", **options):
    """Few cases: one dtype, one layout, and the sizes that are listed."""
    options = {"dtype": "f32", "layout": "contiguous", "timing": False, "save": None} | options
    return sweep(op, [port], words, **options)


# ---- The suite ----


def test_the_default_suite_covers_dtypes_layouts_options_sizes_and_edges():
    names = [str(case) for case in sweep_cases("rmsnorm")]
    assert names == [str(case) for case in sweep_cases("rmsnorm")]
    assert len(set(names)) == len(names)
    words = {word for name in names for word in name.split()}
    assert words >= {"bfloat16", "float16", "sliced", "transposed", "weight=none", "D=1"}
    assert "return_sum=true" in words


def test_a_port_without_options_meets_mixed_cases():
    mixed = [it._case for it in sweep_cases("rmsnorm") if it._case.group == "mixed"]
    assert sum({w.partition("=")[0] for w in it.words} <= {"dims", "D"} for it in mixed) >= 8


def test_the_users_words_hold_in_every_case():
    seen = []

    def port(input, weight=None, **rest):
        seen.append((input.shape[-1], input.dtype, weight is None, input.stride(-2)))
        return opw.rmsnorm(input, weight, **rest)

    assert sweep(
        "rmsnorm",
        [port],
        "D=24,40 weight=none",
        dtype=torch.bfloat16,
        layout="sliced",
        timing=False,
    )
    assert set(seen) == {(D, torch.bfloat16, True, D + 16) for D in (24, 40)}


def test_bare_numbers_hold_in_every_case_even_if_they_are_equal():
    for case in sweep_cases("quant_matmul", "8 8 8 0 0", dtype="f32"):
        assert {"m=8", "n=8", "k=8"} <= set(str(case).split())


def test_a_scenario_of_the_user_holds_in_every_case():
    cases = sweep_cases("compressor", "c4a S=9 H=8 D=8", dtype="f32")
    words = {word.partition("=")[0] for case in cases for word in str(case).split()}
    assert "paged" in words
    assert not words & {"C4Li", "C128A", "coff", "B"}


def test_large_sizes_keep_their_layouts_and_options(monkeypatch):
    monkeypatch.setattr("opwright.testing._sweep.suite._MOST_BYTES", 64)
    words = {it for case in sweep_cases("rmsnorm", "dims=9 D=32") for it in str(case).split()}
    assert words >= {"sliced", "transposed", "weight=none"}


def test_no_case_takes_the_name_of_a_listed_one(folder):
    names = cli("sweep", OP, *FEW, "addend=none", "--no-edges", "--list").out.splitlines()
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("text", ["S=64,128 H=2", "S = 64, 128, H=2", "H=2;S=64 ,128,"])
def test_lists_are_read_as_people_type_them(text):
    assert Words.of(text) == Words(("H=2",), {"S": ["64", "128"]})


def test_commas_within_brackets_make_no_list():
    words = "x=[2,3]", "dt_limit=(0, 0.5)", "cu_seqlens={0,4}"
    assert Words.of(words) == Words(words, {})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((OP,), "--port"),
        (("no_op", "--port", "mine:right"), "no op is called"),
        (("rms_norm", "--port", "mine:right"), "perhaps rmsnorm"),
        ((OP, "--port", "mine"), "MODULE:FUNCTION"),
        ((OP, "--port", "yours:right"), "No module named 'yours'"),
        ((OP, "--port", "mine:left"), "has no attribute 'left'"),
        ((OP, "Q=3", "--port", "mine:right"), "nothing called `Q`"),
        ((OP, "N=3,x", "--port", "mine:right"), "`N` must be a whole number"),
        ((OP, "N=3", "4", "--port", "mine:right"), "by commas"),
        ((OP, "3,4", "--port", "mine:right"), "a list needs the name"),
        ((OP, "--port", "other/mine.py:right"), "no such file"),
        ((OP, "--dtype", "int8", "--port", "mine:right"), "the dtype must be one of"),
        ((OP, "--layout", "odd", "--port", "mine:right"), "the layout must be one of"),
        ((OP, "--device", "abacus", "--port", "mine:right"), "cannot use the device"),
        ((OP, "--peak", "989", "--port", "mine:right"), "such as 989TOP/s"),
        ((OP, "--port", "mine:right", "-o", "report.pdf"), ".json, .md or .html"),
        ((OP, "--port", "mine:right", "--html", "mine.py"), "give --force"),
        (("--join", "mine.py"), "mine.py: it is no JSON"),
    ],
)
def test_a_mistake_is_named_before_any_case_runs(folder, words, cause):
    assert cause in refused("sweep", *words)


# ---- Verdicts ----


def test_a_right_port_passes_and_is_timed_beside_opwright(folder):
    report = swept(OP, *FEW, "--port", "mine:right", expect=0)
    assert [run["name"] for run in report["runs"]] == ["right", "Opwright"]
    for run in 0, 1:
        outcome = outcomes(report, run)["float32 N=8 dims=40"]
        assert "grad.factor" in [it["name"] for it in outcome["tensors"]]
        forward, training = outcome["timings"]
        assert 0 < forward["bytes"] < training["bytes"]
    assert not (folder / "sweep-failures").exists()


def test_a_failure_is_shrunk_to_a_dump_that_verify_fails(folder):
    report = swept(OP, *FEW, "--port", "mine:off_when_long", expect=1)
    assert outcomes(report)["float32 N=8 dims=3"]["status"] == "pass"
    failed = outcomes(report)["float32 N=8 dims=40"]
    assert failed["timings"] == []
    dump = Sample(folder / failed["shrunk"]["dump"])
    assert dump["in.input"].shape == (21, 1)
    assert dump.failures() == {"out.out"}


def test_a_gross_error_does_not_shrink_into_one_of_rounding():
    def port(**given):
        out = opw.multiply_add(**given).bfloat16()
        return out * 2 if len(out) > 20 else out

    found = outcomes(quick(OP, port, "dims=3,40 N=8"))
    assert "16-bit rounding" in found["float32 N=8 dims=3"]["reason"]
    assert "dims=21" in found["float32 N=8 dims=40"]["shrunk"]["case"]


def test_a_port_that_raises_fails_that_case_and_its_text_stays_text(folder):
    words = "sweep", OP, *FEW, "--port", "mine:raises_when_long", "-o", "r.html", "-o", "r.md"
    shown = cli(*words, expect=1).out
    assert "it raised RuntimeError: <b>|\\x1b[31m @someone (mine.py:" in shown
    assert " pass, " in shown
    assert "<b>" not in (folder / "r.html").read_text()
    assert "`it raised RuntimeError: <b>\\|\\x1b[31m @someone (" in (folder / "r.md").read_text()
    cli(*words, expect=1)  # and it may replace its own reports


def test_unsupported_cases_are_counted_and_shown(folder):
    shown = cli("sweep", OP, *FEW, "--port", "mine:short_only").out
    assert "1 pass, 1 unsupported" in shown
    assert "at most 20 rows" in shown
    assert "NOT JUDGED" in cli("sweep", OP, *FEW, "--port", "mine:nothing", expect=2).out


def test_an_interrupted_sweep_calls_no_port_passed(folder):
    shown = cli("sweep", OP, *FEW, "--port", "mine:interrupted", expect=130).out
    assert ["result", "pass", "pass"] not in map(str.split, shown.splitlines())


def test_an_interrupted_sweep_shows_what_it_has_and_replaces_nothing(folder):
    cli("sweep", OP, *FEW, "--port", "mine:right", "-o", "r.json")
    before = (folder / "r.json").read_bytes()
    done = cli("sweep", OP, *FEW, "--port", "mine:interrupted", "-o", "r.json", expect=130)
    assert "interrupted" in done.err
    assert (folder / "r.json").read_bytes() == before


def test_an_option_that_the_port_does_not_take_is_unsupported():
    report = quick(
        "rmsnorm", lambda input, weight: opw.rmsnorm(input, weight), "D=8,9 residual=none"
    )
    assert report.passed
    assert "it has no parameter `return_sum`" in reasons(report, "unsupported")


def _writes_its_input(input, **rest):
    out = opw.multiply_add(input, **rest)
    input.detach().zero_()
    return out


def _only_right_in_training(input, **rest):
    return opw.multiply_add(input, **rest) + (not input.requires_grad)


def _forgets_a_gradient(input, addend=None, **rest):
    return opw.multiply_add(input, addend=None if addend is None else addend.detach(), **rest)


def _assumes_dense_rows(input, **rest):
    return opw.multiply_add(input.as_strided(input.shape, (input.shape[1], 1)), **rest)


@pytest.mark.parametrize(
    ("port", "reason"),
    [
        (_writes_its_input, "it changed its input `input`"),
        (_only_right_in_training, "out.out: "),
        (_forgets_a_gradient, "grad.addend: "),
        (_assumes_dense_rows, "by NaN or infinity"),
        (lambda **given: opw.multiply_add(**given).T, "must have shape [3, 8], got [8, 3]"),
        (lambda **given: (opw.multiply_add(**given),) * 2, "it returned 2 results"),
        (lambda **given: None, "it returned no `out`"),
        (lambda x, y, z: x, "a port gets its arguments by name: input, factor, addend"),
        (lambda **given: "done", "no array of numbers"),
        (lambda **given: sys.exit(0), "it raised SystemExit"),
        (lambda **given: opw.multiply_add(**given).bfloat16(), "as by one more 16-bit rounding"),
    ],
)
def test_each_kind_of_misbehaviour_is_named(port, reason):
    report = quick(OP, port, "dims=3,4 N=8", layout="sliced")
    assert not report.passed
    assert any(reason in found for found in reasons(report))


def test_a_wrong_shape_fails_the_case_where_the_op_has_open_choices():
    report = quick("moe_gate", lambda **given: [it[1:] for it in opw.moe_gate(**given)], "T=5,6")
    assert all("must have shape" in reason for reason in reasons(report))
    assert not report.passed


def test_a_port_of_a_gradient_op_must_return_each_gradient():
    assert quick("prelu_grad", opw.prelu_grad, "dims=3x4,4x4")
    report = quick("prelu_grad", lambda **given: opw.prelu_grad(**given)[0], "dims=3x4,4x4")
    assert reasons(report) == {"it returned no `alpha_grad`"}


def test_a_port_never_finds_the_answer_of_another_in_fresh_memory():
    freed = []

    def right(**given):
        freed.clear()
        out = opw.multiply_add(**given)
        weakref.finalize(out, freed.append, out.detach().clone())
        return out

    def writes_nothing(input, **rest):  # as `empty` behaves under a caching allocator
        return freed[-1] if freed else torch.zeros_like(input)

    options = {"dtype": "f32", "timing": False, "forward_only": True, "save": None}
    report = sweep(OP, [right, writes_nothing], "dims=3,4", layout="contiguous", **options)
    assert {it["status"] for it in outcomes(report, 1).values()} == {"FAIL"}


def test_a_port_without_autograd_is_judged_forward():
    def port(**given):
        arrays = {k: v.numpy() if torch.is_tensor(v) else v for k, v in given.items()}
        return opw.multiply_add(**arrays)

    report = quick(OP, port, "dims=3,4")
    assert report.passed
    assert "gradients are not judged" in str(report)


def test_a_state_is_read_back_after_the_call():
    def leaves_the_state(conv_state, **rest):
        return opw.causal_conv1d_update(conv_state=conv_state.clone(), **rest)

    assert quick("causal_conv1d_update", opw.causal_conv1d_update, "dim=4,5")
    found = reasons(quick("causal_conv1d_update", leaves_the_state, "dim=4,5"))
    assert {reason.partition(":")[0] for reason in found} == {"out.conv_state"}


def test_ports_get_numpy_arrays_without_torch(folder):
    (folder / "plain.py").write_text(
        "import ctypes, numpy, opwright\n"
        "def port(**given):\n"
        "    assert type(given['input']) is numpy.ndarray\n"
        "    ctypes.CDLL(None).puts(b'from C')\n"
        "    return opwright.multiply_add(**given)\n"
    )
    code = (
        "import sys; sys.modules['torch'] = None; from opwright._cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "sweep", OP, *FEW, "--port", "plain:port"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "from C" in done.stderr
    assert "from C" not in done.stdout


def test_cases_serve_as_parameters_of_pytest():
    short, long = sweep_cases(OP, "dims=3,40", dtype="bf16")[:2]
    assert str(long) == "bfloat16 dims=40"

    def port(input, **rest):
        if len(input) > 20:
            raise NotImplementedError("too long")
        return -opw.multiply_add(input, **rest)

    long.check(opw.multiply_add)
    with pytest.raises(unittest.SkipTest, match="too long"):
        long.check(port)
    with pytest.raises(AssertionError, match="Worst positions"):
        short.check(port)


# ---- Two ports, two machines ----


def test_sweeps_of_two_machines_join_with_their_shares(folder):
    cli("sweep", OP, *FEW, "--port", "mine:right", "--peak", "2 GFLOP/s", "-o", "a.json")
    printed = cli("sweep", OP, *FEW, "--port", "mine:off_when_long", "--json", expect=1).out
    (folder / "b.json").write_text(printed, "utf-16")  # as PowerShell redirects it
    words = "--join", "GPU=a.json", "NPU=b.json", "--bandwidth", "NPU=1GiB/s"
    report = swept(*words, "-o", "both.html", expect=1)
    assert [(it["name"], it["peak"], it["bandwidth"]) for it in report["runs"]] == [
        ("GPU", 2e9, None),
        ("NPU", None, 2**30),
    ]
    timing = outcomes(report, 1)["float32 N=8 dims=3"]["timings"][0]
    assert (
        f"{100 * timing['bytes'] / timing['seconds'] / 2**30:.3g}%"
        in cli("sweep", *words, expect=1).out
    )
    assert (folder / "both.html").read_text().count("<polyline") == 4  # two passes of each
    assert "would replace the input" in refused("sweep", *words, "-o", "a.json", "--force")


def test_a_join_says_what_does_not_fit(folder):
    for name, words in {"a": (OP,), "b": (OP, "--seed", "1")}.items():
        cli("sweep", *words, *FEW, "--no-timing", "--port", "mine:right", "-o", f"{name}.json")
    assert "had other inputs" in cli("sweep", "--join", "a.json", "b.json").out
    fewer = "--layout", "contiguous", "--no-timing"
    cli("sweep", OP, *FEW, *fewer, "--port", "mine:right", "-o", "b.json")
    assert " not run" in cli("sweep", "--join", "a.json", "b.json").out
    text = (folder / "a.json").read_text()
    (folder / "b.json").write_text(text.replace(f'"op": "{OP}"', '"op": "prelu"'))
    assert "cannot join" in refused("sweep", "--join", "a.json", "b.json")
    (folder / "b.json").write_text(text.replace('"status": "pass"', '"status": 1', 1))
    assert "`status` is missing or damaged" in refused("sweep", "--join", "a.json", "b.json")


def test_a_second_port_takes_opwrights_place_and_must_pass_too(folder):
    report = swept(OP, *FEW, "--port", "mine:right", "--port", "mine:off_when_long", expect=1)
    assert [run["name"] for run in report["runs"]] == ["right", "off_when_long"]


def test_files_of_one_name_in_two_folders_are_two_ports(folder):
    (folder / "new").mkdir()
    (folder / "new/mine.py").write_text("def right(input, **rest): return input")
    ports = "--port", "mine:right", "--port", "new/mine.py:right", "--port", "mine:right"
    report = swept(OP, *FEW, "--no-timing", *ports, expect=1)
    found = [outcomes(report, run)["float32 N=8 dims=3"]["status"] for run in range(3)]
    assert found == ["pass", "FAIL", "pass"]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_triton_example_passes_in_the_interpreter(tmp_path):
    port = f"{ROOT}/examples/triton_rmsnorm.py:rmsnorm"
    words = "rmsnorm", "dims=2", "D=5,70", "residual=none", "--dtype", "f32", "--no-timing"
    command = [sys.executable, "-m", "opwright", "sweep", *words, "--port", port]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "grad.weight" in done.stdout
