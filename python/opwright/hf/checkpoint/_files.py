"""The files of a checkpoint, checked before any tensor is read."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opwright._printable import printable
from opwright.hf._private import cached_file_or_none

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Where the tools of each method write their settings, with or without an entry in config.json.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
DOWNLOADING = "revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder"
_MAX_HEADER = 10**8  # bytes, as in safetensors
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
DTYPES = {
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Nothing is mapped, since that takes address space for the whole file."""

    file: Path
    key: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int = field(default=0, kw_only=True)  # of its bytes in the file

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = DTYPES[self.dtype]
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def read(self, index: int | None = None) -> torch.Tensor:
        """The tensor, or one item along its first axis, in memory of its own."""
        shape = self.shape if index is None else self.shape[1:]
        count = math.prod(shape)
        return self._elements((index or 0) * count, count).view(shape)

    def _elements(self, first: int, count: int) -> torch.Tensor:
        values = torch.empty(count, dtype=self.torch_dtype, device="cpu")
        try:
            with self.file.open("rb") as file:
                file.seek(self.start + first * values.itemsize)
                size = file.readinto(bytes_of(values).numpy().data)
        except OSError as error:
            raise self.fault(f"cannot be read: {error.strerror}") from None
        if size != values.nbytes:
            raise self.fault("is cut short")
        return values

    def is_zero(self) -> bool:
        return not self.read().bool().any()

    def fault(self, words: str) -> ValueError:
        return ValueError(f"{self.file}: `{printable(self.key)}` {printable(words, 1000)}")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class Files:
    """A folder, or a model on the hub. `options` are those of downloading."""

    def __init__(self, source: str, options: dict[str, Any]) -> None:
        self.source, self.options = source, options
        if os.path.isfile(source):
            raise NotADirectoryError(f"{source} is a file; give the folder that holds it")
        if not os.path.isdir(source) and not _HUB_NAME.fullmatch(source):
            raise FileNotFoundError(f"{source}: no such folder")

    def find(self, name: str) -> Path | None:
        path = cached_file_or_none(self.source, name, **self.options)
        return Path(path) if path else None

    def need(self, name: str) -> Path:
        if path := self.find(name):
            return path
        revision = self.options.get("revision")
        where = f" at the revision {revision}" if revision else ""
        raise FileNotFoundError(f"{self.source}: {name} is missing{where}")

    def check_is_no_adapter(self) -> None:
        if not self.find(CONFIG) and (path := self.find(ADAPTER_CONFIG)):
            base = printable(str(read_json(path).get("base_model_name_or_path") or "another model"))
            raise ValueError(
                f"{self.source} is an adapter of {base}, and no whole model; put it on that with "
                "PEFT, and save the result of merge_and_unload()"
            )

    def has_safetensors(self) -> bool:
        return bool(self.find(WEIGHTS) or self.find(INDEX))

    def tensors(self, name: str | None = None) -> dict[str, Stored]:
        """`name` is that of a safetensors file or of an index, if it is not the usual one."""
        name = name or next(filter(self.find, (WEIGHTS, INDEX)), WEIGHTS)
        if not name.endswith(".json"):
            return read_header(self.need(name))
        index = self.need(name)
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(map(is_file_name, places.values())):
            raise ValueError(f"{index}: `weight_map` must give each tensor the name of a file")
        tensors: dict[str, Stored] = {}
        for file in sorted(set(places.values())):
            for key, stored in read_header(self.need(file)).items():
                if places.get(key) != file:
                    raise stored.fault(f"is not where {name} puts it")
                tensors[key] = stored
        for key in places.keys() - tensors.keys():
            shard = self.need(places[key])
            raise ValueError(f"{shard}: `{printable(key)}` is missing, though {name} lists it")
        return tensors


def is_file_name(name: object) -> bool:
    is_text = isinstance(name, str) and name.isprintable()
    return is_text and name == Path(str(name)).name and name not in ("", "..")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: not a JSON object")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def read_header(path: Path) -> dict[str, Stored]:
    """Of a safetensors file. That package maps the whole file to read it, with either backend."""
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ValueError(f"{path}: a Git LFS pointer, not the weights; run `git lfs pull`")
        length = int.from_bytes(start, "little")
        try:
            if length > _MAX_HEADER:
                raise ValueError("its header is too long")
            return _tensors_in(path, json.loads(file.read(length)), 8 + length)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path}: truncated or damaged ({printable(str(error))})") from None


def _tensors_in(path: Path, header: dict[str, Any], data_start: int) -> dict[str, Stored]:
    """Their bytes must fill the rest of the file."""
    header.pop("__metadata__", None)
    tensors, end = {}, 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        stored = Stored(path, key, entry["dtype"], tuple(entry["shape"]), start=data_start + end)
        has_shape = all(type(size) is int and size >= 0 for size in stored.shape)
        if not has_shape or math.prod(filter(None, stored.shape)) >> 60:
            raise ValueError(f"`{key}` has a bad shape")
        if stored.dtype not in DTYPES:
            raise ValueError(f"`{key}` is {stored.dtype}, which Opwright does not read")
        if entry["data_offsets"] != [end, end := end + stored.nbytes]:
            raise ValueError(f"`{key}` has bad offsets")
        tensors[key] = stored
    if (size := path.stat().st_size) != data_start + end:
        raise ValueError(f"it has {size:,} bytes, but its header describes {data_start + end:,}")
    return dict(sorted(tensors.items()))
