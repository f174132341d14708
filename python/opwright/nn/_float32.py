"""Layers that keep some of their tensors in float32, whatever the dtype of the rest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from opwright._torch import private
from opwright.nn._casts import keeping_dtypes
from opwright.nn._loading import refuse_codes


class KeepsFloat32(torch.nn.Module):
    """Neither a cast nor `load_state_dict(assign=True)` narrows the members in `_float32`.

    So `Layer().to(dtype)` has the dtypes of `Layer(dtype=dtype)`.
    """

    _float32: ClassVar[tuple[str, ...]]  # the names of parameters, buffers and child modules

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        private.MODULES.check()
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        private.MODULES.check()
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _float32_tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for name, tensor in itertools.chain(self.named_parameters(), self.named_buffers())
            if name.partition(".")[0] in self._float32 and tensor.dtype == torch.float32
        }

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        tensors = self._float32_tensors().values()
        grads = [tensor.grad for tensor in tensors if tensor.grad is not None]
        super()._apply(keeping_dtypes(fn, *tensors, *grads), recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """`state_dict` is PyTorch's copy, from which the child modules load next."""
        refuse_codes(self, state_dict, prefix)
        for key in (prefix + name for name in self._float32_tensors()):
            if isinstance(state_dict.get(key), torch.Tensor):
                state_dict[key] = state_dict[key].float()
        super()._load_from_state_dict(state_dict, prefix, *rest)
