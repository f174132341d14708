import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import opwright as opw
from support import FLOATS, assert_identical, codes, run_python, to_numpy

SIZES = st.integers(0, 70)
SEEDS = st.integers(0, 999)


@given(SIZES, SIZES, st.integers(0, 300), st.sampled_from(FLOATS), st.integers(0, 5), SEEDS)
def test_quant_matmul_is_the_formula(m, n, k, dtype, form, seed):
    torch.manual_seed(seed)
    a = codes(m, k) if form % 2 else codes(k, m).T
    b = codes(k, n) if form < 2 else codes(n, k).T
    a_scale, b_scale, bias = torch.rand(m), torch.rand(n), torch.randn(n)
    want = ((a.long() @ b.long()).float() * b_scale * a_scale[:, None] + bias).to(dtype)
    arguments = a, opw.pack(b) if form > 3 else b, a_scale, b_scale, bias
    for ops in (opw, opw.reference):
        assert_identical(ops.quant_matmul(*arguments, dtype), want)
    assert_identical(opw.quant_matmul(*map(to_numpy, arguments), dtype), to_numpy(want))
    assert_identical(
        opw.quant_matmul(a[-1:], arguments[1], a_scale[-1:], b_scale, bias, dtype), want[-1:]
    )


@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 200), st.sampled_from(FLOATS), SEEDS)
def test_quant_linear_is_quantize_then_multiply(batch, k, dtype, seed):
    torch.manual_seed(seed)
    x, b, b_scale = torch.randn(*batch, k).to(dtype), codes(k, 9), torch.rand(9)
    peak = x.float().abs().amax(-1, keepdim=True)
    q, scale = opw.quantize_per_token(x)
    assert_identical(q, (x.float() * torch.full_like(peak, 127).div(peak)).round().to(torch.int8))
    assert_identical(scale, peak[..., 0].double().div(127).float())
    want = opw.quant_matmul(q.view(-1, k), b, scale.view(-1), b_scale, out_dtype=dtype)
    assert_identical(opw.quant_linear(x, b, b_scale), want.view(*batch, 9))


@given(SIZES, st.integers(1, 400), st.sampled_from([64, 128]), st.sampled_from(FLOATS), SEEDS)
def test_with_blocks_each_is_quantized_as_a_token_would_be(m, k, size, dtype, seed):
    torch.manual_seed(seed)
    x, b, b_scale, bias = torch.randn(m, k).to(dtype), codes(k, 19), torch.rand(19), torch.randn(19)
    q, scales = zip(*map(opw.quantize_per_token, x.split(size, 1)), strict=True)
    total = torch.zeros(m, 19)
    for block, scale, weights in zip(q, scales, b.split(size), strict=True):
        total = ((block.double() @ weights.double()) * scale[:, None] + total).float()
    want = (total * b_scale + bias).to(dtype)
    q, scales = torch.cat(q, 1), torch.stack(scales, 1)
    for weights in (b, b.T.contiguous().T, opw.pack(b)):
        assert_identical(opw.quant_linear(x, weights, b_scale, bias, size), want)
        assert_identical(opw.quant_linear(x[-1:], weights, b_scale, bias, size), want[-1:])
        got = opw.quant_matmul(q, weights, torch.ones(m), b_scale, bias, dtype, scales, size)
        assert_identical(got, want)


@pytest.mark.parametrize("inputs", [576, 2048])
def test_an_outlier_spoils_only_its_block_in_a_layer(inputs):
    linear, x = torch.nn.Linear(inputs, 64, bias=False), torch.randn(4, inputs)
    linear.weight.data[:, :128] = 0
    x[:, 5] = 1e4
    layer = opw.nn.QuantLinear.from_float(linear)
    per_token = opw.quant_linear(x, layer.weight.T, layer.weight_scale[:, 0])
    assert (layer(x) - linear(x)).norm() < 0.01 * linear(x).norm()
    assert (per_token - linear(x)).norm() > 0.9 * linear(x).norm()


def test_blocks_that_do_not_fit_are_refused():
    a, b, one = codes(1, 130), codes(130, 1), torch.ones(1)
    for size in (-64, 1, 32, 96, 256):
        with pytest.raises(ValueError, match=f"`block_size` must be 64 or 128, got {size}"):
            opw.quant_linear(a.float(), b, one, block_size=size)
    for half in ({"block_size": 64}, {"a_block_scale": torch.ones(1, 3)}):
        with pytest.raises(ValueError, match="need each other"):
            opw.quant_matmul(a, b, one, one, **half)
    with pytest.raises(ValueError, match=r"`a_block_scale` must have shape .*\[1,3\]"):
        opw.quant_matmul(a, b, one, one, a_block_scale=torch.ones(1, 2), block_size=64)


@pytest.mark.parametrize(
    "spelling", ["bfloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]
)
def test_a_dtype_has_many_spellings(spelling):
    ones = np.ones((1, 1), np.int8), np.ones((1, 1), np.int8), np.float32([1]), np.float32([1])
    assert opw.quant_matmul(*ones, out_dtype=spelling).dtype == ml_dtypes.bfloat16
    assert opw.quant_matmul(*ones).dtype == np.float16
    assert opw.quant_matmul(*ones, out=np.empty((1, 1), np.float32)) == 1
    with pytest.raises(TypeError, match="`out` must be float16"):
        opw.quant_matmul(*ones, out_dtype="float16", out=np.empty((1, 1), np.float32))
    for wrong in ("float8", np.float64, 3):
        with pytest.raises(TypeError, match="`out_dtype` must be float32, bfloat16 or float16"):
            opw.quant_matmul(*ones, out_dtype=wrong)


def test_packed_weights_round_trip_at_any_address():
    b = to_numpy(codes(37, 100))
    packed = opw.pack(b)
    assert (packed.dtype, packed.shape) == (np.uint8, (opw.packed_size(37, 100),))
    assert packed.ctypes.data % 64 == 0
    moved = np.concatenate([np.uint8([0]), packed])[1:]
    assert_identical(opw.unpack(moved), b)
    with pytest.raises(TypeError, match="result of `pack`"):
        opw.unpack(b)


def test_onnx_matmulinteger(golden):
    with safe_open(golden / "onnx/matmulinteger.safetensors", "np") as file:
        meta = file.metadata()
        a, b, a_zero, b_zero, want = (
            file.get_tensor(name) for name in [*meta["inputs"].split(","), "out"]
        )
    a, b = ((m.astype(int) - zero).astype(np.int8) for m, zero in ((a, a_zero), (b, b_zero)))
    scales = (np.ones(size, np.float32) for size in want.shape)
    assert_identical(opw.quant_matmul(a, b, *scales, out_dtype="float32"), want.astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_pass_straight_through(dtype):
    layer = opw.nn.QuantLinear.from_float(torch.nn.Linear(70, 130, dtype=dtype))
    x = torch.randn(3, 7, 70, dtype=dtype, requires_grad=True)
    grad = torch.randn(3, 7, 130, dtype=dtype)
    layer(x).backward(grad)
    weight = layer.weight.double() * layer.weight_scale
    torch.testing.assert_close(x.grad, (grad.double() @ weight).to(dtype))
    torch.testing.assert_close(layer.bias.grad, grad.double().sum((0, 1)).to(dtype))


def test_an_adapter_trains_around_the_layer():
    first = torch.nn.Linear(16, 16)
    model = torch.nn.Sequential(first, opw.nn.QuantLinear.from_float(torch.nn.Linear(16, 8)))
    x = torch.randn(64, 16)
    target = x @ torch.randn(16, 8) / 4
    optimizer, losses = torch.optim.Adam(first.parameters(), 0.03), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 50


@pytest.fixture
def layer():
    return opw.nn.QuantLinear.from_float(torch.nn.Linear(256, 128))


def test_the_layer_is_close_to_its_source_and_holds_its_weights_once():
    linear = torch.nn.Linear(256, 128)
    layer, x = opw.nn.QuantLinear.from_float(linear), torch.randn(5, 256)
    torch.testing.assert_close(layer(x), linear(x), atol=0.03, rtol=0)
    layer.state_dict()
    held = [*layer.buffers(), *layer.parameters(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(tensor.nbytes for tensor in held) < 256 * 128 * 1.1
    linear.weight.data[3, 3] = float("nan")
    with pytest.raises(ValueError, match="NaN"):
        opw.nn.QuantLinear.from_float(linear)


def test_the_state_dict_is_plain(layer):
    state, x = layer.state_dict(), torch.randn(2, 256)
    assert {name: (t.dtype, t.shape, t.is_contiguous()) for name, t in state.items()} == {
        "weight": (torch.int8, (128, 256), True),
        "weight_scale": (torch.float32, (128, 1), True),
        "bias": (torch.float32, (128,), True),
    }
    for device, assign in (("cpu", False), ("meta", True)):
        fresh = opw.nn.QuantLinear(256, 128, device=device)
        fresh.load_state_dict(state, assign=assign)
        assert_identical(fresh(x), layer(x))
    assert_identical(copy.deepcopy(layer)(x), layer(x))


def test_a_bad_state_dict_changes_nothing(layer):
    before = copy.deepcopy(layer.state_dict())
    other = opw.nn.QuantLinear.from_float(torch.nn.Linear(256, 128)).state_dict()
    for name, value, words in (
        ("weight", other["weight"].float(), "must be int8"),
        ("bias", torch.zeros(3), "size mismatch for bias"),
    ):
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict({**other, name: value})
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        layer.load_state_dict({name: value for name, value in before.items() if name != "weight"})


def test_a_pickle_opens_on_another_tier(layer, tmp_path):
    x = torch.randn(2, 256)
    assert b"opwint8" not in pickle.dumps(layer)
    assert b"_quant_linear" not in pickle.dumps(layer)
    saved = io.BytesIO()
    torch.save((layer, x, layer(x)), saved)
    (tmp_path / "layer.pt").write_bytes(saved.getvalue())
    run_python(
        """
        import torch
        layer, x, want = torch.load("layer.pt", weights_only=False)
        assert torch.equal(layer(x), want)
        """,
        cwd=tmp_path,
        env={"OPWRIGHT_MAX_ISA": "portable"},
    )


def test_converting_the_layer_keeps_its_scales(layer):
    scale = layer.weight_scale.clone()
    layer.to(torch.bfloat16)
    assert_identical(layer.weight_scale, scale)
    assert layer.bias.dtype == layer(torch.randn(256, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_the_layer_copes_with_what_modules_go_through(layer):
    other, x = opw.nn.QuantLinear.from_float(torch.nn.Linear(256, 128)), torch.randn(2, 256)
    layer.compile(backend="eager")
    twin = copy.deepcopy(layer)
    assert [name for name, _ in twin.named_buffers()] == [name for name, _ in layer.named_buffers()]
    with torch.inference_mode():
        twin.load_state_dict(other.state_dict())
    assert_identical(twin(x.requires_grad_()), other(x))

    empty = opw.nn.QuantLinear(256, 128, device="meta").to_empty(device="cpu")
    assert not empty.state_dict()["weight"].any()
    empty.register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update(weight=state.pop("w"))
    )
    state = other.state_dict()
    state["w"] = state.pop("weight")
    empty.load_state_dict(state)
    assert_identical(empty(x), other(x))


@pytest.fixture
def other():
    return opw.nn.QuantLinear.from_float(torch.nn.Linear(256, 128))


WRITES = {
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "init": lambda layer, new: torch.nn.init.zeros_(layer.weight),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "data[...]": lambda layer, new: layer.weight.data.__setitem__(..., new),
    "data =": lambda layer, new: setattr(layer.weight, "data", new),
    "view": lambda layer, new: layer.weight.detach().T[3:].zero_(),
    "chunk": lambda layer, new: layer.weight.chunk(2)[1].neg_(),
    "row": lambda layer, new: next(iter(layer.weight)).fill_(1),
    "out=": lambda layer, new: torch.neg(new, out=layer.weight),
    "our out=": lambda layer, new: opw.unpack(opw.pack(new), out=layer.weight),
    "foreach": lambda layer, new: torch._foreach_zero_([layer.weight]),
    "inplace=": lambda layer, new: torch.nn.functional.relu(layer.weight, inplace=True),
    "set_": lambda layer, new: layer.weight.set_(new),
    "numpy": lambda layer, new: layer.weight.numpy().fill(0),
    "asarray": lambda layer, new: np.asarray(layer.weight).fill(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_refused(layer, write, mode):
    before = layer.state_dict()["weight"].clone()
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WRITES[write](layer, codes(128, 256))
    assert_identical(layer.state_dict()["weight"].clone(), before)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_is_read_like_any_tensor(layer, mode):
    want, x = layer.state_dict()["weight"].clone(), torch.randn(2, 256)
    with mode():
        weight = layer.weight
        assert (weight.dtype, weight.shape, weight.device) == (want.dtype, want.shape, want.device)
        assert (weight.shape.numel(), weight.tolist()) == (want.numel(), want.tolist())
        assert "torch.int8" in repr(weight)
        assert_identical(weight.view(torch.uint8).data.clone(), want.view(torch.uint8))
        assert_identical(weight.max(1).values, want.max(1).values)
        assert_identical(weight.numpy(), want.numpy())
        assert_identical(opw.unpack(opw.pack(weight.T)), want.T)
        for own in (
            weight.clone(),
            weight + 0,
            copy.deepcopy(weight),
            pickle.loads(pickle.dumps(weight)),
            torch.empty_like(weight).copy_(weight),
        ):
            assert_identical(own, want)
            own.zero_()
        assert_identical(weight.clone(), want)
        assert_identical(weight, layer.state_dict()["weight"])
    compiled = torch.compile(lambda x, weight: x @ weight.T.float(), backend="aot_eager")
    assert_identical(compiled(x, layer.weight), x @ want.T.float())


@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: torch.nn.Parameter(w, False)])
def test_assigned_codes_take_effect(layer, other, wrap):
    x = torch.randn(2, 256)
    layer.weight, layer.weight_scale, layer.bias = (
        wrap(other.weight),
        other.weight_scale,
        other.bias,
    )
    assert_identical(layer(x), other(x))
    with pytest.raises(TypeError, match="must be int8"):
        layer.weight = wrap(torch.randn(128, 256))
    with pytest.raises(ValueError, match="size mismatch"):
        layer.weight = wrap(codes(256, 128))
    assert_identical(layer.state_dict(), other.state_dict())


class Subclass(opw.nn.QuantLinear):
    pass


def test_a_subclass_is_sent_to_a_process_and_a_shallow_copy_follows(layer, other):
    sent = ForkingPickler.loads(ForkingPickler.dumps(Subclass(256, 128)))
    assert type(sent) is Subclass
    assert all(tensor.is_shared() for tensor in sent.buffers())
    twin, x = copy.copy(layer), torch.randn(2, 256)
    layer.load_state_dict(other.state_dict())
    assert_identical(twin(x), other(x))


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: opw.nn.MoE(8, 6, 4), "experts.down_proj"),
        (lambda: opw.nn.Mamba2(8, 8, headdim=8), "out_proj.weight"),
        (lambda: opw.nn.Mamba3(8, 8, headdim=8), "out_proj.weight"),
        (lambda: opw.nn.Compressor(8, 8, rope_dim=4), "wgate.weight"),
    ],
)
def test_a_float_layer_refuses_codes(make, key):
    layer, state = torch.nn.Sequential(make()), torch.nn.Sequential(make()).state_dict()
    before = copy.deepcopy(layer.state_dict())
    state[f"0.{key}"] = codes(*state[f"0.{key}"].shape)
    with pytest.raises(RuntimeError, match=f"0.{key} holds int8 codes"):
        layer.load_state_dict(state)
    assert_identical(layer.state_dict(), before)
