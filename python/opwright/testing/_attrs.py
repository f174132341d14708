"""Parses attributes from the command line and from a dump's metadata, and writes them as JSON."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opwright import _schema
from opwright._schema import Op, Param
from opwright.testing._arrays import dtype_named

Attrs = dict[str, Any]
"""Attributes under their own names, and flags such as return_final_states."""

_BOOLS = dict.fromkeys(("true", "yes", "on", "1", "1.0"), True)
_BOOLS |= dict.fromkeys(("false", "no", "off", "0", "0.0"), False)


def forward_of(op: Op) -> Op:
    return _schema.find(op.name.removesuffix("_grad")) if op.is_gradient else op


def _flags(op: Op) -> list[str]:
    return list(dict.fromkeys(param.when for param in op.outputs if param.when))


def names(op: Op) -> list[str]:
    """Every accepted attribute name. A gradient op accepts those of its forward op."""
    op = forward_of(op)
    own = [name for param in op.attrs for name in (param.name, param.legacy_name, param.pair)]
    return list(dict.fromkeys(filter(None, [*own, *_flags(op), *op.ignored_attrs])))


def from_words(words: Iterable[str]) -> dict[str, str]:
    given = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise ValueError(f"an attribute reads NAME=VALUE, got {word!r}")
        given[name.strip()] = value
    return given


def from_metadata(text: str) -> dict[str, Any]:
    """JSON, or what str() makes of a dict."""
    text = text.strip("\ufeff \t\r\n") or "{}"
    for parse in (json.loads, lambda s: ast.literal_eval(re.sub(r"\binf\b", "1e999", s))):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(given := parse(text), dict):
                return {str(name): value for name, value in given.items()}
    raise ValueError(f"the metadata `attrs` must be a JSON object, got {text[:80]!r}")


def parse(op: Op, given: Mapping[str, Any]) -> Attrs:
    """Converts the given attributes to their types. None stands for the default."""
    op, attrs = forward_of(op), Attrs()
    for name, value in given.items():
        if name not in names(op):
            known = ", ".join(n for n in names(op) if n not in op.ignored_attrs) or "none"
            raise ValueError(f"{op.name} has no attribute `{name[:80]}`; it has {known}")
        if name in _flags(op):
            attrs[name] = _bool(name, value)
        elif members := [param for param in op.attrs if param.pair == name]:
            attrs |= {
                p.name: _value(p, v) for p, v in zip(members, _pair(name, value), strict=True)
            }
        else:
            attrs |= {p.name: _value(p, value) for p in op.attrs if name in (p.name, p.legacy_name)}
    return attrs


def with_defaults(op: Op, given: Attrs) -> Attrs:
    attrs: Attrs = {flag: True for flag in _flags(op) if given.get(flag)}
    for param in op.attrs:
        value = given.get(param.name)
        if value is None and not param.optional:
            raise ValueError(
                f"the attribute `{param.name}` is missing; give --attr {param.name}=..."
            )
        attrs[param.name] = param.default if value is None else value
    return attrs


def to_json(op: Op, attrs: Attrs) -> str:
    """The keywords of the Python function. A default that is infinite, or a float that Python
    spells None, is null."""
    keywords: dict[str, Any] = {}
    for param in op.attrs:
        value = attrs[param.name]
        if isinstance(value, float) and math.isinf(value):
            value = None if value == param.default else str(value)
        if param.takes_none and param.kind == "float" and value == param.default and not param.pair:
            value = None
        if param.pair:
            keywords.setdefault(param.pair, []).append(value)
        else:
            keywords[param.name] = value
    return json.dumps(
        keywords | {flag: True for flag in _flags(op) if attrs.get(flag)}, default=str
    )


def _text(value: Any) -> str:
    return str(value).strip().strip("'\"").lower()


def _bad_value(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"the attribute `{name}` must be {expected}, got {str(value)[:80]!r}")


def _bool(name: str, value: Any) -> bool:
    if _text(value) not in _BOOLS:
        raise _bad_value(name, "true or false", value)
    return _BOOLS[_text(value)]


def _pair(name: str, value: Any) -> list[str]:
    text = _text(value)
    parts = ["none"] * 2 if text in ("none", "null") else text.strip("()[]").split(",")
    if len(parts) != 2:
        raise _bad_value(name, "a pair such as (0, 0.5)", value)
    return parts


def _value(param: Param, value: Any) -> Any:
    text = _text(value)
    if value is None or (text in ("none", "null") and text not in param.choices):
        return None
    if param.kind == "bool":
        return _bool(param.name, value)
    if choices := {choice.lower(): choice for choice in param.choices or param.dtypes}:
        with contextlib.suppress(KeyError, TypeError):
            dtype = text if isinstance(value, str) else value
            return choices[dtype_named(dtype) if param.dtypes else text]
        raise _bad_value(param.name, f"one of {', '.join(choices.values())}", value)
    with contextlib.suppress(ValueError):
        if param.kind == "float":
            return float(text)
        if re.fullmatch(r"[-+]?\d+", text):
            return int(text)
        if float(text).is_integer():
            return int(float(text))
    raise _bad_value(param.name, "a whole number" if param.kind == "int" else "a number", value)
