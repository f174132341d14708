"""ONNX Runtime GenAI's generator, for a process of its own."""

from __future__ import annotations

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.onnx_genai import install

Tokens = NDArray[np.integer[Any]]  # [1, count]


class Model:
    def __init__(self, folder: Path, threads: int) -> None:
        sys.path.insert(0, str(install.packages()))
        self._genai = importlib.import_module("onnxruntime_genai")
        # Its threads spin from token to token, but stop before the next contender is timed.
        session = {"intra_op_num_threads": threads, "session.intra_op.spin_duration_us": "10000"}
        config = self._genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._model = self._genai.Model(config)

    def _generator(self, length: int) -> Any:
        """Greedy, and with room for so many tokens, before which the text cannot end."""
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length + 1)
        return self._genai.Generator(self._model, parameters)

    def logits(self, tokens: Tokens, outputs: int) -> NDArray[np.float32]:
        """Of the last tokens, [1, outputs, vocabulary]. The head gives one row a call."""
        generator, ids, rows = self._generator(tokens.size), tokens[0].astype(np.int32), []
        for part in np.split(ids, range(len(ids) - outputs + 1, len(ids))):
            generator.append_tokens(part)
            rows.append(generator.get_logits().copy())
        return np.concatenate(rows, axis=1)

    def _clock_at_each_token(self, tokens: Tokens, count: int) -> list[float]:
        """At the start, and after each new token."""
        generator = self._generator(tokens.size + count)
        times = [time.perf_counter()]
        generator.append_tokens(tokens[0].astype(np.int32))
        for _ in range(count):
            generator.generate_next_token()
            times.append(time.perf_counter())
        if (made := len(generator.get_sequence(0)) - tokens.size) != count:
            raise RuntimeError(f"ONNX Runtime GenAI made {made} tokens of {count}")
        return times

    def prompt_seconds(self, tokens: Tokens) -> float:
        start, end = self._clock_at_each_token(tokens, 1)
        return end - start

    def step_seconds(self, tokens: Tokens, steps: int) -> float:
        """The mean of greedy steps after the first new token."""
        times = self._clock_at_each_token(tokens, 1 + steps)
        return (times[-1] - times[1]) / steps
