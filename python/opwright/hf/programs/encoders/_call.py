"""The arguments of an encoder's `forward`, as far as `step` can honour them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.programs._call import Parameters, is_plain, is_plain_mask, tokens_of
from opwright.hf.programs.encoders._encoder import Encoder

Ids = NDArray[np.int64]

_HONOURED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}
_HONOURED |= {"return_dict", "use_cache"}  # an encoder has no cache, whatever is asked


class Call(NamedTuple):
    tokens: Tensor  # int64 ids [B, S], or embeddings [B, S, width]; dense
    positions: Ids  # [B, S]
    types: Ids | None  # [B, S]
    is_real: NDArray[np.bool_]  # [B, S]: no padding. Each row has such a token.


class Signature:
    """Reads the calls of one encoder."""

    def __init__(self, forward: Any, encoder: Encoder) -> None:
        self._parameters = Parameters(forward)
        self._embeddings, self._dtype = encoder.embeddings, encoder.dtype
        self._is_quantized = encoder.is_quantized
        self._has_relative_bias = encoder.relative_bias is not None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        return self._parameters.bind(args, kwargs, _HONOURED)

    def read(self, given: dict[str, Any]) -> Call | None:
        """None leaves the call to the modules, and so do all its mistakes."""
        row = self._embeddings.width, self._dtype
        tokens = tokens_of(given.get("input_ids"), given.get("inputs_embeds"), *row)
        if tokens is None:
            return None
        shape = tokens.shape[0], tokens.shape[1]
        if not self._is_quantized and amx_is_faster(self._dtype, shape[0] * shape[1]):
            return None

        mask, is_real = given.get("attention_mask"), np.full(shape, True)
        if mask is not None:
            if not is_plain_mask(mask) or mask.shape != shape:
                return None
            flags = _array_of(mask)
            if not (is_real := flags == 1).all() and not self._is_padding(flags, is_real):
                return None

        if given.get("position_ids") is None:
            positions = self._default_positions(tokens)
        else:
            positions = _ids_of(given["position_ids"], shape)
            # Without a mask, a position that does not follow the last starts another sequence.
            if positions is not None and mask is None and (np.diff(positions) != 1).any():
                return None
        if positions is None:
            return None

        types = None
        if self._embeddings.types is not None:  # other models ignore them
            is_given = given.get("token_type_ids") is not None
            types = (
                _ids_of(given["token_type_ids"], shape)
                if is_given
                else self._default_types(positions)
            )
            if types is None:
                return None
        return Call(tokens, positions, types, is_real)

    def _is_padding(self, flags: NDArray[Any], is_real: NDArray[np.bool_]) -> bool:
        """What a row without a real token gets is an accident of each implementation. A relative
        bias is cut at a row's length, so there the padding must be on the right."""
        if self._has_relative_bias and (is_real[:, 1:] > is_real[:, :-1]).any():
            return False
        return bool((is_real | (flags == 0)).all() and is_real.any(1).all())

    def _default_positions(self, tokens: Tensor) -> Ids | None:
        rows, count = tokens.shape[:2]
        if (padding_id := self._embeddings.padding_id) is None:
            return _ids_of(self._embeddings.default_positions[:, :count], (rows, count))
        counts = (
            _array_of(tokens) != padding_id if tokens.ndim == 2 else np.full((rows, count), True)
        )
        positions: Ids = counts.cumsum(1) * counts + padding_id
        return positions

    def _default_types(self, positions: Ids) -> Ids | None:
        assert self._embeddings.default_types is not None
        table = _array_of(self._embeddings.default_types)[0]
        return table[positions] if positions.min() >= 0 and positions.max() < len(table) else None


def _array_of(tensor: Tensor) -> NDArray[Any]:
    return tensor.clone().numpy()  # `numpy` forbids resizing a tensor, for good


def _ids_of(given: Any, shape: tuple[int, int]) -> Ids | None:
    """One row may stand for all."""
    if not is_plain(given, 2) or given.dtype not in (torch.int64, torch.int32):
        return None
    if given.shape not in (shape, (1, shape[1])):
        return None
    return _array_of(given).astype(np.int64).repeat(shape[0] // len(given), 0)
