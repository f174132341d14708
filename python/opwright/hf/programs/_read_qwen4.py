"""From the modules that only Qwen4 has to their parts of a `Decoder`."""

from __future__ import annotations

from typing import Any

from torch import nn

from opwright.hf.programs._decoder import GatedResidual, Indexer, Ngrams
from opwright.hf.programs._source import DecoderSource


def _cached_child(source: DecoderSource, owner: Any, name: str, kind: str, index: int) -> Any:
    """One that keeps a state in the cache, which must be in layer `index`."""
    module = source.child(owner, name, kind)
    if source.attribute(module, "layer_idx") != index:
        raise source.refusal(module, "uses the cache of another layer")
    return module


def read_gated_residual(source: DecoderSource, owner: Any, name: str) -> GatedResidual:
    module = source.child(owner, name, "GatedResidual")
    injects = source.has_child(module, "block_inject_weight")
    return GatedResidual(
        norm=source.norm(module, "hc_norm", source.attribute(module, "hidden_size")),
        down=source.projection(module, "input_mix_weight_down"),
        up=source.projection(module, "input_mix_weight_up"),
        inject=source.projection(module, "block_inject_weight") if injects else None,
    )


def read_indexer(source: DecoderSource, attention: Any, index: int) -> Indexer:
    module = _cached_child(source, attention, "indexer", "QSAIndexer", index)
    source.norm(module, "q_layernorm")  # only a choice needs it
    ratio, budget = (source.attribute(module, name) for name in ("compress_ratio", "token_budget"))
    if ratio != source.option("indexer_compress_ratio"):
        raise source.refusal(module, f"pools {ratio} tokens, unlike its config")
    return Indexer(
        projection=source.projection(module, "index_qk_proj"),
        norm=source.norm(module, "k_layernorm"),
        ratio=ratio,
        budget=budget - budget % ratio,
        pairs=source.rotaries[None].pairs,
    )


def read_ngrams(source: DecoderSource, layer: Any, index: int) -> Ngrams:
    module = _cached_child(source, layer, "ple", "PLELayer", index)
    hashing = _cached_child(source, module, "ple_embedding", "NGramEmbedding", index)
    conv, width = source.child(module, "conv1d", nn.Conv1d), source.attribute(module, "hidden_size")
    table, scale = source.table(hashing, "ngram_embedding")
    separator, padding = source.attribute(hashing, "eos_token_id"), source.option("eos_token_id")
    if separator != (padding[0] if isinstance(padding, list) else padding):
        raise source.refusal(hashing, "has another `eos_token_id` than its config")
    if scale != 1:
        raise source.refusal(hashing, "scales its embeddings")
    return Ngrams(
        context=source.attribute(hashing, "context_len"),
        separator=separator,
        multipliers=source.integers(hashing, "layer_multipliers"),
        sizes=source.integers(hashing, "ngram_heads_vocab_sizes"),
        offsets=source.integers(hashing, "ngram_heads_offsets"),
        table=table,
        key=source.projection(module, "key_proj"),
        value=source.projection(module, "value_proj"),
        key_norm=source.norm(module, "norm_key", width),
        query_norm=source.norm(module, "norm_query", width),
        conv_norm=source.norm(module, "norm_conv", width),
        conv_weight=source.floats(conv, "weight").detach()[:, 0],
        conv_bias=source.optional_tensor(conv, "bias"),
        dilation=source.attribute(conv, "dilation")[0],
    )
