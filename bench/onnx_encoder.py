"""A BERT model in ONNX Runtime: fused as its transformer optimizer does it, then dynamic int8.

The graph is written from the weights. An export would serve as well, but the optimizer knows only
the patterns of some releases of transformers, and silently leaves others unfused.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from bench.onnx_runtime import session_of

_INPUTS = "input_ids", "token_type_ids", "attention_mask"
_FUSED = "com.microsoft"


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op: str, *inputs: str | torch.Tensor, outputs: int = 1, **options: Any) -> Any:
        """Gives the names of the results."""
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        results = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, results[0], **options))
        return results[0] if outputs == 1 else results

    def _constant(self, tensor: torch.Tensor) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(tensor.detach().numpy(), name))
        return name


def _add_and_norm(graph: _Graph, output: Any, x: str, residual: str) -> Any:
    norm, product = output.LayerNorm, graph.add("MatMul", x, output.dense.weight.T)
    operands = product, residual, norm.weight, norm.bias, output.dense.bias
    return graph.add("SkipLayerNormalization", *operands, domain=_FUSED, epsilon=norm.eps)


def fused(model: Any) -> onnx.ModelProto:
    """From a `BertModel`, to its last hidden states."""
    graph, tables, (ids, types, mask) = _Graph(), model.embeddings, _INPUTS
    rows = tables.word_embeddings, tables.position_embeddings, tables.token_type_embeddings
    norm = tables.LayerNorm
    operands = ids, types, *(table.weight for table in rows), norm.weight, norm.bias, mask
    x, lengths = graph.add(
        "EmbedLayerNormalization", *operands, outputs=2, domain=_FUSED, epsilon=norm.eps
    )
    for layer in model.encoder.layer:
        attention, up = layer.attention.self, layer.intermediate.dense
        qkv = attention.query, attention.key, attention.value
        weight, bias = torch.cat([p.weight for p in qkv]).T, torch.cat([p.bias for p in qkv])
        heads = attention.num_attention_heads
        mixed = graph.add("Attention", x, weight, bias, lengths, domain=_FUSED, num_heads=heads)
        x = _add_and_norm(graph, layer.attention.output, mixed, x)
        inner = graph.add("BiasGelu", graph.add("MatMul", x, up.weight.T), up.bias, domain=_FUSED)
        x = _add_and_norm(graph, layer.output, inner, x)
    inputs = [helper.make_tensor_value_info(n, TensorProto.INT32, ["B", "S"]) for n in _INPUTS]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    return helper.make_model(
        helper.make_graph(graph.nodes, "encoder", inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)],
        ir_version=9,
    )


def quantized(graph: onnx.ModelProto, *, bits: int) -> onnx.ModelProto:
    """With a scale per channel. Without VNNI its sums saturate, unless the weights have 7 bits."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(
            onnx.ModelProto.FromString(graph.SerializeToString()),  # it changes what it gets
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=bits == 7,
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )
        return onnx.load(path)


def encoder_of(graph: onnx.ModelProto) -> Callable[[Mapping[str, torch.Tensor]], torch.Tensor]:
    """From what a tokenizer gives, to the last hidden states."""
    session = session_of(graph)

    def encode(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        feed = {name: batch[name].numpy().astype(np.int32) for name in _INPUTS}
        return torch.from_numpy(session.run(None, feed)[0])

    return encode
