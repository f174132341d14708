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

_HONOURED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}
_HONOURED |= {"return_dict", "use_cache"}  # an encoder has no cache, whatever is asked


class Call(NamedTuple):
    tokens: Tensor  # int64 ids [B, S], or embeddings [B, S, width]; dense
    positions: Tensor  # int64 [B, S]
    types: Tensor | None  # int64 [B, S]
    is_real: NDArray[np.bool_] | None  # [B, S], if there is padding. Each row has a real token.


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

        mask, is_real = given.get("attention_mask"), None
        if mask is not None:
            if not is_plain_mask(mask) or mask.shape != shape:
                return None
            flags = mask.clone().numpy()  # `numpy` forbids resizing a tensor, for good
            if np.count_nonzero(flags != 1):
                if not self._is_padding(flags):
                    return None
                is_real = flags == 1

        positions = self._positions(given.get("position_ids"), tokens, may_be_packed=mask is None)
        if positions is None:
            return None
        if (default_types := self._embeddings.default_types) is None:  # it ignores any given
            return Call(tokens, positions, None, is_real)
        types = given.get("token_type_ids")
        types = default_types[0][positions] if types is None else _ids_of(types, shape)
        return None if types is None else Call(tokens, positions, types, is_real)

    def _is_padding(self, flags: NDArray[Any]) -> bool:
        """What a row without a real token gets is an accident of each implementation. A relative
        bias is cut at a row's length, so there the padding must be on the right."""
        if self._has_relative_bias and (flags[:, 1:] > flags[:, :-1]).any():
            return False
        return bool(((flags == 0) | (flags == 1)).all() and flags.any(1).all())

    def _positions(self, given: Any, tokens: Tensor, may_be_packed: bool) -> Tensor | None:
        shape = tokens.shape[0], tokens.shape[1]
        if given is not None:
            positions = _ids_of(given, shape)
            # Without a mask, a position that does not follow the last starts another sequence.
            is_packed = positions is not None and may_be_packed and (positions.diff() != 1).any()
            return None if is_packed else positions
        if (padding_id := self._embeddings.padding_id) is None:
            return _ids_of(self._embeddings.default_positions[:, : shape[1]], shape)
        counts = (tokens != padding_id).numpy() if tokens.ndim == 2 else np.full(shape, True)
        return torch.from_numpy(counts.cumsum(1) * counts + padding_id)


def _ids_of(given: Any, shape: tuple[int, int]) -> Tensor | None:
    """One row may stand for all."""
    if not is_plain(given, 2) or given.dtype not in (torch.int64, torch.int32):
        return None
    ids: Tensor = given.long()
    return ids if ids.shape == shape else ids.expand(shape) if ids.shape == (1, shape[1]) else None
