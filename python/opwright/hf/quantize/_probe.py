"""Finds the linear layers whose `weight` is read by other modules, which expect floats there.

A layer is a suspect if a method of a module that holds it mentions both its name and `weight`. Most
models have none. Otherwise a copy of the model runs on a tiny input, with dummies in place of its
linear layers. A suspect is cleared if it and those methods ran, and nothing read its weight.
"""

from __future__ import annotations

import copy
import functools
import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from opwright._features import MissingNameError
from opwright._torch.private import without_forward_hooks
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.layers._mamba import Mixer
from opwright.hf.layers._swap import UnrecognisedError, names_in, original_of, swap
from opwright.hf.quantize._roles import path_to_root
from opwright.nn import QuantLinear

_SETUP_METHOD = re.compile("init|reset|resize|tie|load|prune")
_TOKENS = 4

_Method = tuple[str, str]  # the name of a module, and of one of its methods


@dataclass
class _Log:
    called: set[_Method] = field(default_factory=set)  # in the current run
    read: set[str] = field(default_factory=set)  # layers, in any run
    covered: set[str] = field(default_factory=set)  # layers that ran with all possible readers


class _Dummy(torch.nn.Module):
    """Has a linear layer's shapes, but neither its memory nor its cost."""

    def __init__(self, layer: Any, name: str, log: _Log, dtype: torch.dtype) -> None:
        super().__init__()
        is_conv1d = hasattr(layer, "nf")
        self.in_features = layer.nx if is_conv1d else layer.in_features
        self.out_features = layer.nf if is_conv1d else layer.out_features
        shape = self.out_features, self.in_features
        self.ones = torch.ones((), dtype=dtype).expand(shape[::-1] if is_conv1d else shape)
        self.bias, self.name, self.log = layer.bias, name, log

    @property
    def weight(self) -> Tensor:
        self.log.read.add(self.name)
        return self.ones

    def forward(self, input: Tensor) -> Tensor:
        self.log.called.add((self.name, "forward"))
        return input.new_ones(*input.shape[:-1], self.out_features)


@functools.cache
def _methods_mentioning_weight(owner: type) -> dict[str, set[str]]:
    """Each with all the names that it mentions."""
    methods: dict[str, set[str]] = {}
    for base in owner.__mro__[: owner.__mro__.index(torch.nn.Module)]:
        for title, method in vars(base).items() if base is not PreTrainedModel else ():
            if not _SETUP_METHOD.search(title) and "weight" in (names := names_in(method)):
                methods.setdefault(title, set()).update(names)
    return methods


def _possible_readers(model: torch.nn.Module, name: str) -> Iterator[_Method]:
    """From the innermost module outwards."""
    for place in path_to_root(name)[1:]:
        owner = model.get_submodule(place)
        # A Mamba-2 mixer reads weights only for its fused GPU kernel, which we turn off.
        if not (Mixer.claims(owner) and hasattr(owner, "dt_bias")):
            methods = _methods_mentioning_weight(original_of(owner))
            yield from ((place, m) for m in methods if name.rpartition(".")[2] in methods[m])


def _copy_with_dummies(model: torch.nn.Module, log: _Log, dtype: torch.dtype) -> Any:
    """It shares the other parameters, and has its own buffers and no forward hooks."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear) or (isinstance(layer, LINEAR) and is_plain(layer)):
            memo[id(layer)] = _Dummy(layer, name, log, dtype)
    with without_forward_hooks(model):
        twin = copy.deepcopy(model, memo)
    for mixer in filter(Mixer.claims, twin.modules()):  # transformers' scan may take gigabytes
        if not isinstance(mixer, Mixer):
            with suppress(UnrecognisedError, MissingNameError):
                swap(mixer, Mixer, Mixer.recognise(mixer))
    return twin


def _log_calls(twin: torch.nn.Module, method: _Method, log: _Log) -> None:
    owner = twin.get_submodule(method[0])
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


def _suspects_by_module(
    model: torch.nn.Module, suspects: dict[str, list[_Method]]
) -> dict[str, set[str]]:
    """The modules to run for each suspect: its outermost reader, and the models that hold that."""
    inside = defaultdict(set)
    for name, readers in suspects.items():
        reader, *owners = path_to_root(readers[-1][0])
        models = (o for o in owners if isinstance(model.get_submodule(o), PreTrainedModel))
        for place in (reader, *models):
            inside[place].add(name)
    return inside


def _probe(model: torch.nn.Module, suspects: dict[str, list[_Method]], log: _Log) -> None:
    """A whole model runs on tokens. If that leaves a layer in doubt, its reader runs alone."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    twin, inside = _copy_with_dummies(model, log, dtype), _suspects_by_module(model, suspects)
    for method in set().union(*suspects.values()):
        _log_calls(twin, method, log)
    for place, module in twin.named_modules():
        if in_doubt := inside[place] - log.covered - log.read:
            log.called.clear()
            torch.default_generator.manual_seed(0)
            with suppress(Exception):  # unknown code may fail in any way
                _run(module, dtype)
                log.covered |= {n for n in in_doubt if log.called >= {(n, "forward"), *suspects[n]}}


def layers_read_directly(model: torch.nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Why each of these linear layers must stay float, for those that must. It changes nothing."""
    suspects = {name: readers for name in names if (readers := [*_possible_readers(model, name)])}
    if not suspects:
        return {}
    log = _Log()
    with (
        suppress(Exception),  # not every model can be copied
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        _probe(model, suspects, log)
    gc.collect()  # the copy has reference cycles, which would keep float experts in memory
    return {
        name: f"the model {'reads' if name in log.read else 'may read'} its weight directly"
        for name in suspects
        if name in log.read or name not in log.covered
    }
