"""What the commands that take a model share: its options, and opening it."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opwright._cli.parser import Parser
from opwright._cli.terminal import complain, remark

if TYPE_CHECKING:
    from opwright.hf.checkpoint._named import Named

_DTYPE_NAMES = {
    "auto": (),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
}
# Each is a keyword of `accelerate` too.
_OF_QUANTIZING = "group_size", "skip", "quantize_head", "calibration", "smoothing"


def add_options(parser: Parser, scheme: str | None = None, otherwise: str | None = None) -> None:
    """`scheme` is the default of `--quantize`, and `otherwise` says what happens without one."""
    parser.add_operand("model", "a folder, or the name of a model on the Hugging Face hub")
    quantizing = parser.add_argument_group("quantizing")
    add = quantizing.add_argument
    add(
        "--quantize",
        default=scheme,
        metavar="SCHEME",
        help="w8a8 for 8-bit weights, or w4a8 for 4-bit ones, which are smaller and generate "
        f"faster, but are less accurate ({scheme or otherwise})",
    )
    add(
        "--group-size",
        type=int,
        metavar="G",
        help="in w4a8, how many weights share a scale: a multiple of 16; smaller is more accurate",
    )
    parser.add_list(
        quantizing,
        "--skip",
        "NAME",
        "further modules that stay float: by name or its end, class or glob, as in "
        "down_proj,lm_head",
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
        help="UTF-8 text, a few thousand tokens, that makes the result more accurate",
    )
    add("--smoothing", type=float, metavar="A", help="in w8a8, its strength, from 0 to 1 (0.5)")

    add = parser.add_argument_group("loading").add_argument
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


def keywords_of(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, for `accelerate`."""
    return {name: value for name in _OF_QUANTIZING if (value := vars(options)[name]) is not None}


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _dtype_named(word: str) -> str:
    for name, others in _DTYPE_NAMES.items():
        if word.lower().removeprefix("torch.") in (name, *others):
            return name
    raise ValueError(f"--dtype must be one of {', '.join(_DTYPE_NAMES)}, got {word!r}")


def settle(options: argparse.Namespace, default: str | None = None) -> None:
    """Gives the options their usual spelling. Mistakes show at once, and not after a download.

    Args:
        default: The scheme that a float model gets without `--quantize`.
    """
    options.dtype = _dtype_named(options.dtype)
    if (typed := options.quantize) is not None:
        options.quantize = typed.lower()
        if options.quantize not in ("w8a8", "w4a8"):
            raise ValueError(f"--quantize must be w8a8 or w4a8, got {typed!r}")
    scheme = options.quantize or default
    if (size := options.group_size) is not None:
        if scheme != "w4a8":
            raise ValueError("--group-size needs --quantize w4a8")
        if size <= 0 or size % 16:
            raise ValueError(f"--group-size must be a positive multiple of 16, got {size}")
    if not scheme and (keywords := keywords_of(options)):
        raise ValueError(f"{_flag(min(keywords))} needs --quantize w8a8 or w4a8")
    if options.smoothing is not None:
        if scheme != "w8a8":
            raise ValueError("--smoothing is for w8a8; w4a8 does not smooth")
        if not options.calibration:
            raise ValueError("--smoothing needs --calibration")


def check_at_least(least: int, options: argparse.Namespace, keyword: str) -> None:
    if (value := vars(options)[keyword]) is not None and value < least:
        raise ValueError(f"{_flag(keyword)} must be at least {least}, got {value}")


@contextmanager
def running(name: str) -> Iterator[None]:
    """Imports PyTorch. Meanwhile a warning is one line, and so is a failure of the model's code."""
    if sys.stderr.isatty():
        remark(f"Loading {name}")
    from opwright.hf.checkpoint._named import blaming_model, without_their_bars

    with ExitStack() as stack, warnings.catch_warnings(), blaming_model(name):
        warnings.showwarning = lambda message, *_, **__: complain(str(message), "warning: ")
        if not sys.stderr.isatty():
            stack.enter_context(without_their_bars())
        yield


def find(options: argparse.Namespace) -> Named:
    """A model that is quantized already may only be asked to be what it is."""
    from opwright.hf.checkpoint._named import Named

    named = Named(options.model, options.revision, options.trust_remote_code)
    flags = list(map(_flag, keywords_of(options)))
    if options.quantize not in (None, named.scheme):
        flags.insert(0, f"--quantize {options.quantize}")
    if named.is_quantized and flags:
        raise ValueError(
            f"{named.name} is quantized already, so {flags[0]} cannot apply; leave that out, or "
            "name the float model"
        )
    return named


def open_model(named: Named, options: argparse.Namespace, tokenizer: Any) -> Any:
    """On Opwright's kernels, and quantized as the options ask."""
    from opwright.hf import accelerate
    from opwright.hf.quantize._calibration import read_text

    keywords = keywords_of(options)
    if options.calibration:
        keywords |= {"calibration": read_text(options.calibration), "tokenizer": tokenizer}
    model = named.model(options.dtype)
    if not named.is_quantized:
        accelerate(model, options.quantize, progress=True, **keywords)
    return model
