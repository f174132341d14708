import json

import pytest

from opwright._schema import OPS
from support import BUILD, run, run_python

BENCH = BUILD / "opwright-bench"


def results(*arguments, **options):
    report = json.loads(run(BENCH, "--json", *arguments, **options).stdout)
    assert report["success"]
    return report["results"]


def test_the_reference_command_line():
    out = run(BENCH, "quant_matmul", 256, 512, 1024, 0, 1, 0).stdout
    for words in ("tiling", "kernel     int8_blocked_column_major_", " ms", "GOP/s", "ceiling"):
        assert words in out
    assert out.endswith("Compare success.\n")


def test_help_and_list():
    assert "--batch FILE" in run(BENCH, "--help").stdout
    listed = [line for line in run(BENCH, "--list").stdout.splitlines() if line[0] != " "]
    assert [line.split()[0] for line in listed] == [op.name for op in OPS]
    assert "quant_matmul m n k layoutA layoutB" in listed


def test_big_results_are_sampled_and_the_cap_chooses_the_kernel():
    (result,) = results("quant_matmul", 600, 1024, 1024, 1, 0, env={"OPWRIGHT_MAX_ISA": "portable"})
    assert 4 <= result["rows_checked"] < result["rows"] == 600
    assert result["kernel"] == "int8_blocked_row_major_portable"


def test_verbose_lines_replay():
    log = run_python(
        """
        import numpy as np, opwright as opw
        x = np.ones((2, 6, 8), np.float16)[:, ::2]
        packed = opw.pack(np.ones((5, 8), np.int8).T)
        opw.quant_linear(x, packed, np.ones(5, np.float32))
        opw.unpack(packed)
        opw.prelu_grad(x, x[0, 0], x, "NLC", "channel", output_mask=(False, True))
        """,
        env={"OPWRIGHT_VERBOSE": "1"},
    ).stderr
    calls = [line.removeprefix("opwright: ").split(" threads=")[0] for line in log.splitlines()]
    assert len(calls) == 4
    assert [result["call"] for result in results("--batch", "-", input="hello\n" + log)] == calls
    assert len(results("--batch", "-", input=log, env={"OPWRIGHT_MAX_ISA": "portable"})) == 4
    (one,) = results("--threads", 1, "--replay", "12:00 " + log.splitlines()[1])
    assert (one["call"], one["threads"]) == (calls[1], 1)


def test_a_verbose_line_keeps_the_layout_of_low_bit_weights():
    log = run_python(
        """
        import numpy as np, opwright as opw
        codes, scale = np.ones((5, 40), np.uint8), np.ones((5, 3), np.float16)
        packed = opw.pack_groups(codes, scale, kind="e4m3", group_size=16, order=np.arange(40))
        opw.group_linear(np.ones((2, 40), np.float32), packed)
        """,
        env={"OPWRIGHT_VERBOSE": "1"},
    ).stderr.splitlines()[-1]
    (result,) = results("--replay", log)
    assert result["call"].endswith(" packed=e4m3-g16-float16-order")
    assert result["call"] in log


def test_batch_files_as_people_save_them(tmp_path):
    batch = tmp_path / "batch.txt"
    batch.write_bytes(
        b"\xef\xbb\xbf# sizes\r\n\r\npack,8,9,0 # one\r\n\tpack; 8; 9; 0\rpack k=8 n=9"
    )
    calls = [result["call"].split(" packed")[0] for result in results("--batch", batch)]
    assert calls == ["pack b=int8[8,9]"] * 3
    batch.write_text("pack 8 9 0\npack 8 nine 0\n")
    refused = run(BENCH, "--batch", batch, expect=2)
    assert "line 2: pack: n must be a whole number" in refused.stderr
    assert not refused.stdout
    batch.write_text("pack 8 9 0\n", "utf-16")
    assert "UTF-8" in run(BENCH, "--batch", batch, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("matmul 1 1 1", 'opwright-bench: no op is called "matmul"'),
        ("quant_matmul 256 512", "too few numbers; expected: quant_matmul m n k layoutA layoutB"),
        ("quant_matmul 1 1 1 0 0 0 0", "too many"),
        ("quant_matmul -4 1 1 0 0", "negative"),
        ("quant_matmul 1.5 1 1 0 0", 'm must be a whole number of 0 or more, got "1.5"'),
        ("quant_matmul 1 99999999999999999999 1 0 0", "n must be"),
        ("quant_matmul 1 1 1 0 2", "layoutB must be 0"),
        ("quant_matmul 1 1 1 0 0 1", "device must be 0"),
        ("quant_matmul 1 1 131072 0 0", "at most 131071"),
        ("quant_matmul 9999999 9999999 64 0 0", "GB of memory"),
        ("quant_matmul 1 1 1 0 0 out_dtype=int8", "must be float32, bfloat16 or float16"),
        ("quant_matmul 1 1 1 0 0 a=int8[1", "expected a="),
        ("quant_matmul 1 1 1 0 0 c=1", "nothing is called `c`"),
        ("quant_matmul 4 4 4 0 0 a=:[8]", "2 axes but 1 strides"),
        ("quant_matmul 4 4 4 0 0 out=:[0,1]", "overlap"),
        ("quant_matmul 4 4 4 0 0 b=uint8[4,4]", "must be int8"),
        ("pack 4 4 0 k=9", "k is given twice"),
        ("--threads 0", "from 1 to 256"),
        ("--threads", "a value must follow"),
        ("--fast", "no such option"),
        ("--batch no-such-file", "No such file"),
    ],
)
def test_bad_arguments_exit_2(arguments, words):
    assert words in run(BENCH, *arguments.split(), expect=2).stderr
