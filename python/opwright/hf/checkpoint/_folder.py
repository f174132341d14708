"""The files in a model's folder: those that `opwright quantize` carries over from its source, and
those that `--force` removes of the model that was in its output."""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from opwright import _switch
from opwright.hf.checkpoint._files import ADAPTER_CONFIG, CONFIG, SETTINGS_FILES, Files, read_json

GENERATION_CONFIG = "generation_config.json"
# The checksums of the carried files that no loader reads, such as a licence. They tell a later
# `--force` which files came with the model, and that the user has not changed them.
_RECORD = "opwright_carried.json"
_MODULES = "modules.json"  # sentence-transformers' list of the steps after the model

# Patterns are those of fnmatch, for names relative to the folder.
_WEIGHTS = [
    f"{stem}{shard_or_variant}{ending}"
    for stem in ("model", "pytorch_model", "tf_model", "flax_model", "rust_model", "consolidated")
    for shard_or_variant in (".*", "-[0-9]*")
    for ending in ("safetensors", "bin", "h5", "msgpack", "ot", "pth", "index*.json")
]
_EXPORTS = ["*.onnx", "*.onnx?data", "*.gguf", "*.tflite", "*.mlmodel", "openvino_model*"]
_EXPORTS += ["onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*"]
_TRAINING_STATE = ["checkpoint-[0-9]*/*", "optimizer.pt", "scheduler.pt", "rng_state*.pth"]
_NOT_CARRIED = [*_WEIGHTS, *_EXPORTS, *_TRAINING_STATE]

# Only names that a loader asks for: `model.pth` or `model.backup.safetensors` is the user's own.
_WEIGHTS_READ = [
    f"{stem}{variant}{shard}.{ending}"
    for stem, ending in (("model", "safetensors"), ("pytorch_model", "bin"))
    for variant in ("", ".fp32", ".fp16", ".bf16")
    for shard in ("", "-[0-9]*-of-[0-9]*[0-9]")
]
_WEIGHTS_READ += ["model.safetensors.index*.json", "pytorch_model.bin.index*.json"]
_WEIGHTS_READ += ["tf_model.h5", "flax_model.msgpack", "consolidated.safetensors"]

# What transformers, sentence-transformers, PEFT and vLLM look for. Only a model's folder has the
# first kind of name, but any project may have the second.
_READ = [
    *_WEIGHTS_READ,
    *(GENERATION_CONFIG, ADAPTER_CONFIG, *SETTINGS_FILES),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tokenizer.model.v*", "tekken.json", "tiktoken.model", "bpe.codes"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("spm_char.model", "source.spm", "target.spm", "target_vocab.json", "entity_vocab.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "custom_generate/generate.py"),
    *("config_sentence_transformers.json", "sentence_*_config.json"),
    *("onnx/model*.onnx*", "openvino_model.*", "openvino/openvino_model*"),
]
_READ_BUT_COMMON = [CONFIG, _MODULES, "vocab.json", "vocab.txt", "merges.txt", "normalizer.json"]
_READ_BUT_COMMON += ["model.onnx"]
_FOLDERS_READ = "additional_chat_templates", "custom_generate", "onnx", "openvino"


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_read_by_loaders(name: str) -> bool:
    return _matches(name, [*_READ, *_READ_BUT_COMMON])


def _json_in(path: Path) -> Any:
    """None for a file that is absent or damaged, which then names no other files."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return None


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _module_folders(folder: Path) -> list[str]:
    modules = _json_in(folder / _MODULES)
    paths = [_field(module, "path") for module in modules] if isinstance(modules, list) else []
    return [path for path in paths if isinstance(path, str) and path]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# ---- The source ----


def is_embedder(files: Files) -> bool:
    """Whether sentence-transformers pools the model's hidden states, and so uses no head of it."""
    modules = _json_in(path) if (path := files.find(_MODULES)) else None
    kinds = [_field(module, "type") for module in modules] if isinstance(modules, list) else []
    return any(str(kind).endswith(".Pooling") for kind in kinds)


def check_is_at_top(files: Files) -> None:
    """sentence-transformers may keep its models in subfolders, or have none."""
    config = files.find(CONFIG)
    if files.find(_MODULES) and not (config and "model_type" in read_json(config)):
        raise ValueError(
            f"{files.source} has no transformers model at its top. For one in a subfolder, open it "
            "with sentence-transformers, call opwright.hf.accelerate on that, and save it"
        )


def source_folder(files: Files) -> Path:
    """Of a model on the hub, its folder in the cache, with every file that is to be carried."""
    if os.path.isdir(files.source):
        return Path(files.source)
    return Path(snapshot_download(files.source, ignore_patterns=_NOT_CARRIED, **files.options))


def sort_source(folder: Path, weight_files: set[Path]) -> tuple[list[str], list[str]]:
    """The files to carry over, and those to leave out: the float model again, in any form.

    The config, the files of the weights and hidden files are in neither list.
    """
    model_type = read_json(folder / CONFIG).get("model_type")
    rewritten = {CONFIG, _RECORD, *(path.name for path in weight_files)}
    names = [
        name
        for name in _walk(folder, "", [])
        if name not in rewritten and not name.endswith(("safetensors.index.json", "bin.index.json"))
    ]
    # A folder with a model of this type is a copy or an earlier output. Another type is a part.
    copies = tuple(
        name.removesuffix(CONFIG)
        for name in names
        if name.endswith(f"/{CONFIG}")
        and _field(_json_in(folder / name), "model_type") == model_type
    )
    modules = tuple(f"{path}/" for path in _module_folders(folder))
    left_out = [
        name
        for name in names
        if not name.startswith(modules)
        and (name.startswith(copies) or _matches(name, _NOT_CARRIED))
    ]
    return sorted(set(names).difference(left_out)), left_out


def _walk(folder: Path, prefix: str, above: list[Path]) -> Iterator[str]:
    """Through links, but for those that lead back up."""
    above = [*above, folder.resolve()]
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ("__pycache__", "lost+found"):
            continue
        if path.is_file():
            yield prefix + path.name
        elif path.is_dir() and not any(place.is_relative_to(path.resolve()) for place in above):
            yield from _walk(path, f"{prefix}{path.name}/", above)


def carry(source: Path, names: list[str], target: Path) -> None:
    """Copies, which are no more widely readable than their originals."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).unlink(missing_ok=True)
        (target / name).touch((source / name).stat().st_mode & 0o777 | 0o600)
        shutil.copyfile(source / name, target / name)
    if record := {
        name: _checksum(target / name) for name in names if not _is_read_by_loaders(name)
    }:
        (target / _RECORD).write_text(json.dumps(record, indent=2) + "\n")


# ---- The output ----


def old_model(folder: Path, source: Path, carried: list[str]) -> set[str]:
    """The files of `folder` that give way to a new model. The user's own are never among them."""
    for path in folder.glob("adapter_model.*"):
        raise ValueError(f"{path} is a trained adapter, and no old checkpoint; move it away")
    names = {name for name in os.listdir(folder) if _is_read_by_loaders(name) or name == _RECORD}
    for part in _FOLDERS_READ:
        inside = _switch.files_in(folder / part) if _contains(folder, part) else set()
        names.update(filter(_is_read_by_loaders, (f"{part}/{name}" for name in inside)))
    if not any(_matches(name, _READ) for name in names):
        for name in sorted(names):
            raise ValueError(f"{folder / name} is of no model, but a loader reads it; move it away")
    for part in _module_folders(folder):
        names.update(
            f"{part}/{name}" for name in (CONFIG, "model.safetensors", "pytorch_model.bin")
        )
    for index in [name for name in names if name.endswith(".index.json")]:
        if isinstance(shards := _field(_json_in(folder / index), "weight_map"), dict):
            names.update(
                n for n in map(str, shards.values()) if n.endswith((".safetensors", ".bin"))
            )
    if isinstance(record := _json_in(folder / _RECORD), dict):
        present = (name for name in record if _contains(folder, name) and (folder / name).is_file())
        names.update(name for name in present if _checksum(folder / name) == record[name])
    for name in carried:
        path = folder / name
        if name not in names and path.is_file() and not filecmp.cmp(path, source / name, False):
            raise ValueError(f"{path} may be your own, and the model has one too; move it away")
    return {n for n in names.union(carried) if _contains(folder, n) and not (folder / n).is_dir()}


def _contains(folder: Path, name: str) -> bool:
    """Whether the entry exists, and is not reached through `.`, `..` or a link to a folder."""
    path, is_plain = folder.resolve() / name, {"", ".", ".."}.isdisjoint(name.split("/"))
    return is_plain and os.path.lexists(path) and path.parent.resolve() == path.parent
