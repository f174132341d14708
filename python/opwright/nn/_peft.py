"""Routes PEFT's entry points through `opwright.hf.adapters`, where a model has quantized layers.

PEFT has no registry for other libraries' layers. As with `save_pretrained`, a layer does not know
its model and may come from a pickle, so the functions themselves are wrapped once PEFT is loaded.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from opwright._import_hook import when_imported
from opwright.nn._quantized import Quantized

_MODELING = "transformers.modeling_utils"


def install() -> None:
    when_imported("peft", _wrap_peft)
    when_imported(_MODELING, _wrap_transformers)


def _wrap_transformers() -> None:
    _wrap_method(sys.modules[_MODELING].PreTrainedModel, "load_adapter", "on_stand_ins")


def _wrap_peft() -> None:
    peft, tuners = sys.modules["peft"], sys.modules["peft.tuners.tuners_utils"]
    _wrap_method(tuners.BaseTuner, "inject_adapter", "inject")
    _wrap_method(tuners.BaseTuner, "_unload_and_optionally_merge", "on_stand_ins")
    _wrap_method(peft.PeftModel, "add_adapter", "add_adapter")
    _wrap_method(peft.AdaptionPromptModel, "add_adapter", "refuse")  # it is no BaseTuner
    _wrap_method(tuners.BaseTunerLayer, "_get_embed_scale", "embed_scale")
    for tuner in _with_subclasses(tuners.BaseTuner) - {tuners.BaseTuner}:
        for name in vars(tuner).keys() & {"_pre_injection_hook"}:
            _wrap_method(tuner, name, "on_stand_ins")
    for wrapper in _with_subclasses(tuners.BaseTunerLayer):
        for name in vars(wrapper).keys() & {"merge", "unmerge"}:
            _wrap_method(wrapper, name, name)
        if wrapper.__name__ == "ParamWrapper":
            _wrap_method(wrapper, "forward", "run_on_floats")
    _wrap_function(peft, "get_peft_model_state_dict", "state_dict")
    _wrap_function(peft, "set_peft_model_state_dict", "on_stand_ins")
    _wrap_function(peft, "prepare_model_for_kbit_training", "prepare_for_training")


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, cls.__subclasses__()))


def _routed(original: Any, handler: str) -> Any:
    """The first argument of `original` is a module. The handler gets `original` before it."""

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        args = args or ((kwargs.pop("model"),) if "model" in kwargs else ())
        if not (args and _has_quantized_layers(args[0])):
            return original(*args, **kwargs)
        from opwright.hf.adapters import _handlers

        return getattr(_handlers, handler)(original, *args, **kwargs)

    return routed


def _has_quantized_layers(model: object) -> bool:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(isinstance(m, Quantized) or hasattr(type(m), "_holds_codes") for m in modules)


def _wrap_method(owner: Any, name: str, handler: str) -> None:
    if hasattr(owner, name):
        setattr(owner, name, _routed(getattr(owner, name), handler))


def _wrap_function(package: Any, name: str, handler: str) -> None:
    """Also in each module that has imported the function by its name."""
    if (original := getattr(package, name, None)) is None:
        return
    routed = _routed(original, handler)
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")  # which loads no lazy module
            if names.get(name) is original:
                names[name] = routed
