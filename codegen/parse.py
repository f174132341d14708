"""Reads and checks every family."""

from __future__ import annotations

import re
from pathlib import Path

from codegen import names, rules
from codegen.backward import read_backward
from codegen.legacy import read_legacy
from codegen.params import read_attr, read_tensor
from codegen.schema import Family, Op
from codegen.source import SchemaError, Value, load

_RESERVED_FAMILIES = (
    "by_name",
    "core",
    "cuda_registry",
    "ops",
    "opwright",
    "registry",
    "test_data",
)


def read_families(root: Path) -> list[Family]:
    """Raises one SchemaError that lists the first mistake of each op."""
    errors: list[SchemaError] = []
    files: dict[str, list[Value]] = {}
    for path in sorted(root.glob("src/ops/*/**/ops.yaml")):
        try:
            file = load(root, path.relative_to(root))
            files.setdefault(_family_of(file), []).append(file)
        except SchemaError as error:
            errors.append(error)
    families = []
    for name in sorted(files):
        try:
            families.append(_read_family(name, files[name], errors))
        except SchemaError as error:
            errors.append(error)
    if errors:
        raise SchemaError("\n".join(map(str, errors)))
    _check_across_ops([op for family in families for op in family.ops])
    return families


def _fields_of(file: Value) -> dict[str, Value]:
    return file.fields(("ops",), ("family", "doc", "declarations"))


def _family_of(file: Value) -> str:
    """By default the folder below src/ops."""
    fields = _fields_of(file)
    name = fields["family"].text() if "family" in fields else file.path.parts[2]
    if name in _RESERVED_FAMILIES or not (name.isascii() and name.isidentifier()):
        file.fail(f"a family cannot be called `{name}`")
    return name


def _read_family(name: str, files: list[Value], errors: list[SchemaError]) -> Family:
    """The file with the `doc` comes first, and the others in the order of their paths."""
    first, *others = sorted(files, key=lambda file: "doc" not in _fields_of(file))
    if "doc" not in (fields := _fields_of(first)):
        first.fail(f"the field `doc` is missing; one file of the family `{name}` must have it")
    for file in others:
        if extra := _fields_of(file).keys() & {"doc", "declarations"}:
            file.fail(f"the `{min(extra)}` of the family `{name}` belongs in {first.path}")
    declarations = fields["declarations"].text() if "declarations" in fields else ""
    family = Family(name=name, doc=fields["doc"].text(), declarations=declarations, ops=[])
    for key, entry in (
        pair for file in (first, *others) for pair in _fields_of(file)["ops"].pairs()
    ):
        try:
            op = _read_op(key, entry)
        except SchemaError as error:
            errors.append(error)
        else:
            family.ops += [op, op.backward] if op.backward else [op]
    _check_choices(family)
    return family


def _check_choices(family: Family) -> None:
    for attr in (attr for op in family.ops for attr in op.attrs if attr.type == "string"):
        first = family.enums[attr.enum]
        if attr.choices != first.choices:
            attr.source.fail(
                f"`{attr.name}` has other choices at {first.source.where}; they share one C enum"
            )
        spelled = {choice.upper() for choice in attr.choices if re.fullmatch(r"\w+", choice, re.A)}
        if len(spelled) < len(attr.choices):
            attr.source.fail("choices must be letters, digits and _, and differ by more than case")


def _read_op(key: Value, entry: Value) -> Op:
    fields = entry.fields(
        ("inputs", *rules.REQUIRED), ("outputs", "attrs", "legacy", "backward", *rules.OPTIONAL)
    )
    op = Op(name=names.op_name(key), source=key, doc=fields["doc"].text())
    for name, value in fields["attrs"].pairs() if "attrs" in fields else ():
        op.attrs.append(read_attr(op, name, value))
    for name, value in fields["inputs"].pairs():
        op.inputs.append(read_tensor(op, name, value, is_output=False))
    for name, value in fields["outputs"].pairs() if "outputs" in fields else ():
        op.outputs.append(read_tensor(op, name, value, is_output=True))
    if "outputs" not in fields and not any(t.in_place and not t.optional for t in op.inputs):
        entry.fail("the field `outputs` is missing, and no required input is `in_place`")
    if "outputs" in fields and not op.results:
        fields["outputs"].fail("expected at least one output that is not intermediate")
    for param in [*op.inputs, *op.attrs]:
        if param.name == "out":
            param.source.fail("`out` is the keyword for an op's result; only an output can have it")
    rules.read_shared_fields(op, fields)
    if "legacy" in fields:
        read_legacy(op, fields["legacy"])
    if "backward" in fields:
        op.backward = read_backward(op, fields["backward"])
    return op


def _check_across_ops(ops: list[Op]) -> None:
    taken: dict[str, Value] = {}
    for op in ops:
        if op.legacy and op.legacy.text() == op.name:
            op.legacy.fail(f"`{op.name}` is mapped to itself; list only names that changed")
        for value in filter(None, (op.source, op.legacy)):
            if (first := taken.setdefault(value.text(), value)) is not value:
                value.fail(f"duplicate op `{value.text()}`; the first is at {first.where}")

    current = [op.name for op in ops]
    packers = [
        op.name
        for op in ops
        if len(op.inputs) == 1 and [tensor.dtypes for tensor in op.outputs] == [("uint8",)]
    ]
    for op in ops:
        stem, _, suffix = op.name.rpartition("_")
        if suffix in names.SUFFIXES and stem in current:
            op.source.fail(f"opw_{op.name} is already part of the API of `{stem}`")
        for tensor in op.inputs:
            if tensor.rows_used:
                tensor.rows_used.choice([given.name for given in op.inputs], "an input")
            if tensor.packed_by:
                tensor.packed_by.choice(packers, "an op from one tensor to uint8")
