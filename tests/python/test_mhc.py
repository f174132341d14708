"""The hyper-connection ops, against transformers' modules in float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.func import functional_call
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import opwright as opw
from support import FLOATS, assert_identical

_SETTINGS = {"num_iters": 3, "hc_eps": 0.02, "norm_eps": 0.3}


@pytest.fixture
def in_float64(monkeypatch):
    """The modules convert to float32 on their way."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)


def _draw(n, channels, is_head=False, batch=(2, 19)):
    """x, phi, alpha and bias. The logits are so far apart that 20 iterations do not converge."""
    rows = n if is_head else (2 + n) * n
    x = torch.randn(*batch, n, channels) * torch.rand(*batch, n, 1) * 3
    phi = torch.randn(rows, n * channels) / (n * channels) ** 0.5
    return [x, phi, 0.5 + 2 * torch.rand(1 if is_head else 3), 2 * torch.randn(rows)]


def _theirs(x, *parameters, num_iters=20, hc_eps=1e-6, norm_eps=1e-6):
    config = SimpleNamespace(hc_mult=x.shape[2], hidden_size=x.shape[3], hc_eps=hc_eps)
    config.hc_sinkhorn_iters, config.rms_norm_eps = num_iters, norm_eps
    if len(parameters[1]) == 1:
        given = dict(zip(("hc_fn", "hc_scale", "hc_base"), parameters, strict=True))
        return (functional_call(v4.DeepseekV4HyperHead(config), given, x),)
    given = dict(zip(("fn", "scale", "base"), parameters, strict=True))
    post, comb, collapsed = functional_call(v4.DeepseekV4HyperConnection(config), given, x)
    return collapsed, post, comb


def _their_end(x, comb, y, post):
    return post.unsqueeze(-1) * y.unsqueeze(-2) + comb.transpose(-1, -2) @ x


def _assert_near(got, want):
    tolerance = max(2e-5, torch.finfo(got.dtype).eps)
    bound = tolerance * max(want.abs().max().item(), 1)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=bound)


def _assert_same_function(ours, theirs, inputs):
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    got, want = ours(*(tensor.requires_grad_() for tensor in inputs)), theirs(*exact)
    grads = [torch.randn_like(result) for result in got]
    got += torch.autograd.grad(got, inputs, grads)
    want += torch.autograd.grad(want, exact, [grad.double() for grad in grads])
    for pair in zip(got, want, strict=True):
        _assert_near(*pair)


_SIZES = [(4, 1100, FLOATS[0]), (1, 9, FLOATS[0]), (16, 5, FLOATS[0])]
_SIZES += [(3, 70, dtype) for dtype in FLOATS]
every_size = pytest.mark.parametrize(("n", "channels", "dtype"), _SIZES)


@every_size
@pytest.mark.parametrize("settings", [{}, _SETTINGS])
def test_the_start_is_transformers(n, channels, dtype, settings, in_float64):
    x, *parameters = _draw(n, channels)
    _assert_same_function(
        lambda *given: opw.mhc_pre_sinkhorn(*given, n, **settings),
        lambda *given: _theirs(*given, **settings),
        [x.to(dtype), *parameters],
    )


@every_size
def test_the_head_is_transformers(n, channels, dtype, in_float64):
    x, *parameters = _draw(n, channels, is_head=True)
    _assert_same_function(
        lambda *given: (opw.mhc_head(*given, hc_eps=0.02, norm_eps=0.3),),
        lambda *given: _theirs(*given, **_SETTINGS),
        [x.to(dtype), *parameters],
    )


@every_size
def test_the_end_is_transformers(n, channels, dtype):
    x, y = torch.randn(2, 5, n, channels).to(dtype), torch.randn(2, 5, channels).to(dtype)
    _assert_same_function(
        lambda *given: (opw.mhc_post(*given),),
        lambda *given: (_their_end(*given),),
        [x, torch.rand(2, 5, n, n), y, 2 * torch.rand(2, 5, n)],
    )


def test_the_gradients_of_a_whole_connection_are_finite_differences(in_float64):
    def loss(start, end, x, *parameters):
        h_in, h_post, h_res = start(x, *parameters)
        return (end(x, h_res, h_in.sin(), h_post) * weights).sum()

    inputs = [tensor.requires_grad_() for tensor in _draw(4, 30)]
    weights, step = torch.randn_like(inputs[0]), 1e-6
    grads = torch.autograd.grad(loss(opw.mhc_pre_sinkhorn, opw.mhc_post, *inputs), inputs)
    for index, grad in enumerate(grads):
        direction, ends = torch.randn_like(grad).double(), []
        for sign in 1, -1:
            moved = [tensor.detach().double() for tensor in inputs]
            moved[index] += sign * step * direction
            ends.append(loss(_theirs, _their_end, *moved))
        slope = (ends[0] - ends[1]) / (2 * step)
        assert abs((grad * direction).sum() - slope) < 1e-4 * grad.norm()


def test_a_token_has_the_same_bits_in_any_batch():
    x, *parameters = _draw(4, 1100, batch=(150,))
    whole = opw.mhc_pre_sinkhorn(x, *parameters)
    for tokens in 149, slice(3, 5), slice(20, 60):
        for part, of_whole in zip(opw.mhc_pre_sinkhorn(x[tokens], *parameters), whole, strict=True):
            assert_identical(part, of_whole[tokens])


def test_nan_stays_in_its_token():
    x, *parameters = _draw(4, 20, batch=(9,))
    x[2, 1, 3] = torch.nan
    results = opw.mhc_pre_sinkhorn(x.requires_grad_(), *parameters)
    results += torch.autograd.grad(results, x, [torch.ones_like(result) for result in results])
    for result in results:
        assert result.flatten(1).isnan().any(1).tolist() == [token == 2 for token in range(9)]


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_streams_whose_squares_do_not_fit_float32(size):
    def weights_and_gradient(size):
        scaled = (x * size).requires_grad_()
        _, h_post, h_res = opw.mhc_pre_sinkhorn(scaled, *parameters, norm_eps=0)
        return h_post, h_res, size * torch.autograd.grad(h_res.square().sum(), scaled)[0]

    x, *parameters = _draw(4, 20)
    torch.testing.assert_close(weights_and_gradient(size), weights_and_gradient(1))


def test_no_tokens_give_gradients_of_zero():
    inputs = [tensor.requires_grad_() for tensor in _draw(4, 20, batch=(0,))]
    grads = torch.autograd.grad(opw.mhc_pre_sinkhorn(*inputs)[0].sum(), inputs)
    assert not any(grad.any() for grad in grads)


def test_autocast_changes_nothing():
    inputs = _draw(4, 20)
    with torch.autocast("cpu"):
        got = opw.mhc_pre_sinkhorn(*inputs)
    torch.testing.assert_close(got, opw.mhc_pre_sinkhorn(*inputs), rtol=0, atol=0)


def test_bad_sizes_are_refused():
    x, phi, alpha, bias = _draw(4, 20)
    with pytest.raises(ValueError, match="`hc_mult` is 2, but `x` has 4 streams"):
        opw.mhc_pre_sinkhorn(x, phi, alpha, bias, 2)
    with pytest.raises(ValueError, match=r"`phi` must have shape \[2 n \+ n \* n, n \* C\]"):
        opw.mhc_pre_sinkhorn(x, phi[:4], alpha, bias[:4])
    with pytest.raises(ValueError, match=r"`phi` must have shape \[n, n \* C\]"):
        opw.mhc_head(x, phi[:4, 1:], alpha[:1], bias[:4])
    with pytest.raises(ValueError, match="C > 0"):
        opw.mhc_pre_sinkhorn(x[..., :0], phi[:, :0], alpha, bias)
    with pytest.raises(ValueError, match="at most 16"):
        opw.mhc_pre_sinkhorn(*_draw(17, 2))
