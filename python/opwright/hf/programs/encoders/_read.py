"""From a base model of transformers to an `Encoder`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from opwright.hf._patches import is_patched
from opwright.hf.layers._swap import UnrecognisedError
from opwright.hf.programs._source import Source, family_among
from opwright.hf.programs.encoders._encoder import Embeddings, Encoder, Layer
from opwright.hf.programs.encoders._families import FAMILIES, Family

# The classes of a model's own file that lie between the base model and its weights.
_HOLDERS = (
    *("Embeddings", "Encoder", "Transformer", "Layer", "Block"),
    *("Attention", "Intermediate", "Output", "FFN"),
)
# What their `forward` calls besides modules.
_METHODS = (
    "_create_attention_masks",
    "create_position_ids_from_input_ids",
    "create_position_ids_from_inputs_embeds",
    "feed_forward_chunk",
    "ff_chunk",
    "compute_position_bias",
    "relative_position_bucket",
)


def family_of(model: Any) -> Family | None:
    """None unless it is one of the base models that we know."""
    return family_among(FAMILIES, model)


def read_encoder(model: Any) -> Encoder:
    """Copies no weights. An `UnrecognisedError` says what `step` could not reproduce."""
    if (family := family_of(model)) is None:
        raise UnrecognisedError(f"there is no step for {type(model).__name__}")
    source = Source(model, "embeddings.word_embeddings")
    source.check_unset(family.refused)
    _check_methods(source, model)
    embeddings = _embeddings(source, family)
    stack = _holder(source, model, family.stack)
    indices = range(len(source.child(stack, "layer", nn.ModuleList)))
    layers = tuple(_layer(source, family, _holder(source, stack.layer, str(i))) for i in indices)
    if not layers:
        raise UnrecognisedError("it has no layers")
    if family.has_relative_bias:
        source.pass_over(source.child(stack, "relative_attention_bias"))
    pooler = source.child(model, "pooler") if source.has_child(model, "pooler") else None
    if pooler is not None:
        source.pass_over(pooler)
    source.check_the_rest()
    return Encoder(
        dtype=source.dtype,
        is_quantized=not all(map(Tensor.is_floating_point, source.tensors)),
        embeddings=embeddings,
        layers=layers,
        relative_bias=stack.compute_position_bias if family.has_relative_bias else None,
        pooler=pooler,
        modules=tuple(model.modules()),
        attributes=tuple(source.attributes),
    )


def _check_methods(source: Source, module: nn.Module) -> None:
    for name in _METHODS:
        if hasattr(module, name) and is_patched(source.attribute(module, name)):
            raise source.refusal(module, f"has a `{name}` that something has replaced")


def _holder(source: Source, owner: nn.Module, path: str) -> Any:
    for name in filter(None, path.split(".")):
        owner = source.child(owner, name, *_HOLDERS)
        _check_methods(source, owner)
    return owner


def _table(source: Source, owner: nn.Module, name: str) -> Tensor:
    weight, scale = source.table(owner, name)
    if scale != 1:
        raise source.refusal(source.child(owner, name), "scales its rows")
    return weight


def _embeddings(source: Source, family: Family) -> Embeddings:
    model, has_types = source.model, family.has_token_types
    module = _holder(source, model, "embeddings")
    norm = source.layer_norm(module, "LayerNorm")
    is_projected = source.has_child(model, "embeddings_project")
    return Embeddings(
        width=len(norm.weight),
        words=_table(source, module, "word_embeddings"),
        positions=_table(source, module, "position_embeddings"),
        types=_table(source, module, "token_type_embeddings") if has_types else None,
        norm=norm,
        projection=source.projection(model, "embeddings_project") if is_projected else None,
        padding_id=source.attribute(module, "padding_idx") if family.counts_positions else None,
        default_positions=source.integers(module, "position_ids"),
        default_types=source.integers(module, "token_type_ids") if has_types else None,
    )


def _layer(source: Source, family: Family, layer: nn.Module) -> Layer:
    def at(path: str) -> tuple[nn.Module, str]:
        parent, _, name = path.rpartition(".")
        return _holder(source, layer, parent), name

    attention = _holder(source, layer, family.self_attention)
    width = source.attribute(attention, "attention_head_size")
    scale = width**-0.5  # MPNet's attention has code of its own, with neither attribute
    if not family.has_relative_bias:
        scale = source.attribute(attention, "scaling")
        if source.attribute(attention, "is_causal"):
            raise source.refusal(attention, "is causal")
    if not scale > 0:
        raise source.refusal(attention, f"has the scale {scale}")
    query, key, value = (source.projection(attention, name) for name in family.qkv)
    return Layer(
        query=query,
        key=key,
        value=value,
        head_width=width,
        scale=scale,
        attention_output=source.projection(*at(family.attention_output)),
        attention_norm=source.layer_norm(*at(family.attention_norm)),
        up=source.projection(*at(family.up)),
        activation=source.activation(*at(family.activation)),
        down=source.projection(*at(family.down)),
        output_norm=source.layer_norm(*at(family.output_norm)),
    )
