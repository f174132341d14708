"""The small ops of a decoder layer, against their formulas in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwright as opw
from support import FLOATS, as_tuple, assert_identical

every_dtype = pytest.mark.parametrize("dtype", FLOATS)


def assert_as_in_float64(ours, formula, *tensors):
    """Values and gradients: one rounding of each element, and float32's error on the largest."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    got, want = as_tuple(ours(*tensors)), as_tuple(formula(*exact))
    grads = [torch.randn_like(result) for result in got]
    got += torch.autograd.grad(got, tensors, grads)
    want += torch.autograd.grad(want, exact, [grad.double() for grad in grads])
    for result, right in zip(got, want, strict=True):
        atol = 1e-5 * right.abs().max().item()
        assert_close(result.double(), right, rtol=torch.finfo(result.dtype).eps, atol=atol)


# ---- Norms ----


@every_dtype
@pytest.mark.parametrize("shape", [(70,), (3, 5, 64), (300, 130)])
def test_the_norms_are_torchs(dtype, shape):
    x, (weight, bias), D = torch.randn(shape).to(dtype), torch.randn(2, shape[-1]), shape[-1:]
    assert_as_in_float64(opw.rmsnorm, lambda x: F.rms_norm(x, D, eps=1e-6), x)
    assert_as_in_float64(opw.rmsnorm, lambda x, w: F.rms_norm(x, D, w, 1e-6), x, weight.to(dtype))
    assert_as_in_float64(opw.layer_norm, lambda x, *p: F.layer_norm(x, D, *p), x, weight, bias)


@every_dtype
@pytest.mark.parametrize(
    ("ours", "theirs"), [(opw.rmsnorm, F.rms_norm), (opw.layer_norm, F.layer_norm)]
)
def test_a_fused_residual_has_the_bits_of_separate_ops(ours, theirs, dtype):
    (x, before, after), weight = torch.randn(3, 9, 70).to(dtype), torch.randn(70).to(dtype)
    out, total = ours(x, weight, residual=before, input_scale=0.22, return_sum=True)
    assert_identical(total, before + x * 0.22)
    assert_identical(out, ours(total, weight))

    def fused(x, weight, before, after):
        options = {"eps": 0.1, "input_scale": 0.22, "weight_offset": 1, "return_sum": True}
        return ours(x, weight, residual=before, post_residual=after, **options)

    def formula(x, weight, before, after):
        unrounded = before + x * 0.22
        rounded = unrounded + (total - unrounded).detach()
        return theirs(rounded, (70,), 1 + weight, eps=0.1) + after, rounded

    assert_as_in_float64(fused, formula, x, weight, before, after)


@pytest.mark.parametrize(
    ("mean", "size", "eps"),
    [(1, 1, 0), (1e4, 1, 0), (0, 1e19, 1e-6), (2e38, 1e37, 0), (0, 1e-30, 0), (0, 1e-25, 1e-50)],
)
def test_the_norms_at_any_magnitude(mean, size, eps):
    x, weight = mean + torch.randn(5, 70) * size, torch.randn(70)
    assert_as_in_float64(
        lambda x, w: opw.rmsnorm(x, w, eps), lambda x, w: F.rms_norm(x, (70,), w, eps), x, weight
    )
    assert_as_in_float64(
        lambda x, w: opw.layer_norm(x, w, eps=eps),
        lambda x, w: F.layer_norm(x, (70,), w, eps=eps),
        x,
        weight,
    )


@pytest.mark.parametrize("value", [0, 0.1, 12345.678, 3e38])
def test_a_constant_row_gives_the_bias(value):
    weight, bias = torch.randn(2, 70)
    assert_close(opw.layer_norm(torch.full((70,), float(value)), weight, bias), bias)


# ---- Activations ----

FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda z: F.relu(z).square(),
    "sigmoid": F.sigmoid,
    "sigmoid_sqrt": lambda z: F.sigmoid(z.sign() * z.abs().clamp(min=1e-6).sqrt()),
}


@every_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_activation_alone_and_on_halves(name, dtype):
    x, act = (3 * torch.randn(2, 3, 300)).to(dtype), FUNCTIONS[name]
    assert_as_in_float64(lambda x: opw.gated_activation(x, activation=name), act, x)
    assert_as_in_float64(
        lambda x: opw.gated_activation(*x.chunk(2, -1), name),
        lambda x: act(x[..., :150]) * x[..., 150:],
        x,
    )


@every_dtype
def test_the_clamps_of_gpt_oss_on_interleaved_columns(dtype):
    def ours(x):
        return opw.gated_activation(x[:, ::2], x[:, 1::2], alpha=1.702, limit=7, up_offset=1)

    def formula(x):
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)

    x = (6 * torch.randn(5, 300)).to(dtype)
    assert_as_in_float64(ours, formula, x.masked_fill(x.abs() == 7, 0))


@every_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_large_values_and_nan_stay_in_their_element(name, dtype):
    gate = torch.tensor([200, -200, math.nan, 200, 0]).repeat(30).to(dtype)
    up = torch.tensor([0.5, 1, 1, math.inf, 1]).repeat(30).to(dtype)
    want = FUNCTIONS[name](gate.double()) * up
    assert_close(opw.gated_activation(gate, up, name), want.to(dtype), equal_nan=True)


@every_dtype
def test_multiply_add_mixes_dtypes_and_broadcasts(dtype):
    def ours(x, factor, addend):
        return opw.multiply_add(x, factor.expand(x.shape), addend, scale=0.3, out_dtype=dtype)

    tensors = torch.randn(70, 300).to(dtype), torch.randn(70, 1), torch.randn(70, 300).half()
    assert_as_in_float64(ours, lambda x, factor, addend: 0.3 * x * factor + addend, *tensors)


@every_dtype
def test_multiply_add_alone_is_a_cast(dtype):
    x = torch.tensor([-0.0, 1e-40, 1 / 3, 7e4, math.inf]).repeat(9)
    assert_identical(opw.multiply_add(x, out=torch.empty(45, dtype=dtype)), x.to(dtype))
    assert_identical(opw.multiply_add(x.to(dtype)), x.to(dtype).float())


# ---- Rotations ----


def rotated(x, cos, sin, *, interleaved=False):
    """`cos` and `sin` are [..., pairs], for x [..., heads, D]."""
    pairs, cos, sin = cos.shape[-1], cos[..., None, :], sin[..., None, :]
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [48, 19])
def test_rope(pairs, interleaved, dtype):
    x, angles = torch.randn(2, 3, 7, 96).to(dtype).transpose(1, 2), 9 * torch.randn(50, pairs)
    cos, sin = angles.cos(), angles.sin()
    for ids, rows in (None, slice(7)), (torch.randint(50, (2, 7)),) * 2:

        def ours(x, ids=ids):
            return opw.rope(x, cos, sin, ids, interleaved)

        def formula(x, rows=rows):
            return rotated(x, cos[rows], sin[rows], interleaved=interleaved)

        assert_as_in_float64(ours, formula, x)
        assert_identical(ours(x), formula(x.float()).to(dtype))


# ---- Embeddings ----


@every_dtype
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("scale", [1, math.sqrt(70)])
def test_embedding_is_torchs(scale, padding_idx, dtype):
    ids, weight = torch.randint(9, (4, 50)), torch.randn(9, 70).to(dtype)
    ids[ids == 4] = 5

    def ours(weight):
        return opw.embedding(ids, weight, padding_idx, scale=scale)

    def formula(weight):
        return F.embedding(ids, weight, padding_idx) * scale

    assert_as_in_float64(ours, formula, weight)
    assert_identical(ours(weight), formula(weight))


# ---- Refusals ----

X, TABLE = torch.ones(3, 2, 8), torch.ones(5, 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: opw.rmsnorm(X, torch.ones(7)), "`weight` must have shape"),
        (lambda: opw.layer_norm(X, weight_offset=1), "`weight_offset` needs `weight`"),
        (lambda: opw.gated_activation(X, up_offset=1), "`up_offset` needs `up`"),
        (lambda: opw.gated_activation(X, X, "gelu", alpha=2), "`alpha` belongs to silu"),
        (lambda: opw.rope(X[..., :7], TABLE, TABLE), "at most 3 for heads of 7"),
        (lambda: opw.rope(X, TABLE[:2], TABLE[:2]), "a row for each of the 3 tokens"),
        (lambda: opw.rope(X, TABLE, TABLE, torch.tensor([0, 5, 1])), "`position_ids` has 5"),
        (lambda: opw.rope(X, TABLE, TABLE, torch.tensor([0, 1, -1])), "`position_ids` has -1"),
        (lambda: opw.embedding(torch.tensor([5]), TABLE), "`input` has 5"),
        (lambda: opw.embedding(torch.tensor([0]), TABLE, 5), "`padding_idx` must be"),
        (lambda: opw.embedding(torch.tensor([0]), TABLE, -6), "`padding_idx` must be"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()
