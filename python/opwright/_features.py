"""Features that depend on another library's private names, which any release of it may remove."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any


class MissingNameError(ImportError):
    """A feature was used that the installed PyTorch or transformers cannot support."""


class Feature:
    """Is disabled if one of its names is missing. Names are spelled "package.module:attribute"."""

    def __init__(self, title: str, *names: str) -> None:
        self.title = title
        self.reason: str | None = None  # why it is disabled
        for name in names:
            self.needs(name)

    def needs(self, name: str) -> Any:
        """The object of that name. If there is none, a function that raises the reason."""
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            self.disable(name)
            return lambda *_, **__: self.check()

    def needs_in_code(self, function: str, name: str) -> None:
        """For a keyword, global or instance attribute, which only a function's code shows."""
        code = getattr(inspect.unwrap(self.needs(function)), "__code__", None)
        if not code or name not in (*code.co_names, *code.co_varnames, *code.co_consts):
            self.disable(f"{function}'s {name}")

    def disable(self, missing_name: str) -> None:
        name = missing_name.replace(":", ".")
        self.reason = self.reason or (
            f"Opwright has disabled {self.title}, since the installed "
            f"{name.partition('.')[0]} lacks {name}"
        )

    def check(self) -> None:
        if self.reason:
            raise MissingNameError(self.reason)
