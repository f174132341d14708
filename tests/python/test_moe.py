"""The ops of the mixture-of-experts family, against worked examples and plain PyTorch."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opwright as opw
from support import FLOATS, assert_identical, codes

both_ways = pytest.mark.parametrize("ops", [opw, opw.reference], ids=["kernel", "reference"])
tensor = torch.tensor


def assert_near(got, want, share=1e-5):
    atol = share * float(want.detach().abs().max()) if want.numel() else 0
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=atol)


def assert_same_gradients(ours, plain, leaves, share=1e-5):
    """`plain` gets the leaves in float64."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    got, want = ours(*leaves), plain(*wide)
    assert_near(got, want, share)
    grad = torch.randn_like(got)
    gradients = (
        torch.autograd.grad(got, leaves, grad),
        torch.autograd.grad(want, wide, grad.double()),
    )
    for left, right in zip(*gradients, strict=True):
        assert_near(left, right, share)


@pytest.fixture
def threads():
    yield opw.set_num_threads
    opw.set_num_threads(0)


@st.composite
def routes(draw):
    experts, tokens, k = draw(st.integers(1, 6)), draw(st.integers(0, 30)), draw(st.integers(1, 3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1 << 30)))
    index = torch.randint(-1, experts, (tokens, k), generator=generator)
    return experts, index, torch.randint(1, 5, (tokens, k), generator=generator) / 4


# ---- Paddle's ops ----


@both_ways
@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_paddles_examples(ops, dtype):
    def array(*values):
        return np.array(values, dtype)

    quota = array(0, 3, 1, 3, 0, 0, 0, 0)
    pruned = ops.prune_gate_by_capacity(array(1, 3, 3, 3, 3, 2, 1, 1), quota, 8, 1)
    assert_identical(pruned, array(1, 3, 3, 3, -1, 2, 1, 1))
    assert_identical(quota, array(0, 3, 1, 3, 0, 0, 0, 0))
    pruned = ops.prune_gate_by_capacity(array(-1, 0, 0, 1), np.int64([1, 0]), 1, 2)
    assert_identical(pruned, array(-1, 0, -1, -1))
    assert_identical(ops.prune_gate_by_capacity(array(), quota, 4, 2), array())

    ids = array([0, 2], [0, 2])
    assert_identical(ops.number_count(ids, 6), array(2, 0, 2, 0, 0, 0))
    assert_identical(ops.number_count(array(-1, 2, 1, -7), 2), array(0, 1))
    grants = ops.limit_by_capacity(array(1, 2, 2, 8, 3, 6), array(5, 5, 5), 2)
    assert_identical(grants, array(1, 2, 2, 4, 3, 3))
    assert_identical(ops.assign_pos(ids, array(2, 2, 4, 4), array(4)), array(0, 2, 1, 3))
    assert_identical(ops.assign_pos(array(1, -3, 0), array(1, 2)), array(2, 0, -1))

    prob, values = np.float64([0.5, 0.5, 0.5]), np.float64([[0, 0.25], [1, 0.25 - 1e-12], [0, 0.3]])
    ids = array([0, 1], [2, 3], [4, 5])
    assert ops.random_routing(prob, values, ids, out=ids) is ids
    assert_identical(ids, array([0, 1], [2, -1], [4, 5]))


def test_pruning_goes_by_its_legacy_names():
    ids, out = tensor([1, 1, 0]), torch.zeros(3, dtype=torch.int64)
    names = {"GateIdx": ids, "ExpertCount": tensor([1, 1]), "NewGateIdx": out}
    opw.call("prune_gate_by_capacity", **names, n_expert=2, n_worker=1)
    assert out.tolist() == [1, -1, 0]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_the_earliest_routes_win_at_any_thread_count(threads, dtype):
    ids, quota = torch.randint(-1, 48, (100_000, 3), dtype=dtype), torch.randint(-9, 9000, (2, 24))
    order = ids.flatten().argsort(stable=True)
    by_expert = ids.flatten()[order].long()
    place = torch.arange(len(order)) - torch.searchsorted(by_expert, by_expert)
    want = ids.flatten().index_fill(0, order[place >= quota.flatten()[by_expert]], -1)
    listed = F.pad(order[by_expert >= 0], (0, int((ids < 0).sum())), value=-1)
    for count in (1, 2, 7):
        threads(count)
        assert_identical(opw.prune_gate_by_capacity(ids, quota, 24, 2), want.view(ids.shape))
        counts = opw.number_count(ids, 48)
        assert counts.tolist() == by_expert[by_expert >= 0].bincount().tolist()
        assert_identical(opw.assign_pos(ids, counts.cumsum(0)), listed)


@given(routes(), st.data())
def test_no_expert_exceeds_its_quota_and_pruning_twice_changes_nothing(drawn, data):
    experts, index, _ = drawn
    quotas = st.sampled_from([-(2**63), -1, 0, 1, 2, 5, 2**63 - 1])
    quota = tensor(data.draw(st.lists(quotas, min_size=experts, max_size=experts)))
    pruned = opw.prune_gate_by_capacity(index, quota, experts, 1)
    demand = opw.number_count(index, experts)
    assert_identical(opw.number_count(pruned, experts), demand.minimum(quota.clamp(min=0)))
    assert ((pruned == index) | (pruned == -1)).all()
    assert_identical(opw.prune_gate_by_capacity(pruned, quota, experts, 1), pruned)


def test_positions_are_checked_past_the_first_thousands_of_experts():
    ids = tensor([4999, 0, 2048])
    sums = opw.number_count(ids, 5000).cumsum(0)
    assert opw.assign_pos(ids, sums).tolist() == [1, 2, 0]
    with pytest.raises(ValueError, match=r"`cum_count\[4000\]` must be 2 to agree with `x`, got 3"):
        opw.assign_pos(ids, sums.index_fill(0, tensor(4000), 3))


# ---- The gate ----


SCORINGS = {
    "softmax": lambda z: z.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda z: F.softplus(z).sqrt(),
}


def plain_gate(logits, k, scoring, normalize, bias, groups, top_groups, group_top_k):
    scores = SCORINGS[scoring](logits)
    values = (scores + bias).detach().unflatten(1, (groups, -1))
    best = values.topk(group_top_k).values.sum(2).topk(top_groups).indices
    is_allowed = F.one_hot(best, groups).sum(1).bool()
    index = values.masked_fill(~is_allowed[..., None], -math.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, index)
    return index, 2.5 * weights / (weights.sum(1, True) + 1e-20 if normalize else 1)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("groups", [(1, 1, 1), (8, 3, 1), (4, 2, 2)])
def test_the_gate_is_that_of_the_models(scoring, normalize, groups):
    logits, bias = torch.randn(50, 40), torch.randn(40) / 9 - 2  # so that all values are negative
    options = dict(zip(("num_groups", "top_groups", "group_top_k"), groups, strict=True))

    def ours(z):
        return opw.moe_gate(
            z, 4, bias=bias, scoring=scoring, normalize=normalize, scale=2.5, **options
        )

    def plain(z):
        return plain_gate(z, 4, scoring, normalize, bias, *groups)

    assert_identical(ours(logits)[0], plain(logits.double())[0])
    assert_same_gradients(lambda z: ours(z)[1], lambda z: plain(z)[1], [logits])


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_given_experts_count_each_time(scoring, normalize):
    logits, table, ids = torch.randn(30, 5), torch.randint(5, (9, 6)), torch.randint(8, (30,))
    table[8] = 99  # no token reads this row
    options = {"scoring": scoring, "normalize": normalize, "scale": 1.5}

    def ours(z):
        return opw.moe_gate(z, 6, expert_ids=table.int(), token_ids=ids, **options)

    def plain(z):
        weights = SCORINGS[scoring](z).gather(1, table[ids])
        return 1.5 * weights / (weights.sum(1, True) + 1e-20 if normalize else 1)

    assert_identical(ours(logits)[0], table[ids])
    assert_identical(ours(logits), opw.moe_gate(logits, 6, expert_ids=table[ids], **options))
    assert_same_gradients(lambda z: ours(z)[1], plain, [logits])


def test_sqrtsoftplus_has_the_slopes_of_finite_differences():
    z, ids = torch.randn(20, 5).mul(512).round() / 128, torch.randint(5, (20, 3))
    options, grad, step = {"scoring": "sqrtsoftplus", "normalize": True}, torch.randn(20, 3), 2**-6

    def loss(z):
        return (opw.moe_gate(z, 3, expert_ids=ids, **options)[1].double() * grad).sum(1)

    want = torch.stack([loss(z + it) - loss(z - it) for it in torch.eye(5) * step], 1) / (2 * step)
    assert_near(opw.moe_gate_grad(z, ids, grad, 3, **options), want, 2e-4)


@both_ways
@pytest.mark.parametrize("normalize", [False, True])
def test_sqrtsoftplus_lasts_where_softplus_underflows_and_then_has_no_slope(ops, normalize):
    z = tensor([[-19.0, -21], [-90, -92], [-110, -120], [1e30, 30], [-1e4, -math.inf]])
    options, grad = {"scoring": "sqrtsoftplus", "normalize": normalize}, tensor([[1.0, -2]] * 5)
    index, weights = ops.moe_gate(z, 2, **options)
    z_grad = ops.moe_gate_grad(z, index, grad, 2, **options)
    wide = z[:4].double().requires_grad_()
    want = F.softplus(wide, threshold=50).sqrt()
    want = want / (want.sum(1, True) + 1e-20) if normalize else want
    want.backward(grad[:4])
    torch.testing.assert_close(weights[:4], want.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(z_grad[:4], wide.grad.float(), rtol=1e-5, atol=1e-40)
    assert weights[4].tolist() == z_grad[4].tolist() == [0, 0]


@both_ways
def test_ties_go_to_the_lower_id_and_nan_comes_first(ops):
    index, weights = ops.moe_gate(tensor([[0, 1, -0.0, 1, 0]]).bfloat16(), 4)
    assert (index.tolist(), weights.dtype) == ([[1, 3, 0, 2]], torch.float32)
    logits = tensor([[0, math.inf, -math.nan, -math.inf]])
    assert ops.moe_gate(logits, 4, scoring="sigmoid")[0].tolist() == [[2, 1, 0, 3]]
    index, weights = ops.moe_gate(logits, 2)
    assert index.tolist() == [[0, 1]]
    assert weights.isnan().all()
    assert ops.moe_gate(torch.zeros(1, 6), 2, num_groups=3)[0].tolist() == [[0, 1]]


@both_ways
def test_scores_that_are_equal_in_float32_tie(ops):
    assert ops.moe_gate(tensor([[20.0, 30, 25]]), 2, scoring="sigmoid")[0].tolist() == [[0, 1]]
    assert ops.moe_gate(tensor([[-200.0, -150, 0]]), 2)[0].tolist() == [[2, 0]]


def test_one_normalized_weight_gives_the_router_no_gradient():
    logits = torch.randn(9, 5, requires_grad=True)
    weights = opw.moe_gate(logits, 1, normalize=True)[1]
    weights.backward(torch.randn(9, 1))
    assert (weights == 1).all()
    assert not logits.grad.any()


def test_the_losses_follow_their_formulas():
    logits = torch.randn(100, 6)
    counts = opw.number_count(opw.moe_gate(logits, 2)[0], 6)

    def plain(z):
        balance = 6 / (2 * 100 * 100) * (counts * z.softmax(1).sum(0)).sum()
        return torch.stack([balance, z.logsumexp(1).square().mean()])

    assert_same_gradients(lambda z: torch.stack(opw.moe_router_loss(z, counts)), plain, [logits])
    assert_same_gradients(
        lambda z: opw.moe_router_loss(z, counts)[0], lambda z: plain(z)[0], [logits]
    )
    assert opw.moe_router_loss(logits[:0], counts * 0) == (0, 0)


# ---- Dropping, and the layer step by step ----

INDEX, WEIGHTS = tensor([[0, 1], [0, 1], [1, 0]]), tensor([[0.6, 0.4], [0.55, 0.45], [0.7, 0.3]])


def step_by_step(ops, x, index, weights, matrices):
    rows, offsets, _, row_of_route = ops.moe_permute(x, index, len(matrices))
    return ops.moe_unpermute(ops.grouped_matmul(rows, matrices, offsets), row_of_route, weights)


@both_ways
@pytest.mark.parametrize(
    ("policy", "kept", "out"),
    [
        ("position", [[0, 1], [0, 1], [-1, -1]], [4.6, 10.1, 0]),
        ("choice", [[0, 1], [0, -1], [1, -1]], [4.6, 1.1, 21]),
        ("weight", [[0, -1], [0, 1], [1, -1]], [0.6, 10.1, 21]),
    ],
)
def test_the_three_policies(ops, policy, kept, out):
    index, weights = ops.moe_drop_routes(INDEX, WEIGHTS, 2, 2, policy)
    assert index.tolist() == kept
    x, matrices = tensor([[1.0], [2], [3]]), tensor([[[1.0]], [[10]]])
    assert_near(step_by_step(ops, x, index, weights, matrices)[:, 0], tensor(out))


def test_the_gradients_of_the_worked_example():
    x, weights = tensor([[1.0], [2], [3]], requires_grad=True), WEIGHTS.clone().requires_grad_()
    kept = opw.moe_drop_routes(INDEX, weights, 2, 2, "weight")
    step_by_step(opw, x, *kept, tensor([[[1.0]], [[10]]])).sum().backward()
    assert weights.grad.tolist() == [[1, 0], [2, 20], [30, 0]]
    assert_near(x.grad[:, 0], tensor([0.6, 5.05, 7]))


@both_ways
def test_what_broke_other_gates(ops):
    routed = ops.moe_gate(tensor([[-1.0, -2], [-3, -1]]), 1)
    assert ops.moe_drop_routes(*routed, 2, 1, "weight")[0].tolist() == [[0], [1]]
    assert ops.moe_drop_routes(routed[0], -routed[1], 2, 1, "weight")[0].tolist() == [[0], [1]]
    routed = ops.moe_gate(torch.randn(2, 2), 2)
    for policy in ("position", "choice", "weight"):
        torch.testing.assert_close(ops.moe_drop_routes(*routed, 2, 4, policy), routed)
    with pytest.raises(ValueError, match='must be position, choice or weight, got "probs"'):
        ops.moe_drop_routes(*routed, 2, 4, "probs")
    tied = torch.zeros(5, 1, dtype=torch.int64), torch.ones(5, 1)
    assert ops.moe_drop_routes(*tied, 1, 2, "weight")[0].flatten().tolist() == [0, 0, -1, -1, -1]


@given(routes(), st.integers(0, 12), st.sampled_from(["position", "choice", "weight"]))
def test_dropping_fills_each_expert_and_happens_once(drawn, capacity, policy):
    experts, index, weights = drawn
    kept = opw.moe_drop_routes(index, weights, experts, capacity, policy)
    demand = opw.number_count(index, experts)
    assert_identical(opw.number_count(kept[0], experts), demand.clamp(max=capacity))
    assert_identical(kept[1], weights * (kept[0] >= 0))
    torch.testing.assert_close(opw.moe_drop_routes(*kept, experts, capacity, policy), kept)
    if policy != "weight":
        turn = torch.t if policy == "choice" else torch.clone
        quota = torch.full((experts,), capacity)
        assert_identical(turn(kept[0]), opw.prune_gate_by_capacity(turn(index), quota, experts, 1))


def test_renormalizing_divides_by_what_is_left():
    index = torch.randint(4, (30, 3))
    stays = opw.moe_drop_routes(index, torch.ones(30, 3), 4, 15)[0] >= 0
    assert not stays[-1].any()
    assert_same_gradients(
        lambda w: opw.moe_drop_routes(index, w, 4, 15, renormalize=True)[1],
        lambda w: w * stays / (w * stays).sum(1, True).clamp(min=2**-23),
        [torch.rand(30, 3)],
    )


@given(routes())
def test_unpermute_undoes_permute(drawn):
    experts, index, weights = drawn
    x, k = torch.randint(-9, 9, (len(index), 5)).float(), index.shape[1]
    rows, offsets, route_of_row, row_of_route = opw.moe_permute(x, index, experts)
    used = int(offsets[-1])
    assert_identical(route_of_row, opw.assign_pos(index, offsets[1:]))
    assert_identical(rows[:used], x[route_of_row[:used] // k])
    assert not rows[used:].any()
    kept = index >= 0
    poisoned = weights.masked_fill(~kept, math.nan)
    want = x * (weights * kept).sum(1, True)
    assert_identical(opw.moe_unpermute(rows, row_of_route, poisoned), want)
    assert_identical(opw.moe_unpermute(rows[:used], row_of_route), x * kept.sum(1, True))


def test_the_steps_have_the_gradients_of_torch():
    index = torch.randint(-1, 3, (40, 2))

    def ours(x, weights, matrices, bias):
        rows, offsets, _, row_of_route = opw.moe_permute(x, index, 4)
        results = opw.grouped_matmul(rows, matrices, offsets, bias)
        return opw.moe_unpermute(results, row_of_route, weights)

    def plain(x, weights, matrices, bias):
        results = torch.einsum("tjnk,tk->tjn", matrices[index], x) + bias[index]
        return (results * (weights * (index >= 0))[..., None]).sum(1)

    leaves = torch.randn(40, 33), torch.rand(40, 2), torch.randn(4, 20, 33), torch.randn(4, 20)
    assert_same_gradients(ours, plain, leaves)


# ---- Whole experts ----


def plain_experts(index, activate, x, weights, gate_up, down, gate_up_bias=None, down_bias=None):
    out = torch.zeros_like(x)
    for e in range(len(down)):
        token, choice = torch.where(index == e)
        first = F.linear(x[token], gate_up[e], None if gate_up_bias is None else gate_up_bias[e])
        second = F.linear(activate(first), down[e], None if down_bias is None else down_bias[e])
        out = out.index_add(0, token, second * weights[token, choice, None])
    return out


def gated(function):
    return lambda gate_up: function(*gate_up.chunk(2, -1))


def gpt_oss(gate_up):
    gate, up = gate_up[..., ::2].clamp(max=1), gate_up[..., 1::2].clamp(-1, 1)
    return (up + 1) * gate * torch.sigmoid(gate * 1.702)


VARIANTS = {
    "swiglu": ({}, gated(lambda g, u: F.silu(g) * u)),
    "gpt-oss": (
        {"gate_layout": "interleaved", "alpha": 1.702, "limit": 1, "up_offset": 1},
        gpt_oss,
    ),
    "deepseek-v4": ({"limit": 1}, gated(lambda g, u: F.silu(g.clamp(max=1)) * u.clamp(-1, 1))),
    "step": (
        {"limit": 1, "limit_after_activation": True},
        gated(lambda g, u: F.silu(g).clamp(max=1) * u.clamp(-1, 1)),
    ),
    "nemotron-h": ({"gate_layout": "none", "activation": "relu2"}, lambda u: u.relu().square()),
    "geglu": ({"activation": "gelu"}, gated(lambda g, u: F.gelu(g) * u)),
    "gemma": (
        {"activation": "gelu_tanh"},
        gated(lambda g, u: F.gelu(g, approximate="tanh") * u),
    ),
    "reglu": ({"activation": "relu"}, gated(lambda g, u: g.relu() * u)),
}


def expert_weights(experts, hidden, width, channels, dtype=torch.float32, is_transposed=False):
    def matrices(n, k):
        made = (torch.randn(experts, n, k) / k**0.5).to(dtype)
        return made.mT.contiguous().mT if is_transposed else made

    return matrices(channels, hidden), matrices(hidden, width)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_are_those_of_the_models(variant, is_transposed):
    options, activate = VARIANTS[variant]
    channels = 40 if options.get("gate_layout") == "none" else 80
    index = tensor([-1, 0, 0, 0, 0, 0, 0, 1, 3, 5])[torch.randint(10, (30, 2))]

    def ours(x, weights, gate_up, down, gate_up_bias, down_bias):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return opw.moe_experts(x, index, weights, gate_up, down, **biases, **options)

    matrices = expert_weights(5, 72, 40, channels, is_transposed=is_transposed)
    leaves = torch.randn(30, 72), torch.rand(30, 2), *matrices
    biases = torch.randn(5, channels), torch.randn(5, 72)
    assert_same_gradients(ours, lambda *a: plain_experts(index, activate, *a), leaves + biases)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_busy_expert_among_idle_ones(threads, dtype, is_transposed):
    index = torch.stack([torch.ones(700, dtype=torch.int64), torch.randint(40, (700,))], 1)
    index[index > 8] = 8
    matrices = expert_weights(8, 256, 96, 192, dtype, is_transposed)
    leaves = [torch.randn(700, 256).to(dtype), torch.rand(700, 2), *matrices]

    def ours(x, *rest):
        return opw.moe_experts(x, index, *rest)

    share = max(2 * torch.finfo(dtype).eps, 1e-5)
    activate = VARIANTS["swiglu"][1]
    assert_same_gradients(ours, lambda *a: plain_experts(index, activate, *a), leaves, share)
    results = []
    for count in (1, 2, 64):
        threads(count)
        out = ours(*(leaf.requires_grad_() for leaf in leaves))
        results.append((out, *torch.autograd.grad(out, leaves, out.detach())))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    assert [grad.stride() for grad in results[0][3:]] == [m.stride() for m in matrices]


def test_skipped_routes_and_idle_experts_are_never_read():
    gate_up, down = expert_weights(3, 16, 8, 16)
    gate_up[1] = down[1] = math.nan
    x, index = torch.randn(3, 16), tensor([[0, -1], [3, -1], [3, 2]])
    x[1] = math.nan
    weights = torch.rand(3, 2).masked_fill((index < 0) | (index == 3), math.nan)
    leaves = [leaf.requires_grad_() for leaf in (x, weights, gate_up, down)]
    out = opw.moe_experts(x, index, *leaves[1:])
    for result in (out, *torch.autograd.grad(out.sum(), leaves)):
        assert result[::2].isfinite().all()
        assert not result[1].any()


def test_no_tokens_give_gradients_of_zero():
    x, routes = torch.empty(0, 16), (torch.empty(0, 2, dtype=torch.int64), torch.empty(0, 2))
    matrices = [m.requires_grad_() for m in expert_weights(3, 16, 8, 16)]
    out = opw.moe_experts(x, *routes, *matrices)
    assert out.shape == (0, 16)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), matrices))


@both_ways
@pytest.mark.parametrize(("tokens", "k"), [(2**40, 0), (0, 2**40)])
def test_a_huge_axis_of_an_empty_tensor_costs_nothing(ops, tokens, k):
    x, weights = torch.empty(tokens, 0), torch.empty(tokens, k)
    index, matrices = weights.long(), (torch.empty(2, 2, 0), torch.empty(2, 0, 1))
    assert ops.moe_permute(x, index, 2)[1].tolist() == [0, 0, 0]
    saved, bias = torch.empty(tokens, k, 2), torch.ones(2, 2)
    grads = ops.moe_experts_grad(x, index, weights, *matrices, saved, x, gate_up_bias=bias)
    assert grads[4].tolist() == [[0, 0], [0, 0]]


@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_bias_gets_a_float32_gradient_beside_16_bit_tokens(ops, dtype):
    torch.manual_seed(0)
    x, grad, gate_up, down = (
        torch.randn(shape).to(dtype) for shape in ((9, 16), (9, 16), (2, 24, 16), (2, 16, 12))
    )
    routes, saved = (torch.randint(2, (9, 2)), torch.rand(9, 2)), torch.randn(9, 2, 24)

    def bias_grad(x, gate_up, down, grad):
        bias = torch.zeros(2, 24)
        return ops.moe_experts_grad(x, *routes, gate_up, down, saved, grad, gate_up_bias=bias)[4]

    operands = x, gate_up, down, grad
    assert_near(bias_grad(*operands), bias_grad(*(it.float() for it in operands)))


def packed(weights):
    return torch.stack([opw.pack(matrix.T) for matrix in weights])


@pytest.mark.parametrize("dtype", FLOATS)
def test_int8_experts_are_two_quant_linears_in_every_form(dtype):
    x, index = torch.randn(400, 100).to(dtype), torch.randint(-1, 5, (400, 2))
    index[3:][index[3:] == 2] = 1
    weights, bias = torch.rand(400, 2), torch.randn(4, 140)
    gate_up, down = codes(4, 140, 100), codes(4, 100, 70)
    scales = torch.rand(4, 140) / 500, torch.rand(4, 100) / 500
    want = torch.zeros(400, 100)
    for e in range(4):
        token, choice = torch.where(index == e)
        gate, up = opw.quant_linear(x[token].float(), gate_up[e].T, scales[0][e], bias[e]).chunk(
            2, 1
        )
        rows = opw.quant_linear(gate.relu() * up, down[e].T, scales[1][e])
        want.index_add_(0, token, rows * weights[token, choice, None])

    def ours(form, tokens=slice(None)):
        matrices = form(gate_up), scales[0], form(down), scales[1]
        routed = x[tokens], index[tokens], weights[tokens]
        return opw.quant_moe_experts(*routed, *matrices, gate_up_bias=bias, activation="relu")

    for form in (torch.clone, packed, lambda w: w.mT.contiguous().mT):
        assert_identical(ours(form), want.to(dtype))
        assert_identical(ours(form, slice(5, 6)), want[5:6].to(dtype))


@both_ways
def test_int8_experts_are_close_to_floats(ops):
    options = VARIANTS["gpt-oss"][0]
    routed = torch.randn(20, 64), *opw.moe_gate(torch.randn(20, 4), 2)
    matrices = expert_weights(4, 64, 32, 64)
    (gate_up, up_scale), (down, down_scale) = map(opw.quantize_per_token, matrices)
    got = ops.quant_moe_experts(*routed, packed(gate_up), up_scale, down, down_scale, **options)
    want = opw.moe_experts(*routed, *matrices, **options)
    assert (got - want).norm() < 0.025 * want.norm()  # six roundings of about 0.6% each


# ---- Refusals ----


def refusals():
    ids, ones = tensor([[0, 1], [1, 0]]), torch.ones
    bad = tensor([[0, 1], [7, 0]])
    matrices = ones(2, 6, 4), ones(2, 4, 3)
    int8 = codes(2, 6, 4), ones(2, 6), codes(2, 4, 3), ones(2, 4)
    routed = ones(2, 4), ids, ones(2, 2)
    prune, gate = opw.prune_gate_by_capacity, opw.moe_gate
    yield "has 7 at flat position 2; the most allowed is 1", prune, bad, ids[0], 2, 1
    yield "has -2 at flat position 1; the least allowed is -1", prune, -2 * ids, ids[0], 2, 1
    yield f"has {2**32} at flat position 1", prune, ids << 32, ids[0], 2, 1
    yield r"n_expert \* n_worker = 2 \* 2 elements, got 2", prune, ids, ids[0], 2, 2
    yield "elements, got 4", prune, ids, ids, 2**62 + 1, 4
    yield "`n_worker` must be at least 1", prune, ids, ids, 4, 0
    yield "elements, got 4", opw.limit_by_capacity, ids, ids[0], 3
    yield "`x` has 7 at flat position 2", opw.assign_pos, bad, tensor([2, 3])
    yield "`eff_num_len` must be 4", opw.assign_pos, ids, tensor([2, 4]), tensor(3)
    yield r"`topk_value` must have shape \[T, 2\]", opw.random_routing, ones(2), ones(2, 3), ids
    yield "`top_k` must be at most the 4 experts", gate, ones(2, 4), 5
    yield "`num_groups` must divide", lambda: gate(ones(2, 4), 1, num_groups=3)
    yield "`top_groups` must be at most", lambda: gate(ones(2, 4), 1, top_groups=2)
    yield "at most the 2 experts that", lambda: gate(ones(2, 4), 3, num_groups=2)
    yield "`group_top_k` must be at most", lambda: gate(ones(2, 4), 1, group_top_k=5)

    def given(top_k=2, **options):
        return lambda: gate(ones(2, 4), top_k, **options)

    yield r"`expert_ids`\[1, 0\] must name one of the 4 experts, got 7", given(expert_ids=bad)
    yield "experts, got -1", given(expert_ids=-ids)
    yield "`token_ids` has 2", given(expert_ids=ids, token_ids=tensor([0, 2]))
    yield "`token_ids` has -1", given(expert_ids=ids, token_ids=tensor([0, -1]))
    yield "must have T = 2 rows, got 1", given(expert_ids=ids[:1])
    yield "`expert_ids` must have shape", given(1, expert_ids=ids)
    yield "`bias` steers a choice", given(expert_ids=ids, bias=ones(4))
    yield "`num_groups` steers a choice", given(expert_ids=ids, num_groups=2)
    yield "`expert_count` has -1", opw.moe_router_loss, ones(2, 2), -ids[0]
    yield "`top_k_index` has 7", opw.moe_drop_routes, bad, ones(2, 2), 2, 1
    yield "`top_k_index` has 7", opw.moe_permute, ones(2, 4), bad, 2
    yield "`row_of_route` has 7", opw.moe_unpermute, ones(7, 4), bad
    yield r"E \+ 1 = 3 elements", opw.grouped_matmul, ones(2, 4), matrices[0], ids[0]
    yield "`offsets` has 3", opw.grouped_matmul, ones(2, 4), matrices[0], tensor([0, 1, 3])
    yield "`offsets` must not", opw.grouped_matmul, ones(2, 4), matrices[0], tensor([0, 2, 1])
    yield "`top_k_index` has 7", opw.moe_experts, ones(2, 4), bad, ones(2, 2), *matrices
    yield r"\[E, 2I, H\] with I = 6", opw.moe_experts, *routed, matrices[0], ones(2, 4, 6)
    yield "`alpha` belongs", lambda: opw.moe_experts(*routed, *matrices, activation="relu", alpha=2)
    quant = opw.quant_moe_experts
    yield r"`down_proj` must be int8\[2,4,3\]", quant, *routed, *int8[:2], int8[2].mT, int8[3]
    yield r"packed from \[4,6\]", quant, *routed, packed(codes(2, 7, 4)), *int8[1:]
    damaged = packed(int8[0])
    damaged[1, 0] = 0
    yield "not one that this release's `pack` made", quant, *routed, damaged, *int8[1:]


def test_mistakes_are_named():
    for message, function, *arguments in refusals():
        with pytest.raises(ValueError, match=message):
            function(*arguments)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_bad_id_is_found_wherever_it_is(dtype):
    limits = torch.iinfo(dtype)
    for at, bad in itertools.product(range(71), (-2, 3, limits.min, limits.max)):
        ids = torch.full((71,), 2, dtype=dtype).index_fill(0, tensor(at), bad)
        with pytest.raises(ValueError, match=f"has {bad} at flat position {at};"):
            opw.prune_gate_by_capacity(ids, tensor([1, 1, 1]), 3, 1)


def test_a_bad_id_at_the_end_changes_nothing():
    ids = torch.zeros(100_000, dtype=torch.int64)
    ids[-1] = 1
    with pytest.raises(ValueError, match="has 1 at flat position 99999"):
        opw.prune_gate_by_capacity(ids, tensor([0]), 1, 1, out=ids)
    assert ids.sum() == 1
