"""Reads the fields that forward and backward ops share, once the op has its parameters."""

from __future__ import annotations

import ast

from codegen import names, schema, synonyms
from codegen.data import read_data
from codegen.keywords import read_keywords
from codegen.params import find
from codegen.schema import BATCH, Attr, Bench, Op, Tensor
from codegen.source import Value, one_of

REQUIRED = ("doc", "data_type", "bench")
OPTIONAL = (
    "limits",
    "devices",
    "flushes",
    "shares",
    "infer",
    "check",
    "checks_floats",
    "describe",
    "cost",
    "signature",
    "synonyms",
    "flat",
    "other_order",
)

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def read_shared_fields(op: Op, fields: dict[str, Value]) -> None:
    selectors: list[Tensor | Attr] = [
        *(tensor for tensor in op.inputs if not tensor.optional),
        *(attr for attr in op.attrs if attr.type == "dtype"),
    ]
    op.data_type = find(fields["data_type"], selectors, "a required input or a dtype attribute")
    op.stem = names.identifier(fields["shares"]) if "shares" in fields else op.name
    if "devices" in fields:
        listed = {i.choice(schema.DEVICES, "a device") for i in fields["devices"].unique_items()}
        if "cpu" not in listed:
            fields["devices"].fail("every op runs on the CPU; add `cpu`")
        op.devices = tuple(device for device in schema.DEVICES if device in listed)
    if "flushes" in fields:
        op.flushes = fields["flushes"].choice(("results", "all"), "a kind of subnormals")
    if "checks_floats" in fields:
        op.checks_floats = fields["checks_floats"].boolean()
    for hook in ("infer", "check", "describe"):
        if hook in fields:
            setattr(op, hook, names.identifier(fields[hook]))
    if "limits" in fields:
        for key, limit in fields["limits"].pairs():
            op.limits[key.choice(op.symbols, "a symbol of the shapes")] = limit.integer()
            if limit.integer() < 0:
                limit.fail("a size is never negative")
    if "cost" in fields:
        cost = fields["cost"].fields(("operations",), ("unit",))
        op.operations = _c_expression(op, cost["operations"])
        if "unit" in cost:
            op.unit = cost["unit"].choice(("int8", "float32", "float"), "a unit")
    read_keywords(op)
    if "synonyms" in fields:
        synonyms.read_synonyms(op, fields["synonyms"])
    if "flat" in fields:
        synonyms.read_flat(op, fields["flat"])
    _read_signature(op, fields.get("signature"))
    if "other_order" in fields:
        synonyms.read_other_order(op, fields["other_order"])
    _read_bench(op, fields["bench"])
    _check_sizes(op)
    _check_shapes(op)


def _c_expression(op: Op, value: Value) -> str:
    known = [*op.symbols, *(attr.name for attr in op.attrs if attr.type == "int")]
    tensors = [tensor.name for tensor in op.inputs if not tensor.optional]

    def translate(node: ast.expr) -> str:
        match node:
            case ast.Constant(int() | float() as number) if number < 2**63:
                return repr(float(number))
            case ast.Name(name) if name in known:
                return f"(double)op.{name}"
            case ast.Call(ast.Name("numel"), [ast.Name(name)], []) if name in tensors:
                return f"(double)op.{name}->numel"
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return f"({translate(left)} {_OPERATORS[type(operator)]} {translate(right)})"
            case _:
                allowed = one_of([*known, *(f"numel({name})" for name in tensors)])
                value.fail(f"cannot count with `{ast.unparse(node)}`; use + - * / on {allowed}")

    try:
        return translate(ast.parse(value.text(), mode="eval").body)
    except SyntaxError:
        value.fail(f"`{value.text()}` is no arithmetic expression")


def _read_signature(op: Op, value: Value | None) -> None:
    arguments = op.arguments
    if value is None:
        op.positional = sorted(arguments, key=lambda param: (param.since, param.optional))
        return
    listed = op.positional
    for item in value.unique_items():
        if item.text() == "*":
            listed = op.keyword_only
            continue
        param = find(item, arguments, "an input or attribute")
        if listed is op.positional and listed and listed[-1].optional and not param.optional:
            item.fail(f"`{param.name}` is required, so it cannot follow `{listed[-1].name}`")
        listed.append(param)
    for param in arguments:
        if param not in op.positional + op.keyword_only:
            value.fail(f"`{param.name}` is missing from the signature")


def _read_bench(op: Op, value: Value) -> None:
    for_ports = "case", "scenarios", "data", "variants", "timed"
    fields = value.fields(("params", "cases"), ("rows", "small", "finite", *for_ports))
    has_batch = any(BATCH in (tensor.pattern or ()) for tensor in op.tensors)
    sizes = [*([BATCH] if has_batch else []), *op.symbols]
    allowed = [
        *sizes,
        *(attr.name for attr in op.attrs if attr.type == "int"),
        *(f"layout {tensor.name}" for tensor in op.inputs),
    ]
    op.bench = Bench(
        params=[
            item.choice(allowed, "a size or layout") for item in fields["params"].unique_items()
        ],
        cases=[item.text() for item in fields["cases"].unique_items()],
        rows=fields["rows"].choice(sizes, "an axis") if "rows" in fields else None,
        small=fields["small"].text() if "small" in fields else None,
        finite="finite" in fields and fields["finite"].boolean(),
        case=fields["case"].text() if "case" in fields else None,
        data=read_data(op, fields["data"]) if "data" in fields else {},
        variants=[item.text() for item in fields["variants"].unique_items()]
        if "variants" in fields
        else [],
        timed=fields["timed"].text() if "timed" in fields else None,
    )
    for name, words in fields["scenarios"].pairs() if "scenarios" in fields else ():
        op.bench.scenarios[names.identifier(name)] = words.text()
    if not op.bench.cases:
        fields["cases"].fail("expected at least one case")


def _check_sizes(op: Op) -> None:
    for what, count, most in (
        ("tensors", len(op.tensors), schema.MAX_TENSORS),
        ("outputs", len(op.outputs), schema.MAX_OUTPUTS),
        ("attributes", len(op.attrs), schema.MAX_ATTRS),
        ("symbols", len(op.symbols), schema.MAX_SYMBOLS),
    ):
        if count > most:
            op.source.fail(f"`{op.name}` has {count} {what}; the core holds {most}")


def _check_shapes(op: Op) -> None:
    for tensor in op.tensors:
        if tensor.name in op.symbols:
            tensor.source.fail(f"`{tensor.name}` is both a tensor and a size in a shape")
    sizes = [*op.symbols, *(attr.name for attr in op.attrs if attr.type == "int")]
    for tensor in op.inputs:
        if tensor.sample_below:
            tensor.sample_below.choice(sizes, f"a size or integer attribute of `{op.name}`")
    if op.infer:
        return
    bound: set[str | int] = {attr.name for attr in op.attrs}
    for tensor in op.inputs:
        if not tensor.optional and not tensor.packed_by:
            bound.update(tensor.pattern or ())
    for tensor in op.tensors:
        if tensor.pattern is None and not tensor.shape_like:
            tensor.source.fail(f"`{tensor.name}` has no `shape`, and the op has no `infer`")
        for axis in tensor.pattern or ():
            if tensor.is_output and isinstance(axis, str) and axis not in bound:
                tensor.source.fail(
                    f"no required input gives `{axis}` in the shape of `{tensor.name}`, "
                    "and the op has no `infer`"
                )
