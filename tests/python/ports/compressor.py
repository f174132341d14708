"""The KV compressor, a sequence at a time."""

import math

import torch
from torch.nn.functional import pad
from transformers.models.deepseek_v4.modeling_deepseek_v4 import compress_kv

from ports import port

_PAGED = "coff=2 start_pos=[B] state_cache=[B*24+1,16,2*C] state_block_table=[B,24]"
_RING = "coff=2 start_pos=[B] cache_mode=3 state_cache=[B+1,11,2*C] state_block_table=[B]"


def _places(b, t, options, fault):
    """The block and the row of each position."""
    table, size = options["state_block_table"], options["state_cache"].shape[1]
    if options["cache_mode"] != 1:
        return table[b].long().expand(len(t)), t % size
    pages = table[b].sort().values if fault == "the pages are in order" else table[b]
    return pages[t // size].long(), t % size


def _store(b, t, rows, options, fault):
    cache, mode, r = options["state_cache"], options["cache_mode"], options["cmp_ratio"]
    blocks, places = _places(b, t, options, fault)
    end = t[-1] + 1 if len(t) else 0
    if mode == 1:
        kept = (blocks > 0) | (fault == "block 0 is written")
    elif mode == 2 or fault == "mode 3 stores as mode 2":
        kept = t >= (end // r - options["coff"] + 1) * r
    else:
        kept = t >= end - cache.shape[1]
    cache[blocks[kept], places[kept]] = rows[kept].detach()


def _pooled(rows, r, coff, fault):
    """rows are [V, Z] of the tokens of whole windows, after those of the window before."""
    slots = rows.unflatten(0, (-1, r)).unflatten(2, (2, coff, -1))
    slots = slots.flip(3) if fault == "the halves are swapped" else slots
    if coff == 2:
        slots = torch.cat([slots[:-1, :, :, :1], slots[1:, :, :, 1:]], 1)
    V, Z = slots[:, :, :, 0].unbind(2)
    Z = Z.mean(2, keepdim=True) if fault == "one weight for all channels" else Z
    top = Z.detach().amax(1, keepdim=True) * (fault != "no maximum")
    weights = (Z - top).exp()
    total = weights.sum(1)
    return (weights * V).sum(1) / (total.detach() if fault == "no gradient of the sum" else total)


def _sequence(b, x, wkv, wgate, ape, options, fault):
    r, coff, C = options["cmp_ratio"], options["coff"], len(wkv)
    start = 0 if options.get("start_pos") is None else int(options["start_pos"][b])
    if options.get("seqused") is not None and fault != "padding is pooled":
        x = x[: options["seqused"][b]]
    t = start + torch.arange(len(x))
    Z = x @ wgate.float().T
    if ape is not None:
        Z = Z + ape[(t - start * (fault == "ape counts from the call")) % r] * (fault != "no ape")
    rows = torch.cat([x @ wkv.float().T, Z], 1)

    before = torch.arange((start // r - coff + 1) * r, start)
    earlier = torch.zeros(len(before), 2 * C)
    earlier[:, C:] = 0 if fault == "empty slots score 0" else -math.inf
    if options.get("state_cache") is not None:
        if fault != "the cache is not read":
            places = _places(b, before[before >= 0], options, fault)
            earlier[before >= 0] = options["state_cache"][places]
        _store(b, t, rows, options, fault)
    rows = torch.cat([earlier, rows])
    whole = len(rows) // r * r
    rows = rows[-whole:] if fault == "the windows end with the call" else rows[:whole]
    return _pooled(rows, r, coff, fault)


@port(
    "compressor",
    [
        "no maximum",
        "no ape",
        "one weight for all channels",
        "no gradient of the sum",
        "the windows end with the call",
        "the halves are swapped: coff=2",
        "empty slots score 0: coff=2",
        "padding is pooled: coff=2 seqused={50,9}",
        "the cache is not read: decode",
        "ape counts from the call: paged",
        f"the pages are in order: {_PAGED}",
        f"block 0 is written: {_PAGED}",
        f"mode 3 stores as mode 2: {_RING}",
    ],
)
def pooling(x, wkv, wgate, ape=None, cu_seqlens=None, fault="", **options):
    r, wide = options["cmp_ratio"], x.float()
    sequences = wide if cu_seqlens is None else wide.split(cu_seqlens.diff().tolist())
    weights = wkv.float(), wgate.float(), ape
    outs = [_sequence(b, it, *weights, options, fault) for b, it in enumerate(sequences)]
    if cu_seqlens is None:
        rows = -(-x.shape[1] // r)
        return torch.stack([pad(it, (0, 0, 0, rows - len(it))) for it in outs]).to(x.dtype)
    out = torch.cat(outs)
    return pad(out, (0, 0, 0, min(len(x), len(x) // r + len(outs)) - len(out))).to(x.dtype)


@port("compressor")
def transformers_pooling(x, wkv, wgate, ape, cmp_ratio, coff):
    """All in the dtype of x."""
    B, S, _ = x.shape
    bias = x.new_zeros(cmp_ratio, len(wkv)) if ape is None else ape.to(x.dtype)
    counts = torch.arange(S + 1).expand(B, -1)
    out = compress_kv(x @ wkv.T, x @ wgate.T, bias, counts, overlap_groups=coff - 1)[0]
    return pad(out[:, : S // cmp_ratio], (0, 0, 0, int(S % cmp_ratio > 0)))
