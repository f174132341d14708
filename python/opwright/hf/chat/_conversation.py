"""The messages of a conversation, as the tokens of the model's chat template."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, NamedTuple

from opwright.hf.chat._writer import shared_start
from opwright.hf.checkpoint._pretrained import blaming

_Message = tuple[str, str]  # a role and its text
_MARK = "opwright"


class Prompt(NamedTuple):
    ids: list[int]
    settled: int  # how many of them come before the opening of the answer
    forgotten: int = 0  # how many of the oldest exchanges it leaves out


class Conversation:
    """The whole is rendered for each turn, since templates may rewrite earlier ones."""

    def __init__(self, tokenizer: Any, system: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._opening = [("system", system)] if system else []
        self._exchanges: list[tuple[str, str]] = []
        # Templates for images loop over the parts of a message, and would drop a plain string.
        self._has_parts = False
        self._has_parts = _MARK not in self._text([("user", _MARK)], opens_answer=True)
        if system and _MARK not in self._text([("system", _MARK), ("user", "?")], True):
            raise ValueError("its chat template has no place for --system")

    def clear(self) -> None:
        self._exchanges.clear()

    def add(self, prompt: Prompt, question: str, answer: str) -> None:
        self._exchanges = [*self._exchanges[prompt.forgotten :], (question, answer)]

    def prompt(self, question: str, room: int | None = None) -> Prompt:
        """One that exceeds `room` tokens leaves out old exchanges, until it takes half of that or
        has none. All that follows them must be read again, which thus happens seldom."""
        prompt = self._without(0, question)
        if room is None or len(prompt.ids) <= room:
            return prompt

        def fits(forgotten: int) -> bool:
            return len(self._without(forgotten, question).ids) <= room // 2

        return self._without(bisect_left(range(len(self._exchanges)), True, key=fits), question)

    def _without(self, forgotten: int, question: str) -> Prompt:
        messages = [*self._opening]
        for asked, answer in self._exchanges[forgotten:]:
            messages += ("user", asked), ("assistant", answer)
        messages.append(("user", question))
        texts = [self._text(messages, opens_answer) for opens_answer in (True, False)]
        ids, closed = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        return Prompt(ids, shared_start(ids, closed), forgotten)

    def _text(self, messages: list[_Message], opens_answer: bool) -> str:
        turns = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}
            for role, text in messages
        ]
        with blaming("its chat template"):
            render = self._tokenizer.apply_chat_template
            return str(render(turns, add_generation_prompt=opens_answer, tokenize=False))
