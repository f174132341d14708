"""Linear layers and embeddings with float weights."""

import torch
import torch.nn.functional as F

from ports import port

_ANY_PRODUCT = [
    "the tail of k is skipped",
    "no bias",
    "each part of k adds the bias",
    "the sums are bfloat16",
    "the last rows are missing from the weight's gradient",
    "the weight is transposed: n=64 k=64",
]


@port("linear", _ANY_PRODUCT, subtle=["the factors are float16"])
@port(
    "block_diagonal_linear", [*_ANY_PRODUCT, "one bias for all blocks", "the blocks are reversed"]
)
def product(input, weight, bias, fault=""):
    """In parts of k, and with the bias as an op of its own."""
    x, w = (
        it.half().float() if fault == "the factors are float16" else it.float()
        for it in (input, weight)
    )
    w = w.mT if fault == "the weight is transposed" else w
    w = w.flip(0) if fault == "the blocks are reversed" else w
    formula = "...k,nk->...n" if w.ndim == 2 else "...bk,bnk->...bn"
    parts = list(zip(x.split(64, -1), w.split(64, -1), strict=True))
    parts = parts[:-1] if fault == "the tail of k is skipped" else parts
    out = 0
    for part in parts:
        out = out + torch.einsum(formula, *part)
        out = out.bfloat16().float() if fault == "the sums are bfloat16" else out
    if fault == "the last rows are missing from the weight's gradient":
        out = torch.cat([out[:32], torch.einsum(formula, x[32:], w.detach())])
    if bias is None or fault == "no bias":
        return out.to(input.dtype)
    bias = bias[0] if fault == "one bias for all blocks" else bias
    bias = bias * len(parts) if fault == "each part of k adds the bias" else bias
    return (out.to(input.dtype) + bias).to(input.dtype)


@port("linear")
def torch_linear(input, weight, bias):
    if bias is not None and bias.dtype != input.dtype:
        raise NotImplementedError("one dtype")
    return F.linear(input, weight, bias)


@port("block_diagonal_linear")
def torch_einsum(input, weight, bias):
    out = torch.einsum("...bk,bnk->...bn", input, weight)
    return out if bias is None else (out + bias).to(input.dtype)


@port(
    "embedding",
    [
        "a repeated id counts once",
        "id 0 is always padding",
        "the last id is cut off",
        "ids are bytes",
        "the padding gets a gradient: padding_idx=3",
        "the padding gets a gradient: padding_idx=-2",
        "the padding gives zeros: padding_idx=0",
        "no scale in the gradient: scale=11.3",
    ],
)
def looked_up(input, weight, padding_idx, scale, fault=""):
    ids = input % 256 if fault == "ids are bytes" else input
    ids = ids.clamp(max=len(weight) - 2) if fault == "the last id is cut off" else ids
    padding = {"id 0 is always padding": 0, "the padding gets a gradient": None}.get(
        fault, padding_idx
    )
    rows = F.embedding(
        ids, weight, padding, scale_grad_by_freq=fault == "a repeated id counts once"
    )
    if fault == "the padding gives zeros":
        rows = rows * (ids != padding)[..., None]
    if fault == "no scale in the gradient":
        return scale * rows.detach() + (rows - rows.detach())
    return scale * rows
