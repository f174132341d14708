"""A user's Python function as the golden of their own op.

It is described as a declared op would be, so that the same code judges, times and reports it.
Its tensors have the names of a dump: `x`, `out`, `dout.out` and `grad.x`.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opwright._schema import Op, Param
from opwright.testing import _attrs, _user_code
from opwright.testing._arrays import (
    FLOATS,
    Array,
    Spec,
    as_array,
    as_tensor,
    check_memory,
    has_torch,
    is_number,
    spec_of,
)
from opwright.testing._call import Call, check_result, golden_bytes
from opwright.testing._dump import Dump
from opwright.testing._golden import Results
from opwright.testing._load import LoadOptions
from opwright.testing._user_code import Function

# Nothing is known of the op, so a port may round two intermediates to the dtype of its result.
_TOLERANCE, _ROUNDINGS = 2e-5, 2


@dataclass
class FunctionCall(Call):
    backward: Op | None = None

    @property
    def passes(self) -> list[Op]:
        return [self.op, *filter(None, [self.backward])]

    def label(self, result: str) -> str:
        return result

    def result_named(self, key: str) -> str | None:
        names = *self.specs, *(f"grad.{it.name}" for it in self.op.inputs)
        return next((name for name in names if name in (key, f"out.{key}")), None)

    def input_label(self, name: str) -> str:
        return name if name.startswith("dout.") else f"in.{name}"

    def with_results(self, results: Results) -> Call:
        """A float result is judged in the dtype that it has."""
        specs = {
            name: Spec(array.dtype.name, self.specs[name].shape)
            for name, array in results.items()
            if {array.dtype.name, self.specs[name].dtype} <= FLOATS.keys()
        }
        return replace(self, results=results, specs=self.specs | specs)


def parameters_of(function: Function) -> dict[str, inspect.Parameter]:
    """Those that have a name of their own."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        name = _user_code.name_of(function)
        raise ValueError(f"{name} does not tell its parameters; wrap it in a function") from None
    gathering = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return {name: it for name, it in parameters.items() if it.kind not in gathering}


def literal(value: Any) -> Any:
    """A value that was typed, as Python or JSON would read it. Other text stays text."""
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "null": None, "none": None, "inf": np.inf}
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(value.strip())
    return words.get(value.strip().lower(), value)


def _named(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        items = list(returned.items())
    elif isinstance(returned, (tuple, list)):
        items = list(enumerate(returned))
    else:
        items = [("out", returned)]
    return {"out" if key == "out" else f"out.{key}": it for key, it in items if it is not None}


@dataclass(frozen=True)
class Golden:
    """Runs the function in float64, on torch tensors or else on NumPy arrays."""

    function: Function
    uses_torch: bool

    def run(self, given: dict[str, Array], attrs: dict[str, Any]) -> Results:
        wide = {
            n: np.array(a, np.float64 if a.dtype.name in FLOATS else None) for n, a in given.items()
        }
        douts = {n.removeprefix("dout."): wide.pop(n) for n in given if n.startswith("dout.")}
        if self.uses_torch:
            return self._run_in_torch(wide, attrs, douts)
        if douts:
            raise TypeError("gradients need a golden that is written in torch")
        with np.errstate(all="ignore"):
            return {name: as_array(it) for name, it in _named(self._apply(wide | attrs)).items()}

    def _apply(self, arguments: dict[str, Any]) -> Any:
        parameters = parameters_of(self.function).values()
        ordered = [it.name for it in parameters if it.kind == it.POSITIONAL_ONLY]
        first = [arguments.pop(name) for name in ordered if name in arguments]
        return self.function(*first, **arguments)

    def _run_in_torch(self, arrays: Results, attrs: dict[str, Any], douts: Results) -> Results:
        import torch

        tensors = {name: as_tensor(array) for name, array in arrays.items()}
        leaves = {
            n: t.requires_grad_() for n, t in tensors.items() if douts and t.is_floating_point()
        }
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(douts)),
            torch.autocast("cpu", enabled=False),
        ):
            results = _named(self._apply({n: t.clone() for n, t in tensors.items()} | attrs))
            if douts:
                # A detached result adds nothing. If all are, torch says so.
                names = [name for name in douts if results[name].requires_grad] or [*douts]
                outs, cotangents = [results[n] for n in names], [as_tensor(douts[n]) for n in names]
                gradients = torch.autograd.grad(
                    outs, [*leaves.values()], cotangents, materialize_grads=True
                )
                results |= {f"grad.{n}": it for n, it in zip(leaves, gradients, strict=True)}
        return {name: as_array(it) for name, it in results.items()}


def first_run(function: Function, inputs: Results, attrs: dict[str, Any]) -> tuple[Golden, Results]:
    """Nothing but a trial tells whether a function is written for torch or for NumPy."""
    errors = []
    for uses_torch in (True, False) if has_torch() else (False,):
        golden = Golden(function, uses_torch)
        try:
            results = golden.run(inputs, attrs)
        except Exception as error:  # the user's code may fail in any way
            errors.append(_user_code.describe(error))
            continue
        if results and all(is_number(array.dtype.name) for array in results.values()):
            return golden, results
        errors.append("it must return an array of numbers, or a tuple or dict of them")
    reasons = "; on NumPy arrays, ".join(dict.fromkeys(errors))
    raise ValueError(f"the golden {_user_code.name_of(function)} failed: {reasons}")


def call_of(
    function: Function, inputs: Results, attrs: dict[str, Any], trained: Collection[str] = ()
) -> FunctionCall:
    """`inputs` may hold `dout`s, which ask for the gradients of `trained`, or else of all."""
    check_memory(4 * sum(8 * array.size for array in inputs.values()))
    golden, results = first_run(function, inputs, attrs)
    for name in inputs.keys() - trained if trained else ():
        results.pop(f"grad.{name}", None)

    def result(name: str, gradient_of: str | None = None) -> Param:
        return Param(name, gradient_of=gradient_of, tolerance=_TOLERANCE, roundings=_ROUNDINGS)

    def results_for(call: Call) -> Results:
        """Other inputs are perturbed ones. If the function refuses those, no tolerance widens."""
        with contextlib.suppress(Exception):
            return results if call.inputs is inputs else golden.run(call.inputs, attrs)
        return results

    douts = [Param(n, gradient_of=n.removeprefix("dout.")) for n in inputs if n.startswith("dout.")]
    forward = Op(
        -1,
        _user_code.name_of(function),
        inputs=tuple(Param(name) for name in inputs if not name.startswith("dout.")),
        outputs=tuple(result(name) for name in results if not name.startswith("grad.")),
        attrs=tuple(Param(name, kind="value") for name in attrs),
    )
    gradients = [result(n, n.removeprefix("grad.")) for n in results if n.startswith("grad.")]
    backward = Op(-1, "backward", inputs=(*forward.inputs, *douts), outputs=tuple(gradients))
    call = FunctionCall(
        forward,
        attrs,
        {name: spec_of(array) for name, array in results.items()},
        {forward.name: 0, backward.name: 0},
        inputs,
        golden=results_for,
        backward=backward if douts else None,
    )
    check_memory(golden_bytes(call))
    return call


def _spelled(key: str) -> str:
    """`dout` and `dout.0` stand for `dout.out` and `dout.out.0`."""
    prefix, _, rest = key.partition(".")
    if prefix == "dout" and rest.partition(".")[0] != "out":
        return "dout.out" + f".{rest}" * bool(rest)
    return rest if key == "out.out" else key


def load(function: Function, dump: Dump, options: LoadOptions, first: Call | None = None) -> Call:
    """A dump may take its inputs and attributes from the `first` one of the same call."""
    parameters, name = parameters_of(function), _user_code.name_of(function)
    inputs, results = dict[str, Array](), dict[str, Array]()
    for key, stored in dump.tensors.items():
        if options.ignores(key):
            continue
        is_parameter = key.startswith("in.") or (key in parameters and key != "out")
        slot = key.removeprefix("in.") if is_parameter else _spelled(key)
        is_result = not is_parameter and slot.partition(".")[0] in ("out", "grad")
        if not (is_result or slot in parameters or slot.startswith("dout.")):
            raise ValueError(f"{name} has no parameter `{slot[:80]}`; --ignore skips it")
        if not is_number(stored.spec.dtype) and stored.spec.dtype != "bool":
            raise ValueError(f"`{key}` has the dtype {stored.spec.dtype}, which cannot be judged")
        if slot in (place := results if is_result else inputs):
            raise ValueError(f"`{key}` is there twice")
        place[slot] = stored.read()
    others = parameters.keys() - inputs.keys()
    attrs = {key: literal(text) for key, text in dump.metadata.items() if key in others}
    attrs |= _attrs.from_metadata(dump.metadata.get("attrs", ""))
    attrs |= {key: literal(value) for key, value in options.attrs.items()}
    if first:
        inputs, attrs = inputs or first.inputs, attrs or first.attrs
    for key in attrs.keys() - parameters.keys():
        raise ValueError(f"{name} has no parameter `{key[:80]}`")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in inputs | attrs:
            raise ValueError(f"`{key}` is missing: give it as a tensor, or with --attr")

    call = call_of(function, inputs, attrs)
    _check_results(call, results, options)
    judged = call.with_results(results)
    for key in results if "" in options.dtypes else ():
        if judged.specs[key].dtype in FLOATS:
            judged.specs[key] = Spec(options.dtypes[""], judged.specs[key].shape)
    judged.source, judged.metadata = dump.name, dump.metadata
    return judged


def _check_results(call: Call, results: Results, options: LoadOptions) -> None:
    if not results:
        raise ValueError("there is nothing to judge: `out` and `grad.*` are missing")
    for name, array in results.items():
        if name not in call.specs:
            hint = "; gradients need `dout`" * (name.startswith("grad.") and len(call.passes) < 2)
            raise ValueError(
                f"the golden gives {', '.join(call.specs)}, but no `{name[:80]}`{hint}"
            )
        check_result(name, spec_of(array), call.specs[name])
    outputs = [param.name for param in call.op.outputs]
    for name in outputs if results.keys() & outputs else ():
        if name not in results and not options.ignores(name):
            raise ValueError(f"`{name}` is missing; --ignore {name} judges the rest")
