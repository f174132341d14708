"""The speeds of several forms of a model, taken in turns so that a busy machine slows all."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from opwright.hf._progress import shown
from opwright.hf.chat._writer import Writer
from opwright.hf.evaluation._task import Task

_PROMPT, _STEPS, _ROUNDS = 128, 16, 3  # the best round counts, so the first also warms up


class Speeds(NamedTuple):
    """In tokens a second."""

    prompt: float
    decoding: float | None = None


def speeds_of(models: list[Any], task: Task, progress: bool) -> list[Speeds]:
    window = task.windows(_PROMPT)[0]
    rounds = [
        [_once(model, task, window) for model in models]
        for _ in shown(range(_ROUNDS), "Timing", "round", progress)
    ]
    return [_best(each) for each in zip(*rounds, strict=True)]


def _best(rounds: tuple[Speeds, ...]) -> Speeds:
    prompts, decodings = zip(*rounds, strict=True)
    return Speeds(max(prompts), max(filter(None, decodings), default=None))


def _once(model: Any, task: Task, window: list[int]) -> Speeds:
    if not model.can_generate():
        start = time.perf_counter()
        task.run(model, window)
        return Speeds(len(task.prompt(window)) / (time.perf_counter() - start))
    steps = min(_STEPS, task.window // 2)
    writer = Writer(model, do_sample=False, min_new_tokens=steps, stop_strings=None)
    written = writer.write(task.prompt(window[: task.window - steps - 1]), steps, lambda _: None)
    if written.is_interrupted:
        raise KeyboardInterrupt
    assert written.prompt_speed
    return Speeds(written.prompt_speed, written.speed)
