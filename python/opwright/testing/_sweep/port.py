"""Calling a port as the op's Python function is called."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright._schema import Param
from opwright.testing._arrays import as_array, is_number
from opwright.testing._call import Call
from opwright.testing._golden import Results
from opwright.testing._sweep.device import Device
from opwright.testing._user_code import Function


class WrongAnswerError(Exception):
    """The port returned, but not what the op does."""


@dataclass(frozen=True)
class Port:
    function: Function
    device: Device
    # Its tensors of the latest case. If they were freed, the next call could get their memory from
    # `empty`, and with it the right answer in every element that it fails to write.
    held: list[Any] = field(default_factory=list, compare=False)

    def parameters(self) -> tuple[dict[str, bool], bool]:
        """Whether each parameter has a default, and whether any other keyword is taken."""
        try:
            found = inspect.signature(
                getattr(self.function, "forward", self.function)
            ).parameters.values()
        except (TypeError, ValueError):  # as for a function in C
            return {}, False
        named = (it for it in found if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY))
        takes_any = any(it.kind == it.VAR_KEYWORD for it in found)
        return {it.name: it.default is not it.empty for it in named}, takes_any


def _attributes(call: Call, device: Device) -> Iterator[tuple[str, Any, bool]]:
    """Each keyword that is no tensor, its value, and whether that is the default."""

    def value_of(attr: Param) -> Any:
        value = call.attrs[attr.name]
        if attr.takes_none and not attr.pair and value == attr.default:
            return None
        return device.dtype(value) if attr.kind == "dtype" else value

    for attr in call.op.attrs:
        members = [it for it in call.op.attrs if it is attr or (attr.pair and it.pair == attr.pair)]
        is_default = all(it.optional and call.attrs[it.name] == it.default for it in members)
        value = tuple(map(value_of, members)) if attr.pair else value_of(attr)
        yield attr.pair or attr.name, value, is_default
    for flag in filter(None, (output.when for output in call.op.outputs)):
        yield flag, bool(call.attrs.get(flag)), not call.attrs.get(flag)


def _keywords(port: Port, call: Call, tensors: dict[str, Any]) -> dict[str, Any]:
    """A default is passed only to a port that takes it. A port that does not take an option that
    the case sets does not support the case."""
    named, takes_any = port.parameters()
    needed, defaults = dict(tensors), dict[str, Any]()
    for name, value, is_default in _attributes(call, port.device):
        (defaults if is_default else needed)[name] = value
    defaults |= {
        it.name: None for it in call.op.inputs if it.name not in tensors and it.name in named
    }
    required = {it.name for it in call.op.inputs + call.op.attrs if not it.optional}
    if named and not takes_any and required <= named.keys():
        for name in (name for name in needed if name not in named):
            raise NotImplementedError(f"it has no parameter `{name}`")
    return needed | {name: it for name, it in defaults.items() if takes_any or name in named}


def _named_results(call: Call, expected: list[Param], returned: Any) -> dict[str, Any]:
    """From one result, a tuple in the op's order, or a dict."""
    if not expected:
        return {}
    if isinstance(returned, Mapping):
        named = {call.result_named(str(key)) or str(key): it for key, it in returned.items()}
    else:
        values = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        order = call.op.results
        if len(values) != len(order):
            values, order = [value for value in values if value is not None], expected
        if len(values) > len(order):
            names = ", ".join(it.name for it in expected)
            raise WrongAnswerError(f"it returned {len(values)} results, but the op has {names}")
        named = {it.name: value for it, value in zip(order, values, strict=False)}
    named = {name: value for name, value in named.items() if value is not None}
    for name in named.keys() - {it.name for it in call.op.outputs}:
        raise WrongAnswerError(f"it returned `{name}`, which the op has not")
    for it in expected:
        is_due = it.when or not it.optional or it.gradient_of in call.inputs
        if is_due and it.name not in named:
            raise WrongAnswerError(f"it returned no `{it.name}`")
    if not (named := {it.name: named[it.name] for it in expected if it.name in named}):
        raise WrongAnswerError("it returned nothing")
    return named


class Invocation:
    """A port with its own copy of a case's inputs."""

    def __init__(self, port: Port, call: Call, layout: str, *, training: bool) -> None:
        self._port, self._call = port, call
        self._backward = call.passes[1] if training else None
        self._tensors = {
            it.name: port.device.put(call.inputs[it.name], layout)
            for it in call.op.inputs
            if it.name in call.inputs
        }
        self._leaves = {
            it.name: self._tensors[str(it.gradient_of)].requires_grad_()
            for it in (self._backward.outputs if self._backward else ())
            if it.name in call.specs
        }
        self._douts = {
            str(it.gradient_of): port.device.put(call.inputs[it.name], layout)
            for it in (self._backward.inputs if self._backward else ())
            if it.gradient_of and it.name in call.inputs
        }
        self._keywords = _keywords(port, call, self._tensors)
        self._expected = [it for it in call.op.results if it.name in call.default_results()]

    def run(self) -> dict[str, Any]:
        """The results and gradients, without waiting for the device."""
        returned = self._port.function(**self._keywords)
        if returned is NotImplemented:
            raise NotImplementedError("it returned NotImplemented")
        results = _named_results(self._call, self._expected, returned)
        outs = {
            n: results[n] for n in self._douts if getattr(results.get(n), "requires_grad", False)
        }
        if not outs:
            return results
        import torch

        for name, out in outs.items():
            if out.shape != self._douts[name].shape:
                return results  # the judge names the wrong shape
        douts = [self._douts[name].to(out.device, out.dtype) for name, out in outs.items()]
        gradients = torch.autograd.grad(
            [*outs.values()], [*self._leaves.values()], douts, materialize_grads=True
        )
        return results | dict(zip(self._leaves, gradients, strict=True))

    def repeat(self, calls: int) -> None:
        """For timing, so with as little as possible beside the port's own work."""
        function, keywords = (
            (self.run, {}) if self._douts else (self._port.function, self._keywords)
        )
        for _ in range(calls):
            function(**keywords)

    def answer(self) -> Results:
        """One run's results as arrays, with the inputs that the op updates."""
        results, op = self.run(), self._call.op
        self._port.held.append((self._tensors, results))
        self._port.device.synchronize()
        may_change = {it.may_alias for it in op.outputs}
        for it in (it for it in op.inputs if it.name in self._tensors):
            after = as_array(self._tensors[it.name])
            if it.in_place:
                results[it.name] = after
            elif (
                it.name not in may_change
                and after.tobytes() != self._call.inputs[it.name].tobytes()
            ):
                raise WrongAnswerError(f"it changed its input `{it.name}`")
        arrays = {name: np.array(as_array(value)) for name, value in results.items()}
        for name in (name for name, array in arrays.items() if not is_number(array.dtype.name)):
            raise WrongAnswerError(f"its `{name}` is no array of numbers")
        return {name: arrays[name] for name in self._call.specs if name in arrays}


@contextlib.contextmanager
def grad_mode(port: Port, *, training: bool) -> Iterator[None]:
    if not port.device.has_autograd:
        yield
        return
    import torch

    with torch.set_grad_enabled(training):
        yield


def answers(port: Port, call: Call, layout: str) -> list[Results]:
    """What the port gives in inference and, if it has autograd, in training. The two may take
    different paths, so the first is left out only if the second has the same bits."""
    port.held.clear()
    with grad_mode(port, training=False):
        inferred = Invocation(port, call, layout, training=False).answer()
    if len(call.passes) < 2 or not port.device.has_autograd:
        return [inferred]
    try:
        with grad_mode(port, training=True):
            trained = Invocation(port, call, layout, training=True).answer()
    except NotImplementedError:
        return [inferred]
    except RuntimeError as error:
        if re.search("requires? grad", str(error)):  # from .numpy(), out= and their like
            return [inferred]
        raise
    is_same = all(
        n in trained and it.tobytes() == trained[n].tobytes() for n, it in inferred.items()
    )
    return [trained] if is_same else [trained, inferred]
