"""Reading a `quantization_config`."""

from __future__ import annotations

from typing import Any

from opwright.hf.checkpoint._format import KEYS

_SUPPORTED = (
    "Opwright runs W8A8: symmetric int8 weights per channel or tensor, "
    "and dynamic symmetric int8 activations per token"
)


def found_in(config: dict[str, Any]) -> Any:
    """From the contents of config.json. A model of several parts may have it in one of them."""
    parts = (value for value in config.values() if isinstance(value, dict))
    return next(filter(None, [*map(config.get, KEYS), *map(found_in, parts)]), None)


def _name_of(scheme: dict[str, Any]) -> str:
    """Such as "W4A16"."""
    weights, inputs = (scheme.get(part) or {} for part in ("weights", "input_activations"))
    name = f"W{weights.get('num_bits', 16)}A{inputs.get('num_bits', 16)}"
    return f"FP{weights.get('num_bits')} ({name})" if weights.get("type") == "float" else name


def _unsupported(part: str, arguments: dict[str, Any], strategies: tuple[str, ...]) -> list[str]:
    is_dynamic = bool(arguments.get("dynamic"))
    group = arguments.get("group_size") or 0
    strategy = arguments.get("strategy") or {0: "tensor", -1: "channel"}.get(group, "group")
    features = {
        f"{arguments.get('type')} {part}": arguments.get("type", "int") != "int",
        f"asymmetric {part}": not arguments.get("symmetric", True),
        f"{'dynamic' if is_dynamic else 'static'} {part}": is_dynamic != (part == "activations"),
        f"{part} per {strategy}": strategy not in strategies,
    }
    return [words for words, applies in features.items() if applies]


def _check_scheme(scheme: dict[str, Any], stored_as: str) -> None:
    weights, inputs = scheme.get("weights"), scheme.get("input_activations")
    found = _unsupported("weights", weights, ("channel", "tensor")) if weights else []
    found += _unsupported("activations", inputs, ("token",)) if inputs else ["weights only"]
    found += ["output_activations"] if scheme.get("output_activations") else []
    found += (
        [f"format {stored_as!r}"] if stored_as not in ("int-quantized", "naive-quantized") else []
    )
    found += ["Conv1D scaled per input"] if "Conv1D" in scheme.get("targets", ()) else []
    if found or _name_of(scheme) != "W8A8":
        raise ValueError(f"its scheme is {', '.join([_name_of(scheme), *found])}. {_SUPPORTED}")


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
                raise ValueError(f"its scheme is {name}. {_SUPPORTED}")
        if (status := config.get("quantization_status")) not in ("compressed", "frozen"):
            raise ValueError(f"its quantization_status is {status!r}, not 'compressed'")
    except (AttributeError, TypeError):
        raise ValueError("its quantization_config is malformed") from None
