"""ONNX Runtime as a peer: its fused products on prepacked int8 and low-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bench.int8_problem import Problem
from bench.low_bit_weights import Weights, two_a_byte
from bench.memory import copy_count

VERSION: str = onnxruntime.__version__
ACCURACY_LEVELS = {"float32": 1, "int8": 4}  # MatMulNBits' arithmetic


def session_of(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Its threads spin from call to call, but stop before the next contender is timed.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Layers:
    """A graph of layers, each from the input "a" to a float32 "out0", "out1" and so on."""

    def __init__(
        self, nodes: list[NodeProto], constants: dict[str, Any], count: int, a_type: int
    ) -> None:
        self.count = count
        graph = helper.make_graph(
            nodes,
            "layers",
            [helper.make_tensor_value_info("a", a_type, ["m", "k"])],
            [
                helper.make_tensor_value_info(f"out{i}", TensorProto.FLOAT, None)
                for i in range(count)
            ],
            [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        self._session = session_of(model)

    def on(self, a: NDArray[Any], n: int) -> Callable[[], torch.Tensor]:
        """A call runs all layers, and returns the first one's result."""
        binding, outs = self._session.io_binding(), torch.zeros(self.count, len(a), n)
        binding.bind_cpu_input("a", a)
        for i, out in enumerate(outs):
            binding.bind_output(f"out{i}", "cpu", 0, np.float32, out.shape, out.data_ptr())
        held = outs[0], a  # the binding has only their addresses

        def call() -> torch.Tensor:
            self._session.run_with_iobinding(binding)
            return held[0]

        return call


def of_int8(p: Problem) -> tuple[Callable[[], torch.Tensor], int]:
    """A call on uint8 activations, and the layers that it runs.

    The op takes one scale for A, so the tokens' scales follow it unless there is one token.
    """
    count, is_single = copy_count(p.b, cold=p.is_cold), len(p.a) == 1
    constants: dict[str, Any] = {
        "zero": np.uint8(128),
        "a_scale": np.float32(p.a_scale[0] if is_single else 1),
        "b_scale": p.b_scale.numpy(),
        "token_scale": p.a_scale[:, None].numpy(),
    }
    b, nodes = p.b.contiguous().numpy(), []
    for i in range(count):
        constants[f"b{i}"] = np.roll(b, i)  # or equal layers might be merged
        inputs, product = ["a", f"b{i}", "a_scale", "b_scale", "zero"], f"product{i}"
        results = [f"out{i}" if is_single else product]
        nodes += [helper.make_node("MatMulIntegerToFloat", inputs, results, domain="com.microsoft")]
        nodes += [helper.make_node("Mul", [product, "token_scale"], [f"out{i}"])] * (not is_single)
    layers = Layers(nodes, constants, count, TensorProto.UINT8)
    return layers.on((p.a.view(torch.uint8) ^ 128).numpy(), p.b.shape[1]), count


def of_low_bit(w: Weights, accuracy_level: int, *, cold: bool) -> Layers:
    """MatMulNBits on float32 activations, which is the one dtype that it is tuned for on x86."""
    (n, k), bits, size = w.shape, w.format.bits, w.format.group_size
    tensors = {"codes": w.stored_codes().view(n, k // size, -1), "scale": w.scale.float()}
    if w.zero is not None:
        tensors["zero"] = two_a_byte(w.zero) if bits == 4 else w.zero
    sizes = {"N": n, "K": k, "bits": bits, "block_size": size, "accuracy_level": accuracy_level}
    count, constants, nodes = copy_count(w.packed, cold=cold), dict[str, Any](), []
    for i in range(count):
        own = {f"{name}{i}": np.roll(t.numpy(), i) for name, t in tensors.items()}  # as above
        constants |= own
        node = helper.make_node("MatMulNBits", ["a", *own], [f"out{i}"], domain="com.microsoft")
        node.attribute.extend(helper.make_attribute(*item) for item in sizes.items())
        nodes.append(node)
    return Layers(nodes, constants, count, TensorProto.FLOAT)
