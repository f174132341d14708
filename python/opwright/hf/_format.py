"""The `quantization_config` of compressed-tensors."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from opwright.hf import _experts
from opwright.hf._linear import LINEAR
from opwright.hf._renaming import save_scales_like_weights
from opwright.nn import QuantLinear

KEYS = "quantization_config", "compression_config"  # early writers used the second
_FORMAT = "int-quantized"
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_RUNS = (
    "Opwright runs W8A8: symmetric int8 weights per channel or tensor, "
    "and dynamic symmetric int8 activations per token"
)


def _own_config(model: Any) -> Any:
    """Other models may have been made from the same object."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copies.get(id(value), value))
    return config


def is_quantized(module: torch.nn.Module) -> bool:
    return isinstance(module, (QuantLinear, _experts.QuantExperts))


def _stays_float(module: torch.nn.Module) -> bool:
    is_router = type(module).__name__.endswith(("Router", "Gate", "Gating"))
    return isinstance(module, LINEAR) or is_router


def describe_in_config(model: torch.nn.Module) -> None:
    """So that `save_pretrained` writes a compressed-tensors checkpoint."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            describe_in_config(child)
        return
    if not any(map(is_quantized, model.modules())):
        return
    # The names that layers have once their adapters are merged.
    modules = [(name.replace(".base_layer", ""), module) for name, module in model.named_modules()]
    ignore = [name for name, module in modules if _stays_float(module)]
    ignore += [f"re:{name}\\." for name, module in modules if isinstance(module, _experts.Experts)]
    scheme = {
        "targets": ["Linear"],
        "weights": {**_INT8, "strategy": "channel", "dynamic": False},
        "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        "output_activations": None,
        "format": _FORMAT,
    }
    save_scales_like_weights(model)
    config = _own_config(model)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }
    # Some encoder-decoders also take the flag to mean that they scale their output.
    if getattr(config, "tie_word_embeddings", False) and not config.is_encoder_decoder:
        head = model.get_output_embeddings()
        if hasattr(head, "weight_scale") and not model.all_tied_weights_keys:
            config.tie_word_embeddings = False


# ---- Reading ----


def found_in(config: dict[str, Any]) -> Any:
    """From the contents of config.json."""
    return next(filter(None, map(config.get, KEYS)), None)


def _name_of(scheme: dict[str, Any]) -> str:
    """Such as "W4A16"."""
    weights, inputs = (scheme.get(part) or {} for part in ("weights", "input_activations"))
    name = f"W{weights.get('num_bits', 16)}A{inputs.get('num_bits', 16)}"
    return f"FP{weights.get('num_bits')} ({name})" if weights.get("type") == "float" else name


def _oddities(part: str, arguments: dict[str, Any], strategies: tuple[str, ...]) -> list[str]:
    is_dynamic = bool(arguments.get("dynamic"))
    group = arguments.get("group_size") or 0
    strategy = arguments.get("strategy") or {0: "tensor", -1: "channel"}.get(group, "group")
    odd = {
        f"{arguments.get('type')} {part}": arguments.get("type", "int") != "int",
        f"asymmetric {part}": not arguments.get("symmetric", True),
        f"{'dynamic' if is_dynamic else 'static'} {part}": is_dynamic != (part == "activations"),
        f"{part} per {strategy}": strategy not in strategies,
    }
    return [words for words, applies in odd.items() if applies]


def _check_scheme(scheme: dict[str, Any], stored_as: str) -> None:
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    odd = _oddities("weights", weights, ("channel", "tensor")) if weights else []
    odd += _oddities("activations", inputs, ("token",)) if inputs else ["weights only"]
    odd += ["output_activations"] if scheme.get("output_activations") else []
    odd += [f"format {stored_as!r}"] if stored_as not in (_FORMAT, "naive-quantized") else []
    odd += ["Conv1D scaled per input"] if "Conv1D" in scheme.get("targets", ()) else []
    if odd or _name_of(scheme) != "W8A8":
        raise ValueError(f"its scheme is {', '.join([_name_of(scheme), *odd])}. {_RUNS}")


def check(config: Any) -> None:
    """Raises a ValueError that names what we do not run."""
    if not config:
        raise ValueError("it is not quantized; use from_pretrained and opwright.hf.accelerate")
    try:
        if (method := config.get("quant_method")) != "compressed-tensors":
            raise ValueError(f"its quant_method is {method!r}, not 'compressed-tensors'")
        for feature in ("kv_cache_scheme", "sparsity_config", "transform_config"):
            # Dense storage only records that some weights are zero.
            if config.get(feature) and config[feature].get("format") != "dense":
                raise ValueError(f"it has a {feature}, which Opwright does not run")
        if not config.get("config_groups"):
            raise ValueError("its quantization_config has no config_groups")
        for name, scheme in config["config_groups"].items():
            if isinstance(scheme, dict):
                _check_scheme(scheme, scheme.get("format") or config.get("format"))
            elif name not in ("W8A8", "INT8"):  # a preset's name, and its targets
                raise ValueError(f"its scheme is {name}. {_RUNS}")
        if (status := config.get("quantization_status")) not in ("compressed", "frozen"):
            raise ValueError(f"its quantization_status is {status!r}, not 'compressed'")
    except (AttributeError, TypeError):
        raise ValueError("its quantization_config is malformed") from None
