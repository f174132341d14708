"""The Mamba layers under the arguments and caches of mamba_ssm."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mamba_formulas as formulas
from opwright import nn
from support import assert_identical

FORMULAS = {
    nn.Mamba: formulas.mamba1_layer,
    nn.Mamba2: formulas.mamba2_layer,
    nn.Mamba3: formulas.mamba3_layer,
}
every_kind = pytest.mark.parametrize("kind", FORMULAS)
every_option = pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Mamba, {"dt_rank": 3}),
        (nn.Mamba, {"d_conv": 1, "expand": 1.5, "bias": True, "conv_bias": False}),
        (nn.Mamba2, {"d_ssm": 16, "ngroups": 2, "norm_before_gate": True, "bias": True}),
        (nn.Mamba2, {"D_has_hdim": True, "rmsnorm": False, "d_conv": 3}),
        (nn.Mamba2, {"dt_limit": (0.02, 0.05), "expand": 1.5}),
        (nn.Mamba3, {"A_floor": 0.9, "is_outproj_norm": True, "ngroups": 2}),
        (nn.Mamba3, {"A_activation": "softplus", "is_mimo": True, "is_outproj_norm": True}),
    ],
)


def build(kind, **options):
    return kind(16, 8, **({} if kind is nn.Mamba else {"headdim": 8}), layer_idx=3, **options)


def make(kind, **options):
    layer = build(kind, **options)
    layer.load_state_dict({k: v + torch.randn_like(v) / 8 for k, v in layer.state_dict().items()})
    return layer


def assert_near(got, want, share=2e-5):
    torch.testing.assert_close(
        got.to(want.dtype), want, rtol=0, atol=share * want.abs().max().item()
    )


def decode(layer, u, lengths, params):
    outs = []
    for piece in u.split(lengths, 1):
        outs.append(layer(piece, inference_params=params))
        params.seqlen_offset += piece.shape[1]
    return torch.cat(outs, 1)


# ---- Arguments ----


@every_option
def test_a_layer_follows_its_formula(kind, options):
    layer, (u, grad) = make(kind, **options), torch.randn(2, 2, 40, 16)
    wide = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    got, want = layer(u), FORMULAS[kind](u.double(), wide, headdim=8, **options)
    assert_near(got, want)
    ((got + want) * grad).sum().backward()
    for name, parameter in layer.named_parameters():
        assert_near(parameter.grad, wide[name].grad, 1e-4)


def test_positional_arguments_have_upstreams_order():
    two, three = nn.Mamba2(16, 8, 3, None, 4, 8, 32, 2), nn.Mamba3(16, 8, 4, 16, 2, 1.0)
    assert (two.d_conv, two.d_inner, two.headdim, two.d_ssm, two.ngroups) == (3, 64, 8, 32, 2)
    assert (three.d_inner, three.nheads, three.num_bc_heads, three.num_rope_angles) == (64, 4, 2, 4)
    u, seq_idx = torch.randn(2, 5, 16), torch.tensor([[0, 0, 1, 1, 1]] * 2)
    assert_identical(two(u.flatten(0, 1), 5, seq_idx), two(u, seq_idx=seq_idx).flatten(0, 1))
    assert_identical(three(u, seq_idx), three(u, seq_idx=seq_idx))


@every_kind
def test_seq_idx_keeps_sequences_apart(kind):
    layer, u = make(kind), torch.randn(2, 9, 16)
    seq_idx = torch.tensor([[0] * 4 + [1] * 5, [1] * 7 + [5] * 2])
    want = [layer(piece) for piece in u.view(1, 18, 16).split([4, 5, 7, 2], 1)]
    assert_near(layer(u, seq_idx=seq_idx), torch.cat(want, 1).view(u.shape))


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        (nn.Mamba, {"dt_init": "zero"}, ValueError),
        (nn.Mamba, {"dt_min": 0}, ValueError),
        (nn.Mamba2, {"d_ssm": 40}, ValueError),
        (nn.Mamba2, {"A_init_range": (0, 1)}, ValueError),
        (nn.Mamba2, {"process_group": SimpleNamespace(size=lambda: 2)}, NotImplementedError),
        (nn.Mamba3, {"A_activation": "exp"}, ValueError),
    ],
)
def test_bad_arguments_are_named(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        build(kind, **options)


def test_mamba3_says_which_arguments_it_ignores():
    with pytest.warns(UserWarning, match="ignores the arguments d_conv"):
        build(nn.Mamba3, d_conv=4, dropout=0.1, n_layer=2)


# ---- Initial values and marks ----


@every_kind
@pytest.mark.parametrize("way", ["constructor", "layer", "parents first", "children first"])
def test_initial_values_follow_the_arguments(kind, way):
    options = {
        nn.Mamba: {"dt_init": "constant", "dt_scale": 3, "dt_rank": 4},
        nn.Mamba2: {"conv_init": 0.01, "A_init_range": (2, 3)},
        nn.Mamba3: {"is_mimo": True, "is_outproj_norm": True},
    }[kind] | {"dt_min": 0.2, "dt_max": 0.4, "dt_init_floor": 0.3, "expand": 16}
    layer = build(kind, **options, device="cpu" if way == "constructor" else "meta")
    if way != "constructor":
        assert all(parameter.is_meta for parameter in layer.parameters())
        for value in layer.to_empty(device="cpu").state_dict().values():
            value.fill_(torch.nan)
        modules = [layer] if way == "layer" else list(layer.modules())
        for module in reversed(modules) if way == "children first" else modules:
            module.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    steps = F.softplus(layer.dt_proj.bias if kind is nn.Mamba else layer.dt_bias)
    assert steps.min().item() == pytest.approx(0.3)
    assert 0.35 < steps.max() <= 0.4
    assert (layer.D == 1).all()
    if kind is nn.Mamba:
        assert (layer.dt_proj.weight == 1.5).all()
        assert layer.dt_proj.bias._no_reinit
        assert_near(layer.A_log.exp(), torch.arange(1.0, 9).expand(256, 8))
    elif kind is nn.Mamba2:
        assert 0.009 < layer.conv1d.weight.abs().max() <= 0.01
        assert 2 <= layer.A_log.exp().min() < layer.A_log.exp().max() <= 3


def assigned(layer):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    return layer


@pytest.mark.parametrize(
    ("kind", "names"),
    [(nn.Mamba, "A_log D"), (nn.Mamba2, "A_log D dt_bias"), (nn.Mamba3, "D dt_bias")],
)
@pytest.mark.parametrize(
    "changed",
    [
        lambda layer: layer,
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.to("meta").to_empty(device="cpu"),
        assigned,
    ],
)
def test_the_marks_for_weight_decay_last(kind, names, changed):
    parameters = changed(build(kind)).named_parameters()
    marked = [name for name, p in parameters if getattr(p, "_no_weight_decay", False)]
    assert sorted(marked) == names.split()


# ---- Caches ----


@every_option
@pytest.mark.parametrize("trains", [False, True])
def test_decoding_equals_one_call(kind, options, trains):
    layer, u, params = make(kind, **options), torch.randn(2, 45, 16), nn.InferenceParams(45, 2)
    want = layer(u)
    with torch.set_grad_enabled(trains):
        assert_near(decode(layer, u, [2, 1, 1, 38, 0, 1, 2], params), want)
        cache = params.key_value_memory_dict[3]
        params.reset(45, 2)  # the next prompt must not see these tokens
        got = decode(layer, u, [1, 1, 43], params)
    assert_near(got, want)
    assert params.key_value_memory_dict[3] is cache
    assert not any(tensor.requires_grad for tensor in cache)
    if trains:
        got.sum().backward()


@every_option
@torch.inference_mode()
def test_steps_leave_the_cache_that_a_prompt_does(kind, options):
    layer, u, params = make(kind, **options), torch.randn(2, 6, 16), nn.InferenceParams(6, 2)
    want, cache = layer(u, inference_params=params), layer.allocate_inference_cache(2, 6)
    for t in range(6):
        which = t if t % 2 else slice(t, t + 1)
        out, *states = layer.step(u[:, which], *cache)
        assert_near(out, want[:, which])
        assert all(state is tensor for state, tensor in zip(states, cache, strict=True))
    torch.testing.assert_close(cache, params.key_value_memory_dict[3], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (nn.Mamba, [(2, 32, 4), (2, 32, 8)]),
        (nn.Mamba2, [(2, 48, 4), (2, 4, 8, 8)]),
        (nn.Mamba3, [(2, 4, 2), (2, 4, 8, 8), (2, 1, 4, 8), (2, 4, 8)]),
    ],
)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@torch.no_grad()
def test_a_cache_has_upstreams_shapes(kind, shapes, dtype):
    layer, u, params = make(kind), torch.randn(2, 8, 16), nn.InferenceParams(8, 2)
    want, layer = layer(u), layer.bfloat16()
    cache = params.key_value_memory_dict[3] = layer.allocate_inference_cache(2, 8, dtype=dtype)
    assert [tensor.shape for tensor in cache] == shapes
    assert cache[-1].dtype == (dtype or torch.float32)
    assert_near(decode(layer, u.bfloat16(), [5, 1, 1, 1], params), want, 0.05)


@pytest.mark.parametrize("kind", [nn.Mamba2, nn.Mamba3])
@torch.no_grad()
def test_packed_prompts_are_continued_as_a_batch(kind):
    layer, u, params = make(kind), torch.randn(3, 9, 16), nn.InferenceParams(9, 3)
    want, done = layer(u), [0, 0, 0]
    for lengths in [2, 0, 6], [3, 1, 1]:
        rows = torch.arange(3).repeat_interleave(torch.tensor(lengths))
        times = torch.cat([torch.arange(n) + t for n, t in zip(lengths, done, strict=True)])
        packed, edges = u[rows, times][None], torch.tensor([0, *lengths]).cumsum(0)
        assert_near(
            layer(packed, None, cu_seqlens=edges, inference_params=params)[0], want[rows, times]
        )
        if not params.seqlen_offset:
            assert_near(layer(packed, cu_seqlens=edges)[0], want[rows, times])
        params.seqlen_offset, done = 1, [n + t for n, t in zip(lengths, done, strict=True)]
    got = layer(u[range(3), done][:, None], cu_seqlens=edges, inference_params=params)
    assert_near(got[:, 0], want[range(3), done])


@pytest.mark.parametrize("kind", [nn.Mamba, nn.Mamba2])
@torch.no_grad()
def test_a_state_continues_the_last_sequence_of_seq_idx(kind):
    layer, u = make(kind), torch.randn(1, 8, 16)
    state, params, want = layer.new_state(1), nn.InferenceParams(8, 1), layer(u[:, 4:])[:, 2:]
    seq_idx = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1]])
    layer(u[:, :6], state, seq_idx=seq_idx[:, :6])
    assert_near(layer(u[:, 6:], state), want)
    for part in slice(0, 5), slice(5, 6), slice(6, 8):
        got = layer(u[:, part], seq_idx=seq_idx[:, part], inference_params=params)
        params.seqlen_offset = part.stop
    assert_near(got, want)


@every_kind
@torch.no_grad()
def test_states_are_read_and_reordered(kind):
    layer, u, beams = make(kind), torch.randn(3, 7, 16), [2, 0, 2, 1]
    state, params = layer.new_state(3), nn.InferenceParams(7, 3)
    layer(u[:, :5], state)
    decode(layer, u[:, :5], [5], params)
    assert_identical(state.ssm_state, params.key_value_memory_dict[3][1])
    assert state.tensors[0] is (state.angle_state if kind is nn.Mamba3 else state.conv_state)
    assert not hasattr(state, "conv_state" if kind is nn.Mamba3 else "k_state")
    for holder in state, params:
        with pytest.raises(ValueError, match=r"must be in \[0, 3\), got 3"):
            holder.reorder([0, 3])
        with pytest.raises(TypeError, match="list of integers"):
            holder.reorder([True, False, True])
        holder.reorder(torch.tensor(beams))
    want, later = layer(u[beams])[:, 5:], u[beams, 5:]
    assert_near(decode(layer, later, [1, 1], params), want)
    first = layer.step(later[:, :1], *state.tensors)[0]
    assert_near(torch.cat([first, layer(later[:, 1:], state)], 1), want)


@every_kind
@torch.no_grad()
def test_a_refused_call_leaves_the_cache(kind):
    layer, u, params = make(kind), torch.randn(1, 3, 16), nn.InferenceParams(9, 1)
    decode(layer, u, [3], params)
    cache = params.key_value_memory_dict[3]
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=r"must have the shapes .* for 2 sequences"):
        layer(torch.randn(2, 1, 16), inference_params=params)
    with pytest.raises(TypeError, match="float64"):
        layer.step(u[:, :1], *cache[:-1], cache[-1].double())
    with pytest.raises(TypeError, match="not both"):
        layer(u, state=layer.new_state(1), inference_params=params)
    with pytest.raises(ValueError, match="seq_idx"):
        layer(u, seq_idx=torch.tensor([[1, 0, 0]]), inference_params=params)
    if kind is not nn.Mamba:
        with pytest.raises(ValueError, match="cu_seqlens"):
            layer(u, cu_seqlens=torch.tensor([0, 2]), inference_params=params)
    params.batch_size_offset = 1
    with pytest.raises(ValueError, match="batch_size_offset"):
        layer(u, inference_params=params)
    layer.layer_idx = None
    with pytest.raises(ValueError, match="layer_idx"):
        layer(u, inference_params=params)
    assert_identical(cache, before)


@every_kind
def test_checkpointing_never_advances_a_cache_twice(kind):
    layer, params = make(kind), nn.InferenceParams(9, 1, seqlen_offset=1)
    out = checkpoint(layer, torch.randn(1, 3, 16), inference_params=params, use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        out.sum().backward()


@every_kind
@torch.no_grad()
def test_decoding_compiles(kind):
    layer, u = make(kind), torch.randn(2, 6, 16)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_near(decode(compiled, u, [4, 1, 1], nn.InferenceParams(6, 2)), layer(u))
