"""Writers of low-bit checkpoints, for the tests of reading them.

A writer takes a float weight [outputs, inputs], and gives the stored tensors by role and the
weight that they stand for. Ours draw random codes and pack them one field at a time.
"""

import re
import shutil
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from hf_models import edit_json

LAYERS = r"layers\.\d.*(_proj|\.w[123]|\.w(q_[ab]|kv|o_[ab]))\.weight$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([E2M1, -E2M1])


@dataclass
class Writer:
    config: dict
    write: Any


def words(fields, bits, dim):
    fields = fields.movedim(dim, -1).long()
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    shifted = fields.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int().movedim(-1, dim).contiguous()


def _integers(shape, bits, size, is_symmetric, is_reordered):
    """Layers with as many inputs get the same order, as those with the same input do."""
    n, k = shape
    g_idx = torch.arange(k) // (k if size == -1 else size)
    if is_reordered:
        source = None if is_reordered == "each" else torch.Generator().manual_seed(k)
        g_idx = g_idx[torch.randperm(k, generator=source)]
    grid, middle = (n, g_idx.max() + 1), 1 << bits - 1
    codes = torch.randint(1 << bits, shape)
    zero = torch.randint(middle - 3, middle + 4, grid).where(torch.tensor(not is_symmetric), middle)
    scale = ((0.5 + torch.rand(grid)) * 0.15 / middle).half()
    return codes, zero, scale, g_idx.int(), (codes - zero[:, g_idx]) * scale[:, g_idx].float()


def gptq(bits=4, group_size=16, sym=False, desc_act=False, version=1):
    def write(weight):
        codes, zero, scale, g_idx, exact = _integers(weight.shape, bits, group_size, sym, desc_act)
        qzeros = words(zero.T - int(version == 1), bits, 1)
        tensors = {"qweight": words(codes.T, bits, 0), "qzeros": qzeros}
        return tensors | {"scales": scale.T, "g_idx": g_idx}, exact

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config["desc_act"] = bool(desc_act)
    return Writer(config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), write)


def awq(group_size=16):
    def packed(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4, 1)

    def write(weight):
        codes, zero, scale, _, exact = _integers(weight.shape, 4, group_size, False, False)
        return {"qweight": packed(codes), "qzeros": packed(zero), "scales": scale.T}, exact

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True}
    return Writer(config | {"version": "gemm"}, write)


def packed_with_order(bits=4):
    """compressed-tensors before 0.16. Newer versions cannot write a `g_idx`."""

    def write(weight):
        codes, zero, scale, g_idx, exact = _integers(weight.shape, bits, 16, False, True)
        tensors = {
            "weight_packed": words(codes, bits, 1),
            "weight_zero_point": words(zero, bits, 0),
        }
        tensors |= {"weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}
        return tensors | {"weight_g_idx": g_idx}, exact

    weights = {"num_bits": bits, "symmetric": False, "group_size": 16, "actorder": "group"}
    return Writer(compressed({"weights": weights, "format": "pack-quantized"}), write)


def _spread(scale, shape, block):
    for axis, size in zip((-2, -1), block, strict=True):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scale


def fp8(block=(16, 32), role="weight_scale_inv", is_e8m0=False):
    def write(weight):
        sizes = block or weight.shape[-2:]
        grid = [-(-length // size) for length, size in zip(weight.shape[-2:], sizes, strict=True)]
        scale = (0.5 + torch.rand(*weight.shape[:-2], *grid)) / 512
        scale = scale.to(torch.float8_e8m0fnu) if is_e8m0 else scale
        codes = (torch.randn(weight.shape) * 40).to(torch.float8_e4m3fn)
        exact = codes.float() * _spread(scale.float(), weight.shape, sizes)
        return {"weight": codes, role: scale if block else scale.squeeze()}, exact

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return Writer(config, write)


def _fp4(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes.long()]


def _mxfp4(shape):
    pairs, values = _fp4(shape)
    exponents = torch.randint(120, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return pairs, exponents, values * _spread(2 ** (exponents.float() - 127), shape, (1, 32))


def gpt_oss():
    def write(stack):
        pairs, exponents, exact = _mxfp4(stack.mT.shape)
        return {
            "weight_blocks": pairs.unflatten(-1, (-1, 16)),
            "weight_scales": exponents,
        }, exact.mT

    return Writer({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, write)


def deepseek_fp4():
    def write(weight):
        pairs, exponents, exact = _mxfp4(weight.shape)
        tensors = {"weight": pairs.view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}
        return tensors, exact

    return Writer(fp8().config | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}, write)


def modelopt():
    def write(weight):
        pairs, values = _fp4(weight.shape)
        scale = (100 + 300 * torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
        second = (1 + torch.rand(())) * 1e-4
        tensors = {"weight": pairs, "weight_scale": scale, "weight_scale_2": second}
        exact = values * _spread(scale.float(), weight.shape, (1, 16)) * second
        return tensors | {"input_scale": torch.ones(())}, exact

    return Writer({"quant_method": "modelopt", "quant_algo": "NVFP4"}, write)


def compressed(*groups):
    groups = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return config | {"format": "mixed-precision", "config_groups": groups}


def by_the_package(preset, **changes):
    """It quantizes, packs and dequantizes."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module, decompress_module

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)

    def write(weight):
        layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
        layer.weight.data = weight.clone()
        quantization.initialize_module_for_quantization(layer, scheme)
        observe(layer)
        compress_module(layer)
        tensors = {role: tensor.clone() for role, tensor in layer.state_dict().items()}
        decompress_module(layer)
        return tensors, layer.weight.detach().float()

    return Writer(compressed(scheme.model_dump(mode="json")), write)


def observe(layer):
    """Gives a layer of compressed-tensors the scales of its weight's ranges."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = layer.quantization_scheme.weights, layer.weight.detach()
    for parameter in layer.parameters():
        if parameter.ndim == 1 and parameter is not getattr(layer, "bias", None):
            parameter.data.fill_(1)
    grid = (*layer.weight_scale.shape, 1)[:2]
    block = arguments.block_structure or [n // g for n, g in zip(weight.shape, grid, strict=True)]
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, arguments, whole)
    layer.weight_scale.data = scale.to(weight.dtype).view_as(layer.weight_scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)


def name_of(key, role):
    if key.endswith(".weight"):
        return key.removesuffix("weight") + role
    return key + role.removeprefix("weight")


def write_checkpoint(floats, folder, writers, config=None):
    """Quantizes the checkpoint in `floats` into `folder`, and leaves the exact weights in `floats`.

    Args:
        writers: By a pattern for the weights' stored names. The first that matches counts, and
            None leaves a weight float.
    """
    torch.manual_seed(2)
    shutil.copytree(floats, folder)
    exact = {key: value.clone() for key, value in load_file(floats / "model.safetensors").items()}
    stored = dict(exact)
    for key in exact:
        if writer := next((w for pattern, w in writers.items() if re.search(pattern, key)), None):
            tensors, exact[key] = writer.write(stored.pop(key))
            stored |= {name_of(key, role): tensor for role, tensor in tensors.items()}
    for place, tensors in ((floats, exact), (folder, stored)):
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    configs = [writer.config for writer in writers.values() if writer]
    groups = [group for c in configs for group in c.get("config_groups", {}).values()]
    config = config or (compressed(*groups) if groups else configs[0])
    edit_json(folder / "config.json", lambda whole: whole.update(quantization_config=config))
