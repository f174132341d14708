"""A base model whose `forward` runs `step` when it can honour the call, and else the modules."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import opwright
from opwright._features import MissingNameError
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._patches import is_patched
from opwright.hf.layers._swap import Replacement, UnrecognisedError, can_run, original_of
from opwright.hf.programs._call import INNER_OUTPUTS
from opwright.hf.programs._guard import Guard, Origin

_READING = threading.RLock()


class Path(Protocol):
    """What a model needs to run as programs."""

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output of `forward`. None leaves the call to the modules."""


class _Reading(NamedTuple):
    guard: Guard
    path: Path | str  # or why there is none


class BaseModel(Replacement):
    """It reads itself at the first call that `step` might serve, and again after each change.

    `_opwright` holds that "reading", and the last design that passed the trial, as "agreed".
    Only its other `settings` are copied or pickled.
    """

    label = "programs, for the calls that they serve"
    config: Any

    @functools.cached_property
    def _opwright(self) -> dict[str, Any]:  # type: ignore[override]
        """For a model that was made by `type(accelerated)(config)`."""
        return {}

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        """Whatever else stands in the way may pass, as an adapter does when it is merged."""
        torch_private.PROGRAMS.check()
        if "forward" in vars(module):
            raise UnrecognisedError("something else has replaced its `forward`")
        if not can_run(first := next(module.parameters())):
            raise UnrecognisedError(f"it is {first.dtype} on the device {first.device}")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        torch_private.PROGRAMS.check()

        @functools.wraps(original.forward)  # `generate` reads its signature
        def forward(self: BaseModel, *args: Any, **kwargs: Any) -> Any:
            output, refusal = None, None
            if not torch.compiler.is_compiling():
                try:
                    output = self._serve(args, kwargs)
                except (ValueError, IndexError) as error:
                    refusal = str(error)  # such as a bad token id, which transformers reports next
            if output is None:
                output = original.forward(self, *args, **kwargs)
            if refusal:
                warnings.warn(f"a call took the slower module path: {refusal}", stacklevel=2)
            return output

        return {"forward": forward}

    def _read_origin(self) -> Origin:
        """The model as plain data. This and the next two raise an `UnrecognisedError`."""
        raise NotImplementedError

    def _try(self, origin: Any) -> type:
        """Compares `step` with the model's own `forward`, and gives the class of its output."""
        raise NotImplementedError

    def _new_path(self, origin: Any, output_class: type) -> Path:
        raise NotImplementedError

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self.path()
        try:
            return None if isinstance(path, str) else path.serve(args, kwargs)
        except opwright.Program.Stale:  # a storage has moved under its tensors
            self.forget()
            return None

    def path(self) -> Path | str:
        """For a call here and now. A string says why the modules must run."""
        if _is_intercepted():
            return "a tracer, a mode or a global hook is active"
        reading = self._opwright.get("reading")
        if reading is not None and not reading.guard.holds(self):
            reading = self._opwright["reading"] = None
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        if torch.is_grad_enabled():
            tensors = reading.guard.tensors if reading else chain(self.parameters(), self.buffers())
            if any(map(attrgetter("requires_grad"), tensors)):
                return "it needs gradients"
        return (reading or self._read()).path

    def _read(self) -> _Reading:
        with _READING:
            reading: _Reading | None = self._opwright.get("reading")
            if reading is None:  # or else another thread has just read it
                reading = self._opwright["reading"] = _read(self, self._opwright)
        return reading

    def forget(self) -> None:
        """Lets go of the weights, which the next call would otherwise be the first to notice."""
        self._opwright["reading"] = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.forget()
        return self._original._apply(self, fn, recurse)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*arguments, **options)

    def settings(self) -> dict[str, Any]:
        return {k: value for k, value in self._opwright.items() if k not in ("reading", "agreed")}

    def __getstate__(self) -> dict[str, Any]:
        return {**self._original.__getstate__(self), "_opwright": self.settings()}


def _is_intercepted() -> bool:
    return (
        torch_private.is_traced()
        or torch_private.has_function_modes()
        or torch_private.has_global_forward_hooks()
    )


def _read(model: BaseModel, memory: dict[str, Any]) -> _Reading:
    origin = None
    try:
        _check_is_plain(model)
        origin = model._read_origin()
        guard = Guard(model, origin)
        design, output_class = memory.get("agreed", (None, None))
        if design != guard.design:
            output_class = model._try(origin)
            memory["agreed"] = guard.design, output_class
        return _Reading(guard, model._new_path(origin, output_class))
    except (UnrecognisedError, MissingNameError) as reason:
        return _Reading(Guard(model, origin), str(reason))


def _check_is_plain(model: Any) -> None:
    """Hooks on the base model itself run around its `forward`, and so on either path."""
    cls = original_of(model)
    if is_patched(cls.forward) or cls.forward.__module__ != cls.__module__:
        raise UnrecognisedError("something else has replaced its `forward`")
    for name, module in model.named_modules():
        if module.training:
            raise UnrecognisedError(f"{f'`{name}`' if name else 'it'} is in training mode")
        # The first call that asks for hidden states leaves hooks behind, which idle in others.
        hooks = torch_private.forward_pre_hooks_of(module), torch_private.forward_hooks_of(module)
        if name and not all(map(transformers_private.are_capturing_hooks, hooks)):
            raise UnrecognisedError(f"`{name}` has hooks")
    for name in INNER_OUTPUTS:
        if (value := getattr(model.config, name, None)) is not None and value is not False:
            raise UnrecognisedError(f"its config has {name}={value}")
    attention = transformers_private.attention_implementation_of(model.config)
    if attention not in ("eager", "sdpa"):
        raise UnrecognisedError(f"its attention implementation is {attention!r}")
