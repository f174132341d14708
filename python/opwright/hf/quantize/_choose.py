"""Which layers are quantized, and why the others stay float."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._progress import shown
from opwright.hf._summary import Summary, with_stars
from opwright.hf.layers import _experts
from opwright.hf.layers._compressor import Compressor
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.layers._swap import Replacement, UnrecognisedError, check_can_run
from opwright.hf.quantize import _probe, _roles
from opwright.hf.quantize._convert import matrices_of, scale_of_rows
from opwright.hf.quantize._roles import path_to_root
from opwright.nn._quantized import Quantized

# For each recognised module, by name: its replacement and the settings of that.
Found = dict[str, tuple[type[Replacement], dict[str, Any]]]

_MAX_INPUTS = 131071
_ADAPTED = "it is part of an adapter, or has one that needs its float weights"


# ---- The skip list ----


def _matches(entry: str, name: str, module: torch.nn.Module) -> bool:
    if entry.startswith("re:"):
        return re.match(entry.removeprefix("re:"), name) is not None
    names = name, type(module).__name__
    return entry in names or any(fnmatch.fnmatchcase(name, glob) for glob in (entry, f"*.{entry}"))


def _similar_to(entry: str, named: list[tuple[str, torch.nn.Module]]) -> str:
    """A hint for a misspelt entry, which may be a module's class, its name or any end of that.
    A glob gets a glob, or following the hint would skip one layer instead of all."""
    if entry.startswith("re:") or any(sign in entry for sign in "?["):
        return ""
    entries = {type(module).__name__ for _, module in named}
    entries |= {
        name.split(".", dots)[-1] for name, _ in named for dots in range(name.count(".") + 1)
    }
    if "*" in entry:
        entries = {glob for glob in map(with_stars, entries) if "*" in glob}
    similar = difflib.get_close_matches(entry[:200], entries, 1)
    return f"; perhaps {similar[0]!r}" if similar else ""


def _skipped(model: torch.nn.Module, skip: str | Iterable[str]) -> set[torch.nn.Module]:
    """A module that has several names is skipped by any of them."""
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[torch.nn.Module] = set()
    for entry in [skip] if isinstance(skip, str) else skip:
        if not isinstance(entry, str):
            raise TypeError(f"accelerate: `skip` must hold strings, got {type(entry).__name__}")
        try:
            matching = [module for name, module in named if _matches(entry, name, module)]
        except re.error as error:
            raise ValueError(f"accelerate: `skip` has a bad pattern, {entry!r}: {error}") from None
        if not matching:
            hint = _similar_to(entry, named)
            raise ValueError(f"accelerate: `skip` has {entry!r}, which matches no module{hint}")
        skipped.update(*(module.modules() for module in matching))
    return skipped


# ---- Layers that must stay float ----


def why_float(model: torch.nn.Module, name: str) -> str | None:
    """Why a `QuantLinear` cannot replace this layer, as far as that shows without a run."""
    layer = model.get_submodule(name)
    if not name:
        return "it is the model itself; use QuantLinear.from_float"
    if not is_plain(layer):
        return "it has a `forward` of its own"
    parent = model.get_submodule(path_to_root(name)[1])
    if Compressor.claims(parent) and name.endswith((".kv_proj", ".gate_proj")):
        return "the compressor's kernel takes it as floats"
    return None


def _is_adapted(model: torch.nn.Module, name: str) -> bool:
    """PEFT trains its prompt encoders. Its wrappers train the layers that they hold, or merge
    others into them."""
    owners = map(model.get_submodule, path_to_root(name)[1:])
    wrapped = {"base_layer", "modules_to_save"}
    is_wrapped = any(torch_private.children_of(owner).keys() & wrapped for owner in owners)
    return is_wrapped or "prompt_encoder" in name.split(".")


def modules_not_to_rescale(
    model: torch.nn.Module, skip: str | Iterable[str] | None
) -> set[torch.nn.Module]:
    """The modules that are skipped or adapted. An adapter fits only the weights it was made for."""
    adapted = {module for name, module in model.named_modules() if _is_adapted(model, name)}
    return adapted | _skipped(model, () if skip is None else skip)


def _why_not_linear(
    model: torch.nn.Module, name: str, is_head: bool, shared: set[int]
) -> str | None:
    layer: Any = model.get_submodule(name)
    try:
        check_can_run(layer)
    except UnrecognisedError as reason:
        return str(reason)
    if reason_to_stay := why_float(model, name):
        return reason_to_stay
    if torch_private.has_forward_hooks(layer) or "weight" not in torch_private.parameters_of(layer):
        return "it has hooks or a parametrization"
    if not layer.weight.is_floating_point() or hasattr(layer, "weight_scale"):
        return "something else has quantized it"
    if is_head and transformers_private.QUANTIZED_HEAD.reason:
        return transformers_private.QUANTIZED_HEAD.reason
    if not is_head and (role := _roles.role_of(model, name, len(matrices_of(layer)[0]))):
        return f"it is {role}"
    if _roles.is_kept_in_float32(model, name):
        return "the model keeps it in float32"
    return "its weight is tied to another" if id(layer.weight) in shared and not is_head else None


def _why_not_matrices(name: str, module: torch.nn.Module) -> str | None:
    matrices = matrices_of(module)
    if any(matrix.shape[-1] > _MAX_INPUTS or not matrix.numel() for matrix in matrices):
        return f"it is empty, or has over {_MAX_INPUTS} inputs"
    if not all(bound.isfinite() for m in matrices for bound in (m.amin(), m.amax())):
        raise ValueError(f"accelerate: the weights of `{name}` hold NaN or infinity")
    return None


def _decide_heads(
    model: torch.nn.Module, heads: list[str], requested: bool | None, reasons: dict[str, str | None]
) -> None:
    """Applies `quantize_head` to the reasons, which so far treat a head as any other layer."""
    int8 = [name for name in heads if isinstance(model.get_submodule(name), Quantized)]
    floats = [name for name in heads if name in reasons]
    refusal = f"accelerate: `quantize_head` is {requested}, but"
    if requested and not floats and not int8:
        raise ValueError(f"{refusal} the model has no linear layer as its language-model head")
    if requested is False and int8:
        raise ValueError(f"{refusal} `{int8[0]}` is quantized already")
    for name in floats:
        if requested and reasons[name]:
            raise ValueError(f"{refusal} `{name}` stays float: {reasons[name]}")
        if requested is False and not reasons[name]:
            reasons[name] = "it is the output head"


def choose(
    model: torch.nn.Module,
    skip: str | Iterable[str] | None,
    quantize_head: bool | None,
    found: Found,
    summary: Summary,
    progress: bool,
) -> list[str]:
    """The names of the layers to quantize, including heads whose accuracy is yet to be tested. It
    changes nothing but the summary."""
    heads, skipped = _roles.heads_of(model), _skipped(model, () if skip is None else skip)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    shared = {key for key, count in owners.items() if count > 1}
    reasons: dict[str, str | None] = {}
    reason: str | None
    experts = {name for name, (mixin, _) in found.items() if mixin is _experts.Experts}
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, LINEAR) or n in experts]
    for name, module in shown(layers, "Checking", "layer", progress):
        if module in skipped:
            reason = "it is on the skip list"
        elif _is_adapted(model, name):
            reason = _ADAPTED
        elif name in experts:
            is_known = found[name][1]["activation"]
            reason = None if is_known else "int8 experts cannot run its activation"
        else:
            reason = _why_not_linear(model, name, name in heads, shared)
        reasons[name] = reason or _why_not_matrices(name, module)
    candidates = [name for name, why in reasons.items() if not why]
    linear = [name for name in candidates if isinstance(model.get_submodule(name), LINEAR)]
    reasons |= _probe.layers_read_directly(model, linear)
    _decide_heads(model, heads, quantize_head, reasons)
    summary.left |= {name: f"not quantized: {why}" for name, why in reasons.items() if why}
    return [name for name, why in reasons.items() if not why]


# ---- What W4A8 decides otherwise ----


def without_other_heads(model: torch.nn.Module, chosen: list[str], summary: Summary) -> list[str]:
    """By default, only the head of a decoder is quantized."""
    heads = filter(chosen.__contains__, _roles.heads_of(model))
    others = [name for name in heads if not _roles.is_decoder(_roles.owner_of(model, name))]
    reason = "not quantized: only a decoder's head is quantized by default"
    summary.left |= dict.fromkeys(others, reason)
    return [name for name in chosen if name not in others]


def _why_not_embedding(model: torch.nn.Module, name: str) -> str | None:
    layer: Any = model.get_submodule(name)
    try:
        check_can_run(layer)
    except UnrecognisedError as reason:
        return str(reason)
    if _is_adapted(model, name):
        return _ADAPTED
    if torch_private.has_forward_hooks(layer) or "weight" not in torch_private.parameters_of(layer):
        return "it has hooks or a parametrization"
    if not layer.weight.is_floating_point():
        return "something else has quantized it"
    if scale_of_rows(layer) is None:
        return "it does more than look up rows"
    if "_has_quantized_head" in vars(layer):
        return "a quantized head follows its values"
    if _roles.is_kept_in_float32(model, name):
        return "the model keeps it in float32"
    if _probe.is_mentioned_with_weight(model, name):
        return "the model may read its weight directly"
    return transformers_private.QUANTIZED_HEAD.reason or _why_not_matrices(name, layer)


def choose_embeddings(
    model: torch.nn.Module,
    chosen: list[str],
    skip: str | Iterable[str] | None,
    quantize_head: bool | None,
    summary: Summary,
) -> dict[str, list[str]]:
    """The token embeddings to quantize, each with the heads in `chosen` that are tied to it."""
    heads = set(_roles.heads_of(model)).intersection(chosen)
    skipped, embeddings = _skipped(model, () if skip is None else skip), {}
    for name in _roles.embeddings_of(model):
        layer = model.get_submodule(name)
        tied = [
            other
            for other, module in model.named_modules()
            if module is not layer and any(p is layer.weight for p in module.parameters(False))
        ]
        reason: str | None
        if layer in skipped:
            reason = "it is on the skip list"
        elif quantize_head is False:
            reason = "`quantize_head` is False"
        elif not heads.issuperset(tied):
            reason = "its weight is tied to another"
        else:
            reason = _why_not_embedding(model, name)
        if reason:
            summary.left[name] = f"not quantized: {reason}"
        else:
            embeddings[name] = tied
    return embeddings
