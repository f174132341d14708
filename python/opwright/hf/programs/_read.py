"""From a base model of transformers to a `Decoder`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from opwright.hf.layers._swap import UnrecognisedError
from opwright.hf.programs._branches import read_attention, read_branches, read_mlp, rotary_module
from opwright.hf.programs._decoder import (
    Attention,
    Block,
    Branch,
    Decoder,
    DeltaNet,
    Embedding,
    Layer,
    Mixer,
    Mlp,
    Projection,
    SharedTransformer,
)
from opwright.hf.programs._families import FAMILIES, BlockNames, Family
from opwright.hf.programs._read_qwen4 import read_gated_residual, read_ngrams
from opwright.hf.programs._source import DecoderSource, family_among
from opwright.nn import GroupEmbedding


def family_of(model: Any) -> Family | None:
    """None unless it is one of the base models that we know."""
    return family_among(FAMILIES, model)


def read_decoder(model: Any) -> Decoder:
    """Copies no weights. An `UnrecognisedError` says what `step` could not reproduce."""
    if (family := family_of(model)) is None:
        raise UnrecognisedError(f"there is no step for {type(model).__name__}")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < family.since:
        raise UnrecognisedError("its step needs transformers {}.{}".format(*family.since))
    source = DecoderSource(model, family)
    stack = source.child(model, family.layers, nn.ModuleList)
    _check_config(source, len(stack))
    embedding = _embedding(source)
    layers = tuple(_layer(source, layer, index) for index, layer in enumerate(stack))
    has_streams = family.blocks[0].gated_residual is not None
    norm = (read_gated_residual if has_streams else DecoderSource.norm)(
        source, model, family.final_norm
    )
    is_residual_wide = family.has_float32_residual and any(
        source.attribute(layer, "residual_in_fp32") for layer in stack
    )
    rotary_module(source)  # even if no layer uses it
    source.check_the_rest()
    # These run as they are, and replace their own buffers.
    dynamic = {rotary.module for rotary in source.rotaries.values() if rotary.is_dynamic}
    return Decoder(
        dtype=source.dtype,
        residual_dtype=torch.float32 if is_residual_wide else source.dtype,
        width=_width(source),
        embedding=embedding,
        rotaries=tuple(source.rotaries.values()),
        log_rates=tuple(source.log_rates),
        layers=layers,
        norm=norm,
        positions_follow_cache=family.positions_follow_cache,
        has_position_axes=family.has_position_axes,
        modules=tuple(module for module in model.modules() if module not in dynamic),
        tensors=tuple(source.tensors),
        attributes=tuple(source.attributes),
    )


def _check_config(source: DecoderSource, layers: int) -> None:
    if not source.option("is_causal", True):
        raise UnrecognisedError("its attention is not causal")
    if source.option("num_hidden_layers") != layers:
        raise UnrecognisedError("its config has another number of layers")
    source.check_unset(source.family.refused)


def _multiplier(source: DecoderSource, module: Any, name: str) -> float:
    return float(source.attribute(module, f"{name}_multiplier"))


def _embedding(source: DecoderSource) -> Embedding:
    model, family = source.model, source.family
    weight, row_scale = source.table(model, family.embedding)
    if family.has_mup:
        row_scale = _multiplier(source, model, "embedding")
    scale = _multiplier(source, model, "embedding") if family.has_multipliers else 1.0
    learned = family.learned_positions
    positions = source.table(model, learned)[0] if learned else None
    return Embedding(weight, row_scale, scale, positions)


def _width(source: DecoderSource) -> int:
    module = source.child(source.model, source.family.embedding)
    width: int = (
        module.embedding_dim if isinstance(module, GroupEmbedding) else module.weight.shape[1]
    )
    return width


def _layer(source: DecoderSource, layer: Any, index: int) -> Layer:
    if source.kind(layer, "DecoderLayer", "Block", "Zamba2HybridLayer") == "Zamba2HybridLayer":
        inner = _layer(source, source.child(layer, "mamba_decoder"), index)
        shared = _shared_transformer(source, layer, index)
        return Layer((replace(inner.blocks[0], shared=shared),), shared.attention, inner.mixer)
    blocks = tuple(_block(source, layer, names, index) for names in source.family.blocks)
    branches = [branch for block in blocks for branch in block.branches]
    attention = next((branch for branch in branches if isinstance(branch, Attention)), None)
    mixer = next((branch for branch in branches if isinstance(branch, Mixer | DeltaNet)), None)
    has_ngrams = mixer is not None and source.has_child(layer, "ple")
    return Layer(
        blocks, attention, mixer, read_ngrams(source, layer, index) if has_ngrams else None
    )


def _block(source: DecoderSource, layer: Any, names: BlockNames, index: int) -> Block:
    branches: list[Branch] = []
    for name in [
        name for name in names.branches if source.has_child(layer, name)
    ] or names.branches:
        branches += read_branches(source, source.child(layer, name), index)
    if source.family.has_mup:
        branches = [_with_mup(source, layer, branch) for branch in branches]
    residual = names.gated_residual
    return Block(
        norm=source.norm(layer, names.norm) if names.norm else None,
        branches=tuple(branches),
        post_norm=source.norm(layer, names.post_norm) if names.post_norm else None,
        scale=_multiplier(source, layer, "residual") if source.family.has_multipliers else 1.0,
        gated_residual=read_gated_residual(source, layer, residual) if residual else None,
    )


# ---- Falcon-H1 ----


def _with_mup(source: DecoderSource, layer: Any, branch: Branch) -> Branch:
    def scaled(projection: Projection, module: Any, name: str) -> Projection:
        return replace(projection, multiplier=_multiplier(source, module, name))

    if isinstance(branch, Attention):
        q, k, v = branch.qkv
        return replace(
            branch,
            input_multiplier=_multiplier(source, layer, "attention_in"),
            qkv=(q, scaled(k, layer.self_attn, "key"), v),
            output=scaled(branch.output, layer, "attn_out"),
        )
    if isinstance(branch, Mixer):
        return replace(
            branch,
            input_multiplier=_multiplier(source, layer.mamba, "ssm_in"),
            multipliers=source.floats(layer.mamba, "mup_vector"),
            output=scaled(branch.output, layer, "ssm_out"),
        )
    assert isinstance(branch, Mlp)
    (gate, up), mlp = branch.first, layer.feed_forward
    first = scaled(gate, mlp, "gate"), up
    return replace(branch, first=first, down=scaled(branch.down, mlp, "down"))


# ---- Zamba2 ----


def _shared_transformer(source: DecoderSource, layer: Any, index: int) -> SharedTransformer:
    def adapted(projection: Projection, module: Any, name: str) -> Projection:
        place = source.attribute(module, "layer_dic").get(index)
        adapters = source.child(module, f"{name}_adapter_list", nn.ModuleList)
        source.pass_over(adapters)  # the others serve other layers
        pair = source.child(adapters, str(place), nn.Sequential)
        adapter = source.projection(pair, "0"), source.projection(pair, "1")
        return replace(projection, adapter=adapter)

    transformer = source.child(layer, "shared_transformer", "AttentionDecoderLayer")
    module = source.child(transformer, "self_attn", "Attention")
    attention = read_attention(source, module, index)
    if source.option("use_shared_attention_adapter"):
        names = zip(attention.qkv, ("linear_q", "linear_k", "linear_v"), strict=True)
        attention = replace(attention, qkv=tuple(adapted(p, module, name) for p, name in names))
    if not source.option("use_mem_rope"):
        attention = replace(attention, rotary=None)
    module = source.child(transformer, "feed_forward", "MLP")
    mlp = read_mlp(source, module)
    return SharedTransformer(
        attention_norm=source.norm(transformer, "input_layernorm"),
        attention=attention,
        mlp_norm=source.norm(transformer, "pre_ff_layernorm"),
        mlp=replace(mlp, first=(adapted(mlp.first[0], module, "gate_up_proj"),)),
        output=source.projection(layer, "linear"),
    )
