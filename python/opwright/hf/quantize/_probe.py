"""Finds the linear layers whose `weight` other modules read, so that these can stay float.

Most models have no code that mentions `weight` around their linear layers, and are not run.
Otherwise a copy of the model runs on a tiny input, with dummies in place of those layers. A layer
stays float if its weight is read, or if a method that mentions both it and `weight` could not be
tried on it. A read that this misses is slow, but not wrong: see nn/_float_weight.py.
"""

from __future__ import annotations

import copy
import functools
import gc
import random
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from opwright._features import MissingNameError
from opwright._torch.private import without_forward_hooks, without_global_forward_hooks
from opwright.hf._deferred import Deferred
from opwright.hf.layers._delta import GatedDeltaMixer, KdaMixer
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.layers._mamba import Mixer
from opwright.hf.layers._mamba1 import Mamba1Mixer
from opwright.hf.layers._swap import UnrecognisedError, innermost, names_in, original_of, swap
from opwright.hf.quantize._roles import path_to_root
from opwright.nn import GroupLinear, QuantLinear
from opwright.nn._codes import read_only
from opwright.nn._group_weights import HoldsGroups

_SETUP_METHOD = re.compile("init|reset|resize|tie|load|prune")
_TOKENS = 4

_Method = tuple[str, str]  # the name of a module, and of one of its methods


@dataclass
class _Log:
    called: set[_Method] = field(default_factory=set)  # in the current run
    read: set[str] = field(default_factory=set)  # layers, in any run
    cleared: set[str] = field(default_factory=set)  # layers that ran with all possible readers


class _Dummy(torch.nn.Module):
    """Has a linear layer's shapes, but neither its memory nor its cost."""

    def __init__(self, layer: Any, name: str, log: _Log, dtype: torch.dtype, bias: Any) -> None:
        super().__init__()
        is_conv1d = hasattr(layer, "nf")
        self.in_features = layer.nx if is_conv1d else layer.in_features
        self.out_features = layer.nf if is_conv1d else layer.out_features
        shape = self.out_features, self.in_features
        self.ones = torch.ones((), dtype=dtype).expand(shape[::-1] if is_conv1d else shape)
        self.bias, self.name, self.log = bias, name, log

    @property
    def weight(self) -> Tensor:
        self.log.read.add(self.name)
        return self.ones

    def forward(self, input: Tensor) -> Tensor:
        self.log.called.add((self.name, "forward"))
        return input.new_ones(*input.shape[:-1], self.out_features)


# ---- What to look for ----


def _names_in_code(code: CodeType) -> set[str]:
    nested = (_names_in_code(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*nested)


def _names_reached(method: Any) -> set[str]:
    """The attributes and globals that it mentions, or that a function which it names does."""
    function = innermost(getattr(method, "fget", method))
    if not isinstance(function, FunctionType):
        return set()
    names = _names_in_code(function.__code__)
    helpers = (function.__globals__.get(name) for name in names)
    return names.union(*(names_in(f) for f in helpers if isinstance(f, FunctionType)))


@functools.cache
def _methods_mentioning_weight(owner: type) -> dict[str, set[str]]:
    """Each with all the names that it mentions."""
    methods: dict[str, set[str]] = {}
    for base in owner.__mro__[: owner.__mro__.index(torch.nn.Module)]:
        for title, method in vars(base).items() if base is not PreTrainedModel else ():
            if not _SETUP_METHOD.search(title) and "weight" in (names := _names_reached(method)):
                methods.setdefault(title, set()).update(names)
    return methods


@dataclass
class _Suspect:
    """A layer inside modules that mention `weight`."""

    places: set[str] = field(default_factory=set)  # those modules, and the models that hold them
    readers: set[_Method] = field(default_factory=set)  # their methods that mention the layer too


def _reads_only_for_gpus(module: torch.nn.Module, layer: str) -> bool:
    """Whether it is a mixer that reads the layer's weight for a fused kernel, which we turn off."""
    if Mamba1Mixer.claims(module):
        return layer in ("x_proj", "out_proj")
    return Mixer.claims(module) and hasattr(module, "dt_bias")


def _suspect(model: torch.nn.Module, name: str) -> _Suspect:
    suspect, attribute = _Suspect(), name.rpartition(".")[2]
    for place in path_to_root(name)[1:]:
        owner = model.get_submodule(place)
        is_exempt = _reads_only_for_gpus(owner, attribute)
        methods = {} if is_exempt else _methods_mentioning_weight(original_of(owner))
        suspect.readers |= {(place, title) for title in methods if attribute in methods[title]}
        if methods or (suspect.places and isinstance(owner, PreTrainedModel)):
            suspect.places.add(place)
    # A run would see the mixer's own read, and take it for a real one.
    is_in_mixer = _reads_only_for_gpus(model.get_submodule(name.rpartition(".")[0]), attribute)
    return _Suspect() if is_in_mixer and not suspect.readers else suspect


def is_mentioned_with_weight(model: torch.nn.Module, name: str) -> bool:
    """Whether a method around this module mentions both it and `weight`."""
    return bool(_suspect(model, name).readers)


# ---- The run ----


def _copy_with_dummies(model: torch.nn.Module, log: _Log, dtype: torch.dtype) -> Any:
    """Nothing that it does reaches the model: it shares the other parameters read-only, and has
    its own buffers, no forward hooks and no `forward` that was set on an instance."""
    refusal = "the probe must not change a parameter"
    memo: dict[int, Any] = {
        id(p): copy.deepcopy(p) if isinstance(p, Deferred) else read_only(p.detach(), refusal)
        for p in model.parameters()
    }
    for name, layer in model.named_modules():
        is_quantized = isinstance(layer, QuantLinear | GroupLinear)
        if is_quantized or (isinstance(layer, LINEAR) and is_plain(layer)):
            memo[id(layer)] = _Dummy(layer, name, log, dtype, memo.get(id(layer.bias)))
        elif isinstance(layer, HoldsGroups):  # which no `forward` writes to
            memo |= {id(packed): packed for packed in layer.buffers(recurse=False)}
    with without_forward_hooks(model):
        twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        vars(module).pop("forward", None)
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            module.max_norm = None  # which rescales rows in place
        for mixin in Mamba1Mixer, Mixer, GatedDeltaMixer, KdaMixer:  # their scans take gigabytes
            if mixin.claims(module) and not isinstance(module, mixin):
                with suppress(UnrecognisedError, MissingNameError):
                    swap(module, mixin, mixin.recognise(module))
    return twin


def _log_calls(twin: torch.nn.Module, method: _Method, log: _Log) -> None:
    owner = twin.get_submodule(method[0])
    if isinstance(getattr(type(owner), method[1]), property):
        return  # which then counts as never run
    function = getattr(owner, method[1])

    @functools.wraps(function)
    def logged(*args: Any, **kwargs: Any) -> Any:
        log.called.add(method)
        return function(*args, **kwargs)

    setattr(owner, method[1], logged)


def _run(module: Any, dtype: torch.dtype) -> None:
    """Inference, training and decoding, each of which may take other branches."""
    if not isinstance(module, PreTrainedModel):
        first = next(part for part in module.modules() if isinstance(part, _Dummy))
        for is_training in (False, True):
            module.train(is_training)(torch.ones(1, _TOKENS, first.in_features, dtype=dtype))
        return
    ids = torch.ones(1, _TOKENS, dtype=torch.long)
    for_decoder = {"decoder_input_ids": ids} if module.config.is_encoder_decoder else {}
    for is_training in (True, False):
        module.train(is_training)(input_ids=ids, **for_decoder)
    if isinstance(module, GenerationMixin):
        module.generation_config = GenerationConfig(pad_token_id=0, decoder_start_token_id=0)
        module.generate(ids, max_new_tokens=2)


def _probe(model: torch.nn.Module, suspects: dict[str, _Suspect], log: _Log) -> None:
    """The outermost modules run first. An inner one runs alone if they left a layer in doubt."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    twin = _copy_with_dummies(model, log, dtype)
    for method in set().union(*(suspect.readers for suspect in suspects.values())):
        _log_calls(twin, method, log)
    for place, module in twin.named_modules():
        undecided = suspects.keys() - log.cleared - log.read
        if in_doubt := [name for name in undecided if place in suspects[name].places]:
            log.called.clear()
            torch.default_generator.manual_seed(0)
            with suppress(Exception):  # unknown code may fail in any way
                _run(module, dtype)
                log.cleared.update(
                    name
                    for name in in_doubt
                    if log.called >= {(name, "forward"), *suspects[name].readers}
                )


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(without_global_forward_hooks())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def layers_read_directly(model: torch.nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Why each of these linear layers must stay float, for those that must. It changes nothing."""
    suspects = {name: suspect for name in names if (suspect := _suspect(model, name)).places}
    if not suspects:
        return {}
    log = _Log()
    with (
        _leaving_no_trace(),
        torch.inference_mode(False),
        torch.no_grad(),
        suppress(Exception),  # not every model can be copied
    ):
        _probe(model, suspects, log)
    gc.collect()  # the copy has reference cycles, which would keep float experts in memory
    return {
        name: f"the model {'reads' if name in log.read else 'may read'} its weight directly"
        for name, suspect in suspects.items()
        if name in log.read or (suspect.readers and name not in log.cleared)
    }
