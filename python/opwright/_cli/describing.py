"""`opwright info` and `opwright ops`."""

from __future__ import annotations

import argparse
import importlib.metadata
import textwrap
from collections.abc import Callable

import opwright
from opwright import _native, _schema


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> list[str]:
    """Each GPU that ops can run on, or why there is none."""
    found: list[str] = []
    while True:
        try:
            found.append(f"cuda:{len(found)} {_native.gpu_name(len(found))}")
        except ValueError as error:
            return found or [str(error).removeprefix("opwright: ")]


def _info(_: argparse.Namespace) -> None:
    model, tier, l1_bytes, l2_bytes = _native.machine()
    print(f"version  {opwright.__version__}")
    print(f"CPU      {model} (L1 {l1_bytes >> 10} KiB, L2 {l2_bytes >> 10} KiB)")
    print(f"tier     {tier}")
    print(f"threads  {opwright.get_num_threads()}")
    print(f"GPUs     {', '.join(_gpus())}")
    on_cuda = [op.name for op in _schema.OPS if op.runs_on_cuda]
    print(textwrap.fill(f"on CUDA  {', '.join(on_cuda)}", 100, subsequent_indent=" " * 9))
    print(f"numpy    {_installed('numpy')}")
    print(f"torch    {_installed('torch')}")


def _print_params(title: str, params: tuple[_schema.Param, ...], width: int) -> None:
    if params:
        print(f"\n{title}:")
    for param in params:
        text = param.doc
        if param.dtype_like:
            text += f" Dtypes: {', '.join(param.dtypes)}."
        if param.legacy_name:
            text += f" Legacy name: {param.legacy_name}."
        label = f"  {param.name:<{width}}  "
        print(textwrap.fill(text, 100, initial_indent=label, subsequent_indent=" " * len(label)))


def _ops(options: argparse.Namespace) -> None:
    if options.name is None:
        for op in _schema.OPS:
            print(f"{op.signature}  # {op.devices}")
        return
    op = _schema.find(options.name)
    width = max(len(param.name) for param in op.inputs + op.attrs + op.outputs)
    print(f"{op.signature}\n\n{op.doc}")
    _print_params("Inputs", op.inputs, width)
    _print_params("Attributes", op.attrs, width)
    _print_params("Outputs", op.outputs, width)
    print()
    for label, value in (
        ("Family", op.family),
        ("Devices", op.devices),
        ("Backward", op.backward),
        ("Legacy name", op.legacy_name),
        ("Legacy attributes that are ignored", ", ".join(op.ignored_attrs)),
    ):
        if value:
            print(f"{label}: {value}")


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    add_parser("info", help="the version, CPU, tier, threads and GPUs").set_defaults(run=_info)
    ops = add_parser("ops", help="list the ops, or describe one")
    ops.add_argument("name", nargs="?", metavar="NAME", help="a current or legacy name")
    ops.set_defaults(run=_ops)
