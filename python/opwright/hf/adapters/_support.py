"""Which adapters fit quantized layers. Others are refused by name, before any change."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from opwright.hf import _private
from opwright.hf.adapters._stand_ins import layer_behind
from opwright.hf.quantize._rescaling import rescaled_modules, rescaling_of
from opwright.nn import QuantLinear

# Each is tested against the same adapter on the dequantized weights.
METHODS = "LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA"
VARIANTS = "use_dora", "alora_invocation_tokens"
_INITS_FROM_NOTHING = True, False, "gaussian", "orthogonal", "eva", "nora"

ADD_FIRST = "add the adapter before `accelerate`"
_KEEP_FLOAT = f"{ADD_FIRST}, or keep the layer float with `skip`"


def _method_of(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def _variants_of(config: Any) -> list[str]:
    fields = (f for f in dataclasses.fields(config) if f.metadata.get("is_lora_variant"))
    return [field.name for field in fields if getattr(config, field.name)]


def _init_of(config: Any) -> object:
    init = getattr(config, "init_lora_weights", True)
    return init.lower() if isinstance(init, str) else init


def is_plain_lora(config: Any) -> bool:
    """Whether it is B A x, whatever the values of the weights are."""
    is_lora = _method_of(config) == "LORA" and not _variants_of(config)
    return is_lora and _init_of(config) in _INITS_FROM_NOTHING


def unsupported_part(config: Any) -> str | None:
    """What of this adapter cannot run on a quantized layer."""
    if _method_of(config) not in METHODS:
        return f"PEFT's method {_method_of(config)}"
    return next((f"`{name}`" for name in _variants_of(config) if name not in VARIANTS), None)


def _ends_with(name: str, endings: Any) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def _faults_of_target(config: Any, name: str, module: Any, is_rescaled: bool) -> Iterator[str]:
    layer = layer_behind(module)
    if any(map(layer_behind, module.modules())):
        subject = f"`{name}`, which is quantized"
        if part := unsupported_part(config):
            yield f"{part} cannot adapt {subject}; {_KEEP_FLOAT}"
        if (init := _init_of(config)) not in _INITS_FROM_NOTHING:
            yield f"init_lora_weights={init!r} needs the float weights of {subject}; {ADD_FIRST}"
    if is_rescaled:
        has_factors = isinstance(layer, QuantLinear) and rescaling_of(layer)
        if not (has_factors and is_plain_lora(config)) or config.lora_bias:
            yield _smoothed(f"this {_method_of(config)} adapter", name)


def _smoothed(what: str, name: str) -> str:
    return (
        f"{what} would mean something else on `{name}` than on the float model, since calibration "
        f"has rescaled its weights; {ADD_FIRST}, or quantize without `calibration`"
    )


def _faults(tuner: Any, model: Any, config: Any) -> Iterator[str]:
    config = _private.resolved_peft_config(tuner, model, config)
    rescaled = rescaled_modules(model)
    named = {name: m for name, m in model.named_modules() if "base_layer" not in name.split(".")}
    for name, wrapper in named.items():
        module = wrapper.get_base_layer() if hasattr(type(wrapper), "get_base_layer") else wrapper
        is_rescaled = module in rescaled
        if name and _private.is_peft_target(tuner, config, name):
            if type(tuner).__name__ == "MixedModel" and layer_behind(module) is not None:
                yield f"PeftMixedModel cannot adapt `{name}`, which is quantized; {_KEEP_FLOAT}"
            yield from _faults_of_target(config, name, module, is_rescaled)
        for own, _ in module.named_parameters(name, recurse=False):
            if _ends_with(own, getattr(config, "target_parameters", None)):
                if is_rescaled:
                    yield _smoothed("`target_parameters`", own)
                yield from _faults_of_target(config, own, module, is_rescaled=False)
            if is_rescaled and own.endswith("bias") and getattr(config, "bias", "none") != "none":
                yield _smoothed(f"bias={config.bias!r}", name)
        saved = getattr(config, "modules_to_save", None) or ()
        if is_rescaled and any(f".{ending}." in f".{name}." for ending in saved):
            yield _smoothed("`modules_to_save`", name)
    yield from _faults_of_model(model, config)


def _faults_of_model(model: torch.nn.Module, config: Any) -> Iterator[str]:
    if getattr(config, "layer_replication", None):
        yield f"`layer_replication` cannot copy quantized layers; {ADD_FIRST}"
    ends = [
        getattr(model, name, lambda: None)()
        for name in ("get_input_embeddings", "get_output_embeddings")
    ]
    if any(
        layer_behind(part) is not None for end in ends if end is not None for part in end.modules()
    ):
        options = "trainable_token_indices", "token_indices", "ensure_weight_tying"
        for option in (option for option in options if getattr(config, option, None)):
            yield (
                f"`{option}` needs a float head and float embeddings; {ADD_FIRST}, or give that "
                "quantize_head=False"
            )


def check(tuner: Any, model: Any, config: Any) -> None:
    """The model has its stand-ins."""
    if fault := next(_faults(tuner, model, config), None):
        _private.forget_refused_adapter(model)
        raise ValueError(fault)
