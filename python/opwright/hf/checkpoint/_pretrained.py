"""Reading a model with transformers. Where that would initialize a missing weight at random, or
crash on a bad file, this raises an error that names the file."""

from __future__ import annotations

import copy
import inspect
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from opwright._printable import printable
from opwright.hf import _private as transformers_private
from opwright.hf.checkpoint import _format
from opwright.hf.checkpoint._files import CONFIG, Files, Stored, read_json
from opwright.hf.checkpoint._folder import is_embedder

_QUANTIZATION_SUFFIXES = "_scale", "_zero_point"
# transformers makes a Python object for each layer, expert or label before it looks at any tensor.
_LIMITS = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(\w+coder_)?(layers|depths?)"): 1024,
    re.compile(r"(\w+_)?experts"): 1 << 16,
    re.compile(r"num_labels"): 1 << 20,
}
# It also initializes missing weights before it reports them. Up to this many, that is quick, and
# its report names the tensors.
_MAX_MISSING = 1 << 28


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Turns whatever error a bad file causes into a ValueError that names `place`."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        if str(error).startswith(str(place)) and str(error).isprintable():
            raise
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        words = printable(" ".join(str(error).split()), 1000)
        # A traceback would print the cause as it is.
        cause = error if str(error).replace("\n", "").isprintable() else None
        raise ValueError(f"{place}: {kind}{words}") from cause


def _check_counts(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key != "label2id":
            _check_counts(value)
        counts = [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)]
        for pattern, limit in _LIMITS.items():
            if pattern.fullmatch(key) and "_per_" not in key and max(counts, default=0) > limit:
                raise ValueError(f"`{key}` is {max(counts)}, and the limit is {limit}")


def _empty(model_class: Any, config: Any) -> Any:
    with quiet_logging(), torch.device("meta"):
        return model_class(copy.deepcopy(config))


def stored_class(named: Any, config: Any, files: Files, tensors: dict[str, Stored]) -> Any:
    """An embedder's config often names the class that it was trained from, as all-mpnet-base-v2's
    does MPNetForMaskedLM, while its weights are a base model's. The config is corrected too."""
    prefix = f"{named.base_model_prefix}."
    if any(key.startswith(prefix) for key in tensors) or not is_embedder(files):
        return named
    base = type(_empty(named, config).base_model)
    config.architectures = [base.__name__]
    return base


def _check_size(model_class: Any, config: Any, tensors: dict[str, Stored]) -> None:
    model = _empty(model_class, config)
    parameters = model.named_parameters(remove_duplicate=False)
    untied = {tensor for name, tensor in parameters if name not in model.all_tied_weights_keys}
    needed = sum(tensor.numel() for tensor in untied)
    stored = sum(math.prod(tensor.shape) for tensor in tensors.values())
    if needed > stored + _MAX_MISSING:
        raise ValueError(f"it describes {needed:,} weights, but only {stored:,} are stored")


def _model_class(name: str, auto_map: Any, files: Files, trust_remote_code: bool) -> Any:
    """Code that comes with the model takes precedence if it is trusted, as in transformers."""
    references = auto_map.values() if isinstance(auto_map, dict) else ()
    remote = next((r for r in references if str(r).endswith(f".{name}")), None)
    if remote and trust_remote_code:
        found = transformers_private.remote_class(remote, files.source, **files.options)
    else:
        found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    if remote and not trust_remote_code:
        raise ValueError(f"{name} is code of the model's own, which needs trust_remote_code=True")
    raise ValueError(f"transformers has no architecture {name}")


def read_config(
    files: Files, trust_remote_code: bool = False, tensors: dict[str, Stored] | None = None
) -> tuple[Any, Any]:
    """The config, without its `quantization_config`, and the model's class.

    Args:
        tensors: The weights that are stored, if the files' headers do not show their shapes.
    """
    path = files.need(CONFIG)
    contents = read_json(path)
    names = contents.get("architectures")
    tensors = tensors or (files.tensors() if files.has_safetensors() else None)
    with blaming(path):
        _check_counts(contents)
        if not isinstance(names, list) or not names:
            raise ValueError("`architectures` must list the model's class")
        found = _model_class(names[0], contents.get("auto_map"), files, trust_remote_code)
        config = transformers.AutoConfig.from_pretrained(
            files.source, trust_remote_code=trust_remote_code, **files.options
        )
        _format.remove_from(config)
        if tensors is not None:
            found = stored_class(found, config, files, tensors)
            _check_size(found, config, tensors)
    return config, found


@contextmanager
def quiet_logging() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(level, logging.ERROR))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def read_model(model_class: Any, files: Files, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model, and a report that `check_report` must see."""
    options = options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with quiet_logging(), blaming(files.need(CONFIG).parent):
        model, report = model_class.from_pretrained(files.source, **options)
    return model, report


def drop_absent_pooler(model: Any, report: dict[str, Any]) -> None:
    """Models like BERT are often stored without their optional pooler. They then get none, where
    transformers makes up a random one. A class that needs its pooler does not offer the choice."""
    is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    keys = {key for key in model.state_dict() if key.startswith("pooler.")}
    if is_optional and keys and keys.issubset(report["missing_keys"]):
        model.pooler = None
        report["missing_keys"] = set(report["missing_keys"]) - keys


def mismatch(place: Stored | object, key: str, got: Any, want: Any) -> ValueError:
    shapes = f"the shape {list(got)}, but {CONFIG} needs {list(want)}"
    if isinstance(place, Stored):
        return place.fault(f"has {shapes}" if place.key == key else f"gives `{key}` {shapes}")
    return ValueError(f"{place}: `{printable(key)}` has {shapes}")


def check_report(report: dict[str, Any], place: object, origins: dict[str, list[Stored]]) -> None:
    """`origins` has what is stored for each tensor of the model, as far as that is known."""
    for key, got, want in sorted(report["mismatched_keys"]):
        raise mismatch(origins[key][0] if key in origins else place, key, got, want)
    if missing := sorted(report["missing_keys"]):
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"{place}: `{missing[0]}` is missing{others}")
    if unused := sorted(
        k for k in report["unexpected_keys"] if not k.endswith(_QUANTIZATION_SUFFIXES)
    ):
        names = ", ".join(map(printable, unused[:5]))
        warnings.warn(f"{place}: the model has no use for {names}", stacklevel=3)
