"""The options of the commands for porters. `opwright.testing` is imported only to run one."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path


def _porting(command: str, module: str = "_commands") -> Callable[[argparse.Namespace], int | None]:
    def run(options: argparse.Namespace) -> int | None:
        status: int | None = getattr(
            importlib.import_module(f"opwright.testing.{module}"), command
        )(options)
        return status

    return run


def _add_call_options(parser: argparse.ArgumentParser, dtype_help: str) -> None:
    add = parser.add_argument
    add("--attr", action="append", default=[], metavar="NAME=VALUE", help="an attribute")
    add("--dtype", action="append", default=[], metavar="[INPUT=]DTYPE", help=dtype_help)


def _add_dump_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help="the op, in place of the metadata")
    _add_call_options(parser, "the dtype that the op ran in, if its tensors were stored wider")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="tensors to leave out")


_OUTPUT_HELP = "a safetensors file, an .npz file, or a folder/ of .npy files"
_FORCE_HELP = "replace a file that is no dump, or the .npy files in a folder"


def _add_case(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", nargs="?", metavar="OP")
    add("words", nargs="*", metavar="WORD", help="a scenario such as C4A, a size, or NAME=VALUE")
    add("-o", "--output", metavar="FILE", help=_OUTPUT_HELP)
    add("--force", action="store_true", help=_FORCE_HELP)
    _add_call_options(parser, "the dtype to run in")
    add("--seed", type=int, default=0, help="seeds the data (0)")
    add("--forward-only", action="store_true", help="leave out the gradients")
    add("--no-edges", dest="edges", action="store_false", help="plant no zeros, ties or extremes")
    add("--list", action="store_true", help="show the default sizes and the scenarios")
    parser.set_defaults(run=_porting("case"))


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE")
    add("-o", "--output", required=True, metavar="OUT", help=_OUTPUT_HELP)
    add("--force", action="store_true", help=_FORCE_HELP)
    add("--reference", action="store_true", help="the float64 golden, not the kernels' results")
    _add_dump_options(parser)
    parser.set_defaults(run=_porting("run"))


def _add_tolerances(parser: argparse._ActionsContainer) -> None:
    for term, unit in ("atol", "absolute"), ("rtol", "relative"), ("ulps", "in ULPs"):
        words = f"a term of the tolerance, {unit}; any replaces the default"
        parser.add_argument(
            f"--{term}", action="append", default=[], metavar="[TENSOR=]X", help=words
        )


def _add_formats(parser: argparse._ActionsContainer) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON object")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")


def _add_verify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE")
    _add_dump_options(parser)
    add("--against", metavar="OTHER", help="another device's dump of the same inputs")
    add("--criterion", choices=("elementwise", "three-way"), default="elementwise")
    add("--golden", metavar="MODULE:FUNCTION", help="a function that computes your own op")
    _add_tolerances(parser)
    add("--time", metavar="T", help="the device's time, such as 1.5ms, for GOP/s and GB/s")
    _add_formats(parser)
    add("--html", type=Path, metavar="PAGE", help="also write a page that maps the errors")
    add("--force", action="store_true", help="let the page replace a file that is no report")
    parser.epilog = "Exits with 0 if all pass, 1 on a mismatch and 2 on unusable input."
    parser.set_defaults(run=_porting("verify"))


_ABOUT_SWEEP = """\
Runs a port of an op on many cases, judges it by the float64 golden, and times it.
The port gets the op's Python arguments by keyword. It raises NotImplementedError
for a case that it does not support."""
_SWEEP_EXAMPLES = """\
examples:
  opwright sweep rmsnorm --port my_port:rmsnorm --device cuda -o report.html
  opwright sweep attention Sq=128,512,2048 D=128 --dtype bf16 --port new:attn --port old:attn
  opwright sweep --golden mine:reference --inputs mine:make --port mine:kernel
  opwright sweep --join H100=a.json NPU=b.json --peak H100=989TOP/s -o both.html

Exits with 0 if all cases pass, 1 if one fails and 2 if nothing could be judged."""


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "opwright sweep OP [WORD ...] --port MODULE:FUNCTION [options]"
    parser.description, parser.epilog = _ABOUT_SWEEP, _SWEEP_EXAMPLES
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OP WORD",
        help="the op, then words as for `opwright case`; a value may be a list, as in S=64,128",
    )
    code = "MODULE:FUNCTION"

    def several(group: argparse._ArgumentGroup, option: str, metavar: str, text: str) -> None:
        group.add_argument(option, action="append", default=[], metavar=metavar, help=text)

    ports = parser.add_argument_group("ports; give an option once for all, or once for each")
    several(
        ports, "--port", code, "found from the current folder; one alone is timed beside Opwright"
    )
    several(ports, "--device", "DEVICE", "a device of torch, or numpy (cpu)")
    several(ports, "--name", "NAME", "what the report calls it")
    several(ports, "--peak", "[NAME=]RATE", "the device's arithmetic, such as 989TOP/s")
    several(ports, "--bandwidth", "[NAME=]RATE", "the device's memory, such as 3.35TB/s")

    cases = parser.add_argument_group("cases")
    add = cases.add_argument
    several(cases, "--dtype", "DTYPE,...", "only these")
    several(cases, "--layout", "LAYOUT,...", "only these of contiguous, sliced and transposed")
    several(cases, "--attr", "NAME=VALUE", "the same as that word")
    add("--forward-only", action="store_true", help="leave out the gradients")
    add("--no-edges", dest="edges", action="store_false", help="plant no zeros, ties or extremes")
    add("--no-timing", dest="timing", action="store_false", help="only judge")
    add("--seed", type=int, default=0, help="seeds the data and the mixed cases (0)")
    add("--list", action="store_true", help="show the cases, and run none")
    add("--golden", metavar=code, help="in place of OP: a function that computes your own op")
    add("--inputs", metavar=code, help="for --golden: a function from sizes to its arguments")
    _add_tolerances(cases)

    report = parser.add_argument_group("the report")
    add = report.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also write it as .json, .md or .html",
    )
    add("--html", type=Path, metavar="PAGE", help="also write it as a page")
    _add_formats(report)
    add("--force", action="store_true", help="let it replace a file that is no report")
    add(
        "--save",
        type=Path,
        default="sweep-failures",
        metavar="FOLDER",
        help="for the dumps of failures (%(default)s)",
    )
    add(
        "--join",
        nargs="+",
        action="extend",
        metavar="[NAME=]FILE",
        help="run nothing, but join the JSON of earlier sweeps",
    )
    parser.set_defaults(run=_porting("sweep", "_sweep.command"))


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    _add_case(add_parser("case", help="write seeded inputs with their golden results"))
    _add_run(add_parser("run", help="compute the results for the inputs in a dump"))
    _add_verify(add_parser("verify", help="judge the results and gradients in dumps"))
    _add_sweep(add_parser("sweep", help="judge and time a port on many cases"))
