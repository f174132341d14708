"""The files that `opwright case`, `run` and `verify` read and write."""

import contextlib
import html.parser
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy

import opwright as opw
from dumps import Sample, cli, device_dump, refused
from support import run, run_python

COMMAND = [sys.executable, "-m", "opwright"]

# ---- case and run ----


def shapes_of(folder, *words):
    cli("case", *words, "-o", folder / "case.safetensors")
    return {name: list(array.shape) for name, array in Sample(folder / "case.safetensors").items()}


@pytest.mark.parametrize(
    ("words", "name", "shape"),
    [
        ("quant_matmul 3 5 7", "in.b", [7, 5]),
        ("quant_matmul 3 5 7 0 0 0", "out.out", [3, 5]),
        ("quant_matmul a=[3,7] b=[7,5]", "in.b_scale", [5]),
        ("quant_matmul m=0", "out.out", [0, 200]),
        ("quant_linear x=bf16[2,3,7] n=5", "out.out", [2, 3, 5]),
        ("prelu 2x3x4x5 mode=Channel data_format=nhwc", "grad.alpha", [5]),
        ("prelu X=[2,3] --attr mode=element", "in.alpha", [1, 3]),
        ("compressor c4a S=9 H=8", "in.wkv", [1024, 8]),
        ("compressor C128A decode H=8 D=4", "out.state_cache", [5, 128, 8]),
        ("compressor_grad coff=2.0", "in.softmax_score", [2, 13, 8, 32]),
        ("mamba_chunk_scan_combined --seed 3 H=6 dt_limit=(0,0.5)", "grad.D", [6]),
        ("bwd_dadt_fused S=33 chunk_size=16", "in.segsum", [2, 3, 3, 16, 16]),
        ("moe_experts I=8 E=3", "grad.gate_up_proj", [3, 16, 96]),
        ("moe_experts gate_layout=none", "in.gate_up_proj", [5, 48, 96]),
        ("compressor decode C4Li B=8 H=4.0", "out.cmp_kv", [8, 1, 128]),
        ("compressor paged block_size=100", "in.state_cache", [9, 100, 64]),
        ("unpack 5 7", "out.b", [5, 7]),
        ("assign_pos 10x4 E=3", "out.out", [40]),
        ("quant_matmul 3,5;7 # as in a batch file", "in.b", [7, 5]),
        ("compressor S=2*B x=[B, min(S, 9), H]", "in.x", [2, 4, 128]),
    ],
)
def test_a_case_has_the_sizes_that_were_asked_for(tmp_path, words, name, shape):
    assert shapes_of(tmp_path, *words.split())[name] == shape


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mamba3_siso_combined S=64,128", "takes one number"),
        ("mamba3_siso_combined S=64 128", "takes one number"),
        ("quant_matmul 3 5 7 0 1 0", "the layout of `b` must be 0"),
        ("linear input=:[1,70]", "takes no strides"),
    ],
)
def test_words_that_a_case_would_not_honour_are_refused(tmp_path, words, cause):
    assert cause in refused("case", *words.split(), "-o", tmp_path / "case.npz")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("matmul", "no op is called"),
        ("compressor C5A", "C4A"),
        ("compressor Q=3", "nothing called `Q`"),
        ("compressor H=-1", "-1"),
        ("compressor H=H", "`H`"),
        ("quant_matmul 1 2 3 0 0 0 4", "too many"),
        ("quant_matmul 1 2 3 2", "layoutA must be 0"),
        ("prelu 4 5", "expected: prelu dims [device]"),
        ("prelu x=[2", "[2"),
        ("quant_matmul m=[]", "`m` is one number"),
        ("quant_matmul 9999999 9999999 64", "memory"),
        ("quant_matmul --dtype int8", "out_dtype"),
        ("quant_matmul 16x32x64", "`m` is one number"),
        ("mamba3_step R=4", "`R` has no effect"),
        ("compressor C=64 coff=2 D=16", "`D` has no effect"),
        ("moe_permute routes=7", "make `routes` 80"),
        ("prelu --dtype foo", "'foo' is no dtype"),
        ("prelu --seed -1", "seed"),
    ],
)
def test_a_case_that_cannot_be_is_refused(tmp_path, words, cause):
    assert cause in refused("case", *words.split(), "-o", tmp_path / "case.npz")
    assert not os.listdir(tmp_path)


def test_the_seed_decides_the_data(tmp_path):
    def data(seed):
        cli("case", "moe_experts", "--seed", seed, "-o", tmp_path / "case.safetensors")
        return {name: a.tobytes() for name, a in Sample(tmp_path / "case.safetensors").items()}

    first, second = data(1), data(2)
    assert first == data(1)
    assert all(first[name] != second[name] for name in first)


def test_run_needs_only_inputs_and_gives_what_the_op_gives(tmp_path):
    x, weight = np.random.randn(3, 8).astype(np.float32), np.ones(8, np.float32)
    np.savez(tmp_path / "in.npz", x=x, weight=weight, eps=0.5)
    words = "run", tmp_path / "in.npz", "--op", "rmsnorm_gated", "-o", tmp_path / "out.safetensors"
    cli(*words)
    dump = Sample(tmp_path / "out.safetensors")
    assert dump["out.out"].tobytes() == opw.rmsnorm_gated(x, weight, eps=0.5).tobytes()
    assert json.loads(dump.metadata["attrs"])["eps"] == 0.5
    cli(*words, "--reference")
    exact = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 0.5)
    np.testing.assert_allclose(Sample(tmp_path / "out.safetensors")["out.out"], exact, rtol=1e-14)


@pytest.mark.parametrize("name", ["case.safetensors", "case.npz", "case/"])
def test_every_format_is_read_back_and_written_whole_or_not_at_all(
    tmp_path, tmp_path_factory, name
):
    target = f"{tmp_path}/{name}"

    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    failed = run(*COMMAND, "case", "prelu", "-o", target, expect=2, preexec_fn=small_disk)
    assert "cannot write" in failed.stderr
    assert not os.listdir(tmp_path)
    cli("case", "compressor", "-o", target)
    run(*COMMAND, "case", "prelu", "-o", target, expect=2, preexec_fn=small_disk)
    cli("run", target, "-o", device := tmp_path_factory.mktemp("run") / "device.npz")
    assert "compressor: PASS" in cli("verify", device).out
    assert "still the golden" in refused("verify", target)
    assert os.listdir(tmp_path) == [name.strip("/")]


# ---- Reading ----


@pytest.mark.parametrize("op", ["prelu", "prelu_grad"])
def test_a_folder_with_legacy_names_and_typed_attributes(tmp_path, op):
    dump = device_dump(tmp_path, "prelu", "2x3x4x5", "mode=channel", "data_format=NHWC")
    (folder := tmp_path / "arrays").mkdir()
    legacy = {"in.x": "X", "in.alpha": "Alpha", "out.out": "Out", "dout.out": "Out@GRAD"}
    for name, old in (legacy | {"grad.x": "X@GRAD", "grad.alpha": "Alpha@GRAD"}).items():
        np.save(folder / old, np.asfortranarray(dump[name]).astype(">f4"))
    attrs = ["--attr", "mode=channel", "--attr", "use_mkldnn=False", "--op", op]
    assert "grad.alpha" in cli("verify", folder, *attrs, "--attr", "data_format=nhwc").out
    assert "alpha" in refused("verify", folder, *attrs)


@pytest.mark.parametrize(
    "attrs",
    [
        '{"dt_softplus": true, "dt_limit": [0.5, null], "chunk_size": 4.0}',
        "{'dt_softplus': True, 'dt_limit': (0.5, inf), 'state_dtype': 'torch.float32'}",
        '\ufeff{"dt_softplus": "TRUE", "dt_min": "5e-1", "dt_max": Infinity}\r\n',
        '{"dt_softplus": 1, "dt_limit": "0.5, inf", "return_final_states": "no"}',
    ],
)
def test_attributes_as_people_store_them(tmp_path, attrs):
    dump = device_dump(tmp_path, "mamba_chunk_scan_combined", "dt_min=0.5", "--forward-only")
    dump.metadata["attrs"] = attrs
    assert dump.passes()
    assert dump.failures("--attr", "dt_softplus=False")


def test_tensors_that_were_widened_are_judged_in_their_own_dtype(tmp_path):
    dump = device_dump(tmp_path, "compressor")
    dump.update({name: array.astype(np.float32) for name, array in dump.items()})
    assert dump.failures()
    assert dump.passes("--dtype", "bf16")
    dump["in.x"][0, 0, 0] = 1.0001
    assert "`x` holds values" in refused("verify", dump.save(), "--dtype", "bf16")


def test_each_input_may_have_been_widened(tmp_path):
    dump = device_dump(tmp_path, "rmsnorm_rope", "--dtype", "weight=f16")
    dump.update({name: array.astype(np.float32) for name, array in dump.items()})
    assert "grad.weight holds 16-bit values" in dump.report(expect=1)["notes"][-1]
    assert dump.passes("--dtype", "x=bf16", "--dtype", "in.weight=half")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"in.wkv": None}, "`in.wkv` is missing"),
        ({"dout.cmp_kv": None}, "`dout.*` is missing"),
        ({"in.ape": None}, "`in.ape` is missing"),
        ({"in.apes": np.ones(1)}, "did you mean `in.ape`"),
        ({"x": np.ones(1)}, "same tensor"),
        ({"in.ape": np.ones((4, 5), np.float32)}, "`ape` must have shape"),
        ({"in.ape": np.ones((4, 32))}, "float32"),
        ({"in.ape": np.ones((4, 32), bool)}, "dtype bool"),
        ({"grad.ape": np.ones((32, 4))}, "`grad.ape` must have shape [4, 32]"),
        ({"grad.ape": np.ones((4, 32), int)}, "must be float32"),
        ({"dout.cmp_kv": np.ones(3)}, "`dout.cmp_kv` must have shape"),
        ({"in.seqused": np.int32([51, 0])}, "seqused"),
        (dict.fromkeys(["out.cmp_kv", "grad.x", "grad.wkv", "grad.wgate", "grad.ape"]), "nothing"),
        ({"op": None}, "--op"),
        ({"attrs": "[4]"}, "JSON object"),
        ({"attrs": '{"coff": 1.5}'}, "whole number"),
        ({"attrs": '{"coff": 1e30}'}, "coff"),
        ({"attrs": '{"ratio": 4}'}, "no attribute `ratio`"),
    ],
)
def test_an_unusable_dump_gets_one_line(tmp_path, change, cause):
    dump = device_dump(tmp_path, "compressor")
    for name, value in change.items():
        place = dump.metadata if name in dump.metadata else dump
        place.pop(name) if value is None else place.update({name: value})
    line = refused("verify", dump.save())
    assert line.startswith(f"opwright: {dump.path}: ")
    assert cause in line


def test_a_missing_result_must_be_excused(tmp_path):
    dump = device_dump(tmp_path, "dacs_segsum")
    del dump["out.segsum"]
    assert "`out.segsum` is missing" in refused("verify", dump.save())
    assert "out.segsum" in dump.report("--ignore", "out.segsum", expect=0)["notes"][0]
    dump = device_dump(tmp_path, "causal_conv1d_fn", "stateful")
    del dump["out.final_states"]
    assert "`out.final_states` is missing" in refused("verify", dump.save())


@pytest.mark.parametrize("name", ["case.safetensors", "case.npz", "case/"])
def test_a_file_that_is_cut_off_anywhere(tmp_path, name):
    cli("case", "prelu", "4", "-o", f"{tmp_path}/{name}")
    path = tmp_path / name / "in.x.npy" if name.endswith("/") else tmp_path / name
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        assert "cut off" in refused("verify", tmp_path / name)


def test_pickles_are_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.savez(tmp_path / "dump.npz", attrs=np.array([Trap()], object))
    assert "pickle" in refused("verify", tmp_path / "dump.npz", "--op", "prelu")
    assert not (tmp_path / "sprung").exists()


def test_sizes_are_checked_before_memory_is_taken(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "lying.npz", "w") as archive,
        archive.open("x.npy", "w") as file,
    ):
        npy.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )
    assert "cut off" in refused("verify", tmp_path / "lying.npz", "--op", "prelu")
    np.savez(tmp_path / "wide.npz", da=np.ones((1, 1, 1), np.float32), chunk_size=2**20)
    words = "run", tmp_path / "wide.npz", "--op", "dacs_segsum", "-o", tmp_path / "out.npz"
    assert "GB of memory" in refused(*words)


def test_the_worst_file_decides_the_status_and_all_are_judged(tmp_path):
    good = device_dump(tmp_path, "prelu")
    bad = Sample(good.save("bad.safetensors"))
    bad["out.out"] += 1
    assert "1 of 2" in cli("verify", bad.save(), good.path, expect=1).out
    result = json.loads(cli("verify", tmp_path / "no", "--json", bad.path, good.path, expect=2).out)
    assert [entry["passed"] for entry in result["files"]] == [False, False, True]
    assert "empty" in refused("verify", good.path, "--against", "")
    for path, status, word in (good.path, 0, "PASS"), (tmp_path / "no", 2, "UNUSABLE"):
        cli("verify", path, "--html", tmp_path / "page.html", expect=status)
        assert word in (tmp_path / "page.html").read_text()
    assert "would replace" in refused("verify", "--html", bad.path, good.path)


# ---- Output ----


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_text_from_a_dump_stays_text(tmp_path):
    markup = "<script>x</script><img src=y> `` [a](b) @c |"
    dump = device_dump(tmp_path, "prelu")
    dump.metadata |= {"note": markup + "\n# \x1b[2J\u202e", markup: "1"}
    path, page = dump.save("<b>\x1b.safetensors"), tmp_path / "page.html"
    dump[markup + "\x1b\n"] = dump["in.x"]
    files = path, dump.save("unusable.safetensors")
    outputs = [
        cli("verify", *files, flag, expect=2) for flag in (f"--html={page}", "--markdown", "--json")
    ]
    for text in [page.read_text(), *(done.out + done.err for done in outputs)]:
        assert all(letter.isprintable() or letter == "\n" for letter in text)
    assert markup in Page(page).text
    assert not [tag for tag, attrs in Page(page).tags if tag in ("script", "b") or "src" in attrs]
    lines = [line for line in outputs[1].out.splitlines() if "<script>" in line]
    assert len(lines) == 3
    assert all(line.removeprefix("- ").startswith(("``` ", "`metadata <")) for line in lines)


def test_markdown_tables_keep_their_figures_as_text(tmp_path):
    dump = device_dump(tmp_path, "prelu", "4", "--forward-only")
    dump["in.x"][1], dump["out.out"][1] = 1, 1.2345678
    lines = cli("verify", dump.save(), "--markdown", expect=1).out.splitlines()
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "`out.out`" in line
    ]
    assert rows[0][-2:] == ["1 of 4", "**FAIL**"]
    assert rows[1][:4] == ["`out.out`", "[1]", "1.23456776", "1"]


@pytest.mark.parametrize(("option", "module"), [("--html=a", "jinja2"), ("--markdown", "tabulate")])
def test_a_report_names_the_extra_that_it_needs(tmp_path, option, module):
    code = f"""
        import sys
        sys.modules["{module}"] = None
        from opwright._cli import main
        sys.exit(main(["verify", "a.npz", "{option}"]))
    """
    assert "opwright[verify]" in run_python(code, cwd=tmp_path, expect=2).stderr
    assert not os.listdir(tmp_path)


def test_the_map_shows_where_the_errors_lie(tmp_path):
    dump = device_dump(tmp_path, "prelu", "256x512", "--forward-only")
    dump["out.out"][8:16, 64:128] = np.nan
    cli("verify", dump.save(), "--html", tmp_path / "page.html", expect=1)
    page = Page(tmp_path / "page.html")
    (colour,) = [attrs["fill"] for tag, attrs in page.tags if tag == "rect"][-1:]
    paths = [
        attrs["d"] for tag, attrs in page.tags if tag == "path" and attrs.get("fill") == colour
    ]
    assert paths == ["M16 2H32v1H16zM16 3H32v1H16z"]  # cells of 4 x 4
    assert "[8..15, 64..127]" in page.text


def test_a_long_run_shows_progress_on_a_terminal_and_can_be_interrupted(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    words = ["case", "quant_matmul", "2048", "2048", "32768", "-o", tmp_path / "case.npz"]
    # A background job ignores SIGINT, which a child would inherit. It does not inherit a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*COMMAND, *words], stderr=theirs)
    signal.signal(signal.SIGINT, before)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while b"%|" not in shown:
            shown += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert b"golden" in shown
    assert not os.listdir(tmp_path)
    os.close(ours)


def test_it_works_without_torch_and_npz_needs_numpy_alone(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys({blocked}))
        from opwright._cli import main
        steps = "case {op} -o {name}", "run {name} -o b{name}", "verify b{name}"
        sys.exit(main(steps[0].split()) or main(steps[1].split()) or main(steps[2].split()))
    """
    run_python(code.format(blocked=["torch"], op="compressor", name="a.safetensors"), cwd=tmp_path)
    blocked = ["torch", "safetensors", "ml_dtypes", "tqdm", "jinja2", "tabulate"]
    run_python(code.format(blocked=blocked, op="prelu", name="a.npz"), cwd=tmp_path)
    done = run_python(code.format(blocked=blocked, op="prelu", name="b"), cwd=tmp_path, expect=2)
    assert "opwright[verify]" in done.stderr
