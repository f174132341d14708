"""Joins stored tensors into the shards of a checkpoint, with one tensor in memory at a time.

safetensors' own writer needs all tensors of a file at once.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opwright.hf._progress import shown
from opwright.hf.checkpoint._files import INDEX, WEIGHTS, Stored, bytes_of, write_json

_SHARD_BYTES = 5 * 10**9


def join(tensors: list[Stored], spent: set[Path], folder: Path, parameters: int) -> None:
    """Removes each file of `spent` as soon as it is copied, so the disk holds a tensor once."""
    for key, count in Counter(stored.key for stored in tensors).items():
        if count > 1:
            raise ValueError(f"two tensors would be stored as `{key}`")
    shards = _split(tensors)
    places: dict[str, tuple[Path, int]] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        places |= _start_file(folder / name, shard)
    last_of = {stored.file: stored for stored in tensors}
    for stored in shown(tensors, "Joining", "tensor"):
        path, start = places[stored.key]
        with path.open("r+b") as file:
            file.seek(start)
            file.write(bytes_of(stored.read()).numpy().data)
        if stored.file in spent and stored is last_of[stored.file]:
            stored.file.unlink()
    if shards[1:]:
        totals = {"total_parameters": parameters, "total_size": sum(s.nbytes for s in tensors)}
        names = {key: path.name for key, (path, _) in places.items()}
        write_json(folder / INDEX, {"metadata": totals, "weight_map": names})


def _split(tensors: Iterable[Stored]) -> list[list[Stored]]:
    shards: list[list[Stored]] = []
    room = -1
    for stored in tensors:
        if stored.nbytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(stored)
        room -= stored.nbytes
    return shards


def _start_file(path: Path, tensors: list[Stored]) -> dict[str, tuple[Path, int]]:
    """Writes the header. Returns where each tensor belongs: the widest first, which aligns all."""
    entries: dict[str, Any] = {}
    end = 0
    for stored in sorted(tensors, key=lambda stored: (-stored.torch_dtype.itemsize, stored.key)):
        start, end = end, end + stored.nbytes
        entry = {"dtype": stored.dtype, "shape": stored.shape, "data_offsets": (start, end)}
        entries[stored.key] = entry
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":"))
    header += " " * (-len(header) % 8)
    size = path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    return {key: (path, size + entry["data_offsets"][0]) for key, entry in entries.items()}
