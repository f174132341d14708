"""The files of a checkpoint, checked before any tensor is read."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from opwright._printable import printable
from opwright.hf._private import cached_file_or_none

CONFIG = "config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Any:
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)

    def fault(self, words: str) -> ValueError:
        return ValueError(f"{self.file}: `{printable(self.key)}` {printable(words, 1000)}")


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
        raise FileNotFoundError(f"{self.source}: {name} is missing")

    def has_safetensors(self) -> bool:
        return bool(self.find(WEIGHTS) or self.find(INDEX))

    def tensors(self) -> dict[str, Stored]:
        index = None if self.find(WEIGHTS) else self.find(INDEX)
        if not index:
            return _header(self.need(WEIGHTS))
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
            raise ValueError(f"{index}: `weight_map` must give each tensor the name of a file")
        tensors: dict[str, Stored] = {}
        for name in sorted(set(places.values())):
            for key, stored in _header(self.need(name)).items():
                if places.get(key) != name:
                    raise stored.fault(f"is not where {INDEX} puts it")
                tensors[key] = stored
        for key in places.keys() - tensors.keys():
            shard = self.need(places[key])
            raise ValueError(f"{shard}: `{printable(key)}` is missing, though {INDEX} lists it")
        return tensors


def _is_file_name(name: object) -> bool:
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


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Stored(path, key, s.get_dtype(), tuple(s.get_shape()))
                for key, s in slices.items()
            }
    except SafetensorError as error:
        raise ValueError(f"{path}: truncated or damaged ({printable(str(error))})") from None
