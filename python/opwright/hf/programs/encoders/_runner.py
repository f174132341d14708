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

# Python's share matters only beside few tokens. Queries come in as many shapes as they have
# lengths, and each program keeps its temporaries.
_FEW_TOKENS, _SHAPES_KEPT = 64, 32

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
        if call.is_real is None and rows * count <= _MAX_TOKENS:
            lengths = (count,) * rows
            inputs = Inputs(*_listed(call), None, bias)
            return self._step(inputs, Packing(lengths, lengths)).view(rows, count, -1)

        everything = np.full((rows, count), True)
        is_real = everything if call.is_real is None else call.is_real
        # Heads read the first position, even if it is hidden.
        is_kept = is_real if skips_padding and is_real[:, 0].all() else everything
        listed = _listed(call)
        hidden = torch.zeros(rows * count, encoder.width, dtype=encoder.dtype, device="cpu")
        for part in _parts(is_kept.sum(1)):
            kept, real = is_kept[part], is_real[part]
            places = torch.from_numpy(part.start * count + np.flatnonzero(kept))
            tokens, positions, types = (t if t is None else t[places] for t in listed)
            packing = Packing(tuple(kept.sum(1).tolist()), tuple(real.sum(1).tolist()))
            has_padding = packing.keys != packing.tokens
            keys = torch.from_numpy(np.flatnonzero(real)) if has_padding else None
            inputs = Inputs(tokens, positions, types, keys, bias)
            hidden.index_copy_(0, places, self._step(inputs, packing))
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


def _listed(call: Call) -> tuple[Any, Any, Any]:
    """Its tokens, positions and types as dense lists."""
    types = None if call.types is None else call.types.ravel()
    return call.tokens.flatten(0, 1), call.positions.ravel(), types


def _parts(lengths: NDArray[np.int64]) -> list[slice]:
    """Ranges of rows with about equally many tokens."""
    ends = lengths.cumsum()
    count = -(-ends[-1] // _MAX_TOKENS)
    starts = np.flatnonzero(np.diff((ends - 1) * count // ends[-1])) + 1
    return list(starmap(slice, pairwise([0, *starts.tolist(), len(lengths)])))
