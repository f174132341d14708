"""llama.cpp in a process of its own, which keeps its KV cache and sleeps between calls."""

from __future__ import annotations

import contextlib
import ctypes
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cache import kept
from bench.llama_cpp import install
from bench.processes import Peer, apart

Tokens = NDArray[np.integer[Any]]  # [sequences, count]


class _Handle(ctypes.c_void_p):
    """ctypes would return a plain c_void_p as an int, and pass that on as 32 bits."""


class Context:
    """A model with a KV cache for `capacity` tokens in each sequence."""

    def __init__(
        self, weights: Path, threads: int, flash_attention: bool, sequences: int, capacity: int
    ) -> None:
        c = self._c = ctypes.CDLL(str(install.shim()))
        for function in c.shim_open, c.llama_get_memory, c.llama_get_model, c.llama_model_get_vocab:
            function.restype = _Handle
        for function in c.llama_memory_seq_rm, c.llama_state_save_file, c.llama_state_load_file:
            function.restype = ctypes.c_bool
        c.llama_get_logits.restype = ctypes.POINTER(ctypes.c_float)
        self._handle = c.shim_open(bytes(weights), threads, flash_attention, sequences, capacity)
        if not self._handle:
            raise RuntimeError(f"llama.cpp could not load {weights}")
        vocabulary = c.llama_model_get_vocab(c.llama_get_model(self._handle))
        self._vocabulary_size = c.llama_vocab_n_tokens(vocabulary)
        self._weights, self._flash_attention = weights, flash_attention

    def _feed(self, tokens: Tokens, start: int, outputs: int = 1) -> NDArray[np.float32]:
        """A view of the logits of each sequence's last tokens, [sequences, outputs, vocabulary]."""
        ids = np.ascontiguousarray(tokens, np.int32)
        if status := self._c.shim_feed(self._handle, ids.ctypes, *ids.shape, start, outputs):
            raise RuntimeError(f"llama.cpp failed with status {status}")
        shape = len(ids), outputs, self._vocabulary_size
        return np.ctypeslib.as_array(self._c.llama_get_logits(self._handle), shape)

    def _crop(self, length: int) -> None:
        if not self._c.llama_memory_seq_rm(self._c.llama_get_memory(self._handle), -1, length, -1):
            raise RuntimeError("llama.cpp could not crop its cache")

    def logits(self, tokens: Tokens, outputs: int) -> NDArray[np.float32]:
        self._crop(0)
        return self._feed(tokens, 0, outputs).copy()

    def prompt_seconds(self, tokens: Tokens) -> float:
        self._crop(0)
        start = time.perf_counter()
        self._feed(tokens, 0).argmax(-1)
        return time.perf_counter() - start

    def fill(self, tokens: Tokens) -> None:
        """Puts them into the KV cache. That can take minutes, so it is kept beside the weights."""

        def save(new: Path) -> None:
            self.logits(tokens, 1)
            if not self._c.llama_state_save_file(self._handle, bytes(new), None, none):
                raise RuntimeError(f"llama.cpp could not write {new}")

        none = ctypes.c_size_t(0)
        layout = "flash" if self._flash_attention else "plain"
        name = f"{layout}-{len(tokens)}x{tokens.shape[1]}-{zlib.crc32(tokens.tobytes()):08x}"
        path = kept(self._weights.with_suffix(f".{name}.kv"), save)
        if not self._c.llama_state_load_file(
            self._handle, bytes(path), None, none, ctypes.byref(none)
        ):
            raise RuntimeError(f"llama.cpp could not read {path}")

    def step_seconds(self, tokens: Tokens, steps: int) -> float:
        """The mean of greedy steps after `tokens`, of which all but the last are filled in."""
        length = tokens.shape[1]
        self._crop(length - 1)
        chosen = self._feed(tokens[:, -1:], length - 1).argmax(-1)
        start = time.perf_counter()
        for position in range(length, length + steps):
            chosen = self._feed(chosen, position).argmax(-1)
        return (time.perf_counter() - start) / steps


def started(
    weights: Path, threads: int, flash_attention: bool, sequences: int, capacity: int
) -> contextlib.AbstractContextManager[Peer[Context]]:
    install.shim()  # here, where an interrupted build is cleaned up
    return apart(Context, weights, threads, flash_attention, sequences, capacity)
