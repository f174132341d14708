"""The norms: fused in float32, and as torch and transformers round them."""

import torch
import torch.nn.functional as F
from torch.func import functional_call
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import opwright as opw
from ports import port

_ANY_NORM = [
    "eps = 0",
    "eps is added to the root",
    "eps is a floor",
    "eps is always 1e-6: eps=0.01",
    "the mean runs over a padded row",
    "the squares are float16",
    "the factor gets no gradient",
    "the last rows are missing from the gain's gradient",
]
_PLAIN = [
    *_ANY_NORM,
    "the offset is ignored: weight_offset=1",
    "the residual is scaled too: residual=auto return_sum=true input_scale=0.22",
    "the sum gets no gradient: residual=auto return_sum=true",
    "post_residual comes before the gain: post_residual=auto",
]


def _normalised(x, eps, fault):
    width = x.shape[-1]
    squares = x.half().square().float() if fault == "the squares are float16" else x.square()
    count = {"the mean runs over a padded row": width // 32 * 32 + 32, "D - 1": width - 1}
    mean = squares.sum(-1, keepdim=True) / count.get(fault, width)
    eps = {"eps = 0": 0, "eps is always 1e-6": 1e-6}.get(fault, eps)
    if fault == "eps is added to the root":
        return x / (mean.clamp(min=1e-30).sqrt() + eps)
    factor = torch.rsqrt(mean.clamp(min=eps) if fault == "eps is a floor" else mean + eps)
    return x * (factor.detach() if fault == "the factor gets no gradient" else factor)


def _with_gain(n, gain, fault):
    if fault == "the last rows are missing from the gain's gradient":
        return torch.cat([n[:16] * gain, n[16:] * gain.detach()])
    return n * gain


def _float(tensor, absent=0):
    return absent if tensor is None else tensor.float()


def _fused(normalise, input, weight, bias, fault, options):
    """It normalises the sum before that is rounded."""
    scale, late = options["input_scale"], _float(options.get("post_residual"))
    residual = _float(options.get("residual"))
    s = scale * input.float() + residual * (scale if fault == "the residual is scaled too" else 1)
    gain = _float(weight, 1) + (0 if fault == "the offset is ignored" else options["weight_offset"])
    if fault == "post_residual comes before the gain":
        late = late * gain
    out = (_with_gain(normalise(s), gain, fault) + _float(bias) + late).to(input.dtype)
    s = s.detach() if fault == "the sum gets no gradient" else s
    return (out, s.to(input.dtype)) if options["return_sum"] else out


@port("rmsnorm", [*_PLAIN, "the mean is subtracted"], subtle=["D - 1"])
def fused_rmsnorm(input, weight, eps, fault="", **options):
    def normalise(s):
        s = s - s.mean(-1, keepdim=True) if fault == "the mean is subtracted" else s
        return _normalised(s, eps, fault)

    return _fused(normalise, input, weight, None, fault, options)


@port(
    "layer_norm", [*_PLAIN, "the mean gets no gradient"], subtle=["D - 1", "mean(x^2) - mean(x)^2"]
)
def fused_layer_norm(input, weight, bias, eps, fault="", **options):
    def normalise(s):
        mean = s.mean(-1, keepdim=True)
        if fault == "mean(x^2) - mean(x)^2":
            return (s - mean) * torch.rsqrt(s.square().mean(-1, keepdim=True) - mean.square() + eps)
        return _normalised(
            s - (mean.detach() if fault == "the mean gets no gradient" else mean), eps, fault
        )

    return _fused(normalise, input, weight, bias, fault, options)


def _separate(norm, input, weight, options):
    """Each step is an op of its own."""
    s = options["input_scale"] * input
    s = s + options["residual"] if "residual" in options else s
    out = norm(s, None if weight is None else weight + options["weight_offset"]).to(input.dtype)
    out = out + options["post_residual"] if "post_residual" in options else out
    return (out, s) if options["return_sum"] else out


@port("rmsnorm")
def torch_rms_norm(input, weight, eps, **options):
    if weight is not None and weight.dtype != input.dtype:
        raise NotImplementedError("one dtype")
    return _separate(lambda s, w: F.rms_norm(s, s.shape[-1:], w, eps), input, weight, options)


@port("rmsnorm")
def llama_rms_norm(input, weight, eps, **options):
    def norm(s, w):
        return functional_call(
            LlamaRMSNorm(s.shape[-1], eps), {} if w is None else {"weight": w}, s
        )

    return _separate(norm, input, weight, options)


@port("layer_norm")
def torch_layer_norm(input, weight, bias, eps, **options):
    if any(it is not None and it.dtype != input.dtype for it in (weight, bias)):
        raise NotImplementedError("one dtype")
    return _separate(
        lambda s, w: F.layer_norm(s, s.shape[-1:], w, bias, eps), input, weight, options
    )


@port(
    "rmsnorm_gated",
    [
        *_ANY_NORM,
        "one group",
        "the groups are interleaved",
        "the gate comes first",
        "exp(z) / (1 + exp(z))",
        "the gate comes last: norm_before_gate=false",
        "the bias comes after the gate: bias=auto",
        "always silu: activation=sigmoid",
    ],
)
def fused_gated(x, weight, bias, z, eps, group_size, norm_before_gate, activation, fault=""):
    gate, size = 1, x.shape[-1] if fault == "one group" else group_size or x.shape[-1]
    if z is not None:
        z = z.float()
        gate = z.exp() / (1 + z.exp()) if fault == "exp(z) / (1 + exp(z))" else z.sigmoid()
        gate = gate * z if activation == "silu" or fault == "always silu" else gate
    is_late = norm_before_gate != fault.startswith("the gate comes")
    s = x.float() * (1 if is_late else gate)
    if fault == "the groups are interleaved":
        n = _normalised(s.unflatten(-1, (size, -1)).mT, eps, fault).mT
    else:
        n = _normalised(s.unflatten(-1, (-1, size)), eps, fault)
    y = _with_gain(n.flatten(-2), weight.float(), fault)
    if fault == "the bias comes after the gate":
        return (y * gate + bias).to(x.dtype)
    return ((y + _float(bias)) * (gate if is_late else 1)).to(x.dtype)


@port("rmsnorm_gated")
def transformers_gated(x, weight, z, eps, group_size, norm_before_gate):
    if z is None:
        raise NotImplementedError("it needs a gate")
    size = group_size or x.shape[-1]
    if not norm_before_gate:
        module = Mamba2RMSNormGated(x.shape[-1], size, eps)
        return functional_call(module, {"weight": weight}, (x, z))
    module = Qwen3NextRMSNormGated(size, eps)
    x, weight, z = (it.unflatten(-1, (-1, size)) for it in (x, weight, z))
    return functional_call(module, {"weight": weight}, (x, z)).flatten(-2)


@port("rmsnorm_gated")
def separate_gated(x, weight, bias, z, eps, group_size, norm_before_gate, activation):
    gate = 1 if z is None else getattr(F, activation)(z)
    s = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    y = opw.rmsnorm(s, eps=eps).flatten(-2) * weight
    y = y if bias is None else y + bias
    return y * gate if norm_before_gate else y


@port(
    "rmsnorm_rope",
    [
        *_ANY_NORM,
        "the first channels turn",
        "pairs are halves",
        "it turns back",
        "the gain comes last",
    ],
)
def norm_then_rotation(x, weight, cos, sin, eps, fault=""):
    """In the dtype of `x` from the gain on."""
    n = _normalised(x.float(), eps, fault).to(x.dtype)
    u = n if fault == "the gain comes last" else _with_gain(n, weight, fault)
    width, cos, sin = 2 * cos.shape[-1], cos.to(x.dtype), sin.to(x.dtype)
    start = 0 if fault == "the first channels turn" else x.shape[-1] - width
    before, turned, after = u.tensor_split([start, start + width], -1)
    a, b = (
        turned.chunk(2, -1)
        if fault == "pairs are halves"
        else (turned[..., ::2], turned[..., 1::2])
    )
    sin = -sin if fault == "it turns back" else sin
    turned = torch.stack(
        [a * cos - b * sin, a * sin + b * cos], -2 if fault == "pairs are halves" else -1
    )
    out = torch.cat([before, turned.flatten(-2), after], -1)
    return out * weight if fault == "the gain comes last" else out
