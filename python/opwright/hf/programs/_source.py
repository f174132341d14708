"""Access to a model that accepts only code which we know, and notes all that it reads."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opwright._torch import private as torch_private
from opwright.hf.layers._swap import UnrecognisedError, original_of
from opwright.nn._codes import FrozenCodes

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_PLAIN_TENSORS = Tensor, torch.nn.Parameter, FrozenCodes
_BASE = Module.__module__  # whose `forward` containers inherit


class Source:
    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._home = sys.modules[original_of(model).__module__]
        self._names = {module: name for name, module in model.named_modules()}
        self._known: set[Module] = {model}
        self.tensors: list[Tensor] = []
        self.attributes: dict[tuple[Module, str], None] = {}
        self.config_keys: dict[str, None] = {}

    def refusal(self, module: Module, reason: str) -> UnrecognisedError:
        name = self._names[module]
        return UnrecognisedError(f"`{name}` {reason}" if name else f"it {reason}")

    def option(self, key: str, default: Any = None) -> Any:
        self.config_keys[key] = None
        return getattr(self._config, key, default)

    def attribute(self, module: Module, name: str) -> Any:
        if not hasattr(module, name):
            raise self.refusal(module, f"has no `{name}`")
        self.attributes[module, name] = None
        return getattr(module, name)

    def child(self, module: Module, name: str) -> Any:
        if (child := torch_private.children_of(module).get(name)) is None:
            raise self.refusal(module, f"has no `{name}`")
        return child

    def optional_tensor(self, module: Module, name: str) -> Tensor | None:
        tables = torch_private.parameters_of(module), torch_private.buffers_of(module)
        has_it = any(table.get(name) is not None for table in tables)
        if not has_it and vars(module).get(name) is None:
            return None
        return self.tensor(module, name)

    def tensor(self, module: Module, name: str) -> Tensor:
        tables = {**torch_private.parameters_of(module), **torch_private.buffers_of(module)}
        tensor: Tensor | None = tables.get(name)
        if tensor is None:
            raise self.refusal(module, f"has no parameter or buffer `{name}`")
        if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided:
            raise self.refusal(module, f"has a `{name}` that is no plain tensor")
        if not tensor.is_cpu:
            raise self.refusal(module, f"is on the device {tensor.device}")
        if tensor.dtype not in (*_FLOATS, torch.int8, torch.uint8):
            raise self.refusal(module, f"is {tensor.dtype}")
        self.tensors.append(tensor)
        return tensor

    def kind(self, module: Module, *kinds: type | str) -> Any:
        """Which of `kinds` the module is: that very class, or a class of the model's own file whose
        name ends so. Subclasses and patched classes are none."""
        cls = original_of(module)
        name = cls.__name__
        is_at_home = cls.__module__ == self._home.__name__ and vars(self._home).get(name) is cls
        for kind in kinds:
            if (is_at_home and name.endswith(kind)) if isinstance(kind, str) else cls is kind:
                is_patched = not cls.forward.__module__.startswith((cls.__module__, _BASE))
                if is_patched or "forward" in vars(module):
                    raise self.refusal(module, "has a `forward` that something has replaced")
                self._known.add(module)
                return kind
        raise self.refusal(module, f"is a {cls.__module__}.{name}, whose code we do not know")

    def check_the_rest(self) -> None:
        """What was not read must do nothing in inference."""
        for module in self._names:
            if module not in self._known:
                self.kind(module, torch.nn.Dropout, torch.nn.Identity, torch.nn.ModuleList)
