"""`generate` on one sequence, streamed and timed, with the cache kept from call to call.

A cache is only ever known by the tokens that it holds. A call uses those that its prompt starts
with, so what it writes does not depend on earlier calls, whatever became of them.
"""

from __future__ import annotations

import copy
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, StoppingCriteria, StoppingCriteriaList

from opwright.hf.checkpoint._pretrained import quiet_logging

# These override the model's generation config. Beams could not be streamed.
_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1}
_WITH_CACHE = {"use_cache": True, "return_dict_in_generate": True}
# What it may not ask for: another cache, other tokens for the prompt, several tokens a step, or a
# search whose code is on the hub.
_TURNED_OFF = (
    "cache_implementation",
    "token_healing",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
)
CHARACTERS_PER_TOKEN = 32  # far more than the mean of any real text


def context_of(config: Any) -> int | None:
    """The most tokens in a sequence, if there is a limit."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:  # XLNet's is -1
        return None
    # Qwen's users turn YaRN on in the config, and leave the number of positions as it was.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return positions
    trained = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(trained * (rope.get("factor") or 1)))


def shared_start(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass
class Written:
    """What one call wrote.

    Attributes:
        times: When it began, and then when each token came.
        read: How many tokens of the prompt it had to read.
        cached: How many it found in the cache.
    """

    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])
    read: int = 0
    cached: int = 0
    is_interrupted: bool = False

    @property
    def prompt_speed(self) -> float | None:
        return self.read / (self.times[1] - self.times[0]) if self.times[1:] else None

    @property
    def speed(self) -> float | None:
        """Tokens a second. The first came with the prompt."""
        steps = len(self.times) - 2
        return steps / (self.times[-1] - self.times[1]) if steps > 0 else None


class _Past(NamedTuple):
    ids: list[int]
    cache: Any


class _Watcher(StoppingCriteria):
    """The streamer of one call, which also stops it after Ctrl-C."""

    def __init__(self, written: Written, on_token: Callable[[int], None]) -> None:
        self._written, self._on_token, self._has_begun = written, on_token, False

    def put(self, ids: Tensor) -> None:
        if self._has_begun:  # the prompt comes first
            self._written.times.append(time.perf_counter())
            self._written.tokens.append(token := int(ids))
            self._on_token(token)
        self._has_begun = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return torch.tensor([self._written.is_interrupted])

    @contextmanager
    def taking_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits for the end of a token, where the cache is whole. While the prompt is read,
        which may take long, and when pressed again, it raises as usual."""

        def interrupt(*_: Any) -> None:
            if self._written.is_interrupted or not self._written.tokens:
                raise KeyboardInterrupt
            self._written.is_interrupted = True

        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not is_usual or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class Writer:
    def __init__(self, model: Any, **settings: Any) -> None:
        """`settings` are keywords of `generate`."""
        off = {name: None for name in _TURNED_OFF if getattr(model.generation_config, name, None)}
        self._model, self._settings = model, _ONE_SEQUENCE | _WITH_CACHE | off | settings
        takes = inspect.signature(model.forward).parameters
        names = [name for name in ("cache", "past_key_values") if name in takes]
        self._cache_name = names[0] if names and not model.config.is_encoder_decoder else None
        config = model.config.get_text_config(decoder=True)
        # Windows and recurrent states have forgotten what they would have to go back to.
        layers = DynamicCache(config=config).layers if self._cache_name else []
        self._can_crop = all(type(layer) is DynamicLayer for layer in layers)
        self._rope_switch = _rope_switch_of(config)
        self._pasts: list[_Past] = []

    def write(
        self, ids: list[int], most: int, on_token: Callable[[int], None], settled: int = 0
    ) -> Written:
        """Continues `ids` by at most `most` tokens. An interrupt ends it, and is not raised.

        Args:
            settled: How many of `ids` the next prompt will start with, even if it does not repeat
                the rest and the answer. A cache that cannot be cropped is copied at that point.
        """
        written = Written()
        watcher = _Watcher(written, on_token)
        try:
            past = self._take_past(ids)
            written.cached = len(past.ids) if past else 0
            written.read = len(ids) - written.cached
            if not self._can_crop and written.cached < settled < len(ids):
                past = self._generate(ids[:settled], past, max_new_tokens=1, do_sample=False)
                past = past if past and self._suits(past, ids) else None
                self._pasts = [copy.deepcopy(past)] if past else []
            watching = {"streamer": watcher, "stopping_criteria": StoppingCriteriaList([watcher])}
            with watcher.taking_interrupts():
                past = self._generate(ids, past, max_new_tokens=most, **watching)
            self._pasts += [past] if past else []
        except KeyboardInterrupt:  # some layers of the cache in use may be ahead, so it is lost
            written.is_interrupted = True
        return written

    def _take_past(self, ids: list[int]) -> _Past | None:
        """The cache with most of `ids`, but not the last, whose logits are needed. Others go."""
        pasts, self._pasts = self._pasts, []
        for past in reversed(pasts):
            count = shared_start(past.ids, ids[:-1])
            if count and self._suits(past, ids) and (self._can_crop or count == len(past.ids)):
                if surplus := len(past.ids) - count:
                    past.cache.crop(-surplus)
                return _Past(ids[:count], past.cache)
        return None

    def _suits(self, past: _Past, ids: list[int]) -> bool:
        return (len(past.ids) > self._rope_switch) == (len(ids) > self._rope_switch)

    def _generate(self, ids: list[int], past: _Past | None, **options: Any) -> _Past | None:
        prompt = torch.tensor([ids])
        options = self._settings | options | {"attention_mask": torch.ones_like(prompt)}
        if past and self._cache_name:
            options[self._cache_name] = past.cache
        with quiet_logging():  # it would remark on the settings that ours override
            output = self._model.generate(input_ids=prompt, **options)
        cache = output.get(self._cache_name)
        left = _Past(output.sequences[0, :-1].tolist(), cache)  # the last token was never read
        return left if type(cache) is DynamicCache and self._suits(left, ids) else None


def _rope_switch_of(config: Any) -> int:
    """LongRoPE rotates all keys differently once a sequence is longer than this. Otherwise 0."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"]) if is_long else 0
