"""DeepSeek-V4's attention block and single ops beside transformers', at V4-Flash's widths.

The weights and the contents of the caches are seeded random numbers.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_compression_mask, create_sliding_window_causal_mask
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import opwright as opw
from bench.table import Table, verdict
from bench.timing import race, take_turns
from opwright import hf

v4: Any = modeling_deepseek_v4

LAYERS = {"CSA": "compressed_sparse_attention", "HCA": "heavily_compressed_attention"}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
PROMPT, CONTEXT = 512, 8192
ROUNDS = 3
SLOW_SECONDS = 4  # a peer that takes longer runs once


@dataclass(frozen=True)
class Work:
    """`calls` calls of so many tokens each, after `past` earlier ones."""

    past: int
    tokens: int
    calls: int = 1
    target: float | None = None
    trains: bool = False


WORK = {
    f"a prompt of {PROMPT}": Work(0, PROMPT, target=2),
    f"128 more after {CONTEXT:,}": Work(CONTEXT, 128, target=4),
    f"a token after {CONTEXT:,}": Work(
        CONTEXT, 1, calls=8, target=4
    ),  # two complete an entry of CSA
}
TRAINING = Work(0, PROMPT, trains=True)


def _config(layer_type: str = LAYERS["CSA"]) -> Any:
    """The default widths are V4-Flash's."""
    layers = {"num_hidden_layers": 1, "layer_types": [layer_type], "mlp_layer_types": ["moe"]}
    return v4.DeepseekV4Config(**layers, attn_implementation="eager")


def _seeded(module: Any) -> Any:
    """Each product keeps the size of its input."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 2 and "position_bias" not in name:
                parameter.uniform_(-1, 1).mul_((3 / parameter.shape[1]) ** 0.5)
            else:
                parameter.normal_("norm" in name, 0.3)
    return module.eval()


def _cast(block: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does, which keeps norms, sinks and frequencies in float32."""
    for module in block.modules():
        if isinstance(module, torch.nn.Linear):
            module.to(dtype)


@torch.no_grad()
def _error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


# ---- The attention block ----


def _cache_after(config: Any, tokens: int, dtype: torch.dtype) -> Any:
    """As if so many had passed, in whole entries."""
    cache: Any = transformers.DynamicCache(config=config)
    if tokens:
        keys = torch.randn(1, 1, tokens, config.head_dim).to(dtype)
        cache.update(keys, keys, 0)
        ratio = config.compress_rates[config.layer_types[0]]
        coff = 2 if config.layer_types[0] == LAYERS["CSA"] else 1
        streams = {"compressor": config.head_dim, "indexer": config.index_head_dim}
        for name, width in list(streams.items())[:coff]:
            entries = torch.randn(1, tokens // ratio, width).to(dtype)
            tail = torch.randn(1, coff * ratio, 2 * coff * width).to(dtype)
            tail[:, -ratio:] = 0
            counts = torch.arange(tokens + 1)[None]
            cache.update_compressed_states(entries, 0, counts, tokens, ratio, name, tail)
    return cache


def _run(block: Any, work: Work, x: Tensor, cache: Any, results: list[Tensor]) -> float:
    """The seconds of a call. Its masks and angles are the model's work, and do not count."""
    cache, seconds, config = copy.deepcopy(cache), 0.0, block.config
    results.clear()
    for places in torch.arange(work.calls * work.tokens).split(work.tokens):
        piece, positions = x[:, places].requires_grad_(work.trains), work.past + places[None]
        masks = {
            "sliding_attention": create_sliding_window_causal_mask(config, piece, None, cache),
            "compression": create_compression_mask(config, piece, None, cache),
        }
        angles = {"compress": block.compressor.rotary_emb(piece, positions, "compress")}
        start = time.perf_counter()
        with torch.set_grad_enabled(work.trains):
            out = block(piece, angles, positions, masks, cache=cache)[0]
            if work.trains:
                out.backward(x)
        seconds += time.perf_counter() - start
        results.append(piece.grad if piece.grad is not None else out)
    block.zero_grad()
    return seconds / work.calls


def _race_blocks(ours: Any, theirs: Any, work: Work, dtype: torch.dtype) -> list[float]:
    """Both times in ms, and their ratio."""
    x = torch.randn(1, work.calls * work.tokens, ours.config.hidden_size).to(dtype)
    cache = None if work.trains else _cache_after(ours.config, work.past, dtype)
    got: list[Tensor] = []
    want: list[Tensor] = []
    contenders = {
        "ours": partial(_run, ours, work, x, cache, got),
        "theirs": partial(_run, theirs, work, x, cache, want),
    }
    result = take_turns(dict(contenders), 1)
    # A near tie may give a token another entry, and in bfloat16 transformers rounds the scores.
    errors = sorted(map(_error, torch.cat(got, 1)[0], torch.cat(want, 1)[0]))
    usual = errors[len(errors) * 3 // 4]
    assert usual < (1e-4 if dtype == torch.float32 else 0.05), f"they differ by {usual:.2g}"
    assert errors[-1] < 0.3, f"a token differs by {errors[-1]:.2g}"
    if result.seconds("theirs") * work.calls < SLOW_SECONDS:
        result = take_turns(dict(contenders), ROUNDS)
    else:
        result.rounds["ours"] = [contenders["ours"]() for _ in range(ROUNDS)]
    times = [result.seconds(name) * 1e3 for name in contenders]
    return [*times, times[1] / times[0]]


def _blocks() -> Table:
    columns = "layer", "dtype", "work", "Opwright ms", "transformers ms", "ratio", "target"
    table = Table("deepseek-v4-block", "The attention block, seeded weights", *columns)
    for layer, layer_type in LAYERS.items():
        theirs = _seeded(v4.DeepseekV4Attention(_config(layer_type), 0))
        for name, dtype in DTYPES.items():
            _cast(theirs, dtype)
            ours = copy.deepcopy(theirs)
            assert not hf.accelerate(ours).left
            training = {f"training on {PROMPT}": TRAINING} if dtype == torch.float32 else {}
            for label, work in (WORK | training).items():
                *times, ratio = _race_blocks(ours, theirs, work, dtype)
                target = verdict(work.target, ratio >= work.target) if work.target else ""
                table.add(layer, name, label, *times, ratio, target)
    return table


# ---- Single ops ----

# Ours and transformers', and the leaves of their gradients.
Pair = tuple[Callable[[], Any], Callable[[], Any], list[Tensor]]


def _indexer(config: Any, tokens: int) -> Pair:
    """Each gives how often it chose each entry, since their orders may differ."""
    scorer, ratio = (
        _seeded(v4.DeepseekV4IndexerScorer(config)),
        config.compress_rates[LAYERS["CSA"]],
    )
    x, counts = torch.randn(1, tokens, config.hidden_size), torch.arange(CONTEXT + 1)[None]
    q = torch.randn(1, tokens, config.index_n_heads, config.index_head_dim)
    k, topk = torch.randn(1, CONTEXT // ratio, config.index_head_dim), config.index_topk

    def ours() -> Tensor:
        w = scorer.weights_proj(x)
        indices, _ = opw.lightning_indexer(q, k[:, :, None], w, topk, cmp_ratio=ratio)
        return indices.flatten().bincount(minlength=k.shape[1])

    def theirs() -> Any:
        indices = v4.select_compression_indices(scorer(q, k, x), counts, topk, ratio)
        return indices.flatten().bincount(minlength=k.shape[1])

    return ours, theirs, []


def _mhc_pre(config: Any, tokens: int) -> Pair:
    module = _seeded(v4.DeepseekV4HyperConnection(config))
    x = torch.randn(1, tokens, config.hc_mult, config.hidden_size)

    def ours() -> Any:
        h, post, mixing = opw.mhc_pre_sinkhorn(x, module.fn, module.scale, module.base)
        return post, mixing, h

    return ours, partial(module, x), [x, *module.parameters()]


def _mhc_post(config: Any, tokens: int) -> Pair:
    n, width = config.hc_mult, config.hidden_size
    leaves = [torch.randn(1, tokens, *shape) for shape in ((n, width), (n, n), (width,), (n,))]
    x, mixing, y, post = leaves
    return (
        partial(opw.mhc_post, x, mixing, y, post),
        lambda: post.unsqueeze(-1) * y.unsqueeze(-2) + torch.matmul(mixing.transpose(-1, -2), x),
        leaves,
    )


def _output_projection(config: Any, tokens: int) -> Pair:
    groups = config.o_groups
    width = config.num_attention_heads * config.head_dim // groups
    module = _seeded(v4.DeepseekV4GroupedLinear(width, groups * config.o_lora_rank, groups))
    x = torch.randn(1, tokens, groups, width)
    return (
        lambda: opw.block_diagonal_linear(x, module.weight.view(groups, -1, width)),
        partial(module, x),
        [x, module.weight],
    )


OPS = {
    "lightning_indexer": _indexer,
    "mhc_pre_sinkhorn": _mhc_pre,
    "mhc_post": _mhc_post,
    "block_diagonal_linear": _output_projection,
}


def _step(function: Callable[[], Any], leaves: list[Tensor]) -> list[Tensor]:
    with torch.set_grad_enabled(bool(leaves)):
        result = function()
        outs = list(result) if isinstance(result, tuple) else [result]
        return [*outs, *torch.autograd.grad(outs, leaves, outs)] if leaves else outs


def _single_ops() -> Table:
    columns = "op", "tokens", "pass", "Opwright ms", "transformers ms", "ratio"
    table = Table("deepseek-v4-ops", "Single ops in float32, seeded weights", *columns)
    for (name, make), tokens in itertools.product(OPS.items(), (1, PROMPT)):
        ours, theirs, leaves = make(_config(), tokens)
        passes: dict[str, list[Tensor]] = {"forward": []}
        if leaves and tokens > 1:
            passes["forward and backward"] = [leaf.requires_grad_() for leaf in leaves]
        for label, wanted in passes.items():
            steps = {"ours": partial(_step, ours, wanted), "theirs": partial(_step, theirs, wanted)}
            for got, want in zip(steps["ours"](), steps["theirs"](), strict=True):
                assert _error(got, want) < 1e-3
            result = race(dict(steps), seconds=1, fewest_rounds=3)
            times = (result.seconds(key) * 1e3 for key in steps)
            table.add(f"`{name}`", str(tokens), label, *times, result.speedup("ours", "theirs"))
    return table


def compare() -> Iterator[Table]:
    yield _blocks()
    yield _single_ops()
