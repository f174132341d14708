"""Draws a valid call from a seed, and turns a call into the contents of a dump."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.random import Generator

from opwright import _host, _native
from opwright._schema import Op
from opwright.testing import _attrs, _data, _golden, _names, _untouched
from opwright.testing._arrays import Array, cast, check_memory, spec_of
from opwright.testing._call import Call, as_value_errors, golden_bytes, plan
from opwright.testing._families import rules_of
from opwright.testing._golden import Progress, Results
from opwright.testing._sizes import Sizes


def _draw_inputs(sizes: Sizes, seed: int) -> dict[str, Array]:
    with as_value_errors():
        drawn = _native.draw(sizes.line(), seed)
        inputs = {}
        for param, parts in zip(sizes.op.inputs, drawn, strict=True):
            if parts:
                memory, name, shape, strides, offset = parts
                dtype = _host.numpy_dtype(name)
                steps = [stride * dtype.itemsize for stride in strides]
                inputs[param.name] = (
                    np.ndarray(shape, dtype, memory, offset, steps)
                    if math.prod(shape)
                    else np.empty(shape, dtype)
                )
    return inputs


def _draw_douts(call: Call, backward: Op, random: Generator) -> Results:
    returned, douts = call.default_results(), {}
    for param in (param for param in backward.inputs if param.gradient_of in returned):
        dtype, shape = call.specs[str(param.gradient_of)]
        douts[param.name] = cast(np.asarray(2 * random.random(shape, np.float32) - 1), dtype)
    return douts


def _call_of(op: Op, attrs: _attrs.Attrs, inputs: dict[str, Array]) -> Call:
    call = plan(op, attrs, {name: spec_of(array) for name, array in inputs.items()})
    check_memory(golden_bytes(call))
    call.inputs = inputs
    return call


def draw(
    op: Op,
    words: Iterable[str],
    *,
    dtypes: dict[str, str],
    seed: int,
    forward_only: bool,
    edges: bool = True,
    progress: Progress | None = None,
) -> Call:
    """A gradient op's inputs include forward results: the golden's, rounded to their dtypes."""
    if op.is_gradient and forward_only:
        raise ValueError(f"{op.name} has no forward pass; name {_attrs.forward_of(op).name}")
    forward, random = _attrs.forward_of(op), np.random.default_rng(seed)
    sizes, rules = Sizes(forward, words, dtypes), rules_of(forward)
    if rules.default_sizes:
        rules.default_sizes(sizes)
    call = _call_of(forward, sizes.all_attrs(), _draw_inputs(sizes, seed))
    sizes.check({name: spec_of(array) for name, array in call.inputs.items()} | call.specs)
    for name, recipe in _data.recipes_of(forward).items():
        if name in call.inputs and not sizes.has_values(name):
            call.inputs[name] = _data.redrawn(recipe, call.inputs[name], random, edges=edges)
    for replace in filter(None, (rules.draw_indices, rules.plant_edges if edges else None)):
        for name, drawn in replace(call.inputs | call.attrs, random).items():
            if not sizes.has_values(name):
                call.inputs[name] = cast(drawn, call.inputs[name].dtype.name)
    if rules.is_forward_only and not op.is_gradient:
        forward_only |= rules.is_forward_only(call.inputs | call.attrs)
    if forward_only or not forward.backward:
        return call
    backward = _names.passes(forward)[1]
    call = _call_of(forward, call.attrs, call.inputs | _draw_douts(call, backward, random))
    if op is forward:
        return call
    saved = [param.name for param in op.inputs if param.name in call.specs]
    computed = _golden.compute(call, saved, progress=progress) if saved else {}
    values = {name: cast(computed[name], call.specs[name].dtype) for name in saved} | call.inputs
    inputs = {param.name: values[param.name] for param in op.inputs if param.name in values}
    return _call_of(op, _attrs.with_defaults(op, call.attrs), inputs)


def as_dump(
    call: Call, *, kernels: bool, progress: Progress | None
) -> tuple[dict[str, str], Results]:
    """The metadata, and the inputs with their results."""
    wanted = call.default_results()
    results = _golden.compute(call, wanted, kernels=kernels, progress=progress)
    maker = f"kernels on {_native.machine()[1]}" if kernels else _untouched.REFERENCE
    metadata = {
        "op": call.op.name,
        "attrs": _attrs.to_json(call.op, call.attrs),
        "source": f"Opwright {_native.version}, {maker}",
    }
    if not kernels:
        results = {name: _untouched.distinct(results[name]) for name in wanted}
        metadata[_untouched.METADATA_KEY] = " ".join(map(_untouched.digest, results.values()))
    inputs = {call.input_label(n): array for n, array in call.inputs.items()}
    return metadata, inputs | {call.label(name): results[name] for name in wanted}
