"""From a `quantization_config` to the schemes that it names, each with its reader.

A config's lists of layers that stay float are not needed: the tensors show which those are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from opwright.hf.checkpoint._format import KEYS
from opwright.hf.checkpoint.formats import _fp4
from opwright.hf.checkpoint.formats._awq import Awq
from opwright.hf.checkpoint.formats._elements import Dense, Fp8, Int8
from opwright.hf.checkpoint.formats._gptq import GptqV1, GptqV2
from opwright.hf.checkpoint.formats._matrix import WHOLE, Matrix, Scheme
from opwright.hf.checkpoint.formats._packed import Packed

Config = dict[str, Any]

_MXFP4_BLOCK, _NVFP4_BLOCK = (1, _fp4.MXFP4_GROUP), (1, _fp4.NVFP4_GROUP)
_KV_CACHE = "a quantized key-value cache"


@dataclass
class Format:
    """What a config says of a checkpoint.

    Attributes:
        ignored: What it asks of activations that we do in our own way.
        may_store_activations: Whether scales and zeros of activations may be among the tensors.
        must_store_cache_scales: Whether those of the key-value cache must be.
    """

    schemes: list[Scheme]
    ignored: list[str] = field(default_factory=list)
    may_store_activations: bool = False
    must_store_cache_scales: bool = False


def found_in(config: Config) -> Any:
    """From the contents of config.json. A model of several parts may have it in one of them."""
    parts = (value for value in config.values() if isinstance(value, dict))
    return next(filter(None, [*map(config.get, KEYS), *map(found_in, parts)]), None)


def format_of(description: Any) -> Format:
    """Raises a ValueError that names what we do not run."""
    if not description:
        raise ValueError("it is not quantized; use from_pretrained and opwright.hf.accelerate")
    try:
        method = _word(description, "quant_method", "method")
        if method not in METHODS:
            given = description.get("quant_method")
            raise ValueError(f"its quant_method is {given!r}. Opwright opens {', '.join(METHODS)}")
        return METHODS[method](description)
    except (AttributeError, TypeError, re.error):
        raise ValueError("its quantization_config is malformed") from None


# ---- Values as files have them: under old keys, null, or in upper case ----


def _value(config: Config, *keys: str, default: Any = None) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), default)


def _word(config: Config, *keys: str, default: str = "") -> str:
    return str(_value(config, *keys, default=default).lower().replace("_", "-"))


def _size(key: str, value: Any) -> int:
    """Of a group or block. -1 stands for the whole axis."""
    if type(value) is not int or (value < 1 and value != -1):
        raise ValueError(f"its `{key}` must be a positive integer or -1, got {value!r}")
    return WHOLE if value == -1 else value


def _block(key: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"its `{key}` must be two integers, got {value!r}")
    return _size(key, value[0]), _size(key, value[1])


def _check(method: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"its {method!r} has `{key}` {value!r}, and Opwright runs {choices}")


def _refuse_any(config: Config, *features: str) -> None:
    for feature in filter(config.get, features):
        raise ValueError(f"it has a {feature}, which Opwright does not run")


def _per(block: tuple[int, int]) -> str:
    if block[1] == WHOLE:
        return "per tensor" if block[0] == WHOLE else "per channel"
    return f"per group of {block[1]}" if block[0] == 1 else f"per block of {block[0]} x {block[1]}"


# ---- compressed-tensors ----

# By the weights' type and width, and the format.
_COMPRESSED_READERS: dict[tuple[str, int, str], type[Matrix]] = {
    ("int", 4, "pack-quantized"): Packed,
    ("int", 8, "pack-quantized"): Packed,
    ("int", 4, "int-quantized"): Int8,
    ("int", 8, "int-quantized"): Int8,
    ("int", 4, "naive-quantized"): Int8,
    ("int", 8, "naive-quantized"): Int8,
    ("int", 4, "dense"): Dense,
    ("int", 8, "dense"): Dense,
    ("float", 8, "float-quantized"): Fp8,
    ("float", 8, "naive-quantized"): Fp8,
    ("float", 8, "mxfp8-quantized"): Fp8,
    ("float", 4, "mxfp4-pack-quantized"): _fp4.Mxfp4,
    ("float", 4, "nvfp4-pack-quantized"): _fp4.Nvfp4,
}
_W8A8 = {"weights": {"strategy": "channel"}, "input_activations": {"dynamic": True}}


def _type_of(arguments: Config) -> tuple[str, int]:
    return _word(arguments, "type", default="int"), _value(arguments, "num_bits", default=8)


def _is_symmetric(arguments: Config) -> bool:
    return bool(_value(arguments, "symmetric", default=True))


def _compressed_block(weights: Config) -> tuple[int, int]:
    group = weights.get("group_size")
    usual = "tensor" if not group else "channel" if group == -1 else "group"
    strategy = _word(weights, "strategy", default=usual)
    if strategy == "block":
        block = weights.get("block_structure")
        block = list(map(int, block.split("x"))) if isinstance(block, str) else block
        return _block("block_structure", block)
    if strategy in ("group", "tensor-group"):
        return 1, _size("group_size", group)
    if strategy not in ("channel", "tensor"):
        raise ValueError(f"it has weights per {strategy}, which Opwright does not run")
    return 1 if strategy == "channel" else WHOLE, WHOLE


def _compressed_schemes(group: Config, stored_as: str) -> Iterator[Scheme]:
    weights, inputs = group["weights"], group.get("input_activations")
    (kind, bits), is_symmetric = _type_of(weights), _is_symmetric(weights)
    name = f"W{bits}A{_type_of(inputs)[1] if inputs else 16}"
    name = {"int": name, "float": f"FP{bits} ({name})"}.get(kind, f"{kind} ({name})")
    targets = group.get("targets") or ()
    readers = [
        reader
        for (*weight_type, form), reader in _COMPRESSED_READERS.items()
        if weight_type == [kind, bits]
        and (stored_as == form or (stored_as in ("mixed-precision", "") and reader is not Dense))
    ]
    features = {
        f"format {stored_as!r}": not readers,
        "asymmetric floats": kind == "float" and not is_symmetric,
        "dynamic weights": weights.get("dynamic"),
        "output_activations": group.get("output_activations"),
        "Conv1D scaled per input": "Conv1D" in targets,
    }
    if found := [words for words, applies in features.items() if applies]:
        raise ValueError(f"its scheme is {', '.join([name, *found])}, which Opwright does not run")
    block, actorder = _compressed_block(weights), str(weights.get("actorder")).lower()
    name += f", {'' if is_symmetric else 'asymmetric '}weights {_per(block)}, {stored_as}"
    scheme = Scheme(
        name.removesuffix(", "),
        readers[0],
        bits,
        block,
        is_symmetric,
        is_reordered=block[1] != WHOLE and actorder in ("group", "dynamic", "true"),
        targets=tuple(
            re.compile(t.removeprefix("re:") if t.startswith("re:") else f"{re.escape(t)}$")
            for t in targets
        ),
    )
    is_w8a8 = bits == 8 and is_symmetric and block[1] == WHOLE and bool(inputs)
    for reader in dict.fromkeys(readers):
        yield replace(scheme, reader=reader, is_w8a8=is_w8a8 and reader is Int8)


def _foreign_activations(inputs: Config) -> str | None:
    """Their name, unless they are dynamic symmetric int8 as ours are."""
    kind, bits = _type_of(inputs)
    words = [] if inputs.get("dynamic") else ["static"]
    words += [] if _is_symmetric(inputs) else ["asymmetric"]
    if not words and (kind, bits) == ("int", 8):
        return None
    return " ".join([*words, f"{'FP' if kind == 'float' else kind}{bits}", "activations"])


def _compressed_tensors(config: Config) -> Format:
    _refuse_any(config, "transform_config", "moe_sparsity_config")
    # Dense storage only records that some weights are zero.
    if config.get("sparsity_config") and _word(config["sparsity_config"], "format") != "dense":
        _refuse_any(config, "sparsity_config")
    result = Format([])
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):  # a preset's name, and its targets
            _check("compressed-tensors", "config_groups", name, "W8A8", "INT8")
            group = _W8A8
        if group.get("weights"):
            result.schemes += _compressed_schemes(
                group, _word(group, "format") or _word(config, "format")
            )
        if (inputs := group.get("input_activations")) and (words := _foreign_activations(inputs)):
            result.ignored.append(words)
            result.may_store_activations = True
    if not result.schemes:
        raise ValueError("its quantization_config has no config_groups with weights")
    if cache := config.get("kv_cache_scheme"):
        result.ignored.append(_KV_CACHE)
        result.must_store_cache_scales = not cache.get("dynamic")
        result.may_store_activations = True
    status = _word(config, "quantization_status", default="compressed")
    if status not in ("compressed", "frozen"):
        raise ValueError(f"its quantization_status is {status!r}, not 'compressed'")
    return result


# ---- GPTQ and AWQ ----

_GPTQ_READERS = {"gptq": GptqV1, "gptq-v2": GptqV2}


def gptq_version(config: Config) -> str:
    return _word(config, "checkpoint_format", "format")


def _gptq_scheme(config: Config, *targets: re.Pattern[str]) -> Scheme:
    bits, version = _value(config, "bits", "w_bit", "wbits"), gptq_version(config) or "gptq"
    _check("gptq", "bits", bits, 4, 8)
    _check("gptq", "checkpoint_format", version, *_GPTQ_READERS)
    _check("gptq", "pack_dtype", _word(config, "pack_dtype", default="int32"), "int32")
    _refuse_any(config, "is_marlin_format", "rotation", "adapter")
    block = 1, _size("group_size", _value(config, "group_size", "q_group_size", default=-1))
    return Scheme(
        f"GPTQ of {bits} bits {_per(block)}",
        _GPTQ_READERS[version],
        int(bits),
        block,
        config.get("sym"),
        is_reordered=block[1] != WHOLE
        and bool(config.get("desc_act"))
        and not config.get("static_groups"),
        targets=targets,
    )


def _with_overrides(config: Config, scheme_of: Callable[..., Scheme]) -> Format:
    """GPTQModel's `dynamic`. A pattern that starts with "-:" names float layers."""
    overrides = [
        scheme_of(config | (changes or {}), re.compile(pattern.removeprefix("+:")))
        for pattern, changes in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    return Format([*overrides, scheme_of(config, re.compile(""))])


def _awq_scheme(config: Config, *targets: re.Pattern[str]) -> Scheme:
    _check("awq", "bits", _value(config, "bits", "w_bit", default=4), 4)
    for key in ("version", "format", "checkpoint_format"):
        _check("awq", key, _word(config, key, default="gemm"), "gemm")
    _check("awq", "zero_point", _value(config, "zero_point", default=True), True)
    if _word(config, "backend") == "llm-awq":
        raise ValueError("its 'awq' has the `backend` 'llm-awq', whose layout is another")
    _refuse_any(config, "rotation", "adapter")
    block = 1, _size("group_size", _value(config, "group_size", "q_group_size", default=128))
    return Scheme(f"AWQ {_per(block)}", Awq, 4, block, False, targets=targets)


# ---- FP8 and FP4 ----


def _fp8(config: Config) -> Format:
    _refuse_any(config, "weight_scale_semantics")  # GPTQModel's, whose scales divide
    _check("fp8", "fmt", _word(config, "fmt", default="e4m3"), "e4m3")
    experts = _word(config, "expert_dtype", default="fp8")
    _check("fp8", "expert_dtype", experts, "fp8", "fp4")
    size = config.get("weight_block_size")
    block = _block("weight_block_size", size) if size else (WHOLE, WHOLE)
    schemes = [Scheme(f"FP8 {_per(block)}", Fp8, 8, block)]
    if experts == "fp4":
        schemes.append(Scheme("FP4", _fp4.DeepSeekFp4, 4, _MXFP4_BLOCK))
    return Format(schemes, ["FP8 activations"], may_store_activations=True)


def _mxfp4(config: Config) -> Format:
    return Format([Scheme("MXFP4", _fp4.GptOssFp4, 4, _MXFP4_BLOCK)])


def _modelopt(config: Config) -> Format:
    config = config.get("quantization") or config
    result = Format([], may_store_activations=True)
    is_mixed = _word(config, "quant_algo") == "mixed-precision"
    parts = config.get("quantized_layers", {}).values() if is_mixed else [config]
    for algorithm, size in dict.fromkeys(
        (_word(p, "quant_algo"), p.get("group_size")) for p in parts
    ):
        _check("modelopt", "quant_algo", algorithm, "nvfp4", "w4a16-nvfp4", "fp8")
        if algorithm == "fp8":
            result.schemes.append(Scheme("FP8 per tensor", Fp8, 8, (WHOLE, WHOLE)))
        else:
            block = (1, _size("group_size", size)) if size else _NVFP4_BLOCK
            result.schemes.append(Scheme(f"NVFP4 {_per(block)}", _fp4.ModelOptFp4, 4, block))
        result.ignored += [] if "a16" in algorithm else [f"{algorithm.upper()} activations"]
    if _value(config, "kv_cache_quant_algo", "kv_cache_scheme"):
        result.ignored.append(_KV_CACHE)
    return result


METHODS: dict[str, Callable[[Config], Format]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": lambda config: _with_overrides(config, _gptq_scheme),
    "awq": lambda config: _with_overrides(config, _awq_scheme),
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
