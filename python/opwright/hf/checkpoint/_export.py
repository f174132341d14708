"""`opwright quantize`: `from_pretrained`, `accelerate` and `save_pretrained`, in little memory.

The model's matrices are deferred tensors: first those of the source, and then the quantized ones
in scratch files. It is saved a piece at a time, and the pieces are joined into shards.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from opwright import _output
from opwright._torch import private as torch_private
from opwright.hf import _deferred
from opwright.hf import _private as transformers_private
from opwright.hf._accelerate import accelerate
from opwright.hf._progress import shown
from opwright.hf.checkpoint import _folder, _format, _shards
from opwright.hf.checkpoint._files import CONFIG, WEIGHTS, Stored, read_json, write_json
from opwright.hf.checkpoint._float_files import float_tensors, tensors_in
from opwright.hf.checkpoint._float_source import FloatSource
from opwright.hf.checkpoint._named import Named, blaming_model, without_their_bars
from opwright.hf.checkpoint._pieces import pieces_of
from opwright.hf.checkpoint._pretrained import blaming
from opwright.hf.checkpoint._spill import Spill
from opwright.hf.evaluation._brief import Brief
from opwright.hf.quantize import _memory
from opwright.hf.quantize._calibration import read_text

_ONE_FILE = 1 << 62  # as the size of a shard


def export(
    name: str,
    out_dir: Path,
    *,
    quantize: str = "w8a8",
    calibration: Path | None = None,
    dtype: str = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    evaluates: bool = True,
    **options: Any,
) -> Iterator[str]:
    """Writes the model of this name or folder as a quantized checkpoint. Yields lines to print.

    `options` are further ones of `accelerate`.
    """
    torch_private.check_quantized_layers()
    torch_private.DEFERRING.check()
    transformers_private.COMMAND.check()
    transformers_private.SAVING.check()
    text = read_text(calibration) if calibration else None
    named = Named(name, revision, trust_remote_code)
    if named.is_quantized:
        raise ValueError(f"{name} is quantized already")
    files, config, model_class = named.files, named.config, named.model_class
    tokenizer = named.tokenizer("--calibration") if calibration else None
    tensors = float_tensors(files, config)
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

    def spill_layer() -> None:
        with _output.writing(out_dir):
            spill.take(source.model)

    with _output.new_folder(out_dir, [*inputs, *filter(None, [calibration])], outdated) as new:
        with _output.writing(out_dir):
            (scratch := new / ".pieces").mkdir()
        with without_their_bars():
            # Smoothing knows a weight by its address, and rescales it in place.
            smooths = quantize == "w8a8" and calibration is not None
            source = FloatSource(
                files, config, model_class, tensors, dtype=dtype, in_memory=smooths
            )
        spill, pieces = Spill(scratch), pieces_of(source.model)
        with _memory.spilling(spill_layer), _deferred.reading(), blaming_model(name):
            options |= {"calibration": text, "tokenizer": tokenizer, "progress": True}
            summary = accelerate(source.model, quantize, **options)
        summary.path = summary.loop = None  # these are of a model in memory
        if not any(map(_format.is_quantized, source.model.modules())):
            reasons = sorted(set(summary.left.values()))
            raise ValueError("; ".join([f"{name} has no layer to quantize", *reasons]))
        brief = Brief(named, source.model) if evaluates else None
        with _output.writing(out_dir), blaming(out_dir):
            if _folder.GENERATION_CONFIG in carried:
                # The source's file follows. transformers refuses to save some that it loads.
                source.model.generation_config = transformers.GenerationConfig()
            _save(source, pieces, spill, scratch, new)
            _complete_config(new / CONFIG, source, read_json(files.need(CONFIG)))
            shutil.rmtree(scratch)
            _folder.carry(folder, carried, new)
    notes = {
        "Tensors copied, though the model does not load them": [s.key for s in source.unused],
        "Tensors initialized, since the source lacks them; only training reads them": (
            source.initialized
        ),
        "Files copied": carried,
        "Files left out, as float copies or training state": left_out,
    }
    yield from str(summary).split("\n")
    yield from (f"{title}: {_some(names)}" for title, names in notes.items() if names)
    yield f"Wrote {out_dir}; open it with opwright.hf.load."
    if brief:
        yield brief.line()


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


def _save(
    source: FloatSource, pieces: list[list[str]], spill: Spill, scratch: Path, folder: Path
) -> None:
    tensors: list[Stored] = []
    for number, names in enumerate(shown(pieces, "Saving", "piece")):
        place = scratch / str(number)
        _save_piece(source, names, spill, place)
        _memory.trim_heap()
        tensors += tensors_in(place / WEIGHTS) if (place / WEIGHTS).exists() else []
    for name in CONFIG, _folder.GENERATION_CONFIG:  # which are the same for each piece
        if (place / name).exists():
            (place / name).rename(folder / name)
    spent = {stored.file for stored in tensors}
    _shards.join([*tensors, *source.unused], spent, folder, source.model.num_parameters())


def _save_piece(source: FloatSource, names: list[str], spill: Spill, folder: Path) -> None:
    modules = {name: source.model.get_submodule(name) for name in names}
    with spill.last_use(modules.values()), without_their_bars():
        state: dict[str, Any] = {}
        for name, module in modules.items():
            state |= torch_private.own_state_of(module, f"{name}." if name else "")
        state = source.to_save(state)
        source.model.save_pretrained(folder, state_dict=state, max_shard_size=_ONE_FILE)


def _complete_config(path: Path, source: FloatSource, original: dict[str, Any]) -> None:
    config = read_json(path)
    ignore = config["quantization_config"]["ignore"]
    ignore[:] = dict.fromkeys([*ignore, *source.ignore_entries()])
    if "auto_map" in original:  # saving takes code from another repository to be in this one
        config["auto_map"] = original["auto_map"]
    write_json(path, config)
