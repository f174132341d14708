"""The tensors through which quantized weights are seen from outside their layers.

A plain tensor would take any write, though floats are cut to whole numbers and a write to a copy is
lost. Views of these tensors are guarded too. What is computed or unpickled from them is plain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.overrides import get_default_nowrap_functions

from opwright._torch import private
from opwright._torch.private import tree_leaves, tree_map, version_of

_Sync = Callable[[torch.Tensor], object]

# ---- How a tensor of codes stands to its layer ----


class _Link:
    """This one has nothing to do: the tensor is the layer's own memory."""

    def before_use(self) -> None:
        pass

    def before_write(self) -> None:
        """Only writes that are known by their name come here."""

    def after_write(self) -> None:
        pass

    def attach(self, view: torch.Tensor) -> Codes:
        return view.as_subclass(Codes)


class _Copy(_Link):
    """The tensor is an unpacked copy."""

    def attach(self, view: torch.Tensor) -> Codes:
        with torch.inference_mode(False):
            codes = _with_version(view).as_subclass(Codes)
        codes._link = self
        return codes


class _ReadOnlyCopy(_Copy):
    def __init__(self, refusal: str) -> None:
        self.refusal = refusal

    def before_write(self) -> NoReturn:
        raise RuntimeError(self.refusal)

    after_write = before_write


class _UnusableCopy(_ReadOnlyCopy):
    before_use = _ReadOnlyCopy.before_write


class _LiveCopy(_Copy):
    """Keeps `codes` and `packed` alike, as if they shared their memory."""

    def __init__(
        self, codes: torch.Tensor, packed: torch.Tensor, read: _Sync, write: _Sync
    ) -> None:
        self.codes, self.packed, self.version = _with_version(codes), packed, version_of(packed)
        self.read, self.write = read, write

    def before_use(self) -> None:
        if self.version != version_of(self.packed):
            self.read(self.codes)
            self.version = version_of(self.packed)

    def after_write(self) -> None:
        self.version = -1  # if the values are refused, the next use reads the old ones again
        self.write(self.codes)
        self.version = version_of(self.packed)


def _with_version(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that has a version even if it is made in inference mode."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *place)


# ---- The tensors ----

# `__get__` stands for properties: `dtype`, `shape`, and views such as `T`, which are guarded too.
_READS_NO_VALUES = {"__get__", "__len__", "size", "dim", "numel"}


class Codes(torch.Tensor):
    """Refuses floats, and tells its link of each use."""

    _link = _Link()

    @classmethod
    @private.not_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with private.without_torch_function():
            arguments = *args, *(kwargs or {}).values()
            if _is_in_place(func):
                _check_write(arguments[0], arguments[1:])
            used = _codes_in(arguments)
            if getattr(func, "__name__", "") not in _READS_NO_VALUES:
                for codes in used:
                    codes._link.before_use()
            versions = [version_of(codes) for codes in used]
            result = func(*args, **(kwargs or {}))
            for codes, version in zip(used, versions, strict=True):
                if version_of(codes) != version:
                    codes._link.after_write()
            # A `_base` of this class would have a base of its own, without end.
            if isinstance(result, torch.Size) or func in get_default_nowrap_functions():
                return result
            return tree_map(lambda value: _guarding_views(value, used), result)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """The one write that does not pass through `__torch_function__`."""
        self._link.before_write()
        return super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._link.before_use()
        return plain(self).__reduce_ex__(protocol)


class FrozenCodes(torch.nn.Parameter, Codes):
    """A parameter that stays frozen when its model is told to learn."""

    __torch_function__ = Codes.__dict__["__torch_function__"]  # Parameter turns it off

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return frozen(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(plain(self), requires_grad=False).__reduce_ex__(protocol)


def _codes_in(values: Any) -> list[Codes]:
    return [value for value in tree_leaves(values) if isinstance(value, Codes)]


def _is_in_place(func: Callable[..., Any]) -> bool:
    """Whether it changes the values of its first argument."""
    name = getattr(func, "__name__", "")
    if name in ("requires_grad_", "share_memory_", "detach_"):
        return False
    is_assignment = name == "__setitem__" or func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
    return is_assignment or (name.endswith("_") and not name.endswith("__"))


def _check_write(targets: Any, sources: Any) -> None:
    """With `out=`, PyTorch itself refuses floats."""
    for target in _codes_in(targets):
        target._link.before_write()
        if not target.is_floating_point() and any(map(_is_float, tree_leaves(sources))):
            raise RuntimeError(
                "quantized weights cannot take floats, which would be cut to whole numbers; "
                "change the float weights first, then quantize"
            )


def _is_float(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return isinstance(value, float | np.floating)


def _guarding_views(value: Any, used: list[Codes]) -> Any:
    for codes in used:
        if isinstance(value, np.ndarray) and np.may_share_memory(value, codes.numpy()):
            value.flags.writeable = False  # we would not see NumPy write
        elif type(value) is torch.Tensor and private.is_alias_of(value, codes):
            return codes._link.attach(value)
    return value


# ---- Making them ----


def read_only(copy: torch.Tensor, refusal: str) -> Codes:
    return _ReadOnlyCopy(refusal).attach(copy)


def unusable(copy: torch.Tensor, refusal: str) -> Codes:
    """It shows its dtype, shape and device, but not its values."""
    return _UnusableCopy(refusal).attach(copy)


def linked(codes: torch.Tensor, packed: torch.Tensor, read: _Sync, write: _Sync) -> Codes:
    """`codes`, which were unpacked from `packed`, such that a write to either reaches the other.

    `read` fills its argument from `packed`, and `write` does the reverse.
    """
    return _LiveCopy(codes, packed, read, write).attach(codes)


def unlinked(tensor: torch.Tensor) -> torch.Tensor:
    """Its present values, in a plain tensor."""
    if isinstance(tensor, Codes):
        tensor._link.before_use()
    return plain(tensor)


def in_place(codes: torch.Tensor) -> Codes:
    """For `codes` that are a layer's own memory."""
    return _Link().attach(codes)


def frozen(codes: torch.Tensor) -> FrozenCodes:
    return FrozenCodes(plain(codes), requires_grad=False)


def plain(codes: torch.Tensor) -> torch.Tensor:
    """The same memory and version, without the checks and their cost."""
    with private.without_torch_function():
        return codes.detach()
