"""The int8 ops, and those on low-bit weights."""

import math

import torch
import torch.nn.functional as F

import opwright as opw
from ports import port

_ANY_ROUNDING = ["halves round away from 0", "it truncates", "max(x) without abs", "M / 128"]


def _quantized(x, fault):
    x = x.detach().float()
    peak = (x if fault == "max(x) without abs" else x.abs()).amax(-1, keepdim=True)
    peak = peak.amax().expand_as(peak) if fault == "one scale for all rows" else peak
    peak = peak.clamp(min=1e-5) if fault == "the scale has a floor" else peak
    peak = torch.where(peak == 0, 127, peak) if fault == "zeros have scale 1" else peak
    top = torch.tensor(128.0 if fault == "M / 128" else 127.0)
    exact = torch.where(peak == 0, 0, x * (top / peak))
    if fault == "halves round away from 0":
        exact = (exact + exact.sign() / 2).trunc()
    return (exact.trunc() if fault == "it truncates" else exact.round()).clamp(
        -127, 127
    ), peak / top


@port(
    "quantize_per_token",
    [*_ANY_ROUNDING, "one scale for all rows", "the scale has a floor", "zeros have scale 1"],
)
def per_token(x, fault=""):
    q, scale = _quantized(x, fault)
    return q.to(torch.int8), scale[..., 0]


@port(
    "quant_matmul",
    [
        "the tail of k is skipped",
        "-128 is -127",
        "pairs of products saturate in 16 bits",
        "the sum is float16",
        "the scales are bfloat16",
        "the scales are swapped: m=64 n=64 k=64",
        "the bias is scaled: bias=auto",
        "the first block's scale serves all: block_size=64",
    ],
)
def int8_product(a, b, a_scale, b_scale, bias, a_block_scale, out_dtype, block_size, fault=""):
    a, b = (it.double().clamp(min=-127 if fault == "-128 is -127" else -128) for it in (a, b))
    if fault == "the tail of k is skipped":
        a = a * (torch.arange(len(b)) < len(b) // 16 * 16)
    if block_size:
        is_first = fault == "the first block's scale serves all"
        a = a * a_block_scale[:, torch.arange(len(b)) // block_size * (not is_first)]
    sums = (a @ b).float()
    if fault == "pairs of products saturate in 16 bits":
        unsigned = (a + 128).unflatten(1, (-1, 2))
        pairs = torch.einsum("mkp,kpn->kmn", unsigned, b.unflatten(0, (-1, 2)))
        sums = (pairs.clamp(-32768, 32767).sum(0) - 128 * b.sum(0)).float()
    sums = sums.half().float() if fault == "the sum is float16" else sums
    if fault == "the scales are bfloat16":
        a_scale, b_scale = a_scale.bfloat16(), b_scale.bfloat16()
    if fault == "the scales are swapped":
        a_scale, b_scale = b_scale, a_scale
    scale = a_scale.float()[:, None] * b_scale.float()
    bias = 0 if bias is None else bias * (scale if fault == "the bias is scaled" else 1)
    return (sums * scale + bias).to(out_dtype)


def _rounded(x, size, fault):
    """The values that the codes stand for, in float64."""
    if fault == "x is not quantized":
        return x.detach().double()
    size = x.shape[-1] if fault == "one scale for a row" else size
    q, scale = _quantized(F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)), fault)
    return (q.double() * scale).flatten(-2)[..., : x.shape[-1]]


def _straight_through(out, x, weight, bias):
    """`out` plus the bias, with the gradients of a layer in the dtype of `x`."""
    zeros = F.linear(x - x.detach(), weight.to(x.dtype))
    return (out.float() + zeros + (0 if bias is None else bias.float())).to(x.dtype)


@port(
    "quant_linear",
    [
        *_ANY_ROUNDING,
        "x is not quantized",
        "one scale for all rows",
        "no scale in the gradient",
        "one scale for a row: block_size=64",
    ],
)
def int8_linear(x, b, b_scale, bias, block_size, fault=""):
    weight = b.T.double() * b_scale[:, None]
    out = F.linear(_rounded(x, block_size or len(b), fault), b.T.double()) * b_scale
    return _straight_through(out, x, b.T if fault == "no scale in the gradient" else weight, bias)


@port("pack", ["-128 is -127", "b is read as if transposed"])
def packed(b, fault=""):
    """The layout is each tier's own, so only what is packed can be wrong."""
    b = b.clamp(min=-127) if fault == "-128 is -127" else b
    return opw.pack(b.reshape(b.shape[::-1]).T if fault == "b is read as if transposed" else b)


@port("unpack", ["-128 is -127", "b is written as if transposed"])
def unpacked(packed, fault=""):
    b = opw.unpack(packed).clamp(min=-127 if fault == "-128 is -127" else -128)
    return b.T.reshape(b.shape) if fault == "b is written as if transposed" else b


_ANY_LAYOUT = [
    "the high nibble comes first",
    "the default zero is 7",
    "the short group has its neighbour's scale",
    "the zeros are one less, as GPTQ stores them: packed=u4-g32-bfloat16-zero",
    "the order is inverted: packed=u4-g128-float16-zero-order",
    "no channel scale: packed=u4-g16-e4m3_scale-fp4-channel_scale",
    "the codes are signed: packed=u8-g128-bfloat16",
    "E4M3 has no subnormals: packed=e4m3-g128-float32",
]


def _swapped(codes):
    return codes << 4 | codes >> 4


def _dequantized(parts, fault):
    codes, scale, kind, k = (parts[name] for name in ("codes", "scale", "kind", "in_features"))
    group = torch.arange(k) // parts["group_size"]
    if fault == "the short group has its neighbour's scale":
        group = group.clamp(max=k // parts["group_size"] - 1)
    if kind == "u4":
        codes = _swapped(codes) if fault == "the high nibble comes first" else codes
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :k]
    if kind == "e4m3":
        values = codes.view(torch.float8_e4m3fn).float()
        values = values * (codes & 0x78 != 0) if fault == "E4M3 has no subnormals" else values
    elif parts["table"] is not None:
        values = parts["table"][codes.long()].float()
    elif parts["zero"] is not None:
        values = (
            codes.float() - parts["zero"][:, group] + fault.startswith("the zeros are one less")
        )
    elif fault == "the codes are signed":
        values = codes.view(torch.int8).float()
    else:
        values = codes.float() - (128 if kind == "u8" else 8) + (fault == "the default zero is 7")
    scale = (scale.view(torch.float8_e4m3fn) if parts["scale_kind"] == "e4m3" else scale).float()
    if parts["channel_scale"] is not None and fault != "no channel scale":
        scale = scale * parts["channel_scale"][:, None]
    order = torch.arange(k) if parts["order"] is None else parts["order"].long()
    return values * scale[:, group], order.argsort() if fault == "the order is inverted" else order


@port(
    "group_linear",
    [*_ANY_LAYOUT[:-1], *_ANY_ROUNDING, "x is not quantized", "one scale for a row"],
    subtle=_ANY_LAYOUT[-1:],
)
def low_bit_linear(x, packed, bias, activations, fault=""):
    parts = opw.unpack_groups(packed)
    w, order = _dequantized(parts, fault)
    x, size = x[..., order], parts["group_size"]
    if activations == "float" or parts["kind"] == "e4m3":
        out = F.linear(x, w.to(x.dtype))
        return out if bias is None else out + bias
    block = 128 if size == x.shape[-1] else math.gcd(size, 128)
    return _straight_through(F.linear(_rounded(x, block, fault), w.double()), x, w, bias)


@port("group_embedding", [*_ANY_LAYOUT, "no scale: scale=11.3"])
def low_bit_rows(ids, packed, embedding_dim, out_dtype, scale, fault=""):
    w, order = _dequantized(opw.unpack_groups(packed), fault)
    return (w[:, order.argsort()][ids] * (1 if fault == "no scale" else scale)).to(out_dtype)


@port(
    "pack_groups",
    [
        "the high nibble comes first",
        "the scales lose their signs",
        "the order is inverted: order=auto",
        "no zeros: zero=auto",
    ],
)
def packed_groups(codes, scale, fault="", **rest):
    """The layout is Opwright's own, so only what is packed can be wrong."""
    codes = _swapped(codes) if fault == "the high nibble comes first" else codes
    if fault == "the order is inverted":
        rest["order"] = rest["order"].argsort()
    if fault == "no zeros":
        rest["zero"] = torch.full_like(rest["zero"], 8)
    return opw.pack_groups(
        codes, scale.abs() if fault == "the scales lose their signs" else scale, **rest
    )


@port(
    "unpack_group_tensors",
    [
        "the high nibble comes first",
        "the default zero is 0",
        "the order is inverted: packed=u4-g128-float16-zero-order group_size=128 "
        "scale_dtype=float16",
    ],
)
def unpacked_groups(packed, fault="", **layout):
    codes, scale, zero, table, channel_scale, order = opw.unpack_group_tensors(packed, **layout)
    codes = _swapped(codes) if fault == "the high nibble comes first" else codes
    zero = 0 * zero if fault == "the default zero is 0" else zero
    order = order.argsort().int() if fault == "the order is inverted" else order
    return codes, scale, zero, table, channel_scale, order


_EXTRA_STEPS = (
    0,
    -1,
    -0.5,
    0.5,
    1,
    -0.75,
    -0.25,
    0.25,
    0.75,
    1.25,
    1.5,
    1.75,
    2,
    2.5,
    3,
    3.5,
    4,
    5,
    6,
    8,
)


def _trials(w, bits, symmetric, stored, fault):
    """The step and the zero of each, along a new first axis."""
    low, high, top = w.amin(-1, True).clamp(max=0), w.amax(-1, True).clamp(min=0), 2**bits - 1
    count = 1 if fault == "no search" else 5 if bits == 8 else None
    extra = torch.tensor(_EXTRA_STEPS[:count]).view(-1, 1, 1, 1)
    if symmetric:
        step = stored(torch.maximum(-low, high) / ((8 if bits == 4 else 127) + extra / 2), 0.5)
        step = step.copysign(-low - high) if bits == 4 else step
        return step, torch.full_like(step, (top + 1) / 2)
    step = stored((high - low) / (top + extra), 0.5)
    zero = (top / 2 - (high + low) / 2 / step).floor().clamp(0, top - 1)
    return torch.cat([step, step]), torch.cat([zero, zero + 1])


@port(
    "quantize_groups",
    [
        "no search",
        "the high nibble comes first",
        "it truncates",
        "zeros have scale NaN",
        "the importance is ignored: importance=auto",
        "always asymmetric: symmetric=true",
    ],
)
def searched(weight, bits, group_size, importance, symmetric, fault=""):
    """It divides where the reference multiplies, and orders its trials otherwise."""
    k, top = weight.shape[1], 2**bits - 1
    least = 2.0**-24 if weight.dtype == torch.float16 else 2.0**-126

    def grouped(x):
        return F.pad(x.float(), (0, -k % group_size)).unflatten(-1, (-1, group_size))

    def stored(scale, margin=0):
        return (
            (scale.abs() + margin * least).clamp(min=least).to(weight.dtype).float().copysign(scale)
        )

    w, h = grouped(weight), grouped(torch.ones(k))
    if importance is not None and fault != "the importance is ignored":
        h = h * (grouped(importance) / grouped(importance).amax(-1, True)).nan_to_num(1).clamp(
            min=2**-16
        )
    step, zero = _trials(w, bits, symmetric and fault != "always asymmetric", stored, fault)
    q = (w / step).round().clamp(-zero, top - zero)
    scale = stored(((h * q * w).sum(-1, True) / (h * q * q).sum(-1, True)).nan_to_num(0))
    best = (h * (w - q * scale).double().square()).sum(-1, True).argmin(0, True)
    scale, zero = scale.gather(0, best)[0], zero.gather(0, best)[0]
    levels = (w / scale).trunc() if fault == "it truncates" else (w / scale).round()
    codes = (levels + zero).clamp(0, top).flatten(1)[:, :k].to(torch.uint8)
    if bits == 4:
        codes = F.pad(codes, (0, k % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    codes = _swapped(codes) if fault == "the high nibble comes first" else codes
    scale = scale.where(scale > least, torch.nan) if fault == "zeros have scale NaN" else scale
    return codes, scale[..., 0].to(weight.dtype), zero[..., 0].to(torch.uint8)
