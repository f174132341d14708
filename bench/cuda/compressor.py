"""DeepSeek-V4's three compressors: a prompt, a training step and a decoding step.

The two weights are the halves of one matrix, so that the peer needs a single product. It rounds
that product to bf16, as the model's own code does; ours stays in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

import opwright as opw
from bench.cuda.case import Case, Inputs

# D, cmp_ratio and coff.
_SCENARIOS = {"C4A": (512, 4, 2), "C4Li": (128, 4, 2), "C128A": (512, 128, 1)}
_HIDDEN, _TOKENS, _SEQUENCES = 4096, 4096, 16

_Function = Callable[..., Tensor | Inputs]


def _random(*shape: int, scale: float = 1, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def _operands(batch: int, length: int, width: int, ratio: int, coff: int) -> Inputs:
    weights = _random(2 * coff * width, _HIDDEN, scale=_HIDDEN**-0.5)
    return _random(batch, length, _HIDDEN), weights, _random(ratio, coff * width, dtype=torch.float)


def _pool(values: list[Tensor], gates: list[Tensor]) -> Tensor:
    """One softmax over axis -2 of all parts. Without a `cat`, it compiles into one kernel."""
    largest = reduce(torch.maximum, [gate.detach().amax(-2, keepdim=True) for gate in gates])
    weights = [(gate - largest).exp() for gate in gates]
    weighted = [weight * value for weight, value in zip(weights, values, strict=True)]
    return reduce(torch.add, weighted).sum(-2) / reduce(torch.add, weights).sum(-2)


# ---- Whole sequences ----


def _prompt(x: Tensor, weights: Tensor, ape: Tensor, *, coff: int) -> Tensor:
    wkv, wgate = weights.chunk(2)
    return opw.compressor(x, wkv, wgate, None, ape, len(ape), coff=coff)


def _prompt_in_torch(x: Tensor, weights: Tensor, ape: Tensor, *, coff: int) -> Tensor:
    def parts(windows: Tensor, missing: float) -> list[Tensor]:
        *ahead, own = windows.chunk(coff, -1)
        return [functional.pad(it[:, :-1], (0, 0, 0, 0, 1, 0), value=missing) for it in ahead] + [
            own
        ]

    value, gate = functional.linear(x, weights).unflatten(1, (-1, len(ape))).float().chunk(2, -1)
    return _pool(parts(value, 0), parts(gate + ape, -torch.inf)).to(x.dtype)


def _training_inputs(width: int, ratio: int, coff: int) -> Inputs:
    return *_operands(1, _TOKENS, width, ratio, coff), _random(1, _TOKENS // ratio, width)


def _train(x: Tensor, weights: Tensor, ape: Tensor, grad: Tensor, *, coff: int) -> Inputs:
    wkv, wgate = weights.chunk(2)
    out, *saved = opw.compressor(x, wkv, wgate, None, ape, len(ape), coff=coff, return_saved=True)
    return out, *opw.compressor_grad(x, wkv, wgate, grad, *saved, cmp_ratio=len(ape), coff=coff)


def _train_in_torch(x: Tensor, weights: Tensor, ape: Tensor, grad: Tensor, *, coff: int) -> Inputs:
    out, pull_back, *_ = torch.func.vjp(partial(_prompt_in_torch, coff=coff), x, weights, ape)
    d_x, d_weights, d_ape = pull_back(grad)
    return out, d_x, *d_weights.chunk(2), d_ape


# ---- One token of each sequence, with a ring that holds one window ----


def _decoding_inputs(width: int, ratio: int, coff: int) -> Inputs:
    cache = _random(_SEQUENCES, coff * ratio, 2 * coff * width, dtype=torch.float)
    blocks = torch.randperm(_SEQUENCES, device="cuda")
    return *_operands(_SEQUENCES, 1, width, ratio, coff), cache, blocks, blocks + 1023


def _decode(x: Tensor, weights: Tensor, ape: Tensor, *state: Tensor, coff: int) -> Tensor:
    (wkv, wgate), (cache, blocks, position) = weights.chunk(2), state
    return opw.compressor(
        x, wkv, wgate, cache, ape, len(ape),
        state_block_table=blocks, start_pos=position, coff=coff, cache_mode=3,
    )  # fmt: skip


def _decode_in_torch(x: Tensor, weights: Tensor, ape: Tensor, *state: Tensor, coff: int) -> Tensor:
    (cache, blocks, position), ratio = state, len(ape)
    bias = functional.pad(ape[position % ratio], (ape.shape[1], 0))
    cache[blocks, position % (coff * ratio)] = functional.linear(x[:, 0], weights) + bias
    windows = cache.unflatten(1, (coff, ratio)).unflatten(-1, (2, coff, -1))
    parts = [windows[blocks, (position // ratio + 1 + h) % coff, :, :, h] for h in range(coff)]
    pooled = _pool([part[:, :, 0] for part in parts], [part[:, :, 1] for part in parts])
    return torch.where((position % ratio == ratio - 1)[:, None], pooled, 0)[:, None].to(x.dtype)


def _cases(name: str, width: int, ratio: int, coff: int) -> list[Case]:
    prompt, step = f"{name}, {_TOKENS} tokens", f"{name}, decoding {_SEQUENCES}"
    kinds: list[tuple[str, str, Callable[..., Inputs], _Function, _Function, int]] = [
        ("compressor", prompt, partial(_operands, 1, _TOKENS), _prompt, _prompt_in_torch, _TOKENS),
        ("compressor + _grad", prompt, _training_inputs, _train, _train_in_torch, 3 * _TOKENS),
        ("compressor", step, _decoding_inputs, _decode, _decode_in_torch, _SEQUENCES),
    ]
    return [
        Case(
            op,
            shape,
            partial(make, width, ratio, coff),
            partial(ours, coff=coff),
            partial(peer, coff=coff),
            tolerance=0.03,
            operations=4 * rows * _HIDDEN * coff * width,
        )
        for op, shape, make, ours, peer, rows in kinds
    ]


CASES = [case for name, sizes in _SCENARIOS.items() for case in _cases(name, *sizes)]
