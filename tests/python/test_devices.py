"""CUDA tensors as far as they go without a GPU: as fakes. tests/cuda/ runs real ones."""

import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import opwright as opw
import samples
from opwright._cli import main
from opwright._schema import OPS
from support import as_tuple


def moved(values, device):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    return [move(value) for value in values]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_results_are_on_the_device_of_the_inputs_or_it_is_refused(op):
    values = samples.of(op.name)[0]
    function = getattr(torch.ops.opwright, op.name)
    want = [r.shape for r in as_tuple(function(*values)) if r is not None]
    with FakeTensorMode():
        if not op.runs_on_cuda:
            with pytest.raises(ValueError, match=f"{op.name}: .* cuda:1; this op has no CUDA back"):
                function(*moved(values, "cuda:1"))
            return
        got = [r for r in as_tuple(function(*moved(values, "cuda:1"))) if r is not None]
    assert [(str(r.device), r.shape) for r in got] == [("cuda:1", shape) for shape in want]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("cuda:0", "cuda:1", "must be on cuda:0 like `x`, got cuda:1"),
        ("cuda:0", "cpu", "must be on cuda:0 like `x`, got the CPU"),
        ("cpu", "cuda:0", "must be on the CPU like `x`, got cuda:0"),
    ],
)
def test_mixed_devices_are_named(first, second, words):
    with FakeTensorMode():
        x, alpha = torch.empty(3, device=first), torch.empty(1, device=second)
        with pytest.raises(ValueError, match=f"prelu: `alpha` {words}"):
            opw.prelu(x, alpha)
        with pytest.raises(ValueError, match=f"prelu: `out` must be on {first} like `x`"):
            opw.prelu(x, x.new_empty(1), out=alpha.new_empty(3))


def test_the_command_shows_devices(capsys):
    assert [main(["info"]), main(["ops"]), main(["ops", "prelu"])] == [0, 0, 0]
    lines = capsys.readouterr().out.splitlines()
    assert "GPUs     this build has no CUDA back end; build it with -DOPWRIGHT_CUDA=ON" in lines
    assert any(line.startswith("on CUDA  prelu, prelu_grad") for line in lines)
    listed = {line.split("(")[0]: line.split("  # ")[1] for line in lines if "  # " in line}
    assert (listed["prelu"], listed["pack"]) == ("cpu, cuda", "cpu")
    assert "Devices: cpu, cuda" in lines


def test_there_is_nothing_to_wait_for_on_the_cpu():
    assert opw.synchronize("cpu") is None
    with pytest.raises(ValueError, match="this build has no CUDA back end"):
        opw.synchronize("cuda:0")


def test_a_quantized_layer_works_when_its_weights_come_back_from_a_gpu_unannounced():
    """As offloading code does it, without `Module.to`. Square weights would hide a transpose."""
    layer, other = (opw.nn.QuantLinear.from_float(torch.nn.Linear(64, 64)) for _ in range(2))
    x, codes = torch.randn(3, 64), layer.weight.clone()
    want = layer(x)
    layer._packed = codes.clone()
    assert torch.equal(layer(x), want)
    assert torch.equal(layer.state_dict()["weight"], codes)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), want)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    assert torch.equal(layer.cpu()(x), other(x))
    assert layer._packed.dtype == torch.uint8
