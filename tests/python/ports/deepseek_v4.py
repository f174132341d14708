"""DeepSeek-V4's sparse attention, indexer and hyper-connections."""

import functools
import itertools
import math

import torch
from torch.nn.functional import one_hot
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from ports import port
from ports.attention import SOFTMAX_FAULTS, eager, flash

# ---- Sparse attention ----


def _given(options, name, b, default):
    return default if options.get(name) is None else options[name][b]


def _listed(indices, rows, fault):
    indices = indices.clamp(min=0) if fault == "-1 is the first entry" else indices
    return one_hot(indices.long() + 1, rows + 1).sum(1)[:, 1:]


def _taken(b, Sq, rows, n, options, fault):
    """How often each query takes each recent key, and then each entry."""
    first = _given(options, "leftpad_ori_kv", b, 0)
    end = _given(options, "seqused_ori_kv", b, rows)
    j, i = torch.arange(rows), torch.arange(Sq)[:, None]
    p = i if fault == "causal from the start" else end - Sq + i
    left = options["ori_win_left"] - (fault == "the window is one too short")
    right = options["ori_win_right"]
    recent = (j >= first) & (j < end) & ((j >= p - left) | (left < 0))
    recent = recent & ((j <= p + right) | (right < 0))
    if (indices := options.get("ori_sparse_indices")) is not None:
        recent = _listed(indices[b, :, 0], rows, fault)
    owned, ratio = _given(options, "seqused_cmp_kv", b, n), options["cmp_ratio"]
    if (indices := options.get("cmp_sparse_indices")) is not None and n:
        most = _given(options, "cmp_topk_length", b, indices.shape[-1])
        entries = _listed(
            indices[b, :, 0].where(torch.arange(indices.shape[-1]) < most, -1), n, fault
        )
    else:
        length = owned * ratio + _given(options, "cmp_residual_kv", b, end - first - owned * ratio)
        complete = (length - Sq + i + (fault != "an entry comes one token late")) // ratio
        entries = torch.arange(n) < _given(options, "cmp_topk_length", b, complete).clamp(max=owned)
    return torch.cat([recent, entries * (fault != "the entries are ignored")], 1)


def _sparse(softmax, q, ori_kv, cmp_kv, options, fault=""):
    (B, Sq, H, D), rows = q.shape, ori_kv.shape[1]
    kv = ori_kv if cmp_kv is None else torch.cat([ori_kv, cmp_kv], 1)
    scale, sinks, outs, lses = options["softmax_scale"] or D**-0.5, options.get("sinks"), [], []
    for b in range(B):
        bias = _taken(b, Sq, rows, kv.shape[1] - rows, options, fault)[None].float().log()
        k = kv[b].transpose(0, 1).expand(H, -1, -1)
        v = k.detach() if fault == "a key's gradient lacks its value's" else k
        arguments = q[b].transpose(0, 1), k, v, bias
        out, lse = softmax(*arguments, sinks, scale, None, fault)
        if lse is None or fault == "lse lacks the sink":
            lse = flash(*arguments, None if fault else sinks, scale, None, "")[1]
        outs.append(out.transpose(0, 1))
        lses.append(lse.T[None])
    return torch.stack(outs), torch.stack(lses)


@port(
    "sparse_flash_mla",
    [
        *SOFTMAX_FAULTS,
        "the sinks are scaled",
        "lse lacks the sink",
        "no gradient through lse",
        "causal from the start",
        "the window is one too short",
        "-1 is the first entry",
        "the entries are ignored",
        "a key's gradient lacks its value's",
        "an entry comes one token late: hca",
    ],
)
def fused_sparse(q, ori_kv, cmp_kv=None, fault="", **options):
    return _sparse(flash, q, ori_kv, cmp_kv, options, fault)


@port("sparse_flash_mla")
def transformers_sparse(q, ori_kv, cmp_kv=None, **options):
    return _sparse(eager, q, ori_kv, cmp_kv, options)


# ---- The indexer ----

_SCORE_FAULTS = ["no ReLU", "the ReLU comes after the weights", "the scores are scaled"]
_PACKED = "B=1 S=70 n=40 cu_seqlens_q={0,1,30,30,70} cu_seqlens_k={0,20,27,30,40}"


def _sequences(q, k, w, options, fault):
    """The scores [queries, entries] of each."""
    (B, S, _, D), n = q.shape, k.shape[1]
    edges = [
        range(0, B * size + 1, size or 1) if options.get(name) is None else options[name].tolist()
        for name, size in (("cu_seqlens_q", S), ("cu_seqlens_k", n))
    ]
    q, k, w = q.flatten(0, 1).float(), k.reshape(-1, D).float(), w.flatten(0, 1).float()[..., None]
    spans = itertools.zip_longest(*map(itertools.pairwise, edges), fillvalue=(0, 0))
    for (start, end), (first, last) in spans:
        keys = k[: last - first] if fault == "all read the first entries" else k[first:last]
        dots, weights = q[start:end] @ keys.T, w[start:end]
        if fault == "the ReLU comes after the weights":
            dots, weights = dots * weights, 1
        if fault != "no ReLU":
            dots = dots.where(dots >= 0 if fault == "a gradient at 0" else dots > 0, 0)
        yield (dots * weights).sum(1) * (D**-0.5 if fault == "the scores are scaled" else 1)


def _seen(b, S, n, options, fault):
    """The number of entries that each query sees."""
    ratio, i = options["cmp_ratio"], torch.arange(S)
    queries, entries = _given(options, "seqused_q", b, S), _given(options, "seqused_k", b, n)
    p = entries * ratio + _given(options, "cmp_residual_k", b, queries % ratio) - queries + i
    p = (i if fault == "causal from the start" else p).where(i < queries, -1)
    if (positions := options.get("positions")) is not None:
        p = positions.flatten()[:S] if options.get("cu_seqlens_q") is not None else positions[b]
    late = {"an entry comes one token late": 0, "an incomplete entry is seen": ratio}.get(fault, 1)
    return ((p + late) // ratio if options["mask_mode"] else n * (p >= 0)).clamp(max=entries)


@port(
    "lightning_indexer",
    [
        *_SCORE_FAULTS,
        "an entry comes one token late",
        "an incomplete entry is seen",
        "hidden entries fill the row",
        "hidden entries score 0",
        "only the first 64 entries compete",
        "causal from the start: decode",
        f"all read the first entries: {_PACKED}",
    ],
)
def sorting(q, k, w, topk, fault="", **options):
    if options.get("positions") is not None and options.get("cu_seqlens_q") is not None:
        raise NotImplementedError("positions of packed sequences")
    rows = []
    for b, scores in enumerate(_sequences(q, k, w, options, fault)):
        seen = _seen(b, *scores.shape, options, fault)[:, None]
        seen = seen.clamp(max=64) if fault == "only the first 64 entries compete" else seen
        hidden = 0 if fault == "hidden entries score 0" else -math.inf
        scores = scores.where(torch.arange(scores.shape[1]) < seen, hidden)
        values, indices = torch.nn.functional.pad(scores, (0, topk), value=-math.inf).topk(topk)
        if fault != "hidden entries fill the row":
            indices = indices.where(indices < seen, -1)
        rows.append((indices.int(), values.where(indices >= 0, -math.inf)))
    indices, values = (torch.cat(it).view(*q.shape[:2], 1, topk) for it in zip(*rows, strict=True))
    return indices, values if options["return_value"] else values[..., :0]


_LOSS_FAULTS = [
    *_SCORE_FAULTS,
    "a gradient at 0",
    "no maximum",
    "-1 is the first entry",
    "the target is normalised",
    f"all read the first entries: {_PACKED}",
]


def _loss(q, k, w, indices, target, options, fault):
    """That of each token, and y."""
    chosen, picked = indices.flatten(0, 2).long().clamp(min=0), []
    for scores in _sequences(q, k, w, options, fault):
        picked.append(torch.nn.functional.pad(scores, (0, 1)).gather(1, chosen[: len(scores)]))
        chosen = chosen[len(scores) :]
    is_real = (indices >= 0) | (fault == "-1 is the first entry")
    scores, t = torch.cat(picked).view(indices.shape).where(is_real, -1e30), target.float()
    if fault == "the target is normalised":
        t = t / t.sum(-1, keepdim=True).clamp(min=1e-9)
    log_y = scores.log_softmax(-1)
    if fault == "no maximum":
        log_y = scores - scores.exp().sum(-1, keepdim=True).clamp(min=1e-30).log()
    entropy = t * t.log() if fault == "0 log 0" else t.xlogy(t) * (fault != "a cross entropy")
    return (entropy - t * log_y).where(is_real, 0).sum((2, 3)), log_y.exp() * is_real


@port("lightning_indexer_loss", [*_LOSS_FAULTS, "0 log 0", "a cross entropy"])
def divergence(q, k, w, sparse_indices, attn_softmax_l1_norm, fault="", **options):
    return _loss(q, k, w, sparse_indices, attn_softmax_l1_norm, options, fault)[0]


@port("sparse_lightning_indexer_kl_loss_grad", [*_LOSS_FAULTS, "a mean over the tokens"])
def divergence_by_autograd(q, k, w, sparse_indices, attn_softmax_l1_norm, fault="", **options):
    leaves = [it.detach().requires_grad_() for it in (q, k, w)]
    with torch.enable_grad():
        loss, y = _loss(*leaves, sparse_indices, attn_softmax_l1_norm, options, fault)
        total = loss.mean() if fault == "a mean over the tokens" else loss.sum()
    gradients = torch.autograd.grad(total, leaves)
    return *gradients, y.detach(), loss.detach() if options["return_loss"] else None


@port(
    "lightning_indexer_target",
    ["a sum over the heads", "no scale", "-1 is the first entry", "exp / exp", "its own softmax"],
)
def shares(q, cmp_kv, cmp_sparse_indices, softmax_lse, softmax_scale, fault=""):
    scale = 1 if fault == "no scale" else softmax_scale or q.shape[-1] ** -0.5
    keys = torch.nn.functional.pad(cmp_kv.float(), (0, 0, 0, 0, 0, 1)).permute(0, 2, 3, 1)
    chosen = cmp_sparse_indices.long().clamp(min=0).expand(*q.shape[:3], -1)
    s, lse = (q.float() @ keys).gather(3, chosen) * scale, softmax_lse[:, 0, ..., None]
    P = s.exp() / lse.exp() if fault == "exp / exp" else (s - lse).exp()
    P = s.softmax(-1) if fault == "its own softmax" else P
    t = P.sum(2, keepdim=True) / (1 if fault == "a sum over the heads" else q.shape[2])
    return t.where((cmp_sparse_indices >= 0) | (fault == "-1 is the first entry"), 0)


# ---- Hyper-connections ----

_NORM_FAULTS = [
    "no eps in the norm",
    "eps outside the root",
    "a norm for each stream",
    "squares in float16",
    "no gradient through the norm",
    "alpha scales the bias too",
    "no eps on the weights: hc_eps=0.01",
]


def _logits(x, phi, alpha, bias, norm_eps, fault):
    """alpha has a factor for each row of phi."""
    squares = (x.half() if fault == "squares in float16" else x.float()).square().float()
    mean = squares.mean(-1 if fault == "a norm for each stream" else (-2, -1), keepdim=True)
    mean = mean.detach() if fault == "no gradient through the norm" else mean
    rms = (mean + norm_eps * (fault != "no eps in the norm")).sqrt()
    rms = mean.sqrt() + norm_eps if fault == "eps outside the root" else rms
    mixes = (x.float() / rms).flatten(-2) @ phi.float().T
    return alpha * (mixes + bias) if fault == "alpha scales the bias too" else alpha * mixes + bias


def _collapsed(x, pre, hc_eps, fault):
    weights = pre.sigmoid() + hc_eps * (fault != "no eps on the weights")
    return (weights[..., None] * x.float()).sum(-2).to(x.dtype)


@port("mhc_head", _NORM_FAULTS)
def head(x, phi, alpha, bias, hc_eps, norm_eps, fault=""):
    return _collapsed(x, _logits(x, phi, alpha, bias, norm_eps, fault), hc_eps, fault)


@port(
    "mhc_pre_sinkhorn",
    [
        *_NORM_FAULTS,
        "no maximum",
        "one maximum for the matrix",
        "post is not doubled",
        "one iteration too few",
        "the rows come last",
        "h_res is transposed",
        "no eps in the iteration",
        "no gradient through the divisors",
    ],
)
def sinkhorn(x, phi, alpha, bias, num_iters, hc_eps, norm_eps, fault="", **_):
    n = x.shape[-2]
    parts = [n, n, n * n]
    alpha = alpha.repeat_interleave(torch.tensor(parts))
    pre, post, res = _logits(x, phi, alpha, bias, norm_eps, fault).split(parts, -1)
    res = res.unflatten(-1, (n, n))
    top = res.amax((-2, -1) if fault == "one maximum for the matrix" else -1, keepdim=True)
    M = (res - top.detach() * (fault != "no maximum")).exp()
    eps = hc_eps * (fault != "no eps in the iteration")
    M = M / M.sum(-1, keepdim=True) + eps
    more = {"one iteration too few": -2, "the rows come last": 1}.get(fault, 0)
    for step in range(2 * num_iters - 1 + more):
        sums = M.sum(step % 2 - 2, keepdim=True) + eps
        M = M / (sums.detach() if fault == "no gradient through the divisors" else sums)
    post = post.sigmoid() * (1 if fault == "post is not doubled" else 2)
    return _collapsed(x, pre, hc_eps, fault), post, M.mT if fault == "h_res is transposed" else M


@functools.cache
def _module(kind, n, C, **settings):
    return kind(DeepseekV4Config(hc_mult=n, hidden_size=C, **settings))


@port("mhc_pre_sinkhorn")
def transformers_connection(x, phi, alpha, bias, num_iters, hc_eps, norm_eps, **_):
    *tokens, n, C = x.shape
    settings = {"hc_sinkhorn_iters": num_iters, "hc_eps": hc_eps, "rms_norm_eps": norm_eps}
    post, res, h_in = torch.func.functional_call(
        _module(v4.DeepseekV4HyperConnection, n, C, **settings),
        {"fn": phi, "scale": alpha, "base": bias},
        x.contiguous().view(1, -1, n, C),
    )
    return h_in.view(*tokens, C), post.view(*tokens, n), res.view(*tokens, n, n)


@port("mhc_head")
def transformers_head(x, phi, alpha, bias, hc_eps, norm_eps):
    *tokens, n, C = x.shape
    return torch.func.functional_call(
        _module(v4.DeepseekV4HyperHead, n, C, hc_eps=hc_eps, rms_norm_eps=norm_eps),
        {"hc_fn": phi, "hc_scale": alpha, "hc_base": bias},
        x.reshape(1, -1, n, C),
    ).view(*tokens, C)


@port(
    "mhc_post",
    ["h_res is not transposed", "x is added too", "h_post is doubled", "no gradient for h_res"],
)
def mixing(x, h_res, h_out, h_post, fault=""):
    """In the dtype of x, as transformers' decoder layer has it."""
    M = h_res.detach() if fault == "no gradient for h_res" else h_res
    mixed = (M if fault == "h_res is not transposed" else M.mT).to(x.dtype) @ x
    post = h_post.to(x.dtype)[..., None] * (1 + (fault == "h_post is doubled"))
    return post * h_out[..., None, :] + (mixed + x if fault == "x is added too" else mixed)
