"""DeepSeek-V4's base model, which gives its attention a `Window` in place of a dense mask."""

from __future__ import annotations

import functools
from typing import Any

from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf.layers._attention import Snapshot
from opwright.hf.layers._sparse_attention import SparseAttention, tiny_config
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    innermost,
    names_in,
    with_globals,
)
from opwright.hf.layers._windows import check_windows, giving_windows

_CREATE_MASK = "create_sliding_window_causal_mask"


class SparseModel(Replacement, kind="sparse_model"):
    label = "windows in place of dense masks"
    config: Any
    layers: Any

    @classmethod
    def claims(cls, module: Any) -> bool:
        return _CREATE_MASK in names_in(type(module).forward) and _takes_windows(module)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        create_mask = innermost(type(module).forward).__globals__[_CREATE_MASK]
        check_windows(create_mask, tiny_config(module.config))
        cls.members_for(type(module))
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        known = Snapshot(original)
        if _CREATE_MASK not in known.globals:
            raise UnrecognisedError("its `forward` is not one that we know")
        changes = {_CREATE_MASK: giving_windows(known.globals[_CREATE_MASK])}
        ours = with_globals(original.forward, changes)

        @functools.wraps(original.forward)  # `generate` reads its signature
        def forward(self: SparseModel, *args: Any, **kwargs: Any) -> Any:
            if known.is_current(original) and _takes_windows(self) and _hides_masks(self):
                return ours(self, *args, **kwargs)
            return original.forward(self, *args, **kwargs)

        return {"forward": forward}


def _takes_windows(model: Any) -> bool:
    attentions = [getattr(layer, "self_attn", None) for layer in getattr(model, "layers", ())]
    return (
        bool(attentions)
        and all(isinstance(attention, SparseAttention) for attention in attentions)
        and transformers_private.attention_implementation_of(model.config) == "eager"
    )


def _hides_masks(model: Any) -> bool:
    """Whether no code of a user's comes between the model and its attention."""
    for layer in model.layers:
        for module in layer, layer.self_attn:
            if "forward" in module.__dict__ or torch_private.forward_pre_hooks_of(module):
                return False
            if not transformers_private.are_capturing_hooks(torch_private.forward_hooks_of(module)):
                return False
    return True
