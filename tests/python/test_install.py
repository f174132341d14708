"""The installed C library, as its users find it."""

import re

import pytest

import opwright as opw
from support import BUILD, ROOT, run

PROGRAM = """
#include <opwright/opwright.h>

int main(void) {
    float x[] = {-2, 3}, slope = 0.5f;
    const int64_t two = 2, one = 1;
    const opw_tensor data = opw_dense_tensor(x, OPW_FLOAT32, 1, &two);
    const opw_tensor alpha = opw_dense_tensor(&slope, OPW_FLOAT32, 1, &one);
    opw_prelu_args args = opw_prelu_defaults();
    args.x = args.out = &data;
    args.alpha = &alpha;
    return !(opw_prelu(&args) == OPW_OK && x[0] == -1 && x[1] == 3);
}
"""
LANGUAGES = {"C": ("main.c", "cc", "-std=c11"), "CXX": ("main.cpp", "c++", "-std=c++11")}
STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"


@pytest.fixture(scope="module")
def libdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "moved")
    run(prefix / "bin/opwright-bench", "--list")
    return next(prefix.rglob("libopwright.a")).parent


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("is_static", [False, True])
def test_pkg_config(libdir, tmp_path, language, is_static):
    name, *compiler = LANGUAGES[language]
    (tmp_path / name).write_text(PROGRAM)
    found = {"PKG_CONFIG_PATH": str(libdir / "pkgconfig")}
    assert (
        run("pkg-config", "--modversion", "opwright", env=found).stdout.strip() == opw.__version__
    )
    static = ["--static"] * is_static
    flags = run("pkg-config", *static, "--cflags", "--libs", "opwright", env=found).stdout.split()
    run(*compiler, *STRICT, *static, name, *flags, cwd=tmp_path)
    run(tmp_path / "a.out", env={} if is_static else {"LD_LIBRARY_PATH": str(libdir)})


@pytest.mark.parametrize("language", LANGUAGES)
def test_find_package(libdir, tmp_path, language):
    name = LANGUAGES[language][0]
    (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(user {language})
        find_package(opwright 0.1 REQUIRED)
        foreach(library opwright opwright_static)
          add_executable(with_${{library}} {name})
          target_link_libraries(with_${{library}} opwright::${{library}})
        endforeach()
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={libdir.parent}")
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build/with_opwright")
    run(tmp_path / "build/with_opwright_static")


def test_a_compiler_that_lacks_a_tier_drops_it(tmp_path):
    tiers, flag = ["avx512", "avx512_vnni", "avx512_bf16"], "mavx512f"
    if "neon" in opw.isa():
        tiers, flag = ["neon_i8mm"], "i8mm"
    compiler = tmp_path / "old-cc"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *{flag}*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    options = f"-DCMAKE_C_COMPILER={compiler}", "-DCMAKE_BUILD_TYPE=None"
    said = run("cmake", "-S", ROOT, "-B", tmp_path, *options).stderr
    assert re.findall(r"cannot build the (\w+) tier", said) == tiers
    run("cmake", "--build", tmp_path, "--parallel", 2, "--target", "opwright-bench")
    for op in ("quant_matmul", 9, 40, 70, 0, 1), ("quant_linear_grad", 20, 40, 70, 1, "x=bfloat16"):
        report = run(tmp_path / "opwright-bench", *op).stdout
        assert "Compare success." in report
        assert not any(tier in report for tier in tiers)
