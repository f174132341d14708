"""Running an encoder's `step` on a call: by a program for its shape, or op by op."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import opwright
from opwright.hf.programs.encoders._call import Call
from opwright.hf.programs.encoders._encoder import Encoder
from opwright.hf.programs.encoders._step import Inputs, Packing, step

# Python's share matters only beside few tokens. A program keeps its temporaries, and queries come
# in as many shapes as they have lengths.
_FEW_TOKENS = _SHAPES_KEPT = 64

# A batch runs in parts of whole sequences, so that the temporaries stay in the caches.
_MAX_TOKENS = 1024


@dataclass
class _Shape:
    is_known: bool = False
    program: opwright.Program | None = None


class Runner:
    """Threads may share it."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = replace(encoder, modules=(), attributes=())  # see `Guard`
        self._shapes = functools.lru_cache(_SHAPES_KEPT)(lambda *key: _Shape())

    def run(self, call: Call, skips_padding: bool) -> Tensor:
        """The last hidden states [B, S, width]. Padding that is skipped gets zeros."""
        encoder, (rows, count) = self._encoder, call.positions.shape
        bias = encoder.relative_bias and encoder.relative_bias(call.tokens[:1])
        is_real = call.is_real
        skips_padding &= bool(is_real[:, 0].all())  # heads read the first position, even if hidden
        is_kept = is_real if skips_padding else np.full((rows, count), True)

        parts = [
            self._step(*_packed(call, part, is_kept[part], is_real[part], bias))
            for part in _parts(is_kept.sum(1))
        ]
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts)
        if len(hidden) < rows * count:
            places = torch.from_numpy(np.flatnonzero(is_kept))
            hidden = hidden.new_zeros(rows * count, encoder.width).index_copy_(0, places, hidden)
        return hidden.view(rows, count, -1)

    def _step(self, inputs: Inputs, packing: Packing) -> Tensor:
        program = self._program(inputs, packing) if len(inputs.tokens) <= _FEW_TOKENS else None
        hidden: Tensor = (
            program.run(*(tensor for tensor in inputs if tensor is not None))
            if program
            else step(self._encoder, inputs, packing)
        )
        return hidden

    def _program(self, inputs: Inputs, packing: Packing) -> opwright.Program | None:
        """None the first time that it sees the shape."""
        threads = opwright.get_num_threads(), torch.get_num_threads()
        shape = self._shapes(threads, packing, *(t is None or t.shape for t in inputs))
        if shape.program is None and shape.is_known:
            program = opwright.Program()
            slots = (None if t is None else program.input(t.shape, t.dtype) for t in inputs)
            program.finish(step(self._encoder, Inputs(*slots), packing))
            shape.program = program
        shape.is_known = True
        return shape.program


def _parts(lengths: NDArray[np.int64]) -> list[slice]:
    """Ranges of rows with about equally many tokens."""
    ends = lengths.cumsum()
    if (count := -(-ends[-1] // _MAX_TOKENS)) == 1:
        return [slice(None)]
    starts = np.flatnonzero(np.diff((ends - 1) * count // ends[-1])) + 1
    return list(starmap(slice, pairwise([0, *starts.tolist(), len(lengths)])))


def _packed(
    call: Call, rows: slice, is_kept: NDArray[np.bool_], is_real: NDArray[np.bool_], bias: Any
) -> tuple[Inputs, Packing]:
    packing = Packing(tuple(is_kept.sum(1).tolist()), tuple(is_real.sum(1).tolist()))
    positions, types = (
        None if ids is None else torch.from_numpy(ids[rows][is_kept])
        for ids in (call.positions, call.types)
    )
    tokens = call.tokens[rows].flatten(0, 1)
    if sum(packing.tokens) < len(tokens):
        tokens = tokens[np.flatnonzero(is_kept)]
    has_padding = packing.keys != packing.tokens
    keys = torch.from_numpy(np.flatnonzero(is_real)) if has_padding else None
    return Inputs(tokens, positions, types, keys, bias), packing
