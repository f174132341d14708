"""The ops of the delta rule, against upstream's results and a recurrence in float64."""

import inspect
import itertools
import json
import math

import pytest
import torch
from safetensors import safe_open
from torch.nn import functional as F

import opwright as opw
from support import FLOATS, assert_identical

CHUNKED = {"gdn": "chunk_gated_delta_rule", "kda": "chunk_kda"}
RECURRENT = {"gdn": "fused_recurrent_gated_delta_rule", "kda": "fused_recurrent_kda"}
both_rules = pytest.mark.parametrize("rule", CHUNKED)


def recurrence(q, k, v, g=None, beta=None, initial_state=None, cu_seqlens=None, **options):
    """Token by token in float64, with fla's keywords. It always gives the final states."""
    q, k, v = q.double(), k.double(), v.double()
    (b, T, HV, V), K, option = v.shape, q.shape[-1], options.get
    if option("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(HV // x.shape[2], 2) for x in (q * option("scale", K**-0.5), k))
    g, beta = (
        v.new_full((b, T, HV, 1), absent)
        if x is None
        else x.double()[(..., *[None] * (4 - x.dim()))]
        for x, absent in ((g, 0), (beta, 1))
    )
    if option("use_gate_in_kernel"):
        rate = option("A_log").double().exp()[:, None]
        g = g + option("dt_bias", torch.zeros(HV)).double().view(HV, -1)
        bound = option("lower_bound")
        g = bound * (rate * g).sigmoid() if bound else -rate * torch.logaddexp(g, g.new_zeros(()))
    if option("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if option("allow_neg_eigval") else 1)
    by_key, by_value = (g + option("gk", 0)).exp(), (0 * v + option("gv", 0)).exp()

    def flipped(state):
        return state.mT if option("state_v_first") else state

    spans = [(row, 0, T) for row in range(b)]
    if cu_seqlens is not None:
        spans = [(0, *span) for span in itertools.pairwise(cu_seqlens.tolist())]
    results, states = [v.new_zeros(0, HV, V)], []
    for index, (row, first, end) in enumerate(spans):
        S = (
            v.new_zeros(HV, K, V)
            if initial_state is None
            else flipped(initial_state[index].double())
        )
        for at in ((row, t) for t in range(first, end)):
            S = S * by_key[at][:, :, None] * by_value[at][:, None]
            u = beta[at] * (v[at] - (k[at][:, None] @ S)[:, 0])
            S = S + k[at][:, :, None] * u[:, None]
            results.append((q[at][:, None] @ S).transpose(0, 1))
        states.append(flipped(S))
    return torch.cat(results).view_as(v), torch.stack(states)


def problem(rule, b=2, T=37, H=2, HV=4, K=20, V=24, states=None):
    """Keys of length 1 and mild decays, so that early tokens still count at the end."""
    given = {"q": torch.randn(b, T, H, K), "k": F.normalize(torch.randn(b, T, H, K), dim=-1)}
    given |= {"v": torch.randn(b, T, HV, V), "beta": torch.rand(b, T, HV)}
    given["g"] = -0.2 * torch.rand(b, T, HV, *[K] * (rule == "kda"))
    return given | {"initial_state": torch.randn(states or b, HV, K, V)}


def with_fused_gates(given):
    g = given["g"]
    gates = {"g": torch.randn_like(g), "beta": 2 * torch.randn_like(given["beta"])}
    gates |= {
        "A_log": torch.linspace(-3, 1, g.shape[2]),
        "dt_bias": torch.randn(g.shape[2:].numel()),
    }
    return given | gates | {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


def chunked(rule, **given):
    return getattr(opw, CHUNKED[rule])(**given, output_final_state=True)


def assert_near(got, want, name="", share=2e-5):
    assert got.shape == want.shape, name
    if want.numel():
        error = (got.double() - want.double()).abs().max()
        assert error <= share * want.abs().max() + 1e-30, (name, error / want.abs().max())


def with_gradients(function, given):
    """Both results, and the gradients of a fixed random sum over them."""
    is_float = {name: torch.is_tensor(x) and x.is_floating_point() for name, x in given.items()}
    leaves = {name: x.detach().requires_grad_() for name, x in given.items() if is_float[name]}
    results = function(**given | leaves)
    source = torch.Generator().manual_seed(1)
    weights = [torch.randn(r.shape, generator=source).bfloat16().float() for r in results]
    loss = sum((r.double() * w).sum() for r, w in zip(results, weights, strict=True))
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(("o", "final_state", *leaves), (*results, *gradients), strict=True))


def assert_follows_the_recurrence(rule, given, share=2e-5):
    """The chunked op with its gradients, and the two ops for inference."""
    got = with_gradients(lambda **leaves: chunked(rule, **leaves), given)
    want = with_gradients(recurrence, given)
    for name in want:
        assert_near(got[name], want[name], name, share)
    results = [getattr(opw, RECURRENT[rule])(**given, output_final_state=True)]
    if "initial_state" in given:
        tokens = dict(given)
        state = tokens.pop("initial_state").float().clone()
        results.append((opw.delta_rule_update(state, **tokens), state))
    for o, state in results:
        assert_near(o, want["o"], "o in inference", share)
        assert_near(state, want["final_state"], "the state in inference", share)


@pytest.mark.parametrize("module", [opw, opw.reference])
def test_golden(golden, module):
    paths = sorted((golden / "delta-rule").glob("*.safetensors"))
    assert paths
    for path in paths:
        with safe_open(path, "pt") as file:
            op, attrs = file.metadata()["op"], json.loads(file.metadata()["attrs"])
            parts = {kind: {} for kind in ("in", "out", "dout", "grad")}
            for key in file.keys():  # noqa: SIM118
                kind, name = key.split(".")
                parts[kind][name] = file.get_tensor(key)
        given = {name: x.requires_grad_(module is opw) for name, x in parts["in"].items()}
        results = dict(
            zip(("o", "final_state"), getattr(module, op)(**given, **attrs), strict=True)
        )
        for name, want in parts["out"].items():
            assert_near(results[name], want, f"{path.name}: {name}")
        if module is opw:
            sum((results[name] * grad).sum() for name, grad in parts["dout"].items()).backward()
            assert given.keys() == parts["grad"].keys()
            for name, want in parts["grad"].items():
                assert_near(given[name].grad, want, f"{path.name}: gradient of {name}")


# ---- Keywords ----

_FLA = {
    "chunk_gated_delta_rule": "q k v g beta scale initial_state output_final_state "
    "use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens "
    "cu_seqlens_cpu * use_gate_in_kernel A_log dt_bias chunk_size",
    "chunk_kda": "q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
    "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound "
    "disable_recompute * state_v_first cu_seqlens cu_seqlens_cpu A_log dt_bias chunk_size",
    "fused_recurrent_gated_delta_rule": "q k v g gk gv beta scale initial_state output_final_state "
    "use_qk_l2norm_in_kernel use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel "
    "allow_neg_eigval state_v_first cu_seqlens *",
    "fused_recurrent_kda": "q k v g beta A_log dt_bias scale initial_state output_final_state "
    "use_qk_l2norm_in_kernel use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval "
    "lower_bound state_v_first cu_seqlens *",
}


@pytest.mark.parametrize("name", _FLA)
def test_the_parameters_are_those_of_fla_in_its_order(name):
    ours = inspect.signature(getattr(opw, name)).parameters
    positional, by_name = (part.split() for part in _FLA[name].split("*"))
    assert [n for n, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
    assert ours.keys() >= set(by_name)


@both_rules
def test_without_a_final_state_the_second_result_is_none(rule):
    for name, needs_grad in (CHUNKED[rule], True), (CHUNKED[rule], False), (RECURRENT[rule], False):
        given = problem(rule, T=3)
        given["q"].requires_grad_(needs_grad)
        o, state = getattr(opw, name)(**given)
        assert state is None
        assert_near(o, recurrence(**given)[0])


@both_rules
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1, 1, 1), (2, 70, 1, 3, 3, 7), (1, 33, 2, 2, 128, 128), (1, 18, 2, 6, 96, 192)],
)
def test_sizes(rule, sizes):
    assert_follows_the_recurrence(rule, problem(rule, *sizes))


@both_rules
def test_a_scale_the_norm_and_no_initial_state(rule):
    given = problem(rule) | {"scale": 0.7, "use_qk_l2norm_in_kernel": True}
    given["k"] = given["k"] * 5 * torch.rand(2, 37, 2, 1)
    del given["initial_state"]
    assert_follows_the_recurrence(rule, given)


@both_rules
@pytest.mark.parametrize("has_bias", [False, True])
def test_fused_gates(rule, has_bias):
    given = with_fused_gates(problem(rule)) | {"allow_neg_eigval": has_bias}
    if not has_bias:
        del given["dt_bias"]
    assert_follows_the_recurrence(rule, given)


def test_the_bounded_gate():
    assert_follows_the_recurrence("kda", with_fused_gates(problem("kda")) | {"lower_bound": -5.0})


@both_rules
@pytest.mark.parametrize("V", [20, 24])
def test_states_with_the_values_first(rule, V):
    given = problem(rule, V=V) | {"initial_state": torch.randn(2, 4, V, 20), "state_v_first": True}
    assert_follows_the_recurrence(rule, given)


@both_rules
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_packed_sequences_with_empty_ones(rule, index_dtype):
    edges = torch.tensor([0, 0, 1, 18, 18, 53, 53], dtype=index_dtype)
    given = with_fused_gates(problem(rule, 1, 53, states=6))
    assert_follows_the_recurrence(rule, given | {"cu_seqlens": edges})


@both_rules
def test_no_tokens_leave_the_state_as_it_is(rule):
    given = problem(rule, T=0)
    assert_follows_the_recurrence(rule, given)
    assert not chunked(rule, **given | {"initial_state": None})[1].any()


@pytest.mark.parametrize("names", ["", "g", "gk beta", "gv", "g gk gv beta", "gk wide_beta"])
def test_each_decay_of_the_recurrent_op(names):
    given = problem("gdn", T=19)
    optional = {name: given.pop(name) for name in ("g", "beta")}
    optional |= {"gk": -torch.rand(2, 19, 4, 20), "gv": -torch.rand(2, 19, 4, 24)}
    optional |= {"wide_beta": torch.rand(2, 19, 4, 24)}
    given |= {name.removeprefix("wide_"): optional[name] for name in names.split()}
    got = opw.fused_recurrent_gated_delta_rule(**given, output_final_state=True)
    for results in zip(got, recurrence(**given), strict=True):
        assert_near(*results)


@both_rules
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_half_precision_rounds_only_the_results(rule, dtype):
    given = problem(rule)
    given |= {name: given[name].to(dtype) for name in ("q", "k", "v", "beta")}
    assert_follows_the_recurrence(rule, given, share=torch.finfo(dtype).eps)
    o, state = chunked(rule, **given)
    assert (o.dtype, state.dtype) == (dtype, torch.float32)
    assert_near(state, recurrence(**given)[1])


@both_rules
def test_tokens_at_stride_1_give_the_same_bits(rule):
    def gradients(given):
        return with_gradients(lambda **leaves: chunked(rule, **leaves), given)

    given = problem(rule)
    by_token = {name: x.movedim(1, -1).contiguous().movedim(-1, 1) for name, x in given.items()}
    assert_identical(gradients(by_token), gradients(given))


@both_rules
def test_the_forward_workspace_does_not_grow_with_the_length(rule):
    def workspace(T):
        program, keys, values = opw.Program(), (1, T, 16, 128), (1, T, 32, 128)
        shapes = keys, keys, values, values[: 3 + (rule == "kda")], values[:3]
        inputs = (program.input(shape, torch.float32) for shape in shapes)
        program.finish(*getattr(opw, CHUNKED[rule])(*inputs, output_final_state=True))
        return program._workspace_size

    assert workspace(20480) == workspace(2048)


# ---- The step in place ----


@both_rules
@pytest.mark.parametrize("T", [1, 5])
@pytest.mark.parametrize("state_v_first", [False, True])
def test_the_step_updates_only_the_rows_that_it_is_given(rule, T, state_v_first):
    given = with_fused_gates(problem(rule, 3, T, states=5)) | {"state_v_first": state_v_first}
    pool = given.pop("initial_state")
    pool = pool.mT.contiguous() if state_v_first else pool
    before, rows = pool.clone(), torch.tensor([3, -1, 0])
    o = opw.delta_rule_update(pool, **given, state_batch_indices=rows)
    want, states = recurrence(**given, initial_state=before[rows])
    assert_near(o[::2], want[::2])
    assert not o[1].any()
    assert_near(pool[[3, 0]], states[::2])
    assert_identical(pool[[1, 2, 4]], before[[1, 2, 4]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("state_batch_indices", torch.tensor([1, 1])),
        ("state_batch_indices", torch.tensor([0, 2])),
        ("cu_seqlens", torch.tensor([0, 9, 4])),
        ("cu_seqlens", torch.tensor([0, 2, 5])),
        ("g", torch.zeros(1, 4, 2)),
        ("allow_neg_eigval", True),
        ("use_gate_in_kernel", True),
    ],
)
def test_a_refused_step_names_the_cause_and_writes_nothing(name, value):
    given = problem("gdn", 1, 4, states=2) | {"cu_seqlens": torch.tensor([0, 1, 4])}
    state = given.pop("initial_state")
    before = state.clone()
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        opw.delta_rule_update(state, **given | {name: value})
    assert_identical(state, before)


# ---- What went wrong in other implementations ----


@both_rules
def test_nothing_leaks_between_packed_sequences(rule):
    def of_the_others(given):
        results = with_gradients(lambda **leaves: chunked(rule, **leaves), given | packing)
        return [x[::2] if "state" in name else x[:, outside] for name, x in results.items()]

    given, packing = problem(rule, 1, 50, states=3), {"cu_seqlens": torch.tensor([0, 9, 30, 50])}
    outside = (torch.arange(50) < 9) | (torch.arange(50) >= 30)
    want = of_the_others(given)
    for name, x in given.items():
        x[1 if name == "initial_state" else (0, ~outside)] = math.nan
    assert_identical(of_the_others(given), want)


@both_rules
def test_pieces_of_any_length_continue_a_state(rule):
    given = problem(rule, T=100) | {"use_qk_l2norm_in_kernel": True}
    given["k"][:, ::3] *= 1e-3  # so that the norm's eps must be the same in all ops
    want, state, pieces = recurrence(**given), given["initial_state"], []
    for index, places in enumerate(torch.arange(100).split([1, 17, 1, 2, 65, 1, 13])):
        piece = {name: given[name][:, places] for name in ("q", "k", "v", "g", "beta")}
        piece["use_qk_l2norm_in_kernel"] = True
        if index % 3 == 2:
            o = opw.delta_rule_update(state, **piece)
        else:
            function = getattr(opw, (CHUNKED, RECURRENT)[index % 3][rule])
            o, state = function(**piece, initial_state=state, output_final_state=True)
        pieces.append(o)
    assert_near(torch.cat(pieces, 1), want[0])
    assert_near(state, want[1])


@both_rules
def test_padding_of_zeros_changes_nothing_and_has_no_gradient(rule):
    given = problem(rule, 1) | {"use_qk_l2norm_in_kernel": True}
    del given["initial_state"]
    for name in "qkv":
        given[name][:, :11] = 0
    assert_follows_the_recurrence(rule, given)
    padded = with_gradients(lambda **leaves: chunked(rule, **leaves), given)
    assert not any(padded[name][:, :11].any() for name in ("o", "q", "k", "v", "g", "beta"))


@both_rules
@pytest.mark.parametrize("log_decay", [0, -20, -130, -1e30, -math.inf])
@pytest.mark.parametrize("period", [1, 7])
def test_any_decay_up_to_a_ragged_end(rule, log_decay, period):
    given = problem(rule, 1, 45)
    given["g"][:, ::period] = log_decay
    assert_follows_the_recurrence(rule, given)


@both_rules
def test_a_token_that_neither_decays_nor_writes_leaves_the_state(rule):
    given = problem(rule, T=40)
    given["g"].zero_(), given["beta"].zero_()
    assert_identical(chunked(rule, **given)[1], given["initial_state"])


@both_rules
@pytest.mark.parametrize("beta", [1, 1.99])
def test_a_repeated_key_does_not_overflow_the_inverse(rule, beta):
    given = problem(rule, 1, 130, 1, 1)
    given["k"] = F.normalize(given["k"][:, :1] + 0.01 * given["k"], dim=-1)
    given["g"] /= 1000
    given["beta"].fill_(beta)
    assert_follows_the_recurrence(rule, given)


@both_rules
def test_a_nan_reaches_no_earlier_token(rule):
    given = problem(rule)
    want = chunked(rule, **given)[0]
    for name in ("q", "k", "v", "g", "beta"):
        given[name][:, 21] = math.nan
    assert_identical(chunked(rule, **given)[0][:, :21], want[:, :21])


@both_rules
def test_offsets_beyond_32_bits(rule, tmp_path):
    given, far = problem(rule), 2**31 + 64
    want = chunked(rule, **given)
    # A sparse file takes no memory but for the pages that are touched.
    space = torch.from_file(str(tmp_path / "space"), True, far + 2**16, dtype=torch.float32)
    start = 0
    for name, x in given.items():
        given[name] = space.as_strided(x.shape, (far, *x.stride()[1:]), start).copy_(x)
        start += x[0].numel()
    assert_identical(chunked(rule, **given), want)
    state = given.pop("initial_state")
    assert_near(opw.delta_rule_update(state, **given), want[0])
    assert_near(state, want[1])
