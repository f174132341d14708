"""The time and the bytes of a model's `generate`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def generate(model: Any, ids: Tensor, count: int, **options: Any) -> Any:
    """Greedy. It looks for the end of the text as usual, but for a token that never comes."""
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=model.config.vocab_size,
        **options,
    )


class _Watch:
    """A streamer that takes a reading whenever it is handed tokens."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read
        self.readings: list[float] = []

    def put(self, _: Tensor) -> None:
        self.readings.append(self._read())

    def end(self) -> None:
        pass


def at_each_token(
    read: Callable[[], float], model: Any, ids: Tensor, count: int, **options: Any
) -> list[float]:
    watch = _Watch(read)
    generate(model, ids, count, streamer=watch, **options)
    if len(watch.readings) != 1 + count:  # the prompt comes first
        raise RuntimeError(f"generate streamed {len(watch.readings) - 1} tokens of {count}")
    return watch.readings[1:]


def prompt_seconds(model: Any, ids: Tensor) -> float:
    start = time.perf_counter()
    generate(model, ids, 1)
    return time.perf_counter() - start


def step_timer(model: Any, ids: Tensor, steps: int) -> Callable[[], float]:
    """Each call gives the mean seconds of `steps` tokens after the first new one.

    The prompt is read once. Later calls continue from its cache, which is cropped again.
    """
    cache = generate(model, ids[:, :-1], 1, return_dict_in_generate=True).cache

    def turn() -> float:
        times = at_each_token(time.perf_counter, model, ids, 1 + steps, cache=cache)
        cache.crop(ids.shape[1] - 1 - cache.get_seq_length())
        return (times[-1] - times[0]) / steps

    turn()  # records the programs
    return turn


def _own_tensors(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


def cache_bytes(config: Any, tokens: int) -> int:
    """Of keys and values in bfloat16."""
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(tokens * config.num_hidden_layers * config.num_key_value_heads * width * 2 * 2)


def token_bytes(model: Any, context: int) -> float:
    """What one token must read: the cache, and all weights but embeddings and idle experts."""
    config, total, embedding = model.config, 0.0, model.get_input_embeddings()
    is_the_heads = getattr(model.get_output_embeddings(), "_lender", None) is embedding
    for place, module in model.named_modules():
        size = sum(tensor.nbytes for tensor in _own_tensors(module))
        if "experts" in place.split("."):
            total += size * config.num_experts_per_tok / config.num_local_experts
        elif module is not embedding or is_the_heads:
            total += size
    return total + cache_bytes(config, context)
