"""What a checked declaration holds. docs/adding-an-op.md describes the fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from codegen.source import Value

FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
DTYPES = (*FLOAT_DTYPES, "int8", "uint8", "int32", "int64")
DEVICES = ("cpu", "cuda")
BATCH = "..."

# The sizes of the core's tables: src/core/op.h and src/core/shapes.h.
MAX_RANK = 8
MAX_TENSORS = 48
MAX_OUTPUTS = 24
MAX_ATTRS = 16
MAX_SYMBOLS = 16


@dataclass(kw_only=True, eq=False)
class Param:
    name: str
    source: Value
    doc: str
    legacy: str | None = None
    since: int = 1


@dataclass(kw_only=True, eq=False)
class Attr(Param):
    type: str
    default: int | float | bool | str | None = None
    choices: tuple[str, ...] = ()
    enum: str = ""  # names the C type of a string
    min: float = -math.inf
    max: float = math.inf
    takes_none: bool = False  # Python spells the default None
    pair: Value | None = None

    @property
    def optional(self) -> bool:
        return self.default is not None


@dataclass(kw_only=True, eq=False)
class Tensor(Param):
    is_output: bool
    dtypes: tuple[str, ...] = ()
    dtype_like: Tensor | Attr | None = None
    pattern: tuple[str | int, ...] | None = None
    shape_like: Tensor | None = None
    optional: bool = False
    in_place: bool = False
    intermediate: bool = False
    else_none: bool = False
    shape_only: bool = False
    may_alias: Tensor | None = None
    keeps_layout: bool = False
    autocasts: bool = False
    packed_by: Value | None = None
    packed_only: bool = False
    gradient_of: str | None = None
    tolerance: float = 0
    roundings: int = 0
    least_magnitude: float = 0
    counts_up: bool = False
    sample: tuple[float, float] = (0, 0)
    sample_step: float = 0
    sample_below: Value | None = None
    groups_of: Value | None = None
    rows_used: Value | None = None
    exact_on_integers: bool = False
    when: Value | None = None
    keyword: Value | None = None
    flat_like: Tensor | None = None  # Python also takes a vector, of that input's last axes
    updates: bool = False  # Python writes it into `may_alias` unless `out` is given

    @property
    def is_float(self) -> bool:
        return all(dtype in FLOAT_DTYPES for dtype in self.dtypes)


@dataclass(kw_only=True, eq=False)
class Keyword(Param):
    """A parameter that only Python has.

    A "pair" gives two attributes, a "flag" asks for outputs, and a "place" receives one. The
    synonyms are an "alias" of a flag, a "tuple" of inputs, and what is "ignored".
    """

    kind: str
    members: list[Tensor | Attr]
    alias_of: Keyword | None = None
    optional: bool = True


Argument = Tensor | Attr | Keyword


@dataclass(kw_only=True)
class Bench:
    params: list[str]
    cases: list[str]
    rows: str | None = None
    small: str | None = None
    finite: bool = False
    case: str | None = None
    scenarios: dict[str, str] = field(default_factory=dict)
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    variants: list[str] = field(default_factory=list)
    timed: str | None = None


@dataclass(kw_only=True, eq=False)
class Op:
    name: str
    source: Value
    doc: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    attrs: list[Attr] = field(default_factory=list)
    keywords: list[Keyword] = field(default_factory=list)
    positional: list[Argument] = field(default_factory=list)
    keyword_only: list[Argument] = field(default_factory=list)
    other_order: list[Argument] = field(default_factory=list)
    data_type: Tensor | Attr | None = None
    limits: dict[str, int] = field(default_factory=dict)
    stem: str = ""  # of its C functions: ow_<stem>_plan, _run and _reference
    devices: tuple[str, ...] = ("cpu",)
    flushes: str | None = None
    checks_floats: bool = False
    infer: str | None = None
    check: str | None = None
    describe: str | None = None
    unit: str = "none"
    operations: str | None = None  # a C expression
    bench: Bench | None = None
    legacy: Value | None = None
    ignored_attrs: list[str] = field(default_factory=list)
    backward: Op | None = None
    forward: Op | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs

    @property
    def params(self) -> list[Tensor | Attr]:
        return [*self.inputs, *self.outputs, *self.attrs]

    @property
    def results(self) -> list[Tensor]:
        """The outputs that Python returns."""
        return [tensor for tensor in self.outputs if not tensor.intermediate]

    @property
    def arguments(self) -> list[Argument]:
        """What Python takes."""
        return [*self.inputs, *(attr for attr in self.attrs if not attr.pair), *self.keywords]

    @property
    def call_order(self) -> list[Tensor | Attr]:
        """The inputs and attributes in the order of Python's signature."""
        order: list[Tensor | Attr] = []
        for param in self.positional + self.keyword_only:
            if not isinstance(param, Keyword):
                order.append(param)
            elif param.kind == "pair":
                order += param.members
        return order

    @property
    def has_flags(self) -> bool:
        return any(tensor.when for tensor in self.outputs)

    @property
    def symbols(self) -> list[str]:
        """The names in shape patterns that are not attributes, in order of appearance."""
        taken = {BATCH, *(attr.name for attr in self.attrs)}
        axes = (axis for tensor in self.tensors for axis in tensor.pattern or ())
        return list(dict.fromkeys(a for a in axes if isinstance(a, str) and a not in taken))


@dataclass(kw_only=True)
class Family:
    name: str
    doc: str
    declarations: str
    ops: list[Op]

    @property
    def names(self) -> list[str]:
        """Of all parameters and symbols. Code that ops share knows each by a constant."""
        params = (param.name for op in self.ops for param in op.params)
        return list(dict.fromkeys([*params, *(name for op in self.ops for name in op.symbols)]))

    @property
    def enums(self) -> dict[str, Attr]:
        """The first string attribute of each C enum."""
        firsts: dict[str, Attr] = {}
        for attr in (attr for op in self.ops for attr in op.attrs if attr.type == "string"):
            firsts.setdefault(attr.enum, attr)
        return firsts

    @property
    def dtype_lists(self) -> list[tuple[str, ...]]:
        tensors = (tensor.dtypes for op in self.ops for tensor in op.tensors)
        attrs = (attr.choices for op in self.ops for attr in op.attrs if attr.type == "dtype")
        return list(dict.fromkeys([*tensors, *attrs]))
