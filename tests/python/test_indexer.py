"""The lightning indexer and its loss against their formulas in PyTorch, in float64."""

import math

import pytest
import torch

import opwright as opw
from support import FLOATS, assert_identical


def inputs(B, S, n, H=5, D=12, dtype=torch.float32):
    torch.manual_seed(S + n)
    q, k = torch.randn(B, S, H, D).to(dtype), torch.randn(B, n, 1, D).to(dtype)
    return q, k, torch.randn(B, S, H) / math.sqrt(H * D)


def scores_of(q, k, w):
    dots = torch.einsum("bshd,bnd->bshn", q.double(), k[:, :, 0].double())
    return (dots.relu() * w.double()[..., None]).sum(2)


def assert_chooses(results, q, k, w, seen):
    indices, values = (result[:, :, 0] for result in results)
    scores, topk = scores_of(q, k, w), indices.shape[-1]
    scores = scores.masked_fill(torch.arange(k.shape[1]) >= seen[..., None], -math.inf)
    scores = torch.nn.functional.pad(scores, (0, topk), value=-math.inf)
    best = scores.topk(topk).values
    torch.testing.assert_close(values.double(), best, rtol=0, atol=1e-5)
    torch.testing.assert_close(scores.gather(2, indices % scores.shape[2]), best, rtol=0, atol=1e-5)
    assert torch.equal(indices == -1, best == -math.inf)
    assert not ((indices.sort().values.diff() == 0) & (indices.sort().values[..., 1:] >= 0)).any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("S", [96, 99])
def test_a_prompt_sees_the_entries_that_are_complete(dtype, S):
    q, k, w = inputs(2, S, S // 4, dtype=dtype)
    results = opw.lightning_indexer(q, k, w, 9, cmp_ratio=4)
    assert (results[0].dtype, results[0].shape) == (torch.int32, (2, S, 1, 9))
    assert_chooses(results, q, k, w, torch.arange(1, S + 1) // 4)


def test_the_widths_of_deepseek_v4_past_where_it_starts_to_choose():
    q, k, w = inputs(1, 12, 514, H=64, D=128, dtype=torch.bfloat16)
    results = opw.lightning_indexer(q, k, w, 512, cmp_ratio=4)
    assert_chooses(results, q, k, w, torch.arange(2045, 2057) // 4)


def test_lengths_and_positions_say_the_same_and_padding_is_not_read():
    q, k, w = inputs(2, 6, 20)
    seen = torch.tensor([[18, 19, 19, 19, 19, 20], [6, 7, 7, 7, 0, 0]])
    lengths = {"seqused_q": torch.tensor([6, 4]), "cmp_residual_k": torch.tensor([0, 2])}
    positions = torch.tensor([[74, 75, 76, 77, 78, 79], [26, 27, 28, 29, -1, -1]])
    spoiled_q, spoiled_k = q.clone(), k.clone()
    spoiled_q[1, 4:] = spoiled_k[1, 7:] = math.nan
    for given in lengths | {"seqused_k": torch.tensor([20, 7])}, {"positions": positions}:
        results = opw.lightning_indexer(spoiled_q, spoiled_k, w, 8, cmp_ratio=4, **given)
        assert_chooses(results, q, k, w, seen)
    results = opw.lightning_indexer(q, k, w, 8, cmp_ratio=4, mask_mode=0, positions=positions)
    assert_chooses(results, q, k, w, 20 * (positions >= 0))


def test_steps_and_packed_sequences_have_the_bits_of_a_prompt():
    q, k, w = inputs(2, 42, 21)
    whole = opw.lightning_indexer(q, k, w, 6, cmp_ratio=2)
    for t in 0, 30, 41:
        step = opw.lightning_indexer(q[:, [t]], k[:, : (t + 1) // 2], w[:, [t]], 6, cmp_ratio=2)
        assert_identical(step, tuple(result[:, [t]] for result in whole))
    edges = torch.tensor([0, 42, 84])
    flat = (tensor.flatten(0, 1)[None] for tensor in (q, k, w))
    packed = opw.lightning_indexer(
        *flat, 6, cmp_ratio=2, cu_seqlens_q=edges, cu_seqlens_k=edges // 2
    )
    assert_identical(packed, tuple(result.flatten(0, 1)[None] for result in whole))


def test_without_values_the_same_entries_ascend():
    q, k, w = inputs(2, 60, 30)
    ranked, _ = opw.lightning_indexer(q, k, w, 7, cmp_ratio=2)
    indices, values = opw.lightning_indexer(q, k, w, 7, cmp_ratio=2, return_value=False)
    assert values.numel() == 0
    assert torch.equal(indices % 31, (ranked % 31).sort().values)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mask_mode": 2}, "`mask_mode` must be 0 or 3"),
        ({"seqused_k": [9]}, r"`seqused_k`\[0\] must be in \[0, 8\], got 9"),
        ({"seqused_q": [-1]}, r"`seqused_q`\[0\] must be in \[0, 3\]"),
        ({"seqused_k": [1, 1]}, "`seqused_k` must have shape"),
        ({"cmp_residual_k": [4]}, "`cmp_residual_k` has 4"),
        ({"positions": [[0, 1, 2]], "seqused_q": [3]}, "`positions` goes with neither"),
        ({"cu_seqlens_q": [0, 3]}, "need each other"),
        ({"cu_seqlens_q": [0, 3], "cu_seqlens_k": [0, 9]}, "`cu_seqlens_k` must run from 0 to"),
    ],
)
def test_bad_arguments_are_named(given, message):
    given = {name: torch.tensor(it) if isinstance(it, list) else it for name, it in given.items()}
    with pytest.raises(ValueError, match=message):
        opw.lightning_indexer(*inputs(1, 3, 8), 2, cmp_ratio=4, **given)


# ---- The loss ----


def loss_of(q, k, w, indices, target):
    """Also gives the softmax."""
    indices, is_chosen = indices[:, :, 0].long(), indices[:, :, 0] >= 0
    scores = scores_of(q, k, w).gather(2, indices.clamp(min=0))
    log_y = scores.masked_fill(~is_chosen, -1e30).log_softmax(-1)
    target = target[:, :, 0].double() * is_chosen
    return (target.xlogy(target) - target * log_y).sum(-1), (log_y.exp() * is_chosen)[:, :, None]


def loss_inputs(dtype=torch.float32):
    """The first tokens have no entries, and the target has zeros, and junk where none is chosen."""
    q, k, w = inputs(2, 50, 12, dtype=dtype)
    indices, _ = opw.lightning_indexer(q, k, w, 5, cmp_ratio=4)
    return q, k, w, indices, (torch.rand(indices.shape) - 0.2).relu() / 3


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_loss_and_its_gradients_are_those_of_autograd(dtype):
    *given, indices, target = loss_inputs(dtype)
    ours, wide = [t.requires_grad_() for t in given], [t.detach().double() for t in given]
    want, softmax = loss_of(*(t.requires_grad_() for t in wide), indices, target)

    def assert_close(got, expected):
        for a, b in zip(got, expected, strict=True):
            torch.testing.assert_close(a, b.to(a.dtype), rtol=torch.finfo(a.dtype).eps, atol=1e-5)

    loss, weights = opw.lightning_indexer_loss(*ours, indices, target), torch.randn(2, 50)
    expected = torch.autograd.grad(want, wide, weights.double(), retain_graph=True)
    assert_close([loss, *torch.autograd.grad(loss, ours, weights)], [want, *expected])
    with torch.no_grad():
        fused = opw.sparse_lightning_indexer_kl_loss_grad(*ours, indices, target, return_loss=True)
    assert_close(fused, [*torch.autograd.grad(want.sum(), wide), softmax, want])


def test_the_gradients_agree_with_finite_differences():
    *given, indices, target = loss_inputs()
    grads = opw.sparse_lightning_indexer_kl_loss_grad(*given, indices, target)[:3]
    for i, grad in enumerate(grads):
        step = 1e-7 * torch.randn(grad.shape, dtype=torch.float64)
        ends = ([*given[:i], given[i] + s, *given[i + 1 :]] for s in (step, -step))
        above, below = (loss_of(*end, indices, target)[0].sum() for end in ends)
        assert float((above - below) / 2) == pytest.approx(float((grad * step).sum()), rel=1e-4)


def test_an_index_outside_its_sequence_is_refused():
    q, k, w = inputs(1, 2, 8)
    indices, target = torch.tensor([[[[2]], [[5]]]]), torch.ones(1, 2, 1, 1)
    edges = {"cu_seqlens_q": torch.tensor([0, 1, 2]), "cu_seqlens_k": torch.tensor([0, 3, 8])}
    with pytest.raises(ValueError, match="5 for token 1, whose sequence has 5 entries"):
        opw.lightning_indexer_loss(q, k, w, indices, target, **edges)
    for wrong in indices + 3, indices - 4:
        with pytest.raises(ValueError, match="`sparse_indices` has"):
            opw.lightning_indexer_loss(q, k, w, wrong, target)
        with pytest.raises(ValueError, match="`cmp_sparse_indices` has"):
            opw.lightning_indexer_target(q, k, wrong, torch.zeros(1, 1, 2, 5))


def test_the_target_is_the_mean_probability_of_the_heads():
    q, k, _, indices, _ = loss_inputs()
    scores = torch.einsum("bshd,bnd->bshn", q.double(), k[:, :, 0].double()) / math.sqrt(12)
    lse = scores.logsumexp(-1)[:, None].float()
    want = scores.softmax(-1).mean(2, keepdim=True).gather(3, indices.clamp(min=0)) * (indices >= 0)
    torch.testing.assert_close(opw.lightning_indexer_target(q, k, indices, lse), want.float())
