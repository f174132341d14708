"""The float checkpoint that `opwright quantize` reads, and its tensors that are not quantized.

transformers loads only what the model's class has a place for, in the dtype of the config. Other
readers of the checkpoint use more, such as vLLM the `mtp.*` layers that predict further tokens.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opwright.hf._deferred import Deferred, deferring_all_ops
from opwright.hf._private import loading_from
from opwright.hf.checkpoint import _format
from opwright.hf.checkpoint._contents import OF_A_QUANTIZER
from opwright.hf.checkpoint._files import CONFIG, Files, Stored
from opwright.hf.checkpoint._float_files import tensors_in
from opwright.hf.checkpoint._pretrained import check_report, drop_absent_pooler, read_model
from opwright.hf.checkpoint._renaming import Renaming
from opwright.hf.checkpoint._spill import slots_of

# Inference reads neither the vector that stands for masked audio frames, nor batch norm's counter.
_ONLY_FOR_TRAINING = "masked_spec_embed", "num_batches_tracked"


class FloatSource:
    """A model read from a float checkpoint. Unless it is `in_memory`, its matrices are deferred.

    Attributes:
        unused: The stored tensors for which the model has no place.
        initialized: The model's tensors that are not stored, and that only training reads.
    """

    def __init__(
        self,
        files: Files,
        config: Any,
        model_class: Any,
        tensors: dict[str, Stored],
        *,
        dtype: str,
        in_memory: bool,
    ) -> None:
        self._is_cast = dtype != "auto"
        chosen = dtype if self._is_cast else config.dtype or _dtype_of(tensors)
        options = files.options | {"config": config, "dtype": chosen}
        loader = model_class if in_memory else _deferring(model_class, tensors)
        with torch.random.fork_rng([]), deferring_all_ops():
            torch.manual_seed(0)  # the same source gives the same checkpoint
            self.model, report = read_model(loader, files, options)
        self.model.__class__ = model_class
        _read_all_but_matrices(self.model)
        drop_absent_pooler(self.model, report)
        state, parts = self.model.state_dict(), Renaming(self.model, tensors).parts
        self._parts = {name: stored for name, stored in parts.items() if name in state}
        self.unused = [stored for name in parts if name not in state for stored in parts[name]]
        self._check_is_float(state)
        missing = set(report["missing_keys"])
        self.initialized = sorted(key for key in missing if key.endswith(_ONLY_FOR_TRAINING))
        faults = {"missing_keys": missing.difference(self.initialized), "unexpected_keys": set()}
        check_report(report | faults, files.source, {})

    def _check_is_float(self, state: dict[str, torch.Tensor]) -> None:
        """transformers would take a quantizer's codes for weights, and drop their scales."""
        cause = f"though {CONFIG} says that the model is not quantized"
        for name, parts in self._parts.items():
            for stored in parts:
                if state[name].is_floating_point() and not _is_float(stored):
                    raise stored.fault(f"holds integers ({stored.dtype}), {cause}")
        for stored in self.unused:
            if stored.dtype == "I8" or (stored.key.endswith("weight") and not _is_float(stored)):
                raise stored.fault(f"holds integers ({stored.dtype}), {cause}")
            if OF_A_QUANTIZER.search(stored.key):
                raise stored.fault(f"belongs to a quantized layer, {cause}")

    def to_save(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Entries of the model's state dict, in the precision in which they are to be stored."""
        if self._is_cast:
            for name, tensor in state.items():
                self._check_range(name, tensor)
            return state
        # Tied entries must stay one tensor.
        exact = {_place_of(t): e for n, t in state.items() if (e := self._exact(n, t)) is not None}
        return {name: exact.get(_place_of(tensor), tensor) for name, tensor in state.items()}

    def _exact(self, name: str, tensor: Tensor) -> Tensor | None:
        """The stored values of a tensor that loading has rounded and that has not changed since,
        such as a float32 `A_log` in a bfloat16 model."""
        parts = self._parts.get(name, [])
        if len(parts) != 1 or not tensor.is_floating_point():
            return None
        if tensor.dtype in (parts[0].torch_dtype, torch.float32):
            return None
        exact = parts[0].read()
        is_rounded = exact.to(tensor.dtype).equal(tensor) and not tensor.to(exact.dtype).equal(
            exact
        )
        return exact if is_rounded else None

    def _check_range(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            for stored in self._parts.get(name, []):
                if ((exact := stored.read()).isfinite() & exact.half().isinf()).any():
                    raise stored.fault("has values too large for float16; use --dtype bfloat16")

    def ignore_entries(self) -> list[str]:
        """What tells a loader that the unused matrices are float."""
        entries = (_ignore_entry(stored.key) for stored in self.unused if len(stored.shape) > 1)
        return list(filter(None, entries))


def _dtype_of(tensors: dict[str, Stored]) -> torch.dtype:
    """What transformers takes if the config names none, but for that it would map a whole file."""
    dtypes = (stored.torch_dtype for stored in tensors.values())
    return next((d for d in dtypes if d.is_floating_point and d.itemsize > 1), torch.float32)


def _deferred(stored: Stored) -> Deferred:
    like = torch.empty(stored.shape, dtype=stored.torch_dtype, device="meta")
    return Deferred.of(like, stored.read)


def _deferring(model_class: Any, tensors: dict[str, Stored]) -> Any:
    """transformers renames, casts, stacks and ties the deferred tensors as it would real ones."""

    def state_in(paths: list[str]) -> dict[str, Tensor]:
        known = {stored.file.name for stored in tensors.values()}
        others = (
            t for path in map(Path, paths) if path.name not in known for t in tensors_in(path)
        )
        return {stored.key: _deferred(stored) for stored in (*tensors.values(), *others)}

    return loading_from(model_class, state_in)


def _read_all_but_matrices(model: torch.nn.Module) -> None:
    """Vectors and buffers are small, and more code uses them in ways that need their memory."""
    values: dict[Tensor, Tensor] = {}
    for table, name, tensor in slots_of(model.modules()):
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if isinstance(tensor, Deferred) and not (is_parameter and tensor.ndim > 1):
            value = tensor.read()
            value = torch.nn.Parameter(value, tensor.requires_grad) if is_parameter else value
            table[name] = values.setdefault(tensor, value)


def _place_of(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


def _is_float(stored: Stored) -> bool:
    return stored.torch_dtype.is_floating_point


def _ignore_entry(key: str) -> str | None:
    """What tells a loader that this matrix, or this stack of experts, is a float layer."""
    layer, _, last = key.rpartition(".")
    if experts := _format.experts_holding(layer):
        return _format.entry_for_all_in(experts)
    return layer if last == "weight" else None
