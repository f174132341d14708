"""bwd_dadt_cumsum_fused."""

from __future__ import annotations

import functools
import random

import torch
from torch import Tensor
from torch.nn.functional import pad

import opwright
from bench.cuda.case import Case, Inputs

_SEQUENCES = 16


def _scan_chunks(falling: Tensor, rising: Tensor) -> Tensor:
    return falling.flip(-1).cumsum(-1).flip(-1) + pad(rising[..., :-1], (1, 0)).cumsum(-1)


def _terms(tensors: Inputs) -> list[Tensor]:
    return [tensors[i].float() * tensors[i + 2].float().exp() for i in range(2)]


def _peer(chunk: int, *tensors: Tensor) -> Tensor:
    return _scan_chunks(*(t.unflatten(-1, (-1, chunk)) for t in _terms(tensors))).flatten(-2)


def _packed_peer(chunk: int, *tensors: Tensor) -> Tensor:
    """Spreads the tokens out so that each sequence starts a chunk."""
    *rows, length = tensors[0].shape
    edges, tokens = tensors[4], torch.arange(length, device="cuda")
    gaps = pad((-edges.diff() % chunk).cumsum(0), (1, 0))
    places = tokens + gaps[torch.searchsorted(edges, tokens, right=True) - 1]
    room = (length // chunk + edges.numel()) * chunk
    spread = (t.new_zeros(*rows, room).index_copy_(-1, places, t) for t in _terms(tensors))
    return _scan_chunks(*(t.unflatten(-1, (-1, chunk)) for t in spread)).flatten(-2)[..., places]


def _cumsum(
    b: int, heads: int, length: int, chunk: int, dtype: torch.dtype = torch.float32
) -> Case:
    """A batch of 1 is packed."""

    def make() -> Inputs:
        sizes = b, heads, length
        tensors = [torch.randn(sizes, device="cuda", dtype=dtype) * s for s in (1, 1, 0.1, 0.1)]
        if b == 1:
            cuts = sorted(random.Random(0).sample(range(length), _SEQUENCES - 1))
            tensors.append(torch.tensor([0, *cuts, length], dtype=torch.int32, device="cuda"))
        return tuple(tensors)

    def ours(*tensors: Tensor) -> object:
        edges = tensors[4] if b == 1 else None
        return opwright.bwd_dadt_cumsum_fused(
            tensors[0], tensors[1], tensors[2], tensors[3], chunk_size=chunk, cu_seqlens=edges
        )

    kind = str(dtype).removeprefix("torch.") + ", packed" * (b == 1)
    shape = f"{b}x{heads}x{length} {kind}, chunks of {chunk}"
    peer = functools.partial(_packed_peer if b == 1 else _peer, chunk)
    return Case("bwd_dadt_cumsum_fused", shape, make, ours, peer, tolerance=1e-5)


CASES = (
    _cumsum(16, 32, 2048, 16),
    *(_cumsum(32, 128, 8192, chunk) for chunk in (16, 64, 256)),
    _cumsum(32, 128, 8192, 64, torch.bfloat16),
    *(_cumsum(1, 128, 262_001, chunk) for chunk in (16, 256)),
)
