"""Rotary embeddings: in float32, and as transformers rounds them."""

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ports import port


def _positions(input, position_ids):
    return torch.arange(input.shape[-3]) if position_ids is None else position_ids.long()


@port(
    "rope",
    [
        "the other pairing",
        "the other pairing: interleaved=true",
        "it turns back",
        "the gradient turns forward",
        "the positions are ignored",
        "the first sequence's positions serve all",
        "the last position is cut off",
        "the last channels turn: pairs=D//4",
        "the other channels are zeros: pairs=D//4",
    ],
    subtle=["the tables are bfloat16"],
)
def rotated(input, cos, sin, position_ids, interleaved, fault=""):
    at = _positions(input, None if fault == "the positions are ignored" else position_ids)
    at = at[0] if fault == "the first sequence's positions serve all" else at
    at = at.clamp(max=len(cos) - 2) if fault == "the last position is cut off" else at
    cos, sin = (it.bfloat16() if fault == "the tables are bfloat16" else it for it in (cos, sin))
    cos, sin = cos[at][..., None, :].float(), sin[at][..., None, :].float()
    pairs, axis = cos.shape[-1], -1 if interleaved != (fault == "the other pairing") else -2
    start = input.shape[-1] - 2 * pairs if fault == "the last channels turn" else 0
    before, x, after = input.float().tensor_split([start, start + 2 * pairs], -1)

    def turned(x, sin):
        a, b = x.unflatten(-1, (pairs, 2) if axis == -1 else (2, pairs)).unbind(axis)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)

    out = turned(x, -sin if fault == "it turns back" else sin)
    if fault == "the gradient turns forward":
        out = out.detach() + turned(x - x.detach(), -sin)
    after = 0 * after if fault == "the other channels are zeros" else after
    return torch.cat([before, out, after], -1).to(input.dtype)


@port("rope")
def llama_rotated(input, cos, sin, position_ids):
    at, width = _positions(input, position_ids), 2 * cos.shape[1]
    cos, sin = (torch.cat([it, it], -1)[at].to(input.dtype) for it in (cos, sin))
    x = input[..., :width]
    return torch.cat([apply_rotary_pos_emb(x, x, cos, sin, -2)[0], input[..., width:]], -1)
