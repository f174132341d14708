"""The `opwright` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import io
import os
import signal
import sys
import textwrap
from pathlib import Path

import opwright
from opwright import _cli_porting, _native, _schema
from opwright._printable import printable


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


_DTYPE_NAMES = {
    "auto": (),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
}


def _dtype_named(word: str) -> str:
    for name, others in _DTYPE_NAMES.items():
        if word.lower().removeprefix("torch.") in (name, *others):
            return name
    raise ValueError(f"--dtype must be one of {', '.join(_DTYPE_NAMES)}, got {word!r}")


def _scheme_of(options: argparse.Namespace) -> str:
    """Mistakes show at once, and not after a download."""
    scheme: str = options.quantize.lower()
    if scheme not in ("w8a8", "w4a8"):
        raise ValueError(f"--quantize must be w8a8 or w4a8, got {options.quantize!r}")
    if (size := options.group_size) is not None:
        if scheme != "w4a8":
            raise ValueError("--group-size needs --quantize w4a8")
        if size <= 0 or size % 16:
            raise ValueError(f"--group-size must be a positive multiple of 16, got {size}")
    if options.smoothing is not None:
        if scheme != "w8a8":
            raise ValueError("--smoothing is for w8a8; w4a8 does not smooth")
        if not options.calibration:
            raise ValueError("--smoothing needs --calibration")
    return scheme


def _quantize(options: argparse.Namespace) -> None:
    scheme, dtype = _scheme_of(options), _dtype_named(options.dtype)
    from opwright.hf.checkpoint._export import export

    given = {"smoothing": options.smoothing, "group_size": options.group_size}
    lines = export(
        options.model,
        options.out_dir,
        quantize=scheme,
        skip=options.skip,
        quantize_head=options.quantize_head,
        calibration=options.calibration,
        dtype=dtype,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
        force=options.force,
        **{name: value for name, value in given.items() if value is not None},
    )
    for line in [*lines, f"Wrote {options.out_dir}; open it with opwright.hf.load."]:
        print(printable(line, 2000))


_ABOUT_QUANTIZE = """\
Quantizes a Hugging Face model, and writes it in the format of compressed-tensors.
It reads a layer at a time, so the model may be larger than memory."""
_QUANTIZE_EXAMPLES = """\
examples:
  opwright quantize HuggingFaceTB/SmolLM2-1.7B-Instruct smollm2-w8a8
  opwright quantize ./my-model my-model-w4a8 --quantize w4a8 --calibration text.txt

Open the result in Python with opwright.hf.load(OUT_DIR)."""


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description, parser.epilog = _ABOUT_QUANTIZE, _QUANTIZE_EXAMPLES
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or the name of a model on the Hugging Face hub")
    add("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    add(
        "--quantize",
        default="w8a8",
        metavar="SCHEME",
        help="w8a8 for 8-bit weights, or w4a8 for 4-bit ones, which are smaller and generate "
        "faster, but are less accurate (w8a8)",
    )
    add(
        "--group-size",
        type=int,
        metavar="G",
        help="in w4a8, how many weights share a scale: a multiple of 16; smaller is more accurate",
    )
    add(
        "--skip",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="further modules that stay float: by name or its end (down_proj), class or glob",
    )
    add(
        "--quantize-head",
        action=argparse.BooleanOptionalAction,
        help="give the language-model head 8 bits (a decoder's; in w8a8, if it stays accurate)",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="UTF-8 text, a few thousand tokens, that makes the result more accurate; "
        "w8a8 then needs the whole model in memory",
    )
    add("--smoothing", type=float, metavar="A", help="in w8a8, its strength, from 0 to 1 (0.5)")
    add(
        "--dtype",
        default="auto",
        help="of all that stays float: bfloat16 (bf16), float16 (fp16), float32 (fp32), or auto "
        "for what is stored (auto)",
    )
    add("--revision", metavar="REV", help="a branch, tag or commit of a model on the hub")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run the Python code that comes with the model, if it has any",
    )
    add("--force", action="store_true", help="replace the model in OUT_DIR, and keep other files")
    parser.set_defaults(run=_quantize)


def _parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Files and words may also follow options."""
    options, rest = parser.parse_known_args(argv)
    listed = getattr(options, "files", getattr(options, "words", None))
    if rest and (listed is None or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    if listed is not None:
        listed += rest
    return options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opwright", description=str(opwright.__doc__).split("\n")[0]
    )
    parser.add_argument("--version", action="version", version=opwright.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("info", help="the version, CPU, tier, threads and GPUs").set_defaults(
        run=_info
    )
    ops = commands.add_parser("ops", help="list the ops, or describe one")
    ops.add_argument("name", nargs="?", metavar="NAME", help="a current or legacy name")
    ops.set_defaults(run=_ops)
    _add_quantize(commands.add_parser("quantize", help="write a model with 8- or 4-bit weights"))
    commands.add_parser("bench", help="check and time an op beside this machine's ceiling")
    _cli_porting.add_commands(commands.add_parser)
    return parser


def _bench(words: list[str]) -> int:
    """opwright-bench reads its own options. Python would see a signal only after it ends."""
    sys.stdout.flush()
    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGPIPE:
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        return _native.bench(*map(os.fsencode, ["opwright bench", *words]))


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["bench"]:
        return _bench(argv[1:])
    options = _parse(make_parser(), argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (ValueError, OSError, ImportError, MemoryError) as error:
        words = str(error).removeprefix("opwright: ").removeprefix("accelerate: ")
        line = " ".join(map(str.strip, filter(None, words.splitlines()))) or "out of memory"
        print("opwright:", printable(line, 2000), file=sys.stderr)
        return 2
