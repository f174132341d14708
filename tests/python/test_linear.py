import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opwright as opw
from support import FLOATS, assert_identical, to_numpy


def _integers(*shape, dtype):
    """So small that every sum is exact in float32."""
    return torch.randint(-4, 5, shape).to(dtype)


@given(
    st.lists(st.integers(0, 6), max_size=3),
    st.integers(0, 70),
    st.integers(0, 70),
    st.sampled_from(FLOATS),
    st.booleans(),
    st.booleans(),
)
def test_values_and_gradients_are_torchs(batch, n, k, dtype, is_transposed, has_bias):
    x = _integers(k, *batch[::-1], dtype=dtype).permute(*range(len(batch), -1, -1))
    x = x if is_transposed else x.contiguous()
    weight = _integers(k, n, dtype=dtype).T if is_transposed else _integers(n, k, dtype=dtype)
    tensors = [x, weight] + [_integers(n, dtype=dtype)] * has_bias
    grad = _integers(*batch, n, dtype=dtype)
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    want = F.linear(*exact)
    assert np.array_equal(opw.linear(*map(to_numpy, tensors)), to_numpy(want.detach().to(dtype)))
    assert torch.equal(opw.reference.linear(*tensors), want.to(dtype))

    out = opw.linear(*(tensor.requires_grad_() for tensor in tensors))
    assert torch.equal(out, want.to(dtype))
    wanted = torch.autograd.grad(want, exact, grad.double())
    for ours, theirs in zip(torch.autograd.grad(out, tensors, grad), wanted, strict=True):
        assert torch.equal(ours, theirs.to(dtype))


@given(
    st.lists(st.integers(0, 6), max_size=2),
    st.integers(0, 4),
    st.integers(0, 40),
    st.integers(0, 40),
    st.sampled_from(FLOATS),
)
def test_each_block_of_the_diagonal_is_a_linear_layer(batch, blocks, n, k, dtype):
    shapes = (*batch, blocks, k), (blocks, n, k), (blocks, n)
    tensors = [_integers(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    x, weight, bias = exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    want = torch.einsum("...bk,bnk->...bn", x, weight) + bias
    out, grad = opw.block_diagonal_linear(*tensors), _integers(*want.shape, dtype=dtype)
    assert torch.equal(out, want.to(dtype))
    wanted = torch.autograd.grad(want, exact, grad.double())
    for ours, theirs in zip(torch.autograd.grad(out, tensors, grad), wanted, strict=True):
        assert torch.equal(ours, theirs.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [3, 40])
def test_nan_and_infinity_stay_in_their_row_and_channel(dtype, rows):
    x, weight = torch.ones(rows, 33, dtype=dtype), torch.ones(70, 33, dtype=dtype)
    x[1, 0], weight[5, 0] = torch.nan, torch.inf
    want = torch.full((rows, 70), 33, dtype=dtype)
    want[:, 5] = torch.inf
    want[1] = torch.nan
    for stored in weight, weight.T.contiguous().T:
        torch.testing.assert_close(opw.linear(x, stored), want, rtol=0, atol=0, equal_nan=True)


def test_the_names_are_torchs():
    x, weight, bias = torch.ones(2), torch.ones(3, 2), torch.arange(3.0)
    assert opw.linear(input=x, weight=weight, bias=bias).tolist() == [2, 3, 4]


def test_autocast_converts_the_input_and_the_weight():
    x, weight = torch.randn(3, 40), torch.randn(5, 40, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = opw.linear(x, weight)
    assert_identical(out.detach(), opw.linear(x.bfloat16(), weight.detach().bfloat16()))
    assert torch.autograd.grad(out.sum(), weight)[0].dtype == torch.float32


def test_a_weight_of_another_depth_is_refused():
    with pytest.raises(ValueError, match="`weight` must have shape"):
        opw.linear(torch.ones(2, 4), torch.ones(4, 3))


def test_the_bias_gradient_of_many_equal_rows_does_not_drift():
    rows = 100_000
    grad = torch.full((rows, 2), 0.1)
    *_, got = opw.linear_grad(torch.ones(rows, 1), torch.ones(2, 1), grad, torch.ones(2))
    torch.testing.assert_close(got, grad.double().sum(0).float(), rtol=1e-7, atol=0)
