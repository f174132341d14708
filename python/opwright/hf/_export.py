"""`opwright quantize`."""

from __future__ import annotations

import codecs
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from opwright.hf import _format
from opwright.hf._accelerate import accelerate
from opwright.hf._files import CONFIG, Files, read_json
from opwright.hf._pretrained import blaming, check_report, read_config, read_model
from opwright.hf._summary import Summary

_SHARD_SIZE = "5GB"
_SCRATCH = ".opwright-"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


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
    files = Files(source, {})
    _check_target(files, folder, force)
    text = _read_text(calibration) if calibration else None
    if _format.found_in(read_json(files.need(CONFIG))):
        raise ValueError(f"{source} is quantized already")
    config, model_class = read_config(files)
    tokenizer = _read_tokenizer(files)
    if calibration and tokenizer is None:
        raise ValueError(f"{source} has no tokenizer, which --calibration needs")

    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=nearest) as scratch:
        model = _read_float_model(model_class, files, config)
        summary = accelerate(
            model,
            "w8a8",
            skip=skip,
            calibration=text,
            tokenizer=tokenizer,
            smoothing=smoothing,
            progress=True,
        )
        if not getattr(model.config, "quantization_config", None):
            reasons = sorted(set(summary.left.values()))
            raise ValueError("; ".join([f"{source} has no layer to quantize", *reasons]))
        written = Path(scratch, "new")
        with blaming(folder):
            model.save_pretrained(written, max_shard_size=_SHARD_SIZE)
            if tokenizer is not None:
                tokenizer.save_pretrained(written)
        for name in _PROCESSOR_FILES:
            if path := files.find(name):
                shutil.copyfile(path, written / name)
        _check_target(files, folder, force)
        _publish(written, folder)
    return summary


# ---- Reading ----


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(f"{path}: not UTF-8 text")
    if not text.strip():
        raise ValueError(f"{path}: it has no text")
    return re.sub("\r\n?", "\n", text)


def _read_tokenizer(files: Files) -> Any:
    if not any(map(files.find, _TOKENIZER_FILES)):
        return None
    with blaming(f"{files.source}: its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(files.source, trust_remote_code=False)


def _read_float_model(model_class: Any, files: Files, config: Any) -> Any:
    if files.has_safetensors():
        files.tensors()  # names a damaged file
    model, report = read_model(model_class, files, {"config": config})
    check_report(report, files.source, {})
    return model


# ---- Writing ----


def _check_target(files: Files, folder: Path, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if folder.samefile(files.need(CONFIG).parent):
        raise ValueError(f"{folder} is the model's own folder")
    if not force and any(not name.startswith(_SCRATCH) for name in os.listdir(folder)):
        raise ValueError(f"{folder} is not empty; --force replaces the checkpoint in it")


def _publish(written: Path, folder: Path) -> None:
    for path in (*written.rglob("*"), written):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    if folder.exists():
        _replace_checkpoint(written, folder)
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        written.rename(folder)


def _replace_checkpoint(written: Path, folder: Path) -> None:
    """File by file, since the folder may be a mount point or a shell's working directory.

    config.json leaves first and arrives last, so a mixture of old and new never opens.
    """
    old = written.with_name("old")
    old.mkdir()
    new = os.listdir(written)
    outdated = [name for name in os.listdir(folder) if name in new or _WEIGHT_FILE.fullmatch(name)]
    moves = [(folder / name, old / name) for name in sorted(outdated, key=CONFIG.__ne__)]
    moves += [(written / name, folder / name) for name in sorted(new, key=CONFIG.__eq__)]
    try:
        for start, end in moves:
            start.rename(end)
    except BaseException:
        for start, end in reversed(moves):
            if not os.path.lexists(start):
                end.rename(start)
        raise
