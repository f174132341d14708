"""How far a model's outputs are from those of its float form."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 1 << 21  # how many logits are widened to float32 at a time


class Outputs(NamedTuple):
    """Of one window of text. A model has one of them, or both."""

    logits: Tensor | None = None  # [rows, classes]; log-probabilities serve too
    embedding: Tensor | None = None  # [width]


def divergences(want: Tensor, got: Tensor) -> Tensor:
    """KL(want || got) along the last axis, from log-probabilities. A forbidden token adds 0."""
    return (want.exp() * (want - got).masked_fill(want.isneginf(), 0)).sum(-1)


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1)


def chunks_of(logits: Tensor) -> list[slice]:
    rows = max(_CHUNK // logits.shape[1], 1)
    return [slice(first, first + rows) for first in range(0, len(logits), rows)]


class Distance:
    """Means over all that was added. One that no output has told is None."""

    def __init__(self) -> None:
        self._terms: dict[str, list[float]] = defaultdict(list)

    def add(self, want: Outputs | None, got: Outputs, following: Tensor | None = None) -> None:
        """`following` has the right token for each row of the logits."""
        if got.logits is not None:
            for rows in chunks_of(got.logits):
                theirs = None if want is None or want.logits is None else want.logits[rows]
                self._add_logits(
                    theirs, got.logits[rows], None if following is None else following[rows]
                )
        if want is not None and want.embedding is not None and got.embedding is not None:
            self._note("cosine", torch.cosine_similarity(want.embedding, got.embedding, 0))

    def _add_logits(self, want: Tensor | None, got: Tensor, following: Tensor | None) -> None:
        got = log_probabilities(got)
        if following is not None:
            self._note("loss", -got.gather(1, following[:, None]))
        if want is not None:
            want = log_probabilities(want)
            self._note("kl", divergences(want, got).clamp(min=0))  # rounding may go below
            self._note("top1", want.argmax(-1) == got.argmax(-1))
            if following is not None:
                self._note("float_loss", -want.gather(1, following[:, None]))

    def _note(self, name: str, values: Tensor) -> None:
        self._terms[name] += values.flatten().tolist()

    def _mean(self, name: str) -> float | None:
        return fmean(self._terms[name]) if self._terms[name] else None

    def _perplexity(self, name: str) -> float | None:
        loss = self._mean(name)
        return None if loss is None else math.exp(loss)

    @property
    def kl(self) -> float | None:
        return self._mean("kl")

    @property
    def top1(self) -> float | None:
        return self._mean("top1")

    @property
    def perplexity(self) -> float | None:
        return self._perplexity("loss")

    @property
    def float_perplexity(self) -> float | None:
        return self._perplexity("float_loss")

    @property
    def cosine(self) -> float | None:
        return self._mean("cosine")

    @property
    def least_cosine(self) -> float | None:
        return min(self._terms["cosine"], default=None)

    @property
    def loss(self) -> float:
        """The one figure by which two forms of a model are compared: 1 - cosine, or else KL."""
        return (self.kl or 0.0) if self.cosine is None else 1 - self.cosine
