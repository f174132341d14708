import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwright as opw
from support import FLOATS, assert_identical

B, H, G, D, Dv = 2, 6, 2, 40, 24


def _qkv(Sq, Sk, dtype=torch.float32):
    """In the [B, heads, S, D] memory of transformers."""
    torch.manual_seed(Sq)
    shapes = (B, H, Sq, D), (B, G, Sk, D), (B, G, Sk, Dv)
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def _eager(q, k, v, *, causal=False, scale=D**-0.5, window=math.inf, softcap=None, **tensors):
    k, v = (x.repeat_interleave(H // G, 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + tensors.get("bias", 0)
    end = tensors.get("seqused_k", torch.tensor(k.shape[1])).view(-1, 1, 1, 1)
    first = tensors.get("leftpad_k", torch.tensor(0)).view(-1, 1, 1, 1)
    key, position = torch.arange(k.shape[1]), end + torch.arange(-q.shape[1], 0)[:, None]
    seen = (first <= key) & (key < end) & (key > position - window)
    seen = seen & ((key <= position) | (not causal)) & (tensors.get("mask", 1) != 0)
    sinks = tensors.get("sinks", torch.full((H,), -math.inf)).view(H, 1, 1)
    scores = torch.cat([scores.where(seen, -math.inf), sinks.expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(3)[..., :-1], v), scores.logsumexp(3)


def _options(name, Sq, Sk):
    return {
        "full": {},
        "causal": {"causal": True, "scale": 0.1},
        "window": {"causal": True, "window": 70, "softcap": 2.0, "sinks": torch.randn(H)},
        "padded": {
            "causal": True,
            "sinks": torch.randn(H),
            "leftpad_k": torch.tensor([Sk - 9, 3]),
            "seqused_k": torch.tensor([Sk, Sk - 5]),
        },
        "terms": {
            "softcap": 5.0,
            "bias": torch.randn(1, H, Sq, Sk),
            "mask": (torch.rand(B, 1, Sq, Sk) < 0.6).view(torch.uint8),
        },
    }[name]


def _with_gradients(function, inputs, grads):
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in inputs.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    results = function(**inputs | leaves)
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return *results, *torch.autograd.grad(results, list(leaves.values()), grads)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("Sq", "Sk"), [(1, 530), (75, 140)])
@pytest.mark.parametrize("name", ["full", "causal", "window", "padded", "terms"])
def test_values_and_gradients_are_torchs(name, Sq, Sk, dtype):
    inputs = dict(zip("qkv", _qkv(Sq, Sk, dtype), strict=True)) | _options(name, Sq, Sk)
    grads = torch.randn(B, Sq, H, Dv).to(dtype), torch.randn(B, H, Sq)
    exact = {name: inputs[name].double() for name in "qkv"}
    want = _with_gradients(_eager, inputs | exact, grads)
    got = _with_gradients(opw.attention, inputs | {"return_lse": True}, grads)
    # Four roundings of half an eps each: `out`, the probabilities, their gradients and the result.
    share = 1e-5 + 2 * torch.finfo(dtype).eps
    for ours, right in zip(got, want, strict=True):
        assert (ours - right).abs().max() <= share * right.abs().max()


def test_autograd_keeps_an_lse_that_is_not_returned():
    q, k, v = (x.requires_grad_() for x in _qkv(30, 30))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    want = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    out = opw.attention(q, k, v, causal=True)
    assert_close(out, want.transpose(1, 2))
    assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, want)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("Sq", [1, 20])
def test_padding_is_not_read_and_a_blind_query_gives_zeros(Sq, dtype):
    q, k, v = _qkv(Sq, 50, dtype)
    ranges = {"leftpad_k": torch.tensor([7, 9]), "seqused_k": torch.tensor([40, 9])}
    want = opw.attention(q[:1], k[:1, 7:40], v[:1, 7:40])
    for x in k, v:
        x[0, :7] = x[0, 40:] = x[1] = math.nan
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, lse = opw.attention(q, k, v, **ranges, return_lse=True)
    assert_identical(out[:1].detach(), want)
    assert not out[1].any()
    assert lse[1].eq(-math.inf).all()
    for grad in torch.autograd.grad(out.sum(), leaves):
        assert grad[0].isfinite().all()
        assert not grad[1].any()


@pytest.mark.parametrize("lengths", [(1, 1), (30, 2)])
def test_packed_and_paged_sequences_are_the_separate_ones(lengths):
    q, k, v = _qkv(30, 48)
    used = torch.tensor([45, 20])
    parts = [(q[b, : lengths[b]], k[b, : used[b]], v[b, : used[b]]) for b in range(B)]
    want = torch.cat([opw.attention(*(x[None] for x in part), causal=True) for part in parts], 1)
    packed = [torch.cat(same)[None] for same in zip(*parts, strict=True)]
    options = {"causal": True, "cu_seqlens_q": torch.tensor([0, *lengths]).cumsum(0)}
    assert_close(opw.attention(*packed, cu_seqlens_k=torch.tensor([0, 45, 65]), **options), want)

    pages = [x.reshape(6, 16, G, -1).flip(0) for x in (k, v)]
    options |= {"block_table": torch.tensor([[5, 4, 3], [2, 1, -1]]), "seqused_k": used}
    assert_close(opw.attention(packed[0], *pages, **options), want)
    with pytest.raises(ValueError, match=r"`block_table` must hold blocks in \[0, 6\), got -1"):
        opw.attention(packed[0], *pages, **options | {"seqused_k": torch.tensor([45, 33])})
    out = opw.attention(packed[0], pages[0].requires_grad_(), pages[1], **options)
    with pytest.raises(ValueError, match="have no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("Sq", [1, 20])
def test_huge_scores_choose_one_value(Sq):
    q, k, v = _qkv(Sq, 300)
    want = _eager(q.double() * 1e15, k.double(), v.double())[0]
    assert_close(opw.attention(q * 1e15, k, v), want.float())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": torch.ones(B, 4, 5, D)}, "G a divisor of H"),
        ({"q": torch.ones(3, 4, H, D)}, "a row for each sequence"),
        ({"bias": torch.ones(1, G, 4, 9)}, "`bias` must have shape"),
        ({"mask": torch.ones(4, 9, dtype=torch.uint8)}, "`mask` must have shape"),
        ({"leftpad_k": torch.tensor([0, 10])}, "0 <= `leftpad_k` <= `seqused_k` <= 9"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, "needs `cu_seqlens_q`"),
        (
            {"q": torch.ones(1, 4, H, D), "cu_seqlens_q": torch.tensor([0, 5, 4])},
            "`cu_seqlens_q` must not decrease",
        ),
    ],
)
def test_refusals(change, words):
    with pytest.raises(ValueError, match=words):
        opw.attention(**dict(zip("qkv", _qkv(4, 9), strict=True)) | change)


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_a_gradient_that_a_huge_bias_would_spoil_is_refused(hidden):
    q, k, v = _qkv(4, 9)
    v.requires_grad_()
    bias, grad = torch.zeros(1, 1, 4, 9), torch.ones(B, 4, H, Dv)
    bias[:, :, 2] = hidden
    with pytest.raises(ValueError, match="query 2 has an `lse`"):
        opw.attention(q, k, v, bias=bias).backward(grad)
    grad[:, 2] = 0
    (got,) = torch.autograd.grad(opw.attention(q, k, v, bias=bias), v, grad)
    assert_close(got, *torch.autograd.grad(opw.attention(q, k, v), v, grad))


@pytest.mark.parametrize("dtype", FLOATS)
def test_steps_through_a_cache_attend_to_all_tokens_so_far(dtype):
    q, k, v = _qkv(9, 9, dtype)
    caches = [torch.full((B, G, 12, n), math.nan, dtype=dtype).transpose(1, 2) for n in (D, Dv)]
    for start, end in ((0, 7), (7, 8), (8, 9)):
        new, used = slice(start, end), torch.full((B,), end)
        assert opw.kv_cache_update(*caches, k[:, new], v[:, new], seqused_k=used) is None
        got = opw.attention(q[:, new], *caches, causal=True, seqused_k=used)
        assert_close(got, opw.attention(q[:, new], k[:, :end], v[:, :end], causal=True))
    assert_identical([cache[:, :9] for cache in caches], [k, v])
    assert all(cache[:, 9:].isnan().all() for cache in caches)


def test_a_cache_loses_no_gradient_silently():
    _, k, v = _qkv(3, 3)
    caches, used = [torch.zeros_like(k), torch.zeros_like(v)], torch.full((B,), 3)
    with pytest.raises(RuntimeError, match="no gradient for `v`"):
        opw.kv_cache_update(*caches, k, v.requires_grad_(), seqused_k=used)
    assert not caches[0].any()
    loss = (torch.ones(1, requires_grad=True) * caches[0]).sum()
    with torch.no_grad():
        opw.kv_cache_update(*caches, k, v, seqused_k=used)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
