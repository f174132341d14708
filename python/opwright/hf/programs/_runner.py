"""Running a decoder's `step` on a call: by a program for its shape, or op by op."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright.hf.programs._call import Call
from opwright.hf.programs._decoder import Decoder
from opwright.hf.programs._past import Needs, Past
from opwright.hf.programs._step import step

# A program keeps its temporaries, so few are kept for calls of many tokens.
_SHAPES_KEPT, _LARGE_SHAPES_KEPT, _FEW_TOKENS = 16, 2, 64

# A longer prompt enters its cache in parts, which bounds the temporaries. Without a cache it stays
# whole, since the keys and values of all layers would outweigh the temporaries of one.
_MAX_TOKENS, _MIN_TOKENS_A_ROW = 1024, 16


@dataclass
class _Shape:
    is_known: bool = False
    program: opwright.Program | None = None


class Runner:
    """Threads may share it, each with its own cache.

    With a `trace` it runs op by op, and appends each layer's input to that list.
    """

    def __init__(self, decoder: Decoder, trace: list[Tensor] | None = None) -> None:
        self._trace = trace
        self._decoder = decoder = replace(decoder, modules=(), attributes=())  # see `Guard`
        self._needs = functools.lru_cache(_SHAPES_KEPT)(functools.partial(Needs, decoder))
        self._shapes = functools.lru_cache(_SHAPES_KEPT)(lambda *key: _Shape())
        self._large_shapes = functools.lru_cache(_LARGE_SHAPES_KEPT)(lambda *key: _Shape())

    def run(self, call: Call) -> Tensor | None:
        """The last hidden states, or None if the cache does not suit. After None or an exception,
        the cache is as it was."""
        rows, count = call.tokens.shape[:2]
        past = Past(self._needs(rows), call.cache, call.padding, call.ids)
        try:
            hidden = self._run_in_parts(call, past) if past.open(count, call.length) else None
        except BaseException:
            past.undo()
            raise
        if hidden is None:
            past.undo()
        return hidden

    def _run_in_parts(self, call: Call, past: Past) -> Tensor | None:
        tokens, positions = call.tokens, call.position_ids
        rows, count = tokens.shape[:2]
        if positions is None:
            positions = torch.arange(past.length, past.length + count, device="cpu").expand(
                rows, -1
            )
        extra = self._decoder.position_inputs(positions)  # at once: they may depend on the largest
        parts = -(-count // max(_MAX_TOKENS // rows, _MIN_TOKENS_A_ROW))
        if parts == 1 or call.cache is None:
            return self._step(tokens, extra, past)
        hidden = tokens.new_empty(
            (rows, count, self._decoder.width), dtype=self._decoder.residual_dtype
        )
        for start, stop in pairwise(count * part // parts for part in range(parts + 1)):
            its_extra = [_part_of(tensor, rows, start, stop) for tensor in extra]
            result = self._step(tokens[:, start:stop].contiguous(), its_extra, past)
            if result is None:
                return None
            hidden[:, start:stop] = result
        return hidden

    def _step(self, tokens: Tensor, extra: Sequence[Tensor], past: Past) -> Tensor | None:
        rows, count = tokens.shape[:2]
        if not past.reserve(count):
            return None
        inputs = [tokens, *extra, *past.tensors(count)]

        def step_on(inputs: list[Any]) -> Any:
            states = past.states(iter(inputs[1 + len(extra) :]))
            return step(self._decoder, inputs[0], inputs[1 : 1 + len(extra)], states, self._trace)

        shapes = self._shapes if rows * count <= _FEW_TOKENS else self._large_shapes
        sizes = [tensor.shape for tensor in (tokens, *extra)]
        threads = opwright.get_num_threads(), torch.get_num_threads()
        shape = shapes(threads, past.form(), *sizes)
        is_worth_it = count == 1 or (shape.is_known and rows * count <= _MAX_TOKENS)
        if shape.program is None and is_worth_it and self._trace is None:
            program = opwright.Program()
            program.finish(step_on([program.input(t.shape, t.dtype) for t in inputs]))
            shape.program = program
        shape.is_known = True
        hidden: Tensor = (
            shape.program.run(*inputs, out=past.new_witness()) if shape.program else step_on(inputs)
        )
        past.advance(count)
        return hidden


def _part_of(extra: Tensor, rows: int, start: int, stop: int) -> Tensor:
    """An entry of `position_inputs` is a vector for all tokens, [B, S], or [B * S, ., .]."""
    if extra.ndim == 1:
        return extra
    if extra.ndim == 2:
        return extra[:, start:stop].contiguous()
    return extra.view(rows, -1, *extra.shape[1:])[:, start:stop].flatten(0, 1).contiguous()
