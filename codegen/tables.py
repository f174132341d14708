"""The initializers of the C tables: src/core/op.h, and tools/problem/test_data.h."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from codegen.schema import BATCH, Attr, Family, Op, Tensor
from codegen.source import Value
from codegen.spelling import (
    c_default,
    c_member,
    c_real,
    c_string,
    c_strings,
    described,
    pattern_text,
    signature,
)

_WIDTH = 120


def c_lines(items: Iterable[str], indent: int = 4) -> str:
    """Parts the items by commas, and fills lines with them."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 3 <= _WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(" " * indent + item)
    return ",\n".join(lines)


def _set(**fields: object) -> list[str]:
    """Designated initializers, without those that C makes zero. `a__b` is the member a.b."""
    return [
        f".{name.replace('__', '.')} = {'true' if value is True else value}"
        for name, value in fields.items()
        if value
    ]


def _string(text: Value | str | None) -> str | None:
    return c_string(text.text() if isinstance(text, Value) else text) if text else None


def c_dtype_list(dtypes: tuple[str, ...]) -> str:
    """The name of the array that holds them."""
    return "_".join(dtypes) + "_list"


def c_name(name: str, family: Family) -> str:
    return f"OW_{family.name.upper()}_{name}"


# ---- The library's table ----


def _row_of(param: Tensor | Attr | None, op: Op) -> str | None:
    return f"&{op.name}_params[{op.params.index(param)}]" if param else None


def _flags(param: Tensor | Attr) -> str:
    flags = ("is_output", "optional", "in_place", "intermediate", "shape_only")
    present = [flag.removeprefix("is_") for flag in flags if getattr(param, flag, False)]
    return " | ".join(f"OPW_PARAM_{flag.upper()}" for flag in present)


def _pattern(tensor: Tensor, op: Op) -> str | None:
    def rule(axis: str | int) -> str:
        if isinstance(axis, int):
            return f"{{OW_AXIS_CONSTANT, {axis}}}"
        if axis in op.symbols:
            return f"{{OW_AXIS_SYMBOL, {op.symbols.index(axis)}}}"
        return f"{{OW_AXIS_ATTR, {[attr.name for attr in op.attrs].index(axis)}}}"

    if tensor.pattern is None:
        return None
    rules = [rule(axis) for axis in tensor.pattern if axis != BATCH]
    text, has_batch = c_string(pattern_text(tensor)), str(BATCH in tensor.pattern).lower()
    return f"OW_PATTERN({text}, {has_batch}, {len(rules)}, {', '.join(rules) or '{0}'})"


def _tensor_fields(tensor: Tensor, op: Op) -> list[str]:
    return _set(
        info__dtypes=c_dtype_list(tensor.dtypes),
        dtype_like=_row_of(tensor.dtype_like, op),
        shape_like=_row_of(tensor.shape_like, op),
        may_alias=_row_of(tensor.may_alias, op),
        pattern=_pattern(tensor, op),
        packed_by=_string(tensor.packed_by),
        packed_only=tensor.packed_only,
        keeps_layout=tensor.keeps_layout,
        autocasts=tensor.autocasts,
        gradient_of=_string(tensor.gradient_of),
        when=_string(tensor.when),
    )


def _attr_fields(attr: Attr) -> list[str]:
    is_number = attr.type in ("int", "float")
    return _set(
        info__dtypes=attr.type == "dtype" and c_dtype_list(attr.choices),
        info__choices=attr.type == "string" and c_strings(attr.choices),
        **{f"info__default_value__{c_member(attr)}": attr.optional and c_default(attr)},
        min=is_number and c_real(attr.min),
        max=is_number and c_real(attr.max),
        pair=_string(attr.pair),
        takes_none=attr.takes_none,
    )


def c_param_row(param: Tensor | Attr, op: Op) -> str:
    kind = "TENSOR" if isinstance(param, Tensor) else param.type.upper()
    fields = [
        f"OW_PARAM({param.name}, OPW_KIND_{kind})",
        *_set(info__legacy_name=_string(param.legacy), info__flags=_flags(param)),
        *(_tensor_fields(param, op) if isinstance(param, Tensor) else _attr_fields(param)),
        *_set(info__doc=c_string(described(param))),
    ]
    return f"    {{{c_lines(fields, 5).lstrip()}}}"


def _names(op: Op, prefix: str) -> Iterator[str]:
    for number, param in enumerate(op.params, 1):
        yield f"[{prefix}{param.name}].param = {number}"
        if isinstance(param, Tensor) and param.gradient_of:
            yield f"[{prefix}{param.gradient_of}].gradient = {number}"
    for number, symbol in enumerate(op.symbols, 1):
        yield f"[{prefix}{symbol}].symbol = {number}"


def c_op_fields(op: Op, family: Family) -> str:
    prefix = c_name("", family)
    symbols = ", ".join(f'{{"{name}", {op.limits.get(name, "INT64_MAX")}}}' for name in op.symbols)
    call_order = ", ".join(str(op.params.index(param)) for param in op.call_order)
    fields = _set(
        info__name=c_string(op.name),
        info__legacy_name=_string(op.legacy),
        info__family=c_string(family.name),
        info__backward=op.backward and c_string(op.backward.name),
        info__signature=c_string(signature(op)),
        info__input_count=len(op.inputs),
        info__output_count=len(op.outputs),
        info__attr_count=len(op.attrs),
        info__devices=" | ".join(f"1 << OPW_DEVICE_{device.upper()}" for device in op.devices),
        params=f"{op.name}_params",
        args_size=f"sizeof(opw_{op.name}_args)",
        data_type=_row_of(op.data_type, op),
        symbols=symbols and f"(const ow_symbol[]){{{symbols}}}",
        symbol_count=len(op.symbols),
        ignored_legacy_attrs=op.ignored_attrs and c_strings(op.ignored_attrs),
        call_order=f"(const uint8_t[]){{{call_order}}}",
        infer=op.infer,
        check=op.check,
        describe=op.describe,
        checks_floats=op.checks_floats and "true",
        plan=f"ow_{op.stem}_plan",
        flushes=op.flushes and f"OW_FLUSHES_{op.flushes.upper()}",
        run=f"ow_{op.stem}_run",
        reference=f"ow_{op.stem}_reference",
        operations=op.operations and f"{op.name}_operations",
        names=f"(const ow_name[{prefix}NAME_COUNT]){{\n{c_lines(_names(op, prefix), 8)}}}",
    )
    return c_lines(fields)


def c_operands(op: Op, family: Family) -> str:
    """The initializer of the op's struct of operands, from a `call`."""

    def tensor(index: int, param: Tensor) -> str:
        return f"ow_call_tensor(call, {index})" if param.optional else f"&call->tensor[{index}]"

    def attr(index: int, param: Attr) -> str:
        if param.type == "string":
            return f"(ow_{family.name}_{param.enum})call->attr[{index}].integer"
        return f"call->attr[{index}].{c_member(param)}" + " != 0" * (param.type == "bool")

    values = {
        **{param.name: tensor(index, param) for index, param in enumerate(op.tensors)},
        **{param.name: attr(index, param) for index, param in enumerate(op.attrs)},
        **{name: f"call->symbol[{index}]" for index, name in enumerate(op.symbols)},
    }
    return c_lines((f".{name} = {value}" for name, value in values.items()), 8)


# ---- The tools' table ----


def c_test_fields(op: Op) -> str:
    bench = op.bench
    assert bench
    scenarios = [f"{name} {words}" for name, words in bench.scenarios.items()]
    fields = _set(
        name=c_string(op.name),
        numbers=c_strings(bench.params),
        rows=_string(bench.rows),
        finite=bench.finite,
        unit=f"UNIT_{op.unit.upper()}",
        small=_string(bench.small),
        case_sizes=_string(bench.case),
        scenarios=scenarios and c_strings(scenarios),
        variants=bench.variants and c_strings(bench.variants),
        timed=_string(bench.timed),
        data=bench.data and c_string(json.dumps(bench.data)),
    )
    return c_lines(fields, 8)


def c_tensor_test_fields(tensor: Tensor) -> str:
    fields = _set(
        tolerance=tensor.tolerance,
        roundings=tensor.tolerance and tensor.roundings,
        least_magnitude=tensor.least_magnitude,
        counts_up=tensor.counts_up,
        sample_low=tensor.sample[0] and c_real(tensor.sample[0]),
        sample_high=tensor.sample[1] and c_real(tensor.sample[1]),
        sample_step=tensor.sample_step,
        sample_below=_string(tensor.sample_below),
        groups_of=_string(tensor.groups_of),
        rows_used=_string(tensor.rows_used),
        exact_on_integers=tensor.exact_on_integers,
    )
    return ", ".join(fields)
