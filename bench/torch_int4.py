"""PyTorch's products with 4-bit weights, as peers."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from bench.low_bit_weights import Weights
from bench.memory import copies, copy_count

Product = Callable[[Tensor], Tensor]  # of bfloat16 activations


def _weight_only(w: Weights, cold: bool) -> Product:
    """Its weights are (code - 8) * scale + offset. Other dtypes than bfloat16 take scalar code."""
    codes = torch._convert_weight_to_int4pack_for_cpu(w.codes.int(), 1)
    offset = torch.zeros_like(w.scale) if w.zero is None else (8 - w.zero.int()) * w.scale
    scales = torch.stack([w.scale.T, offset.T], -1).contiguous()
    count = copy_count(codes, cold=cold)
    layers = itertools.cycle(
        zip(copies(codes, cold=cold), [scales.clone() for _ in range(count)], strict=True)
    )

    def product(x: Tensor) -> Tensor:
        codes, scales = next(layers)
        return torch._weight_int4pack_mm_for_cpu(x, codes, w.format.group_size, scales)

    return product


def _dynamic(w: Weights, cold: bool) -> Product:
    sizes = w.format.group_size, *w.shape[::-1]
    packed = torch._dyn_quant_pack_4bit_weight(w.stored_codes(), w.scale, None, *sizes)
    layers = itertools.cycle(copies(packed, cold=cold))
    return lambda x: torch._dyn_quant_matmul_4bit(x.float(), next(layers), *sizes)


def products(w: Weights, *, cold: bool) -> dict[str, Product]:
    """The one with int8 activations has no zeros, and is scalar code without Arm's KleidiAI."""
    found = {"weight only": _weight_only(w, cold)}
    if torch.backends.kleidiai.is_available() and w.zero is None:
        found["dynamic"] = _dynamic(w, cold)
    return found
