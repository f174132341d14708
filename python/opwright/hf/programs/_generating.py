"""The loop of `generate` for greedy search and sampling.

transformers' own takes half as long as a small model's step. This one calls the same model, the
same processors and the same streamer, with little in between. Models without programs go on to
transformers' loop.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput  # type: ignore[attr-defined]

import opwright
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf.layers._swap import can_run
from opwright.hf.programs._choosing import are_done, chosen, processed
from opwright.hf.programs._decoder_model import DecoderModel
from opwright.hf.programs._read import family_of

# The arguments that only the prompt gets, those that change from token to token, and those that
# `forward` gets unchanged.
_OF_THE_PROMPT = {"inputs_embeds", "mm_encoder_outputs"}
_CHANGING = {"attention_mask", "position_ids", "cache"}
_CONSTANT = {"use_cache", "logits_to_keep"}


def has_programs(model: torch.nn.Module) -> bool:
    return isinstance(model, GenerationMixin) and any(map(_is_or_wraps_decoder, model.children()))


def _is_or_wraps_decoder(module: torch.nn.Module) -> bool:
    """The wrappers that we know are those which give a decoder the positions of images."""
    decoder = torch_private.children_of(module).get("language_model")
    family = family_of(decoder) if isinstance(decoder, DecoderModel) else None
    return isinstance(module, DecoderModel) or bool(family and family.has_position_axes)


def is_installed() -> bool:
    return transformers_private.current_loop() is _sample


@functools.wraps(transformers_private.OWN_LOOP)
def _sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    given = model, input_ids, logits_processor, stopping_criteria, generation_config
    if synced_gpus or not _suits(model, input_ids, logits_processor, generation_config, arguments):
        return transformers_private.OWN_LOOP(*given, synced_gpus, streamer, **arguments)
    return _generate(*given, streamer, arguments)


# `generate` looks its loop up on the model's class, which users compare and so must stay as it is.
if transformers_private.is_loop_known():
    transformers_private.replace_loop(_sample)


def _suits(model: Any, input_ids: Tensor, processors: Any, config: Any, arguments: Any) -> bool:
    return (
        has_programs(model)
        and not torch_private.is_traced()
        and (type(input_ids), input_ids.dtype, input_ids.is_cpu) == (Tensor, torch.int64, True)
        and type(arguments.get("cache")) is DynamicCache
        and arguments["use_cache"]
        and not (config.output_attentions or config.output_hidden_states)
        and model.device.type == "cpu"
        and all(len(inspect.signature(p.__call__).parameters) <= 2 for p in processors)
    )


def _generate(
    model: Any,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
) -> Any:
    returns_dict = config.return_dict_in_generate
    all_scores: Any = () if returns_dict and config.output_scores else None
    all_logits: Any = () if returns_dict and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = transformers_private.pad_token_of(config) if pads else None
    is_done = np.zeros(len(input_ids), bool)

    output = transformers_private.prefill(model, input_ids, config, arguments)
    arguments = transformers_private.next_arguments(model, output, arguments)
    is_usual = arguments.keys() <= _OF_THE_PROMPT | _CHANGING | _CONSTANT
    is_usual = is_usual and transformers_private.prepares_as_usual(model)
    steps = (_usual_steps if is_usual else _own_steps)(model, arguments)
    next(steps)
    input_ids = input_ids.clone()  # `numpy` would forbid resizing the caller's
    while True:
        logits = _last_as_float32(output.logits)
        del output  # a prompt's may be large
        scores = processed(processors, input_ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = chosen(scores, config.do_sample)
        if pad is not None:
            tokens = np.where(is_done, pad, tokens)
        input_ids = torch.from_numpy(np.concatenate((input_ids.numpy(), tokens[:, None]), 1))
        is_done |= are_done(criteria, input_ids, all_scores)
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        if is_done.all():
            break
        output = steps.send(input_ids)

    if streamer is not None:
        streamer.end()
    sequences: Any = input_ids.clone()  # of PyTorch's own memory, which can be resized
    if not returns_dict:
        return sequences
    cache = arguments["cache"]
    return GenerateDecoderOnlyOutput(sequences, all_scores, all_logits, cache=cache)


def _last_as_float32(logits: Tensor) -> Tensor:
    """A copy. PyTorch would wake its threads for it, and wait for them on a busy machine."""
    if type(logits) is Tensor and can_run(logits):
        return opwright.multiply_add(logits[:, -1], out_dtype="float32")
    return logits[:, -1].to(torch.float32, copy=True)


# ---- Each of these is sent the tokens so far, and yields the model's output for the last one. ----


def _own_steps(model: Any, arguments: dict[str, Any]) -> Generator[Any, Tensor, None]:
    output = None
    while True:
        input_ids = yield output
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **arguments)
        output = model(**inputs, return_dict=True)
        following = transformers_private.next_arguments(model, output, dict(arguments))
        arguments.clear()
        arguments |= following


def _usual_steps(model: Any, arguments: dict[str, Any]) -> Generator[Any, Tensor, None]:
    inputs = {name: arguments[name] for name in arguments.keys() & _CONSTANT}
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    positions = None if positions is None else positions[..., -1:].clone().numpy()
    input_ids = yield None
    while True:
        inputs["input_ids"] = torch.from_numpy(input_ids.numpy()[:, -1:].copy())
        if positions is not None:
            inputs["position_ids"] = torch.from_numpy(positions.copy())
            positions = positions + 1
        if mask is not None:
            inputs["attention_mask"] = mask
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        output = model(**inputs, cache=arguments["cache"], return_dict=True)
        arguments["cache"] = output.get("cache", arguments["cache"])
        input_ids = yield output
