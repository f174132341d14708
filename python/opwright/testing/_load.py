"""From a dump to a call. Names, dtypes, shapes and memory are checked before any data is read."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright import _schema
from opwright._schema import Op
from opwright.testing import _attrs, _names
from opwright.testing._arrays import FLOATS, Array, Spec, cast, check_memory, dtype_named, is_number
from opwright.testing._attrs import Attrs
from opwright.testing._call import Call, as_value_errors, check_result, golden_bytes, plan
from opwright.testing._dump import Dump, Stored
from opwright.testing._families import rules_of


@dataclass(frozen=True)
class LoadOptions:
    """The user's options for reading a dump. They override its metadata."""

    op: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # by input, or by "" for the main one
    ignore: tuple[str, ...] = ()

    def ignores(self, key: str) -> bool:
        return any(fnmatch.fnmatchcase(key, pattern) for pattern in self.ignore)


def float_dtypes(given: Any) -> dict[str, str]:
    """From one dtype, or a mapping from inputs to dtypes."""
    by_name = {} if given is None else given if isinstance(given, Mapping) else {"": given}
    with as_value_errors():
        dtypes = {name: dtype_named(dtype) for name, dtype in by_name.items()}
    for dtype in set(dtypes.values()) - FLOATS.keys():
        raise ValueError(f"the dtype must be one of {', '.join(FLOATS)}, got {dtype[:80]!r}")
    return dtypes


# ---- Names ----


def _find_op(dump: Dump, options: LoadOptions) -> Op:
    name = options.op or dump.metadata.get("op")
    if not name:
        raise ValueError("the dump has no metadata `op`; name the op with --op")
    first, _, second = (part.strip("\ufeff \t\r\n") for part in name.partition("+"))
    op = _schema.find(first)
    return op if second in ("", op.backward) else _schema.find(name)


def _classify(op: Op, tensors: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Splits them into inputs and results, under the names of the op's parameters."""
    table, taken = _names.slots(op), dict[_names.Slot, str]()
    # A dump may hold an output buffer as it was before the call. That is never read.
    buffers = {f"in.{param.name}" for param in op.outputs} - table.keys()
    for key in sorted(tensors.keys() - buffers):
        if key not in table:
            close = difflib.get_close_matches(key[:80], table, 1, 0.75)
            advice = f"did you mean `{close[0]}`?" if close else f"see `opwright ops {op.name}`."
            raise ValueError(f"{op.name} has no tensor `{key[:80]}`; {advice} --ignore skips it")
        if (first := taken.setdefault(table[key], key)) != key:
            raise ValueError(f"`{first}` and `{key}` are the same tensor")
        if not is_number(dtype := tensors[key].spec.dtype):
            raise ValueError(f"`{key}` has the dtype {dtype}, which no op takes")
    inputs = {slot.name: tensors[key] for slot, key in taken.items() if not slot.is_result}
    return inputs, {slot.name: tensors[key] for slot, key in taken.items() if slot.is_result}


def _require_inputs(op: Op, inputs: dict[str, Stored]) -> None:
    for param in op.inputs:
        if not param.optional and param.name not in inputs:
            raise ValueError(f"`{_names.label(op, param.name, is_result=False)}` is missing")


def _match_op(
    op: Op, tensors: dict[str, Stored]
) -> tuple[Op, dict[str, Stored], dict[str, Stored]]:
    """A dump that names a gradient op may hold the whole forward call instead of its inputs."""
    errors = []
    for candidate in dict.fromkeys([op, _attrs.forward_of(op)]):
        try:
            inputs, results = _classify(candidate, tensors)
            _require_inputs(candidate, inputs)
        except ValueError as error:
            errors.append(error)
        else:
            return candidate, inputs, results
    raise errors[0]


def _split_off_attrs(op: Op, dump: Dump, options: LoadOptions) -> tuple[Attrs, dict[str, Stored]]:
    """An attribute may also be a metadata key, or a scalar, of its own."""
    tensors = {key: s for key, s in dump.tensors.items() if not options.ignores(key)}
    separate: dict[str, Any] = {}
    for name in _attrs.names(op):
        if name in dump.metadata:
            separate[name] = dump.metadata[name]
        elif name in tensors and tensors[name].spec.size <= 2:
            separate[name] = np.squeeze(tensors.pop(name).read()).tolist()
    attrs = _attrs.parse(op, separate)
    attrs |= _attrs.parse(op, _attrs.from_metadata(dump.metadata.get("attrs", "")))
    return attrs | _attrs.parse(op, options.attrs), tensors


def _require_results(
    call: Call, results: dict[str, Stored], dump: Dump, options: LoadOptions
) -> None:
    if not results:
        raise ValueError("there is nothing to judge: `out.*` and `grad.*` are missing")
    if not any(param.name in results for param in _names.results_of(call.op)):
        return
    ignored = {_names.slots(call.op).get(key) for key in dump.tensors if options.ignores(key)}
    for param in call.op.outputs:
        label = call.label(param.name)
        is_optional = param.optional and not call.attrs.get(str(param.when))
        is_excused = is_optional or (True, param.name) in ignored or options.ignores(label)
        if param.name not in results and not is_excused:
            raise ValueError(f"`{label}` is missing; --ignore {label} judges the rest")


def check_shape(call: Call, name: str, stored: Spec) -> None:
    """Before a result is judged, since the rules of a family rely on its shape."""
    spec = call.specs[name]
    if rules_of(call.op).may_omit_padding and len(stored.shape) == 1:
        spec = Spec(spec.dtype, min(spec.shape, stored.shape))
    check_result(call.label(name), stored, spec)


def _check_results(call: Call, results: dict[str, Stored]) -> None:
    for name, stored in results.items():
        label = call.label(name)
        if name not in call.specs:
            lacks_dout = len(call.passes) < len(_names.passes(call.op)) and label.startswith(
                "grad."
            )
            partner = "dout.*" if lacks_dout else "in." + label.partition(".")[2]
            raise ValueError(f"`{label}` is there, but `{partner}` is missing")
        check_shape(call, name, stored.spec)


# ---- Data ----


def _narrowed(op: Op, inputs: dict[str, Stored], dtypes: dict[str, str]) -> dict[str, Stored]:
    """Casts the inputs back to the dtypes that the op ran in, if the dump stores them wider."""
    table, chosen = _names.slots(op), {}
    for key, dtype in dtypes.items():
        if key and (key not in table or table[key].name not in inputs):
            raise ValueError(f"a dtype is given for `{key}`, which is no input of this dump")
        chosen[table[key].name if key else op.data_type] = dtype

    def narrow(name: str, stored: Stored, to: str) -> Stored:
        def read() -> Array:
            wide = stored.read()
            array = cast(wide, to)
            if not np.array_equal(cast(array, "float64"), cast(wide, "float64"), equal_nan=True):
                raise ValueError(f"`{name}` holds values that {to} does not have")
            return array

        return Stored(Spec(to, stored.spec.shape), read)

    narrowed = dict(inputs)
    for param in (p for p in op.inputs if p.name in inputs and inputs[p.name].spec.dtype in FLOATS):
        if to := chosen.get(param.name) or chosen.get(str(param.dtype_like)):
            narrowed[param.name] = narrow(param.name, inputs[param.name], to)
        elif chosen and inputs[param.name].spec.dtype not in param.dtypes:
            narrowed[param.name] = narrow(param.name, inputs[param.name], "float32")
    return narrowed


def _result_dtypes(op: Op, attrs: Attrs, results: dict[str, Stored], dtype: str | None) -> Attrs:
    """Without `out_dtype`, the dtype that is asked for counts, and then that of the result."""
    choices = {param.name: param.dtypes for param in op.attrs}
    for param in op.outputs:
        if param.dtype_like in choices and not attrs.get(str(param.dtype_like)):
            stored = results[param.name].spec.dtype if param.name in results else None
            chosen = dtype if dtype and param.dtype_like == op.data_type else stored
            if chosen in choices[param.dtype_like]:
                attrs = attrs | {param.dtype_like: chosen}
    return attrs


def load(dump: Dump, options: LoadOptions, *, judged: bool) -> Call:
    """Unless it is to be `judged`, the dump's results are not read."""
    op = _find_op(dump, options)
    attrs, tensors = _split_off_attrs(op, dump, options)
    op, inputs, results = _match_op(op, tensors)
    inputs = _narrowed(op, inputs, options.dtypes)
    attrs = _attrs.with_defaults(op, _result_dtypes(op, attrs, results, options.dtypes.get("")))
    attrs |= {param.when: True for param in op.outputs if param.when and param.name in results}
    call = plan(op, attrs, {name: stored.spec for name, stored in inputs.items()})
    if judged:
        _check_results(call, results)
        _require_results(call, results, dump, options)
    stored = [*inputs.values(), *results.values()]
    check_memory(sum(tensor.spec.nbytes for tensor in stored) + golden_bytes(call))
    with as_value_errors():
        call.inputs = {name: tensor.read() for name, tensor in inputs.items()}
        call.results = {
            name: results[name].read() for name in call.specs if judged and name in results
        }
    call.source, call.metadata, call.is_dump = dump.name, dump.metadata, True
    return call


def load_other(dump: Dump, options: LoadOptions, first: Call) -> Call:
    """Another device's dump of the same call. It may leave out the metadata, or all inputs."""
    op, table = first.op, _names.slots(first.op)
    tensors = dict(dump.tensors)
    if not any(key in table and not table[key].is_result for key in tensors):
        for name, array in first.inputs.items():
            spec = Spec(array.dtype.name, array.shape)
            tensors[_names.label(op, name, is_result=False)] = Stored(spec, array.view)
    metadata = {"op": op.name, "attrs": _attrs.to_json(op, first.attrs)}
    if any(name in dump.metadata or name in tensors for name in _attrs.names(op)):
        del metadata["attrs"]
    other = load(Dump(dump.name, metadata | dump.metadata, tensors), options, judged=True)
    if other.op is not op:
        raise ValueError(f"it is a dump of {other.op.name}, not of {op.name}")
    other.metadata = dump.metadata
    return sharing_inputs(other, first)


def sharing_inputs(other: Call, first: Call) -> Call:
    """Refuses a call with other attributes or inputs than the first."""
    for name in dict.fromkeys(param.name for param in first.op.attrs + other.op.attrs):
        if (its_value := other.attrs.get(name)) != (value := first.attrs.get(name)):
            raise ValueError(f"its `{name}` is {its_value}, not {value}")
    for name in dict.fromkeys([*first.inputs, *other.inputs]):
        if not _is_same(first.inputs.get(name), other.inputs.get(name)):
            raise ValueError(f"its `{first.input_label(name)}` is not that of the first dump")
    if not other.results.keys() & first.results.keys():
        raise ValueError("it has none of the first dump's results")
    return dataclasses.replace(other, inputs=first.inputs)


def _is_same(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return False
    if a.dtype.name not in FLOATS:
        return bool(np.array_equal(a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
