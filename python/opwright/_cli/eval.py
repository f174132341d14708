"""`opwright eval`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from opwright._cli import models
from opwright._cli.parser import Parser
from opwright._cli.terminal import remark
from opwright._printable import printable

if TYPE_CHECKING:
    from opwright.hf.checkpoint._named import Named

_DEFAULT_SCHEME = "w8a8"
_ABOUT = """\
Shows what quantizing costs: it runs the quantized and the float model on the same text.

  KL          how far the predictions have moved: 0 is not at all, and 0.01 is slight
  top1        how often the likeliest token is still the same
  perplexity  how well each model predicts the text; lower is better
  cosine      for an encoder, how alike the two embeddings of a passage are; 1 is equal

It also gives sizes and speeds, the layers that cost most, and a --skip that helps."""
_EXAMPLES = """\
examples:
  opwright eval HuggingFaceTB/SmolLM2-360M-Instruct --quantize w4a8
  opwright eval sentence-transformers/all-MiniLM-L6-v2 --text queries.txt --json
  opwright eval ./my-model-w4a8 --reference ./my-model"""


def add_options(parser: Parser) -> None:
    parser.teach(_ABOUT, _EXAMPLES)
    parser.usage = "%(prog)s MODEL [--quantize SCHEME] [--text FILE] [--json] [options]"
    add = parser.add_argument
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text like what the model will read (a mix of prose and code that comes with "
        "Opwright)",
    )
    add("--max-tokens", type=int, default=2048, metavar="N", help="how much of it (%(default)s)")
    add("--reference", metavar="FLOAT_MODEL", help="for a quantized MODEL, what it was made from")
    add("--json", action="store_true", help="print one JSON object")
    models.add_options(parser, otherwise=f"{_DEFAULT_SCHEME}, unless MODEL is quantized")
    parser.set_defaults(run=_eval)


def _reference_of(named: Named, options: argparse.Namespace) -> Named | None:
    from opwright.hf.checkpoint._named import Named

    if options.reference is None:
        return None if named.is_quantized else named
    if not named.is_quantized:
        raise ValueError(f"--reference is for a quantized MODEL, and {named.name} is float")
    reference = Named(options.reference, trust_remote_code=options.trust_remote_code)
    if reference.is_quantized:
        raise ValueError(f"--reference must be a float model, and {reference.name} is quantized")
    return reference


def _eval(options: argparse.Namespace) -> None:
    models.settle(options, _DEFAULT_SCHEME)
    models.check_at_least(2, options, "max_tokens")
    with models.running(options.model):
        from opwright.hf import accelerate
        from opwright.hf.evaluation._evaluate import evaluate_on
        from opwright.hf.evaluation._task import check_reads_text, task_for

        named = models.find(options)
        original = _reference_of(named, options)
        check_reads_text(named.model_class)
        tokenizer = named.tokenizer("`opwright eval`")
        text = options.text, options.max_tokens
        task = task_for(named.model_class, named.config, tokenizer, *text)
        options.quantize = (
            named.scheme if named.is_quantized else options.quantize or _DEFAULT_SCHEME
        )
        model, reference = models.open_model(named, options, tokenizer), None
        if original:
            accelerate(reference := original.model(model.dtype))
        result = evaluate_on(task, model, reference, progress=True)
    if result.skip:  # so that it can take the place of the option that was given
        result.skip[:0] = options.skip or []
    if options.json:
        subject = {"model": named.name, "quantize": options.quantize}
        print(json.dumps(subject | dataclasses.asdict(result), indent=2))
    else:
        print("\n".join(printable(line, 2000) for line in str(result).split("\n")))
    if not original:
        remark(f"{named.name} is quantized; to compare it, name its source with --reference")
