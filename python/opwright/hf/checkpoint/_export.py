"""`opwright quantize`."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import transformers

from opwright import _output
from opwright.hf import _private as transformers_private
from opwright.hf._accelerate import accelerate
from opwright.hf.checkpoint import _folder, _format, _schemes
from opwright.hf.checkpoint._files import CONFIG, Files, read_json
from opwright.hf.checkpoint._float_source import FloatSource, stored_tensors
from opwright.hf.checkpoint._pretrained import blaming, read_config
from opwright.hf.quantize._calibration import read_text

_SHARD_SIZE = "5GB"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"


def export(
    name: str,
    out_dir: Path,
    *,
    skip: list[str] | None,
    quantize_head: bool | None,
    calibration: Path | None,
    smoothing: float,
    force: bool,
) -> list[str]:
    """Writes the model of this name or folder as a W8A8 checkpoint. Returns lines to print."""
    transformers_private.COMMAND.check()
    transformers_private.SAVING.check()
    files = Files(name, {})
    text = read_text(calibration) if calibration else None
    if _schemes.found_in(read_json(files.need(CONFIG))):
        raise ValueError(f"{name} is quantized already")
    if files.find(_folder.ADAPTER_CONFIG):
        raise ValueError(f"{name} holds an adapter; merge it into the model first")
    config, model_class = read_config(files)
    tokenizer = _read_tokenizer(files) if calibration else None
    tensors = stored_tensors(files, config)
    weight_files = {stored.file for stored in tensors.values()}
    folder = _folder.source_folder(files)
    carried, left_out = _folder.sort_source(folder, weight_files)
    inputs = [*weight_files, *folder.glob("*.index.json")]
    inputs += [folder / file for file in (CONFIG, *carried)]
    _check_apart(folder, inputs, out_dir)

    def outdated() -> set[str]:
        if not force:
            raise ValueError(f"{out_dir} is not empty; --force replaces the checkpoint in it")
        return _folder.old_model(out_dir, folder, carried)

    with _output.new_folder(out_dir, [*inputs, *filter(None, [calibration])], outdated) as new:
        source = FloatSource(files, config, model_class, tensors)
        summary = accelerate(
            source.model,
            "w8a8",
            skip=skip,
            quantize_head=quantize_head,
            calibration=text,
            tokenizer=tokenizer,
            smoothing=smoothing,
            progress=True,
        )
        if not any(map(_format.is_quantized, source.model.modules())):
            reasons = sorted(set(summary.left.values()))
            raise ValueError("; ".join([f"{name} has no layer to quantize", *reasons]))
        with _output.writing(out_dir), blaming(out_dir):
            _save(source, new, has_generation_config=_folder.GENERATION_CONFIG in carried)
            _folder.carry(folder, carried, new)
    notes = {
        "Tensors copied, though the model does not load them": [s.key for s in source.unused],
        "Tensors initialized, since the source lacks them; only training reads them": (
            source.initialized
        ),
        "Files copied": carried,
        "Files left out, as float copies or training state": left_out,
    }
    lines = [f"{title}: {_some(names)}" for title, names in notes.items() if names]
    return [*str(summary).split("\n"), *lines]


def _some(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + f", and {len(names) - most} more" * (len(names) > most)


def _check_apart(folder: Path, inputs: list[Path], out_dir: Path) -> None:
    """The source may be a folder in `out_dir`, but it must not need files that lie there."""
    if not out_dir.is_dir():
        return
    if out_dir.samefile(folder):
        raise ValueError(f"{out_dir} is the model's own folder")
    if not folder.resolve().is_relative_to(out_dir.resolve()):
        for path in inputs:
            if path.resolve().is_relative_to(out_dir.resolve()):
                raise ValueError(f"the input {path} lies in {out_dir}, or is a link into it")


def _read_tokenizer(files: Files) -> Any:
    if not any(map(files.find, _TOKENIZER_FILES)):
        raise ValueError(f"{files.source} has no tokenizer, which --calibration needs")
    with blaming(f"{files.source}: its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(files.source, trust_remote_code=False)


def _save(source: FloatSource, folder: Path, has_generation_config: bool) -> None:
    if has_generation_config:
        # The source's file follows. transformers refuses to save some that it loads.
        source.model.generation_config = transformers.GenerationConfig()
    source.restore_precision()
    source.model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    source.complete(folder)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)  # safetensors makes its files private
