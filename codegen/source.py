"""YAML values that remember where they were written."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import yaml


class SchemaError(Exception):
    """A mistake in a declaration; the message starts with its file and line."""


def one_of(names: Iterable[str]) -> str:
    """Spells a list of candidates for a message."""
    *first, last = list(names) or ["(there is none)"]
    return f"{', '.join(first)} or {last}" if first else last


@dataclass(frozen=True)
class Value:
    """A node of a YAML file. Scalars take the type that their field asks for."""

    path: Path
    node: yaml.Node

    @property
    def where(self) -> str:
        return f"{self.path}:{self.node.start_mark.line + 1}"

    def fail(self, message: str) -> NoReturn:
        raise SchemaError(f"{self.where}: {message}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail("expected a single value")
        if not self.node.value.strip():
            self.fail("expected a value, got nothing")
        return str(self.node.value).strip()

    def _unquoted(self, expected: str) -> str:
        text = self.text()
        if getattr(self.node, "style", None):
            self.fail(f"expected {expected}, got the string {text!r}")
        return text

    def integer(self) -> int:
        text = self._unquoted("an integer")
        try:
            number = int(text)
        except ValueError:
            self.fail(f"expected an integer, got {text!r}")
        if abs(number) >= 2**63:
            self.fail(f"{text} does not fit 64 bits")
        return number

    def real(self) -> float:
        text = self._unquoted("a number")
        try:
            number = float(text.replace(".inf", "inf"))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            self.fail(f"expected a number, got {text!r}")
        return number

    def boolean(self) -> bool:
        text = self._unquoted("true or false")
        if text.lower() not in ("true", "false"):
            self.fail(f"expected true or false, got {text!r}")
        return text.lower() == "true"

    def choice(self, allowed: Collection[str], what: str) -> str:
        text = self.text()
        if text not in allowed:
            self.fail(f"`{text}` is not {what}; expected {one_of(allowed)}")
        return text

    def items(self) -> list[Value]:
        if not isinstance(self.node, yaml.SequenceNode):
            self.fail("expected a list")
        return [Value(self.path, item) for item in self.node.value]

    def unique_items(self) -> list[Value]:
        items = self.items()
        _reject_repeats(items)
        return items

    def pairs(self) -> list[tuple[Value, Value]]:
        if not isinstance(self.node, yaml.MappingNode):
            self.fail("expected a mapping")
        pairs = [(Value(self.path, key), Value(self.path, item)) for key, item in self.node.value]
        _reject_repeats([key for key, _ in pairs])
        return pairs

    def fields(self, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Value]:
        known = [*required, *optional]
        fields = {key.choice(known, "a field here"): item for key, item in self.pairs()}
        for name in required:
            if name not in fields:
                self.fail(f"the field `{name}` is missing")
        return fields


def _reject_repeats(values: list[Value]) -> None:
    seen: dict[str, Value] = {}
    for value in values:
        if (first := seen.setdefault(value.text(), value)) is not value:
            value.fail(f"duplicate `{value.text()}`; the first is at {first.where}")


def load(root: Path, path: Path) -> Value:
    """Reads root/path; messages name `path` alone."""
    try:
        node = yaml.compose((root / path).read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SchemaError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SchemaError(f"{path}:1: not UTF-8 text: {str(error).splitlines()[0]}") from None
    if node is None:
        raise SchemaError(f"{path}:1: the file is empty")
    return Value(path, node)
