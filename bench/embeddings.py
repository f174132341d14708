"""Sentence embeddings of whole encoders, beside ONNX Runtime's int8."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import opwright
from bench import install, onnx_encoder, onnx_runtime
from bench.table import Table, verdict
from bench.timing import race

Encode = Callable[[Any], Tensor]  # from what a tokenizer gives, to the last hidden states

_MODELS = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
_SCHEMES = {  # `quantize`, `skip_padding`, and the least cosine that is no fault
    "W8A8": ("w8a8", False, 0.99),
    "W8A8, `skip_padding`": ("w8a8", True, 0.99),
    "W4A8": ("w4a8", False, 0.9),
    "float32": (None, False, 0.99999),
}
_QUERY = "How do I train for my first run of 10 km?"
_BATCH = 32
_TARGET = 1.2
_PEER = "ONNX Runtime"


def _inputs(tokenizer: Any) -> dict[str, Any]:
    """sentence-transformers sorts its texts by their characters, and then cuts batches."""
    sentences = [s for story in install.news()[:30] for s in re.split(r"(?<=[.?!]) +", story)]
    by_length = sorted(sentences, key=len)[(len(sentences) - _BATCH) // 2 :]
    texts = {"query": [_QUERY], "mixed": sentences[:_BATCH], "sorted": by_length[:_BATCH]}
    return {name: tokenizer(t, padding=True, return_tensors="pt") for name, t in texts.items()}


def _encoder_of(model: Any) -> Encode:
    return lambda batch: model(**batch).last_hidden_state


def _accelerated(model: Any, quantize: str | None, skip_padding: bool) -> Encode:
    model = copy.deepcopy(model)
    path = opwright.hf.accelerate(model, quantize, skip_padding=skip_padding).path
    if path != "programs":
        raise RuntimeError(f"the model runs as {path}")
    return _encoder_of(model)


def _pooled(encode: Encode, batch: Any) -> Tensor:
    mask: Tensor = batch.attention_mask
    return (encode(batch) * mask[..., None]).sum(1)


def _cosine(encode: Encode, batch: Any, exact: Tensor) -> float:
    return torch.cosine_similarity(_pooled(encode, batch), exact).mean().item()


def _peer(model: Any, batch: Any, exact: Tensor) -> Encode:
    """Its two widths of weights are equally fast, so it gets the more accurate."""
    graph = onnx_encoder.fused(model)
    if not _cosine(onnx_encoder.encoder_of(graph), batch, exact) > 0.99999:
        raise RuntimeError("the ONNX graph is not the model")
    forms = [onnx_encoder.encoder_of(onnx_encoder.quantized(graph, bits=bits)) for bits in (7, 8)]
    return max(forms, key=lambda form: _cosine(form, batch, exact))


def _add_rows(table: Table, name: str) -> None:
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    inputs = _inputs(transformers.AutoTokenizer.from_pretrained(name))
    exact = {kind: _pooled(_encoder_of(model), batch) for kind, batch in inputs.items()}
    peer = _peer(model, inputs["mixed"], exact["mixed"])
    ours = {scheme: _accelerated(model, *options[:2]) for scheme, options in _SCHEMES.items()}
    for kind, batch in inputs.items():
        mask = batch.attention_mask
        schemes = [scheme for scheme in ours if not (mask.all() and _SCHEMES[scheme][1])]
        encoders = {_PEER: peer} | {scheme: ours[scheme] for scheme in schemes}
        cosines = {who: _cosine(encode, batch, exact[kind]) for who, encode in encoders.items()}
        for scheme in schemes:
            if not cosines[scheme] >= _SCHEMES[scheme][2]:
                raise RuntimeError(f"{name} in {scheme} has a cosine of {cosines[scheme]}")
        times = race({who: partial(encode, batch) for who, encode in encoders.items()}, 3, 5)
        padding = f", {1 - mask.float().mean():.0%} padding" * (not mask.all())
        subject = name.partition("/")[2], f"{kind}: {len(mask)} x {mask.shape[1]}{padding}"
        for who in encoders:
            ratio = times.speedup(who, over=_PEER)
            target = verdict(_TARGET, ratio >= _TARGET) if who.startswith("W8A8") else ""
            cells = 1e3 * times.seconds(who), "" if who == _PEER else ratio, target
            table.add(*subject, who, f"{cosines[who]:.4f}", *cells)


def compare(models: Sequence[str] = _MODELS) -> Iterator[Table]:
    table = Table(
        "embeddings",
        f"The last hidden states of an encoder, beside int8 in {_PEER} {onnx_runtime.VERSION}",
        *("model", "input", "runs as", "cosine", "ms", f"to {_PEER}", "target"),
    )
    with torch.inference_mode():
        for name in models:
            _add_rows(table, name)
    yield table
