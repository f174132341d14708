"""`opwright quantize`."""

from __future__ import annotations

import argparse
from pathlib import Path

from opwright._cli import models
from opwright._cli.parser import Parser
from opwright._printable import printable

_ABOUT = """\
Quantizes a Hugging Face model, and writes it in the format of compressed-tensors.
It reads a layer at a time, so the model may be larger than memory. Only w8a8 with
--calibration needs the whole of it. The last line says what quantizing has cost, as
`opwright eval` would on a short text."""
_EXAMPLES = """\
examples:
  opwright quantize HuggingFaceTB/SmolLM2-1.7B-Instruct smollm2-w8a8
  opwright quantize ./my-model my-model-w4a8 --quantize w4a8 --calibration text.txt

Try the result with `opwright chat OUT_DIR`, and open it in Python with
opwright.hf.load(OUT_DIR)."""


def add_options(parser: Parser) -> None:
    parser.teach(_ABOUT, _EXAMPLES)
    parser.usage = "%(prog)s MODEL OUT_DIR [--quantize SCHEME] [options]"
    models.add_options(parser, "w8a8")
    parser.add_operand("out_dir", "a new or empty folder")
    add = parser.add_argument
    add("--force", action="store_true", help="replace the model in OUT_DIR, and keep other files")
    add("--no-eval", dest="evaluates", action="store_false", help="leave out that last line")
    parser.set_defaults(run=_quantize)


def _quantize(options: argparse.Namespace) -> None:
    models.settle(options)
    with models.running(options.model):
        from opwright.hf.checkpoint._export import export

        lines = export(
            options.model,
            Path(options.out_dir),
            quantize=options.quantize,
            dtype=options.dtype,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            force=options.force,
            evaluates=options.evaluates,
            **models.keywords_of(options),
        )
        for line in lines:
            print(printable(line, 2000), flush=True)
