"""`opwright.attention` in place of an attention function of transformers: sdpa, or an eager one.

Such a function takes (module, query, key, value, attention_mask, **keywords), with tensors of
[B, heads, S, .], and returns [B, Sq, H, Dv] and perhaps the softmax's weights.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import opwright
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf.layers import _masks
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._derivatives import is_transformed, twice_differentiable
from opwright.hf.layers._swap import can_run, fixed_randn, names_in, results_match

Keywords = dict[str, Any]

# What changes the scores, in those functions that know it. `s_aux` and `sinks` mean the same.
_TERMS = "position_bias", "s_aux", "sinks", "softcap"
# What the mask has said already, and what is meant for other implementations or other layers.
_IGNORED = (
    *("sliding_window", "position_ids", "cache_position", "seq_idx", "indices", "deterministic"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "max_seqlen"),
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
)
_KNOWN = frozenset((*_TERMS, *_IGNORED, "scaling", "is_causal", "dropout", "output_attentions"))


def _case_of(query: Tensor, key: Tensor, mask: Tensor | None, keywords: Keywords) -> str:
    """Names what a call asks of a function."""
    features = [name for name in _TERMS if keywords.get(name) is not None]
    if query.shape[1] != key.shape[1]:
        features.append("groups")
    return " ".join(features if mask is None else [*features, "mask"])


def _sinks_in(keywords: Keywords) -> Any:
    return keywords.get("sinks") if keywords.get("s_aux") is None else keywords["s_aux"]


def is_traced() -> bool:
    """Whether the call is being recorded, so that it must not depend on a tensor's values."""
    if torch.compiler.is_compiling():
        return True
    return torch_private.is_traced() and get_proxy_mode() is not None  # the second is slow


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or (
        isinstance(tensor, Tensor) and is_traced()
    )
    return is_plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _are_operands(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (
        _is_dense(query) and _is_dense(key) and _is_dense(value) and can_run(query, key, value)
    ):
        return False
    q, k, v = query.shape, key.shape, value.shape
    return (
        (query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled("cpu"))
        and len(q) == len(k) == len(v) == 4
        and query.numel() > 0
        and value.numel() > 0
        and (k[0], k[3]) == (q[0], q[3])
        and (k[0], k[1], k[2]) == (v[0], v[1], v[2])
        and q[1] % k[1] == 0
    )


def _fits_scores(terms: Any, query: Tensor, key: Tensor) -> bool:
    """For a mask or a bias."""
    if not _is_dense(terms) or terms.ndim != 4 or terms.shape[3] != key.shape[2]:
        return False
    sizes = zip(terms.shape[:3], query.shape, strict=False)
    return all(size == full or size == 1 for size, full in sizes)


def _is_factor(number: Any) -> bool:
    """The op takes a scale or softcap of 0 for none."""
    return number is None or (isinstance(number, (int, float)) and 0 < number <= 1e30)


def _is_moderate(bias: Tensor) -> bool:
    low, high = bias.detach().aminmax()
    return -_masks.MAX_BIAS <= low.item() <= high.item() <= _masks.MAX_BIAS


class _StandIn(SimpleNamespace):
    """Has all that a known function reads of its module."""

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # which `hasattr`, and `getattr` with a default, let through


class AttentionFunction:
    """Is called like the model's function, and hands it each call that the op cannot reproduce.

    Attributes:
        cases: Those in which the two have agreed on a few numbers.
    """

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self.theirs = theirs
        self.is_sdpa = theirs is transformers_private.sdpa_attention_forward
        self.reads_sinks = "sinks" in names_in(theirs)  # those of the module, which are `s_aux`
        self.cases = self._try_cases()

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        operands = query, key, value, attention_mask
        if args or not self._takes(module, *operands, keywords):
            return self.theirs(module, *operands, *args, **keywords)
        if keywords.get("is_causal") is None:
            keywords["is_causal"] = bool(getattr(module, "is_causal", True))
        out = self._attend(*operands, keywords)
        if out is None:
            return self.theirs(module, *operands, **keywords)
        if out.requires_grad and not torch.compiler.is_compiling():
            names = [name for name in _TERMS if isinstance(keywords.get(name), Tensor)]

            def theirs(q: Tensor, k: Tensor, v: Tensor, mask: Any, *terms: Tensor) -> Any:
                return self._run_theirs(q, k, v, mask, rest | dict(zip(names, terms, strict=True)))

            rest = {name: keywords[name] for name in keywords.keys() - names}
            out = twice_differentiable(out, theirs, *operands, *(keywords[name] for name in names))
        return out, None

    def _takes(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: Keywords
    ) -> bool:
        """As far as that shows without a look at any tensor's values."""
        is_jit_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_jit_tracing or is_transformed() or not _are_operands(query, key, value):
            return False
        if keywords.get("dropout") or keywords.get("output_attentions"):
            return False
        if any(given is not None and name not in _KNOWN for name, given in keywords.items()):
            return False
        scaling, bias = keywords.get("scaling"), keywords.get("position_bias")
        sinks = _sinks_in(keywords)
        return (
            _case_of(query, key, mask, keywords) in self.cases
            and not amx_is_faster(query.dtype, query.shape[2])
            and _is_factor(scaling)
            and _is_factor(keywords.get("softcap"))
            and (self.is_sdpa or scaling is not None)  # eager functions have different defaults
            and (not self.reads_sinks or getattr(module, "sinks", None) is keywords.get("s_aux"))
            and (sinks is None or (can_run(sinks) and sinks.shape == query.shape[1:2]))
            and (bias is None or (_fits_scores(bias, query, key) and can_run(bias)))
            and (mask is None or _fits_scores(mask, query, key))
            # An eager function would add booleans to the scores.
            and (mask is None or can_run(mask) or (self.is_sdpa and mask.dtype == torch.bool))
        )

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keywords: Keywords
    ) -> Tensor | None:
        """None if the model's function must do it after all."""
        batch, _, queries, _ = query.shape
        bias, sinks, blind = keywords.get("position_bias"), _sinks_in(keywords), 0
        if bias is not None:
            bias = bias.contiguous()  # T5's has its heads last, which is slow to read
            if is_traced() or not _is_moderate(bias):
                return None

        arguments: Keywords = {}
        if mask is None:
            # sdpa is then causal from the first key on: a static cache has unused ones at its end.
            if self.is_sdpa and queries > 1 and keywords["is_causal"]:
                if key.shape[2] < queries:
                    return None
                key, value, arguments = key[:, :, :queries], value[:, :, :queries], {"causal": True}
                bias = None if bias is None else bias[..., :queries]
        elif is_traced():
            if mask.dtype != torch.bool:
                return None
            arguments = {"mask": _masks.last_rows(mask.to(torch.uint8), queries)}
        else:
            reading = _masks.read(mask)
            # A query without a key gets zeros from the op, from sdpa with a boolean mask, and
            # beside a sink. Elsewhere it gets what rounding makes of finfo.min: mostly the mean of
            # all values, with a gradient that differs between functions. A loss sees that at the
            # last position of left padding, so those queries are left to the model.
            gets_zeros = (mask.dtype == torch.bool and bias is None) or sinks is not None
            blind = 0 if gets_zeros and not reading.is_bias else reading.blind
            if blind >= queries:
                return None
            arguments = reading.arguments(batch, queries - blind)
            if reading.is_bias:
                bias = mask if bias is None else bias + mask

        out: Tensor = opwright.attention(
            (query[:, :, blind:] if blind else query).transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            scale=keywords.get("scaling"),
            softcap=keywords.get("softcap"),
            sinks=sinks,
            bias=None if bias is None else _masks.last_rows(bias, queries - blind),
            **arguments,
        )
        if mask is None or not blind:
            return out
        if keywords.get("position_bias") is not None:
            keywords = keywords | {"position_bias": keywords["position_bias"][:, :, :blind]}
        first = self._run_theirs(query[:, :, :blind], key, value, mask[:, :, :blind], keywords)
        return torch.cat([first, out], 1)

    def _run_theirs(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keywords: Keywords
    ) -> Any:
        module = _StandIn(num_key_value_groups=query.shape[1] // key.shape[1], training=True)
        if self.reads_sinks:
            module.sinks = keywords.get("s_aux")
        return self.theirs(module, query, key, value, mask, **keywords)[0]

    def _try_cases(self) -> frozenset[str]:
        """Tries each mix of groups, a mask and the terms that the function mentions."""
        # The last query's scores are so large that a clamp would show.
        query = fixed_randn(2, 4, 3, 6) * torch.tensor([[1], [4], [1e4]], device="cpu")
        key, value = fixed_randn(2, 4, 5, 6), fixed_randn(2, 4, 5, 7)
        samples = {
            "position_bias": fixed_randn(1, 4, 3, 5),
            "s_aux": 3 + fixed_randn(4),
            "sinks": 3 + fixed_randn(4),
            "softcap": 2.5,
        }
        mentioned = {*inspect.signature(self.theirs).parameters, *["s_aux"] * self.reads_sinks}
        choices: list[Any] = [({}, {name: samples[name]}) for name in _TERMS if name in mentioned]
        masks = None, fixed_randn(2, 1, 3, 5)
        cases = set()
        for groups, mask, *terms in itertools.product((2, 4), masks, *choices):
            keywords = dict.fromkeys(_IGNORED, 2) | {
                "scaling": 0.3,
                "dropout": 0.0,
                "is_causal": True,
            }
            keywords |= {name: term[name] for term in terms for name in term}
            call = query, key[:, :groups], value[:, :groups], mask, keywords
            ours, theirs = (functools.partial(f, *call) for f in (self._attend, self._run_theirs))
            if results_match(ours, theirs):
                cases.add(_case_of(query, key[:, :groups], mask, keywords))
        return frozenset(cases)
