"""A quantized head in a model whose code expects a float one, often tied to the embeddings.

The head is quantized by default, so whatever a program does to a float head must still work, or
raise:
- Floats that are loaded into it are quantized.
- If it was tied to embeddings that stay float, it follows changes to their values, until a training
  step freezes it.
- Resizing, and replacing tied embeddings, are refused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

import opwright
from opwright._torch import private as torch_private
from opwright._torch.private import version_of
from opwright.hf import _private as transformers_private
from opwright.hf.quantize import _roles
from opwright.nn import GroupEmbedding, GroupLinear, Groups
from opwright.nn._group_state import entries_of
from opwright.nn._loading import State
from opwright.nn._quantized import Quantized, without_float64

_REMEDY = "do that before `accelerate`, or give that quantize_head=False"


def guard_if_head(model: torch.nn.Module, place: str, float_weight: Tensor) -> None:
    """Sets up the behaviour above, if the new layer at `place` is a language-model head."""
    head = model.get_submodule(place)
    owners = [
        owner
        for owner in map(model.get_submodule, _roles.path_to_root(place)[1:])
        if isinstance(owner, PreTrainedModel) and head in _roles.own_heads(owner)
    ]
    if not owners:
        return
    transformers_private.QUANTIZED_HEAD.check()
    vars(head)["_is_quantized_head"] = True
    tied = [
        module
        for module in owners[-1].modules()
        if isinstance(module, torch.nn.Embedding) and module.weight is float_weight
    ]
    if tied:
        _tie(head, tied[0])
    if (lender := getattr(head, "_lender", None)) is not None:
        vars(lender)["_has_quantized_head"] = True
    refuse_resizing(owners[-1], {head, *tied})


def refuse_resizing(model: torch.nn.Module, layers: set[torch.nn.Module]) -> None:
    """In each part of the model that holds one of `layers`."""
    transformers_private.QUANTIZED_HEAD.check()
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and layers.intersection(part.modules()):
            transformers_private.replace_resizing(part, _keep_vocabulary)


def _keep_vocabulary(
    embeddings: Any, tokens: int | None = None, multiple: int | None = None, *_: Any, **__: Any
) -> Any:
    """Replaces the first step of `resize_token_embeddings`, which would install the new embeddings
    and only then fail on the quantized head."""
    is_low_bit = isinstance(embeddings, GroupEmbedding)
    size = embeddings.num_embeddings if is_low_bit else len(embeddings.weight)
    wanted = size if tokens is None else tokens
    if wanted + -wanted % (multiple or 1) != size:
        subject = "low-bit embeddings" if is_low_bit else "quantized head"
        raise ValueError(f"resize_token_embeddings: the {subject} cannot be resized; {_REMEDY}")
    return embeddings


def _entries_for(head: Any, weight: Tensor, prefix: str) -> State:
    if isinstance(head, GroupLinear):
        form, floats = head._form, without_float64(weight)
        groups = Groups.quantize(floats, form.bits, form.group_size, symmetric=form.zero is None)
        return {f"{prefix}weight_{field}": t for field, t in entries_of(groups).items()}
    codes, scale = opwright.quantize_per_token(without_float64(weight))
    return {f"{prefix}weight": codes, f"{prefix}weight_scale": scale[..., None]}


def quantize_floats(layer: torch.nn.Module, state: State, prefix: str) -> None:
    """If the layer is a quantized head and `state` has a float weight for it, quantizes that."""
    weight = state.get(f"{prefix}weight")
    if "_is_quantized_head" not in vars(layer) or f"{prefix}weight_scale" in state:
        return
    if isinstance(weight, Tensor) and weight.is_floating_point() and weight.ndim == 2:
        del state[f"{prefix}weight"]
        state.update(_entries_for(layer, weight, prefix))


# ---- Following tied embeddings ----


def _tie(head: Any, embeddings: torch.nn.Embedding) -> None:
    tie = _Tie(head, embeddings)
    head.register_forward_pre_hook(tie.before_forward)
    head.register_state_dict_pre_hook(tie.follow)
    vars(embeddings)["_has_quantized_head"] = True


class _Version:
    """Tells whether a tensor has been written or replaced since this object was made."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.count = tensor, version_of(tensor)

    def is_of(self, tensor: Tensor) -> bool:
        return self.tensor is tensor and self.count == version_of(tensor)

    def __getstate__(self) -> tuple[Tensor, int]:
        """A copied tensor has a new version counter, so the count is stored as a difference."""
        return self.tensor, version_of(self.tensor) - self.count

    def __setstate__(self, state: tuple[Tensor, int]) -> None:
        self.tensor, writes = state
        self.count = version_of(self.tensor) - writes


def _scales_of(head: Any) -> Tensor:
    scales: Tensor = head._packed if isinstance(head, GroupLinear) else head.weight_scale
    return scales


class _Tie:
    """Quantizes the embeddings again when they have changed, unless the head has changed too, as it
    does when a state dict gives both."""

    def __init__(self, head: Any, embeddings: torch.nn.Embedding) -> None:
        self.embeddings, self.is_cut = embeddings, False
        self.source, self.scale = _Version(embeddings.weight), _Version(_scales_of(head))

    def follow(self, head: Any, *_: Any) -> None:
        weight = self.embeddings.weight
        if self.is_cut or not weight.is_cpu:
            return
        if self.scale.is_of(_scales_of(head)) and not self.source.is_of(weight):
            with torch.inference_mode(False):
                head.load_state_dict(_entries_for(head, weight, ""), strict=False)
        self.source, self.scale = _Version(weight), _Version(_scales_of(head))

    def before_forward(self, head: Any, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.follow(head)
        # The head gives the embeddings no gradient, so it must not follow their updates.
        if head.training and torch.is_grad_enabled() and self.embeddings.weight.requires_grad:
            self.is_cut = True


def part(head: Any) -> None:
    """Ends a tie with the embeddings, if the layer has one, so that either can change alone."""
    for hook in torch_private.forward_pre_hooks_of(head).values():
        if isinstance(tie := getattr(hook, "__self__", None), _Tie):
            tie.is_cut = True
    if getattr(head, "_lender", None) is not None:
        shared = head._matrices()["weight"]
        vars(head).update(_lender=None, _forms={})
        head._hold("weight", shared._replace(packed=shared.packed.clone()))


# ---- Replacing modules ----


def _check_replacement(parent: torch.nn.Module, name: str, new: torch.nn.Module | None) -> None:
    old = torch_private.children_of(parent).get(name)
    if old is None or new is None or new is old:
        return
    is_wrapped = any(module is old for module in new.children())
    if "_has_quantized_head" in vars(old) and not is_wrapped:
        raise ValueError(
            f"`{name}` cannot be replaced, since the head that was tied to it is "
            f"quantized and would not follow; {_REMEDY}"
        )
    if isinstance(old, Quantized) and "modules_to_save" in torch_private.children_of(new):
        raise ValueError(
            f"`{name}` is quantized, so it cannot be in PEFT's modules_to_save; add the adapter "
            "before `accelerate`, or keep the layer float with `skip` or quantize_head=False"
        )


if not torch_private.MODULES.reason:  # the hook runs for every module of the process
    torch.nn.modules.module.register_module_module_registration_hook(_check_replacement)
