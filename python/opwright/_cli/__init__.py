"""The `opwright` command. A command imports PyTorch only when it runs."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import signal
import sys

import opwright
from opwright import _native
from opwright._cli import chat, describing, eval, generate, porting, quantize
from opwright._cli.parser import Parser
from opwright._cli.terminal import complain


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="opwright", description=str(opwright.__doc__).split("\n")[0])
    parser.add_argument("--version", action="version", version=opwright.__version__)
    add = parser.add_subparsers(title="commands", metavar="COMMAND", required=True).add_parser
    chat.add_options(add("chat", help="talk with a model"))
    generate.add_options(add("generate", help="answer or continue one prompt"))
    eval.add_options(add("eval", help="show what quantizing costs a model"))
    quantize.add_options(add("quantize", help="write a model with 8- or 4-bit weights"))
    describing.add_commands(add)
    add("bench", help="check and time an op beside this machine's ceiling")
    porting.add_commands(add)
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
    options = make_parser().parse_args(argv)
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
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 2
    except (ValueError, ImportError, MemoryError) as error:
        complain(str(error) or "out of memory")
        return 2
