"""sparse_flash_mla as a masked softmax over all keys."""

import torch

from ports import port

FAULTS = [
    "window of ori_win_left keys",
    "no sink",
    "scaled sink",
    "-1 is entry 0",
    "queries are the first tokens",
    "an entry one token late: cmp_sparse_indices=none",
    "padding is seen: leftpad_ori_kv=auto",
]


def _mask_of(indices, rows):
    return (indices[:, :, 0, :, None] == torch.arange(rows)).any(2)


@port("sparse_flash_mla", FAULTS)
def masked(q, ori_kv, fault=None, **options):
    def get(name, default=None):
        return default if options.get(name) is None else options[name]

    def by_sequence(name, default):
        return get(name, torch.full((len(q),), default))[:, None, None]

    cmp_kv, ratio = get("cmp_kv", ori_kv[:, :0]), get("cmp_ratio", 1)
    queries, Sk, n = q.shape[1], ori_kv.shape[1], cmp_kv.shape[1]
    first, end = by_sequence("leftpad_ori_kv", 0), by_sequence("seqused_ori_kv", Sk)
    used, later = by_sequence("seqused_cmp_kv", n), torch.arange(queries).flip(0)[:, None]
    p = (queries if fault == "queries are the first tokens" else end) - 1 - later
    left = get("ori_win_left", 127) - int(fault == "window of ori_win_left keys")
    right, j = get("ori_win_right", 0), torch.arange(Sk)
    window = ((left < 0) | (j >= p - left)) & ((right < 0) | (j <= p + right)) & (j < end)
    window = window & ((j >= first) | (fault == "padding is seen"))
    if get("ori_sparse_indices") is not None:
        window = _mask_of(get("ori_sparse_indices"), Sk)

    length = end - first
    if get("cmp_residual_kv") is not None:
        length = used * ratio + by_sequence("cmp_residual_kv", 0)
    complete = (length - later - int(fault == "an entry one token late")) // ratio
    takes = torch.arange(n) < torch.minimum(get("cmp_topk_length", complete), used)
    if (indices := get("cmp_sparse_indices")) is not None:
        if get("cmp_topk_length") is not None:
            is_cut = torch.arange(indices.shape[3]) >= get("cmp_topk_length")[..., None]
            indices = indices.masked_fill(is_cut, -1)
        takes = _mask_of(indices.clamp(min=0) if fault == "-1 is entry 0" else indices, n)

    keys, scale = torch.cat([ori_kv, cmp_kv], 1)[:, :, 0].float(), get("softmax_scale")
    scale = scale or q.shape[3] ** -0.5
    scores = torch.einsum("bshd,bkd->bshk", q.float(), keys) * scale
    scores = scores.masked_fill(~torch.cat([window, takes], 2)[:, :, None], -torch.inf)
    if (sinks := get("sinks")) is not None and fault != "no sink":
        sinks = sinks.float() * (scale if fault == "scaled sink" else 1)
        scores = torch.cat([scores, sinks[:, None].expand(*q.shape[:3], 1)], 3)
    lse = scores.logsumexp(3, keepdim=True)
    weights = (scores - lse).exp()[..., : Sk + n].to(q.dtype).float()
    return torch.einsum("bshk,bkd->bshd", weights, keys).to(q.dtype), lse[:, None, :, :, 0]
