"""The tensors of a float checkpoint, in safetensors files or pickles. Each can be read alone."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opwright._torch.private import place_in_checkpoint
from opwright.hf._private import load_state_dict
from opwright.hf.checkpoint._files import DTYPES, WEIGHTS, Files, Stored, read_header, read_json
from opwright.hf.checkpoint._pretrained import blaming

_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class _Pickled(Stored):
    """It may have any strides. `loaded` is a meta tensor that has them, or else the values."""

    loaded: Tensor

    def read(self, index: int | None = None) -> Tensor:
        if self.loaded.is_meta:
            strides = self.loaded.stride()
            last = sum((size - 1) * step for size, step in zip(self.shape, strides, strict=True))
            span = self._elements(0, last + 1 if self.nbytes else 0)
            values = span.as_strided(self.shape, strides).contiguous()
        else:
            values = self.loaded.clone(memory_format=torch.contiguous_format)
        return values if index is None else values[index]


def float_tensors(files: Files, config: Any) -> dict[str, Stored]:
    """From the files that `from_pretrained` chooses."""
    name = getattr(config, "transformers_weights", None)
    if not name and files.has_safetensors():
        return files.tensors()
    name = name or next(filter(files.find, (_PICKLE, _PICKLE_INDEX)), WEIGHTS)
    with blaming(first := files.need(name)):
        shards = set(read_json(first)["weight_map"].values()) if name.endswith(".json") else {name}
    return {t.key: t for path in map(files.need, sorted(shards)) for t in tensors_in(path)}


def tensors_in(path: Path) -> list[Stored]:
    if path.suffix == ".safetensors":
        return list(read_header(path).values())
    # What PyTorch wrote before 1.6 is no archive, and can only be read whole.
    device = "meta" if zipfile.is_zipfile(path) else "cpu"
    tensors: list[Stored] = []
    with blaming(path):
        for key, t in load_state_dict(path, device).items():
            start = place_in_checkpoint(t) if t.is_meta else 0
            dtype, shape = _DTYPE_NAMES[t.dtype], tuple(t.shape)
            tensors.append(_Pickled(path, key, dtype, shape, t.detach(), start=start))
    return tensors
