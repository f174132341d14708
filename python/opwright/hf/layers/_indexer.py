"""DeepSeek-V4's indexer.

Its own `forward` runs as a compressor's does, on a proxy whose scorer only collects q, k and w. The
function that would choose among the scores then calls our op, which makes them too.
"""

from __future__ import annotations

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf.layers._attention_function import is_traced
from opwright.hf.layers._compressor import Compressor, entries_seen
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    Proxy,
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    is_watched,
    names_in,
    results_match,
    with_globals,
)

_SELECT = "select_compression_indices"
_NAMES = {_SELECT, "scorer", "q_b_proj", "num_heads", "compress_rate", "index_topk"}


def best_entries(q: Tensor, k: Tensor, w: Tensor, seen: Tensor, budget: int) -> Tensor:
    """transformers' choice [B, S, min(budget, n)] for tokens that see their first `seen` [B, S]
    entries. Where all of them get all that they see, the entries ascend, and are not scored."""
    choose: Any = partial(opwright.lightning_indexer, cmp_ratio=1)
    q, k, w, last, n = q.detach(), k.detach(), w.detach(), seen - 1, k.shape[1]
    if is_traced() or not (seen > budget).any():
        indices, _ = choose(q, k, w, budget, positions=last, return_value=False)
        ascending: Tensor = indices[:, :, 0, :n]
        return ascending.long()
    # One place more shows whether the last is tied.
    indices, values = (result[:, :, 0] for result in choose(q, k, w, budget + 1, positions=last))
    best: Tensor = indices[..., :budget].long()
    # With few heads many scores are exactly 0, and `torch.topk` has no rule for ties that we could
    # follow. So it chooses for the tokens whose last place is tied.
    is_tied = (values[..., -2] == values[..., -1]) & (seen > budget)
    for b in is_tied.any(1).nonzero()[:, 0]:
        tied = (slice(b, b + 1), is_tied[b])
        entries, scores = choose(q[tied], k[tied[0]], w[tied], n, positions=last[tied])
        in_order = torch.empty_like(scores).scatter_(3, _with_hidden(entries), scores)
        best[tied] = in_order[:, :, 0].topk(budget).indices
    return best


def _with_hidden(entries: Tensor) -> Tensor:
    """In a ranking of all entries, the -1s stand where the hidden ones would."""
    return entries.long().where(entries >= 0, torch.arange(entries.shape[-1], device="cpu"))


class _Scores(NamedTuple):
    """Those of `lightning_indexer`, not yet computed."""

    q: Tensor
    k: Tensor
    w: Tensor


def _score(scorer: Any, q: Tensor, compressed_kv: Tensor, hidden_states: Tensor) -> _Scores:
    dtype = torch.promote_types(q.dtype, compressed_kv.dtype)
    w = scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)
    return _Scores(q.to(dtype), compressed_kv.to(dtype)[:, :, None], w)


def _select(
    theirs: Any, scores: Any, attention_mask: Tensor, budget: int, group_size: int, **kwargs: Any
) -> Any:
    """Replaces transformers' function. Its mask is a running count of each row's real tokens."""
    if not isinstance(scores, _Scores):
        return theirs(scores, attention_mask, budget, group_size, **kwargs)
    seen = entries_seen(attention_mask, scores.q.shape[1], group_size)
    return best_entries(*scores, seen, budget)


def _sample(select: Any, score: Any) -> list[Tensor]:
    """A batch with a past and padding, and budgets below and above the number of entries."""
    scorer = Proxy(None, weights_proj=torch.sin, weights_scaling=0.5, softmax_scale=0.25)
    scores = score(scorer, fixed_randn(2, 9, 8, 5), fixed_randn(2, 7, 5), fixed_randn(2, 9, 8))
    steps = torch.arange(14, device="cpu")
    counts = torch.stack([steps, (steps - 6).clamp(0, 5)])
    return [select(scores, counts, budget, group_size=2).sort().values for budget in (3, 9)]


def _members(original: Any) -> dict[str, Any]:
    namespace = getattr(innermost(original.forward), "__globals__", {})
    theirs, scorer = namespace.get(_SELECT), namespace.get(f"{original.__name__}Scorer")
    ours = partial(_select, theirs)
    choosing = SimpleNamespace(forward=with_globals(original.forward, {_SELECT: ours}))
    members = Compressor.members_for(choosing) | {"_choosing": choosing, "_scorer_class": scorer}
    if (
        not (theirs and scorer and names_in(original.forward) >= _NAMES)
        or inspect.signature(theirs).parameters.keys() != inspect.signature(ours).parameters.keys()
        or not results_match(lambda: _sample(ours, _score), lambda: _sample(theirs, scorer.forward))
    ):
        raise UnrecognisedError("it does not score and choose as we know")
    return members


def _needs_no_queries(module: Any, attention_mask: Tensor) -> bool:
    """Whether every token gets all that it sees, and nothing would miss the calls that we save."""
    if torch_private.is_traced() or torch_private.has_global_forward_hooks():
        return False
    if any(map(is_watched, (*module.q_b_proj.modules(), *module.scorer.modules()))):
        return False
    return not (attention_mask[..., -1] // module.compress_rate > module.index_topk).any()


def _one_head(width: int, tokens: Tensor) -> Tensor:
    return tokens.new_zeros(*tokens.shape[:2], width)


class Indexer(Compressor, kind="indexer"):
    label = "lightning indexer and its KV compressor"
    head_dim: int
    scorer: Any
    _scorer_class: Any
    _choosing: Any  # like the original class, with `_select` in its `forward`

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return Compressor.claims(module) and hasattr(module, "scorer")

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _members(type(module))
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return _members(original)

    def forward(
        self,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        changes: dict[str, Any] = {"_original": self._choosing}
        is_known = type(self.scorer) is self._scorer_class and not is_watched(self.scorer)
        if is_known and can_run(hidden_states) and not is_transformed():
            scorer = self.scorer
            if _needs_no_queries(self, attention_mask):
                scorer = Proxy(scorer, weights_proj=partial(_one_head, 1))
                changes |= {"num_heads": 1, "q_b_proj": partial(_one_head, self.head_dim)}
            changes["scorer"] = partial(_score, scorer)
        proxy: Any = Proxy(self, **changes)
        arguments = hidden_states, q_residual, position_ids, attention_mask
        return Compressor.forward(proxy, *arguments, *args, **kwargs)
