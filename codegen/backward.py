"""Derives a gradient op from its forward op, so that nothing is declared twice."""

from __future__ import annotations

import dataclasses
import itertools

from codegen import names, rules
from codegen.legacy import read_legacy
from codegen.params import find, new_name, read_alias, read_tolerance
from codegen.schema import Attr, Op, Tensor
from codegen.source import Value

_FIELDS = (
    "attrs",
    "shape_only",
    "optional",
    "gradient_names",
    "tolerance",
    "may_alias",
    "legacy",
)


def read_backward(forward: Op, value: Value) -> Op:
    fields = value.fields(("op", "inputs", "outputs", *rules.REQUIRED), _FIELDS + rules.OPTIONAL)
    op = Op(name=names.op_name(fields["op"]), source=fields["op"], doc=fields["doc"].text())
    if op.name != f"{forward.name}_grad":
        fields["op"].fail(f"the backward op must be called `{forward.name}_grad`, got `{op.name}`")
    op.forward = forward
    op.ignored_attrs = [*forward.ignored_attrs]

    if "attrs" in fields:
        for item, attr in _in_forward_order(fields["attrs"], {a.name: a for a in forward.attrs}):
            op.attrs.append(dataclasses.replace(attr, source=item))
    gradients = _gradient_names(forward, fields.get("gradient_names"))
    origins: dict[Tensor, Tensor] = {}
    _read_inputs(op, forward, fields, gradients, origins)
    _read_outputs(op, fields, gradients, origins)
    if "legacy" in fields:
        read_legacy(op, fields["legacy"])
    _check_pattern_attrs(op, forward)
    op.limits = {name: limit for name, limit in forward.limits.items() if name in op.symbols}
    rules.read_shared_fields(op, fields)
    return op


def _gradient_names(forward: Op, renamed: Value | None) -> dict[str, Tensor]:
    """Each float tensor of the forward op under the name of its gradient."""
    floats = [t for t in forward.tensors if t.is_float and not (t.intermediate or t.in_place)]
    name_of = {tensor: f"{tensor.name}_grad" for tensor in floats}
    for key, name in renamed.pairs() if renamed else ():
        name_of[find(key, floats, "a float tensor of the forward op")] = new_name(forward, name)
    return {name: tensor for tensor, name in name_of.items()}


def _in_forward_order(value: Value, allowed: dict[str, Attr]) -> list[tuple[Value, Attr]]:
    items = value.unique_items()
    for item in items:
        item.choice(allowed, "an attribute of the forward op")
    _check_order(items, list(allowed))
    return [(item, allowed[item.text()]) for item in items]


def _check_order(items: list[Value], order: list[str]) -> None:
    listed = [item for item in items if item.text() in order]
    for before, item in itertools.pairwise(listed):
        if order.index(item.text()) < order.index(before.text()):
            item.fail(f"`{item.text()}` must come before `{before.text()}`, as in the forward op")


def _read_inputs(
    op: Op,
    forward: Op,
    fields: dict[str, Value],
    gradients: dict[str, Tensor],
    origins: dict[Tensor, Tensor],
) -> None:
    saved = {tensor.name: tensor for tensor in forward.tensors}
    incoming = {name: tensor for name, tensor in gradients.items() if tensor.is_output}
    items = fields["inputs"].unique_items()
    what = "a tensor of the forward op or the gradient of one of its outputs"
    flagged = {
        flag: {item.choice(among, kind) for item in fields[flag].unique_items()}
        for flag, among, kind in (
            ("shape_only", [i.text() for i in items if i.text() in saved], "a saved tensor"),
            ("optional", list(incoming), "the gradient of an output"),
        )
        if flag in fields
    }
    for item in items:
        name = item.choice([*saved, *incoming], what)
        origin = saved.get(name) or incoming[name]
        tensor = _derive(op, item, origin, origins, is_gradient=name in incoming, is_output=False)
        tensor.shape_only = name in flagged.get("shape_only", ())
        tensor.optional |= name in flagged.get("optional", ())
        if origin.in_place and not tensor.shape_only:
            item.fail(f"`{name}` is overwritten by the forward op, so it cannot be saved")
        op.inputs.append(tensor)
    _check_order(items, [*saved, *incoming])
    if not any(tensor.gradient_of for tensor in op.inputs):
        fields["inputs"].fail(f"expected the gradient of an output: {', '.join(incoming)}")


def _read_outputs(
    op: Op, fields: dict[str, Value], gradients: dict[str, Tensor], origins: dict[Tensor, Tensor]
) -> None:
    outgoing = {name: tensor for name, tensor in gradients.items() if not tensor.is_output}
    items = fields["outputs"].unique_items()
    if not items:
        fields["outputs"].fail("expected at least one gradient")
    for item in items:
        origin = outgoing[item.choice(outgoing, "the gradient of a float input of the forward op")]
        tensor = _derive(op, item, origin, origins, is_gradient=True, is_output=True)
        if not tensor.dtype_like and len(tensor.dtypes) > 1:
            item.fail(
                f"nothing gives the dtype of `{tensor.name}`; add `{origin.name}` to `inputs`"
            )
        op.outputs.append(tensor)
    _check_order(items, list(outgoing))
    for key, tolerance in fields["tolerance"].pairs() if "tolerance" in fields else ():
        read_tolerance(find(key, op.outputs, "an output"), tolerance)
    for key, alias in fields["may_alias"].pairs() if "may_alias" in fields else ():
        read_alias(op, find(key, op.outputs, "an output"), alias)


def _dtype_root(param: Tensor | Attr) -> Tensor | Attr:
    return (
        _dtype_root(param.dtype_like) if isinstance(param, Tensor) and param.dtype_like else param
    )


def _shape_root(tensor: Tensor) -> Tensor:
    return _shape_root(tensor.shape_like) if tensor.shape_like else tensor


def _derive(
    op: Op,
    item: Value,
    origin: Tensor,
    origins: dict[Tensor, Tensor],
    *,
    is_gradient: bool,
    is_output: bool,
) -> Tensor:
    """A saved tensor or a gradient: it has the dtype and shape of `origin`."""
    suffix = "@GRAD" if is_gradient else ""
    tensor = Tensor(
        name=new_name(op, item),
        source=item,
        doc=f"The gradient of `{origin.name}`." if is_gradient else origin.doc,
        legacy=origin.legacy and origin.legacy + suffix,
        since=origin.since,
        is_output=is_output,
        dtypes=origin.dtypes,
        optional=is_output or (origin.optional and (is_gradient or not origin.is_output)),
        gradient_of=origin.name if is_gradient else None,
        packed_by=origin.packed_by,
        packed_only=origin.packed_only,
        groups_of=origin.groups_of,
        sample=(0, 0) if is_gradient else origin.sample,
        sample_step=0 if is_gradient else origin.sample_step,
        counts_up=origin.counts_up and not is_gradient,
        sample_below=None if is_gradient else origin.sample_below,
    )
    # A gradient follows its own input if that is given, else any input that is tied to it.
    own = [given for given in op.inputs if origins[given] is origin]
    models = own + [given for given in op.inputs if not given.optional and not given.packed_by]
    dtype_root, shape_root = _dtype_root(origin), _shape_root(origin)
    dtype_models: list[Tensor | Attr] = [
        *(given for given in models if _dtype_root(origins[given]) is dtype_root),
        *(attr for attr in op.attrs if attr.name == dtype_root.name),
    ]
    tensor.dtype_like = next(iter(dtype_models), None)
    tensor.shape_like = next((t for t in models if _shape_root(origins[t]) is shape_root), None)
    tensor.pattern = None if tensor.shape_like else shape_root.pattern
    origins[tensor] = origin
    return tensor


def _check_pattern_attrs(op: Op, forward: Op) -> None:
    for attr in forward.attrs:
        if attr.name in op.symbols:
            op.source.fail(f"a shape needs the attribute `{attr.name}`; add it to `attrs`")
