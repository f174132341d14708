"""`accelerate` and `restore`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from opwright._features import MissingNameError
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._holders import model_in
from opwright.hf._summary import Summary, bytes_of
from opwright.hf.adapters import _wrappers
from opwright.hf.checkpoint import _format
from opwright.hf.layers._attention import Attention
from opwright.hf.layers._block_diagonal import BlockDiagonal
from opwright.hf.layers._compressor import Compressor
from opwright.hf.layers._delta import GatedDeltaMixer, KdaMixer
from opwright.hf.layers._experts import Experts, QuantExperts
from opwright.hf.layers._hyper_connections import HyperConnection, HyperHead, StreamMixing
from opwright.hf.layers._indexer import Indexer
from opwright.hf.layers._inline_indexer import InlineIndexer
from opwright.hf.layers._linear import Linear
from opwright.hf.layers._mamba import Mixer
from opwright.hf.layers._mamba1 import Mamba1Mixer
from opwright.hf.layers._pointwise import GatedNorm, Gelu, LayerNorm, Norm, PReLU
from opwright.hf.layers._routers import HashRouter, TopKRouter
from opwright.hf.layers._sparse_attention import SparseAttention
from opwright.hf.layers._sparse_model import SparseModel
from opwright.hf.layers._swap import Replacement, UnrecognisedError, check_can_run, swap, unswap
from opwright.hf.programs import _generating
from opwright.hf.programs._decoder_model import DecoderModel
from opwright.hf.programs._model import BaseModel
from opwright.hf.programs.encoders._model import EncoderModel
from opwright.hf.quantize import (
    _calibration,
    _choose,
    _convert,
    _head_accuracy,
    _importance,
    _recipe,
    _roles,
    _smooth,
    _w4a8,
)
from opwright.hf.quantize._calibration import Batch, Sample
from opwright.hf.quantize._state_dicts import guard_loading
from opwright.nn import QuantLinear
from opwright.nn._group_weights import HoldsGroups
from opwright.nn._quantized import Quantized

if TYPE_CHECKING:
    from transformers import Pipeline

_LAYERS = (
    SparseAttention,
    Attention,
    Mamba1Mixer,
    Mixer,
    GatedDeltaMixer,
    KdaMixer,
    GatedNorm,
    Experts,
    TopKRouter,
    HashRouter,
    Indexer,
    InlineIndexer,
    Compressor,
    BlockDiagonal,
    HyperConnection,
    HyperHead,
    StreamMixing,
    PReLU,
)
# Replaced only in a model that has one of `_LAYERS` or a quantized layer. Any other stays as it is.
_EXTRAS = Norm, LayerNorm, Gelu, Linear, SparseModel
_DEFAULT_SMOOTHING = 0.5


def accelerate(
    model: torch.nn.Module | Pipeline,
    quantize: str | None = None,
    *,
    skip: str | Iterable[str] | None = None,
    quantize_head: bool | None = None,
    calibration: Sample | Iterable[Sample] | None = None,
    tokenizer: Any = None,
    smoothing: float = _DEFAULT_SMOOTHING,
    progress: bool = False,
    group_size: int | None = None,
    skip_padding: bool = False,
) -> Summary:
    """Switches one model to Opwright's kernels, in place. A refused call changes nothing.

    Args:
        model: Or a pipeline, `SentenceTransformer` or `CrossEncoder`, for the model in it.
        quantize: "w8a8" also turns linear layers and experts into int8, for good. "w4a8" turns
            most of them into 4 bits; the head, the token embeddings and the layers whose errors
            cost most get 8.
        skip: Modules that stay float, with all that they hold: by name or its last parts
            ("down_proj"), class name, glob, or "re:" and a regular expression. It only adds to
            what stays float anyway.
        quantize_head: Whether the language-model head gets 8 bits. By default a decoder's does,
            in W8A8 only if that keeps the model's accuracy. False also keeps the embeddings float.
        calibration: Inputs on which W8A8 looks for outliers to smooth, and W4A8 measures which
            weights matter: text, the `Path` of a UTF-8 file, token ids [rows, tokens], the model's
            own input as a tensor or a dict of tensors, or several of these.
        tokenizer: For that text. By default the pipeline's, or the one saved with the model.
        smoothing: For W8A8, how much of an outlier moves into the weights, from 0 to 1.
        progress: Whether to show progress bars.
        group_size: For W4A8, how many 4-bit weights share a scale: a multiple of 16. By default
            32 in attention and 64 elsewhere. A layer whose inputs it does not divide gets smaller
            groups.
        skip_padding: Whether a BERT-style encoder may leave out the positions that its
            `attention_mask` hides. They then get zeros in `last_hidden_state`.
    """
    model, own_tokenizer = model_in("accelerate", model)
    tokenizer = own_tokenizer if tokenizer is None else tokenizer
    torch_private.MODULES.check()
    _check_options(quantize, skip, quantize_head, calibration, smoothing, group_size)
    if not isinstance(skip_padding, bool):
        raise TypeError(f"accelerate: `skip_padding` must be True or False, got {skip_padding!r}")
    if skip_padding and not any(map(EncoderModel.claims, model.modules())):
        raise ValueError("accelerate: `skip_padding` needs a BERT-style encoder that has programs")
    if quantize:
        torch_private.check_quantized_layers()
        transformers_private.QUANTIZING.check()
    if calibration is not None:
        torch_private.CALIBRATION.check()

    has_options = any(option is not None for option in (skip, calibration, group_size))
    _warn_of_quantized_layers(model, asks_for_change=quantize == "w8a8" or has_options)
    skip = skip if skip is None or isinstance(skip, str) else list(skip)  # it is read twice
    batches = [] if calibration is None else _calibration.batches_of(model, calibration, tokenizer)
    summary = Summary(bytes_before=bytes_of(model) if quantize else None)
    smoothed: set[str] = set()
    with _on_module_path(model), _wrappers.taken_off(model, summary.left) as adapted:
        found = _recognise(model, _LAYERS, summary)
        job = _Job(model, found, skip, quantize_head, batches, progress, summary)
        if quantize == "w8a8":
            smoothed = job.to_w8a8(smoothing, adapted)
        elif quantize == "w4a8":
            job.to_w4a8(group_size)
        else:
            _swap_all(model, found)
    refused = _swap_base_models(model, skip_padding)
    if any(isinstance(module, (Replacement, Quantized)) for module in model.modules()):
        _swap_all(model, _recognise(model, _EXTRAS, summary))
    guard_loading(model)
    summary.path = _path_of(model, refused)
    if any(map(_generating.has_programs, model.modules())):
        is_ours = _generating.is_installed()
        summary.loop = "ours" if is_ours else "transformers', since we do not know its code"

    for name, module in model.named_modules():
        if isinstance(module, (Replacement, Quantized)):
            label = module.describe()
            if name in summary.left:
                summary.left[name] += "; it runs on our float kernel"
            else:
                summary.replaced[name] = label + ", smoothed" * (name in smoothed)
    summary.bytes_after = bytes_of(model) if quantize else None
    return summary


def restore(model: torch.nn.Module | Pipeline) -> Summary:
    """Undoes `accelerate`. Quantized layers cannot be undone; it warns of them."""
    model, _ = model_in("restore", model)
    summary = Summary()
    for name, module in model.named_modules():
        if _format.is_quantized(module):
            summary.left[name] = "quantized weights cannot be undone"
        elif isinstance(module, Replacement):
            unswap(module)
            summary.replaced[name] = "its own code"
    guard_loading(model)
    if summary.left:
        warnings.warn(
            f"restore: {len(summary.left)} layers stay quantized, since that cannot be undone; "
            "load the model again for its float weights",
            stacklevel=2,
        )
    return summary


def _check_options(
    quantize: object,
    skip: object,
    quantize_head: object,
    calibration: object,
    smoothing: float,
    group_size: object,
) -> None:
    if quantize not in (None, "w8a8", "w4a8"):
        raise ValueError(
            f'accelerate: `quantize` must be None or "w8a8" or "w4a8", got {quantize!r}'
        )
    if quantize is None and any(o is not None for o in (skip, quantize_head, calibration)):
        raise ValueError(
            'accelerate: `skip`, `quantize_head` and `calibration` need quantize="w8a8" or "w4a8"'
        )
    if not isinstance(quantize_head, bool | None):
        raise TypeError(
            f"accelerate: `quantize_head` must be True, False or None, got {quantize_head!r}"
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"accelerate: `smoothing` must be from 0 to 1, got {smoothing}")
    if quantize == "w4a8" and smoothing != _DEFAULT_SMOOTHING:
        raise ValueError('accelerate: `smoothing` needs quantize="w8a8"; W4A8 does not smooth')
    if group_size is not None:
        if quantize != "w4a8":
            raise ValueError('accelerate: `group_size` needs quantize="w4a8"')
        _recipe.check_group_size(group_size)


def _warn_of_quantized_layers(model: torch.nn.Module, asks_for_change: bool) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        warnings.warn(
            "accelerate: the layers that from_pretrained has opened as quantized keep their own "
            "code; opwright.hf.load or opwright.hf.register opens them on Opwright's kernels",
            stacklevel=3,
        )
    count = sum(isinstance(module, HoldsGroups) for module in model.modules())
    if count and asks_for_change:
        warnings.warn(
            f"accelerate: {count} layers are low-bit already and stay as they are, so this call's "
            "scheme and options hold only for the float ones",
            stacklevel=3,
        )


def _recognise(
    model: torch.nn.Module, mixins: Iterable[type[Replacement]], summary: Summary
) -> _choose.Found:
    found: _choose.Found = {}
    for name, module in model.named_modules():
        if isinstance(module, Replacement):
            found[name] = Replacement.kinds[module.kind], module._opwright
        elif mixin := next((mixin for mixin in mixins if mixin.claims(module)), None):
            try:
                check_can_run(module)
                found[name] = mixin, mixin.recognise(module)
            except (UnrecognisedError, MissingNameError) as reason:
                summary.left[name] = str(reason)
    return found


def _swap_all(model: torch.nn.Module, found: _choose.Found) -> None:
    for name, (mixin, settings) in found.items():
        swap(model.get_submodule(name), mixin, settings)


@dataclass
class _Job:
    """One call that quantizes. All that can be refused comes before the first change."""

    model: torch.nn.Module
    found: _choose.Found
    skip: str | list[str] | None
    quantize_head: bool | None
    batches: list[Batch]
    progress: bool
    summary: Summary

    def to_w8a8(self, smoothing: float, adapted: set[torch.nn.Module]) -> set[str]:
        """Gives the layers that it has smoothed."""
        model, summary, chosen = self.model, self.summary, self._choose()
        smoothed: set[str] = set()
        rescaled: set[str] = set()
        if self.batches:
            with self._calibrating():
                kept = adapted | _choose.modules_not_to_rescale(model, self.skip)
                smoothed, rescaled, summary.calibration = _smooth.smooth(
                    model, chosen, kept, self.batches, smoothing, self.progress
                )
        # A head's accuracy is tested last, when the model is fast and its floats are freed.
        heads = _roles.heads_of(model) if self.quantize_head is None else []
        with self._converting():
            _convert.to_int8(model, [n for n in chosen if n not in heads], rescaled, self.progress)
            for name in filter(chosen.__contains__, heads):
                with _temporarily_swapped(model, _recognise(model, [Linear], Summary())):
                    reason = _head_accuracy.why_float(model, name, self.progress)
                if reason:
                    summary.left[name] = f"not quantized: {reason}"
                else:
                    _convert.to_int8(model, [name], rescaled, progress=False)
        return smoothed

    def to_w4a8(self, group_size: int | None) -> None:
        model, summary, chosen = self.model, self.summary, self._choose()
        has_int8 = any(isinstance(module, QuantLinear | QuantExperts) for module in model.modules())
        if has_int8 and set(chosen) <= set(_roles.heads_of(model)):
            raise ValueError("accelerate: the model is W8A8 already; W4A8 needs its float weights")
        if self.quantize_head is None:
            chosen = _choose.without_other_heads(model, chosen, summary)
        tables = _choose.choose_embeddings(model, chosen, self.skip, self.quantize_head, summary)
        measured: _importance.Importance = {}
        if self.batches:
            with self._calibrating():
                measured, summary.calibration = _importance.measure(
                    model, chosen, self.batches, self.progress
                )
        with self._converting():
            _w4a8.quantize(model, chosen, tables, group_size, measured, self.progress)

    def _choose(self) -> list[str]:
        return _choose.choose(
            self.model, self.skip, self.quantize_head, self.found, self.summary, self.progress
        )

    def _calibrating(self) -> AbstractContextManager[None]:
        """PyTorch's own bfloat16 products would take minutes on many CPUs."""
        linear = _recognise(self.model, [Linear], Summary())
        return _temporarily_swapped(self.model, self.found | linear)

    @contextmanager
    def _converting(self) -> Iterator[None]:
        _swap_all(self.model, self.found)
        try:
            yield
        finally:  # an interrupted model must not save quantized weights as if they were floats
            _format.describe_in_config(self.model)


def _swap_base_models(model: torch.nn.Module, skip_padding: bool) -> dict[torch.nn.Module, str]:
    """Gives the reasons for those that stay as they are."""
    refused = {}
    for mixin, settings in (DecoderModel, {}), (EncoderModel, {"skips_padding": skip_padding}):
        for module in filter(mixin.claims, model.modules()):
            try:
                swap(module, mixin, mixin.recognise(module) | settings)
            except (UnrecognisedError, MissingNameError) as reason:
                refused[module] = str(reason)
    return refused


def _path_of(model: torch.nn.Module, refused: dict[torch.nn.Module, str]) -> str | None:
    paths = {}
    for name, module in model.named_modules():
        if isinstance(module, BaseModel) or module in refused:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                path = module.path() if isinstance(module, BaseModel) else refused[module]
            paths[name] = f"modules, since {path}" if isinstance(path, str) else "programs"
    if len(set(paths.values())) > 1:
        return "; ".join(f"`{name}`: {path}" for name, path in paths.items())
    if paths:
        return paths.popitem()[1]
    other = next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)
    if other is None:
        return None
    return f"modules, since there is no program for {type(other.base_model).__name__}"


@contextmanager
def _on_module_path(model: torch.nn.Module) -> Iterator[None]:
    """The quantizer watches modules, and a base model's reading would keep their floats alive."""
    with ExitStack() as stack:
        for base in [module for module in model.modules() if isinstance(module, BaseModel)]:
            stack.callback(swap, base, Replacement.kinds[base.kind], base.settings())
            unswap(base)
        yield


@contextmanager
def _temporarily_swapped(model: torch.nn.Module, found: _choose.Found) -> Iterator[None]:
    new = [
        module for module in map(model.get_submodule, found) if not isinstance(module, Replacement)
    ]
    try:
        _swap_all(model, found)
        yield
    finally:
        for module in new:
            if isinstance(module, Replacement):
                unswap(module)
