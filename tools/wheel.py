"""python -m tools.wheel: builds an sdist, and from it a manylinux wheel, into dist/.

manylinux has no OpenMP runtime, so the wheel must bring one. auditwheel would give its copy a new
soname, and torch would then load a second runtime, whose threads spin while ours work. Our copy
stays `libgomp.so.1`, like torch's, so the first to be loaded serves both.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.install import from_conda_forge

DIST = Path("dist")
RUNTIME = "libgomp.so.1"

_GLIBC = "2.28"  # as in torch's wheels
_GCC = "12"  # which the kernels are tuned with
_PYTHON = "3.11"  # the oldest that the wheel is for


class Toolchain(NamedTuple):
    build: tuple[str | Path, ...]  # a command that makes an sdist and a wheel
    environment: dict[str, str]
    platform_tag: str
    runtime: Path
    runtime_licences: list[Path]


def _run(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """Its output, which is shown only if it fails. This Python's scripts are found first."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = (environment or dict(os.environ)) | {"PATH": path}
    output, errors = subprocess.PIPE, subprocess.STDOUT
    run = subprocess.run(command, env=variables, stdout=output, stderr=errors, text=True)
    if run.returncode:
        sys.exit(f"{run.stdout}\nThis failed: {' '.join(map(str, command))}")
    return run.stdout.strip()


def _conda_forge() -> Toolchain:
    """Its runtime is the newest, since libraries that are loaded later must do with it."""
    machine = platform.machine()
    target = "linux-64" if machine == "x86_64" else f"linux-{machine}"
    prefix = from_conda_forge(
        f"manylinux-{_GLIBC}-gcc-{_GCC}-python-{_PYTHON}",
        *(f"gcc_impl_{target} {_GCC}.*", f"sysroot_{target} {_GLIBC}.*", "libgomp"),
        *(f"python {_PYTHON}.*", "python-build", "pip"),
    )
    # The caller's flags, such as -march=native, must not reach a wheel for other machines.
    flags = "CFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH"
    environment = {name: value for name, value in os.environ.items() if name not in flags}
    environment["CC"] = str(prefix / f"bin/{machine}-conda-linux-gnu-gcc")
    environment["CMAKE_ARGS"] = "-DOPWRIGHT_WERROR=ON"  # so that no tier is left out
    return Toolchain(
        (prefix / "bin/python", "-m", "build"),
        environment,
        f"manylinux_{_GLIBC.replace('.', '_')}_{machine}",
        prefix / "lib/libgomp.so",
        [prefix / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"],
    )


def _system() -> Toolchain:
    runtime = Path(_run(os.environ.get("CC", "cc"), f"-print-file-name={RUNTIME}"))
    build = sys.executable, "-m", "build", "--no-isolation"
    return Toolchain(build, dict(os.environ), "auto", runtime, [])


def _build(toolchain: Toolchain, scratch: Path) -> tuple[Path, Path]:
    """The sdist is unpacked in TMPDIR. With the folders of `make package`, ccache knows it."""
    folders = {"TMPDIR": str(scratch), "CCACHE_BASEDIR": str(scratch)}
    options = "--config-setting=build-dir=build/wheel", "--outdir", scratch
    _run(*toolchain.build, *options, environment=toolchain.environment | folders)
    return next(scratch.glob("*.tar.gz")), next(scratch.glob("*.whl"))


def _add_runtime(toolchain: Toolchain, wheel: Path) -> None:
    _run("wheel", "unpack", "--dest", wheel.with_name("unpacked"), wheel)
    (root,) = wheel.with_name("unpacked").iterdir()
    extension, libraries = root / "opwright/_native.abi3.so", root / "opwright/lib"
    if RUNTIME not in _run("patchelf", "--print-needed", extension).split():
        sys.exit("The extension was built without GNU OpenMP, so it cannot share torch's threads")
    libraries.mkdir()
    shutil.copy(toolchain.runtime, libraries / RUNTIME)
    for licence in toolchain.runtime_licences:
        shutil.copy(licence, libraries)
    _run("patchelf", "--set-rpath", "$ORIGIN/lib", extension)
    _run("wheel", "pack", "--dest-dir", wheel.parent, root)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheel", description=__doc__)
    about = "use this system's compiler and glibc; the wheel then suits only systems as new"
    parser.add_argument("--system", action="store_true", help=about)
    toolchain = _system() if parser.parse_args().system else _conda_forge()
    with tempfile.TemporaryDirectory() as folder:
        print("Compiling, which takes some minutes", flush=True)
        sdist, wheel = _build(toolchain, Path(folder))
        _add_runtime(toolchain, wheel)
        # It has nothing left to copy. It checks the symbols, and gives the wheel its tag.
        audited = Path(folder, "audited")
        _run("auditwheel", "repair", "--plat", toolchain.platform_tag, "-w", audited, wheel)
        DIST.mkdir(exist_ok=True)
        for outdated in DIST.glob("opwright-*"):
            outdated.unlink()
        for file in sdist, *audited.iterdir():
            print(f"Wrote {shutil.copy(file, DIST)}")


if __name__ == "__main__":
    main()
