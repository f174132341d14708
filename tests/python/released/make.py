"""Writes the files beside it, which stand for what users stored with release ebe124b.

They are never made again with newer code. With that commit installed (`make package` there):

    PYTHONPATH=<that checkout>/build/site python tests/python/released/make.py

They were made with torch 2.16 and transformers 5.27. The .pt files hold only plain values.
"""

import copy
import lzma
from pathlib import Path

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from opwright import hf, nn
from opwright._cli import main

HERE = Path(__file__).parent

_SMALL = {"d_model": 8, "d_state": 8, "headdim": 8}
_ROUTED = {"hidden_size": 8, "intermediate_size": 6, "num_experts": 4}
LAYERS = {
    "prelu": ("PReLU", {"num_parameters": 8, "data_format": "NHWC"}),
    "quant_linear": ("QuantLinear", {"in_features": 200, "out_features": 5}),
    "quant_linear_without_bias": (
        "QuantLinear",
        {"in_features": 8, "out_features": 19, "bias": False},
    ),
    "moe": ("MoE", _ROUTED),
    "moe_top_1": ("MoE", _ROUTED | {"top_k": 1, "normalize": True}),
    "moe_with_capacity": (
        "MoE",
        _ROUTED | {"capacity_factor": 0.75, "scoring": "sigmoid", "selection_bias": True},
    ),
    "moe_in_bfloat16": ("MoE", _ROUTED | {"selection_bias": True}),
    "mamba2": ("Mamba2", _SMALL),
    "mamba2_in_bfloat16": ("Mamba2", _SMALL),
    "mamba3": ("Mamba3", _SMALL | {"is_outproj_norm": True}),
    "mamba3_mimo": ("Mamba3", _SMALL | {"is_mimo": True, "mimo_rank": 2}),
    "compressor": ("Compressor", {"hidden_size": 8, "head_dim": 8, "coff": 2, "rope_dim": 4}),
}

_COMMON = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# Each token goes to both experts, so that no rounding can change a route.
_BOTH = {"num_local_experts": 2, "num_experts_per_tok": 2}
QUANTIZED = {"llama": {}, "gpt2": {"n_inner": 24}, "mixtral": _BOTH}
QUANTIZED["gpt_oss"] = _BOTH | {"head_dim": 8}
ACCELERATED = {
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "deepseek_v4": {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"head_dim": 8, "q_lora_rank": 8, "partial_rotary_factor": 0.5, "sliding_window": 4}
    | {"o_groups": 1, "o_lora_rank": 8, "hc_mult": 2, "mlp_layer_types": ["moe"]}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 8}
    | {"layer_types": ["compressed_sparse_attention"]},
}

DUMPS = {
    "quant_linear.safetensors": ["quant_linear", "x=[3,200]", "b=[200,5]", "--dtype", "bf16"],
    "quant_matmul.npz": ["quant_matmul", "3", "5", "200"],
    "prelu/": ["prelu", "x=[2,3,5]"],
}


def _save(value, name):
    with lzma.open(HERE / f"{name}.xz", "wb") as file:
        torch.save(value, file)


def _stir(module, by):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * by)
    return module


def _layer(name):
    kind, arguments = LAYERS[name]
    if kind == "QuantLinear":
        return nn.QuantLinear.from_float(torch.nn.Linear(**arguments))
    layer = _stir(getattr(nn, kind)(**arguments), 0.2)
    return layer.bfloat16() if name.endswith("bfloat16") else layer


def write_layers():
    pickles, expected = {}, {}
    for name, (kind, arguments) in LAYERS.items():
        layer, state = _layer(name), None
        dtype = torch.bfloat16 if name.endswith("bfloat16") else torch.float32
        x = torch.randn(2, 13, arguments.get("in_features", 8)).to(dtype)
        values = {"class": kind, "arguments": arguments, "x": x, "out": layer(x).detach()}
        if kind == "QuantLinear":
            weight = layer.weight * layer.weight_scale
            values["out"] = torch.nn.functional.linear(x, weight, layer.bias).detach()
        if hasattr(layer, "new_state"):
            state = layer.new_state(2, **({"max_rewind": 2} if kind == "Compressor" else {}))
            with torch.no_grad():
                layer(x[:, :7], state)
                values["continued"] = layer(x[:, 7:], copy.deepcopy(state))
        pickles[name], expected[name] = (layer, state), values | {"state_dict": layer.state_dict()}
    _save(pickles, "layers.pickle")
    _save(expected, "layers.pt")


def _model(kind, changes):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | changes)
    return _stir(transformers.AutoModelForCausalLM.from_config(config).eval(), 0.15)


def _take_weights(twin, model):
    """Gives the float `twin` the values that the codes of `model` stand for."""
    state = model.state_dict()
    for key, tensor in twin.state_dict().items():
        if f"{key}_scale" in state:
            is_conv = isinstance(twin.get_submodule(key.rpartition(".")[0]), Conv1D)
            (tensor.T if is_conv else tensor).copy_(state[key] * state[f"{key}_scale"])


def write_models():
    """Beside each model lies a twin that Opwright never touched, with the same weights."""
    ids = torch.randint(2, 24, (2, 13))
    expected = {"ids": ids}
    for kind, changes in (QUANTIZED | ACCELERATED).items():
        model = _model(kind, changes)
        twin = copy.deepcopy(model)
        summary = hf.accelerate(model, "w8a8" if kind in QUANTIZED else None)
        if kind in QUANTIZED:
            model.save_pretrained(HERE / f"{kind}-w8a8")
            _take_weights(twin, model)
        # Before any call, which may leave hooks that cannot be pickled.
        _save(model, f"{kind}.pickle")
        _save(twin, f"{kind}-twin.pickle")
        expected[kind] = twin(ids).logits.detach()
        if kind == "mixtral":
            _save(model.state_dict(), "mixtral.pt")
            _save(summary, "summary.pickle")
            expected["summary"] = {"replaced": summary.replaced, "left": summary.left}

    plain = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Linear(256, 512, bias=False))
    # Only a large layer is replaced. Overlapping rows keep its file small.
    plain[1].weight.data = (torch.randn(767) / 16).as_strided((512, 256), (1, 1))
    x = torch.randn(1, 256)
    expected["sequential"] = x, plain(x).detach()
    assert len(hf.accelerate(plain).replaced) == 2
    _save(plain, "sequential.pickle")
    _save(expected, "models.pt")


def write_dumps():
    (HERE / "dumps").mkdir()
    for name, words in DUMPS.items():
        assert main(["case", *words, "-o", f"{HERE}/dumps/{name}"]) == 0


if __name__ == "__main__":
    torch.manual_seed(0)
    write_layers()
    write_models()
    write_dumps()
