"""What the states of all layers have in common."""

from __future__ import annotations

import copy
from typing import Any, Self

import torch

from opwright._torch import recomputation


class State:
    """What a layer remembers between calls."""

    # A state that a checkpointed function makes for itself is made anew when that is recomputed.
    _is_recomputed = False

    def __init__(self) -> None:
        self._is_recomputed = not torch.compiler.is_compiling() and recomputation.is_in_backward()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        State.__init__(self)

    def __copy__(self) -> Self:
        """Layers write into a state's tensors, so a copy must have its own."""
        return copy.deepcopy(self)

    def _unless_recomputed(self, value: torch.Tensor, layer: torch.nn.Module) -> torch.Tensor:
        """Returns `value`, or raises if checkpointing is about to advance this state again."""
        if not self._is_recomputed:
            value = recomputation.unless_recomputed(value, type(layer).__name__, "state")
        return value
