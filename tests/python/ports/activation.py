"""PReLU, the gated activations and `multiply_add`, as separate ops in the dtype of their inputs."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers.activations import NewGELUActivation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ports import port

_IN_EVERY_MODE = "max(x, a * x)", "x >= 0", "the slope is at most 1", "x > 1e-5"
_MODES = "", ": mode=channel", ": mode=element", ": mode=channel data_format=NHWC"


@port(
    "prelu",
    [
        *(fault + mode for fault in _IN_EVERY_MODE for mode in _MODES),
        "the slope's gradient misses the tail",
        "the first slope serves all: mode=channel",
        "|a|: mode=channel",
        "the format is ignored: mode=channel dims=3x10x10x10 data_format=NHWC",
    ],
)
def selected(x, alpha, data_format, mode, fault=""):
    if mode == "channel" and (data_format.startswith("NC") or fault == "the format is ignored"):
        alpha = alpha.reshape(-1, *[1] * (x.ndim - 2))
    alpha = alpha.flatten()[0] if fault == "the first slope serves all" else alpha
    alpha = alpha.clamp(max=1) if fault == "the slope is at most 1" else alpha
    alpha = alpha.abs() if fault == "|a|" else alpha
    if fault == "the slope's gradient misses the tail":
        is_counted = torch.arange(x.numel()).view(x.shape) < x.numel() // 256 * 256
        alpha = torch.where(is_counted, alpha, alpha.detach())
    if fault == "max(x, a * x)":
        return torch.maximum(x, alpha * x)
    is_positive = x >= 0 if fault == "x >= 0" else x > (1e-5 if fault == "x > 1e-5" else 0)
    return torch.where(is_positive, x, alpha * x)


@port("prelu")
def torch_prelu(x, alpha, data_format, mode):
    if mode == "element":
        return F.prelu(x.flatten(1), alpha.flatten()).view(x.shape)
    axis = 1 if data_format.startswith("NC") else -1
    return F.prelu(x.movedim(axis, 1), alpha).movedim(1, axis)


def _activate(z, activation, alpha, fault):
    if fault == "exp(z) / (1 + exp(z))":
        return z * (z.exp() / (1 + z.exp()))
    if fault == "the sigmoid gets no gradient":
        return z * z.sigmoid().detach()
    if fault == "the tanh form":
        activation = "gelu_tanh"
    if fault == "relu passes a gradient at 0":
        return torch.where(z >= 0, z, 0)
    return {
        "silu": lambda: z * torch.sigmoid(z if fault == "alpha is ignored" else alpha * z),
        "gelu": lambda: F.gelu(z),
        "gelu_tanh": lambda: NewGELUActivation()(z),
        "relu": lambda: F.relu(z),
        "relu2": lambda: F.relu(z).square(),
        "sigmoid": lambda: z.sigmoid(),
        "sigmoid_sqrt": lambda: torch.sigmoid(z.sign() * z.abs().clamp(min=1e-6).sqrt()),
    }[activation]()


@port(
    "gated_activation",
    [
        "the inputs are swapped",
        "exp(z) / (1 + exp(z))",
        "the sigmoid gets no gradient",
        "no clamp: limit=7",
        "up has no lower limit: limit=7",
        "the gate has a lower limit: limit=1.5 limit_after_activation=true",
        "the clamp passes all gradients: limit=7",
        "the offset comes before the clamp: gpt_oss",
        "alpha is ignored: gpt_oss",
        "the limit comes first: limit=1.5 limit_after_activation=true",
        "relu passes a gradient at 0: activation=relu",
    ],
    subtle=["the tanh form: activation=gelu"],
)
def gated(gate, up, activation, alpha, limit, up_offset, limit_after_activation, fault=""):
    limit = torch.inf if limit is None or fault == "no clamp" else limit
    gate, up = (up, gate) if fault == "the inputs are swapped" else (gate, up)
    gate = gate.clamp(min=-limit) if fault == "the gate has a lower limit" else gate
    if limit_after_activation and fault != "the limit comes first":
        left = _activate(gate, activation, alpha, fault).clamp(max=limit)
    else:
        left = _activate(gate.clamp(max=limit), activation, alpha, fault)
    if up is None:
        return left
    if fault == "the offset comes before the clamp":
        return left * (up + up_offset).clamp(-limit, limit)
    right = up.clamp(None if fault == "up has no lower limit" else -limit, limit)
    if fault == "the clamp passes all gradients":
        right = right.detach() + (up - up.detach())
    return left * (right + up_offset)


@port("gated_activation")
def swiglu(gate, up, alpha, limit, up_offset):
    if up is not None and up_offset == 1:
        experts = SimpleNamespace(alpha=alpha, limit=limit)
        return GptOssExperts._apply_gate(experts, torch.stack([gate, up], -1).flatten(-2))
    if up is None or limit is not None:
        raise NotImplementedError("Llama's or gpt-oss's")
    return F.silu(gate) * up


@port(
    "multiply_add", ["the addend is scaled", "the addend comes first", "no scale in the gradient"]
)
def multiplied(input, factor, addend, scale, out_dtype, fault=""):
    x, factor, addend = (
        default if it is None else it.float()
        for it, default in ((input, 0), (factor, 1), (addend, 0))
    )
    if fault == "the addend comes first":
        return ((scale * x + addend) * factor).to(out_dtype)
    scaled = (
        scale * x.detach() + (x - x.detach()) if fault == "no scale in the gradient" else scale * x
    )
    return (scaled * factor + addend * (scale if fault == "the addend is scaled" else 1)).to(
        out_dtype
    )


@port("multiply_add")
def multiplied_in_16_bits(input, factor, addend, scale, out_dtype):
    if input.dtype != out_dtype:
        raise NotImplementedError("one dtype")
    out = scale * input if factor is None else scale * input * factor
    return out if addend is None else out + addend
