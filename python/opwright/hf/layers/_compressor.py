"""DeepSeek-V4's compressors and indexer.

Each runs its own `forward`, which handles masks and the cache, on a proxy for `self` that skips the
two projections. Our fused op then does both the projections and the pooling.

The *tail* is transformers' cache of the tokens that later windows need: [B, coff * r, 2C], with the
projections of the last complete window (if windows overlap) and of the incomplete one, then zeros.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._linear import is_plain
from opwright.hf.layers._swap import (
    Proxy,
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    is_watched,
    names_in,
    needs_grad,
    results_match,
    with_globals,
)


@dataclass
class _Projection:
    """Both projections of x, not yet computed."""

    x: Tensor
    wkv: Tensor
    wgate: Tensor
    keeps_tail: bool

    def of(self, tokens: Tensor) -> Tensor:
        return torch.cat([functional.linear(tokens, w) for w in (self.wkv, self.wgate)], -1)


def _gather(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens[torch.arange(len(tokens))[:, None], index]


def _pool(
    given: _Projection, ape: Tensor, coff: int, tail: Tensor | None, seen: Tensor, used: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Pools the windows that the first `used` [B] tokens complete, after `seen` [B] earlier ones.

    Also returns the new tail. The old one serves as the op's ring buffer, with position 0 in its
    first slot.
    """
    x, ratio, ape = given.x, len(ape), ape.float()
    weights, slots, overlap = (
        (given.wkv, given.wgate),
        torch.arange(coff * ratio),
        (coff - 1) * ratio,
    )
    total = (seen + used)[:, None]
    positions = total // ratio * ratio - overlap + slots
    if tail is None:
        pooled = opwright.compressor(x, *weights, None, ape, ratio, seqused=used, coff=coff)
        if not given.keeps_tail:
            return pooled, None
        tail = given.of(_gather(x, positions.clamp(0, x.shape[1] - 1)))
    else:
        bias = functional.pad(ape, (ape.shape[1], 0)).repeat(coff, 1)
        ring = tail + bias
        if overlap:
            ring[:, :overlap, ape.shape[1] :].masked_fill_(
                (seen < ratio)[:, None, None], -torch.inf
            )
        start = seen % ratio + overlap
        places: Any = {
            "state_block_table": torch.arange(len(x)),
            "start_pos": start,
            "seqused": used,
        }
        pooled = opwright.compressor(
            x, *weights, ring, ape, ratio, **places, coff=coff, cache_mode=3
        )
        rows = (positions - (seen - start)[:, None]) % len(slots)
        tail = (_gather(ring, rows) - bias).to(tail.dtype)
    return pooled, tail.masked_fill(((positions < 0) | (positions >= total))[..., None], 0)


def _compress_kv(
    kv: _Projection,
    gate: None,
    position_bias: Tensor,
    attention_mask: Tensor,
    tail: Tensor | None = None,
    overlap_groups: int = 0,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Replaces transformers' function. Its mask is a running count of each row's real tokens."""
    counts, ratio = attention_mask[:, -kv.x.shape[1] - 1 :].long(), len(position_bias)
    seen, used = counts[:, 0], counts[:, -1] - counts[:, 0]
    if torch.compiler.is_compiling() or (used < kv.x.shape[1]).any():
        kv.x = _gather(kv.x, counts.diff(dim=1).argsort(dim=1, descending=True, stable=True))
    pooled, tail = _pool(kv, position_bias, 1 + overlap_groups, tail, seen, used)
    return pooled, (seen[:, None] // ratio + torch.arange(pooled.shape[1])) * ratio, tail, None


def _sample_compress_kv(compress: Any, is_ours: bool) -> Any:
    """Two calls on a batch with padding. Only whole windows count."""
    x, (wkv, wgate), ape = fixed_randn(2, 12, 6), fixed_randn(2, 8, 6), fixed_randn(4, 8)
    counts = (torch.arange(13, device="cpu") - torch.tensor([[0], [3]], device="cpu")).clamp(min=0)
    results, tail = [], None
    for first, end in (0, 7), (7, 12):
        given = _Projection(x[:, first:end], wkv, wgate, keeps_tail=True)
        pair = (given, None) if is_ours else given.of(given.x).chunk(2, -1)
        pooled, positions, tail, _ = compress(
            *pair, ape, counts[:, : end + 1], tail=tail, overlap_groups=1
        )
        results += [pooled[:, 0], positions, tail]
    return results


def _check_is_known(forward: Any) -> None:
    used = names_in(forward)
    if "store_compression_weights" in used:
        raise UnrecognisedError("its kernel needs transformers 5.26 or newer")
    needed = {"compress_kv", "kv_proj", "gate_proj", "position_bias", "kv_norm"}
    arguments = ["hidden_states", "q_residual", "position_ids", "attention_mask", "cache", "kwargs"]
    if (
        not used >= {*needed, "apply_rotary_pos_emb"}
        or list(inspect.signature(innermost(forward)).parameters)[1:] != arguments
    ):
        raise UnrecognisedError("its `forward` is not one that we know")
    theirs = innermost(forward).__globals__["compress_kv"]
    is_known = (
        inspect.signature(theirs).parameters.keys()
        == inspect.signature(_compress_kv).parameters.keys()
    )
    if not is_known or not results_match(
        lambda: _sample_compress_kv(_compress_kv, True), lambda: _sample_compress_kv(theirs, False)
    ):
        raise UnrecognisedError("its `compress_kv` is not the one that we know")


def _our_forward(original: Any) -> Any:
    _check_is_known(original.forward)
    forward = with_globals(original.forward, {"compress_kv": _compress_kv})

    def run(
        module: Any,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        arguments = hidden_states, q_residual, position_ids, attention_mask, cache
        given = _projection(module, hidden_states, cache)
        if cache is not None:
            layer = cache.layers[module.layer_idx] if module.layer_idx < len(cache.layers) else None
            name = "indexer" if hasattr(module, "scorer") else "compressor"
            has_tail = cache.get_compression_tail(module.layer_idx, name) is not None
            if getattr(layer, "record_past", False) or (has_tail and _needs_grad(module, given)):
                return original.forward(module, *arguments, **kwargs)
        if attention_mask.ndim != 2 or "past_key_values" in kwargs:
            return original.forward(module, *arguments[: 4 + (cache is not None)], **kwargs)
        proxy = Proxy(module, kv_proj=lambda x: given, gate_proj=lambda x: None)
        return forward(proxy, *arguments, **kwargs)

    return run


def _projection(module: Any, x: Tensor, cache: Any) -> _Projection:
    wkv, wgate = module.kv_proj.weight, module.gate_proj.weight
    return _Projection(x.to(wkv.dtype), wkv, wgate, keeps_tail=cache is not None)


def _needs_grad(module: Any, given: _Projection) -> bool:
    """Gradients flow to earlier calls through transformers' cache, but not through our op's."""
    return needs_grad(given.x, given.wkv, given.wgate, module.position_bias)


def _can_fuse(layer: Any) -> bool:
    return is_plain(layer) and layer.bias is None and not is_watched(layer)


def entries_seen(counts: Tensor, queries: int, ratio: int) -> Tensor:
    """[B, queries]: how many entries each of the last tokens sees, from transformers' running
    counts of each row's real tokens. Padding sees none."""
    counts = counts[:, -queries - 1 :]
    return counts[:, 1:] * (counts.diff(dim=1) != 0) // ratio


def entries_and_choice(compressor: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """A compressor's entries [B, 1, n, D], and its indexer's choice [B, S, topk] if it has one.

    Its `forward` sees a choice for no token, so it makes no mask of all tokens times all entries.
    """
    choices = []

    def choose(*given: Any, **named: Any) -> Tensor:
        choices.append(None if compressor.indexer is None else compressor.indexer(*given, **named))
        return torch.empty(0, 0, dtype=torch.long, device="cpu")

    entries, _ = type(compressor).forward(Proxy(compressor, indexer=choose), *args, **kwargs)
    return entries, choices[0]


class Compressor(Replacement, kind="compressor"):
    label = "KV compressor"
    kv_proj: Any
    gate_proj: Any
    _our_forward: Any

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in ("kv_proj", "gate_proj", "position_bias"))

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _our_forward(type(module))
        if not (is_plain(module.kv_proj) and is_plain(module.gate_proj)):
            raise UnrecognisedError("its projections are not plain linear layers")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return {"_our_forward": staticmethod(_our_forward(original))}

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        fuses = _can_fuse(self.kv_proj) and _can_fuse(self.gate_proj)  # adapters may come later
        fuses = fuses and not amx_is_faster(hidden_states.dtype, hidden_states.shape[:2].numel())
        fuses = fuses and not is_transformed()
        if fuses and can_run(hidden_states, self.kv_proj.weight) and hidden_states.shape[1]:
            return self._our_forward(self, hidden_states, *args, **kwargs)
        return self._original.forward(self, hidden_states, *args, **kwargs)
