"""Tiny models with low-bit layers in any format, put in by hand."""

import copy
import dataclasses

import torch

from opwright import hf
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.quantize import _choose, _convert, _probe, _roles
from opwright.nn import GroupEmbedding, GroupLinear, Groups

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E4M3 = torch.float8_e4m3fn


def _paired(nibbles):
    nibbles = torch.nn.functional.pad(nibbles, (0, nibbles.shape[1] % 2)).byte()
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _largest(weight, size):
    """The largest magnitude in each group, and that for each weight."""
    padded = torch.nn.functional.pad(weight.abs(), (0, -weight.shape[1] % size))
    largest = padded.unflatten(1, (-1, size)).amax(2).clamp(min=1e-6)
    return largest, lambda scale: scale.float().repeat_interleave(size, 1)[:, : weight.shape[1]]


def _integers(weight, bits, size, has_zero=False):
    k = weight.shape[1]
    size = size or k
    largest, spread = _largest(weight, size)
    middle = 1 << bits - 1
    scale = (largest / (middle - 2)).bfloat16()
    zero = middle + torch.arange(scale.numel()).view_as(scale) % 3 - 1 if has_zero else None
    codes = (weight / spread(scale)).round() + (middle if zero is None else spread(zero))
    codes = _paired(codes) if bits == 4 else codes.byte()
    return Groups(codes, scale, f"u{bits}", size, k, None if zero is None else zero.byte())


def _reordered(weight):
    group_of_input = torch.arange(weight.shape[1]) % -(-weight.shape[1] // 16)
    order = group_of_input.argsort(stable=True)
    return dataclasses.replace(_integers(weight[:, order], 4, 16, True), order=order.int())


def _fp8(weight, size):
    size = min(size or weight.shape[1], weight.shape[1])
    largest, spread = _largest(weight, size)
    codes = (weight / spread(largest / 400)).to(_E4M3).view(torch.uint8)
    return Groups(codes, largest / 400, "e4m3", size, weight.shape[1])


def _fp4(weight, size):
    largest, spread = _largest(weight, size)
    factor = 1.0 if size == 32 else 1 / torch.tensor(300.0)
    scale = largest / 6 / factor
    scale = scale.log2().ceil().exp2().bfloat16() if size == 32 else scale.to(_E4M3)
    values = weight / spread(scale) / factor
    codes = (values.abs()[..., None] - _E2M1).abs().argmin(2) + 8 * (values < 0)
    return Groups(
        _paired(codes),
        scale if size == 32 else scale.view(torch.uint8),
        "u4",
        size,
        weight.shape[1],
        table=torch.cat([2 * _E2M1, -2 * _E2M1]).char(),
        channel_scale=torch.full((len(weight),), 0.5) * factor,
        scale_kind="float" if size == 32 else "e4m3",
    )


FORMATS = {
    "int4": lambda weight: _integers(weight, 4, 16),
    "int4 with zeros": lambda weight: _integers(weight, 4, 16, has_zero=True),
    "int4 in groups of 32": lambda weight: _integers(weight, 4, 32),
    "int4 per channel": lambda weight: _integers(weight, 4, None, has_zero=True),
    "int4 reordered": _reordered,
    "int8": lambda weight: _integers(weight, 8, 16),
    "int8 with zeros": lambda weight: _integers(weight, 8, 16, has_zero=True),
    "fp8": lambda weight: _fp8(weight, None),
    "fp8 in blocks": lambda weight: _fp8(weight, 32),
    "mxfp4": lambda weight: _fp4(weight, 32),
    "nvfp4": lambda weight: _fp4(weight, 16),
}


def _groups(weight, name):
    """Where 16 does not divide a row, it is one group. `weight` becomes what the result holds."""
    if weight.shape[1] % 16 and name.startswith("int"):
        groups = _integers(weight.float(), int(name[3]), None, "zeros" in name)
    else:
        groups = FORMATS[name](weight.float())
    weight.copy_(groups.dequantize())
    return groups


@torch.no_grad()
def make_low_bit(model, layers="int4 with zeros", experts="int4", ends="int8 with zeros"):
    """Gives a float model with the same weights. `ends` are the embedding and the head."""
    exact, dtype = copy.deepcopy(model), model.dtype
    heads, table = _roles.heads_of(model), model.get_input_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, LINEAR)
        and is_plain(module)
        and not _choose.why_float(model, name)
        and (name in heads or not _roles.role_of(model, name, len(module.weight)))
    ]
    linear = set(linear).difference(_probe.layers_read_directly(model, linear))
    has_head = linear.issuperset(heads) and not model.config.is_encoder_decoder
    embedding = None
    for name, module in list(model.named_modules()):
        twin = exact.get_submodule(name)
        if module is table and ends and has_head:
            embedding = GroupEmbedding.from_groups(_groups(twin.weight, ends), dtype)
            _convert.replace_layer(model, name, embedding, dtype)
        elif name in linear and (chosen := ends if name in heads else layers):
            if module.weight is table.weight and embedding is not None:
                layer = GroupLinear.sharing(embedding, module.bias)
            else:
                twin.weight = torch.nn.Parameter(twin.weight.clone())
                groups = _groups(_convert.matrices_of(twin)[0], chosen)
                layer = GroupLinear.from_groups(groups, module.bias)
            _convert.replace_layer(model, name, layer, dtype)
        elif experts and _experts.Experts.claims(module) and hasattr(module, "has_gate"):
            stacks = _convert.matrices_of(twin)
            _experts.set_groups(module, *([_groups(w, experts) for w in s] for s in stacks))
    hf.accelerate(model)
    return exact
