"""`save_pretrained` of a model that may hold quantized layers.

What is written follows from the layers that the model has at that moment, whether it is the model
that was quantized, a part of it, or a larger one. `opwright.nn` routes the method here.
"""

from __future__ import annotations

import copy
import inspect
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opwright import _output
from opwright._torch.private import children_of
from opwright.hf import _private as transformers_private
from opwright.hf.checkpoint import _format, _llama4, _low_bit, _low_bit_config
from opwright.hf.checkpoint._files import ADAPTER_CONFIG, CONFIG, SETTINGS_FILES
from opwright.hf.checkpoint._renaming import as_stored, misread_by_transformers, scales_as_stored
from opwright.hf.layers._swap import with_globals
from opwright.nn import QuantLinear

# An old single file would be read in place of new shards.
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`original` is transformers' method."""
    # With an adapter loaded, transformers writes the adapter alone.
    is_float = not any(map(_format.is_quantized, model.modules()))
    if is_float or transformers_private.has_adapter_loaded(model):
        return original(_as_float(model), *args, **kwargs)
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    return _save_quantized(original, options.pop("self"), **options.pop("kwargs", {}), **options)


def _with_own_config(model: Any) -> Any:
    """A shallow copy that shares the layers, so that a failed save changes nothing in the model."""
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)
    return view


def _as_float(model: Any) -> Any:
    """A float model may share its config with a quantized one, as a base model does with a head."""
    is_marked = _format.is_ours(getattr(model.config, "quantization_config", None))
    if not is_marked or any(_is_codes(tensor) for tensor in model.parameters()):
        return model
    view = _with_own_config(model)
    _format.remove_from(view.config)
    return view


def _is_codes(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int32 or tensor.element_size() == 1


def _save_quantized(
    original: Any,
    model: Any,
    save_directory: Any,
    save_original_format: bool = True,
    **options: Any,
) -> None:
    transformers_private.SAVING.check()
    folder = Path(save_directory)
    if getattr(model, "hf_quantizer", None):
        raise ValueError(
            "save_pretrained: the model mixes our quantized layers with another scheme"
        )
    _check_has_no_adapter(model, folder)
    if options.get("distributed_checkpoint"):
        raise ValueError("save_pretrained: quantized layers do not take `distributed_checkpoint`")
    if options.get("variant") and ((folder / CONFIG).exists() or _weight_files(folder)):
        raise ValueError(
            f"save_pretrained: the variants in {folder} would share one {CONFIG}; "
            "give the quantized model a folder of its own"
        )
    if (state := options.get("state_dict")) is not None:
        _check_codes(model, state)
    view = _with_own_config(model)
    low_bit = _describe(view, save_original_format)
    entries = {}
    if low_bit:
        options["state_dict"] = state = dict(model.state_dict() if state is None else state)
        entries = _low_bit.take_entries(low_bit, state)

    def convert(view: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return _stored_tensors(view, state) | _low_bit.stored_tensors(view, low_bit, entries)

    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)  # not the name of the scratch folder

    write = with_globals(original, {transformers_private.SAVE_CONVERSION: convert})
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        write(view, folder, **options)  # it writes nothing, but the ranks may wait for each other
        return

    with _output.new_folder(folder, [], lambda: _outdated_files(folder)) as new:
        write(view, new, **options)
    # Scripts often save the config again by itself, which must not undo its description.
    _format.describe_in_config(model)
    model.config.quantization_config = view.config.quantization_config
    model.config.architectures = view.config.architectures


def _describe(view: Any, save_original_format: bool) -> dict[str, _low_bit.HeldWeight]:
    """Chooses the names in the checkpoint, and writes its config. Gives the low-bit weights."""
    # Some models do not store a head, taking it to be tied.
    low_bit = _low_bit.weights_of(view)
    parted = [head for head, source in _low_bit.declared_ties(view).items() if source in low_bit]
    transformers_private.always_save(view, [*_format.int8_weights(view), *parted])
    if not save_original_format or _low_bit_config.prefers_own_names(view, low_bit.values()):
        transformers_private.save_without_renaming(view)
    codes, floats = _stored_names(view)
    if set(codes) & set(floats):  # one stored tensor cannot join int8 layers and float ones
        transformers_private.save_without_renaming(view)
        codes, floats = _stored_names(view)
    _format.describe(view, view.config, floats)
    _format.mark_unreadable(view.config, _low_bit_config.unreadable(view, low_bit.values()))
    _format.mark_unreadable(view.config, misread_by_transformers(view, codes, floats))
    return low_bit


def _check_has_no_adapter(model: Any, folder: Path) -> None:
    for name, module in model.named_modules():
        if not {"base_layer", "original_module"}.isdisjoint(children_of(module)):
            raise ValueError(
                f"save_pretrained: PEFT has wrapped `{name}`; save the PeftModel for the adapter "
                "alone, or the result of its merge_and_unload() or unload() for a checkpoint"
            )
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"save_pretrained: {folder} holds an adapter, which from_pretrained would put on top "
            "of this model; give the model a folder of its own"
        )


def _check_codes(model: Any, state: dict[str, Tensor]) -> None:
    for name in _format.int8_weights(model):
        if name in state and (state[name].dtype != torch.int8 or f"{name}_scale" not in state):
            raise ValueError(
                f"save_pretrained: `state_dict` must hold `{name}` as int8 with a scale"
            )


def _weight_files(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("model*") if _WEIGHT_FILE.fullmatch(path.name)}


def _outdated_files(folder: Path) -> set[str]:
    """Another quantizer's settings would describe the old weights."""
    return _weight_files(folder) | {name for name in SETTINGS_FILES if (folder / name).exists()}


def _stored_names(model: Any) -> tuple[list[str], list[str]]:
    """Of the weights of the int8 linear layers, and of those of the float layers."""
    codes = {
        f"{name}.weight": torch.empty(layer.out_features, layer.in_features, device="meta")
        for name, layer in model.named_modules()
        if isinstance(layer, QuantLinear)
    }
    floats = {name: weight.to("meta") for name, weight in _format.float_weights(model).items()}
    return list(as_stored(model, codes)), list(as_stored(model, floats))


def _stored_tensors(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict under the names and in the layouts of the model's float checkpoints."""
    state = dict(state)
    int8 = [name for name in _format.int8_weights(model) if name in state]
    scales = scales_as_stored(model, {name: state.pop(f"{name}_scale") for name in int8})
    stored = as_stored(model, _llama4.split_tensors(model, state))
    for key, scale in scales.items():
        name = key.removesuffix("_scale")
        if name not in stored or not _is_scale_of(scale, stored[name]):
            raise ValueError(
                f"save_pretrained: `{name}` cannot be stored as int8 with a scale per channel; "
                "pass save_original_format=False"
            )
    return stored | scales


def _is_scale_of(scale: Tensor, codes: Tensor) -> bool:
    if codes.dtype != torch.int8 or codes.ndim < 2:
        return False
    return scale.shape in (codes[..., :1].shape, codes[..., :1, :].shape)
