"""argparse, taking words as people type them, and naming a mistake in one line."""

from __future__ import annotations

import argparse
import difflib
import re
from typing import Any, NamedTuple, NoReturn

from opwright._printable import printable

_COMMA = re.compile(r",(?![^\[{]*[\]}])")  # but not one within a pattern's brackets or braces


class _Word(NamedTuple):
    text: str
    option: str | None = None  # the `dest` of the list that took it, or None for an operand
    is_first: bool = False  # of that option's words


class _Note(argparse.Action):
    """Notes operands and the words of lists in the order in which they come."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        words = vars(namespace).setdefault("_words", [])
        if flag:
            words += (_Word(text, self.dest, index == 0) for index, text in enumerate(values))
        else:
            words.append(_Word(values))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._operands: list[argparse.Action] = []
        self.hint_for_stray_words = ""

    def teach(self, about: str, examples: str) -> None:
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.description, self.epilog = about, examples

    def add_operand(self, name: str, help: str) -> None:
        """A word that is required, and that may follow the words of a list."""
        operand = self.add_argument(name, action=_Note, metavar=name.upper(), help=help)
        operand.required = False  # `_sort_words` sees to that
        self._operands.append(operand)

    @staticmethod
    def add_list(group: argparse._ActionsContainer, flag: str, metavar: str, help: str) -> None:
        """An option whose items are parted by spaces or commas. It may be repeated."""
        group.add_argument(flag, nargs="*", action=_Note, metavar=metavar, help=help)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message, 2000)}; see `{self.prog} --help`\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args is not None:
            args = list(map(self._with_dashes, args))
        options, rest = super().parse_known_args(args, namespace)
        # Files and words may also follow options.
        listed = getattr(options, "files", getattr(options, "words", None))
        if rest and (listed is None or any(word.startswith("-") for word in rest)):
            self.error(f"unrecognized arguments: {' '.join(rest)}{self._hint_for(rest[0])}")
        if listed is not None:
            listed += rest
        if self._operands:
            self._sort_words(options, vars(options).pop("_words", []))
        return options, []

    def _hint_for(self, word: str) -> str:
        if not word.startswith("-"):
            return self.hint_for_stray_words and f"; {self.hint_for_stray_words}"
        flag = word.partition("=")[0][:80]
        similar = difflib.get_close_matches(flag, self._option_string_actions, 1, 0.75)
        return f"; perhaps {similar[0]}" if similar else ""

    def _with_dashes(self, word: str) -> str:
        """Those who know the keyword of Python type `--max_new_tokens`."""
        flag, equals, value = word.partition("=")
        dashed = flag.replace("_", "-")
        is_flag = flag.startswith("--") and dashed in self._option_string_actions
        return dashed + equals + value if is_flag else word

    def _sort_words(self, options: argparse.Namespace, words: list[_Word]) -> None:
        """In `--skip a b MODEL`, the list has taken the operand, and gives it back here. It keeps
        its first word, or `MODEL --skip a` would write a folder named `a`."""
        free = [index for index, word in enumerate(words) if not word.option]
        spare = [index for index, word in enumerate(words) if word.option and not word.is_first]
        taken = sorted((free + spare[::-1])[: len(self._operands)])
        if missing := [str(operand.metavar) for operand in self._operands[len(taken) :]]:
            self.error(f"the following arguments are required: {', '.join(missing)}")
        for operand, index in zip(self._operands, taken, strict=True):
            setattr(options, operand.dest, words[index].text)
        for index, word in enumerate(words):
            if word.option and index not in taken:
                items = filter(None, map(str.strip, _COMMA.split(word.text)))
                setattr(options, word.option, [*(getattr(options, word.option) or ()), *items])
