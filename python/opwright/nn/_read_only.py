"""A copy of a layer's weights that refuses writes, since they would not reach the layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch._compile import _disable_dynamo
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map

_REFUSAL = (
    "QuantLinear.weight is a read-only copy of packed int8 codes. Assign codes to it, use "
    "load_state_dict or from_float, or clone() it for a tensor of your own"
)


class ReadOnly(torch.Tensor):
    """Its views are read-only too. What is computed or copied from it is a plain tensor."""

    @classmethod
    @_disable_dynamo  # torch.compile cannot trace this; `compiler.disable` would import it now
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == torch.Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(_REFUSAL)
        guarded = [value for value in tree_leaves((args, kwargs)) if isinstance(value, cls)]

        def guard_views(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                value.flags.writeable = not any(
                    np.may_share_memory(value, other.numpy()) for other in guarded
                )
            elif type(value) is torch.Tensor and any(
                torch._C._is_alias_of(value, other)  # type: ignore[attr-defined]
                for other in guarded
            ):
                return read_only(value)
            return value

        # Every write, however it is spelled, advances the version of its tensor.
        with torch._C.DisableTorchFunctionSubclass():
            versions = [tensor._version for tensor in guarded]
            result = func(*args, **(kwargs or {}))
            if versions != [tensor._version for tensor in guarded]:
                raise RuntimeError(_REFUSAL)
            # A read-only `_base` would have a base of its own, without end.
            if isinstance(result, torch.Size) or func in get_default_nowrap_functions():
                return result
            return tree_map(guard_views, result)

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:
        """The one write that does not pass through `__torch_function__`."""
        raise RuntimeError(_REFUSAL)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)


def read_only(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # a tensor that is made in that mode has no version
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *place).as_subclass(ReadOnly)
