"""The experts: step by step in the dtype of `x`, from transformers, and from our other ops."""

import functools
import types

import torch
import torch.nn.functional as F
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import opwright as opw
from ports import port

_SKIPPING = "E=5 top_k_index=[6,2]{0,-1,5,4,-1,-1,2,2,4,0,3,5} down_bias=auto"
_ANY_WEIGHTS = [
    "gate and up are swapped",
    "an expert has at most 128 rows",
    "an idle expert shifts the others",
    "weights are normalized",
    "the weight comes before the activation",
    "no clamp: limit=7",
    "up has no lower clamp: limit=7",
    "the clamp comes before the activation: limit=3 limit_after_activation=true",
    "alpha is ignored: gpt_oss",
    "the offset comes before the clamp: gpt_oss",
    "the gate is the first half: gpt_oss",
    "the bias comes after the weight: gpt_oss",
    "silu: activation=gelu",
    f"-1 is the last expert: {_SKIPPING}",
    f"a repeated expert counts once: {_SKIPPING}",
]


def _activated(z, options, fault):
    alpha = 1 if fault == "alpha is ignored" else options["alpha"]
    return {
        "silu": lambda: z * torch.sigmoid(alpha * z),
        "gelu": lambda: F.gelu(z, approximate="tanh" if fault == "the tanh form" else "none"),
        "gelu_tanh": lambda: F.gelu(z, approximate="tanh"),
        "relu": z.relu,
        "relu2": lambda: z.relu().square(),
    }["silu" if fault == "silu" else options["activation"]]()


def _hidden(gate_up, options, fault=""):
    layout = "concatenated" if fault == "the gate is the first half" else options["gate_layout"]
    limit = torch.inf if options["limit"] is None or fault == "no clamp" else options["limit"]

    def clamped(z, low=-torch.inf):
        if fault == "the clamp passes gradients":
            return z + (z.clamp(low, limit) - z).detach()
        return z.clamp(low, limit)

    gate, up = gate_up, None
    if layout != "none":
        gate, up = (
            gate_up.chunk(2, 1) if layout == "concatenated" else (gate[:, ::2], gate[:, 1::2])
        )
    gate, up = (up, gate) if fault == "gate and up are swapped" else (gate, up)
    if options["limit_after_activation"] and fault != "the clamp comes before the activation":
        left = clamped(_activated(gate, options, fault))
    else:
        gate = clamped(gate, -limit if fault == "the gate has a lower clamp" else -torch.inf)
        left = _activated(gate, options, fault)
    if up is None:
        return left
    if fault == "the offset comes before the clamp":
        return left * clamped(up + options["up_offset"], -limit)
    up = clamped(up, -torch.inf if fault == "up has no lower clamp" else -limit)
    return left * (up + options["up_offset"])


def _layer(product, experts, x, top_k_index, top_k_weights, options, fault):
    """`product` takes "gate_up" or "down", an expert, and its rows."""
    out, weights = 0 * x, top_k_weights.to(x.dtype)
    ids = top_k_index.remainder(experts) if fault == "-1 is the last expert" else top_k_index
    ids = ids.where(top_k_index != experts, -1)
    ids = ids.unique(return_inverse=True)[1] if fault == "an idle expert shifts the others" else ids
    weights = (
        weights / weights.sum(1, keepdim=True) if fault == "weights are normalized" else weights
    )
    for e in range(experts):
        routes = (ids == e).nonzero()[: 128 if fault == "an expert has at most 128 rows" else None]
        tokens, w = routes[:, 0], weights[routes.unbind(1)][:, None]
        rows, w = (
            (w * x[tokens], 1)
            if fault.endswith("weight comes before the activation")
            else (x[tokens], w)
        )
        first, second = (
            options[name][e].to(x.dtype) if name in options else 0
            for name in ("gate_up_bias", "down_bias")
        )
        y = product("down", e, _hidden(product("gate_up", e, rows) + first, options, fault))
        y = w * y + second if fault == "the bias comes after the weight" else w * (y + second)
        if fault == "a repeated expert counts once":
            out = out.index_put((tokens,), out[tokens] + y)
        else:
            out = out.index_add(0, tokens, y)
    return out


@port(
    "moe_experts",
    [*_ANY_WEIGHTS, "the clamp passes gradients: limit=7"],
    subtle=[
        "the tanh form: activation=gelu",
        "the gate has a lower clamp: limit=7",
        "operands are rounded to bfloat16",
    ],
)
def step_by_step(x, top_k_index, top_k_weights, gate_up_proj, down_proj, fault="", **options):
    def product(layer, e, rows):
        rows = rows.bfloat16().float() if fault == "operands are rounded to bfloat16" else rows
        return F.linear(rows, (down_proj if layer == "down" else gate_up_proj)[e])

    return _layer(product, len(down_proj), x, top_k_index, top_k_weights, options, fault)


@port("moe_experts")
def permute_multiply_unpermute(x, top_k_index, top_k_weights, gate_up_proj, down_proj, **options):
    rows, offsets, _, row_of_route = opw.moe_permute(x, top_k_index, len(down_proj))
    rows = opw.grouped_matmul(rows, gate_up_proj, offsets, options.get("gate_up_bias"))
    rows = opw.grouped_matmul(_hidden(rows, options), down_proj, offsets, options.get("down_bias"))
    return opw.moe_unpermute(rows, row_of_route, top_k_weights)


def _eager(experts, x, top_k_index, top_k_weights, **fields):
    count = len(fields["down_proj"])
    if ((top_k_index < 0) | (top_k_index == count)).any():
        raise NotImplementedError("skipped routes")
    module = types.SimpleNamespace(num_experts=count, **fields)
    module._apply_gate = functools.partial(experts._apply_gate, module)
    return experts.forward.__wrapped__(module, x, top_k_index.long(), top_k_weights)


@port("moe_experts")
def mixtral(x, top_k_index, top_k_weights, gate_up_proj, down_proj):
    fields = {"gate_up_proj": gate_up_proj, "down_proj": down_proj, "act_fn": F.silu}
    return _eager(MixtralExperts, x, top_k_index, top_k_weights, **fields)


@port("moe_experts")
def gpt_oss(x, top_k_index, top_k_weights, gate_up_proj, down_proj, **options):
    kind = [
        options[name]
        for name in ("activation", "gate_layout", "up_offset", "limit_after_activation")
    ]
    if kind != ["silu", "interleaved", 1, False] or not options.keys() >= {
        "gate_up_bias",
        "down_bias",
    }:
        raise NotImplementedError
    return _eager(
        GptOssExperts,
        x,
        top_k_index,
        top_k_weights.to(x.dtype),
        gate_up_proj=gate_up_proj.mT,
        down_proj=down_proj.mT,
        gate_up_proj_bias=options["gate_up_bias"].to(x.dtype),
        down_proj_bias=options["down_bias"].to(x.dtype),
        alpha=options["alpha"],
        limit=options["limit"],
    )


def _on_int8_grid(rows, size):
    """Each block of `size` columns, quantized and dequantized."""
    steps = [part.abs().amax(1, keepdim=True).expand_as(part) for part in rows.split(size, 1)]
    largest = torch.cat(steps, 1).clamp(min=1e-30)
    return (rows * (127 / largest)).round() * (largest / 127)


@port(
    "quant_moe_experts",
    [
        *_ANY_WEIGHTS,
        "activations stay float",
        "one scale for all rows",
        "all experts have the first scales",
        "the blocks are ignored: block_size=64",
    ],
)
def on_int8(x, top_k_index, top_k_weights, block_size, fault="", **options):
    def product(layer, e, rows):
        wide = rows.float()
        if fault == "one scale for all rows" and len(rows):
            wide = _on_int8_grid(wide.view(1, -1), wide.numel()).view(rows.shape)
        elif fault != "activations stay float":
            has_blocks = block_size and fault != "the blocks are ignored"
            wide = _on_int8_grid(wide, block_size if has_blocks else rows.shape[1])
        scales = options[f"{layer}_scale"][0 if fault == "all experts have the first scales" else e]
        return (wide @ options[f"{layer}_proj"][e].float().T * scales).to(x.dtype)

    return _layer(product, len(options["down_proj"]), x, top_k_index, top_k_weights, options, fault)


@port(
    "group_moe_experts",
    [*_ANY_WEIGHTS, "the clamp passes gradients: limit=7"],
    subtle=["activations stay float", "activations are always quantized: activations=float"],
)
def by_group_linear(x, top_k_index, top_k_weights, activations, fault="", **options):
    kinds = {"activations stay float": "float", "activations are always quantized": "int8"}

    def product(layer, e, rows):
        return opw.group_linear(
            rows, options[f"{layer}_proj"][e], activations=kinds.get(fault, activations)
        )

    return _layer(product, len(options["down_proj"]), x, top_k_index, top_k_weights, options, fault)


@port("group_moe_experts")
def dequantized(x, top_k_index, top_k_weights, activations, **options):
    if activations != "float":
        raise NotImplementedError

    def product(layer, e, rows):
        packed = options[f"{layer}_proj"][e]
        ids, columns = torch.arange(len(packed)), rows.shape[1]
        return F.linear(
            rows, opw.group_embedding(ids, packed, embedding_dim=columns, out_dtype=x.dtype)
        )

    return _layer(product, len(options["down_proj"]), x, top_k_index, top_k_weights, options, "")
