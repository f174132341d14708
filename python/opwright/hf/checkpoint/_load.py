"""`load`: opening a quantized checkpoint as the class that it names."""

from __future__ import annotations

import os
import warnings
from typing import Any

from opwright.hf.checkpoint._contents import Contents
from opwright.hf.checkpoint._files import DOWNLOADING, Files
from opwright.hf.checkpoint._plan import Plan, check_can_load
from opwright.hf.checkpoint._pretrained import check_report, read_config, read_model

_NOT_TAKEN = {"config", "quantization_config", "output_loading_info", "variant"}


def load(path_or_name: str | os.PathLike[str], **options: Any) -> Any:
    """Opens a quantized checkpoint as an accelerated model, with its weights as they are stored.

    It reads compressed-tensors, GPTQ, AWQ, FP8, MXFP4 and NVFP4.

    Args:
        path_or_name: A folder, or the name of a model on the hub.
        options: Those of `from_pretrained`, such as `dtype` and `revision`.
    """
    for name in sorted(options.keys() & _NOT_TAKEN):
        raise TypeError(f"load: it does not take `{name}`")
    check_can_load()
    source = os.fspath(path_or_name)
    files = Files(source, {name: options[name] for name in DOWNLOADING if name in options})
    files.check_is_no_adapter()
    model, plan = _read_floats(files, Contents(files), options)
    for words in plan.finish(model):
        warnings.warn(f"{source}: {words}", stacklevel=2)
    return model


def _read_floats(files: Files, contents: Contents, options: dict[str, Any]) -> tuple[Any, Plan]:
    """The model, with its quantized weights on the meta device."""
    config, original = read_config(files, bool(options.get("trust_remote_code")), contents.tensors)
    # from_pretrained applies these only to a config that it reads itself.
    for name in (options.keys() & vars(config).keys()) - {"dtype"}:
        setattr(config, name, options.pop(name))
    if contents.weights_file:
        config.transformers_weights = contents.weights_file
    plans = []

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(model, *args, **kwargs)
        plans.append(Plan(model, contents, options.get("key_mapping")))

    members = {"__init__": build, "__module__": original.__module__}
    loader = type(original.__name__, (original,), members)
    model, report = read_model(loader, files, options | {"config": config})
    model.__class__, plan = original, plans.pop()
    plan.correct(model, report)
    check_report(report, contents.place, plan.renaming.parts)
    return model, plan
