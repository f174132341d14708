"""`rmsnorm_gated` against its formula in torch."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import opwright as opw


@pytest.mark.parametrize("is_gate_last", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_results_and_gradients_are_autograds_in_float64(activation, is_gate_last):
    given = torch.randn(5, 70), torch.randn(70), torch.randn(70), 4 * torch.randn(5, 70)
    ours = [tensor.requires_grad_() for tensor in given]
    x, weight, bias, z = exact = [tensor.detach().double().requires_grad_() for tensor in given]
    gate = getattr(F, activation)(z)
    want = F.rms_norm(x if is_gate_last else x * gate, [70], weight, 1e-6) + bias
    want = want * gate if is_gate_last else want
    got = opw.rmsnorm_gated(*ours, norm_before_gate=is_gate_last, activation=activation)
    grad = torch.randn(5, 70)
    assert_close(
        (got, *torch.autograd.grad(got, ours, grad)),
        (want, *torch.autograd.grad(want, exact, grad.double())),
        rtol=2e-5,
        atol=2e-5,
        check_dtype=False,
    )


def test_an_unknown_activation_is_named():
    with pytest.raises(ValueError, match="`activation` must be silu or sigmoid"):
        opw.rmsnorm_gated(torch.ones(2), torch.ones(2), activation="relu")
