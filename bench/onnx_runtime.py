"""ONNX Runtime as a W8A8 peer: its fused product on prepacked weights and uint8 activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from bench.int8_problem import Problem
from bench.memory import copy_count

VERSION: str = onnxruntime.__version__


def _model(p: Problem, layers: int) -> bytes:
    """The op takes one scale for A, so the tokens' scales follow it unless there is one token."""
    is_single = len(p.a) == 1
    constants: dict[str, Any] = {
        "zero": np.uint8(128),
        "a_scale": np.float32(p.a_scale[0] if is_single else 1),
        "b_scale": p.b_scale.numpy(),
        "token_scale": p.a_scale[:, None].numpy(),
    }
    b, nodes = p.b.contiguous().numpy(), []
    for i in range(layers):
        constants[f"b{i}"] = np.roll(b, i)  # or equal layers might be merged
        inputs, product = ["a", f"b{i}", "a_scale", "b_scale", "zero"], f"product{i}"
        results = [f"out{i}" if is_single else product]
        nodes += [helper.make_node("MatMulIntegerToFloat", inputs, results, domain="com.microsoft")]
        nodes += [helper.make_node("Mul", [product, "token_scale"], [f"out{i}"])] * (not is_single)
    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, p.a.shape)],
        [helper.make_tensor_value_info(f"out{i}", TensorProto.FLOAT, None) for i in range(layers)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    return model


def contender(p: Problem) -> tuple[Callable[[], object], int, torch.Tensor]:
    """A call, the layers that it runs, and where the first one's float32 result goes."""
    layers = copy_count(p.b, cold=p.is_cold)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Its threads spin from call to call, but stop before the next contender is timed.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session = onnxruntime.InferenceSession(_model(p, layers), options)
    binding = session.io_binding()
    a, outs = (p.a.view(torch.uint8) ^ 128).numpy(), torch.zeros(layers, *p.out.shape)
    binding.bind_cpu_input("a", a)
    for i, out in enumerate(outs):
        binding.bind_output(f"out{i}", "cpu", 0, np.float32, out.shape, out.data_ptr())
    return lambda: (session.run_with_iobinding(binding), a, outs), layers, outs[0]
