"""How a module holds low-bit matrices: packed in memory, and plain wherever they leave it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from opwright._torch import private
from opwright.nn._casts import keeping_dtypes
from opwright.nn._codes import linked, unlinked
from opwright.nn._group_state import Entries, entries_in, entries_of, faults_of_groups, groups_of
from opwright.nn._groups import Groups
from opwright.nn._loading import State, faults_of_shape
from opwright.nn._quantized import Quantized, has_same_bytes


class Matrices(NamedTuple):
    """One packed matrix [n, .], or a stack of them [E, n, .]."""

    packed: Tensor
    form: Groups  # the shapes and dtypes of each matrix, as tensors on the meta device

    @classmethod
    def of(cls, groups: Groups) -> Matrices:
        return cls(groups.pack(), _form_of(groups))

    @classmethod
    @torch.inference_mode(False)
    def stacking(cls, parts: Iterable[Groups], count: int) -> Matrices:
        """Only one of the parts need exist at a time."""
        stack, given = None, 0
        for given, one in enumerate(map(cls.of, parts), 1):
            stack = stack or cls(one.packed.new_empty(count, *one.packed.shape), one.form)
            if _design_of(one.form) != _design_of(stack.form):
                raise ValueError(f"matrix {given - 1} has another shape or format than the first")
            stack.packed[given - 1 : given] = one.packed
        if stack is None or given != count:
            raise ValueError(f"a stack of {count} matrices cannot be made of {given}")
        return stack

    @classmethod
    def from_entries(cls, entries: Entries) -> Matrices:
        entries = {field: unlinked(tensor) for field, tensor in entries.items()}
        if entries["codes"].ndim == 2:
            return cls.of(groups_of(entries))
        count = len(entries["codes"])
        return cls.stacking((groups_of(entries, index) for index in range(count)), count)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.packed.shape[:-1], self.form.in_features

    def each(self) -> Iterator[Groups]:
        for packed in self.packed if self.packed.ndim == 3 else [self.packed]:
            yield Groups.unpack(packed) if _has_values(packed) else self.form

    def entries(self) -> Entries:
        parts = list(map(entries_of, self.each()))
        if self.packed.ndim == 2:
            return parts[0]
        stacks = {field: torch.stack([part[field] for part in parts]) for field in parts[0]}
        return stacks | {"format": parts[0]["format"]}

    def zeroed(self) -> Matrices:
        zeros = zeros_like(self.form)
        if self.packed.ndim == 2:
            return self.of(zeros)
        return self.stacking([zeros] * len(self.packed), len(self.packed))

    # ---- Entries that behave as if they were the packed memory ----

    def live_entries(self) -> Entries:
        entries = self.entries()
        for field in self.form.tensors() if _has_values(self.packed) else ():
            sync = partial(self._read, field), partial(self._write, field)
            entries[field] = linked(entries[field], self.packed, *sync)
        return entries

    def _read(self, field: str, tensor: Tensor) -> None:
        tensor.copy_(self.entries()[field])

    def _write(self, field: str, tensor: Tensor) -> None:
        self.packed.copy_(self.from_entries(self.entries() | {field: tensor}).packed)


def _has_values(packed: Tensor) -> bool:
    return type(packed) is Tensor and not packed.is_meta  # nor is it fake


def _form_of(groups: Groups) -> Groups:
    return groups.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def _design_of(form: Groups) -> list[Any]:
    return [(v.shape, v.dtype) if isinstance(v, Tensor) else v for v in vars(form).values()]


def zeros_like(form: Groups) -> Groups:
    zeros = form.map(lambda tensor: torch.zeros_like(tensor, device="cpu"))
    if form.order is None:
        return zeros
    return replace(zeros, order=torch.arange(form.in_features, dtype=torch.int32, device="cpu"))


def buffer_for(name: str) -> str:
    return f"_packed_{name}"


class HoldsGroups(Quantized):
    """A mixin for a module with `Matrices` by name. Each is a buffer, but not in the state dict.

    A module that shares another's has no buffer, but refers to that module. So the two stay one
    when the buffer is replaced, and through copies and pickles.
    """

    _forms: dict[str, Groups]  # the `form` of each, by its name
    _lender: HoldsGroups | None = None  # whose it shares; a child would be listed twice

    @property
    def _holder(self) -> HoldsGroups:
        return self if self._lender is None else self._lender

    def _matrices(self) -> dict[str, Matrices]:
        holder = self._holder
        return {n: Matrices(getattr(holder, buffer_for(n)), f) for n, f in holder._forms.items()}

    def _hold(self, name: str, matrices: Matrices) -> None:
        holder = self._holder
        holder.register_buffer(buffer_for(name), matrices.packed, persistent=False)
        holder._forms[name] = matrices.form

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()`, `to(dtype)` and `type()` leave codes and scales as they are."""
        before = self._matrices()
        device = fn(next(iter(before.values())).packed.new_empty(0)).device
        if device.type not in ("cpu", "meta"):
            raise RuntimeError(
                f"{type(self).__name__} has low-bit weights, which run on the CPU only; "
                f"it cannot be moved to {device}"
            )
        if self._lender is not None:
            self._lender._apply(fn)
            return super()._apply(fn, recurse)
        super()._apply(keeping_dtypes(fn, *(old.packed for old in before.values())), recurse)
        for name, new in self._matrices().items():
            old = before[name].packed
            if new.packed is not old and new.packed.is_cpu and not has_same_bytes(old, new.packed):
                self._hold(name, new.zeroed())
        return self

    # ---- State dicts ----

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        for name, matrices in self._matrices().items():
            for field, tensor in matrices.live_entries().items():
                destination[f"{prefix}{name}_{field}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _faults(self, state: State, prefix: str) -> Iterator[str]:
        yield from super()._faults(state, prefix)
        for name, matrices in self._matrices().items():
            yield from faults_of_groups(state, prefix + name, matrices.shape)
        for name, parameter in self.named_parameters(recurse=False):
            yield from faults_of_shape(state, prefix + name, parameter.shape)

    def _load_checked(
        self, state: State, prefix: str, assign: bool, missing_keys: list[str]
    ) -> None:
        """The matrices take the format of the entries, so nothing is quantized again."""
        loaded = {}
        for name, old in self._matrices().items():
            if not (entries := entries_in(state, prefix + name)):
                missing_keys += [f"{prefix}{name}_{field}" for field in entries_of(old.form)]
                continue
            try:
                loaded[name] = old, Matrices.from_entries(entries)
            except ValueError as error:
                raise RuntimeError(f"the entries of {prefix}{name} are damaged: {error}") from None
            for field in entries:
                del state[f"{prefix}{name}_{field}"]
        for name, (old, new) in loaded.items():
            if old.packed.is_meta and not assign:
                continue  # as a parameter there ignores what is copied into it
            if assign or _design_of(old.form) != _design_of(new.form):
                self._hold(name, new)
            else:
                old.packed.copy_(new.packed)

    # ---- Copies and pickles ----

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It stays in this process, so nothing need be unpacked."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        own = self._matrices() if self._lender is None else {}
        buffers = private.buffers_of(self) | dict.fromkeys(map(buffer_for, own))
        entries = {name: matrices.entries() for name, matrices in own.items()}
        return {**state, **private.as_attributes(buffers=buffers), "_forms": {}, "groups": entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        private.check_quantized_layers()
        state = dict(state)
        own = state.pop("groups", {})
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, entries in own.items():
            self._hold(name, Matrices.from_entries(entries))
