"""sparse_flash_mla beside a masked softmax over all keys in float64."""

import numpy as np
import pytest
import torch

import opwright as opw
from support import assert_identical

B, S, H, D, RATIO, WINDOW, TOPK = 2, 150, 5, 24, 2, 70, 9
ENTRIES = S // RATIO
POSITIONS = torch.arange(S)[:, None]
IN_WINDOW = (torch.arange(S) <= POSITIONS) & (torch.arange(S) > POSITIONS - WINDOW)
COMPLETE = torch.arange(ENTRIES) < (POSITIONS + 1) // RATIO


def operands(dtype=torch.float32):
    source = torch.Generator().manual_seed(0)
    shapes = (B, S, H, D), (B, S, 1, D), (B, ENTRIES, 1, D), (H,)
    return [torch.randn(shape, generator=source).to(dtype).requires_grad_() for shape in shapes]


def choose():
    """Indices as an indexer gives them, and the same as a mask."""
    scores = torch.rand(B, S, ENTRIES, generator=torch.Generator().manual_seed(1))
    best = scores.masked_fill(~COMPLETE, -1).topk(TOPK)
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter(2, best.indices, best.values >= 0)
    return best.indices.masked_fill(best.values < 0, -1)[:, :, None].int(), mask


def ours(q, kv, entries, sinks, **options):
    options = {"cmp_ratio": RATIO, "ori_win_left": WINDOW - 1} | options
    return opw.sparse_flash_mla(q, ori_kv=kv, cmp_kv=entries, sinks=sinks, **options)


def masked(q, kv, entries, sinks, takes):
    keys = torch.cat([kv, entries], 1)[:, :, 0]
    visible = torch.cat([IN_WINDOW.expand(B, -1, -1), takes.expand(B, -1, -1)], 2)[:, :, None]
    scores = (torch.einsum("bshd,bkd->bshk", q, keys) / D**0.5).masked_fill(~visible, -torch.inf)
    lse = torch.logaddexp(scores.logsumexp(3), sinks)
    return torch.einsum("bshk,bkd->bshd", (scores - lse[..., None]).exp(), keys), lse[:, None]


def with_gradients(results, leaves):
    weights = [torch.arange(r.numel()).view_as(r).cos().bfloat16().to(r.dtype) for r in results]
    return *results, *torch.autograd.grad(results, leaves, weights)


@pytest.mark.parametrize("has_indices", [True, False])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
def test_results_and_gradients(has_indices, dtype, tolerance):
    indices, takes = choose() if has_indices else (None, COMPLETE)
    leaves = operands(dtype)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    got = with_gradients(ours(*leaves, cmp_sparse_indices=indices), leaves)
    for mine, want in zip(got, with_gradients(masked(*wide, takes), wide), strict=True):
        assert (mine - want).abs().max() < tolerance * want.abs().max()


def test_gradients_match_finite_differences():
    def loss(leaves):
        out, lse = ours(*leaves, cmp_sparse_indices=choose()[0])
        return out.double().sin().sum() + lse.double().cos().sum()

    leaves = operands()
    for place, grad in enumerate(torch.autograd.grad(loss(leaves), leaves)):
        step = 0.01 * grad / grad.norm()
        up, down = (
            loss([leaf + sign * step if i == place else leaf for i, leaf in enumerate(leaves)])
            for sign in (1, -1)
        )
        assert (up - down).item() / 0.02 == pytest.approx(grad.norm().item(), rel=2e-3)


def test_the_order_of_the_indices_changes_no_bit():
    indices, leaves = choose()[0], operands()
    got, want = (
        with_gradients(ours(*leaves, cmp_sparse_indices=order), leaves)
        for order in (indices, indices.flip(3))
    )
    assert_identical(got, want)


@pytest.mark.parametrize(("first", "end"), [(149, 150), (148, 149), (90, 101), (91, 100)])
def test_a_cache_that_keeps_only_the_window_needs_the_residual(first, end):
    q, kv, entries, sinks = operands()
    piece = q[:, first:end], kv[:, first - WINDOW + 1 : end], entries, sinks
    lengths = {"seqused_cmp_kv": torch.full((B,), end // RATIO)}
    got, _ = ours(*piece, cmp_residual_kv=torch.full((B,), end % RATIO), **lengths)
    torch.testing.assert_close(got, ours(q, kv, entries, sinks)[0][:, first:end])
    with pytest.raises(ValueError, match="give `cmp_residual_kv`"):
        ours(*piece, **lengths)


def test_left_padding_is_not_read_and_gets_no_gradient():
    q, kv, entries, sinks = (leaf.detach() for leaf in operands())
    padded = [torch.cat([torch.full_like(x[:, :7], torch.nan), x], 1) for x in (q, kv)]
    out, lse = ours(
        padded[0], padded[1].requires_grad_(), entries, sinks, leftpad_ori_kv=torch.full((B,), 7)
    )
    assert_identical(out[:, 7:].contiguous(), ours(q, kv, entries, sinks)[0])
    assert not out[:, :7].any()
    assert_identical(lse[0, 0, 0], sinks)
    (grad,) = torch.autograd.grad(out.sum(), padded[1])
    assert grad.isfinite().all()
    assert not grad[:, :7].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cmp_sparse_indices": np.full((1, 2, 1, 3), -2)}, "the least allowed is -1"),
        ({"cmp_sparse_indices": np.full((1, 2, 1, 3), 4)}, "the most allowed is 3"),
        ({"ori_sparse_indices": np.full((1, 2, 1, 3), 6)}, "`ori_sparse_indices` has 6"),
        ({"seqused_ori_kv": np.array([7])}, "`seqused_ori_kv` has 7"),
        ({"seqused_ori_kv": np.array([2]), "leftpad_ori_kv": np.array([3])}, "got 3 and 2"),
        ({"cmp_residual_kv": np.array([1])}, "`cmp_residual_kv` has 1"),
        ({"cmp_topk_length": np.full((1, 2, 1), -1)}, "`cmp_topk_length` has -1"),
        ({"cmp_kv": np.ones((1, 3, 1, 8), np.float32)}, "3 entries are too few for 6 tokens"),
        ({"seqused_cmp_kv": np.array([1])}, "with a `cmp_ratio` of 1"),
        ({"cmp_kv": None, "seqused_cmp_kv": np.array([0])}, "`seqused_cmp_kv` needs `cmp_kv`"),
    ],
)
def test_bad_values_are_refused(options, message):
    q, kv, entries = (np.ones((1, *shape, 8), np.float32) for shape in ((2, 3), (6, 1), (4, 1)))
    with pytest.raises(ValueError, match=message):
        opw.sparse_flash_mla(q, kv, **{"cmp_kv": entries} | options)
