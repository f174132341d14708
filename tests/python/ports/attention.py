"""Attention as fused kernels, eager code and PyTorch compute it, and the write into its cache."""

import itertools
import math
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.llama import modeling_llama as llama

from ports import port

SOFTMAX_FAULTS = [
    "no maximum",
    "no rescaling between blocks",
    "the ragged tail is skipped",
    "no scale",
    "no delta in the gradient",
    "no scale in the gradient of the keys",
]
_BLOCK = 64
_PACKED = "B=1 Sq=70 Sk=275 cu_seqlens_q={0,1,30,30,70} cu_seqlens_k={0,140,169,175,275}"


class Flash(torch.autograd.Function):
    """An online softmax that rounds P, out and dS to the dtype of q. Heads are the first axis."""

    @staticmethod
    def forward(ctx, q, k, v, bias, sinks, scale, softcap, fault):
        x = q.float() @ k.float().mT * (1 if fault == "no scale" else scale)
        if fault == "the bias is capped":
            x = x + bias.nan_to_num(neginf=0)
            bias = bias.where(bias.isinf(), 0)
        t = torch.tanh(x / softcap) if softcap else 0 * x
        s = (softcap * t if softcap else x) + bias
        sinks = sinks[:, None, None] * (scale if fault == "the sinks are scaled" else 1)
        top = sinks.clamp(min=-1e30).expand(-1, q.shape[1], 1)
        top = 0 * top if fault in ("no maximum", "the maximum starts at 0") else top
        total, out = (sinks - top).exp(), torch.zeros(*q.shape[:2], v.shape[-1])
        keys = s.shape[-1] // 16 * 16 if fault == "the ragged tail is skipped" else s.shape[-1]
        for first in range(0, keys, _BLOCK):
            block = slice(first, min(first + _BLOCK, keys))
            is_fixed = fault == "no maximum" or (
                fault == "the maximum of the first block" and first
            )
            new = top if is_fixed else top.maximum(s[..., block].amax(-1, True))
            P, shrink = (s[..., block] - new).exp(), (top - new).exp()
            total = total * shrink + P.sum(-1, keepdim=True)
            out = out if fault == "no rescaling between blocks" else out * shrink
            out, top = out + P.to(q.dtype).float() @ v[:, block].float(), new
        divisor = total if fault == "0 / 0 without keys" else total.where(total > 0, 1)
        out, lse = (out / divisor).to(q.dtype), top + total.log()
        ctx.save_for_backward(q, k, v, s, t, sinks, out, lse)
        ctx.scale, ctx.fault = scale, fault
        return out, lse[..., 0]

    @staticmethod
    def backward(ctx, g, lse_grad):
        q, k, v, s, t, sinks, out, lse = (it.float() for it in ctx.saved_tensors)
        dtype, g, fault, lse = g.dtype, g.float(), ctx.fault, lse.nan_to_num(neginf=0)
        delta = (g * out).sum(-1, keepdim=True) * (fault != "no delta in the gradient")
        delta = delta - lse_grad[..., None] * (fault != "no gradient through lse")
        P = (s - lse).exp()
        dS = P * (g @ v.mT - delta)
        dx = (dS if fault == "no slope of the cap" else dS * (1 - t**2)).to(dtype).float()
        dk = dx.mT @ q * (1 if fault == "no scale in the gradient of the keys" else ctx.scale)
        dv, d_sinks = P.to(dtype).float().mT @ g, -((sinks - lse).exp() * delta).sum((1, 2))
        return dx @ k * ctx.scale, dk, dv, dS, d_sinks, None, None, None


def flash(q, k, v, bias, sinks, scale, softcap, fault):
    sinks = torch.full([len(q)], -math.inf) if sinks is None else sinks.float()
    return Flash.apply(q, k, v, bias.expand(len(q), -1, -1), sinks, scale, softcap, fault)


def eager(q, k, v, bias, sinks, scale, softcap, _):
    """transformers' functions, which round the scores at each step."""
    if softcap or (sinks is None and bias.isinf().all(-1).any()):
        raise NotImplementedError("a cap, or a query without keys")
    module = SimpleNamespace(num_key_value_groups=1, training=False, sinks=sinks)
    function = (llama if sinks is None else v4).eager_attention_forward
    out, _ = function(module, q[None], k[None], v[None], bias.to(q.dtype), scale)
    return out[0].transpose(0, 1), None


def _sdpa(q, k, v, bias, sinks, scale, softcap, _):
    if softcap or sinks is not None:
        raise NotImplementedError("a cap, or sinks")
    mask = bias[None].to(q.dtype)
    return scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=scale)[0], None


def _keys_of(n, cache, options, fault):
    if (table := options.get("block_table")) is not None:
        pages = table[n].sort().values if fault == "the pages are in order" else table[n]
        return cache[pages.long()].flatten(0, 1)
    if (edges := options.get("cu_seqlens_k")) is not None:
        return cache[0, 0 if fault == "earlier sequences are seen" else edges[n] : edges[n + 1]]
    return cache[n]


def _bias_of(n, queries, keys, options, fault):
    """[H or 1, queries, keys], with -infinity for a hidden key."""
    first = 0 if options.get("leftpad_k") is None else options["leftpad_k"][n]
    end = keys if options.get("seqused_k") is None else options["seqused_k"][n]
    j, p = torch.arange(keys), torch.arange(queries)[:, None]
    if fault != "causal from the start":
        p = p + (keys if fault == "the queries end with the cache" else end) - queries
    sees = ((j >= first) | (fault == "the left padding is read")).expand(1, queries, keys)
    sees = sees & ((j < end) | (fault == "unused keys are read"))
    if options["causal"]:
        sees = sees & (j < p if fault == "a query misses its own key" else j <= p)
    if options["window"]:
        sees = sees & (j > p - options["window"] - int(fault == "the window is one too long"))
    if (mask := options.get("mask")) is not None:
        sees = sees & (mask[0 if fault == "one mask for the batch" else n % len(mask)] != 0)
    bias = options.get("bias")
    return torch.where(sees, 0.0 if bias is None else bias[n % len(bias)].float(), -math.inf)


def _attention(softmax, q, k, v, options, fault=""):
    (B, Sq, H, D), G = q.shape, k.shape[2]
    groups = torch.arange(H) % G if fault == "head % G" else torch.arange(H) // (H // G)
    width = v.shape[-1] if fault == "the scale comes from Dv" else D
    settings = options.get("sinks"), options["scale"] or width**-0.5, options["softcap"], fault
    edges, outs, lses = options.get("cu_seqlens_q"), [], []
    edges = range(0, B * Sq + 1, Sq) if edges is None else edges.tolist()
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        keys, values = (_keys_of(n, it, options, fault).transpose(0, 1) for it in (k, v))
        keys, values = (it.float()[groups].to(q.dtype) for it in (keys, values))
        bias = _bias_of(n, end - start, keys.shape[1], options, fault)
        out, lse = softmax(
            q.flatten(0, 1)[start:end].transpose(0, 1), keys, values, bias, *settings
        )
        outs.append(out)
        lses.append(lse)
    out = torch.cat(outs, 1).transpose(0, 1).unflatten(0, (B, Sq))
    if not options["return_lse"]:
        return out
    if lse is None:
        raise NotImplementedError("lse")
    lse = torch.cat(lses, 1).unflatten(1, (B, Sq)).transpose(0, 1)
    return out, lse / math.log(2) if fault == "lse in base 2" else lse


@port(
    "attention",
    [
        *SOFTMAX_FAULTS,
        "the maximum of the first block",
        "head % G",
        "causal from the start",
        "a query misses its own key",
        "the window is one too long: sliding",
        "the sinks are scaled: sliding",
        "0 / 0 without keys: Sk=30",
        "the scale comes from Dv: Dv=40",
        "no slope of the cap: softcap=2",
        "the bias is capped: softcap=5 bias=[1,H,Sq,Sk]",
        "lse in base 2: return_lse=true",
        "no gradient through lse: return_lse=true",
        "one mask for the batch: mask=[B,1,Sq,Sk]",
        "unused keys are read: causal=false seqused_k=[B]",
        "the left padding is read: padded",
        "the queries end with the cache: padded",
        "the pages are in order: paged",
        f"earlier sequences are seen: {_PACKED}",
    ],
    subtle=["the maximum starts at 0"],
)
def fused(q, k, v, fault="", **options):
    return _attention(flash, q, k, v, options, fault)


@port("attention")
def transformers_eager(q, k, v, **options):
    return _attention(eager, q, k, v, options)


@port("attention")
def torch_sdpa(q, k, v, **options):
    return _attention(_sdpa, q, k, v, options)


@port(
    "kv_cache_update",
    [
        "the length is that before the write",
        "the first length serves all",
        "the values are the keys",
        "it adds to the cache",
        "the rest is cleared",
        "the pages are in order: paged",
        "the first token's page serves all: paged",
    ],
)
def scatter(k_cache, v_cache, k, v, seqused_k, block_table=None, fault=""):
    (B, n), size = k.shape[:2], k_cache.shape[1]
    ends = seqused_k[:1].expand(B) if fault == "the first length serves all" else seqused_k
    j = ends[:, None] + torch.arange(n) - n * (fault != "the length is that before the write")
    blocks = torch.arange(B)[:, None]
    if block_table is not None:
        table = block_table.sort().values if fault == "the pages are in order" else block_table
        pages = (j[:, :1] if fault == "the first token's page serves all" else j) // size
        blocks = table.gather(1, pages)
    for cache, new in (k_cache, k), (v_cache, k if fault == "the values are the keys" else v):
        if fault == "the rest is cleared":
            cache.zero_()
        cache.index_put_((blocks, j % size), new, accumulate=fault == "it adds to the cache")
