"""PEFT's entry points on a module with quantized layers. `opwright.nn` routes them here, and gives
each function the original that it stands around."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch

from opwright.hf import _private
from opwright.hf.adapters import _merging, _support, _weights, _wrappers
from opwright.hf.adapters._stand_ins import StandIn, layer_behind, on_floats, standing_in


def _arguments(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


# ---- Of a model ----


def inject(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    _private.peft_feature().check()
    given = _arguments(original, tuner, *args, **kwargs)
    model, config = given["model"], tuner.peft_config[given["adapter_name"]]
    with standing_in(model, shows_values=not _support.is_plain_lora(config)):
        _support.check(tuner, model, config)
        try:
            original(tuner, *args, **kwargs)
        finally:
            _wrappers.prepare(model)


def add_adapter(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Prompt learning injects nothing, but reads the embeddings and copies `modules_to_save`."""
    if not _arguments(original, model, *args, **kwargs)["peft_config"].is_prompt_learning:
        return original(model, *args, **kwargs)
    with standing_in(model, shows_values=True):
        return original(model, *args, **kwargs)


def refuse(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    part = _support.unsupported_part(_arguments(original, tuner, *args, **kwargs)["config"])
    raise ValueError(f"{part} cannot adapt a quantized model; {_support.ADD_FIRST}")


def on_stand_ins(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with standing_in(model):
        return original(model, *args, **kwargs)


def _keeps_vocabulary(model: Any) -> bool:
    """Whether the model is known to have the tokens of the checkpoint that it came from."""
    try:
        stored = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        return bool(
            stored.get_text_config().vocab_size == model.config.get_text_config().vocab_size
        )
    except (OSError, ValueError, AttributeError):
        return False


def state_dict(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """No codes are unpacked. PEFT also saves the embeddings and the head that it adapts, and those
    would replace a float model's. So quantized ones are left out, unless they are needed."""
    is_asked = _arguments(original, model, *args, **kwargs)["save_embedding_layers"] != "auto"
    with standing_in(model):
        state = original(model, *args, **kwargs)
        for place, module in model.named_modules(remove_duplicate=False):
            key = f"{place}.weight"
            if isinstance(module, StandIn) and (held := state.keys() & _weights.keys_of(key)):
                state = {name: tensor for name, tensor in state.items() if name not in held}
                if is_asked or not _keeps_vocabulary(model):
                    state[key] = _weights.floats_of(module.layer, "weight", module.weight.dtype)
    return state


def prepare_for_training(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT turns on checkpointing only in models that it knows to be quantized."""
    vars(model)["is_loaded_in_8bit"] = getattr(model, "supports_gradient_checkpointing", False)
    try:
        original(model, *args, **kwargs)
    finally:
        del vars(model)["is_loaded_in_8bit"]
    for layer in filter(layer_behind, model.modules()):
        layer.float()  # PEFT has cast only the parameters
    return model


# ---- Of a wrapper ----


def _holds_codes(wrapper: Any) -> bool:
    return layer_behind(wrapper.get_base_layer()) is not None


def merge(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    call = partial(original, wrapper, *args, **kwargs)
    if _holds_codes(wrapper):
        _merging.merge(wrapper, call)
    else:
        call()


def unmerge(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    call = partial(original, wrapper, *args, **kwargs)
    if _holds_codes(wrapper):
        _merging.unmerge(wrapper, call)
    else:
        call()


def run_on_floats(original: Any, wrapper: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`target_parameters` adds B A to the weights in each call, so they must be floats there."""
    is_active = not (wrapper.merged or wrapper.disable_adapters)
    is_active = is_active and any(name in wrapper.lora_A for name in wrapper.active_adapters)
    if not (is_active and _holds_codes(wrapper)):
        return original(wrapper, x, *args, **kwargs)
    with on_floats(wrapper, x.dtype if x.is_floating_point() else wrapper.weight.dtype):
        return original(wrapper, x, *args, **kwargs)


def embed_scale(original: Any, wrapper: Any, /) -> Any:
    """PEFT would read the whole table, only for its dtype."""
    layer = layer_behind(wrapper.get_base_layer())
    if not hasattr(layer, "embed_scale"):
        return original(wrapper)
    return torch.tensor(layer.embed_scale, dtype=layer._float_dtype(), device="cpu")
