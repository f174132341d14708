"""The library's op table."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

from opwright import _native


@dataclass(frozen=True)
class Param:
    name: str
    legacy_name: str | None = None
    doc: str = ""
    kind: str = "tensor"
    dtypes: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    default: int | float | bool | str | None = None
    pattern: str | None = None
    shape_like: str | None = None
    dtype_like: str | None = None
    gradient_of: str | None = None
    may_alias: str | None = None
    when: str | None = None
    pair: str | None = None
    tolerance: float = 0
    roundings: int = 0
    packable: bool = False
    packed_only: bool = False
    optional: bool = False
    in_place: bool = False
    intermediate: bool = False
    shape_only: bool = False
    keeps_layout: bool = False
    takes_none: bool = False
    autocasts: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    index: int
    name: str
    legacy_name: str | None = None
    family: str = ""
    signature: str = ""
    doc: str = ""
    backward: str | None = None
    runs_on_cuda: bool = False
    data_type: str = ""
    inputs: tuple[Param, ...] = ()
    outputs: tuple[Param, ...] = ()
    attrs: tuple[Param, ...] = ()
    call_order: tuple[str, ...] = ()
    ignored_attrs: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()  # what those of a problem line mean
    case: str = ""
    scenarios: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    timed: str | None = None
    data: str = "{}"  # JSON

    def spellings(self, param: Param) -> list[str]:
        """As ow_param_find: aclnn's prototypes add a parameter's role to its name."""
        role = "Out" if param in self.outputs else "Ref" if param.in_place else "Optional"
        has_role = param.kind == "tensor" and (role != "Optional" or param.optional)
        with_role = [(param.legacy_name or param.name) + role] * bool(self.legacy_name and has_role)
        return [*filter(None, (param.name, param.legacy_name)), *with_role]

    @property
    def devices(self) -> str:
        return "cpu, cuda" if self.runs_on_cuda else "cpu"

    @property
    def results(self) -> list[Param]:
        return [param for param in self.outputs if not param.intermediate]

    @property
    def is_gradient(self) -> bool:
        return any(param.gradient_of for param in self.outputs)


def _read_table() -> tuple[Op, ...]:
    ops = []
    for index, entry in enumerate(_native.describe()):
        for group in ("inputs", "outputs", "attrs"):
            entry[group] = tuple(Param(**fields) for fields in entry[group])
        ops.append(Op(index=index, **entry))
    return tuple(ops)


OPS = _read_table()


def find(name: str) -> Op:
    """The op of this current or legacy name."""
    for op in OPS:
        if name == op.name or (op.legacy_name and name == op.legacy_name):
            return op
    names = [op.name for op in OPS]
    similar = difflib.get_close_matches(name[:80], names)
    hint = f"perhaps {', '.join(similar)}" if similar else f"the ops are {', '.join(names)}"
    raise ValueError(f"no op is called {name[:80]!r}; {hint}")
