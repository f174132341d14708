"""Reads the names that upstream or old saved programs use."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.params import find
from codegen.schema import Op, Param
from codegen.source import Value


def read_legacy(op: Op, value: Value) -> None:
    kinds: dict[str, Sequence[Param]] = {
        "inputs": op.inputs,
        "outputs": op.outputs,
        "attrs": op.attrs,
    }
    fields = value.fields((), ("op", "ignored", *kinds))
    op.legacy = fields.get("op")
    for kind, params in kinds.items():
        for key, old in fields[kind].pairs() if kind in fields else ():
            for other, others in kinds.items():
                if other != kind and any(param.name == key.text() for param in others):
                    key.fail(f"`{key.text()}` is filed under `{kind}` but belongs under `{other}`")
            param = find(key, params, f"one of the op's {kind}")
            if old.text() == param.name:
                old.fail(f"`{param.name}` is mapped to itself; list only names that changed")
            param.legacy = _unused(op, old)
    if "ignored" in fields:
        for item in fields["ignored"].unique_items():
            op.ignored_attrs.append(_unused(op, item))


def _unused(op: Op, value: Value) -> str:
    name = value.text()
    if name == "threads":
        value.fail("`threads` is an argument of every by-name call")
    for param in op.params:
        if name in (param.name, param.legacy):
            value.fail(f"duplicate `{name}`: it already means `{param.name}`")
    return name
