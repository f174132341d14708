import importlib.util

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import opwright as opw
from support import FLOATS, assert_identical, run_python, to_numpy


@st.composite
def problems(draw):
    """x and out_grad in any layout, alpha, the attributes, and alpha's shape for broadcasting."""
    shape = draw(st.lists(st.integers(0, 9) | st.integers(1, 40), max_size=4))
    dtype = draw(st.sampled_from([*FLOATS, torch.float64]))
    mode = draw(st.sampled_from(["all", "element", "channel"][: len(shape) + 1]))
    data_format = draw(st.sampled_from(["NCHW", "NC", "NCL", "NCDHW", "NHWC", "NLC", "NDHWC"]))
    torch.manual_seed(draw(st.integers(0, 99)))

    def laid_out():
        order = draw(st.permutations(range(len(shape))))
        dense = torch.randn([shape[axis] for axis in order] + [draw(st.integers(1, 2))]).to(dtype)
        return dense[..., 0].permute([order.index(axis) for axis in range(len(shape))])

    channel = 1 if data_format.startswith("NC") else len(shape) - 1
    kept = {"all": [], "channel": [channel], "element": range(1, len(shape))}[mode]
    broadcast = [size if axis in kept else 1 for axis, size in enumerate(shape)]
    alpha = torch.randn(broadcast).to(dtype)
    if mode != "element" and draw(st.booleans()):
        alpha = alpha.flatten()
    return laid_out(), alpha, laid_out(), (data_format, mode), broadcast


@given(problems())
def test_matches_torch_and_the_reference(problem):
    x, alpha, grad, attrs, broadcast = problem
    wide_x, wide_alpha = x.double().requires_grad_(), alpha.double().requires_grad_()
    want = torch.where(wide_x > 0, wide_x, wide_alpha.view(broadcast) * wide_x)
    want_x, want_alpha = torch.autograd.grad(want, (wide_x, wide_alpha), grad.double())
    x, alpha = x.detach(), alpha.detach()
    for ops in (opw, opw.reference):
        assert_identical(ops.prelu(x, alpha, *attrs), want.to(x.dtype))
        x_grad, alpha_grad = ops.prelu_grad(x, alpha, grad, *attrs)
        assert_identical(x_grad, want_x.to(x.dtype))
        assert x_grad.is_contiguous()
        torch.testing.assert_close(alpha_grad, want_alpha.to(x.dtype))
    from_numpy = opw.prelu(to_numpy(x), to_numpy(alpha), *attrs)
    assert_identical(from_numpy, to_numpy(want.detach().to(x.dtype)))


@pytest.mark.parametrize(
    ("shape", "attrs"),
    [
        ((), ()),
        ((3,), ("NCHW", "channel")),
        ((4,), ("NHWC", "channel")),
        ((1, 3, 4), ("NC", "element")),
    ],
)
def test_gradcheck(shape, attrs):
    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    alpha = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, alpha: opw.prelu(x, alpha, *attrs), (x, alpha))


@pytest.mark.parametrize("slope", [0.25, -0.5, 0.0, float("inf")])
def test_special_values_are_torchs(slope):
    x = torch.tensor(
        [[0.0, -0.0, float("nan"), float("inf"), -float("inf"), 2]], requires_grad=True
    )
    alpha = torch.full((6,), slope, requires_grad=True)
    ours, theirs = opw.prelu(x, alpha, mode="channel"), F.prelu(x, alpha)
    assert_identical(ours, theirs)
    assert torch.equal(ours[0, :2].nan_to_num().signbit(), theirs[0, :2].nan_to_num().signbit())
    grads = [torch.autograd.grad(out.sum(), (x, alpha)) for out in (ours, theirs)]
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mask", [(True, True), (True, False), (False, True), (False, False)])
def test_either_gradient_may_be_omitted(mask):
    x, alpha = np.float32([-2, 3]), np.float32([0.25])
    grads = opw.prelu_grad(x, alpha, np.ones_like(x), output_mask=mask)
    got = [grad if grad is None else grad.tolist() for grad in grads]
    assert got == [[0.25, 1] if mask[0] else None, [-2] if mask[1] else None]


def test_the_slope_gradient_is_accurate_past_2_to_the_24():
    x = np.full(2**25 + 4, -1, np.float32)
    assert opw.prelu_grad(x, x[:1], x, output_mask=[False, True])[1] == 2**25 + 4


def test_channels_last_stays_so_through_autograd():
    x = torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last).requires_grad_()
    out = opw.prelu(x, torch.rand(5), mode="channel")
    (grad,) = torch.autograd.grad(out.sum(), x)
    assert out.stride() == grad.stride() == x.stride()


def test_legacy_names():
    x, alpha = np.float32([[-1, -2]]), np.float32([2, 3])
    out = np.zeros_like(x)
    assert opw.call("prelu", X=x, Alpha=alpha, Out=out, mode="channel", is_test=True) is out
    assert out.tolist() == [[-2, -6]]
    grads = opw.call("prelu_grad", X=x, alpha=alpha, mode="channel", **{"Out@GRAD": x})
    assert grads[1].tolist() == [1, 4]
    with pytest.raises(TypeError, match="given twice"):
        opw.call("prelu", X=x, x=x, alpha=alpha)
    with pytest.raises(ValueError, match="no op is called 'relu'"):
        opw.call("relu", X=x)


def test_the_layer_is_torchs():
    theirs, ours = torch.nn.PReLU(4, init=0.1), opw.nn.PReLU(4)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 4, 5)
    for layer in (ours, theirs):
        layer(x).square().sum().backward()
    assert_identical(ours(x), theirs(x))
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    assert opw.nn.PReLU()(torch.tensor(-4.0)).item() == -1


def test_onnx_vectors(golden):
    files = sorted((golden / "onnx").glob("prelu_*.safetensors"))
    assert files
    for path in files:
        with safe_open(path, "np") as file:
            meta = file.metadata()
            x, alpha, want = (file.get_tensor(name) for name in [*meta["inputs"].split(","), "out"])
        if meta["mode"] == "element" and alpha.shape == x.shape:
            x, alpha, want = x[None], alpha[None], want[None]
        assert_identical(opw.prelu(x, alpha, meta["data_format"], meta["mode"]), want)


def test_paddle_agrees():
    """In a process of its own, because Paddle and torch bring clashing libraries."""
    if not importlib.util.find_spec("paddle"):
        pytest.skip("the optional oracle paddlepaddle is not installed")
    run_python("""
        import numpy as np, paddle, opwright as opw
        rng = np.random.default_rng(0)
        for dtype in (np.float32, np.float64):
            for shape, data_format, mode in (
                ([1], "NCHW", "all"), ([1, 3, 1, 1], "NCHW", "channel"),
                ([5], "NHWC", "channel"), ([1, 3, 4, 5], "NCHW", "element"),
            ):
                x, grad = rng.normal(size=(2, 2, 3, 4, 5)).astype(dtype)
                x[0, 0, 0, :2] = 0, -0.0
                alpha = rng.normal(size=shape).astype(dtype)
                px, palpha = (paddle.to_tensor(a, stop_gradient=False) for a in (x, alpha))
                out = paddle._C_ops.prelu(px, palpha, data_format, mode)
                out.backward(paddle.to_tensor(grad))
                x_grad, alpha_grad = opw.prelu_grad(x, alpha, grad, data_format, mode)
                assert opw.prelu(x, alpha, data_format, mode).tobytes() == out.numpy().tobytes()
                np.testing.assert_array_equal(x_grad, px.grad.numpy())
                np.testing.assert_allclose(alpha_grad, palpha.grad.numpy(), rtol=1e-5, atol=1e-5)
    """)
