"""Reads an op's attributes, inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from codegen import names
from codegen.schema import BATCH, DTYPES, MAX_RANK, Attr, Op, Param, Tensor
from codegen.source import Value

_P = TypeVar("_P", bound=Param)

_ATTR_FIELDS = {
    "int": ("min", "max"),
    "float": ("min", "max"),
    "bool": (),
    "string": ("choices", "enum"),
    "dtype": ("choices",),
}
_INPUT_FLAGS = ("optional", "in_place", "packed_only", "autocasts")
_OUTPUT_FLAGS = ("optional", "intermediate", "keeps_layout", "exact_on_integers", "else_none")


def find(value: Value, candidates: Iterable[_P], what: str) -> _P:
    """The candidate that `value` names."""
    by_name = {param.name: param for param in candidates}
    return by_name[value.choice(by_name, what)]


def new_name(op: Op, key: Value) -> str:
    name = names.identifier(key, names.RESERVED_PARAMS)
    for param in op.params:
        if param.name == name:
            key.fail(f"duplicate `{name}`; the first is at {param.source.where}")
    return name


def _dtype_list(value: Value) -> tuple[str, ...]:
    items = value.unique_items() if value.is_list else [value]
    if not items:
        value.fail("expected at least one dtype")
    return tuple(item.choice(DTYPES, "a dtype") for item in items)


def _read_default(attr: Attr, value: Value) -> int | float | bool | str:
    if attr.type == "bool":
        return value.boolean()
    if attr.type in ("string", "dtype"):
        return value.choice(attr.choices, f"one of the choices of `{attr.name}`")
    number = value.integer() if attr.type == "int" else value.real()
    if not attr.min <= number <= attr.max:
        value.fail(f"the default {number} is outside [{attr.min}, {attr.max}]")
    return number


def read_attr(op: Op, key: Value, entry: Value) -> Attr:
    common = ("default", "none", "pair", "since")
    kind = entry.fields(("type", "doc"), (*common, "min", "max", "choices", "enum"))["type"]
    extra = _ATTR_FIELDS[kind.choice(_ATTR_FIELDS, "an attribute type")]
    required = ("type", "doc", *(["choices"] if "choices" in extra else []))
    fields = entry.fields(required, (*common, *extra))
    attr = Attr(name=new_name(op, key), source=key, doc=fields["doc"].text(), type=kind.text())
    if attr.type == "dtype":
        attr.choices = _dtype_list(fields["choices"])
    elif attr.type == "string":
        attr.choices = tuple(item.text() for item in fields["choices"].unique_items())
        if not attr.choices:
            fields["choices"].fail("expected at least one choice")
        attr.enum = fields.get("enum", key).text()
        if not attr.enum.isidentifier():
            fields["enum"].fail("`enum` must be a name in C")
    for bound in ("min", "max"):
        if bound in fields:
            setattr(attr, bound, fields[bound].real())
    if attr.min > attr.max:
        fields["max"].fail(f"`max` is below `min`, {attr.min:g}")
    attr.takes_none, attr.pair = "none" in fields, fields.get("pair")
    if "default" in fields and attr.takes_none:
        fields["none"].fail("`none` takes the place of `default`")
    if default := fields.get("default") or fields.get("none"):
        attr.default = _read_default(attr, default)
    _read_since(attr, fields)
    return attr


def _read_since(param: Tensor | Attr, fields: dict[str, Value]) -> None:
    if "since" in fields:
        param.since = fields["since"].integer()
        if param.since < 1:
            fields["since"].fail("releases count from 1")
        if param.since > 1 and not param.optional:
            fields["since"].fail(f"`{param.name}` is added later, so it must be optional")


def _model(value: Value, candidates: Iterable[_P], what: str) -> _P | None:
    """The x of "like x"; None if `value` does not read so."""
    if value.is_list or not value.text().startswith("like "):
        return None
    by_name = {param.name: param for param in candidates}
    name = value.text().removeprefix("like ").strip()
    if name not in by_name:
        value.fail(f"`{name}` is not {what}; expected one of: {', '.join(by_name) or 'none'}")
    return by_name[name]


def _required_inputs(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.inputs if not tensor.optional and not tensor.packed_by]


def _read_dtype(op: Op, tensor: Tensor, value: Value) -> None:
    models: list[Tensor | Attr] = [
        *_required_inputs(op),
        *(a for a in op.attrs if a.type == "dtype"),
    ]
    model = tensor.dtype_like = _model(
        value, models, "an earlier required input or a dtype attribute"
    )
    if model:
        tensor.dtypes = model.choices if isinstance(model, Attr) else model.dtypes
    else:
        tensor.dtypes = _dtype_list(value)
    if tensor.is_output and not model and len(tensor.dtypes) > 1:
        value.fail('an output needs one dtype, or "like" an input or attribute')


def _read_axis(op: Op, value: Value, position: int) -> str | int:
    text = value.text()
    if text == BATCH:
        return text if position == 0 else value.fail('"..." must come first')
    if text.isdecimal():
        return value.integer()
    name = names.identifier(value)
    for attr in op.attrs:
        if attr.name == name and (attr.type != "int" or attr.min < 0):
            value.fail(f"`{name}` gives a size, so it must be an int with `min` of 0 or more")
    return name


def _read_shape(op: Op, tensor: Tensor, value: Value) -> None:
    tensor.shape_like = _model(value, _required_inputs(op), "an earlier required input")
    if not tensor.shape_like:
        if not value.is_list:
            value.fail('expected a list of axes, or "like" an input')
        tensor.pattern = tuple(_read_axis(op, axis, i) for i, axis in enumerate(value.items()))
        if len(tensor.pattern) > MAX_RANK:
            value.fail(f"a tensor has at most {MAX_RANK} axes")


def _read_sample(tensor: Tensor, value: Value) -> None:
    if not value.is_list:
        tensor.counts_up = bool(value.choice(["counting"], "[low, high] or a kind of data"))
        return
    if len(value.items()) not in (2, 3):
        value.fail("expected [low, high] or [low, high, step]")
    low, high, *step = value.items()
    tensor.sample_step = step[0].real() if step else 0
    if high.text().isidentifier():
        tensor.sample, tensor.sample_below = (low.integer(), low.integer()), high
    elif low.real() > high.real():
        value.fail("expected [low, high]")
    else:
        tensor.sample = low.real(), high.real()


def read_alias(op: Op, tensor: Tensor, value: Value) -> None:
    def rules(of: Tensor) -> tuple[object, object]:
        return of.dtypes, rules(of.shape_like)[1] if of.shape_like else of.pattern

    twins = [given for given in op.inputs if rules(given) == rules(tensor)]
    tensor.may_alias = find(value, twins, "an input of the same dtype and shape")


def read_tolerance(tensor: Tensor, value: Value) -> None:
    share, *rest = (value.items() or [value]) if value.is_list else [value]
    if share.real() < 0 or len(rest) > 2:
        value.fail("expected a share of 0 or more, [share, roundings] or [share, roundings, least]")
    tensor.tolerance = share.real()
    tensor.roundings = rest[0].integer() if rest else 0
    tensor.least_magnitude = rest[1].real() if rest[1:] else 0


def read_tensor(op: Op, key: Value, entry: Value, *, is_output: bool) -> Tensor:
    flags = _OUTPUT_FLAGS if is_output else _INPUT_FLAGS
    others = (
        ("may_alias", "updates", "when", "keyword")
        if is_output
        else ("packed_by", "groups_of", "rows_used")
    )
    common = ("shape", "since", "tolerance", "sample")
    fields = entry.fields(("dtype", "doc"), (*common, *flags, *others))
    doc = fields["doc"].text()
    tensor = Tensor(name=new_name(op, key), source=key, doc=doc, is_output=is_output)
    _read_dtype(op, tensor, fields["dtype"])
    if "shape" in fields:
        _read_shape(op, tensor, fields["shape"])
    for flag in flags:
        setattr(tensor, flag, flag in fields and fields[flag].boolean())
    tensor.when, tensor.keyword = fields.get("when"), fields.get("keyword")
    tensor.optional |= tensor.intermediate or "when" in fields
    tensor.updates = "updates" in fields
    tensor.packed_by, tensor.groups_of = fields.get("packed_by"), fields.get("groups_of")
    tensor.rows_used = fields.get("rows_used")
    if alias := fields.get("updates") or fields.get("may_alias"):
        read_alias(op, tensor, alias)
    if "tolerance" in fields:
        read_tolerance(tensor, fields["tolerance"])
    if "sample" in fields:
        _read_sample(tensor, fields["sample"])
    if tensor.else_none and not tensor.when:
        fields["else_none"].fail("`else_none` needs `when`")
    if tensor.packed_only and not tensor.packed_by:
        fields["packed_only"].fail("`packed_only` needs `packed_by`")
    if tensor.groups_of and (
        tensor.dtypes != ("uint8",) or len(tensor.pattern or ()) not in (2, 3)
    ):
        tensor.groups_of.fail("`groups_of` needs uint8 of shape [n, width] or [E, n, width]")
    if tensor.keeps_layout and not tensor.shape_like:
        fields["keeps_layout"].fail('`keeps_layout` needs a shape "like" an input')
    _read_since(tensor, fields)
    return tensor
