"""`opwright chat`."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from opwright._cli import models, speaking
from opwright._cli.parser import Parser
from opwright._cli.terminal import complain, remark

if TYPE_CHECKING:
    from opwright.hf.chat._conversation import Conversation

_KEYS = "Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /exit leaves."
_ABOUT = f"""\
Talks with a Hugging Face model that has a chat template, on Opwright's kernels.
{_KEYS}
From a pipe, each line is one message."""
_EXAMPLES = """\
examples:
  opwright chat HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize w4a8
  opwright chat ./my-model-w8a8 --system "Answer in French." --temperature 0.7"""


def add_options(parser: Parser) -> None:
    parser.teach(_ABOUT, _EXAMPLES)
    parser.usage = "%(prog)s MODEL [--quantize SCHEME] [options]"
    speaking.add_options(parser, max_new_tokens=2048)
    parser.set_defaults(run=_chat)


def _chat(options: argparse.Namespace) -> int:
    speaking.settle(options)
    with models.running(options.model):
        from opwright.hf.chat._conversation import Conversation

        named = speaking.find_writer(options)
        tokenizer = named.tokenizer("`opwright chat`")
        if not tokenizer.chat_template:
            raise ValueError(
                f"{named.name} has no chat template; name a model that is tuned for chat, or let "
                "`opwright generate` continue a text"
            )
        conversation = Conversation(tokenizer, options.system)
        speaker = speaking.Speaker(named, tokenizer, options)
        speaker.open(is_chat=True)
        _Chat(conversation, speaker, options.max_new_tokens).run()
    return 0


class _Chat:
    def __init__(self, conversation: Conversation, speaker: speaking.Speaker, most: int) -> None:
        self._conversation, self._speaker = conversation, speaker
        self._is_typed = sys.stdin.isatty()
        # A prompt leaves the answer its tokens, or a quarter of the context if that is less.
        context = speaker.context
        self._room = None if context is None else context - min(most, context // 4)

    def run(self) -> None:
        if self._is_typed:
            _edit_lines()
            remark(_KEYS)
        while True:
            try:
                self._take(self._read())
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                remark("")
                remark(_KEYS)
            except ValueError as error:  # a person can try another message; a script is told
                if not self._is_typed:
                    raise
                complain(str(error))

    def _read(self) -> str:
        if not self._is_typed:
            return input()
        remark("")
        try:
            if sys.stdout.isatty():
                return input("> ")
            print("> ", end="", file=sys.stderr, flush=True)
            return input()
        except EOFError:
            remark("")
            raise

    def _take(self, line: str) -> None:
        command = line.strip().lower()
        if command in ("/exit", "/quit", "/bye"):
            raise EOFError
        if command == "/clear":
            self._conversation.clear()
        elif command in ("/help", "/?"):
            remark(_KEYS)
        elif command:
            self._answer(line)

    def _answer(self, question: str) -> None:
        self._speaker.check(question, "the message")
        prompt = self._conversation.prompt(question, self._room)
        self._speaker.room_after(prompt.ids)
        if count := prompt.forgotten:
            remark(f"[the context is full: the oldest {count} of the exchanges are left out]")
        answer, written = self._speaker.answer(prompt.ids, prompt.settled)
        if answer or not written.is_interrupted:
            self._conversation.add(prompt, question, answer)


def _edit_lines() -> None:
    """Importing readline gives `input` its editing and history."""
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
