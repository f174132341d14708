"""The causal convolutions, as sums of shifted tokens in the dtype of x."""

import itertools

import torch
import torch.nn.functional as F

from ports import port

_TAP_FAULTS = ["the taps are reversed", "the bias comes after silu", "silu is x e^x / (1 + e^x)"]


def _convolved(extended, weight, bias, activation, fault, is_tap=None):
    """`extended` starts with the w - 1 tokens before the first."""
    weight = weight.flip(1) if fault == "the taps are reversed" else weight
    terms = extended.unfold(2, weight.shape[1], 1) * weight[:, None]
    y = (terms if is_tap is None else terms * is_tap[:, None]).sum(-1)
    bias = 0 if bias is None else bias[:, None]
    if fault == "the bias comes after silu":
        return F.silu(y) + bias
    y = (y + bias).to(extended.dtype)
    if fault == "silu is x e^x / (1 + e^x)":
        return y * y.exp() / (1 + y.exp())
    return F.silu(y) if activation else y


@port(
    "causal_conv1d_fn",
    [
        *_TAP_FAULTS,
        "the history is lost every 256 tokens",
        "a row starts with the end of the last",
        "the initial states are ignored: stateful",
        "the final states are of x alone: S=2 stateful",
        "taps cross sequences: seq_idx=auto",
        "padding has an output: seq_idx=auto",
    ],
)
def convolution(x, weight, bias=None, seq_idx=None, initial_states=None, fault="", **options):
    (b, dim, S), w = x.shape, weight.shape[1]
    if initial_states is None or fault == "the initial states are ignored":
        initial_states = x.new_zeros(b, dim, w - 1)
    if fault == "a row starts with the end of the last":
        initial_states = x.roll(1, 0)[..., 1 - w :]
    ids = torch.zeros(b, S) if seq_idx is None else seq_idx
    ids = ids + torch.arange(S) // 256 if fault == "the history is lost every 256 tokens" else ids
    extended, all_ids = torch.cat([initial_states.to(x.dtype), x], 2), F.pad(ids, (w - 1, 0))
    is_tap = (all_ids.unfold(1, w, 1) == ids[..., None]) | (fault == "taps cross sequences")
    out = _convolved(extended, weight, bias, options["activation"], fault, is_tap)
    out = out if fault == "padding has an output" else out * (ids >= 0)[:, None]
    extended = F.pad(x, (w - 1, 0)) if fault == "the final states are of x alone" else extended
    return out, (extended * (all_ids == ids[:, -1:])[:, None])[..., S:]


@port(
    "causal_conv1d_update",
    [
        *_TAP_FAULTS,
        "the oldest tokens are read",
        "only w - 1 columns are shifted",
        "the ring is a queue: cache_seqlens=auto",
        "a negative index counts from the end: pooled",
    ],
)
def update(x, conv_state, weight, bias=None, cache_seqlens=None, fault="", **options):
    tokens, length, w = torch.atleast_3d(x), conv_state.shape[2], weight.shape[1]
    rows = options.get("conv_state_indices", torch.arange(len(x))).long()
    has_row = (rows >= 0) | (fault == "a negative index counts from the end")
    is_ring = cache_seqlens is not None and fault != "the ring is a queue"
    start, count = (cache_seqlens, tokens.shape[2]) if is_ring else (0 * rows, 0)
    order = (start[:, None, None].long() + torch.arange(length)).expand(-1, x.shape[1], -1)
    history = conv_state[rows].gather(2, order % length)
    past = history[..., length - w + 1 :]
    past = history[..., : w - 1] if fault == "the oldest tokens are read" else past
    out = _convolved(torch.cat([past, tokens], 2), weight, bias, options["activation"], fault)
    shifted = torch.cat([history, tokens], 2)[..., tokens.shape[2] :]
    if fault == "only w - 1 columns are shifted":
        shifted[..., 0] = history[..., 0]
    conv_state[rows[has_row]] = shifted.scatter(2, (order + count) % length, shifted)[has_row]
    return out.reshape(x.shape)


@port(
    "causal_conv1d_varlen_states",
    ["the last sequence leaks in", "the zeros come last", "the first tokens are kept"],
)
def varlen_states(x, cu_seqlens, state_len, fault=""):
    states = []
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        tokens = x[0 if fault == "the last sequence leaks in" else start : end].T
        tokens = tokens[:, :state_len] if fault == "the first tokens are kept" else tokens
        is_last = fault == "the zeros come last" and end - start < state_len
        zeros = (0, state_len - end + start) if is_last else (state_len, 0)
        states.append(F.pad(tokens, zeros)[:, -state_len:])
    return torch.stack(states)
