"""The `opwright` command."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
import textwrap
from pathlib import Path

import opwright
from opwright import _native, _schema


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _info(_: argparse.Namespace) -> None:
    model, tier, l1_bytes, l2_bytes = _native.machine()
    print(f"version  {opwright.__version__}")
    print(f"CPU      {model} (L1 {l1_bytes >> 10} KiB, L2 {l2_bytes >> 10} KiB)")
    print(f"tier     {tier}")
    print(f"threads  {opwright.get_num_threads()}")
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
            print(op.signature)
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
        ("Backward", op.backward),
        ("Legacy name", op.legacy_name),
        ("Legacy attributes that are ignored", ", ".join(op.ignored_attrs)),
    ):
        if value:
            print(f"{label}: {value}")


def _quantize(options: argparse.Namespace) -> None:
    if options.smoothing is not None and not options.calibration:
        raise ValueError("--smoothing needs --calibration")
    from opwright.hf._export import export

    summary = export(
        options.model,
        options.out_dir,
        skip=options.skip,
        calibration=options.calibration,
        smoothing=0.5 if options.smoothing is None else options.smoothing,
        force=options.force,
    )
    print(summary)
    print(f"Wrote {options.out_dir}; open it with opwright.hf.load.")


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or the name of a model on the Hugging Face hub")
    add("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    add(
        "--skip",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="modules that stay float (the output head)",
    )
    add("--calibration", type=Path, metavar="FILE", help="text on which SmoothQuant finds outliers")
    add("--smoothing", type=float, metavar="A", help="its strength, from 0 to 1 (0.5)")
    add("--force", action="store_true", help="replace a checkpoint in OUT_DIR")
    parser.set_defaults(run=_quantize)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="opwright", description=str(opwright.__doc__).split("\n")[0]
    )
    parser.add_argument("--version", action="version", version=opwright.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("info", help="the version, CPU, tier and threads").set_defaults(run=_info)
    ops = commands.add_parser("ops", help="list the ops, or describe one")
    ops.add_argument("name", nargs="?", metavar="NAME", help="a current or legacy name")
    ops.set_defaults(run=_ops)
    _add_quantize(commands.add_parser("quantize", help="write a model as a W8A8 checkpoint"))
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError) as error:
        words = str(error).removeprefix("opwright: ").removeprefix("accelerate: ")
        print("opwright:", *map(str.strip, filter(None, words.splitlines())), file=sys.stderr)
        return 2
    return 0
