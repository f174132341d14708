"""Each mistake in a declaration is refused with its file and line."""

import pytest

from codegen.__main__ import main

GOOD = """\
doc: A family.
ops:
  route:
    doc: Routes.
    inputs:
      x: {dtype: [float32, float16], shape: [t, h], doc: Tokens.}
      weight: {dtype: like x, shape: [h], doc: Weights.}
      ids: {dtype: int64, shape: [t], doc: Experts.}
    attrs:
      count: {type: int, default: 1, min: 1, doc: Experts.}
      mode: {type: string, choices: [all, one], default: all, doc: Sharing.}
    outputs:
      out: {dtype: like x, shape: [t, count], doc: Scores.}
    data_type: x
    cost: {operations: t * h}
    bench: {params: [t, h], cases: [4 4]}
    legacy:
      op: router
      inputs: {ids: GateIdx}
    backward:
      op: route_grad
      doc: Gradients.
      inputs: [x, weight, out_grad]
      attrs: [count]
      outputs: [x_grad, weight_grad]
      data_type: out_grad
      bench: {params: [t, h], cases: [8 8]}
"""

# (what is replaced, by what, the line of the mistake, words of the message)
MISTAKES = [
    ("data_type: x", "data_type: dtype", 14, "expected x, weight or ids"),
    ("data_type: x", "data_type: count", 14, "not a required input or a dtype attribute"),
    ("{ids: GateIdx}", "{ids: ids}", 19, "mapped to itself"),
    ("op: router", "op: route", 18, "mapped to itself"),
    ("{ids: GateIdx}", "{count: N}", 19, "filed under `inputs` but belongs under `attrs`"),
    ("{ids: GateIdx}", "{idx: GateIdx}", 19, "not one of the op's inputs"),
    ("{ids: GateIdx}", "{ids: A, x: A}", 19, "duplicate `A`"),
    ("{ids: GateIdx}", "{ids: x}", 19, "already means `x`"),
    ("op: router", "op: route_grad", 21, "duplicate op `route_grad`; the first is at"),
    ("      ids:", "      x:", 8, "duplicate `x`; the first is at src/ops/demo/ops.yaml:6"),
    ("      ids:", "      mode:", 8, "duplicate `mode`"),
    ("      ids:", "      double:", 8, "reserved"),
    ("[all, one]", "[all, all]", 11, "duplicate `all`"),
    ("default: 1,", "default: 1.5,", 10, "expected an integer"),
    ("default: 1,", "default: '1',", 10, "got the string"),
    ("default: 1,", "default: 0,", 10, "outside"),
    ("default: 1,", "default: 1, none: 1,", 10, "takes the place of `default`"),
    ("default: 1,", "default: 1, pair: both,", 10, "needs two attributes"),
    (
        "    outputs:\n      out: {dtype: like x, shape: [t, count], doc: Scores.}\n",
        "",
        4,
        "no required input is `in_place`",
    ),
    ("default: 1,", "pair: both,", 10, "needs a default"),
    ("doc: Scores.", "when: mode, doc: Scores.", 13, "duplicate `mode`"),
    ("doc: Scores.", "updates: x, doc: Scores.", 13, "an input of the same dtype and shape"),
    ("default: all", "default: channel", 11, "expected all or one"),
    ("type: int,", "type: long,", 10, "not an attribute type"),
    ("int64", "int63", 8, "not a dtype"),
    ("like x, shape: [h]", "like y, shape: [h]", 7, "`y` is not an earlier required input"),
    ("doc: Tokens.", "optinal: true, doc: Tokens.", 6, "`optinal` is not a field"),
    (", doc: Tokens.", "", 6, "`doc` is missing"),
    ("[t, count]", "[t, e]", 13, "no required input gives `e`"),
    ("[t, count]", "[t, ...]", 13, "must come first"),
    ("shape: [h], ", "", 7, "has no `shape`"),
    ("t * h", "t * n", 15, "cannot count with `n`"),
    ("[t, h], cases: [4", "[t, n], cases: [4", 16, "not a size or layout"),
    ("op: route_grad", "op: route_back", 21, "must be called `route_grad`"),
    ("[x, weight, out_grad]", "[x, bias, out_grad]", 23, "`bias` is not a tensor of the forward"),
    ("[x, weight, out_grad]", "[weight, x, out_grad]", 23, "`x` must come before `weight`"),
    ("[x, weight, out_grad]", "[x, weight]", 23, "expected the gradient of an output"),
    ("[x, weight, out_grad]", "[out_grad]", 25, "no required input gives `h`"),
    ("[x_grad, weight_grad]", "[weight_grad, x_grad]", 25, "must come before"),
    ("[x_grad, weight_grad]", "[ids_grad]", 25, "expected x_grad or weight_grad"),
    ("attrs: [count]", "attrs: [size]", 24, "not an attribute of the forward op"),
    ("[x, weight, out_grad]", "[out_grad, x]", 23, "`x` must come before `out_grad`"),
    ("attrs: [count]", "attrs: [count]\n      shape_only: [out_grad]", 25, "not a saved tensor"),
    ("attrs: [count]", "gradient_names: {out: x}", 24, "duplicate `x`"),
    ("min: 1,", "min: 1, max: 0,", 10, "below `min`"),
    ("[all, one]", "[]", 11, "at least one choice"),
    ("doc: Scores.", "may_alias: x, doc: Scores.", 13, "same dtype and shape"),
    ("{ids: GateIdx}", "{ids: threads}", 19, "every by-name call"),
    ("attrs: [count]", "attrs: []", 21, "needs the attribute `count`"),
    ("doc: Weights.", "in_place: true, doc: Weights.", 23, "cannot be saved"),
    ("    data_type: x", "    signature: [count, x]\n    data_type: x", 14, "cannot follow"),
    ("    data_type: x", "    devices: [cpu, npu]\n    data_type: x", 14, "not a device"),
    ("    data_type: x", "    devices: [cuda]\n    data_type: x", 14, "add `cpu`"),
    ("    data_type: x", "    synonyms: {both: [x]}\n    data_type: x", 14, "an optional input"),
    ("    data_type: x", "    synonyms: {ids: []}\n    data_type: x", 14, "duplicate `ids`"),
    ("    data_type: x", "    synonyms: {more: mode}\n    data_type: x", 14, "not a flag"),
    ("    data_type: x", "    flat: {ids: x}\n    data_type: x", 14, "ends like `ids`"),
    ("    data_type: x", "    other_order: [x, ids]\n    data_type: x", 14, "and keyword-only"),
    ("[all, one]", "[all, ALL]", 11, "differ by more than case"),
    ("[all, one]", "[all, one-way]", 11, "must be letters, digits and _"),
    ("    data_type: x", "\tdata_type: x", 14, "not valid YAML"),
]


def declare(root, text, family="demo"):
    path = root / f"src/ops/{family}/ops.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(("old", "new", "line", "words"), MISTAKES, ids=[m[3] for m in MISTAKES])
def test_mistakes(tmp_path, capsys, old, new, line, words):
    assert GOOD.count(old) == 1
    path = declare(tmp_path, GOOD.replace(old, new))
    assert main(["--root", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert message.startswith(f"src/ops/demo/ops.yaml:{line}: ")
    assert words in message
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_an_op_may_not_be_in_two_families(tmp_path, capsys):
    declare(tmp_path, GOOD)
    declare(tmp_path, GOOD, "other")
    assert main(["--root", str(tmp_path)]) == 1
    assert "other/ops.yaml:3: duplicate op `route`" in capsys.readouterr().err


def test_a_family_may_lie_in_several_folders(tmp_path, capsys):
    root = ["--root", str(tmp_path)]
    second = GOOD[: GOOD.index("    legacy:")].replace("route", "sort")
    declare(tmp_path, GOOD, "demo/inner")
    declare(tmp_path, f"family: demo\n{second}", "apart")
    assert main(root) == 1
    assert "the `doc` of the family `demo` belongs in" in capsys.readouterr().err
    second = second.replace("doc: A family.", "family: demo")
    declare(tmp_path, second.replace("all, one", "all, two"), "apart")
    assert main(root) == 1
    assert "`mode` has other choices at src/ops/demo/inner/ops.yaml:11" in capsys.readouterr().err
    declare(tmp_path, second.replace("all, one]", "all, two], enum: order"), "apart")
    assert main(root) == 0
    assert "ow_demo_order mode;" in (tmp_path / "src/generated/demo.h").read_text()
    declare(tmp_path, second, "apart")
    assert main(root) == 0
    header = (tmp_path / "include/opwright/demo.h").read_text()
    assert header.index("opw_route(") < header.index("opw_sort(")


def test_stale_and_orphaned_files_are_found(tmp_path, capsys):
    root = ["--root", str(tmp_path)]
    declare(tmp_path, GOOD)
    assert [main([*root, "--check"]), main(root), main([*root, "--check"])] == [1, 0, 0]
    capsys.readouterr()
    declare(tmp_path, GOOD[: GOOD.index("    backward:")])
    assert main([*root, "--check"]) == 1
    assert "docs/ops/route_grad.md is stale" in capsys.readouterr().err
    assert main(root) == 0
    assert not (tmp_path / "docs/ops/route_grad.md").exists()


def test_the_projects_generated_files_are_current():
    assert main(["--check"]) == 0
