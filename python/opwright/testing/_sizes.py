"""Expands the words of `opwright case` into a problem line.

The words are those of a problem line, and tools/problem/words.c parses them. This module adds:

- Defaults. The op's `case:` words come first, then a scenario's, then the user's. A later word
  replaces an earlier one of its name.
- Arithmetic. A size may be an expression in other sizes and attributes, as in `x=[B,S,H]` and
  `C=coff*D`. Names that the op does not have are variables for such expressions.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable

from opwright import _native
from opwright._schema import Op, Param
from opwright.testing import _attrs
from opwright.testing._arrays import Spec, dtype_named, is_number
from opwright.testing._attrs import Attrs

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def scenarios(op: Op) -> dict[str, str]:
    return {name: words for name, _, words in (line.partition(" ") for line in op.scenarios)}


def _axes(shape: str | None) -> list[str]:
    return _native.split_words(shape[1:-1]) if shape else []


def _bracketed(sizes: Iterable[object]) -> str:
    return f"[{','.join(map(str, sizes))}]"


def _no_strides(rule: str) -> ValueError:
    return ValueError(f"{rule}: a case holds only values; `opwright sweep` tries layouts on a port")


class Sizes:
    def __init__(self, op: Op, words: Iterable[str], dtypes: dict[str, str]) -> None:
        self.op, self.attrs = op, Attrs()
        self._sizes: dict[str, str] = {}  # an expression for each
        self._tensors: dict[str, str] = {}  # the value of each, without its dtype
        self._dtypes: dict[str, str] = {}
        self._user_sizes: list[str] = []
        self._used_sizes: set[str] = set()
        self._inputs = {n: p for p in op.inputs for n in op.spellings(p)}
        defaults = _native.read_settings(op.name, op.case, op.numbers)
        self._numbers = op.numbers or tuple(name for name, value in defaults if value.isdecimal())
        self._apply(op.case, from_user=False)

        known = {name.lower(): text for name, text in scenarios(op).items()}
        given = _native.split_words(" ".join(words))
        chosen = [word for word in given if word[0].isalpha() and "=" not in word]
        for word in (word for word in chosen if word.lower() not in known):
            names = ", ".join(scenarios(op)) or "none"
            raise ValueError(f"{op.name} has no scenario {word!r}; it has {names}")
        for name in (name for name in known if name in map(str.lower, chosen)):
            self._apply(known[name], from_user=False)

        for dtype in (dtype for dtype in dtypes.values() if not is_number(dtype_named(dtype))):
            raise ValueError(f"{dtype!r} is no dtype")
        rest = [f"{name or op.data_type}={dtype_named(dtype)}" for name, dtype in dtypes.items()]
        self._apply(" ".join(rest), from_user=True)
        self._apply(" ".join(word for word in given if word not in chosen), from_user=True)

    def _apply(self, text: str, *, from_user: bool) -> None:
        """Tensors go first, so that a size that is given wins over one that a shape implies."""
        settings = _native.read_settings(self.op.name, text, self._numbers)
        for name, value in sorted(settings, key=lambda setting: setting[0] not in self._inputs):
            if name.startswith("layout "):
                if from_user and int(value):
                    raise _no_strides(f"the layout of `{name.split()[1]}` must be 0")
            elif name in self._inputs:
                self._set_tensor(self._inputs[name], value, from_user=from_user)
            elif name in _attrs.names(self.op):
                self._set_attr(name, value, from_user=from_user)
            elif from_user and name not in self._size_names():
                known = ", ".join([*self._size_names(), *_attrs.names(self.op), *self._inputs])
                raise ValueError(f"{self.op.name} has nothing called `{name}`; it has {known}")
            else:
                self._user_sizes += [name] * from_user
                if from_user and self._sizes.get(name) == value:  # repeating a default is harmless
                    self._used_sizes.add(name)
                self._sizes[name] = value

    def _size_names(self) -> list[str]:
        has_batch = any("..." in (param.pattern or "") for param in self.op.inputs)
        sizes = [*self._sizes, *self.op.symbols, *["dims"] * has_batch]
        return [name for name in dict.fromkeys(sizes) if name not in _attrs.names(self.op)]

    def _set_attr(self, name: str, value: str, *, from_user: bool) -> None:
        is_integer = any((p.name, p.kind) == (name, "int") for p in self.op.attrs)
        if is_integer and not from_user:
            self._sizes[name] = value
        else:
            self._sizes.pop(name, None)
            self.attrs |= _attrs.parse(self.op, {name: value})

    def _set_tensor(self, param: Param, value: str, *, from_user: bool) -> None:
        dtype, shape, rest = _native.split_tensor(value)
        if from_user and rest.startswith(":"):
            raise _no_strides(f"`{param.name}` takes no strides")
        if is_number(dtype_named(dtype)):
            self._dtypes[param.name], value = dtype_named(dtype), shape + rest or "auto"
        if from_user and shape:
            self._infer_sizes(param, _axes(shape))
        if value != "auto" or self._tensors.get(param.name, "none") == "none":
            self._tensors[param.name] = value

    def _infer_sizes(self, param: Param, sizes: list[str]) -> None:
        """Sets the sizes that name the axes of this input, so that the other inputs fit it."""
        while param.shape_like:
            param = self._inputs[param.shape_like]
        axes = _axes(_native.split_tensor(self._tensors.get(param.name, ""))[1] or param.pattern)
        if axes[:1] == ["..."] and len(sizes) >= len(axes):
            self._sizes["dims"] = _bracketed(sizes[: len(sizes) - len(axes) + 1])
        for axis, size in zip(reversed(axes), reversed(sizes), strict=False):
            if axis in self._size_names() and size.isdecimal():
                self._sizes[axis] = size

    def evaluate(self, text: str, callers: tuple[str, ...] = ()) -> list[int]:
        """An expression, or several in brackets. `callers` are the sizes that it helps define."""
        if (dims := _native.parse_dims(text)) and min(dims) >= 0:
            return list(dims)

        def values(node: ast.expr) -> list[int]:
            match node:
                case ast.List(items):
                    return [size for item in items for size in values(item)]
                case ast.Name(name) if name in self._sizes and name not in callers:
                    self._used_sizes |= {name} if callers or name != text else set()
                    return self.evaluate(self._sizes[name], (*callers, name))
                case ast.Name(name) if isinstance(value := self._attr(name), int):
                    return [value]
                case ast.Constant(int() | float() as n) if type(n) is not bool and n % 1 == 0:
                    return [int(n)]
                case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                    return [_OPERATORS[type(sign)](*(math.prod(values(x)) for x in (left, right)))]
                case ast.Call(ast.Name("min"), [_, *_] as items, []):
                    return [min(math.prod(values(item)) for item in items)]
            raise SyntaxError

        try:
            return values(ast.parse(text, mode="eval").body)
        except (SyntaxError, ZeroDivisionError, RecursionError):
            subject = f"`{callers[-1]}`" if callers else "a size"
            raise ValueError(
                f"{subject} must be a whole number of 0 or more, got {text!r}"
            ) from None

    def _attr(self, name: str) -> object:
        default = next((param.default for param in self.op.attrs if param.name == name), None)
        return default if self.attrs.get(name) is None else self.attrs[name]

    def _size(self, name: str) -> int:
        sizes = self.evaluate(name)
        if len(sizes) != 1:
            raise ValueError(f"`{name}` is one number, got {self._sizes[name]}")
        return sizes[0]

    def named(self, numbers: Iterable[str]) -> list[str]:
        """Sizes in the op's order, each as NAME=VALUE. A layout, which must be 0, is left out."""
        settings = _native.read_settings(self.op.name, " ".join(numbers), self._numbers)
        return [f"{name}={value}" for name, value in settings if not name.startswith("layout ")]

    def literals(self) -> dict[str, list[int]]:
        """The sizes that follow from no others. Only `dims` may have several numbers."""
        parsed = {name: _native.parse_dims(text) for name, text in self._sizes.items()}
        return {name: list(dims) for name, dims in parsed.items() if dims}

    def is_present(self, param: Param) -> bool:
        return not param.optional or self._tensors.get(param.name, "none") != "none"

    def has_dtype(self, name: str) -> bool:
        return name in self._dtypes

    def has_values(self, name: str) -> bool:
        return self._tensors.get(name, "").endswith("}")

    def default_shape(self, name: str, shape: list[int]) -> None:
        if self._tensors.get(name, "auto") == "auto":
            self._tensors[name] = _bracketed(shape)

    def default_size(self, name: str, expression: str) -> None:
        if name not in self._user_sizes:
            self._sizes[name] = expression

    def check(self, specs: dict[str, Spec]) -> None:
        """Refuses a size of the user's that the call's tensors contradict, or that nothing used."""
        actual: dict[str, int] = {}
        for param in (p for p in self.op.inputs + self.op.outputs if p.name in specs):
            shape = () if param.packed_only else specs[param.name].shape
            actual |= zip(_axes(param.pattern)[::-1], shape[::-1], strict=False)
        for name in (name for name in self._user_sizes if name != "dims"):
            if name in actual and actual[name] not in (self._size(name), -1):
                raise ValueError(f"the other sizes make `{name}` {actual[name]}")
            if name not in actual and name not in self._used_sizes:
                raise ValueError(f"`{name}` has no effect here; see `opwright case --list`")

    def all_attrs(self) -> Attrs:
        computed = {p.name: self._size(p.name) for p in self.op.attrs if p.name in self._sizes}
        return _attrs.with_defaults(self.op, self.attrs | computed)

    def line(self) -> str:
        attrs = self.all_attrs()
        words = [f"{param.name}={attrs[param.name]}" for param in self.op.attrs]
        words += [f"{n}={self._size(n)}" for n in self.op.symbols if n in self._sizes]
        words += [f"dims={_bracketed(self.evaluate('dims'))}"] if "dims" in self._sizes else []
        words += [f"{name}={dtype}" for name, dtype in self._dtypes.items()]
        for name, value in self._tensors.items():
            start, shape, rest = _native.split_tensor(value)
            words.append(f"{name}={start}{shape and _bracketed(self.evaluate(shape))}{rest}")
        return " ".join([self.op.name, *words])
