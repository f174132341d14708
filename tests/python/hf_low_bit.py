"""Tiny models with low-bit layers in any format, put in by hand."""

import copy

import torch

from group_formats import FORMATS, integers
from opwright import hf
from opwright.hf.layers import _experts
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.quantize import _choose, _convert, _probe, _roles
from opwright.nn import GroupEmbedding, GroupLinear


def _groups(weight, name):
    """Where 16 does not divide a row, it is one group. `weight` becomes what the result holds."""
    if weight.shape[1] % 16 and name.startswith("int"):
        groups = integers(weight.float(), int(name[3]), None, "zeros" in name)
    else:
        groups = FORMATS[name](weight.float())
    weight.copy_(groups.dequantize())
    return groups


def _is_float_experts(module):
    is_experts = _experts.Experts.claims(module) and hasattr(module, "has_gate")
    return is_experts and module.down_proj.is_floating_point()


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
        elif experts and _is_float_experts(module):
            stacks = _convert.matrices_of(twin)
            _experts.set_groups(module, *([_groups(w, experts) for w in s] for s in stacks))
    hf.accelerate(model)
    return exact
