from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Self

import torch

import opwright
from opwright.nn._float32 import KeepsFloat32
from opwright.nn._fused import check_plain, refresh_weights
from opwright.nn._state import State


class CompressorState(State):
    """What a `Compressor` remembers between calls. Make one with `Compressor.new_state`.

    Attributes:
        position: The tokens that each sequence has seen.
    """

    position: int

    def __init__(self, cache: torch.Tensor, cmp_ratio: int, coff: int) -> None:
        super().__init__()
        self.position = 0
        self._cache, self._cmp_ratio, self._coff = cache, cmp_ratio, coff
        self._blocks = torch.arange(len(cache), dtype=torch.int32, device=cache.device)
        self._oldest = 0  # the first position that the ring still holds

    def rewind(self, tokens: int) -> None:
        """Forgets the last `tokens` tokens, as after rejected drafts.

        The caller drops the rows past `position // cmp_ratio` that it has collected.
        """
        tokens = operator.index(tokens)
        position = self.position - tokens
        if tokens < 0 or position < 0:
            raise ValueError(f"cannot rewind {tokens} tokens at position {self.position}")
        needed = max(position // self._cmp_ratio - (self._coff - 1), 0) * self._cmp_ratio
        if needed < min(self._oldest, position):
            raise ValueError(
                f"cannot rewind {tokens} tokens; ask `new_state` for more `max_rewind`"
            )
        self.position = position
        self._oldest = min(self._oldest, position)

    def _fits(self, batch_size: int, layer: Compressor) -> bool:
        made_for = len(self._cache), self._cache.shape[2], self._cmp_ratio, self._coff
        return made_for == (
            batch_size,
            2 * layer.coff * layer.head_dim,
            layer.cmp_ratio,
            layer.coff,
        )

    def _advance(self, tokens: int) -> None:
        self.position += tokens
        self._oldest = max(self._oldest, self.position - self._cache.shape[1])


class Compressor(KeepsFloat32):
    """DeepSeek-V4's KV compressor with its epilogue: pooling, RMS norm, then RoPE.

    The parameters have the names of DeepSeek's checkpoints: `wkv.weight`, `wgate.weight`, `ape`
    and `norm.weight`. The model's three uses are (head_dim, cmp_ratio, coff) = (512, 4, 2),
    (128, 4, 2) and (512, 128, 1).

    Args:
        rope_dim: How many of the last channels are rotated.
        rope_theta, yarn_factor, yarn_length: The base of the angles, and YaRN's factor and original
            context length. A factor of 1 is plain RoPE.
        dtype: That of the two projections. `ape` and the norm stay float32.
    """

    _float32 = "ape", "norm"

    def __init__(
        self,
        hidden_size: int,
        head_dim: int,
        cmp_ratio: int = 4,
        coff: int = 1,
        *,
        rope_dim: int = 64,
        eps: float = 1e-6,
        rope_theta: float = 160000.0,
        yarn_factor: float = 16.0,
        yarn_length: int = 65536,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if cmp_ratio < 1 or coff not in (1, 2):
            raise ValueError(f"expected cmp_ratio >= 1 and coff 1 or 2, got {cmp_ratio} and {coff}")
        if rope_dim % 2 or not 0 <= rope_dim <= head_dim:
            raise ValueError(
                f"rope_dim must be even and at most head_dim = {head_dim}, got {rope_dim}"
            )
        self.head_dim, self.cmp_ratio, self.coff = head_dim, cmp_ratio, coff
        width = coff * head_dim
        self.wkv = torch.nn.Linear(hidden_size, width, bias=False, device=device, dtype=dtype)
        self.wgate = torch.nn.Linear(hidden_size, width, bias=False, device=device, dtype=dtype)
        self.ape = torch.nn.Parameter(
            torch.zeros(cmp_ratio, width, device=device, dtype=torch.float32)
        )
        self.norm = torch.nn.RMSNorm(head_dim, eps, device=device, dtype=torch.float32)
        # No buffer, so that it stays float64: in float32 an angle is 0.06 off at position 10^6.
        self._frequencies = _yarn_frequencies(rope_dim, rope_theta, yarn_factor, yarn_length)
        self._move_frequencies()

    def _move_frequencies(self) -> None:
        """A copy at each call would wait for the GPU. Never to meta: no state dict holds them."""
        if not self.ape.is_meta:
            self._frequencies = self._frequencies.to(self.ape.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)._move_frequencies()
        return self

    def reset_parameters(self) -> None:
        """Of `ape`; the projections and the norm have their own."""
        torch.nn.init.zeros_(self.ape)

    def new_state(self, batch_size: int, max_rewind: int = 0) -> CompressorState:
        """An empty state. It can go back `max_rewind` tokens from the furthest that it has been."""
        if max_rewind < 0:
            raise ValueError(f"max_rewind must be at least 0, got {max_rewind}")
        rows = self.coff * self.cmp_ratio + max_rewind
        cache = self.ape.new_zeros(batch_size, rows, 2 * self.ape.shape[1], dtype=torch.float32)
        return CompressorState(cache, self.cmp_ratio, self.coff)

    def forward(self, x: torch.Tensor, state: CompressorState | None = None) -> torch.Tensor:
        """From x [B, S, hidden_size] to [B, rows, head_dim]: a row for each window it completes.

        With a state, `x` continues the sequences that it has seen. No gradient reaches those.
        """
        if x.ndim != 3:
            raise ValueError(f"Compressor: `x` must be [B, S, hidden_size], got {list(x.shape)}")
        if not (state is None or isinstance(state, CompressorState)):
            raise TypeError(
                f"Compressor: `state` must come from new_state, got {type(state).__name__}"
            )
        if state and not state._fits(len(x), self):
            raise ValueError(
                "Compressor: `state` was made for another batch size or shape of layer"
            )
        if (
            state
            and x.is_cuda
            and not torch.compiler.is_compiling()
            and torch.cuda.is_current_stream_capturing()
        ):
            raise RuntimeError(
                "Compressor: a CUDA graph would replay one position of `state` for ever; "
                "record opwright.compressor with a `start_pos` tensor instead"
            )
        check_plain(self, "wkv", torch.nn.Linear)
        check_plain(self, "wgate", torch.nn.Linear)
        refresh_weights(self.wkv, self.wgate, self.norm)
        start = state.position if state else 0
        pooled = opwright.compressor(
            x,
            self.wkv.weight,
            self.wgate.weight,
            state._cache if state else None,
            self.ape.float(),
            self.cmp_ratio,
            state_block_table=state._blocks if state else None,
            start_pos=torch.full((len(x),), start, device=x.device) if state else None,
            coff=self.coff,
            cache_mode=3,
        )
        if state:
            state._advance(x.shape[1])
        first, end = start // self.cmp_ratio, (start + x.shape[1]) // self.cmp_ratio
        positions = torch.arange(first, end, dtype=torch.float64, device=x.device) * self.cmp_ratio
        angles = positions[:, None] * self._frequencies.to(x.device)
        return opwright.rmsnorm_rope(
            pooled[:, : end - first],
            self.norm.weight.float(),
            angles.cos().float(),
            angles.sin().float(),
            1e-6 if self.norm.eps is None else self.norm.eps,
        )

    def extra_repr(self) -> str:
        return f"cmp_ratio={self.cmp_ratio}, coff={self.coff}"


def _yarn_frequencies(dim: int, theta: float, factor: float, length: int) -> torch.Tensor:
    """Pairs that turn over 32 times in `length` keep their frequency, those that turn less than
    once are slowed by `factor`, and those between are blended."""

    def pair_that_turns(times: float) -> float:
        return dim * math.log(length / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(32)), 0)
    high = min(math.ceil(pair_that_turns(1)), dim - 1)
    pairs = torch.arange(dim // 2, dtype=torch.float64, device="cpu")
    slowed = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    frequencies: torch.Tensor = theta ** (-2 * pairs / max(dim, 1)) * (1 - slowed + slowed / factor)
    return frequencies
