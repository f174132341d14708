"""The ops on Mamba-3's decays, on tokens that are scattered to the slots of their chunks."""

import math

import torch
import torch.nn.functional as F

from ports import port

_PACKED = "S=150 cu_seqlens={0,1,70,70,150}"


class _Chunks:
    def __init__(self, tokens, length, edges, fault):
        self.slots, self.length = -(-tokens // length), length
        self.places = torch.arange(tokens)
        if edges is not None:
            self.slots = tokens // length + len(edges) - 1
        if edges is not None and fault != "chunks do not restart with a sequence":
            sequence = torch.bucketize(self.places, edges[1:].long(), right=True)
            start = edges[sequence]
            self.places = self.places - start + (start // length + sequence) * length

    def of(self, x):
        padded = torch.zeros(*x.shape[:2], self.slots * self.length)
        return padded.index_copy(2, self.places, x.float()).unflatten(2, (self.slots, self.length))

    def tokens(self, x):
        return x.flatten(2)[..., self.places]


def _suffix_sums(x):
    return x.flip(-1).cumsum(-1).flip(-1)


def _exp(x, fault):
    x = x.float().clamp(max=0) if fault == "exponents are clamped" else x.float()
    return x.exp2() if fault == "the base is 2" else x.exp()


@port(
    "dacs_segsum",
    [
        "no min",
        "the suffix includes its token",
        "segsum is transposed",
        "segsum is -inf above the diagonal",
        f"chunks do not restart with a sequence: {_PACKED}",
    ],
)
def dacs_segsum(da, chunk_size, cu_seqlens=None, fault=""):
    chunks = _Chunks(da.shape[2], chunk_size, cu_seqlens, fault)
    a = chunks.of(da)
    sums = a.cumsum(-1)
    rest = sums[..., -1:] - sums + (a if fault == "the suffix includes its token" else 0)
    segsum = (sums[..., None] - sums[..., None, :]).tril(-1)
    if fault == "segsum is -inf above the diagonal":
        segsum = segsum + torch.full_like(segsum, -math.inf).triu(1)
    segsum = segsum.mT if fault == "segsum is transposed" else segsum
    results = chunks.tokens(sums), chunks.tokens(rest), segsum
    return [x if fault == "no min" else x.clamp(max=0) for x in results]


_SUM_FAULTS = [
    "the base is 2",
    "exponents are clamped",
    "the prefix includes its token",
    "the suffix excludes its token",
]


@port(
    "bwd_dadt_cumsum_fused",
    [
        *_SUM_FAULTS,
        "a factor of -log2(e)",
        "the chunk is always 64: chunk_size=16",
        f"chunks do not restart with a sequence: {_PACKED}",
    ],
)
def cumsum_gradient(ddA_cs, ddA_cs_rev, dA_cs, dA_cs_rev, chunk_size, fault="", **options):
    length = 64 if fault == "the chunk is always 64" else chunk_size
    chunks = _Chunks(ddA_cs.shape[2], length, options.get("cu_seqlens"), fault)
    later, earlier = (
        chunks.of(gradient * _exp(sums, fault))
        for gradient, sums in ((ddA_cs, dA_cs), (ddA_cs_rev, dA_cs_rev))
    )
    later = F.pad(later, (-1, 1)) if fault == "the suffix excludes its token" else later
    earlier = earlier if fault == "the prefix includes its token" else F.pad(earlier, (1, -1))
    out = chunks.tokens(_suffix_sums(later) + earlier.cumsum(-1))
    out = -math.log2(math.e) * out if fault == "a factor of -log2(e)" else out
    return out.to(options.get("out_dtype", torch.float32))


@port(
    "bwd_segsum_dadt",
    [*_SUM_FAULTS, "dSSdA is not transposed", "ddt_out is overwritten"],
)
def segsum_gradient(dSSdA, segsum, ddt_out, cu_seqlens=None, fault=""):
    chunks = _Chunks(ddt_out.shape[2], dSSdA.shape[-1], cu_seqlens, fault)
    terms = (dSSdA if fault == "dSSdA is not transposed" else dSSdA.mT) * _exp(segsum, fault)
    terms = terms if fault == "the prefix includes its token" else F.pad(terms, (1, -1))
    out = terms.cumsum(-1).tril(-1 if fault == "the suffix excludes its token" else 0).sum(-2)
    out = chunks.tokens(out) + (0 if fault == "ddt_out is overwritten" else ddt_out)
    return out.to(ddt_out.dtype)


@port("bwd_dadt_fused", [*_SUM_FAULTS, "dSSdA is not transposed", "ddt_out is overwritten"])
def fused_gradient(dSSdA, segsum, fault="", **rest):
    so_far = cumsum_gradient(fault=fault, **rest)
    return segsum_gradient(dSSdA, segsum, so_far, rest.get("cu_seqlens"), fault)


@port(
    "bwd_dtrap_ddt",
    [
        "lambda for 1 - lambda",
        "the sigmoid is e^x / (1 + e^x)",
        "dfactor stops every 256 tokens",
        "dfactor crosses rows",
        f"dfactor crosses sequences: {_PACKED}",
    ],
)
def trapezoid_gradient(trap, dt, dfactor, dgamma_diag, cu_seqlens=None, fault=""):
    is_naive = fault == "the sigmoid is e^x / (1 + e^x)"
    lam = trap.exp() / (1 + trap.exp()) if is_naive else trap.sigmoid()
    before = dfactor.roll(1) if fault == "dfactor crosses rows" else F.pad(dfactor, (1, -1))
    if fault == "dfactor stops every 256 tokens":
        before[..., ::256] = 0
    if cu_seqlens is not None and fault != "dfactor crosses sequences":
        before[..., cu_seqlens[cu_seqlens < trap.shape[2]].long()] = 0
    own, rest = dfactor + dgamma_diag, lam if fault == "lambda for 1 - lambda" else 1 - lam
    ddt, dtrap = lam * own + rest * before, dt * (own - before) * lam * (1 - lam)
    return ddt.to(dt.dtype), dtrap.to(trap.dtype)
