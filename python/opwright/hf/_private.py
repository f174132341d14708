"""Every private name of transformers that the package uses, grouped by the feature that needs it.

Its undocumented modules count as private. A missing name disables its feature, which then raises
when it is used, or leaves a layer alone and says so in the summary.
"""

from __future__ import annotations

import builtins
import copy
import functools
import inspect
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers import GenerationMixin

from opwright._features import Feature
from opwright.hf._patches import is_patched

# opwright.nn wraps `save_pretrained` when this module is imported, so the module must exist too.
_MODEL = "transformers.modeling_utils:PreTrainedModel"

# ---- Attention ----

ATTENTION = Feature("its attention", "transformers:PreTrainedConfig._attn_implementation")
sdpa_attention_forward = ATTENTION.needs(
    "transformers.integrations.sdpa_attention:sdpa_attention_forward"
)
_CAPTURING = "transformers.utils.output_capturing"
_collector = ATTENTION.needs(f"{_CAPTURING}:_active_collector")


def attention_implementation_of(config: Any) -> Any:
    return getattr(config, "_attn_implementation", None)


def are_capturing_hooks(hooks: dict[int, Any]) -> bool:
    """Whether all are those by which a model collects the outputs that it is asked for."""
    return all(getattr(hook, "__module__", None) == _CAPTURING for hook in hooks.values())


def may_collect_attentions() -> bool:
    """Only a running model that collects its outputs by hooks says which ones it wants."""
    wanted = _collector.get()
    return wanted is None or any("attention" in name for name in wanted)


# ---- The loop of `generate` ----

_MIXIN = "transformers.generation.utils:GenerationMixin"
_PREPARING = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_LOOP = Feature("its loop of `generate`", f"{_MIXIN}._prefill")
_LOOP_CODE = {name: _LOOP.needs(f"{_MIXIN}.{name}") for name in ("_sample", *_PREPARING)}
_LOOP.needs_in_code(f"{_MIXIN}._sample", "_pad_token_tensor")
_LOOP.needs_in_code(f"{_MIXIN}._sample", "StopCheck")

# What those three methods mention in 5.27, besides the names of PyTorch and Python. A new option or
# duty would show as a new name.
_LOOP_NAMES = """
    ALL_CACHE_NAMES Cache DeferredStopCheck GenerateDecoderOnlyOutput
    GenerateEncoderDecoderOutput MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL StopCheck
    __call__ _has_unfinished_sequences _pad_token_tensor _prefill _undo_generation_steps
    _update_model_kwargs_for_generation _valid_auto_compile_criteria attentions
    compile_config config create_masks_for_generate cross_attentions decoder_attentions
    decoder_hidden_states do_sample end finish forward get_compiled_call get_seq_length
    hidden_states is_assistant is_compileable is_encoder_decoder is_linear is_remote_code
    is_supported logger logits max_length move_to_device output_attentions
    output_hidden_states output_logits output_scores parameters
    prepare_inputs_for_generation return_dict_in_generate signature warning_once
"""


OWN_LOOP = _LOOP_CODE["_sample"]


def is_loop_known() -> bool:
    if _LOOP.reason or any(map(is_patched, _LOOP_CODE.values())):
        return False
    known = {*_LOOP_NAMES.split(), *dir(torch), *dir(torch.Tensor), *dir(builtins), *dir(dict)}
    codes = (inspect.unwrap(method).__code__ for method in _LOOP_CODE.values())
    return all(known.issuperset(code.co_names) for code in codes)


def current_loop() -> Any:
    return getattr(GenerationMixin, "_sample", None)


def replace_loop(function: Any) -> None:
    GenerationMixin._sample = function  # type: ignore[method-assign]


def prepares_as_usual(model: Any) -> bool:
    methods = (getattr(getattr(model, name), "__func__", None) for name in _PREPARING)
    return all(method is _LOOP_CODE[name] for name, method in zip(_PREPARING, methods, strict=True))


def prefill(model: Any, input_ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, arguments, is_first_iteration=not config.is_assistant)


def next_arguments(model: Any, output: Any, arguments: dict[str, Any]) -> Any:
    return model._update_model_kwargs_for_generation(output, arguments, is_encoder_decoder=False)


def pad_token_of(config: Any) -> Any:
    return config._pad_token_tensor.numpy()


# ---- Experts ----

INITIALIZED_FLAG = "_is_hf_initialized"  # if renamed, it is an unknown flag of the experts


def has_gate_function(experts: Any) -> bool:
    return hasattr(experts, "_apply_gate")


def check_experts(experts: Any) -> None:
    """Each class of experts has these methods, where its flags call for them."""
    feature = Feature("its kernel for these experts")
    methods = {"has_gate": "_apply_gate", "has_post_expert_norm": "_apply_post_expert_norm"}
    for flag, method in methods.items():
        if getattr(experts, flag, False) and not hasattr(experts, method):
            feature.disable(f"{type(experts).__module__}:{type(experts).__name__}.{method}")
    feature.check()


def apply_gate(experts: Any, projected: torch.Tensor) -> Any:
    return experts._apply_gate(projected)


def apply_post_expert_norm(experts: Any, rows: torch.Tensor, expert_of_row: torch.Tensor) -> Any:
    return experts._apply_post_expert_norm(rows, expert_of_row)


# ---- Quantizing ----

QUANTIZING = Feature(
    "quantized models", f"{_MODEL}._keep_in_fp32_modules_strict", f"{_MODEL}._tied_weights_keys"
)
TIED_WEIGHT_TABLES = "_tied_weights_keys", "all_tied_weights_keys"


def class_ties_of(model: Any) -> dict[str, str]:
    """The source of each tied weight, before anything was untied. Some names are patterns."""
    ties = getattr(type(model), "_tied_weights_keys", None)
    return ties if isinstance(ties, dict) else {}


def float32_modules_of(module: Any) -> Any:
    return getattr(module, "_keep_in_fp32_modules_strict", None) or ()


QUANTIZED_HEAD = Feature("quantized heads", f"{_MODEL}._get_resized_embeddings")


def replace_resizing(model: Any, function: Callable[..., Any]) -> None:
    """Replaces the first step of this model's `resize_token_embeddings`."""
    vars(model)["_get_resized_embeddings"] = function


# ---- Adapters ----

_TUNERS = "peft.tuners.tuners_utils"
_ALL_LINEAR = f"{_TUNERS}:_maybe_include_all_linear_layers"
_CONVERT_CONFIG = "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers"


@functools.cache  # it imports PEFT, which is optional
def peft_feature() -> Feature:
    """The names that are used here, and those that opwright.nn wraps."""
    tuner = "_prepare_adapter_config", "_check_target_module_exists", "_unload_and_optionally_merge"
    names = *(f"BaseTuner.{name}" for name in tuner), "BaseTunerLayer._get_embed_scale"
    names = *(f"{_TUNERS}:{name}" for name in names), _ALL_LINEAR, _CONVERT_CONFIG
    return Feature("adapters on quantized layers", *names)


def resolved_peft_config(tuner: Any, model: Any, config: Any) -> Any:
    """A copy whose targets are spelled out, as PEFT is about to do."""
    config, needs = copy.deepcopy(config), peft_feature().needs
    needs(_CONVERT_CONFIG)(config, model=model, conversions=None)
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    return needs(_ALL_LINEAR)(config, model)


def is_peft_target(tuner: Any, config: Any, name: str) -> bool:
    return bool(tuner._check_target_module_exists(config, name))


def forget_refused_adapter(model: Any) -> None:
    """`add_adapter` sets this flag before it tries, and the model would save no weights."""
    if "peft_config" not in vars(model):
        vars(model).pop("_hf_peft_config_loaded", None)


# ---- Checkpoints ----

CHECKPOINTS = Feature("int8 checkpoints")
_LOADING = "transformers.core_model_loading"
conversion_rules_of = CHECKPOINTS.needs(
    "transformers.conversion_mapping:get_model_conversion_mapping"
)
conversion_rules_of_type = CHECKPOINTS.needs(
    "transformers.conversion_mapping:get_checkpoint_conversion_mapping"
)
WeightConverter = CHECKPOINTS.needs(f"{_LOADING}:WeightConverter")
WeightRenaming = CHECKPOINTS.needs(f"{_LOADING}:WeightRenaming")
dot_natural_key = CHECKPOINTS.needs(f"{_LOADING}:dot_natural_key")
rename_source_key = CHECKPOINTS.needs(f"{_LOADING}:rename_source_key")


def ties_of(model: Any) -> dict[str, str]:
    """For each tied weight, the one that it is tied to."""
    return dict(getattr(model, TIED_WEIGHT_TABLES[1], None) or {})


def is_never_loaded(model: Any, key: str) -> bool:
    """Whether the model's class knows this stored tensor, and has no use for it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


_READING = Feature("the reading of checkpoints")
_cached_file = _READING.needs("transformers.utils.hub:cached_file")
_READING.needs_in_code(
    "transformers.utils.hub:cached_files", "_raise_exceptions_for_missing_entries"
)


def cached_file_or_none(source: str, name: str, **options: Any) -> Any:
    _READING.check()
    return _cached_file(source, name, _raise_exceptions_for_missing_entries=False, **options)


_LLAMA4 = Feature("the reading of Llama-4's int8 checkpoints")
SequentialLlama4TextExperts = _LLAMA4.needs(
    "transformers.quantizers.base:SequentialLlama4TextExperts"
)

REGISTERING = Feature("`register`")
_REGISTRY = "transformers.quantizers.auto"
QUANTIZER_CLASSES = REGISTERING.needs(f"{_REGISTRY}:AUTO_QUANTIZER_MAPPING")
QUANTIZATION_CONFIG_CLASSES = REGISTERING.needs(f"{_REGISTRY}:AUTO_QUANTIZATION_CONFIG_MAPPING")
_ADJUST_REPORT = "_adjust_missing_and_unexpected_keys"
REGISTERING.needs_in_code(f"{_MODEL}._finalize_model_loading", _ADJUST_REPORT)


@dataclass
class LoadingCall:
    """Variables of a running `from_pretrained`. It tells a quantizer too little to find the side
    files of a model on the hub, and only after the original's config has needed its package."""

    pretrained_model_name_or_path: Any
    download_kwargs: dict[str, Any]
    config: Any  # its own copy
    quantization_config: Any  # the caller's
    device_map: Any
    distributed_config: Any
    key_mapping: Any
    use_safetensors: bool | None
    variant: str | None


for _field in fields(LoadingCall):
    REGISTERING.needs_in_code(f"{_MODEL}.from_pretrained", _field.name)


def loading_call() -> LoadingCall | None:
    """The innermost one in this thread."""
    home = "from_pretrained", _MODEL.partition(":")[0]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (frame.f_code.co_name, frame.f_globals.get("__name__")) == home:
            return LoadingCall(*(frame.f_locals[field.name] for field in fields(LoadingCall)))
    return None


def before_reporting(model: Any, correct: Callable[[dict[str, Any]], None]) -> None:
    """Lets a function change the report of this model's loading, once, before it is logged."""

    def adjust(report: Any) -> None:
        delattr(model, _ADJUST_REPORT)
        getattr(model, _ADJUST_REPORT)(report)
        correct(vars(report))

    setattr(model, _ADJUST_REPORT, adjust)


COMMAND = Feature("`opwright quantize`")
load_state_dict = COMMAND.needs("transformers.modeling_utils:load_state_dict")
# The step of `from_pretrained` that reads the files, unless it is given a state dict.
COMMAND.needs(f"{_MODEL}._load_pretrained_model")


def loading_from(model_class: Any, state_in: Callable[[list[str]], dict[str, Any]]) -> Any:
    """A subclass whose `from_pretrained` gets the tensors of its files from `state_in`."""

    def load(model: Any, _: Any, files: list[str], *args: Any, **kwargs: Any) -> Any:
        return model_class._load_pretrained_model(model, state_in(files), files, *args, **kwargs)

    members = {"_load_pretrained_model": staticmethod(load), "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


_REMOTE_CODE = Feature("models with code of their own")
_remote_class = _REMOTE_CODE.needs(
    "transformers.dynamic_module_utils:get_class_from_dynamic_module"
)


def remote_class(reference: str, source: str, **options: Any) -> Any:
    """Runs the file that `reference` names."""
    _REMOTE_CODE.check()
    return _remote_class(reference, source, **options)


SAVING = Feature(
    "the saving of quantized models",
    f"{_MODEL}._hf_peft_config_loaded",
    f"{_MODEL}._keys_to_ignore_on_save",
)
# The global of `save_pretrained` through which it renames the state dict. We substitute our own.
SAVE_CONVERSION = "revert_weight_conversion"
revert_weight_conversion = SAVING.needs(f"{_LOADING}:{SAVE_CONVERSION}")
SAVING.needs_in_code(f"{_LOADING}:{SAVE_CONVERSION}", "_weight_conversions")
SAVING.needs_in_code(f"{_MODEL}.save_pretrained", SAVE_CONVERSION)


def has_adapter_loaded(model: Any) -> bool:
    SAVING.check()
    return bool(model._hf_peft_config_loaded)


def always_save(model: Any, keys: list[str]) -> None:
    model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()).difference(keys)


def save_with_rules(model: Any, rules: list[Any]) -> None:
    """Saving undoes these rules of conversion."""
    model._weight_conversions = rules


def save_without_renaming(model: Any) -> None:
    model._weight_conversions = []
