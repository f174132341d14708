"""Attention modules. Each runs its own `forward`, in which `ALL_ATTENTION_FUNCTIONS` is ours.

The model keeps the name of its implementation, which also selects its masks and other code, so
nothing changes in its config or for other models.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import Cache

from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._cache import grow_in_place
from opwright.hf.layers._attention_function import AttentionFunction
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    innermost,
    names_in,
    with_globals,
)

Function = Callable[..., Any]

_TABLE = "ALL_ATTENTION_FUNCTIONS"

_replacement_of = functools.cache(AttentionFunction)


class _Table(Mapping[str, Function]):
    """The model's table of attention functions, with ours in place of those that we know."""

    def __init__(self, theirs: Any, known: list[AttentionFunction]) -> None:
        self.theirs, self.known = theirs, known

    def _replace(self, function: Function) -> Function:
        for ours in self.known:
            if ours.theirs is function:
                return ours
        return function

    def get_interface(self, attn_implementation: str, default: Function) -> Function:
        return self._replace(self.theirs.get_interface(attn_implementation, default))

    def __getitem__(self, name: str) -> Function:
        return self._replace(self.theirs[name])

    def __iter__(self) -> Iterator[str]:
        yield from self.theirs

    def __len__(self) -> int:
        return len(self.theirs)


class Snapshot:
    """A class's `forward`, and the globals that it uses, as they are now."""

    def __init__(self, original: Any) -> None:
        self.source = original.forward
        self.namespace = getattr(innermost(self.source), "__globals__", {})
        names = names_in(self.source) & self.namespace.keys()
        self.globals = {name: self.namespace[name] for name in names}

    def is_current(self, original: Any) -> bool:
        """Libraries patch transformers' classes and functions, and a copy would miss that."""
        if original.forward is not self.source:
            return False
        return all(self.namespace.get(name) is value for name, value in self.globals.items())


class _Copy(Snapshot):
    """A class's `forward` on our table."""

    def __init__(self, original: Any) -> None:
        transformers_private.ATTENTION.check()
        super().__init__(original)
        used = self.globals
        if _TABLE not in used:
            raise UnrecognisedError(f"its `forward` does not use `{_TABLE}`")
        eager = [used[name] for name in used if name.endswith("eager_attention_forward")]
        known = [*map(_replacement_of, [transformers_private.sdpa_attention_forward, *eager])]
        self.knows_sdpa = bool(known[0].cases)
        self.knows_eager = any(function.cases for function in known[1:])
        self.forward = with_globals(self.source, {_TABLE: _Table(used[_TABLE], known)})


_COPIES: dict[type, _Copy] = {}


def _refresh_copy(original: type) -> _Copy:
    if original not in _COPIES or not _COPIES[original].is_current(original):
        _COPIES[original] = _Copy(original)
    return _COPIES[original]


def _implementation_of(module: Any) -> Any:
    return transformers_private.attention_implementation_of(getattr(module, "config", None))


# What each module was last asked with gradients on, which a checkpoint's second run must repeat.
_WAS_ASKED: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()


def _is_asked_for_weights(module: torch.nn.Module) -> bool:
    """An eager function always returns the softmax's weights, and the op never has them. They may
    be read without a keyword that reaches the function."""
    if torch.compiler.is_compiling() or torch_private.RECOMPUTATION.reason:
        return True  # for all that we can tell
    if not transformers_private.are_capturing_hooks(torch_private.forward_hooks_of(module)):
        is_asked = True
    elif torch_private.current_graph_task_id() != -1:
        return _WAS_ASKED.get(module, True)
    else:
        is_asked = transformers_private.may_collect_attentions()
    if torch.is_grad_enabled() or module not in _WAS_ASKED:
        _WAS_ASKED[module] = is_asked
    return is_asked


class Attention(Replacement, kind="attention"):
    label = "attention"
    _takes_any_cache_layer: bool

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return _TABLE in names_in(type(module).forward)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        copy, name = _refresh_copy(type(module)), _implementation_of(module)
        if name not in ("sdpa", "eager", None):
            raise UnrecognisedError(f"its attention is set to {name!r}")
        if not (copy.knows_sdpa if name == "sdpa" else copy.knows_eager):
            raise UnrecognisedError(f"its {name or 'eager'} attention is not one that we know")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        _refresh_copy(original)  # for an unpickled module, which is not recognised again
        # A model that names the class of a cache's layers may demand that very one, as Dory does.
        home = getattr(sys.modules.get(original.__module__), "__dict__", {})
        return {"_takes_any_cache_layer": "DynamicLayer" not in home}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() and self._takes_any_cache_layer:
            for given in (*args, *kwargs.values()):
                if isinstance(given, Cache):
                    grow_in_place(getattr(given, "self_attention_cache", given))
        copy = _COPIES[self._original]
        needs_weights = _implementation_of(self) != "sdpa" and _is_asked_for_weights(self)
        if needs_weights or not copy.is_current(self._original):
            return self._original.forward(self, *args, **kwargs)
        return copy.forward(self, *args, **kwargs)
