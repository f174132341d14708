"""What users stored with release ebe124b opens whole. released/make.py wrote the files.

The rounding of int8 activations may change, so an int8 layer must hold exactly the stored codes,
scales and biases, and come near the float product of those.
"""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dumps import cli, refused
from hf_models import logits
from opwright import hf, nn
from opwright.testing import assert_matches
from opwright.testing._dump import open_dump
from support import assert_identical

RELEASED = Path(__file__).with_name("released")
QUANTIZED = ["llama", "gpt2", "mixtral", "gpt_oss"]
ACCELERATED = ["mamba2", "deepseek_v4"]


def read(name, **options):
    data = lzma.decompress((RELEASED / f"{name}.xz").read_bytes())
    return torch.load(io.BytesIO(data), **options)


def unpickle(name):
    return read(f"{name}.pickle", weights_only=False)


LAYERS, MODELS = read("layers.pt"), read("models.pt")


def worst_row(got, want):
    """The largest error of a row, relative to the mean length of the rows."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = got.float(), want.float()
    return ((got - want).norm(dim=-1).max() / want.norm(dim=-1).mean()).item()


def assert_holds(state, stored):
    """A value may have been widened, and the state may have more keys."""
    for key, value in stored.items():
        assert state[key].is_floating_point() == value.is_floating_point()
        assert state[key].itemsize >= value.itemsize
        assert_identical(state[key].clone(), value.to(state[key].dtype))


# ---- Layers ----


def tolerance(name):
    return 0.03 if name.startswith("quant") or name.endswith("bfloat16") else 1e-5


def check_layer(layer, name):
    stored = LAYERS[name]
    assert_holds(layer.state_dict(), stored["state_dict"])
    x = stored["x"].clone().requires_grad_()
    out = layer(x)
    assert worst_row(out, stored["out"]) < tolerance(name)
    out.square().sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads(name, assign):
    stored = LAYERS[name]
    layer = getattr(nn, stored["class"])(**stored["arguments"]).to(stored["x"].dtype)
    layer.load_state_dict(copy.deepcopy(stored["state_dict"]), assign=assign)
    check_layer(layer, name)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_runs_trains_and_is_copied(name):
    layer, _ = unpickle("layers")[name]
    assert repr(layer).startswith(LAYERS[name]["class"])
    check_layer(layer, name)
    check_layer(copy.deepcopy(layer).to(LAYERS[name]["x"].dtype), name)


@pytest.mark.parametrize("name", [name for name in LAYERS if "continued" in LAYERS[name]])
@pytest.mark.parametrize("pieces", [1, 6])
def test_a_pickled_state_continues(name, pieces):
    (layer, state), stored = unpickle("layers")[name], LAYERS[name]
    with torch.no_grad():
        if isinstance(state, nn.CompressorState):
            state.rewind(2)
            layer(stored["x"][:, 5:7], state)
        out = torch.cat([layer(x, state) for x in stored["x"][:, 7:].chunk(pieces, 1)], 1)
    assert worst_row(out, stored["continued"]) < tolerance(name)


# ---- Models ----


def check_logits(model, kind):
    error = worst_row(logits(model, MODELS["ids"]), MODELS[kind])
    assert error < (0.04 if kind in QUANTIZED else 1e-4)


def twin_of(kind):
    """The same model without Opwright. If that fails, transformers has changed its classes."""
    try:
        twin = unpickle(f"{kind}-twin")
        check_logits(twin, kind)
    except Exception as error:
        pytest.skip(f"this transformers cannot run its own older pickle of {kind}: {error!r}")
    return twin


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_checkpoint_loads_and_is_saved_again(kind, tmp_path):
    folder = RELEASED / f"{kind}-w8a8"
    model = hf.load(folder)
    check_logits(model, kind)
    model.save_pretrained(tmp_path)
    assert_identical(*(load_file(place / "model.safetensors") for place in (tmp_path, folder)))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_pickled_quantized_model_runs_and_saves(kind, tmp_path):
    twin_of(kind)
    model, stored = unpickle(kind), hf.load(RELEASED / f"{kind}-w8a8").state_dict()
    assert_identical(model.state_dict(), stored)
    check_logits(model, kind)
    model.save_pretrained(tmp_path)
    assert_identical(hf.load(tmp_path).state_dict(), stored)
    hf.accelerate(model)
    check_logits(model, kind)


def test_the_state_dict_of_a_quantized_model_loads():
    twin_of("mixtral")
    model, stored = hf.load(RELEASED / "mixtral-w8a8"), read("mixtral.pt")
    model.load_state_dict({key: torch.zeros_like(value) for key, value in stored.items()})
    model.load_state_dict(stored)
    assert_identical(model.state_dict(), stored)
    check_logits(model, "mixtral")


@pytest.mark.parametrize("kind", ACCELERATED)
def test_a_pickled_accelerated_model_runs_trains_and_is_restored(kind):
    twin, model, ids = twin_of(kind), unpickle(kind), MODELS["ids"]
    assert_identical(model.state_dict(), twin.state_dict())
    check_logits(model, kind)
    ours, theirs = (m.generate(ids[:, :9], max_new_tokens=4) for m in (model, twin))
    assert_identical(ours, theirs)
    model(ids, labels=ids).loss.backward()
    assert hf.restore(model).replaced
    check_logits(model, kind)


def test_a_pickled_plain_module_runs():
    model, (x, want) = unpickle("sequential"), MODELS["sequential"]
    with torch.no_grad():
        assert worst_row(model(x), want) < 1e-5
    assert hf.restore(model).replaced.keys() == {"0", "1"}


def test_a_pickled_summary_prints():
    summary = unpickle("summary")
    assert {"replaced": summary.replaced, "left": summary.left} == MODELS["summary"]
    assert "lm_head" in repr(summary)
    assert summary == copy.deepcopy(summary)


# ---- Dumps ----


@pytest.mark.parametrize("name", ["quant_linear.safetensors", "quant_matmul.npz", "prelu"])
def test_a_dump_passes_and_runs(name, tmp_path):
    dump, again = RELEASED / "dumps" / name, tmp_path / "again.safetensors"
    assert "still the golden" in refused("verify", dump)  # `opwright case` wrote them
    cli("run", dump, "-o", again)
    stored = open_dump(dump)
    arrays = {key: tensor.read() for key, tensor in stored.tensors.items()}
    rounded = {k: a.astype("float32") if a.dtype == "float64" else a for k, a in arrays.items()}
    assert_matches(again, against=rounded | stored.metadata)
