"""The functions that code written for mamba_ssm calls, as it calls them."""

import math

import pytest
import torch
import torch.nn.functional as F

import mamba_formulas as formulas
import opwright as opw
from mamba_samples import indices, mamba2, mamba3, mamba3_states, rotation, tokens, update
from support import FLOATS, as_tuple, assert_identical, run_python, to_numpy


def normal(**shapes):
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def mapped(function, inputs):
    return {name: function(v) if is_float(v) else v for name, v in inputs.items()}


def assert_near(got, want, share=2e-5):
    for one, other in zip(as_tuple(got), as_tuple(want), strict=True):
        assert one.shape == other.shape
        assert (one.double() - other.double()).abs().max() <= share * other.abs().max()


def assert_follows(function, formula, inputs):
    """In its results and all gradients, against float64."""

    def outcome(call, dtype):
        given = mapped(lambda v: v.to(dtype, copy=True).requires_grad_(), inputs)
        results = as_tuple(call(**given))
        loss = sum((r * torch.arange(r.numel()).view(r.shape).cos()).sum() for r in results)
        return (*results, *torch.autograd.grad(loss, [v for v in given.values() if is_float(v)]))

    assert_near(outcome(function, torch.float32), outcome(formula, torch.float64))


# ---- Mamba-2 ----

H, P, N = 4, 6, 5


def split_inputs(G=2, bypass=0, b=2, S=37):
    channels = H * P + 2 * G * N
    width = 2 * bypass + H * P + channels + H
    inputs = normal(zxbcdt=(b, S, width), conv1d_weight=(channels, 4), conv1d_bias=channels)
    inputs |= normal(dt_bias=H) | {"A": -torch.rand(H)} | normal(D=H) | {"chunk_size": 16}
    inputs |= normal(rmsnorm_weight=H * P, outproj_weight=(7, bypass + H * P), outproj_bias=7)
    return inputs | {"rmsnorm_eps": 1e-5, "headdim": P, "ngroups": G}


def split_formula(**given):
    p = {"conv1d.weight": given["conv1d_weight"], "conv1d.bias": given["conv1d_bias"]}
    y, h = formulas.mamba2_after_projection(
        given["zxbcdt"],
        given | p | {"norm.weight": given["rmsnorm_weight"]},
        *(H, P, given["ngroups"]),
        activation=F.silu if given.get("activation", "silu") else torch.clone,
        dt_limit=given.get("dt_limit", (0, math.inf)),
        norm_before_gate=given.get("norm_before_gate", True),
        h=given.get("initial_states", 0),
    )
    if given["outproj_weight"] is not None:
        y = F.linear(y, given["outproj_weight"], given["outproj_bias"])
    return (y, h) if given.get("return_final_states") else y


@pytest.mark.parametrize("bypass", [0, 3])
@pytest.mark.parametrize(
    "changes",
    [
        dict,
        lambda: {"norm_before_gate": False, "activation": None, "conv1d_bias": None},
        lambda: {"rmsnorm_weight": None, "outproj_weight": None, "outproj_bias": None},
        lambda: normal(D=(H, P)) | {"headdim": None, "dt_limit": (0.5, 0.8)},
        lambda: normal(initial_states=(2, H, P, N)) | {"return_final_states": True},
    ],
)
def test_the_split_scan_follows_its_formula(bypass, changes):
    inputs = split_inputs(bypass=bypass) | changes()
    assert_follows(opw.mamba_split_conv1d_scan_combined, split_formula, inputs)


def test_the_split_scan_keeps_packed_sequences_apart():
    inputs, seq_idx = split_inputs(b=1), (torch.arange(37)[None] >= 11).int()
    pieces = [split_formula(**inputs | {"zxbcdt": x}) for x in inputs["zxbcdt"].split([11, 26], 1)]
    got = opw.mamba_split_conv1d_scan_combined(**inputs, seq_idx=seq_idx)
    assert_near(got, torch.cat(pieces, 1))


def test_the_split_scan_normalises_before_it_rounds_to_float16():
    inputs = split_inputs(S=200) | {"A": torch.full((H,), -1e-4)}
    inputs["conv1d_bias"].fill_(9)
    got = opw.mamba_split_conv1d_scan_combined(**mapped(torch.Tensor.half, inputs))
    assert got.dtype == torch.float16
    assert_near(got, split_formula(**inputs), 5e-3)


@pytest.mark.parametrize(("b", "S"), [(0, 3), (2, 0)])
def test_the_split_scan_takes_no_tokens(b, S):
    out = opw.mamba_split_conv1d_scan_combined(**split_inputs(bypass=3, b=b, S=S))
    assert out.shape == (b, S, 7)


@pytest.mark.parametrize("has_heads", [False, True])
def test_a_step_takes_one_group_with_or_without_its_axis(has_heads):
    heads = 4 if has_heads else 1
    inputs = update(tokens(mamba2(2, 1, H=heads, G=1), 0), torch.randn(2, heads, 6, 8))
    want = opw.selective_state_update(**mapped(torch.clone, inputs))
    squeezed = ("B", "C") if has_heads else ("state", "x", "dt", "z", "A", "D", "dt_bias")
    inputs |= {n: inputs[n].squeeze(0 if n in ("A", "D", "dt_bias") else 1) for n in squeezed}
    assert_near(opw.selective_state_update(**inputs).view(want.shape), want)


# ---- Mamba-1 ----

DIM, RANK = 12, 3


def inner_inputs(keys=2):
    inputs = normal(xz=(2, 2 * DIM, 21), conv1d_weight=(DIM, 1, 4), conv1d_bias=DIM)
    inputs |= normal(x_proj_weight=(RANK + keys * N, DIM), delta_proj_weight=(DIM, RANK))
    inputs |= normal(out_proj_weight=(7, DIM), out_proj_bias=7) | {"A": -torch.rand(DIM, N)}
    return inputs | normal(D=DIM, delta_bias=DIM)


def inner_formula(**given):
    x, z = given["xz"].mT.chunk(2, -1)
    x = F.silu(formulas.convolution(x, given["conv1d_weight"][:, 0], given["conv1d_bias"]))
    projected = x @ given["x_proj_weight"].T
    made = {
        "dt": projected[..., :RANK] @ given["delta_proj_weight"].T,
        "b": projected[..., None, RANK : RANK + N] + given.get("B_proj_bias", 0),
        "c": projected[..., None, -N:] + given.get("C_proj_bias", 0),
    }
    for name in (name for name in made if f"{name}_rms_weight" in given):
        made[name] = formulas.norm(made[name], given[f"{name}_rms_weight"], 1e-6)
    dt, B, C = made.values()
    B = given["B"].expand(*x.shape, N) if "B" in given else B
    y, _ = formulas.scan1(x, F.softplus(dt + given["delta_bias"]), given["A"], B, C, given["D"])
    return F.linear(y * F.silu(z), given["out_proj_weight"], given["out_proj_bias"])


@pytest.mark.parametrize(
    "inputs",
    [
        inner_inputs,
        lambda: inner_inputs() | normal(B_proj_bias=N, C_proj_bias=N),
        lambda: inner_inputs() | normal(b_rms_weight=N, c_rms_weight=N, dt_rms_weight=DIM),
        lambda: inner_inputs(keys=1) | normal(B=(DIM, N)),
    ],
)
def test_the_inner_function_follows_its_formula(inputs):
    assert_follows(opw.mamba_inner_fn, inner_formula, inputs())


# ---- Mamba-3 ----

COMMON = "Q", "K", "V", "ADT", "DT", "Trap", "Q_bias", "K_bias"


@pytest.mark.parametrize("module", [opw, opw.reference])
def test_the_siso_scan_takes_upstreams_order(module):
    inputs, states, edges = mamba3(1, 9), mamba3_states(2), indices(0, 4, 9)
    want = module.mamba3_siso_combined(
        **inputs, **states, cu_seqlens=edges, return_final_states=True
    )
    values = [inputs[name] for name in (*COMMON, "Angles", "D", "Z")]
    got = module.mamba3_siso_combined(*values, tuple(states.values()), 16, True, edges)
    assert_identical(got, want)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_mimo_scan_takes_both_orders(compiles):
    inputs, gain = mamba3(2, 9, R=2), torch.randn(4, 6)
    norm = {"fuse_pregate_headwise_rms_norm": True, "outproj_norm_weight": gain}
    want = opw.mamba3_mimo(**inputs, **norm, return_final_states=True)
    scan = opw.mamba3_mimo
    if compiles:
        scan = torch.compile(
            lambda *a, **k: opw.mamba3_mimo(*a, **k), backend="eager", fullgraph=True
        )
    mimo = {name: inputs[name] for name in ("MIMO_V", "MIMO_Z", "MIMO_Out")}
    first, last = [inputs[name] for name in COMMON], [inputs[n] for n in ("Angles", "D", "Z")]
    options = 16, 4, torch.bfloat16, True, None, True, gain.flatten()
    assert_identical(scan(*first, *mimo.values(), *last, *options), want)
    assert_identical(scan(*first, *last, **mimo, **norm, return_state=True), want)


@pytest.mark.parametrize("R", [None, 2])
def test_a_tuple_of_states_and_a_flat_gain_get_gradients(R):
    inputs, states, gain = mamba3(2, 9, R), mamba3_states(2, R), torch.randn(24)
    leaves = [leaf.requires_grad_() for leaf in (*states.values(), gain)]
    scan = opw.mamba3_mimo if R else opw.mamba3_siso_combined
    inputs["fuse_pregate_headwise_rms_norm"] = True
    want = scan(**inputs, **states, outproj_norm_weight=gain.view(4, 6))
    got = scan(**inputs, Input_States=leaves[:4], outproj_norm_weight=gain)
    assert_identical(*(torch.autograd.grad(out.sum(), leaves) for out in (got, want)))
    with pytest.raises(TypeError, match="`Input_States` or its members"):
        scan(**inputs, **states, Input_States=leaves[:4])
    with pytest.raises(TypeError, match="tuple of 4 tensors, got 3"):
        scan(**inputs, Input_States=leaves[:3])
    with pytest.raises(ValueError, match="outproj_norm_weight"):
        scan(**inputs, outproj_norm_weight=gain[1:])


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize("pairwise", [False, True])
def test_the_rotation_follows_its_formula(conjugate, pairwise):
    inputs = rotation(2)
    inputs["angle_state"] += 10_000  # as after a long sequence
    q, k, last, rates, dt, bias_q, bias_k = (value.double() for value in inputs.values())
    got = opw.apply_rotary_qk_inference_fwd(*inputs.values(), False, conjugate, pairwise)
    assert_near(got[2], last + math.pi * rates.tanh() * dt[..., None], 2e-7)
    theta = got[2].double() * (-1 if conjugate else 1)
    assert_near(
        got[:2], tuple(formulas.turned(x, theta, pairwise) for x in (q + bias_q, k + bias_k))
    )
    places = opw.apply_rotary_qk_inference_fwd(*inputs.values(), True, conjugate, pairwise)
    assert all(place is given for place, given in zip(places, inputs.values(), strict=False))
    assert_identical(places, got)


def test_a_rotation_that_cannot_be_in_place_writes_nothing():
    inputs = rotation(2)
    q, inputs["k"] = inputs["q"].clone(), inputs["k"][:, :, :1].expand(-1, -1, 4, -1)
    with pytest.raises(ValueError, match="`k` is written"):
        opw.apply_rotary_qk_inference_fwd(**inputs, inplace=True)
    assert_identical(inputs["q"], q)


def step_inputs(R=3):
    keys, values, weights = (2, R, H, 8), (2, H, P), (R, H, P)
    inputs = normal(state=(2, H, P, 8), Bstate=keys, Xstate=values) | {"A": -torch.rand(2, H)}
    inputs |= normal(B=keys, C=keys, D=H, x=values) | {"dt": torch.rand(2, H)}
    inputs |= {"trap": torch.linspace(0, 1, 2 * H).view(2, H)}
    return inputs | normal(xproj=weights, outproj=weights, z=values, zproj=weights)


@pytest.mark.parametrize("R", [1, 3])
@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_step_function_follows_its_formula(R, is_bare, in_place):
    inputs = step_inputs(R)
    state, Bstate, Xstate, A, B, C, D, x, dt, trap, xproj, outproj, z, zproj = (
        value.double() for value in inputs.values()
    )
    v = x[:, None] * xproj
    want, h = formulas.step3(state, Xstate[:, None] * xproj, Bstate, v, B, C, A, dt, trap)
    want = want + D[:, None] * v
    if is_bare:
        inputs |= dict.fromkeys(("outproj", "z", "zproj"))
    else:
        want = (want * F.silu(z[:, None] * zproj) * outproj).sum(1)
    before, out = mapped(torch.clone, inputs), torch.empty(want.shape)
    state_out, values = None if in_place else torch.empty(h.shape), list(inputs.values())
    assert opw.mamba3_step_fn(*values[:12], state_out, out, *values[12:], 64, 4) is None
    assert_near((out, inputs.pop("state") if in_place else state_out), (want, h))
    assert_identical(inputs, {name: before[name] for name in inputs})


def test_a_step_never_drops_a_gradient_silently():
    inputs, out = step_inputs(), torch.empty(2, H, P)
    inputs["D"].requires_grad_()
    opw.mamba3_step_fn(**inputs, out=out)
    with pytest.raises(RuntimeError, match="mamba3_step"):
        out.sum().backward()


def test_a_step_takes_a_state_that_a_prompt_left_with_a_history():
    leaf, inputs = torch.randn(2, 4, 6, 8, requires_grad=True), tokens(mamba2(2, 1), 0)
    state, twin = leaf.clone(), leaf.detach().clone()
    for _ in range(2):
        out, want = (opw.selective_state_update(**update(inputs, each)) for each in (state, twin))
    assert_identical((out, state), (want, twin))
    for tensor in out, state:
        with pytest.raises(RuntimeError, match="no gradient for `state`"):
            tensor.sum().backward()
    before = leaf.detach().clone()
    for written in leaf, leaf[:]:
        with pytest.raises((ValueError, RuntimeError), match=r"cannot need a gradient|leaf"):
            opw.selective_state_update(**update(inputs, written))
    assert_identical(leaf, before)


def test_the_siso_step_returns_new_states():
    inputs, states = tokens(mamba3(2, 1), 0), mamba3_states(2)
    out, finals = opw.mamba3_siso_step(**inputs, Input_States=tuple(states.values()))
    assert_near((out, *finals), (opw.mamba3_step(**inputs, **states), *states.values()))


# ---- Norms ----


def norm_formula(x, weight, bias, is_rms_norm, residual=0, x1=0, rowscale=None, **given):
    total = x * (1 if rowscale is None else rowscale.view(2, 3, 1)) + x1 + residual
    unit = (F.rms_norm if is_rms_norm else F.layer_norm)(total, [10], eps=1e-6)
    ys = [unit * weight + (0 if bias is None else bias)]
    ys += [unit * given["weight1"] + given["bias1"]] if "weight1" in given else []
    return (*ys, total) if given.get("prenorm") else tuple(ys)


@pytest.mark.parametrize("is_rms_norm", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        lambda: {"bias": None},
        lambda: normal(residual=(2, 3, 10), rowscale=(2, 3)) | {"prenorm": True},
        lambda: normal(rowscale=6),
        lambda: normal(x1=(2, 3, 10), weight1=10, bias1=10) | {"prenorm": True},
    ],
)
def test_the_residual_norm_follows_its_formula(is_rms_norm, changes):
    inputs = normal(x=(2, 3, 10), weight=10, bias=10) | changes()
    assert_follows(opw.layer_norm_fn, norm_formula, inputs | {"is_rms_norm": is_rms_norm})
    assert_identical(opw.rms_norm_fn(**inputs), opw.layer_norm_fn(**inputs, is_rms_norm=True))


@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("dtype", [None, *FLOATS])
def test_the_residual_keeps_its_dtype(in_fp32, dtype):
    x, residual = torch.randn(3, 10).bfloat16(), dtype and torch.randn(3, 10).to(dtype)
    y, total = opw.nn.RMSNorm(10, dtype=torch.bfloat16)(x, residual, True, in_fp32)
    exact = x.float() + (0 if residual is None else residual.float())
    assert_identical(total, exact.to(dtype or (torch.float32 if in_fp32 else x.dtype)))
    torch.testing.assert_close(y, F.rms_norm(exact, [10], eps=1e-5).bfloat16())


@pytest.mark.parametrize("kind", [torch.clone, to_numpy])
def test_dropout_returns_its_masks(kind):
    inputs = normal(x=(40, 50), weight=50, residual=(40, 50), x1=(40, 50)) | {"bias": None}
    options = {"dropout_p": 0.25, "prenorm": True, "return_dropout_mask": True}
    _, total, mask, mask1 = map(torch.as_tensor, opw.rms_norm_fn(**mapped(kind, inputs), **options))
    assert_near(total, (inputs["x"] * mask + inputs["x1"] * mask1) / 0.75 + inputs["residual"])
    assert 0.65 < mask.float().mean() < 0.85
    assert not torch.equal(mask, mask1)


def test_the_norm_modules():
    x, z = torch.randn(2, 3, 12)
    gated, dropping = opw.nn.RMSNormGated(12, 0.1, 4, False), opw.nn.RMSNorm(12, 0.1, 0.5)
    gated.load_state_dict(normal(weight=12))
    want = formulas.norm(x, gated.weight, 0.1, z, 3, norm_before_gate=False)
    assert_near(gated(x, z), want)
    assert_near(opw.rmsnorm_fn(x, gated.weight, gated.bias, z, 0.1, 4, False), want)
    assert (dropping(x) == 0).any()
    assert_near(dropping.eval()(x), formulas.norm(x, 1, 0.1))


# ---- All of them ----

CALLS = {
    "mamba_split_conv1d_scan_combined": lambda: split_inputs(bypass=3),
    "mamba_inner_fn": lambda: inner_inputs() | normal(B_proj_bias=N, c_rms_weight=N),
    "mamba3_step_fn": lambda: step_inputs() | normal(state_out=(2, H, P, 8)),
    "apply_rotary_qk_inference_fwd": lambda: rotation(2) | {"inplace": True},
    "rms_norm_fn": lambda: normal(x=(2, 3, 8), weight=8, bias=8, residual=(2, 3, 8), rowscale=6),
}
every_function = pytest.mark.parametrize("name", CALLS)


@every_function
@pytest.mark.parametrize("dtype", FLOATS)
def test_numpy_gets_the_bits_of_torch(name, dtype):
    inputs = mapped(lambda value: value.to(dtype), CALLS[name]())
    arrays = mapped(lambda value: to_numpy(value.clone()), inputs)
    got, want = (as_tuple(getattr(opw, name)(**given)) for given in (arrays, inputs))
    for array, tensor in zip(got, want, strict=True):
        assert tensor.dtype == dtype
        assert_identical(array, to_numpy(tensor))


@every_function
def test_compiling(name):
    inputs, function = CALLS[name](), getattr(opw, name)
    twins = mapped(torch.clone, inputs)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(**twins), function(**inputs))
    assert_identical(*([v for v in given.values() if is_float(v)] for given in (twins, inputs)))


@pytest.mark.parametrize("name", ["mamba_split_conv1d_scan_combined", "mamba_inner_fn"])
def test_autocast_narrows_the_projections(name):
    inputs = mapped(torch.Tensor.requires_grad_, CALLS[name]())
    with torch.autocast("cpu"):
        got = getattr(opw, name)(**inputs)
    assert got.dtype == torch.bfloat16
    assert_near(got, getattr(opw, name)(**inputs), 0.03)
    got.sum().backward()
    assert all(value.grad.any() for value in inputs.values() if is_float(value))


def test_numpy_callers_need_no_torch():
    run_python("""
        import sys, numpy as np, opwright
        ones = lambda *shape: np.ones(shape, np.float32)
        opwright.mamba_split_conv1d_scan_combined(
            ones(1, 3, 11), ones(6, 4), None, ones(1), -ones(1), ones(1, 2), 64
        )
        opwright.rms_norm_fn(ones(3, 4), ones(4), None, dropout_p=0.1)
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("mamba_split_conv1d_scan_combined", {"headdim": None}, ValueError, "`headdim` is needed"),
        ("mamba_split_conv1d_scan_combined", {"ngroups": 3}, ValueError, "divide the 4 heads"),
        ("mamba_split_conv1d_scan_combined", {"ngroups": 4}, ValueError, r"24 \+ 8 \* N rows"),
        ("mamba_split_conv1d_scan_combined", normal(zxbcdt=(1, 2, 73)), ValueError, "72 columns"),
        ("mamba_split_conv1d_scan_combined", {"outproj_weight": None}, ValueError, "needs `outp"),
        ("mamba_split_conv1d_scan_combined", {"D": None}, TypeError, "`D` must be a tensor"),
        ("mamba_inner_fn", normal(xz=(2, 23, 4)), ValueError, "24 channels"),
        ("mamba_inner_fn", normal(x_proj_weight=(14, DIM)), ValueError, "13 rows"),
        ("mamba3_step_fn", normal(out=(2, H, 5)), ValueError, r"`out` .* = \[2, 4, 6\]"),
        ("mamba3_step_fn", {"trap": torch.ones(2, H).double()}, TypeError, "`trap` .* float64"),
        ("apply_rotary_qk_inference_fwd", rotation(2, N=9), ValueError, "N must be even"),
        ("rms_norm_fn", normal(residual=(3, 8)), ValueError, "`residual` must have shape"),
        ("rms_norm_fn", {"dropout_p": 1}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(name, changes, error, words):
    inputs = CALLS[name]() | changes
    before = [value.clone() for value in inputs.values() if is_float(value)]
    with pytest.raises(error, match=words):
        getattr(opw, name)(**inputs)
    assert_identical([value for value in inputs.values() if is_float(value)], before)
