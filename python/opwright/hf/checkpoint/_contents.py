"""Sorts a checkpoint's tensors into quantized matrices and the rest, before there is a model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from opwright.hf.checkpoint import _schemes
from opwright.hf.checkpoint._files import (
    CONFIG,
    SETTINGS_FILES,
    Files,
    Stored,
    is_file_name,
    read_json,
)
from opwright.hf.checkpoint._pretrained import blaming
from opwright.hf.checkpoint.formats._matrix import Matrix, Scheme

_CODES = {"I8": "int8", "F8_E4M3": "FP8"}
_OF_THE_CACHE = re.compile(r"\.(k|v|kv)_scale$")
_OF_ACTIVATIONS = re.compile(
    r"[._](input|activation)_(global_)?(scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(global_)?(scale|zero_point)$|\.qscale_act$"
)
OF_A_QUANTIZER = re.compile(
    r"\.(qweight|qzeros|g_idx|scales|pre_quant_scale)$"
    r"|(weight|input|proj)_((global_)?scale(s|_inv|_2)?|zero_point|g_idx|packed|blocks|shape)$"
)


class Contents:
    """What the config and the headers of a checkpoint say.

    Attributes:
        config_file: The one that names the schemes.
        place: What an error about the tensors names: their file, or the folder if they are shards.
        weights_file: The name of that file or of the shards' index, if it is not the usual one.
        matrices: By the name of their weight.
        tensors: Those of the float checkpoint: each matrix stands there as one weight.
        spare: Those that we have no need of, such as the scales of activations.
    """

    def __init__(self, files: Files, variant: str | None = None) -> None:
        self.config_file, description = description_of(files)
        if not description and files.has_safetensors():
            _check_is_float(files.tensors())
        with blaming(self.config_file):
            self.format = _schemes.format_of(description)
        self.weights_file = weights_file_of(files, description, variant)
        stored = files.tensors(self.weights_file)
        holders = {tensor.file for tensor in stored.values()}
        self.place = holders.pop() if len(holders) == 1 else self.config_file.parent
        self.matrices = _matrices_in(stored, self.format.schemes)
        self._check_agrees(stored)
        claimed = {tensor.key for matrix in self.matrices.values() for tensor in matrix.tensors}
        self.tensors = {key: tensor for key, tensor in stored.items() if key not in claimed}
        self.spare = set(filter(self._is_spare, self.tensors))
        for key, matrix in self.matrices.items():
            if key in self.tensors:
                raise stored[key].fault(f"is stored beside `{matrix.codes.key}`, which replaces it")
            self.tensors[key] = Stored(matrix.codes.file, key, matrix.codes.dtype, matrix.shape)

    def _check_agrees(self, stored: dict[str, Stored]) -> None:
        if not self.matrices:
            names = "; ".join(dict.fromkeys(scheme.name for scheme in self.format.schemes))
            with blaming(self.config_file):
                raise ValueError(f"it names a scheme, but no stored tensor has its form ({names})")
        if self.format.must_store_cache_scales and not any(map(_OF_THE_CACHE.search, stored)):
            raise ValueError(
                f"{self.config_file}: it has a static kv_cache_scheme, but no `k_scale` is stored"
            )

    def _is_spare(self, key: str) -> bool:
        """Some writers also store zeros for a symmetric scheme."""
        if self.format.may_store_activations and _OF_ACTIVATIONS.search(key):
            return True
        return key.endswith("_zero_point") and self.tensors[key].is_zero()


def description_of(files: Files) -> tuple[Path, Any]:
    """The `quantization_config`, completed by what other files and keys add to it."""
    path = files.need(CONFIG)
    config = read_json(path)
    description = _schemes.found_in(config) or {}
    if not isinstance(description, dict):
        return path, description
    given = {key: value for key, value in description.items() if value is not None}
    if "expert_dtype" in config and given:  # DeepSeek-V4's own files have it there
        given.setdefault("expert_dtype", config["expert_dtype"])
    for name, method in SETTINGS_FILES.items():
        if str(given.get("quant_method", method)).lower() == method and (side := files.find(name)):
            settings = read_json(side)
            with blaming(side):
                versions = set(map(_schemes.gptq_version, (given, settings))) - {""}
                if method == "gptq" and len(versions) > 1:
                    raise ValueError(f"its `checkpoint_format` is not that of {CONFIG}")
            return path if given else side, {"quant_method": method} | settings | given
    return path, given


def weights_file_of(files: Files, description: dict[str, Any], variant: str | None) -> str | None:
    """The config may name it. AutoGPTQ calls it such as `gptq_model-4bit-128g.safetensors`."""
    path = files.need(CONFIG)
    if name := read_json(path).get("transformers_weights"):
        if not is_file_name(name):
            raise ValueError(f"{path}: `transformers_weights` must be the name of a file")
        return str(name)
    if variant:
        single, index = f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"
        return single if files.find(single) else index
    stem = description.get("model_file_base_name")
    is_plain = isinstance(stem, str) and re.fullmatch(r"\w[\w.-]*", stem)
    return f"{stem}.safetensors" if is_plain and not files.has_safetensors() else None


def _check_is_float(tensors: dict[str, Stored]) -> None:
    """Else we would advise from_pretrained, which would misread the codes."""
    for key, stored in tensors.items():
        if stored.dtype in _CODES or key.endswith((".qweight", "_packed", "proj_blocks")):
            kind = _CODES.get(stored.dtype, "quantized")
            raise stored.fault(f"is {kind}, but {CONFIG} has no quantization_config")


def _matrices_in(tensors: dict[str, Stored], schemes: list[Scheme]) -> dict[str, Matrix]:
    matrices: dict[str, Matrix] = {}
    for stored in tensors.values():
        keys = {
            scheme: key
            for scheme in schemes
            if (key := scheme.reader.key_if_codes(stored))
            and (not scheme.reader.looks_like_floats or scheme.names(key))
        }
        if keys:
            matrix = _first_that_fits(stored, keys, tensors)
            if matrices.setdefault(matrix.key, matrix) is not matrix:
                raise stored.fault(f"is a second form of `{matrix.key}`")
    return matrices


def _first_that_fits(codes: Stored, keys: dict[Scheme, str], tensors: dict[str, Stored]) -> Matrix:
    """Targets may be classes, or names in another version of the model, so the tensors decide.

    But a scheme that names the layer does not give way to one that does not: a layer that had lost
    its zeros would pass for a symmetric one.
    """

    def unlikeliness(scheme: Scheme) -> tuple[bool, bool]:
        return codes.dtype not in scheme.reader.codes_dtypes, not scheme.names(keys[scheme])

    faults, least = [], min(map(unlikeliness, keys))
    for scheme in (scheme for scheme in keys if unlikeliness(scheme) == least):
        try:
            return scheme.reader(scheme, keys[scheme], tensors)
        except ValueError as fault:
            faults.append(fault)
    raise faults[0]
