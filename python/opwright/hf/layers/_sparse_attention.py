"""DeepSeek-V4's attention.

transformers joins the window's keys with all compressed entries, and hides most by a dense mask.
Here `sparse_flash_mla` takes both where they lie.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf.layers import _masks
from opwright.hf.layers._attention import Attention, Snapshot
from opwright.hf.layers._attention_function import is_traced
from opwright.hf.layers._compressor import entries_and_choice, entries_seen
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    UnrecognisedError,
    can_run,
    fixed_randn,
    innermost,
    is_watched,
    needs_grad,
    results_match,
)
from opwright.hf.layers._windows import Window

_SLIDING = "sliding_attention"
_PARTS = "q_b_norm", "kv_proj", "sinks", "compressor", "o_a_proj", "rope_layer_type"
_ARGUMENTS = ["hidden_states", "position_embeddings", "position_ids", "attention_mask", "cache"]

Keywords = dict[str, Any]


def _is_eager(config: Any) -> bool:
    return transformers_private.attention_implementation_of(config) in ("eager", None)


# ---- The arithmetic ----


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, is_own: bool = False) -> Tensor:
    """Turns the last channels of x [B, S, heads, D], in place if nobody else holds it."""
    split = x.shape[3] - 2 * cos.shape[2]
    tables = cos.flatten(0, 1), sin.flatten(0, 1)
    if is_own and not x.requires_grad and not torch_private.is_traced():
        last = x.view(-1, *x.shape[2:])[..., split:]
        opwright.rope(last, *tables, interleaved=True, out=last)
        return x
    first, last = x.split([split, x.shape[3] - split], 3)
    turned = opwright.rope(last.flatten(0, 1), *tables, interleaved=True)
    return torch.cat([first, turned.view(last.shape)], 3)


def _attend(
    module: Any,
    window: Keywords,
    x: Tensor,
    position_embeddings: Any,
    position_ids: Tensor,
    masks: Any,
    cache: Any,
    kwargs: Keywords,
) -> Tensor:
    batch, queries, _ = x.shape
    by_heads = batch, queries, -1, module.head_dim
    tables = position_embeddings[module.rope_layer_type]  # which have each angle twice
    cos, sin = (table[..., ::2].expand(batch, queries, -1) for table in tables)

    q_residual = module.q_a_norm(module.q_a_proj(x))
    q = module.q_b_proj(q_residual).view(by_heads)
    gain, eps = q.new_ones(module.head_dim), module.q_b_norm.variance_epsilon
    q = opwright.rmsnorm_rope(q, gain, cos[:, :, None], sin[:, :, None], eps)

    kv = _rotate(module.kv_norm(module.kv_proj(x)).view(by_heads), cos, sin).transpose(1, 2)
    if cache is not None:
        kv = cache.update(kv, kv, module.layer_idx, kwargs=kwargs)[0]
    sliding = masks[_SLIDING]
    if kv.shape[2] != (count := sliding.keys if isinstance(sliding, Window) else sliding.shape[3]):
        raise ValueError(f"the attention mask is for {count} keys, but there are {kv.shape[2]}")
    keys, choice = {"ori_kv": kv.transpose(1, 2)}, {}

    if module.compressor is not None:
        counts = masks["compression"]
        entries, indices = entries_and_choice(
            module.compressor, x, q_residual, position_ids, counts, cache, **kwargs
        )
        keys["cmp_kv"] = entries.transpose(1, 2)
        if indices is None:
            seen = entries_seen(counts, queries, module.compressor.compress_rate)
            choice["cmp_topk_length"] = seen[..., None].expand(batch, -1, -1)
        else:
            choice["cmp_sparse_indices"] = indices[:, :, None]

    # A later call writes into the cache's tensors, which the backward pass would still need.
    must_copy = cache is not None and needs_grad(q, module.sinks, *keys.values())
    keys = {name: rows.to(q.dtype, copy=must_copy) for name, rows in keys.items()}
    arguments: Keywords = keys | choice | window
    out, _ = opwright.sparse_flash_mla(
        q, sinks=module.sinks, softmax_scale=module.scaling, **arguments
    )
    del q
    out = _rotate(out, cos, -sin, is_own=True)
    groups = out.reshape(batch, queries, module.config.o_groups, -1)
    result: Tensor = module.o_b_proj(module.o_a_proj(groups).flatten(2))
    return result


def _window_in(mask: Any, batch: int, queries: int) -> Keywords | None:
    """The op's arguments for a sliding mask; None if it says more than they can."""
    if isinstance(mask, Window):
        return {"ori_sparse_indices": mask.indices}
    if type(mask) is not Tensor or not can_run(mask) or mask.ndim != 4 or is_traced():
        return None
    if mask.shape[:3] not in ((batch, 1, queries), (1, 1, queries)):
        return None
    reading = _masks.read(mask)
    if reading.is_bias or reading.visible is not None:
        return None
    dense = reading.arguments(batch, queries)
    return {
        "ori_win_left": (reading.window or 0) - 1,
        "ori_win_right": 0 if reading.causal else -1,
        "leftpad_ori_kv": dense.get("leftpad_k"),
        "seqused_ori_kv": dense.get("seqused_k"),
    }


# ---- Recognising it ----


def tiny_config(config: Any) -> Any:
    """The width of a head stays, since that of the rotation follows from it."""
    tiny = copy.copy(config)
    vars(tiny).update(
        dict.fromkeys(("hidden_size", "q_lora_rank", "o_lora_rank"), 6),
        **dict.fromkeys(("num_attention_heads", "o_groups", "index_n_heads", "index_topk"), 2),
        sliding_window=3,
        compress_rates=dict.fromkeys(config.compress_rates, 2),
    )
    return tiny


def _try_twin(original: Any, module: Any, attend: Callable[..., Any]) -> Any:
    """Calls a small module of the same kind, on a batch with padding."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        twin = original(tiny_config(module.config), module.layer_idx).float().eval()
        for parameter in twin.parameters():
            parameter.copy_(fixed_randn(*parameter.shape) / parameter.shape[-1] ** 0.5)
        counts = (torch.arange(10) - torch.tensor([[0], [2]])).clamp(min=0)
        keys = torch.arange(9)[:, None, None] - torch.arange(3)
        window = Window(
            torch.stack([keys.clamp(min=-1), keys.where(keys >= 2, -1)]), 9, torch.float
        )
        angles = fixed_randn(2, 9, 1).repeat_interleave(2, 2)
        tables = {twin.rope_layer_type: (angles.cos(), angles.sin())}
        masks = {_SLIDING: window, "compression": counts}
        return attend(twin, fixed_randn(2, 9, 6), tables, counts[:, :-1], masks)


def _with_dense_mask(masks: Any) -> Any:
    if isinstance(masks, dict) and isinstance(masks.get(_SLIDING), Window):
        return masks | {_SLIDING: masks[_SLIDING].mask()}
    return masks


def _check_computes_the_same(module: Any) -> None:
    def ours(twin: Any, *call: Any) -> Any:
        window = {"ori_sparse_indices": call[3][_SLIDING].indices}
        return _attend(twin, window, *call, None, {})  # type: ignore[call-arg]

    def theirs(twin: Any, *call: Any) -> Any:
        return twin.forward(*call[:3], _with_dense_mask(call[3]))[0]

    trial = functools.partial(_try_twin, type(module), module)
    with torch_private.without_global_forward_hooks():
        if not results_match(lambda: trial(ours), lambda: trial(theirs)):
            raise UnrecognisedError("it is no sparse attention that we know")


def _has_known_arguments(original: Any) -> bool:
    """Older releases of transformers have others."""
    parameters = inspect.signature(innermost(original.forward)).parameters
    return list(parameters)[1:] == [*_ARGUMENTS, "kwargs"]


class SparseAttention(Attention, kind="sparse_attention"):
    """The calls that it cannot honour go on as those of any other attention."""

    label = "sparse attention"
    config: Any
    sinks: Tensor
    compressor: Any
    rope_layer_type: str
    attention_dropout: float
    _known_code: Snapshot

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in _PARTS) and _has_known_arguments(type(module))

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        super().recognise(module)
        _check_computes_the_same(module)
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        if not _has_known_arguments(original):
            raise UnrecognisedError("its `forward` is not one that we know")
        return super().members_for(original) | {"_known_code": Snapshot(original)}

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        position_ids: Tensor,
        attention_mask: Any,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        call = hidden_states, position_embeddings, position_ids
        if self._takes(hidden_states, position_embeddings, attention_mask, kwargs):
            window = _window_in(attention_mask[_SLIDING], *hidden_states.shape[:2])
            if window is not None:
                return _attend(self, window, *call, attention_mask, cache, kwargs), None
        if cache is not None:
            kwargs["cache"] = cache
        return super().forward(*call, _with_dense_mask(attention_mask), **kwargs)

    def _takes(self, x: Tensor, position_embeddings: Any, masks: Any, kwargs: Keywords) -> bool:
        if not isinstance(masks, dict) or not isinstance(position_embeddings, dict):
            return False
        tables = position_embeddings[self.rope_layer_type]
        is_jit_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        return (
            can_run(x, self.sinks, *tables)
            and x.numel() > 0
            and not (needs_grad(*tables) or is_transformed() or is_jit_tracing)
            and not (self.training and self.attention_dropout)
            and "past_key_values" not in kwargs
            and (self.compressor is None or masks["compression"].ndim == 2)
            and not self._must_give_weights(kwargs)
            and self._has_its_own_code()
        )

    def _must_give_weights(self, kwargs: Keywords) -> bool:
        """Those of the softmax, which the op never has. A user's hook may read them."""
        return bool(
            kwargs.get("output_attentions", self.config.output_attentions)
        ) or not transformers_private.are_capturing_hooks(torch_private.forward_hooks_of(self))

    def _has_its_own_code(self) -> bool:
        """`_attend` calls neither the norm nor the compressor, so nothing may be around them."""
        norm, compressor = self.q_b_norm, self.compressor
        return (
            _is_eager(self.config)
            and self._known_code.is_current(self._original)
            and type(norm).__name__.endswith("UnweightedRMSNorm")
            and (compressor is None or type(compressor).__name__.endswith("Compressor"))
            and not any(map(is_watched, (norm, compressor, getattr(compressor, "indexer", None))))
        )
