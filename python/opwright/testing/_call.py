"""One call of an op, with its gradient op, and the dtypes and shapes of its results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from opwright import _native, _schema
from opwright._schema import Op
from opwright.testing import _names
from opwright.testing._arrays import FLOATS, Array, Spec
from opwright.testing._attrs import Attrs


@dataclass
class Call:
    """Tensors go by the names of the op's parameters, and of its gradient op's."""

    op: Op
    attrs: Attrs
    specs: dict[str, Spec]  # of every result that these inputs have
    operations: dict[str, float]  # of the op, and of its gradient op if there are `dout`s
    inputs: dict[str, Array] = field(default_factory=dict)
    results: dict[str, Array] = field(default_factory=dict)
    source: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    is_dump: bool = False  # whose results may still be those of `opwright case`
    golden: Callable[[Call], dict[str, Array]] | None = None  # in place of the op's reference

    @property
    def passes(self) -> list[Op]:
        """The op, and its gradient op if there are `dout`s."""
        return [pass_op for pass_op in _names.passes(self.op) if pass_op.name in self.operations]

    def label(self, result: str) -> str:
        return _names.label(self.op, result, is_result=True)

    def result_named(self, key: str) -> str | None:
        table = _names.slots(self.op)
        slot = table.get(f"out.{key}") or table.get(key)
        return slot.name if slot and slot.is_result else None

    def input_label(self, name: str) -> str:
        return _names.label(self.op, name, is_result=False)

    def with_results(self, results: dict[str, Array]) -> Call:
        return replace(self, results=results)

    def default_results(self) -> list[str]:
        """What the Python function would return, its caches, and all gradients."""
        return [
            param.name
            for pass_op in self.passes
            for param in _names.results_of(pass_op)
            if param.name in self.specs
            and not param.intermediate
            and (not param.when or self.attrs.get(param.when))
        ]


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    """The library raises TypeError for a wrong dtype. In a dump, that is one more bad value."""
    try:
        yield
    except TypeError as error:
        raise ValueError(str(error)) from None


def plan(op: Op, attrs: Attrs, given: dict[str, Spec]) -> Call:
    """A call without data. `given` has the inputs, and any gradients of outputs."""
    call = Call(op, attrs, {}, {})
    _infer(call, op, given)
    if op.backward:
        backward = _schema.find(op.backward)
        incoming = [param for param in backward.inputs if param.gradient_of]
        douts = {}
        for param in incoming:
            spec = call.specs[str(param.gradient_of)]
            if param.name in given:
                check_result(_names.label(op, param.name, is_result=False), given[param.name], spec)
            if param.name in given or not param.optional:
                douts[param.name] = spec
        if any(param.name in given for param in incoming):
            _infer(call, backward, call.specs | given | douts)
            for param in backward.outputs:
                if param.gradient_of not in given:
                    call.specs.pop(param.name, None)
    return call


def _infer(call: Call, op: Op, given: dict[str, Spec]) -> None:
    tensors = [given.get(param.name) for param in op.inputs]
    with as_value_errors():
        outputs, _, call.operations[op.name] = _native.infer(
            op.index, *tensors, *(call.attrs[param.name] for param in op.attrs)
        )
    for param, (dtype, dims) in zip(op.outputs, outputs, strict=True):
        if dtype:
            shape = tuple(-1 if origin == "data" else size for size, origin, _, _ in dims)
            call.specs[param.name] = Spec(dtype, shape)
    call.specs |= {p.name: given[p.name] for p in op.inputs if p.in_place and p.name in given}


class WrongShapeError(ValueError):
    """A result has another shape than the op's, or integers in place of floats or the reverse."""


def check_result(label: str, stored: Spec, spec: Spec) -> None:
    """Results may be stored wider or narrower than the op makes them."""
    if (stored.dtype in FLOATS) != (spec.dtype in FLOATS):
        raise WrongShapeError(f"`{label}` must be {spec.dtype}, got {stored.dtype}")
    if stored.shape != spec.shape and -1 not in spec.shape:
        raise WrongShapeError(
            f"`{label}` must have shape {list(spec.shape)}, got {list(stored.shape)}"
        )


def golden_bytes(call: Call) -> int:
    """The memory for judging: each result twice in float64, and its errors in float32."""
    return 20 * sum(abs(spec.size) for spec in call.specs.values())
