"""Reading a model with transformers. What it would make up or crash on is an error that names
the file."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from opwright.hf import _format
from opwright.hf._files import CONFIG, Files, Stored, read_json

_ONLY_OF_QUANTIZING = "_scale", "_zero_point"


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """transformers and its libraries raise errors of any type for a bad file."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        if str(error).startswith(str(place)):
            raise
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        raise ValueError(f"{place}: {kind}{error}") from error


def read_config(files: Files) -> tuple[Any, Any]:
    """The config, without its `quantization_config`, and the model's class."""
    path = files.need(CONFIG)
    names = read_json(path).get("architectures")
    with blaming(path):
        if not isinstance(names, list) or not names:
            raise ValueError("`architectures` must list the model's class")
        found = getattr(transformers, names[0], None)
        if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
            raise ValueError(f"transformers has no architecture {names[0]}")
        config = transformers.AutoConfig.from_pretrained(
            files.source, trust_remote_code=False, **files.options
        )
    for key in _format.KEYS:
        vars(config).pop(key, None)
    return config, found


@contextmanager
def _without_report() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(level, logging.ERROR))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def read_model(model_class: Any, files: Files, options: dict[str, Any]) -> tuple[Any, Any]:
    """The model, and a report that `check_report` must see."""
    options = options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with _without_report(), blaming(files.need(CONFIG).parent):
        model, report = model_class.from_pretrained(files.source, **options)
    return model, report


def mismatch(place: Stored | object, key: str, got: Any, want: Any) -> ValueError:
    shapes = f"the shape {list(got)}, but {CONFIG} needs {list(want)}"
    if isinstance(place, Stored):
        return place.fault(f"has {shapes}" if place.key == key else f"gives `{key}` {shapes}")
    return ValueError(f"{place}: `{key}` has {shapes}")


def check_report(report: dict[str, Any], place: object, origins: dict[str, list[Stored]]) -> None:
    """`origins` has what is stored for each tensor of the model, as far as that is known."""
    for key, got, want in sorted(report["mismatched_keys"]):
        raise mismatch(origins[key][0] if key in origins else place, key, got, want)
    if missing := sorted(report["missing_keys"]):
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"{place}: `{missing[0]}` is missing{others}")
    if unused := sorted(
        k for k in report["unexpected_keys"] if not k.endswith(_ONLY_OF_QUANTIZING)
    ):
        warnings.warn(f"{place}: the model has no use for {', '.join(unused[:5])}", stacklevel=3)
