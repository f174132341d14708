"""Where a port's tensors live: on a device of torch, or in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright import _host, _native
from opwright.testing._arrays import FLOATS, Array, as_tensor, cast, has_torch


def _in_layout(array: Array, layout: str) -> tuple[Array, Callable[[Any], Any]]:
    """A dense buffer, and how to take a view with the array's values from it. Bytes stay dense,
    since they may be a packed matrix."""
    if array.dtype == np.uint8:
        return array, lambda buffer: buffer
    if layout == "transposed" and array.ndim >= 2:
        return array.swapaxes(-1, -2), lambda buffer: buffer.swapaxes(-1, -2)
    if layout != "sliced" or not array.ndim:
        return array, lambda buffer: buffer
    # Rows as if split from wider ones. What lies between them spoils the result if it is read.
    before, after, length = 8, 8, array.shape[-1]
    junk = np.nan if array.dtype.name in FLOATS else 1
    buffer = cast(np.full((*array.shape[:-1], before + length + after), junk), array.dtype.name)
    buffer[..., before : before + length] = array
    return buffer, lambda buffer: buffer[..., before : before + length]


class Device:
    def __init__(self, name: str | None) -> None:
        self.name = str(name or ("cpu" if has_torch() else "numpy")).strip().lower()
        self.has_autograd = self.name != "numpy" and has_torch()
        if self.has_autograd:
            try:
                self.put(np.zeros(1, np.float32), "contiguous").cpu()
            except Exception as error:  # each back end has its own
                reason = str(error).partition("\n")[0]
                raise ValueError(f"torch cannot use the device {self.name!r}: {reason}") from None
        elif self.name not in ("numpy", "cpu"):
            raise ValueError(f"the device {self.name!r} needs torch, which is not installed")

    def _module(self) -> Any:
        import torch

        return torch.get_device_module(torch.device(self.name))

    def describe(self) -> str:
        if self.name.partition(":")[0] in ("cpu", "numpy"):
            return f"{self.name} ({_native.machine()[0]})"
        name_of = getattr(self._module(), "get_device_name", None)
        return f"{self.name} ({name_of(self.name)})" if name_of else self.name

    def dtype(self, name: str) -> Any:
        if not self.has_autograd:
            return _host.numpy_dtype(name)
        import torch

        return getattr(torch, name)

    def put(self, array: Array, layout: str) -> Any:
        """A copy. The view is taken on the device, since moving a tensor may make it dense."""
        buffer, view = _in_layout(array, layout)
        if not self.has_autograd:
            return view(np.array(buffer, order="C"))
        return view(as_tensor(buffer).to(self.name))

    def synchronize(self) -> None:
        if self.has_autograd and not self.name.startswith("cpu"):
            import torch

            device = torch.device(self.name)
            self._module().synchronize(*[device] * (device.index is not None))
