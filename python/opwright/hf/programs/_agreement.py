"""Whether `step` computes what a model's own `forward` does, tried on that model.

Both run a padded prompt and a decoding step. The caches are compared as well as the results: they
show each layer by itself, before rounding errors have grown, and must serve either path.

Layers on the delta rule multiply those errors, in a deep model until nothing agrees. So there each
of the model's layers gets the input that ours had, which is compared with the one it replaces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from opwright.hf.layers._swap import UnrecognisedError, original_of
from opwright.hf.programs._call import Call
from opwright.hf.programs._decoder import Decoder, DeltaNet
from opwright.hf.programs._runner import Runner

_LENGTH, _PADDING = 7, (0, 2)

# Of `error_of`. SmolLM2-135M, which rounding hurts more than most, has 3e-6, 0.005, 0.03 and 0.1:
# in a quantized layer, the slightest difference can round an activation to another code. A block
# that is left out, or one layer without rope, gives 0.5.
_BOUNDS = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
_QUANTIZED_BOUND = 0.3


def check_agreement(model: Any, decoder: Decoder, cache_name: str) -> type:
    """Gives the class of the model's output, or an `UnrecognisedError`."""
    error, place, output_class = disagreement(model, decoder, cache_name)
    check_error(error, place, decoder.dtype, decoder.is_quantized)
    return output_class


def check_error(error: float, place: str, dtype: torch.dtype, is_quantized: bool) -> None:
    if not error <= (_QUANTIZED_BOUND if is_quantized else _BOUNDS[dtype]):
        raise UnrecognisedError(f"our step differs from its `forward` by {error:.2g} in {place}")


def disagreement(model: Any, decoder: Decoder, cache_name: str) -> tuple[float, str, type]:
    """The largest error, its place, and the class of the model's output."""
    is_fed = _multiplies_errors(decoder)
    our_inputs: list[Tensor] = []
    their_inputs: list[Tensor] = []
    source = torch.Generator().manual_seed(0)
    runner = Runner(decoder, our_inputs if is_fed else None)
    subject = _fed(model, our_inputs, their_inputs) if is_fed else model
    length, padding = min(_LENGTH, decoder.max_length or _LENGTH), np.array(_PADDING)
    if length < max(_PADDING) + 2:
        raise UnrecognisedError(f"its indexer chooses among the keys after {length} tokens")
    shape = len(_PADDING), length
    ids = torch.randint(len(decoder.embedding.weight), shape, generator=source, device="cpu")
    mask = torch.from_numpy(np.arange(length) >= padding[:, None])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    our_cache, their_cache = (DynamicCache(config=model.config) for _ in range(2))
    ours, theirs = [], []
    for part in (slice(length - 1), slice(length - 1, length)):
        tokens = ids[:, part].contiguous()
        call = Call(tokens, our_cache, positions[:, part], padding, part.stop, tokens)
        if (hidden := attempt("our step", runner.run, call)) is None:
            raise UnrecognisedError("its cache has layers that we do not know")
        arguments = {"attention_mask": mask[:, : part.stop].long(), cache_name: their_cache}
        arguments |= {"position_ids": positions[:, part], "use_cache": True, "return_dict": True}
        forward = original_of(model).forward
        output = attempt("its `forward`", forward, subject, input_ids=tokens, **arguments)
        if list(output) != ["last_hidden_state", cache_name]:
            raise UnrecognisedError(f"its `forward` returns {', '.join(output)}")
        ours.append(hidden)
        theirs.append(output.last_hidden_state)
    pairs = [
        *_cached(decoder, our_cache, their_cache),
        ("the last hidden states", torch.cat(ours, 1), torch.cat(theirs, 1)),
    ]
    depth = len(decoder.layers)
    for index in range(depth if is_fed else 0):
        got, want = (torch.cat(each[index::depth], 1) for each in (our_inputs, their_inputs))
        pairs.append((f"the input of layer {index}", got.flatten(2), want))
    error, place = max((error_of(got, want, mask), place) for place, got, want in pairs)
    return error, place, type(output)


def _multiplies_errors(decoder: Decoder) -> bool:
    return any(isinstance(layer.mixer, DeltaNet) for layer in decoder.layers)


def _fed(model: Any, inputs: list[Tensor], replaced: list[Tensor]) -> Any:
    """A stand-in for the model whose layers take the `inputs` in turn, in place of their own."""

    def run(layer: Any, hidden_states: Tensor, **arguments: Any) -> Any:
        replaced.append(hidden_states)
        return layer(inputs[len(replaced) - 1].flatten(2), **arguments)

    stand_in = object.__new__(original_of(model))
    vars(stand_in).update(vars(model), layers=[partial(run, layer) for layer in model.layers])
    return stand_in


def attempt(subject: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)
    except Exception as error:  # unknown code may fail in any way
        raise UnrecognisedError(f"{subject} fails on a short prompt: {error!r}") from None


def _cached(decoder: Decoder, ours: Any, theirs: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Pairs of [B, the last tokens, channels]."""
    for index, layer in enumerate(decoder.layers):
        got, want = ours.layers[index], theirs.layers[index]
        for name in ("keys", "values") if layer.attention else ():
            pair = (getattr(cache, name).transpose(1, 2).flatten(2) for cache in (got, want))
            yield f"the {name} of layer {index}", next(pair), next(pair)
        names = ["conv_states", "recurrent_states"] if layer.mixer else []
        if layer.attention and layer.attention.indexer:
            names += "compressed_states", "compression_tails"
        for name in names:
            for key, state in getattr(want, name).items():
                if state is not None:
                    pair = (t.flatten(1)[:, None] for t in (getattr(got, name)[key], state))
                    yield f"the {name} of layer {index}", next(pair), next(pair)


def error_of(got: Tensor, want: Tensor, mask: Tensor) -> float:
    """The median relative error of the tokens in either prompt or in the step, whichever is worst.

    The median excuses a token whose router met a near tie. Channels with massive activations are
    scaled down to the typical size, or they would hide all others.
    """
    if got.shape != want.shape or not (got.isfinite().all() and want.isfinite().all()):
        return float("inf")
    is_real, got, want = mask[:, -want.shape[1] :], got.double(), want.double()
    sizes = want[is_real].square().mean(0).sqrt()
    scale = 1 / sizes.clamp(min=max(float(sizes.median()), 1e-30))
    errors = ((got - want) * scale).norm(dim=2) / (want * scale).norm(dim=2).clamp(min=1e-30)
    prompts = [row[:-1][real[:-1]] for row, real in zip(errors, is_real, strict=True)]
    return max(float(group.median()) for group in (*prompts, errors[:, -1]) if len(group))
