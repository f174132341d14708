"""The `quantization_config` of compressed-tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from opwright.hf.checkpoint import _low_bit, _low_bit_config
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR
from opwright.hf.layers._swap import names_in, original_of
from opwright.hf.quantize import _rescaling
from opwright.nn import GroupLinear, QuantLinear
from opwright.nn._quantized import Quantized

KEYS = "quantization_config", "compression_config"  # early writers used the second
_FORMAT = "int-quantized"
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_SCHEME = {
    "targets": ["Linear"],
    "weights": {**_INT8, "strategy": "channel", "dynamic": False},
    "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
    "output_activations": None,
    "format": _FORMAT,
}
# transformers refuses a scheme with a key that it does not know, and shows the key and its value.
# vLLM reads only the keys that it knows.
_UNREADABLE_KEY = "open_with_opwright_hf_load"


def is_quantized(module: torch.nn.Module) -> bool:
    return isinstance(module, (Quantized, _experts.QuantExperts))


def int8_weights(model: torch.nn.Module) -> list[str]:
    """Their names in the state dict. Each has a `<name>_scale` beside it."""
    names = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, (QuantLinear, _experts.QuantExperts)):
            own = ["weight"] if isinstance(module, QuantLinear) else _experts.weight_names(module)
            names += [f"{name}.{weight}" for weight in own]
    return names


def float_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Of the float layers that a loader may take for linear ones: routers and experts too."""
    weights: dict[str, torch.Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # The name that a layer has once its adapter is merged.
        name, kind = name.replace(".base_layer", ""), type(module).__name__
        if isinstance(module, LINEAR) or kind.endswith(("Router", "Gate", "Gating")):
            weight = getattr(module, "weight", None)
            weights[f"{name}.weight"] = weight if torch.is_tensor(weight) else torch.empty(0, 0)
        elif _experts.Experts.claims(module) and not is_quantized(module):
            stacks = module.named_parameters(name, recurse=False)
            weights |= {key: stack for key, stack in stacks if stack.ndim == 3}
    return weights


def experts_holding(layer: str) -> str | None:
    """The name of the `experts` module that this layer is, or lies in."""
    match = re.match(r".*\.experts(?=\.|$)", layer)
    return match[0] if match else None


def entry_for_all_in(module: str) -> str:
    """The entry of `ignore` that matches a module and all that it holds."""
    return f"re:{re.escape(module)}(\\.|$)"


def _ignore(model: Any, weight_names: Iterable[str]) -> list[str]:
    """The entries of `ignore` for the layers of these weights.

    `AutoModel` opens a task model's checkpoint and the reverse, so each name is listed with and
    without the prefix of the base model.
    """
    names, prefix = [key.rpartition(".")[0] for key in weight_names], f"{model.base_model_prefix}."
    if getattr(model.base_model, "pooler", False) is None:  # other loaders may make up a float one
        start = "" if model.base_model is model else prefix
        names += [f"{start}pooler", f"{start}pooler.dense"]
    if model.base_model is model:
        names += [*(prefix + name for name in names), "lm_head"]
    else:
        names += [name.removeprefix(prefix) for name in names]
    modules = model.named_modules(remove_duplicate=False)
    quantized = {name for name, module in modules if is_quantized(module)}
    quantized_experts = set(map(experts_holding, quantized))
    entries = []
    for name in names:
        if (experts := experts_holding(name)) and experts not in quantized_experts:
            entries.append(entry_for_all_in(experts))
        elif name not in quantized:
            entries.append(name)
    return list(dict.fromkeys(entries))


def _unsupported_by_transformers(model: torch.nn.Module) -> str | None:
    """Layers that transformers would misread. It supports no codes in `Conv1D`."""
    for module in model.modules():
        if isinstance(module, _experts.QuantExperts):
            return "int8 experts"
        makes_conv1d = "Conv1D" in names_in(original_of(module).__init__)
        if makes_conv1d and any(
            isinstance(c, QuantLinear | GroupLinear) for c in module.children()
        ):
            return "quantized Conv1D layers"
    return None


def _with_subconfigs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    parts = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return [config, *(inner for part in parts for inner in _with_subconfigs(part))]


def remove_from(config: PreTrainedConfig) -> None:
    for part in _with_subconfigs(config):
        for key in KEYS:
            vars(part).pop(key, None)


def is_ours(description: Any) -> bool:
    """Whether `describe` may have written this `quantization_config`."""
    groups = description.get("config_groups") if isinstance(description, dict) else None
    scheme = groups.get("group_0") if isinstance(groups, dict) else None
    if not isinstance(scheme, dict):
        return False
    return _SCHEME.items() <= scheme.items() or scheme.get("input_activations", ...) is None


def describe(model: Any, config: Any, stored_floats: Iterable[str] | None = None) -> None:
    """Writes into `config` which of the model's layers are quantized, and how.

    Args:
        stored_floats: When saving, the names under which the `float_weights` are stored. vLLM
            matches stored names, and transformers those in the model.
    """
    low_bit = _low_bit.weights_of(model)
    groups = [copy.deepcopy(_SCHEME)] if int8_weights(model) else []
    groups += _low_bit_config.config_groups(model, low_bit.values(), stored_floats is not None)
    remove_from(config)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": _low_bit_config.format_of(groups),
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _ignore(model, [*float_weights(model), *(stored_floats or ())]),
        "kv_cache_scheme": None,
    }
    mark_unreadable(config, _unsupported_by_transformers(model))
    _rescaling.describe(model, config)
    # The flag governs all of a model's ties, and some encoder-decoders also take it to mean that
    # they scale their output. Where it stays, transformers sees that the two tensors differ.
    is_head_int8 = isinstance(model.get_output_embeddings(), QuantLinear)
    is_only_tie = is_head_int8 and not model.all_tied_weights_keys and not config.is_encoder_decoder
    if is_only_tie or _low_bit.drops_ties(model, low_bit):
        for part in (config, config.get_text_config(decoder=True)):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False


def mark_unreadable(config: Any, what: str | None) -> None:
    """Makes `from_pretrained` raise, where it would misread `what`."""
    if what:
        scheme = config.quantization_config["config_groups"]["group_0"]
        scheme.setdefault(_UNREADABLE_KEY, f"transformers cannot read {what}")


def _unshare_config(model: Any) -> Any:
    """Gives the model a copy of its config, which other models may share."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copies.get(id(value), value))
    return config


def describe_in_config(model: torch.nn.Module) -> None:
    """For code that reads `model.config.quantization_config`. Saving computes it again."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            describe_in_config(child)
    elif any(map(is_quantized, model.modules())):
        describe(model, _unshare_config(model))
