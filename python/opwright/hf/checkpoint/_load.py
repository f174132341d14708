"""Opening a compressed-tensors checkpoint.

transformers does the reading, so that its renaming and stacking of tensors apply. The model that it
fills has int8 placeholders for the weights that are stored as int8.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._accelerate import accelerate
from opwright.hf.checkpoint import _llama4, _schemes
from opwright.hf.checkpoint._files import CONFIG, Files, Stored, read_json
from opwright.hf.checkpoint._pretrained import (
    blaming,
    check_report,
    drop_absent_pooler,
    mismatch,
    read_config,
    read_model,
)
from opwright.hf.checkpoint._renaming import Renaming
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.layers._swap import UnrecognisedError, swap
from opwright.hf.quantize import _choose, _convert, _memory, _probe
from opwright.nn import QuantLinear

_DOWNLOADING = "revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder"
_NOT_TAKEN = {"config", "quantization_config", "output_loading_info", "variant"}
_FLOATS = "F32", "BF16", "F16"
_OF_OTHER_SCHEMES = (
    "weight_zero_point",
    "weight_g_idx",
    "weight_packed",
    "input_scale",
    "input_zero_point",
)


@dataclass
class _Weight:
    """An int8 weight of the model."""

    owner: str
    name: str
    scale: torch.Tensor
    first_part: Stored


def load(path_or_name: str | os.PathLike[str], **options: Any) -> Any:
    """Opens a W8A8 checkpoint in the compressed-tensors format, as an accelerated model.

    Args:
        path_or_name: A folder, or the name of a model on the hub.
        options: Those of `from_pretrained`, such as `dtype` and `revision`.
    """
    for name in sorted(options.keys() & _NOT_TAKEN):
        raise TypeError(f"load: it does not take `{name}`")
    torch_private.check_int8()
    transformers_private.QUANTIZING.check()
    transformers_private.CHECKPOINTS.check()
    source = os.fspath(path_or_name)
    files = Files(source, {name: options[name] for name in _DOWNLOADING if name in options})
    path = files.need(CONFIG)
    description = _schemes.found_in(read_json(path))
    if not description and files.has_safetensors():
        for stored in files.tensors().values():
            if stored.dtype == "I8":  # from_pretrained, which `check` advises, would misread it
                raise stored.fault(f"is int8, but {CONFIG} has no quantization_config")
    with blaming(path):
        _schemes.check(description)
    config, original = read_config(files, bool(options.get("trust_remote_code")))
    # from_pretrained applies these only to a config that it reads itself.
    for name in (options.keys() & vars(config).keys()) - {"dtype"}:
        setattr(config, name, options.pop(name))
    tensors = _without_trivial_zero_points(files.tensors())
    _check_tensors(tensors, path)
    weights: list[_Weight] = []
    origins: dict[str, list[Stored]] = {}
    stacked: dict[str, Any] = {}

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(model, *args, **kwargs)
        stacked.update(_llama4.split_modules(model, tensors))
        renaming = Renaming(model, tensors)
        _check_floats(model, renaming)
        origins.update(renaming.parts)
        weights.extend(_install_placeholders(model, renaming, tensors))

    members = {"__init__": build, "__module__": original.__module__}
    loader = type(original.__name__, (original,), members)
    model, report = read_model(loader, files, options | {"config": config})
    model.__class__ = original
    drop_absent_pooler(model, report)
    files_read = {stored.file for stored in tensors.values()}
    check_report(report, files_read.pop() if len(files_read) == 1 else path.parent, origins)
    _convert_weights(model, weights)
    _llama4.restack_floats(model, stacked)
    _memory.trim_heap()
    accelerate(model)
    return model


# ---- Before reading ----


def _without_trivial_zero_points(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Some writers store zeros for a symmetric scheme."""
    return {
        key: stored
        for key, stored in tensors.items()
        if not key.endswith("_zero_point") or stored.read().any()
    }


def _check_tensors(tensors: dict[str, Stored], config_path: object) -> None:
    for key, stored in tensors.items():
        if key.endswith(_OF_OTHER_SCHEMES):
            raise stored.fault("belongs to another scheme than config.json names")
        weight = tensors.get(key.removesuffix("_scale"))
        if key.endswith("weight_scale") and (not weight or weight.dtype != "I8"):
            raise stored.fault(
                "has no int8 weight" + (f"; that is {weight.dtype}" if weight else "")
            )
        if stored.dtype != "I8":
            continue
        scale = tensors.get(f"{key}_scale")
        if not scale:
            raise stored.fault(f"is int8, but `{key}_scale` is missing")
        by_channel = [(*stored.shape[:-1], 1), (*stored.shape[:-2], 1, *stored.shape[-1:])]
        shapes = [(), (1,), stored.shape[:-1], *by_channel]
        if scale.dtype not in _FLOATS or scale.shape not in shapes:
            want, got = list(by_channel[0]), list(scale.shape)
            raise scale.fault(f"must be floats of shape {want} or [1], got {scale.dtype} {got}")
    if not any(stored.dtype == "I8" for stored in tensors.values()):
        raise ValueError(f"{config_path}: it names a scheme, but no stored tensor is int8")


def _check_floats(model: Any, renaming: Renaming) -> None:
    """Refuses int8 codes that are stored in another dtype without a scale, which transformers
    would load as weights."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parts in renaming.parts.items():
        if name not in parameters or not parameters[name].is_floating_point():
            continue
        owner, _, last = name.rpartition(".")
        is_matrix = _shape_of(model.get_submodule(owner), last) is not None
        for stored in parts:
            if stored.dtype not in (*_FLOATS, "F64", "I8"):
                raise stored.fault(f"is {stored.dtype}, but must be floats, or int8 with a scale")
            if is_matrix and stored.dtype != "I8" and _holds_codes(stored):
                raise stored.fault(f"holds int8 codes as {stored.dtype}, without their scale")


def _holds_codes(stored: Stored) -> bool:
    """Whether all values are integers, and not just -1, 0 and 1."""
    values = stored.read().flatten()
    is_whole = all(piece.equal(piece.round()) for piece in values.split(1 << 16))
    return is_whole and bool((values.abs() > 1).any())


def _install_placeholders(
    model: Any, renaming: Renaming, tensors: dict[str, Stored]
) -> Iterator[_Weight]:
    def scales_of(stored: Stored) -> torch.Tensor:
        scale: torch.Tensor = tensors[f"{stored.key}_scale"].read().to(torch.float32, copy=True)
        if not scale.isfinite().all():
            raise stored.fault("has a scale that is NaN or infinite")
        if scale.ndim != len(stored.shape):
            scale = scale[..., None].expand(*stored.shape[:-1], 1)
        if not scale.all() and ((scale == 0) & (stored.read() != 0)).any():
            raise stored.fault("has a scale of zero for codes that are not zero")
        return scale

    def codes_of(stored: Stored) -> torch.Tensor:
        return torch.empty(stored.shape, dtype=torch.int8, device="meta")

    def scale_placeholder(key: str) -> torch.Tensor:
        is_transposed = getattr(modules[key.rpartition(".")[0]], "is_transposed", False)
        place: torch.Tensor = model.get_parameter(key).narrow(-2 if is_transposed else -1, 0, 1)
        return place

    modules = dict(model.named_modules())
    for first, parts in renaming.parts.items():
        if all(stored.dtype != "I8" for stored in parts):
            continue
        if floats := [stored for stored in parts if stored.dtype != "I8"]:
            raise floats[0].fault("is not int8, though other parts of its layer are")
        placeholders = renaming.convert(first, codes_of, model.get_parameter)
        for key, scale in renaming.convert(first, scales_of, scale_placeholder).items():
            owner, _, name = key.rpartition(".")
            shape = _shape_of(modules.get(owner), name)
            if shape is None:
                raise parts[0].fault(
                    f"is int8, but {type(model).__name__} has no such linear layer"
                )
            if placeholders[key].shape != shape:
                raise mismatch(parts[0], key, placeholders[key].shape, shape)
            setattr(
                modules[owner], name, torch.nn.Parameter(placeholders[key], requires_grad=False)
            )
            _convert.untie(model, owner)
            yield _Weight(owner, name, scale, parts[0])


def _shape_of(module: Any, name: str) -> Any:
    if isinstance(module, LINEAR) and name == "weight":
        return _convert.matrices_of(module)[0].shape
    is_experts = _experts.Experts.claims(module) and hasattr(module, "has_gate")
    if is_experts and name in _experts.weight_names(module):
        return getattr(module, name).shape
    return None


# ---- After reading ----


def _convert_weights(model: Any, weights: list[_Weight]) -> None:
    linear = {}
    for weight in weights:
        if weight.name != "weight":
            _convert_experts(model, weight)
        elif weight.scale.shape != (len(model.get_submodule(weight.owner).weight), 1):
            raise weight.first_part.fault("has a scale per input")
        elif _choose.why_float(model, weight.owner):
            _dequantize_linear(model, weight)
        else:
            linear[weight.owner] = weight
    floats = _probe.layers_read_directly(model, linear)  # only now can the rest of the model run
    for name, weight in linear.items():
        (_dequantize_linear if name in floats else _convert_linear)(model, weight)


def _dequantize_linear(model: Any, weight: _Weight) -> None:
    layer = model.get_submodule(weight.owner)
    floats = (layer.weight.to(torch.int8) * weight.scale.contiguous()).to(model.dtype)
    is_transposed = not isinstance(layer, torch.nn.Linear)
    layer.weight = torch.nn.Parameter(floats.T.contiguous() if is_transposed else floats)


def _convert_linear(model: Any, weight: _Weight) -> None:
    old = model.get_submodule(weight.owner)
    codes, scale = old.weight.to(torch.int8), weight.scale.contiguous()
    layer = QuantLinear(codes.shape[1], len(codes), bias=False, device="meta").eval()
    layer.load_state_dict({"weight": codes, "weight_scale": scale}, assign=True)
    layer.bias = old.bias
    _convert.replace_layer(model, weight.owner, layer, model.dtype)
    _memory.page_out(codes)


def _convert_experts(model: Any, weight: _Weight) -> None:
    module = model.get_submodule(weight.owner)
    codes, scale = (
        _experts.as_out_by_in(module, t) for t in (getattr(module, weight.name), weight.scale)
    )
    try:
        if not isinstance(module, _experts.QuantExperts):
            swap(module, _experts.QuantExperts, _experts.Experts.recognise(module))
        if not module._opwright["activation"]:
            raise UnrecognisedError("int8 experts cannot run its activation")
        if any(matrix.dtype != torch.int8 for matrix in _convert.matrices_of(module)):
            raise UnrecognisedError("only one of its matrices is int8")
        if scale.shape[-1] != 1:
            raise UnrecognisedError("it has a scale per input")
    except UnrecognisedError as reason:
        raise weight.first_part.fault(f"is of experts that we cannot run: {reason}") from None
    _experts.set_codes(module, weight.name, codes.contiguous(), scale[..., 0].contiguous())
