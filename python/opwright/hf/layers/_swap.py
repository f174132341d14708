"""Changing the code of one module, and of no other.

The module stays where it is, with its parameters and hooks. Only its class changes, to a subclass
of the same name.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from opwright._features import MissingNameError
from opwright._torch import private as torch_private
from opwright.hf._deferred import Deferred
from opwright.nn._codes import FrozenCodes
from opwright.nn._loading import CheckedLoad

_FLOATS = torch.float32, torch.bfloat16, torch.float16


class UnrecognisedError(Exception):
    """Says why a module is left alone."""


class Replacement(CheckedLoad):
    """A mixin that overrides the `forward` of a module's class."""

    kinds: ClassVar[dict[str, type[Replacement]]] = {}
    kind: ClassVar[str]  # stored in pickles, so it must never change
    label: ClassVar[str]
    _opwright: dict[str, Any]  # what `recognise` returned
    _original: ClassVar[Any]

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind, Replacement.kinds[kind] = kind, cls
        # That class wraps each subclass's `forward`, and only the outermost wrapper checkpoints.
        if issubclass(cls, GradientCheckpointingLayer):
            super().__init_subclass__()

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        """Whether the module is of the sort that this replaces."""
        raise NotImplementedError

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        """The settings that reproduce the module, or an `UnrecognisedError`."""
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        """More attributes of the subclass."""
        return {}

    def describe(self) -> str:
        return self.label

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._reduce_to(self.__getstate__())  # type: ignore[no-untyped-call]

    def _reduce_to(self, state: Any) -> tuple[Any, ...]:
        return _rebuild, (self.kind, self._original), state


@functools.cache
def _subclass(kind: str, original: Any) -> Any:
    mixin = Replacement.kinds[kind]
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"_original": original, **names, **mixin.members_for(original)}
    return type(original.__name__, (mixin, original), members)


def _rebuild(kind: str, original: Any) -> Any:
    """For unpickling. A module whose code is unknown in this environment keeps its own class."""
    torch_private.MODULES.check()
    try:
        return object.__new__(_subclass(kind, original))
    except (UnrecognisedError, MissingNameError) as reason:
        warnings.warn(f"{original.__name__} is no longer accelerated: {reason}", stacklevel=2)
        return object.__new__(original)


def original_of(module: Any) -> Any:
    return getattr(module, "_original", type(module))


def swap(module: Any, mixin: type[Replacement], settings: dict[str, Any], **members: Any) -> None:
    """Changes the class, its settings and any other `members` in one step.

    Python handles Ctrl-C only between bytecodes, and none runs inside this `map`.
    """
    members |= {"_opwright": settings, "__class__": _subclass(mixin.kind, original_of(module))}
    list(map(functools.partial(object.__setattr__, module), members, members.values()))


def unswap(module: Any) -> None:
    module.__class__ = module._original  # first, since only the subclass needs the settings
    vars(module).pop("_opwright", None)


def can_run(*tensors: torch.Tensor) -> bool:
    """Checked at each call, since a model may be moved or converted at any time."""
    return all(tensor.is_cpu and tensor.dtype in _FLOATS for tensor in tensors)


def check_can_run(module: torch.nn.Module) -> None:
    if "forward" in vars(module):
        raise UnrecognisedError("something else has replaced its `forward`")
    for tensor in module.parameters():
        if type(tensor) not in (torch.nn.Parameter, Deferred, FrozenCodes):
            raise UnrecognisedError(f"it has a parameter of type {type(tensor).__name__}")
        if not tensor.is_cpu:
            raise UnrecognisedError(f"it is on the device {tensor.device}")
        if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
            raise UnrecognisedError(f"it is {tensor.dtype}")


def is_watched(module: Any) -> bool:
    """Whether a user's code would miss a call that we skip, or see one that we change."""
    return module is not None and (
        torch_private.has_forward_hooks(module)
        or (torch.is_grad_enabled() and torch_private.has_backward_hooks(module))
        or "forward" in module.__dict__
    )


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


# ---- Recognising code by what it computes ----


def fixed_randn(*shape: int) -> torch.Tensor:
    """Normal random numbers that depend on the shape alone. torch's global generator is unused."""
    source = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")


def results_match(ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(ours(), theirs(), rtol=2e-5, atol=2e-5, check_dtype=False)
    except MissingNameError:
        raise
    except Exception:  # unknown code may fail in any way
        return False
    return True


# ---- Running transformers' code with our functions in place of its own ----


class Proxy:
    """Stands for a module, with some attributes changed."""

    def __init__(self, module: Any, **changes: Any) -> None:
        self._module = module
        vars(self).update(changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def innermost(function: Any) -> Any:
    """Unwraps decorators, and the module in which the `kernels` package may wrap a function."""
    while True:
        if isinstance(function, torch.nn.Module):
            cells = type(function).forward.__closure__ or ()
            inner = next((c.cell_contents for c in cells if callable(c.cell_contents)), None)
        else:
            inner = getattr(function, "__wrapped__", None)
        if inner is None:
            return function
        function = inner


def with_globals(function: Any, changes: dict[str, Any]) -> Any:
    """A copy of a function, and of its decorators, with some of its globals replaced."""
    inner, closure = getattr(function, "__wrapped__", None), function.__closure__
    namespace = function.__globals__
    if inner is None:
        # Given `__name__`, torch.compile would look the globals up in the real module.
        namespace = {key: value for key, value in namespace.items() if key != "__name__"} | changes
    elif any(cell.cell_contents is inner for cell in closure or ()):
        changed = with_globals(inner, changes)
        closure = tuple(
            types.CellType(changed) if cell.cell_contents is inner else cell for cell in closure
        )
    else:
        raise UnrecognisedError(f"`{function.__name__}` has an unknown decorator")
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    if inner is not None:
        vars(copy)["__wrapped__"] = changed  # so that the copy can be changed in turn
    return copy


def names_in(function: Any) -> set[str]:
    """The globals and attributes that a function mentions."""
    code = getattr(innermost(function), "__code__", None)
    return set(code.co_names if code else ())
