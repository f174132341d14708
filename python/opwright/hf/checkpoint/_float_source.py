"""The float checkpoint that `opwright quantize` reads, and its tensors that are not quantized.

transformers loads only what the model's class has a place for, in the dtype of the config. Other
readers of the checkpoint use more, such as vLLM the `mtp.*` layers that predict further tokens.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from opwright.hf._private import SAFETENSORS_DTYPES, load_state_dict
from opwright.hf.checkpoint import _format
from opwright.hf.checkpoint._files import CONFIG, INDEX, WEIGHTS, Files, Stored, read_json
from opwright.hf.checkpoint._pretrained import blaming, check_report, drop_absent_pooler, read_model
from opwright.hf.checkpoint._renaming import Renaming

_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
# Inference reads neither the vector that stands for masked audio frames, nor batch norm's counter.
_ONLY_FOR_TRAINING = "masked_spec_embed", "num_batches_tracked"
_OF_A_QUANTIZER = re.compile(r"(weight|input|proj)_(scale(_inv)?|zero_point|g_idx|packed)$")


@dataclass(frozen=True)
class _Loaded(Stored):
    """A pickle has no header from which to read one tensor later."""

    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor.clone(memory_format=torch.contiguous_format)


def stored_tensors(files: Files, config: Any) -> dict[str, Stored]:
    """From the files that `from_pretrained` chooses."""
    name = getattr(config, "transformers_weights", None)
    if not name and files.has_safetensors():
        return files.tensors()
    name = name or next(filter(files.find, (_PICKLE, _PICKLE_INDEX)), WEIGHTS)
    tensors: dict[str, Stored] = {}
    with blaming(first := files.need(name)):
        shards = set(read_json(first)["weight_map"].values()) if name.endswith(".json") else {name}
        for path in map(files.need, sorted(shards)):
            for key, t in load_state_dict(path).items():
                tensors[key] = _Loaded(path, key, SAFETENSORS_DTYPES[t.dtype], tuple(t.shape), t)
    return tensors


class FloatSource:
    """A model read from a float checkpoint.

    Attributes:
        unused: The stored tensors for which the model has no place.
        initialized: The model's tensors that are not stored, and that only training reads.
    """

    def __init__(
        self, files: Files, config: Any, model_class: Any, tensors: dict[str, Stored]
    ) -> None:
        with torch.random.fork_rng([]):  # the same source gives the same checkpoint
            torch.manual_seed(0)
            self.model, report = read_model(model_class, files, {"config": config})
        drop_absent_pooler(self.model, report)
        self._dtype = self.model.dtype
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
            if _OF_A_QUANTIZER.search(stored.key):
                raise stored.fault(f"belongs to a quantized layer, {cause}")

    def restore_precision(self) -> None:
        """Gives back their stored values to the tensors that loading has rounded and that have not
        changed since, such as a float32 `A_log` in a bfloat16 model. The model no longer runs."""
        state = self.model.state_dict(keep_vars=True)
        for name, (stored, *others) in self._parts.items():
            tensor = state.get(name)
            if tensor is None or others or not tensor.is_floating_point():
                continue
            if SAFETENSORS_DTYPES[tensor.dtype] not in (stored.dtype, "F32"):
                exact = stored.read()
                if exact.to(tensor.dtype).equal(tensor) and not tensor.to(exact.dtype).equal(exact):
                    tensor.data = exact

    def complete(self, folder: Path) -> None:
        """Adds the unused tensors to the checkpoint that the model has been saved as."""
        config = read_json(folder / CONFIG)
        config["dtype"] = str(self._dtype).removeprefix("torch.")
        ignore = config["quantization_config"]["ignore"]
        entries = (_ignore_entry(stored.key) for stored in self.unused if len(stored.shape) > 1)
        ignore[:] = dict.fromkeys([*ignore, *filter(None, entries)])
        _write_json(folder / CONFIG, config)
        if self.unused:
            _add_tensors(folder, self.unused)


def _is_float(stored: Stored) -> bool:
    return stored.dtype.startswith(("F", "BF"))


def _ignore_entry(key: str) -> str | None:
    """What tells a loader that this matrix, or this stack of experts, is a float layer."""
    layer, _, last = key.rpartition(".")
    if experts := _format.experts_holding(layer):
        return _format.entry_for_all_in(experts)
    return layer if last == "weight" else None


def _add_tensors(folder: Path, tensors: list[Stored]) -> None:
    """To the last file of weights."""
    for key in Files(str(folder), {}).tensors().keys() & {stored.key for stored in tensors}:
        raise ValueError(f"`{key}` is unused in the source, but the name of another when saved")
    last, longer = max(folder.glob("*.safetensors")), folder / "longer"
    added = {stored.key: stored.read() for stored in tensors}
    save_file(load_file(last) | added, longer, {"format": "pt"})
    longer.replace(last)
    if (folder / INDEX).exists():
        index = read_json(folder / INDEX)
        index["weight_map"] |= dict.fromkeys(added, last.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in added.values())
        _write_json(folder / INDEX, index)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
