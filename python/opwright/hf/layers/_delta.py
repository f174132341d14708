"""Mixers of the gated delta rule and of Kimi delta attention (KDA). Each runs its own `forward`,
in which the rule and the convolutions are ours."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache, cache_utils

import opwright
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._mixers import CONVOLUTIONS, BaseMixer, Function, Substitute, forward_with
from opwright.hf.layers._swap import can_run, fixed_randn, innermost, names_in, needs_grad

# ---- In place of transformers' functions ----


def _rule(
    theirs: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    if (starts := kwargs.get("sample_starts")) is not None:
        # A decay to zero parts packed samples, and leaves each row one state, as its cache has.
        g = g.masked_fill(starts.view(*starts.shape, *[1] * (g.dim() - 2)), -math.inf)
    if initial_state is not None and torch.is_grad_enabled():
        initial_state = initial_state.clone()  # autograd saves it, and the cache overwrites it
    rule = opwright.chunk_gated_delta_rule if g.dim() == 3 else opwright.chunk_kda
    return rule(
        query,
        key,
        value,
        g,
        beta,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )


def _step(
    theirs: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    tokens, state = (query, key, value, g, beta), initial_state
    l2norm: Any = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    may_overwrite = kwargs.get("overwrites_state") and output_final_state
    if may_overwrite and state is not None and not needs_grad(state, *tokens):
        # The cache then copies the state onto itself, which PyTorch skips.
        return opwright.delta_rule_update(state, *tokens, **l2norm), state
    return _rule(
        theirs, *tokens, initial_state=state, output_final_state=output_final_state, **l2norm
    )


def _sample(rule: Function, decay_axes: tuple[int, ...], key_heads: int) -> Any:
    """Of four value heads. One token's q and k are so small that the eps of their norm matters."""
    sizes = torch.tensor([1, 1e-3, 1], dtype=torch.float32, device="cpu").view(3, 1, 1)
    q, k = fixed_randn(2, 2, 3, key_heads, 5) * sizes
    return rule(
        q,
        k,
        fixed_randn(2, 3, 4, 6),
        g=-fixed_randn(2, 3, 4, *decay_axes).abs(),
        beta=2 * fixed_randn(3, 3, 4)[1:].sigmoid(),
        initial_state=fixed_randn(2, 4, 5, 6),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def _substitute(ours: Function, theirs: Any, decay_axes: tuple[int, ...]) -> Substitute:
    """Tries grouped heads if their function takes them; in older versions the mixer repeats q
    and k instead."""
    grouped = partial(_sample, decay_axes=decay_axes, key_heads=2)
    try:
        grouped(innermost(theirs))
    except Exception:  # unknown code may fail in any way
        return Substitute(ours, partial(_sample, decay_axes=decay_axes, key_heads=4))
    return Substitute(ours, grouped)


# ---- What the mixer sees of a call, and the functions do not ----


def _samples_of(options: dict[str, Any], rows: int, tokens: int) -> Tensor | None:
    """The number of each token's sample, as [rows, tokens], if the call says that it is packed."""
    if (seq_idx := options.get("seq_idx")) is not None:
        if seq_idx.shape != (rows, tokens):
            raise ValueError(f"`seq_idx` must be {[rows, tokens]}, got {list(seq_idx.shape)}")
        return torch.as_tensor(seq_idx)
    for name in ("cu_seq_lens_q", "cu_seqlens"):
        if (edges := options.get(name)) is not None:
            if not torch.compiler.is_compiling():
                _check_edges(name, edges, rows * tokens)
            places = torch.arange(rows * tokens, device=edges.device).view(rows, tokens)
            samples = torch.bucketize(places, edges, right=True)
            return samples - samples[:, :1]
    return None


def _check_edges(name: str, edges: Tensor, tokens: int) -> None:
    given = edges.tolist() if edges.dim() == 1 else []
    if given[:1] != [0] or given[-1] != tokens or given != sorted(given):
        raise ValueError(f"`{name}` must ascend from 0 to the {tokens} tokens, got {edges}")


def _keep_last_sample(history: Tensor, samples: Tensor) -> None:
    """Clears what the convolution's history, [rows, channels, taps], has of earlier samples."""
    taps = history.shape[-1]
    owners = torch.nn.functional.pad(samples, (taps, 0))[:, None, -taps:]
    history.masked_fill_(owners != owners[..., -1:], 0)


def _only_copies_states(cache: Cache, layer: Any) -> bool:
    """Whether the cache has no use for the old state when it gets a new one."""
    copies = cache_utils.LinearAttentionLayer.update_recurrent_state
    return (
        type(cache).update_recurrent_state is Cache.update_recurrent_state
        and getattr(type(layer), "update_recurrent_state", None) is copies
        and not layer.record_past
    )


class _DeltaMixer(BaseMixer):
    class_suffix: ClassVar[str]
    rule_name: ClassVar[str]
    step_name: ClassVar[str]
    decay_axes: ClassVar[tuple[int, ...]]  # of the sample's g, after the heads
    layer_idx: int

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        is_named_so = type(module).__name__.endswith(cls.class_suffix)
        return hasattr(module, "conv1d") and (
            is_named_so or cls.rule_name in names_in(type(module).forward)
        )

    @classmethod
    def forward_for(cls, original: Any) -> Any:
        namespace = getattr(innermost(original.forward), "__globals__", {})
        functions: dict[str, Function] = {cls.rule_name: _rule, cls.step_name: _step}
        substitutes = {
            name: _substitute(ours, namespace.get(name), cls.decay_axes)
            for name, ours in functions.items()
        }
        return forward_with(original, CONVOLUTIONS | substitutes, "delta-rule")

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The mixer passes its keywords on to the functions, so these can tell them more."""
        if not can_run(self.conv1d.weight, hidden_states):
            return self._original.forward(self, hidden_states, *args, **kwargs)
        cache = next((c for c in (*args, *kwargs.values()) if isinstance(c, Cache)), None)
        layer: Any = None if cache is None else cache.layers[self.layer_idx]
        rows, tokens = hidden_states.shape[:2]
        samples = _samples_of(kwargs, rows, tokens) if tokens > 1 else None
        if samples is None and is_transformed():  # their code would let packed samples mix
            return self._original.forward(self, hidden_states, *args, **kwargs)
        kwargs.pop("cu_seqlens", None)  # which some mixers would pass twice
        if samples is None:
            kwargs["overwrites_state"] = cache is not None and _only_copies_states(cache, layer)
            return self._our_forward(hidden_states, *args, **kwargs)
        if getattr(layer, "record_past", False):
            raise ValueError("packed samples cannot go into a cache that records its past")
        # What a cache holds belongs to sample 0, as in the convolution.
        starts = samples.diff(prepend=samples.new_zeros(rows, 1)) != 0
        kwargs |= {"seq_idx": samples, "sample_starts": starts}
        result = self._our_forward(hidden_states, *args, **kwargs)
        if layer is not None:
            _keep_last_sample(layer.conv_states[0], samples)
        return result


class GatedDeltaMixer(_DeltaMixer, kind="gated_delta"):
    label = "gated delta rule and convolution"
    class_suffix = "GatedDeltaNet"
    rule_name, step_name = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    decay_axes = ()


class KdaMixer(_DeltaMixer, kind="kda"):
    label = "Kimi delta attention and convolution"
    class_suffix = "DeltaAttention"
    rule_name, step_name = "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
    decay_axes = (5,)
