import json
import math
import platform

import numpy as np
import pytest
import torch
from safetensors import safe_open

import opwright as opw
from bench import mamba_in_torch
from mamba_samples import indices, leaves_of, mamba2, mamba3, mamba3_states, tokens, update
from opwright._schema import find
from support import FLOATS, as_tuple, assert_identical, to_numpy

STATES = "angle_state", "ssm_state", "k_state", "v_state"
siso_and_mimo = pytest.mark.parametrize("R", [None, 1, 4])


def scan3(inputs, module=opw, **options):
    scan = module.mamba3_mimo if "MIMO_V" in inputs else module.mamba3_siso_combined
    return scan(**inputs, **options)


@pytest.mark.parametrize("spoiled", ["Q", "K", "V", "Angles"])
def test_even_the_bits_of_a_nan_do_not_depend_on_the_threads(spoiled):
    def gradients(threads):
        opw.set_num_threads(threads)
        try:
            results = opw.mamba3_siso_combined_grad(**inputs, out_grad=grad)
        finally:
            opw.set_num_threads(0)
        return [result.numpy().tobytes() for result in results if result is not None]

    for _ in range(15):
        inputs = {k: v.detach() for k, v in mamba3(1, 70, H=17, P=40, G=1, N=32).items()}
        grad = torch.randn_like(inputs["V"])
        for tensor, value in (inputs[spoiled], math.inf), (grad, math.nan):
            tensor.view(-1)[torch.randint(tensor.numel(), ())] = value
        assert gradients(1) == gradients(64)


def assert_near(got, want, name="", share=2e-5):
    assert got.shape == want.shape, name
    error = got.double() - want.double()
    if name == "angle_state":
        error = torch.remainder(error + math.pi, 2 * math.pi) - math.pi
    assert (error.abs() <= share * want.abs().max()).all(), (name, error.abs().max())


def gradients(function, inputs):
    """Results, and the gradients of a fixed random sum over them."""
    leaves = leaves_of(inputs)
    results = as_tuple(function(**inputs))
    source = torch.Generator().manual_seed(1)
    loss = sum((r.float() * torch.randn(r.shape, generator=source)).sum() for r in results)
    return results, dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def assert_same_with_gradients(function, other, inputs):
    (got, got_grads), (want, want_grads) = gradients(function, inputs), gradients(other, inputs)
    for pair in zip(got, want, strict=True):
        assert_near(*pair)
    for name, grad in want_grads.items():
        assert_near(got_grads[name], grad, f"gradient of {name}")


@pytest.mark.parametrize("module", [opw, opw.reference])
def test_golden(golden, module):
    paths = sorted((golden / "mamba").glob("*.safetensors"))
    assert paths
    for path in paths:
        with safe_open(path, "pt") as file:
            op, attrs = find(file.metadata()["op"]), json.loads(file.metadata()["attrs"])
            parts = {kind: {} for kind in ("in", "out", "dout", "grad")}
            for key in file.keys():  # noqa: SIM118
                kind, name = key.split(".")
                parts[kind][name] = file.get_tensor(key)
        inputs = parts["in"]
        differentiates = parts["grad"] and module is opw
        leaves = leaves_of(inputs) if differentiates else {}
        names = [output.name for output in op.outputs]
        names = [n.removeprefix("final_") if n.endswith("_state") else n for n in names]
        results = dict(
            zip(names, as_tuple(getattr(module, op.name)(**inputs, **attrs)), strict=False)
        )
        for name, want in parts["out"].items():
            assert_near((inputs | results)[name], want, name)
        if differentiates:
            sum((results[name] * grad).sum() for name, grad in parts["dout"].items()).backward()
            assert leaves.keys() == parts["grad"].keys()
            for name, want in parts["grad"].items():
                assert_near(leaves[name].grad, want, f"{path.name}: gradient of {name}")


# ---- bwd_dadt_cumsum_fused and its siblings ----


def test_the_suffix_includes_its_token_and_the_prefix_does_not():
    zeros = np.zeros((1, 1, 3), np.float32)
    out = np.full_like(zeros, np.nan)
    given = np.float32([[[1, 2, 4]]]), np.float32([[[10, np.nan, np.inf]]]), zeros, zeros
    assert opw.bwd_dadt_cumsum_fused(*given, out, 2) is out
    assert out.tolist() == [[[3, 12, 4]]]


@pytest.mark.parametrize("chunk", [1, 4, 8, 16, 32, 64, 100, 128])
def test_the_last_reverse_term_of_a_chunk_reaches_nothing(chunk):
    given = torch.randn(4, 2, 3, 3 * chunk)
    want = opw.bwd_dadt_cumsum_fused(*given, chunk_size=chunk)
    given[1::2, ..., chunk - 1 :: chunk] = torch.nan
    assert_identical(opw.bwd_dadt_cumsum_fused(*given, chunk_size=chunk), want)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="subnormals are slow only there")
def test_strong_decay_makes_no_subnormals():
    grads, sums = torch.full((1, 1, 1, 4, 4), 1e-3), torch.full((1, 1, 1, 4, 4), -86.0)
    terms = [grads[:, :, 0, 0]] * 2 + [sums[:, :, 0, 0]] * 2
    assert not opw.bwd_dadt_cumsum_fused(*terms, chunk_size=4).any()
    assert not opw.bwd_segsum_dadt(grads, sums, torch.zeros(1, 1, 4)).any()
    assert not opw.bwd_dadt_fused(grads, sums, *terms, 4).any()


def test_a_subnormal_gradient_is_not_zero():
    tiny, huge = torch.full((1, 1, 1), -1e-40), torch.full((1, 1, 1), torch.inf)
    assert opw.bwd_dadt_cumsum_fused(tiny, tiny, huge, huge).item() == -math.inf


def test_the_backward_ops_are_the_gradient_of_dacs_segsum():
    a = -torch.rand(2, 3, 5, 8, dtype=torch.float64).requires_grad_()
    up_to = a.cumsum(-1)
    sums = up_to, up_to[..., -1:] - up_to, (up_to[..., None] - up_to[..., None, :]).tril(-1)
    grads = [torch.randn(s.shape) for s in sums]
    (want,) = torch.autograd.grad([s.exp() for s in sums], a, [g.double() for g in grads])

    dA_cs, dA_cs_rev, segsum = opw.dacs_segsum(a.detach().flatten(2).float(), 8)
    terms = grads[0].flatten(2), grads[1].flatten(2), dA_cs, dA_cs_rev
    assert_near(opw.bwd_dadt_fused(grads[2].mT, segsum, *terms, 8), want.flatten(2))
    so_far = opw.bwd_dadt_cumsum_fused(*terms, chunk_size=8)
    assert opw.bwd_segsum_dadt(grads[2].mT, segsum, so_far) is so_far
    assert_near(so_far, want.flatten(2))


# ---- The scans ----


def test_mamba2_matches_autograd_on_a_chunked_form():
    inputs = mamba2(2, 192, H=6, P=24, N=20)
    assert_same_with_gradients(opw.mamba_chunk_scan_combined, mamba_in_torch.mamba2, inputs)


@siso_and_mimo
def test_mamba3_matches_autograd_on_a_chunked_form(R):
    inputs = mamba3(2, 192, R, P=24, N=20)
    assert_same_with_gradients(lambda **given: scan3(given), mamba_in_torch.mamba3, inputs)


def test_strong_decay_gives_finite_gradients():
    inputs = mamba2(1, 257) | {"dt": 3 + torch.rand(1, 257, 4), "A": torch.full((4,), -5.0)}
    (out,), grads = gradients(opw.mamba_chunk_scan_combined, inputs | {"chunk_size": 256})
    assert all(grad.isfinite().all() for grad in grads.values())
    with torch.no_grad():
        assert_near(out, opw.reference.mamba_chunk_scan_combined(**inputs))


@siso_and_mimo
@pytest.mark.parametrize("log_decay", [-30, -1e4, -1e30, -math.inf])
def test_mamba3_forgets_without_nan(R, log_decay):
    inputs = mamba3(1, 100, R)
    inputs["ADT"][..., ::3] = log_decay
    (out,), grads = gradients(lambda **given: scan3(given), inputs)
    assert all(grad.isfinite().all() for grad in grads.values())
    with torch.no_grad():
        assert_near(out, scan3(inputs, opw.reference))


def test_the_lowest_gate_gives_zero():
    lowest = torch.full((1, 5, 4, 6), torch.finfo().min)
    second, third = mamba2(1, 5) | {"z": lowest}, mamba3(1, 5) | {"Z": lowest}
    assert not opw.mamba_chunk_scan_combined(**second).any()
    assert not opw.selective_state_update(**update(tokens(second, 0), torch.ones(1, 4, 6, 8))).any()
    assert not scan3(third).any()
    assert not opw.mamba3_step(**tokens(third, 0), **mamba3_states(1)).any()


@siso_and_mimo
def test_angles_stay_accurate_over_a_long_sequence(R):
    inputs = mamba3(1, 20480, R, H=2)
    inputs["Angles"] = inputs["Angles"].abs() + 1
    got, want = (scan3(inputs, module, return_final_states=True) for module in (opw, opw.reference))
    assert_near(got[0], want[0])
    assert_near(got[1], want[1], "angle_state")
    assert ((got[1] >= 0) & (got[1] < 2 * math.pi)).all()


def test_chunk_size_and_layout_change_nothing():
    inputs = mamba2(2, 150, P=24, N=20)
    want = opw.mamba_chunk_scan_combined(**inputs)
    by_token = {n: inputs[n].movedim(1, -1).contiguous().movedim(-1, 1) for n in ("x", "B", "C")}
    assert by_token["x"].stride(1) == 1
    assert_identical(opw.mamba_chunk_scan_combined(**inputs | by_token, chunk_size=7), want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_numpy_gives_the_same(dtype):
    inputs = {name: value.to(dtype) for name, value in mamba3(2, 40, 2).items()}
    arrays = scan3({n: to_numpy(value) for n, value in inputs.items()}, return_final_states=True)
    for got, want in zip(arrays, scan3(inputs, return_final_states=True), strict=True):
        assert_identical(got, to_numpy(want))


def test_the_state_update_follows_the_scan_between_guards():
    inputs = mamba2(2, 20, P=24)
    want, final = opw.mamba_chunk_scan_combined(**inputs, return_final_states=True)
    memory = torch.full((final.numel() + 128,), 7.0)
    state = memory[64:-64].view_as(final).zero_()
    for t in range(20):
        assert_near(opw.selective_state_update(**update(tokens(inputs, t), state)), want[:, t])
    assert_near(state, final)
    assert (memory[:64] == 7).all() & (memory[-64:] == 7).all()


@siso_and_mimo
@pytest.mark.parametrize("S", [1, 70])
def test_the_mamba3_step_follows_the_scan(R, S):
    inputs = mamba3(2, S, R) | mamba3_states(2, R) | {"fuse_pregate_headwise_rms_norm": True}
    want, *finals = scan3(inputs, return_final_states=True)
    assert_near(torch.stack([opw.mamba3_step(**tokens(inputs, t)) for t in range(S)], 1), want)
    for name, final in zip(STATES, finals, strict=True):
        assert_near(inputs[name], final, name)


def test_angles_do_not_drift_over_many_steps():
    inputs, states = mamba3(1, 8000), mamba3_states(1)
    inputs["ADT"] /= 1000
    want, angles, *_ = scan3(inputs | states, opw.reference, return_final_states=True)
    got = [opw.mamba3_step(**tokens(inputs, t), **states) for t in range(8000)]
    assert_near(torch.stack(got, 1), want)
    assert_near(states["angle_state"], angles, "angle_state")


@siso_and_mimo
@pytest.mark.parametrize("edges", [(0, 5, 12), (0, 0, 70, 70, 71, 200)])
def test_packed_sequences_equal_separate_calls(R, edges):
    def packed(**given):
        return scan3(given, cu_seqlens=indices(*edges), return_final_states=True)

    def separate(**given):
        calls = [
            scan3(
                tokens(given, slice(*edges[i : i + 2])) | {n: given[n][i : i + 1] for n in STATES},
                return_final_states=True,
            )
            for i in range(len(edges) - 1)
        ]
        return tuple(
            torch.cat(parts, int(i == 0)) for i, parts in enumerate(zip(*calls, strict=True))
        )

    inputs = mamba3(1, edges[-1], R) | mamba3_states(len(edges) - 1, R)
    assert_same_with_gradients(packed, separate, inputs)


def test_seq_idx_equals_separate_calls():
    inputs, parts = mamba2(1, 150), [slice(0, 5), slice(5, 90), slice(90, 150)]
    seq_idx = indices(*[0] * 5, *[1] * 85, *[4] * 60)[None]

    def separate(**given):
        return torch.cat([opw.mamba_chunk_scan_combined(**tokens(given, p)) for p in parts], 1)

    _, states = opw.mamba_chunk_scan_combined(
        **inputs, seq_idx=seq_idx, cu_seqlens=indices(0, 5, 90, 150), return_varlen_states=True
    )
    for state, part in zip(states, parts, strict=True):
        _, final = opw.mamba_chunk_scan_combined(**tokens(inputs, part), return_final_states=True)
        assert_near(state, final[0])
    assert_same_with_gradients(
        lambda **given: opw.mamba_chunk_scan_combined(**given, seq_idx=seq_idx), separate, inputs
    )


@pytest.mark.parametrize("name", ["V", "K", "Q", "Z", "DT", "ADT", "Trap", "Angles"])
def test_a_nan_stays_in_its_sequence(name):
    def run():
        edges = indices(0, 13, 50, 61)
        (out,), grads = gradients(lambda **given: scan3(given, cu_seqlens=edges), inputs)
        others = torch.cat([torch.arange(13), torch.arange(50, 61)])
        return [tensor[:, others] for tensor in (out, grads["V"], grads["K"], grads["DT"].mT)]

    inputs = mamba3(1, 61, 2)
    want = run()
    tokens({name: inputs[name].detach()}, slice(13, 50))[name].fill_(torch.nan)
    for pair in zip(run(), want, strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize("module", [opw, opw.reference])
@pytest.mark.parametrize(("b", "S"), [(2**40, 0), (0, 2**40)])
def test_a_huge_axis_of_an_empty_tensor_costs_nothing(module, b, S):
    x, keys, dt, ones = *torch.empty(2, b, S, 2, 2), torch.empty(b, S, 2), torch.ones(2, 2)
    for grads in (
        module.mamba_chunk_scan_combined_grad(x, dt, ones[0], keys, keys, x),
        module.mamba3_siso_combined_grad(keys, keys, x, *[dt.mT] * 3, ones, ones, x[..., :1], x),
        module.causal_conv1d_fn_grad(dt.mT, ones, out_grad=dt.mT),
        module.selective_scan_fn_grad(dt.mT, dt.mT, ones, dt.mT, dt.mT, out_grad=dt.mT),
    ):
        assert not any(grad.any() for grad in grads if grad is not None)
    history = torch.empty(0, 2, 2**40)
    assert module.causal_conv1d_update(torch.empty(0, 2), history, ones).shape == (0, 2)


# ---- Refusals ----


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seq_idx": indices(0, 1, 0, 1)[None]}, "`seq_idx` must not decrease"),
        ({"seq_idx": indices(-1, 0, 0, 1)[None]}, "`seq_idx` must not be negative"),
        ({"cu_seqlens": indices(0, 3), "return_varlen_states": True}, "`cu_seqlens`"),
        ({"D": torch.ones(3)}, r"`D` must have shape \[H\] or \[H, P\]"),
        ({"B": torch.ones(1, 4, 3, 8), "C": torch.ones(1, 4, 3, 8)}, "must divide the 4 heads"),
        ({"dt_limit": (1, 0)}, "`dt_limit` must not decrease"),
    ],
)
def test_mamba2_refuses(changes, words):
    with pytest.raises(ValueError, match=words):
        opw.mamba_chunk_scan_combined(**mamba2(1, 4) | changes)


@pytest.mark.parametrize("edges", [(1, 4), (0, 3), (0, 5), (0, 3, 2, 4), (0, -1, 4), ()])
def test_bad_cu_seqlens_are_refused(edges):
    with pytest.raises(ValueError, match="`cu_seqlens`"):
        scan3(mamba3(1, 4), cu_seqlens=indices(*edges))
    out = torch.full((1, 1, 4), 7.0)
    with pytest.raises(ValueError, match="`cu_seqlens`"):
        opw.bwd_dadt_cumsum_fused(*torch.ones(4, 1, 1, 4), out, 2, indices(*edges))
    assert (out == 7).all()


@pytest.mark.parametrize(("rows", "words"), [((0, 3), "below 3, got 3"), ((2, 2), "row 2 twice")])
def test_bad_state_rows_leave_the_states(rows, words):
    states = mamba3_states(3)
    before = {name: state.clone() for name, state in states.items()}
    with pytest.raises(ValueError, match=words):
        opw.mamba3_step(**tokens(mamba3(2, 1), 0), **states, state_batch_indices=indices(*rows))
    with pytest.raises(ValueError, match=words):
        opw.selective_state_update(
            **update(tokens(mamba2(2, 1), 0), states["ssm_state"]),
            state_batch_indices=indices(*rows),
        )
    torch.testing.assert_close(states, before, rtol=0, atol=0)


# ---- The convolution ----


@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("length", [3, 4, 9])
def test_conv_updates_follow_one_call(is_ring, length):
    x, weight, bias = torch.randn(2, 21, 30), torch.randn(21, 4), torch.randn(21)
    want = torch.nn.functional.conv1d(x, weight[:, None], bias, padding=3, groups=21)[..., :30]
    want = torch.nn.functional.silu(want)
    assert_near(opw.causal_conv1d_fn(x, weight, bias, activation="silu"), want)
    state, done = torch.zeros(2, 21, length), 0
    for piece in x.split([1, 2, 1, 14, 1, 11], -1):
        counts = indices(done, done + 5) if is_ring else None
        got = opw.causal_conv1d_update(piece, state, weight, bias, "silu", counts)
        assert_near(got, want[..., done : done + piece.shape[2]])
        done += piece.shape[2]


@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("S", [1, 6])
def test_conv_state_indices_pick_rows_of_a_pool(is_ring, S):
    x, weight, bias = torch.randn(3, 21, S), torch.randn(21, 4), torch.randn(21)
    pool, counts = torch.randn(5, 21, 4), indices(7, 1, 2) if is_ring else None
    picked, want_pool = pool[[4, 0, 1]], pool.clone()
    want = opw.causal_conv1d_update(x, picked, weight, bias, "silu", counts)
    want[1], want_pool[[4, 1]] = 0, picked[[0, 2]]
    got = opw.causal_conv1d_update(x, pool, weight, bias, "silu", counts, indices(4, -1, 1))
    assert_identical((got, pool), (want, want_pool))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"conv_state_indices": indices(0, 3)}, r"`conv_state_indices`\[1\] must be below 3"),
        ({"conv_state_indices": indices(1, 1)}, "names row 1 twice"),
        ({"conv_state_indices": indices(0, 1, 2)}, "`x` must have shape"),
        ({}, "`x` must have shape"),
    ],
)
def test_bad_conv_state_indices_are_refused(arguments, message):
    pool = torch.zeros(3, 5, 4)
    with pytest.raises(ValueError, match=message):
        opw.causal_conv1d_update(torch.ones(2, 5), pool, torch.ones(5, 4), **arguments)
    assert not pool.any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [3, 4])
def test_every_loop_of_the_convolution_gives_the_same_bits(dtype, length):
    x, weight = torch.randn(2, 80, 70).to(dtype), torch.randn(80, 4).to(dtype)
    want = opw.causal_conv1d_fn(x, weight, activation="silu")
    for other in (x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2]):
        assert torch.equal(opw.causal_conv1d_fn(other, weight, activation="silu"), want)
    state = torch.zeros(2, 80, length, dtype=dtype)
    for token, out in zip(x.permute(2, 0, 1).contiguous(), want.unbind(-1), strict=True):
        assert torch.equal(opw.causal_conv1d_update(token, state, weight, None, "silu"), out)


def test_the_silu_of_the_convolution_keeps_its_relative_error():
    z = torch.linspace(-85, 100, 200_001)
    z = torch.cat([z, torch.tensor([-3e38, -1e10, 1e10, 3e38, math.inf, math.nan])])
    got = opw.causal_conv1d_fn(z[None, :, None], torch.ones(len(z), 1), activation="silu").ravel()
    want = z.double() * z.double().sigmoid()
    for part, bound in ((z > -10, 1e-6), (..., 2e-6)):
        torch.testing.assert_close(
            got[part].double(), want[part], rtol=bound, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_that_outgrow_the_caches(channels_last, dtype):
    """Their results get non-temporal stores, which small slices of the channels do not."""
    x, out_grad = torch.randn(2, 1, 2048, 4096 // dtype.itemsize * 4).to(dtype)
    if channels_last:
        x, out_grad = x.mT, out_grad.mT
    x, weight = x.requires_grad_(), torch.randn(x.shape[1], 4)
    out = opw.causal_conv1d_fn(x, weight, activation="silu")
    (x_grad,) = torch.autograd.grad(out, x, out_grad)
    for part in (slice(64), slice(-64, None)):
        given = x.detach()[:, part], weight[part]
        assert torch.equal(out[:, part], opw.causal_conv1d_fn(*given, activation="silu"))
        want = opw.causal_conv1d_fn_grad(*given, out_grad[:, part], activation="silu")[0]
        torch.testing.assert_close(x_grad[:, part], want)


def test_varlen_states_are_each_sequences_last_tokens():
    x = torch.arange(1.0, 7)[:, None]
    states = opw.causal_conv1d_varlen_states(x, indices(0, 2, 2, 6), state_len=3)
    assert states.tolist() == [[[0, 1, 2]], [[0, 0, 0]], [[4, 5, 6]]]
    with pytest.raises(ValueError, match="`cu_seqlens` must not decrease"):
        opw.causal_conv1d_varlen_states(x, indices(0, 7, 6), 3)


def test_conv_final_states_may_replace_the_initial_ones():
    x, state = torch.tensor([[[4.0]]]), torch.tensor([[[1.0, 2, 3]]])
    out, final = opw.causal_conv1d_fn(x, torch.ones(1, 4), None, None, state, True, state)
    assert final is state
    assert (out.tolist(), state.tolist()) == ([[[10]]], [[[2, 3, 4]]])
