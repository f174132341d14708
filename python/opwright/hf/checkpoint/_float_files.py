"""The tensors of a float checkpoint, each of which can be read alone.

No file is mapped, since that takes address space and commits memory for all of it.
"""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opwright._torch.private import place_in_checkpoint
from opwright.hf._deferred import Deferred
from opwright.hf._private import SAFETENSORS_DTYPES, load_state_dict
from opwright.hf.checkpoint._files import WEIGHTS, Files, Stored, read_header, read_json
from opwright.hf.checkpoint._pretrained import blaming

_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


@dataclass(frozen=True)
class Readable(Stored):
    """`layout` is a meta tensor whose first element is at `start`, or else the values."""

    layout: Tensor

    def read(self) -> Tensor:
        layout = self.layout
        if not layout.is_meta:
            return layout.clone(memory_format=torch.contiguous_format)
        last = sum((n - 1) * step for n, step in zip(self.shape, layout.stride(), strict=True))
        span = torch.empty(last + 1 if layout.numel() else 0, dtype=layout.dtype)
        try:
            with self.file.open("rb") as file:
                file.seek(self.start)
                count = file.readinto(span.view(torch.uint8).numpy().data)
        except OSError as error:
            raise self.fault(f"cannot be read: {error.strerror}") from None
        if count != span.nbytes:
            raise self.fault("is cut off")
        return span.as_strided(self.shape, layout.stride()).contiguous()

    def deferred(self) -> Deferred:
        return Deferred.of(
            torch.empty(self.shape, dtype=self.layout.dtype, device="meta"), self.read
        )


def stored_tensors(files: Files, config: Any) -> dict[str, Readable]:
    """From the files that `from_pretrained` chooses."""
    name = getattr(config, "transformers_weights", None)
    if not name and files.has_safetensors():
        return {key: _readable(stored) for key, stored in files.tensors().items()}
    name = name or next(filter(files.find, (_PICKLE, _PICKLE_INDEX)), WEIGHTS)
    with blaming(first := files.need(name)):
        shards = set(read_json(first)["weight_map"].values()) if name.endswith(".json") else {name}
    return {t.key: t for path in map(files.need, sorted(shards)) for t in tensors_in(path)}


def tensors_in(path: Path) -> list[Readable]:
    if path.suffix == ".safetensors":
        return list(map(_readable, read_header(path).values()))
    # What PyTorch wrote before 1.6 is no archive, and can only be read whole.
    device, tensors = "meta" if zipfile.is_zipfile(path) else "cpu", []
    with blaming(path):
        for key, t in load_state_dict(path, device).items():
            start = place_in_checkpoint(t) if t.is_meta else 0
            dtype, shape = SAFETENSORS_DTYPES[t.dtype], tuple(t.shape)
            tensors.append(Readable(path, key, dtype, shape, t.detach(), start=start))
    return tensors


def _readable(stored: Stored) -> Readable:
    if stored.dtype not in _DTYPES:
        raise stored.fault(f"is {stored.dtype}, which transformers does not read")
    layout = torch.empty(stored.shape, dtype=_DTYPES[stored.dtype], device="meta")
    return Readable(**vars(stored), layout=layout)
