"""`opwright generate`."""

from __future__ import annotations

import argparse
import sys

from opwright._cli import models, speaking
from opwright._cli.parser import Parser

_ABOUT = """\
Answers one prompt with a Hugging Face model, on Opwright's kernels. The prompt is put
into the model's chat template; a model without one continues it. The new text goes to
stdout as it is written, and the speed to stderr."""
_EXAMPLES = """\
examples:
  opwright generate HuggingFaceTB/SmolLM2-360M-Instruct --prompt "Why is the sky blue?"
  opwright generate openai-community/gpt2 --quantize w8a8 --temperature 0.8 -p "Once upon"
  opwright generate ./my-model-w4a8 --system "Summarize this." < report.txt"""


def add_options(parser: Parser) -> None:
    parser.teach(_ABOUT, _EXAMPLES)
    parser.usage = "%(prog)s MODEL --prompt TEXT [--max-new-tokens N] [--quantize SCHEME] [options]"
    parser.hint_for_stray_words = "a prompt goes after --prompt, in quotes"
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", help="without it, or as -, it is read from stdin")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    speaking.add_options(parser, max_new_tokens=256)
    parser.set_defaults(run=_generate)


def _prompt_of(given: str | None, speaker: speaking.Speaker) -> str:
    is_piped, most = given in (None, "-"), speaker.most_characters
    text = sys.stdin.read(most + 1 if most else -1) if is_piped else str(given)
    speaker.check(text, "the prompt")
    if not text.strip():
        raise ValueError("the prompt is empty; give --prompt TEXT, or pipe the text in")
    return text.removesuffix("\n") if is_piped else text


def _generate(options: argparse.Namespace) -> int:
    speaking.settle(options)
    if options.prompt is None and (not sys.stdin or sys.stdin.isatty()):
        raise ValueError("give --prompt TEXT, or pipe the text in")
    with models.running(options.model):
        from opwright.hf.chat._conversation import Conversation

        named = speaking.find_writer(options)
        tokenizer = named.tokenizer("`opwright generate`")
        speaker = speaking.Speaker(named, tokenizer, options)
        text = _prompt_of(options.prompt, speaker)
        if is_chat := bool(tokenizer.chat_template) and not options.raw:
            ids = Conversation(tokenizer, options.system).prompt(text).ids
        elif options.system:
            cause = "--raw leaves that out" if options.raw else f"{named.name} has none"
            raise ValueError(f"--system needs a chat template, and {cause}")
        else:
            ids = tokenizer(text, verbose=False).input_ids
        speaker.room_after(ids)
        speaker.open(is_chat)
        _, written = speaker.answer(ids)
    return 130 if written.is_interrupted else 0
