"""Whether a model is still as it was when it was read."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from opwright._native import fingerprint
from opwright._torch import private as torch_private
from opwright.hf.layers._swap import original_of
from opwright.hf.programs._source import PLAIN_TENSORS, registered_attention

_structure_of = itemgetter("training", *torch_private.CHILDREN_AND_HOOKS)
_TABLES = *torch_private.CHILDREN_AND_HOOKS, *torch_private.TENSOR_TABLES
_forward_of = attrgetter("forward")


def _snapshot(value: Any) -> Any:
    """A copy of containers, which shares all else."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return value


def _scalars_of(modules: list[Any]) -> list[tuple[Any, str]]:
    scalar = int | float | str | None
    return [(m, name) for m in modules for name, v in vars(m).items() if isinstance(v, scalar)]


class Origin(Protocol):
    """What a decoder or an encoder was read from, besides the config."""

    @property
    def modules(self) -> Sequence[Any]: ...

    @property
    def attributes(self) -> Sequence[tuple[Any, str]]: ...


class _Glance(NamedTuple):
    watched: tuple[Any, ...]
    fingerprint: int
    children: Any
    copies: list[dict[Any, Any]]


class Guard:
    """Watches the origin of a reading, or the whole model if it could not be read.

    `holds` runs at every token. It first glances at all the modules' tables in one call, and looks
    at what matters only if anything has changed there. The model owns the guard and is not among
    what that refers to, so that `del model` frees it at once.

    Attributes:
        design: Equal for two states of a model that differ only in the values of their tensors.
    """

    def __init__(self, model: Any, origin: Origin | None) -> None:
        modules = origin.modules if origin else model.modules()
        modules = [module for module in modules if "training" in vars(module)]  # not TorchScript
        attributes = origin.attributes if origin else _scalars_of(modules)
        self._modules = [module for module in modules if module is not model]
        self._states: list[Any] = list(map(vars, self._modules))
        self._classes = list(dict.fromkeys(map(original_of, modules)))
        self._config = model.config
        self._own_names = ["training", *(name for owner, name in attributes if owner is model)]
        self._owners = [vars(owner) for owner, _ in attributes if owner is not model]
        self._names = [name for owner, name in attributes if owner is not model]
        values = map(dict.get, self._owners, self._names)
        self._mutable_attributes = [v for v in values if isinstance(v, list | tuple | dict)]
        self._settings = _snapshot(self._observe_settings(model))
        self._kinds = _snapshot(self._observe_kinds())
        self._structure = _snapshot(self._observe_structure(model))

        # Tensors cannot be compared by `==`. The functions of the model's file join them here.
        home = vars(sys.modules[original_of(model).__module__])
        functions = {name: f for name, f in home.items() if callable(f)}
        entries: list[tuple[dict[str, Any], str]] = [(home, name) for name in functions]
        for state in self._states:
            for name in filter(state.get, torch_private.TENSOR_TABLES):
                entries.append((state, name))
                if isinstance(state[name], dict):  # offloading puts its own mapping there
                    entries += zip(repeat(state[name]), state[name])
        self._tables, self._keys = zip(*entries, strict=True)
        self._values = list(map(dict.get, self._tables, self._keys))

        # `parameter.data = ...` keeps the object. An alias shows whether it kept the memory.
        self.tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._movable = [t for t in self.tensors if type(t) in PLAIN_TENSORS and t.is_cpu]
        with torch_private.without_torch_function():
            self._aliases = [tensor.data for tensor in self._movable]
        shapes = [(alias.shape, alias.dtype) for alias in self._aliases]
        self.design = self._settings, self._kinds, shapes, functions
        self._last_glance: _Glance | None = None

    def _observe_settings(self, model: Any) -> list[Any]:
        """What can change unseen by a glance."""
        return [
            list(map(_forward_of, self._classes)),
            list(map(vars(model).get, self._own_names)),
            self._mutable_attributes,
            vars(model.config),
            model.config is self._config,
            registered_attention(model),
        ]

    def _observe_kinds(self) -> list[Any]:
        return [*map(type, self._modules), *map(dict.get, self._owners, self._names)]

    def _observe_structure(self, model: Any) -> list[Any]:
        has_own_forward = map(contains, self._states, repeat("forward"))
        return [
            torch_private.children_of(model),
            *map(_structure_of, self._states),
            *has_own_forward,
        ]

    def _modules_are_unchanged(self, model: Any) -> bool:
        with torch_private.without_torch_function():
            return (
                self._observe_kinds() == self._kinds
                and self._observe_structure(model) == self._structure
                and all(map(is_, map(dict.get, self._tables, self._keys), self._values))
                and all(map(Tensor.is_set_to, self._movable, self._aliases))
            )

    def _glance(self, model: Any) -> _Glance:
        """The copies keep each object alive, so that no other can take its address."""
        states = [*self._states, *self._owners, *self._tables]
        states += [state.get(name) for state in self._states for name in _TABLES]
        states.append(torch_private.children_of(model))
        tables = {id(table): table for table in states if isinstance(table, dict)}.values()
        watched = *self._modules, *tables, *self._movable
        copies = list(map(dict, tables))
        return _Glance(watched, fingerprint(watched), torch_private.children_of(model), copies)

    def holds(self, model: Any) -> bool:
        try:
            if self._observe_settings(model) != self._settings:
                return False
            last = self._last_glance
            if (
                last is not None
                and fingerprint(last.watched) == last.fingerprint
                and torch_private.children_of(model) is last.children
            ):
                return True
            glance = self._glance(model)  # first, in case another thread is changing the model
            self._last_glance = glance if self._modules_are_unchanged(model) else None
            return self._last_glance is not None
        except (RuntimeError, ValueError):  # an array where a number was, or another device
            return False
