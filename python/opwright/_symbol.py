"""The tensors of a program that is being recorded."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from opwright import _host, _native, _ops

_SIZES = {"int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4}
_SIZES |= {"int64": 8, "float64": 8}


class Symbol:
    """A tensor that has a shape and a dtype, but no values yet. An op that gets one is recorded.

    Its views are spelled as in torch and NumPy, so one function serves both arrays and symbols.
    """

    # NumPy computes the views, on a stand-in whose memory is never touched.
    __slots__ = "_dtype", "_is_torch", "_origin", "_stand_in"

    def __init__(
        self, origin: _native.Origin, stand_in: NDArray[Any], dtype: str, is_torch: bool
    ) -> None:
        self._origin = origin
        self._stand_in = stand_in
        self._dtype = dtype
        self._is_torch = is_torch

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stand_in.shape

    @property
    def ndim(self) -> int:
        return self._stand_in.ndim

    @property
    def dtype(self) -> Any:
        """torch's if the symbol comes from one that was given torch's, and else NumPy's."""
        if self._is_torch:
            return getattr(sys.modules["torch"], self._dtype)
        return _host.numpy_dtype(self._dtype)

    def new_empty(self, shape: Sequence[int], dtype: Any = None) -> Symbol:
        """Another temporary of the same program."""
        return new_symbol(
            self._origin[0], shape, self._dtype if dtype is None else dtype, self._is_torch
        )

    def _record_copy(self, op: str, name: str, target: Any) -> None:
        """For an op's argument that is written after the call, such as `final_states_out`."""
        try:
            _ops.multiply_add(cast(Any, self), out_dtype=self._dtype, out=target)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{op}: `{name}` cannot take a copy of {self}") from error

    def __repr__(self) -> str:
        return f"<{self._dtype}{list(self.shape)} of a program>"

    # ---- Views ----

    def _view(self, stand_in: NDArray[Any]) -> Symbol:
        return Symbol(self._origin, stand_in, self._dtype, self._is_torch)

    def __getitem__(self, index: Any) -> Symbol:
        items = index if type(index) is tuple else (index,)
        for item in items:
            is_int = type(item) is int or isinstance(item, np.integer)
            if not (is_int or item is None or item is ... or type(item) is slice):
                raise TypeError(
                    f"a program's tensor takes ints, slices, ... and None as indices, got {item!r}"
                )
        # Without an ellipsis, a single element would be a copy.
        return self._view(self._stand_in[items if ... in items else (*items, ...)])

    def reshape(self, *shape: Any) -> Symbol:
        view = self._stand_in.reshape(*shape)
        if view.size and not np.may_share_memory(view, self._stand_in):
            raise ValueError(
                f"this view of shape {list(self.shape)} has strides that cannot be reshaped to "
                f"{list(view.shape)} without a copy"
            )
        return self._view(view)

    def expand(self, *shape: Any) -> Symbol:
        """Repeats axes of size 1, as torch's does. The view cannot be written."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        if len(sizes) < self.ndim:
            raise ValueError(f"cannot expand {self} to fewer axes, {list(sizes)}")
        own = (1,) * (len(sizes) - self.ndim) + self.shape
        sizes = [kept if size == -1 else size for size, kept in zip(sizes, own, strict=True)]
        return self._view(np.broadcast_to(self._stand_in, sizes))

    def swapaxes(self, first: int, second: int) -> Symbol:
        return self._view(self._stand_in.swapaxes(first, second))

    @property
    def T(self) -> Symbol:
        return self._view(self._stand_in.T)

    @property
    def mT(self) -> Symbol:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        return len(self._stand_in)

    # ---- Whatever needs its values would be left out of the program ----

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a program's tensor has no values; only Opwright's ops and views can be recorded"
        )

    __array__ = __bool__ = __eq__ = __ne__ = __setitem__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __matmul__ = __rmatmul__ = __neg__ = _refuse
    __hash__ = object.__hash__


def new_symbol(handle: object, shape: Sequence[int], dtype: Any, is_torch: bool = False) -> Symbol:
    name = dtype if isinstance(dtype, str) else _host.dtype_name(dtype)
    if name not in _SIZES:
        raise TypeError(f"Program: `dtype` must be one of {', '.join(_SIZES)}, got {dtype!r}")
    stand_in = np.empty(shape, f"u{_SIZES[name]}")
    origin = _native.program_tensor(handle, name, stand_in)
    return Symbol(origin, stand_in, name, is_torch or type(dtype).__module__ == "torch")
