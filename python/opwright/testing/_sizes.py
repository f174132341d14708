"""From the words of `opwright case` to a problem line.

The op's default words come first, then a scenario's, then the user's; a later one replaces an
earlier one of its name. Sizes are arithmetic on other sizes and attributes, as in `x=[B,S,H]` and
`C=coff*D`. Names that the op does not have only serve that arithmetic.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable

from opwright._schema import Op
from opwright.testing import _attrs
from opwright.testing._arrays import Spec, dtype_named, is_number
from opwright.testing._attrs import Attrs

_SHAPE = re.compile(r"(?<!:)\[([^\]]*)\]")
_DIMS = re.compile(r"\d+(x\d+)*")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _split(text: str) -> list[str]:
    """At blanks and commas outside brackets."""
    words, depth = [""], 0
    for letter in re.sub(r"\s*=\s*", "=", text):
        depth += (letter in "([{") - (letter in ")]}")
        if depth <= 0 and (letter.isspace() or letter in ",;"):
            words.append("")
        elif not letter.isspace():
            words[-1] += letter
    return list(filter(None, words))


def scenarios(op: Op) -> dict[str, str]:
    return {name: words for name, _, words in (line.partition(" ") for line in op.scenarios)}


class Sizes:
    def __init__(self, op: Op, words: Iterable[str], dtypes: dict[str, str]) -> None:
        self.op, self.attrs = op, Attrs()
        self._sizes: dict[str, str] = {}
        self._tensors: dict[str, str] = {}
        self._dtypes: dict[str, str] = {}
        self._given: list[str] = []  # the user's sizes
        self._used: set[str] = set()
        self._params = {n: p for p in op.inputs for n in (p.name, p.legacy_name) if n}
        self._take(_split(op.case), is_users=False)
        named = {name.lower(): words for name, words in scenarios(op).items()}
        typed = _split(" ".join(words))
        for name in (name for name in named if name in map(str.lower, typed)):
            self._take(_split(named[name]), is_users=False)
        for dtype in (dtype for dtype in dtypes.values() if not is_number(dtype_named(dtype))):
            raise ValueError(f"{dtype!r} is no dtype")
        chosen = [f"{name or op.data_type}={dtype_named(dtype)}" for name, dtype in dtypes.items()]
        self._take([*chosen, *(word for word in typed if word.lower() not in named)], is_users=True)

    def _take(self, words: list[str], *, is_users: bool) -> None:
        order = self.op.numbers or re.findall(r"(\w+)=\d+(?= |$)", self.op.case)
        numbers = iter([*order, *["layout of the device"] * ("layout b" in order)])
        settings = []
        for word in words:
            if "=" in word:
                settings.append(word.partition("=")[::2])
            elif not _DIMS.fullmatch(word):
                known = ", ".join(scenarios(self.op)) or "none"
                raise ValueError(f"{self.op.name} has no scenario {word!r}; it has {known}")
            elif (name := next(numbers, None)) is None:
                expected = " ".join(order).replace("...", "dims")
                raise ValueError(f"too many numbers for {self.op.name}; expected {expected}")
            elif not name.startswith("layout "):
                settings.append((name.replace("...", "dims"), word))
            elif word not in ("0", "1"):  # a dump is row-major, but a problem line is welcome
                raise ValueError(f"too many sizes for {self.op.name}: {word} is no layout")
        for name, value in sorted(settings, key=lambda setting: setting[0] not in self._params):
            if name in self._params:
                self._take_tensor(self._params[name].name, value, is_users=is_users)
            elif name in _attrs.names(self.op):
                self._take_attr(name, value, is_users=is_users)
            elif is_users and name not in (known_sizes := self._known_sizes()):
                known = ", ".join([*known_sizes, *_attrs.names(self.op), *self._params])
                raise ValueError(f"{self.op.name} has nothing called `{name}`; it has {known}")
            else:
                self._given += [name] * is_users
                self._used |= {name} if self._sizes.get(name) == value and is_users else set()
                self._sizes[name] = re.sub(r"\.0+$", "", value)

    def _known_sizes(self) -> list[str]:
        has_batch = any("..." in (param.pattern or "") for param in self.op.inputs)
        sizes = [*self._sizes, *self.op.symbols, *["dims"] * has_batch]
        return [name for name in dict.fromkeys(sizes) if name not in _attrs.names(self.op)]

    def _take_attr(self, name: str, value: str, *, is_users: bool) -> None:
        is_integer = any((p.name, p.kind) == (name, "int") for p in self.op.attrs)
        if is_integer and not is_users:
            self._sizes[name] = value
        else:
            self._sizes.pop(name, None)
            self.attrs |= _attrs.parse(self.op, {name: value})

    def _take_tensor(self, name: str, value: str, *, is_users: bool) -> None:
        dtype = re.split(r"[\[:{]", value)[0]
        if is_number(dtype_named(dtype)):
            self._dtypes[name], value = dtype_named(dtype), value[len(dtype) :] or "auto"
        if is_users and (shape := _SHAPE.match(value)):
            self._learn(name, _split(shape[1]))
        if value != "auto" or self._tensors.get(name, "none") == "none":
            self._tensors[name] = value

    def _learn(self, name: str, sizes: list[str]) -> None:
        """The sizes that a tensor's shape gives away."""
        param = self._params[name]
        while param.shape_like:
            param = self._params[param.shape_like]
        rule = _SHAPE.match(self._tensors.get(param.name, "")) or _SHAPE.match(param.pattern or "")
        axes = _split(rule[1]) if rule else []
        if axes[:1] == ["..."] and len(sizes) >= len(axes):
            self._sizes["dims"] = "[" + ",".join(sizes[: len(sizes) - len(axes) + 1]) + "]"
        for axis, size in zip(reversed(axes), reversed(sizes), strict=False):
            if axis in self._known_sizes() and size.isdecimal():
                self._sizes[axis] = size

    def dims(self, text: str, within: tuple[str, ...] = ()) -> list[int]:
        """The value of an expression, or of several in brackets."""
        if _DIMS.fullmatch(text):
            return list(map(int, text.split("x")))

        def many(node: ast.expr) -> list[int]:
            match node:
                case ast.List(items):
                    return [size for item in items for size in many(item)]
                case ast.Name(name) if name in self._sizes and name not in within:
                    self._used |= {name} if within or name != text else set()
                    return self.dims(self._sizes[name], (*within, name))
                case ast.Name(name) if isinstance(value := self._attr(name), int):
                    return [value]
                case ast.Constant(int() as number) if type(number) is int:
                    return [number]
                case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                    return [_OPERATORS[type(sign)](math.prod(many(left)), math.prod(many(right)))]
                case ast.Call(ast.Name("min"), [_, *_] as items, []):
                    return [min(math.prod(many(item)) for item in items)]
            raise SyntaxError

        try:
            return many(ast.parse(text, mode="eval").body)
        except (SyntaxError, ZeroDivisionError, RecursionError):
            subject = f"`{within[-1]}`" if within else "a size"
            raise ValueError(
                f"{subject} must be a whole number of 0 or more, got {text!r}"
            ) from None

    def _attr(self, name: str) -> object:
        default = next((param.default for param in self.op.attrs if param.name == name), None)
        return default if self.attrs.get(name) is None else self.attrs[name]

    def has_values(self, name: str) -> bool:
        return "{" in self._tensors.get(name, "")

    def suggest(self, name: str, shape: list[int]) -> None:
        if self._tensors.get(name, "auto") == "auto":
            self._tensors[name] = str(shape).replace(" ", "")

    def suggest_size(self, name: str, expression: str) -> None:
        if name not in self._given:
            self._sizes[name] = expression

    def _size(self, name: str) -> int:
        size, *more = self.dims(name)
        if more:
            raise ValueError(f"`{name}` is one number, got {self._sizes[name]}")
        return size

    def check(self, specs: dict[str, Spec]) -> None:
        """Refuses a size of the user's that the call's tensors do not have."""
        actual: dict[str, int] = {}
        for param in (p for p in self.op.inputs + self.op.outputs if p.name in specs and p.pattern):
            shape = () if param.packed_only else specs[param.name].shape
            actual |= zip(_split(str(param.pattern)[1:-1])[::-1], shape[::-1], strict=False)
        for name in (name for name in self._given if name != "dims"):
            if name in actual and actual[name] not in (self._size(name), -1):
                raise ValueError(f"the other sizes make `{name}` {actual[name]}")
            if name not in actual and name not in self._used:
                raise ValueError(f"`{name}` has no effect here; see `opwright case --list`")

    def all_attrs(self) -> Attrs:
        computed = {p.name: self._size(p.name) for p in self.op.attrs if p.name in self._sizes}
        return _attrs.completed(self.op, self.attrs | computed)

    def line(self) -> str:
        def listed(text: str) -> str:
            return "[" + ",".join(map(str, self.dims(text))) + "]"

        attrs = self.all_attrs()
        words = [f"{param.name}={attrs[param.name]}" for param in self.op.attrs]
        words += [f"{n}={self._size(n)}" for n in self.op.symbols if n in self._sizes]
        words += [f"dims={listed('dims')}"] if "dims" in self._sizes else []
        words += [f"{name}={dtype}" for name, dtype in self._dtypes.items()]
        for name, value in self._tensors.items():
            words.append(f"{name}={_SHAPE.sub(lambda shape: listed(shape[0]), value)}")
        return " ".join([self.op.name, *words])
