"""`opwright quantize`."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import transformers

from opwright.hf._accelerate import accelerate
from opwright.hf._files import Files, read_json
from opwright.hf._load import class_of
from opwright.hf._summary import Summary

_SHARD_SIZE = "5GB"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json"
_WEIGHT_FILES = "model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*"


def export(
    source: str,
    folder: Path,
    *,
    skip: list[str] | None,
    calibration: Path | None,
    smoothing: float,
    force: bool,
) -> Summary:
    folder = folder.resolve()
    _check_target(source, folder, force)
    try:
        text = calibration.read_text("utf-8-sig") if calibration else None
    except UnicodeDecodeError:
        raise ValueError(f"{calibration}: not UTF-8 text") from None
    files = Files(source, {})
    if read_json(files.need("config.json")).get("quantization_config"):
        raise ValueError(f"{source} is quantized already")
    if files.find("model.safetensors") or files.find("model.safetensors.index.json"):
        files.tensors()

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        config = transformers.AutoConfig.from_pretrained(source)
        model, report = class_of(config).from_pretrained(source, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{source}: `{missing[0]}` is missing")
        summary = accelerate(
            model, "w8a8", skip=skip, calibration=text, smoothing=smoothing, progress=True
        )
        if not hasattr(model.config, "quantization_config"):
            raise ValueError(f"{source} has no layer to quantize\n{summary}")
        written = Path(scratch, "new")
        model.save_pretrained(written, max_shard_size=_SHARD_SIZE)
        if any(map(files.find, _TOKENIZER_FILES)):
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(written)
        _check_target(source, folder, force)
        _publish(written, folder)
    return summary


def _check_target(source: str, folder: Path, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if os.path.isdir(source) and folder.samefile(source):
        raise ValueError(f"{folder} is the model's own folder")
    if not force and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; --force replaces the checkpoint in it")


def _publish(written: Path, folder: Path) -> None:
    """Puts a whole folder in place. Files of the old one that are no part of a checkpoint stay."""
    if folder.exists():

        def outdated(place: str, names: list[str]) -> list[str]:
            is_top = Path(place) == folder
            return [
                n
                for n in names
                if is_top and ((written / n).exists() or any(map(Path(n).match, _WEIGHT_FILES)))
            ]

        shutil.copytree(
            folder,
            written,
            symlinks=True,
            ignore=outdated,
            copy_function=os.link,
            dirs_exist_ok=True,
        )
    for path in (*(path for path in written.iterdir() if path.is_file()), written):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    if not folder.exists() or not any(folder.iterdir()):
        written.replace(folder)
        return
    old = folder.rename(written.with_name("old"))
    try:
        written.rename(folder)
    except BaseException:
        old.rename(folder)
        raise
