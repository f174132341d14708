"""Helpers for the tests of `opwright case`, `run` and `verify`."""

import contextlib
import io
import json
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - safetensors needs it for bfloat16
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from opwright._cli import main


@dataclass
class Done:
    out: str
    err: str


def cli(*words, expect=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    assert status == expect, out.getvalue() + err.getvalue()
    return Done(out.getvalue(), err.getvalue())


def refused(*words):
    """The one line that says why."""
    (line,) = cli(*words, expect=2).err.splitlines()
    return line


class Sample(dict):
    """A dump to tamper with."""

    def __init__(self, path):
        with safe_open(path, "np") as file:
            super().__init__({key: file.get_tensor(key).copy() for key in file.keys()})  # noqa: SIM118
            self.metadata, self.path = file.metadata(), path

    def save(self, name=None):
        path = self.path.with_name(name or self.path.name)
        save_file({key: np.asarray(a, order="C") for key, a in self.items()}, path, self.metadata)
        return path

    def report(self, *options, expect):
        return json.loads(cli("verify", self.save(), "--json", *options, expect=expect).out)[
            "files"
        ][0]

    def tensors(self, *options, expect):
        return {entry["name"]: entry for entry in self.report(*options, expect=expect)["tensors"]}

    def failures(self, *options):
        return {name for name, it in self.tensors(*options, expect=1).items() if not it["passed"]}

    def passes(self, *options):
        return self.report(*options, expect=0)["passed"]


def device_dump(folder, *words):
    """A case whose results come from the kernels, as a port's would."""
    path = folder / "device.safetensors"
    cli("case", *words, "-o", folder / "inputs.safetensors")
    cli("run", folder / "inputs.safetensors", "-o", path)
    return Sample(path)
