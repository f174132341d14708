"""Follows docs/adding-an-op.md in a scratch copy, together with the ops of fixture_family/."""

import re
import shutil
import sys

import pytest

from support import ROOT, run, run_python

BUILD = "build/release"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    copy = tmp_path_factory.mktemp("project")
    for folder in ("cmake", "codegen", "examples", "include", "python", "src", "tests", "tools"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    shutil.copytree(ROOT / "tests/python/fixture_family", copy / "src/ops/fixture_family")
    guide = (ROOT / "docs/adding-an-op.md").read_text()
    for text, path in re.findall(r"```\w+\n((?:#|/\*) (\S+).*?)```", guide, re.DOTALL):
        (copy / path).parent.mkdir(exist_ok=True)
        (copy / path).write_text(text)
    with (copy / "tests/python/samples.py").open("a") as samples:
        samples.write(re.search(r"```python\n(def square.*?)```", guide, re.DOTALL)[1])

    run(sys.executable, "-m", "codegen", cwd=copy)
    options = {
        "OPWRIGHT_PYTHON": "ON",
        "OPWRIGHT_TESTS": "ON",
        "OPWRIGHT_WERROR": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    run("cmake", "-S", copy, "-B", copy / BUILD, *(f"-D{k}={v}" for k, v in options.items()))
    targets = "_native", "opwright", "opwright-bench", "example-square", "test_registry"
    cached = {"CCACHE_BASEDIR": str(copy)}  # so that ccache, if it is in use, knows the objects
    run("cmake", "--build", copy / BUILD, "--parallel", 2, "--target", *targets, env=cached)
    shutil.copy(copy / BUILD / "python/extension/_native.abi3.so", copy / "python/opwright")
    return copy


def python_in(project, code):
    run_python(code, env={"PYTHONPATH": str(project / "python")})


def test_the_example_works_from_c_and_python(project):
    run(project / BUILD / "example-square")
    assert "square_grad: 40 cases" in run(project / BUILD / "test_registry").stdout
    assert "Compare success." in run(project / BUILD / "opwright-bench", "square", "3x5").stdout
    assert (project / "docs/ops/square.md").exists()
    python_in(
        project,
        (project / "examples/square.py").read_text()
        + "torch.library.opcheck(torch.ops.opwright.square.default, (x, 2.0))",
    )


def test_the_example_passes_the_tests_that_every_op_gets(project):
    files = "tests/python/test_torch.py", "tests/python/test_verify.py"
    environment = {"PYTHONPATH": str(project / "python")}
    run(sys.executable, "-m", "pytest", "-k", "square", *files, cwd=project, env=environment)


@pytest.mark.skipif(not shutil.which("clang-tidy"), reason="clang-tidy is not installed")
def test_the_added_files_pass_clang_tidy(project):
    shutil.copy(ROOT / ".clang-tidy", project)
    added = "src/ops/fixture_family/ops.c", "src/ops/toy/plan.c", "src/ops/toy/reference.c"
    run("clang-tidy", "-p", BUILD, *added, cwd=project)


@pytest.mark.parametrize("size", [10, 9_000_000])
def test_the_bench_tool_exits_1_on_a_mismatch(project, size):
    done = run(project / BUILD / "opwright-bench", "grow", size, "wrong=true", expect=1)
    assert "Compare failed. Error count: " in done.stdout
    assert "got nan" in done.stderr


def test_a_program_built_before_an_op_grew_still_runs(project, tmp_path):
    """`late` came after the first release of `tally`. Its bytes are set, but past the old size."""
    for folder in ("codegen", "include", "src/ops/fixture_family"):
        shutil.copytree(project / folder, tmp_path / folder)
    declaration = tmp_path / "src/ops/fixture_family/ops.yaml"
    declaration.write_text(re.sub(r" +late: .*\n|, late(?=\])", "", declaration.read_text()))
    run(sys.executable, "-m", "codegen", cwd=tmp_path)
    program = """
        #include <opwright/fixture_family.h>
        int main(void) {
            int32_t count = 0, rows[2];
            const opw_tensor counts = opw_dense_tensor(&count, OPW_INT32, 1, (int64_t[]){1});
            const opw_tensor out = opw_dense_tensor(rows, OPW_INT32, 2, (int64_t[]){2, 1});
            struct { opw_tally_args args; int64_t beyond; } old = {opw_tally_defaults(), 1};
            old.args.counts = &counts, old.args.out = &out, old.args.width = 1, old.args.step = 5;
            if (opw_tally(&old.args) != OPW_OK || count != 5)
                return 1;
            old.args.size += sizeof old.beyond;
            return opw_tally(&old.args) != OPW_OK || count != 15;
        }"""
    run(
        "cc",
        "-xc",
        "-",
        "-Iinclude",
        "-L",
        project / BUILD,
        "-lopwright",
        input=program,
        cwd=tmp_path,
    )
    run(tmp_path / "a.out", env={"LD_LIBRARY_PATH": str(project / BUILD)})


def test_mutation_intermediates_and_inferred_shapes_reach_python(project):
    header = (project / "include/opwright/fixture_family.h").read_text()
    assert header.index("int64_t step;") < header.index("bool late;")
    python_in(
        project,
        """
        import pytest, torch, opwright as opw
        counts = torch.zeros(5, dtype=torch.int32)
        assert opw.call("count_up", counts=counts, width=2, Step=3).tolist() == [[3, 3]] * 4
        assert counts.tolist() == [3] * 5 and counts._version > 0
        with pytest.raises(ValueError, match="`width` must be at most 99, got 100"):
            opw.tally(counts, 100)
        torch.library.opcheck(torch.ops.opwright.tally.default, (counts, 2))
        compiled = torch.compile(opw.tally, fullgraph=True, dynamic=True, backend="aot_eager")
        assert compiled(counts[:2], 1, late=True).shape == (3, 1)
        assert counts.tolist() == [5, 5, 3, 3, 3]

        x = torch.randn(4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(opw.grow, x)
        torch.library.opcheck(torch.ops.opwright.grow.default, (x,))
        torch.vmap(opw.grow)(x[None]).sum().backward()
        assert torch.allclose(x.grad, x.exp())
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.functional.hessian(lambda x: opw.grow(x).sum(), x)
        assert not opw.grow(x, return_saved=True)[1].requires_grad
        """,
    )
