"""The ops on very large and very small values, and with attributes far from the usual."""

import math
import time
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import opwright as opw
from mamba_samples import mamba2, mamba3, mamba3_states, tokens
from support import as_tuple, assert_identical


def assert_as_the_reference(name, *arguments, share=2e-5, **options):
    """Each result against its own largest magnitude, however small that is."""
    got, want = (
        as_tuple(getattr(ops, name)(*arguments, **options)) for ops in (opw, opw.reference)
    )
    for index, (ours, right) in enumerate(zip(got, want, strict=True)):
        if right is not None:
            assert right.isfinite().all(), index
            allowed = (share + torch.finfo(right.dtype).eps) * right.abs().max().item() + 2**-149
            assert (ours.double() - right.double()).abs().max() <= allowed, index


# ---- Norms ----

# A magnitude and an eps. The last eps is 0 as a float32.
magnitudes = pytest.mark.parametrize(
    ("size", "eps"),
    [(1e19, 1e-6), (1e30, 1e-6), (5e37, 0), (1e-20, 1e-6), (1e-23, 0), (1e-30, 0), (1e-25, 1e-50)],
)


@magnitudes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gate", ["none", "first", "last", "sigmoid"])
def test_the_gated_norm_at_any_magnitude(gate, dtype, size, eps):
    x, z, grad = torch.randn(3, 5, 140).to(dtype)
    given = x * size, torch.randn(140)
    options = {"bias": torch.randn(140), "z": None if gate == "none" else z, "eps": eps}
    options |= {"group_size": 70, "norm_before_gate": gate != "first"}
    options |= {"activation": "sigmoid" if gate == "sigmoid" else "silu"}
    assert_as_the_reference("rmsnorm_gated", *given, **options)
    assert_as_the_reference("rmsnorm_gated_grad", *given, out_grad=grad, **options)
    want = opw.rmsnorm_gated(*given, **options)
    assert_identical(opw.rmsnorm_gated(*given, **options, out=given[0]), want)


@pytest.mark.parametrize(
    ("x_size", "z_mean", "grad_size"), [(1e25, 1e25, 1e15), (1, -120, 1), (1e7, 0, 1e32)]
)
def test_the_gated_norm_where_only_a_product_is_out_of_range(x_size, z_mean, grad_size):
    x, z, grad = torch.randn(3, 4, 70)
    given = x * x_size, torch.rand(70)
    options = {"z": z + z_mean, "eps": 0, "norm_before_gate": False}
    assert_as_the_reference("rmsnorm_gated", *given, **options)
    assert_as_the_reference("rmsnorm_gated_grad", *given, out_grad=grad * grad_size, **options)


def test_an_infinite_gradient_meets_a_product_that_underflows():
    x, z, grad = torch.randn(3, 2, 40)
    x[0, 3], z[0, 3], grad[0, 3] = 2**-149, 0.1, math.inf
    got, want = (
        ops.rmsnorm_gated_grad(x, torch.ones(40), z=z, out_grad=grad, norm_before_gate=False)
        for ops in (opw, opw.reference)
    )
    assert want[1][3] == math.inf
    assert_close(got, want, equal_nan=True)


@magnitudes
def test_rmsnorm_rope_at_any_magnitude(size, eps):
    (x, grad), angles = torch.randn(2, 5, 70), torch.randn(5, 9)
    given = x * size, torch.randn(70), angles.cos(), angles.sin()
    assert_as_the_reference("rmsnorm_rope", *given, eps=eps)
    assert_as_the_reference("rmsnorm_rope_grad", *given, grad, eps=eps)


@pytest.mark.parametrize(("size", "eps"), [(1e19, 1e-5), (1e25, 1e-5), (1e-25, 0), (1e-25, 1e-50)])
@pytest.mark.parametrize(("name", "R"), [("mamba3_siso_combined", None), ("mamba3_mimo", 2)])
def test_the_norm_of_the_scans_at_any_magnitude(name, R, size, eps):
    inputs = mamba3(1, 20, R) | {"fuse_pregate_headwise_rms_norm": True, "outproj_norm_eps": eps}
    grad = torch.randn_like(inputs["V"])
    inputs["V"] *= size
    assert_as_the_reference(name, **inputs)
    assert_as_the_reference(f"{name}_grad", **inputs, out_grad=grad, share=1e-4)
    states = {name: torch.zeros_like(state) for name, state in mamba3_states(1, R).items()}
    first = opw.mamba3_step(**tokens(inputs, 0), **states)
    assert_close(first, getattr(opw.reference, name)(**inputs)[:, 0], rtol=0, atol=1e-4)


# ---- Causality ----


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("scan", "draw"),
    [
        (opw.mamba_chunk_scan_combined, mamba2),
        (opw.mamba3_siso_combined, mamba3),
        (opw.mamba3_mimo, partial(mamba3, R=2)),
    ],
)
def test_what_is_not_finite_reaches_no_earlier_token(scan, draw, value):
    inputs = draw(1, 100)
    want = scan(**inputs)
    for name in ("x", "dt", "B", "C", "z", "Q", "K", "V", "Z", "DT", "ADT", "Trap", "Angles"):
        for t in (1, 8, 33, 70, 99) if name in inputs else ():
            spoiled = inputs[name].clone()
            tokens({name: spoiled}, slice(t, t + 1))[name].fill_(value)
            got = scan(**inputs | {name: spoiled})
            assert_identical(got[:, :t], want[:, :t])
            if name in ("x", "V"):
                assert not got[:, t:].isfinite().any()


# ---- Large attributes ----


def soon(function, *arguments, **options):
    """The sizes below take about a second, and about a minute if the time is quadratic."""
    start = time.thread_time()
    results = function(*arguments, **options)
    assert time.thread_time() - start < 10
    return results


def ranked(values, count):
    return values.argsort(descending=True, stable=True)[..., :count]


@pytest.mark.parametrize("ops", [opw, opw.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("E", "top_k", "groups", "top_groups", "group_top_k"),
    [
        (100, 32, 1, 1, 1),
        (100, 33, 1, 1, 1),
        (4000, 1360, 80, 34, 33),
        (2**19, 2**18, 1, 1, 1),
        (2**19, 2**17, 2**19, 2**18, 1),
        (2**19, 5, 2, 1, 2**18),
    ],
)
def test_the_gate_chooses_many_experts(ops, E, top_k, groups, top_groups, group_top_k):
    bias = torch.randint(-8, 8, (E,)) - 0.5  # so scores are whole numbers, with ties
    by_group = (bias + 0.5).view(groups, -1)
    chosen = ranked(by_group.topk(group_top_k).values.sum(1), top_groups)
    allowed = torch.full_like(by_group, -math.inf).index_copy(0, chosen, by_group[chosen])
    options = {"num_groups": groups, "top_groups": top_groups, "group_top_k": group_top_k}
    index, _ = soon(ops.moe_gate, torch.zeros(1, E), top_k, bias=bias, scoring="sigmoid", **options)
    assert_identical(index[0], ranked(allowed.flatten(), top_k))


def test_the_compressor_pools_long_windows():
    ratio = 2**18
    x, (wkv, wgate) = torch.rand(1, 2 * ratio + 5, 2), torch.randn(2, 2, 2)
    out, *saved = soon(opw.compressor, x, wkv, wgate, None, None, ratio, coff=2, return_saved=True)
    want = opw.reference.compressor(x, wkv, wgate, None, None, ratio, coff=2)
    assert_close(out, want, rtol=5e-6, atol=0)
    given = x, wkv, wgate, torch.ones_like(out), *saved
    soon(assert_as_the_reference, "compressor_grad", *given, cmp_ratio=ratio, coff=2, share=1e-4)


def test_the_convolution_updates_a_long_history():
    (x, history), weight = torch.randn(2, 1, 1, 2**21), torch.randn(1, 4)
    want = opw.causal_conv1d_fn(x, weight, initial_states=history[..., -3:])
    assert_identical(soon(opw.causal_conv1d_update, x, history, weight), want)
    assert_identical(history, x)
