"""What `generate` and `chat` share: the options of sampling, and streaming one answer."""

from __future__ import annotations

import argparse
import io
import math
import sys
from typing import TYPE_CHECKING, Any

from opwright._cli import models
from opwright._cli.parser import Parser
from opwright._cli.terminal import remark, show

if TYPE_CHECKING:
    from opwright.hf.chat._writer import Written
    from opwright.hf.checkpoint._named import Named

_COLDEST = 1e-6  # below this temperature, logits / T may overflow; the limit is greedy search


def add_options(parser: Parser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="the system prompt (the chat template's own)")
    add(
        "-n",
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help="the most tokens in an answer (%(default)s)",
    )
    add = parser.add_argument_group(
        "sampling; the model's own config has the defaults"
    ).add_argument
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token; 1 is free")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens; 0 for all")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--repetition-penalty", type=float, metavar="R", help="over 1, tokens repeat less")
    add("--seed", type=int, help="makes sampling repeatable")
    models.add_options(parser, otherwise="as it is stored")


def settle(options: argparse.Namespace) -> None:
    models.settle(options)
    models.check_at_least(1, options, "max_new_tokens")
    models.check_at_least(0, options, "top_k")
    temperature, penalty = options.temperature, options.repetition_penalty
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, got {temperature}")
    if options.top_p is not None and not 0 < options.top_p <= 1:
        raise ValueError(f"--top-p must be over 0 and at most 1, got {options.top_p}")
    if penalty is not None and not 0 < penalty < math.inf:
        raise ValueError(f"--repetition-penalty must be over 0, got {penalty}")
    if options.seed is not None and not 0 <= options.seed < 1 << 64:
        raise ValueError(f"--seed must be from 0 to 2^64 - 1, got {options.seed}")
    _check_is_text(options.system or "", "--system")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def _check_is_text(text: str, what: str) -> None:
    """Python gives the bytes that it cannot decode as lone surrogates."""
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise ValueError(f"{what} is not UTF-8 text")


def find_writer(options: argparse.Namespace) -> Named:
    named = models.find(options)
    model_class = named.model_class
    if not model_class.can_generate():
        raise ValueError(
            f"{named.name} is a {model_class.__name__}, which writes no text; "
            "`opwright eval` and `opwright quantize` take it"
        )
    if (main := model_class.main_input_name) != "input_ids":
        raise ValueError(f"{named.name} reads `{main}`, and no text")
    return named


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    """Keywords of `generate`. Any option of sampling turns it on."""
    names = ("temperature", "top_k", "top_p")
    given = {name: value for name in names if (value := vars(options)[name]) is not None}
    settings: dict[str, Any] = given | {"do_sample": True} if given else {}
    if options.temperature is not None and options.temperature < _COLDEST:
        settings = {"do_sample": False}
    if options.repetition_penalty is not None:
        settings["repetition_penalty"] = options.repetition_penalty
    return settings


class Speaker:
    """Making one reads no weights, so that a bad prompt is refused before `open`."""

    def __init__(self, named: Named, tokenizer: Any, options: argparse.Namespace) -> None:
        from opwright.hf.chat._writer import CHARACTERS_PER_TOKEN, context_of

        self._named, self._tokenizer, self._options = named, tokenizer, options
        self.context = context_of(named.config)
        self.most_characters = self.context and self.context * CHARACTERS_PER_TOKEN

    def check(self, text: str, what: str) -> None:
        """Before it is tokenized, which takes about a hundred times its memory."""
        if self.most_characters and len(text) > self.most_characters:
            raise ValueError(
                f"{what} has over {self.most_characters:,} characters, and the model's context "
                f"holds {self.context:,} tokens"
            )
        _check_is_text(text, what)

    def open(self, is_chat: bool) -> None:
        import torch

        from opwright.hf.chat._writer import Writer

        model = models.open_model(self._named, self._options, self._tokenizer)
        ends = model.generation_config.eos_token_id
        ends = list(ends) if isinstance(ends, list | tuple) else [ends]
        # Models that were tuned for chat often keep the generation config of their base.
        ends += [self._tokenizer.eos_token_id] * is_chat
        self._ends = [token for token in dict.fromkeys(ends) if token is not None]
        settings = _sampling(self._options) | {"eos_token_id": self._ends or None}
        if model.generation_config.stop_strings:
            settings["tokenizer"] = self._tokenizer
        self._writer = Writer(model, **settings)
        self._is_chat = is_chat
        if self._options.seed is not None:
            torch.manual_seed(self._options.seed)

    def room_after(self, ids: list[int]) -> int:
        """The most tokens for the answer. An encoder-decoder's is a sequence of its own."""
        if not ids:
            raise ValueError("the prompt has no token that the model knows")
        if self.context is None:
            return int(self._options.max_new_tokens)
        if len(ids) >= self.context:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the model's context holds "
                f"{self.context:,} with the answer"
            )
        used = 1 if self._named.config.is_encoder_decoder else len(ids)
        return int(min(self._options.max_new_tokens, self.context - used))

    def answer(self, ids: list[int], settled: int = 0) -> tuple[str, Written]:
        """Shows the text as it comes, and then the speed."""
        from opwright.hf.chat._detokenizer import Detokenizer

        def take(token: int) -> None:
            if token not in self._ends and (piece := detokenizer.add(token)):
                pieces.append(piece)
                show(piece)

        continues = not self._is_chat and not self._named.config.is_encoder_decoder
        detokenizer = Detokenizer(self._tokenizer, ids if continues else [])
        pieces: list[str] = []
        written = self._writer.write(ids, room := self.room_after(ids), take, settled)
        rest = "" if written.is_interrupted else detokenizer.rest()
        show(f"{rest}\n")
        remark(f"[{'; '.join(self._figures(written, room))}]")
        return "".join([*pieces, rest]), written

    def _figures(self, written: Written, room: int) -> list[str]:
        def rate(count: int, speed: float | None) -> str:
            return f"{count} token{'s' * (count != 1)}" + (
                f", {speed:.1f} tokens/s" if speed else ""
            )

        figures = [
            rate(len(written.tokens), written.speed),
            f"prompt: {rate(written.read, written.prompt_speed)}"
            + f", after {written.cached} in the cache" * bool(written.cached),
        ]
        if written.is_interrupted:
            figures.append("interrupted")
        elif len(written.tokens) == room and written.tokens[-1] not in self._ends:
            is_at_limit = room == self._options.max_new_tokens
            figures.append("cut off by " + ("--max-new-tokens" if is_at_limit else "the context"))
        return figures
