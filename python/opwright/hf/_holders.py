"""Objects that hold a model together with its tokenizer: pipelines, and sentence-transformers'."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers


def model_in(function: str, holder: Any) -> tuple[torch.nn.Module, Any]:
    """The module on which `function` works, and the tokenizer that goes with it, or None."""
    if not isinstance(holder, torch.nn.Module):
        if isinstance(holder, transformers.Pipeline):
            return holder.model, holder.tokenizer
        raise TypeError(
            f"{function}: `model` must be a torch.nn.Module or a pipeline, "
            f"got {type(holder).__name__}"
        )
    packages = {base.__module__.partition(".")[0] for base in type(holder).__mro__}
    if "sentence_transformers" not in packages:
        return holder, None
    # Its own modules, such as a dense head, stay float: it could not read them back otherwise.
    models = list(dict.fromkeys(_outermost_models(holder)))
    if len(models) != 1:
        return torch.nn.ModuleList(models), None
    return models[0], getattr(holder, "tokenizer", None)


def _outermost_models(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if isinstance(module, transformers.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)
