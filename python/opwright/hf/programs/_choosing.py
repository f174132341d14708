"""Choosing the next tokens and when to stop, with the results of transformers' own objects.

Between two tokens the weights have emptied the CPU's caches, so each PyTorch call costs tens of
microseconds, and each pass over the vocabulary far more. The commonest objects therefore have
shorter equivalents here. Any other, or a subclass, is simply called.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopPLogitsWarper,
)


def _is_plain(scores: Any) -> bool:
    return type(scores) is Tensor and scores.dtype == torch.float32 and not scores.requires_grad


def _without_eos(processor: Any, is_too_short: bool, scores: Tensor) -> Tensor:
    result = scores.numpy().copy()
    if is_too_short:
        eos = processor.eos_token_id.numpy()
        result[:, eos[(eos >= 0) & (eos < result.shape[1])]] = -np.inf
    return torch.from_numpy(result)


def _top_p(warper: Any, input_ids: Any, scores: Tensor) -> Any:
    """After top-k few tokens are left, and only those need sorting."""
    left = np.flatnonzero((scores.numpy() != -np.inf).any(0))
    is_worth_it = 0 < len(left) < scores.shape[1] // 2
    if not is_worth_it or warper.filter_value != -np.inf:
        return warper(input_ids, scores)
    before = scores.numpy()[:, left]
    after = warper(input_ids, torch.from_numpy(before)).numpy()
    best_dropped = np.where(after == -np.inf, before, -np.inf).max(1, keepdims=True)
    if (np.isfinite(after) & (after == best_dropped)).any():
        # The cut parts equal scores, as it often does in 16 bits. PyTorch's sort is not stable, so
        # which of them stay depends on the whole row.
        return warper(input_ids, scores)
    result = scores.numpy().copy()
    result[:, left] = after
    return torch.from_numpy(result)


def processed(processors: Iterable[Any], input_ids: Tensor, scores: Tensor) -> Tensor:
    length = input_ids.shape[1]
    for processor in processors:
        kind = type(processor) if _is_plain(scores) else None
        if kind is MinLengthLogitsProcessor:
            scores = _without_eos(processor, length < processor.min_length, scores)
        elif kind is MinNewTokensLengthLogitsProcessor:
            new_tokens = length - processor.prompt_length_to_skip
            scores = _without_eos(processor, new_tokens < processor.min_new_tokens, scores)
        elif kind is TopPLogitsWarper:
            scores = _top_p(processor, input_ids, scores)
        else:
            scores = processor(input_ids, scores)
    return scores


def chosen(scores: Tensor, do_sample: bool) -> NDArray[np.int64]:
    """Sampling draws the same random numbers as transformers."""
    if do_sample:
        return torch.multinomial(scores.softmax(-1), 1).numpy()[:, 0]
    tokens: Any = scores.numpy().argmax(-1) if _is_plain(scores) else scores.argmax(-1).numpy()
    return tokens  # type: ignore[no-any-return]


def are_done(criteria: Iterable[Any], input_ids: Tensor, scores: Any) -> NDArray[np.bool_]:
    ids = input_ids.numpy()
    done, length = np.zeros(len(ids), bool), ids.shape[1]
    for criterion in criteria:
        kind = type(criterion)
        if kind is EosTokenCriteria:
            done |= (ids[:, -1:] == criterion.eos_token_id.numpy().ravel()).any(1)
        elif kind is MaxLengthCriteria and length <= (criterion.max_position_embeddings or length):
            done |= length >= criterion.max_length  # past the model's positions, it warns too
        else:
            done |= np.asarray(criterion(input_ids, scores), bool)
    return done
