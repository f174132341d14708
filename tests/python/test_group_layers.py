"""Groups, GroupLinear and GroupEmbedding. test_every_layer.py has what all layers must stand."""

import copy
import dataclasses
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch

import opwright
from group_formats import FORMATS
from opwright.nn import GroupEmbedding, GroupLinear, Groups, QuantLinear
from support import assert_identical

N, K = 24, 64
IDS = torch.tensor([[3, 0, 23], [7, 7, 1]])
every_format = pytest.mark.parametrize("name", FORMATS)


def sample(name="int4 with zeros", n=N):
    return FORMATS[name](torch.randn(n, K))


def linear(name="int4 with zeros"):
    return GroupLinear.from_groups(sample(name), torch.randn(N))


def tied(name="int8 with zeros"):
    embedding = GroupEmbedding.from_groups(sample(name), torch.float32)
    return torch.nn.Sequential(embedding, GroupLinear.sharing(embedding, torch.randn(N)))


def assert_same_groups(got, want):
    assert_identical(got.tensors(), want.tensors())
    assert got.describe() == want.describe()


def bytes_of(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


# ---- Groups ----


@every_format
def test_rows_are_split_and_joined(name):
    groups = sample(name)
    parts = groups.rows(slice(5)), groups.rows(torch.arange(5, N))
    assert_identical(parts[0].dequantize(), groups.dequantize()[:5])
    assert_same_groups(Groups.cat(parts), groups)


def test_a_part_without_zeros_or_channel_scales_gets_the_defaults():
    scaled = dataclasses.replace(sample("int4"), channel_scale=torch.rand(N))
    parts = scaled, sample("int4 with zeros")
    want = torch.cat([part.dequantize() for part in parts])
    assert_identical(Groups.cat(parts).dequantize(), want)


@pytest.mark.parametrize(
    ("other", "field"),
    [("int8", "kind"), ("int4 in groups of 32", "group_size"), ("int4 reordered", "order")],
)
def test_parts_that_do_not_fit_are_not_joined(other, field):
    with pytest.raises(ValueError, match=f"differ in their `{field}`"):
        Groups.cat([sample("int4"), sample(other)])


# ---- What the layers compute and hold ----


@every_format
def test_a_layer_holds_its_groups_once(name):
    groups, bias, x = sample(name, 256), torch.randn(256), torch.randn(3, K)
    layer = GroupLinear.from_groups(groups, bias)
    assert_same_groups(layer.groups(), groups)
    assert_identical(layer(x), opwright.group_linear(x, groups.pack(), bias))
    stored = sum(tensor.nbytes for tensor in groups.tensors().values()) + bias.nbytes
    assert bytes_of(layer) < 1.1 * stored


def test_activations_may_stay_float():
    layer, x = linear(), torch.randn(3, K)
    exact = x @ layer.weight.T + layer.bias
    assert not torch.allclose(layer(x), exact, atol=1e-4)
    layer.activations = "float"
    torch.testing.assert_close(layer(x), exact, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("bits", "bound"), [(4, 0.1), (8, 0.007)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_from_float(bits, bound, dtype):
    floats = torch.nn.Linear(K, N, dtype=dtype).eval(), torch.nn.Embedding(N, K, 2, dtype=dtype)
    for cls, old in zip((GroupLinear, GroupEmbedding), floats, strict=True):
        before = copy.deepcopy(old.state_dict())
        new = cls.from_float(old, bits, 16)
        assert (new.weight - old.weight).norm() < bound * old.weight.norm()
        assert (new.training, new.groups().describe()) == (
            old.training,
            f"int{bits} in groups of 16",
        )
        assert_identical(old.state_dict(), before)
    assert (new(IDS).dtype, new.padding_idx) == (dtype, 2)


def test_a_new_layer_is_zero():
    assert not GroupLinear(K, N, bits=8)(torch.randn(2, K)).any()
    assert not GroupEmbedding(N, 50, group_size=16)(IDS).any()


class Doubling(torch.nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: GroupLinear(K, N, bits=3), ValueError, "`bits` must be 4 or 8"),
        (lambda: GroupLinear(K, N, group_size=0), ValueError, "`group_size` must be positive"),
        (lambda: GroupLinear(K, N, group_size=24), ValueError, "multiple of 16"),
        (lambda: GroupLinear(K, N, device="cuda"), ValueError, "on the CPU only"),
        (lambda: GroupLinear.from_groups(sample(), torch.ones(3)), ValueError, "`bias` must be"),
        (lambda: GroupLinear.sharing(torch.nn.Embedding(N, K)), TypeError, "a GroupEmbedding"),
        (
            lambda: GroupEmbedding.from_float(torch.nn.Embedding(N, K, max_norm=1)),
            ValueError,
            "max_norm",
        ),
        (lambda: GroupEmbedding.from_float(Doubling(N, K)), TypeError, "`forward` of its own"),
        (lambda: tied()[0](IDS + 1), (ValueError, IndexError), "ids"),
    ],
)
def test_bad_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_the_weight_can_be_read_but_not_written():
    for layer in tied():
        assert_identical(layer.weight.clone(), layer.groups().dequantize())
        with pytest.raises(RuntimeError, match="read-only"):
            layer.weight.data.mul_(2)
        with pytest.raises(TypeError, match="cannot be assigned or tied"):
            layer.weight = torch.nn.Parameter(torch.ones(N, K))
    assert GroupLinear(K, N, device="meta").weight.shape == (N, K)


# ---- Casts and devices ----


@every_format
def test_casts_change_only_the_dtype_of_results(name):
    model = tied(name)
    groups = model[0].groups()
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        model.type(dtype) if dtype == torch.bfloat16 else model.to(dtype)
        assert_same_groups(model[1].groups(), groups)
        assert_identical(model[0](IDS), groups.dequantize(dtype)[IDS])
        assert model(IDS).dtype == next(model.parameters()).dtype == dtype


def test_another_device_is_refused_before_anything_moves():
    model = tied()
    want = model(IDS)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        gpu = torch.empty(0, device="cuda")
    with pytest.raises(RuntimeError, match="on the CPU only; it cannot be moved to cuda"):
        model._apply(lambda tensor: gpu)
    assert_identical(model(IDS), want)


@pytest.mark.parametrize("cls", [GroupLinear, QuantLinear])
def test_to_empty_is_not_fooled_by_an_old_header(cls, monkeypatch):
    layer, other = (cls.from_float(torch.nn.Linear(64, 8, bias=False)) for _ in range(2))
    used = {torch.uint8: other._packed}
    monkeypatch.setattr(
        torch, "empty_like", lambda t, **_: used.get(t.dtype, t) if t.numel() else t
    )
    assert not layer.to_empty(device="cpu").weight.any()


@every_format
def test_to_empty_leaves_valid_weights(name):
    model = tied(name)
    state, want = copy.deepcopy(model.state_dict()), model(IDS)
    assert all(tensor.is_meta for tensor in copy.deepcopy(model.to("meta")).buffers())
    assert not model.to_empty(device="cpu")[0](IDS).any()
    model.load_state_dict(state)
    assert_identical(model(IDS), want)


# ---- State dicts ----


def test_the_entries_of_a_state_dict_are_for_good():
    entries = {
        "weight_codes": torch.tensor([[0x50, 0x87, 0xA9, 0xFD]], dtype=torch.uint8),
        "weight_scale": torch.tensor([[0.5]], dtype=torch.float16),
        "weight_zero": torch.tensor([[3]], dtype=torch.uint8),
        "weight_channel_scale": torch.tensor([2.0]),
        "weight_order": torch.tensor([1, 0, 2, 3, 4, 5, 6, 7], dtype=torch.int32),
        "weight_format": torch.tensor([4, 8, 8, 13]),
    }
    layer = GroupEmbedding(1, 8)
    layer.load_state_dict(entries)
    assert layer.weight.tolist() == [[2, -3, 4, 5, 6, 7, 10, 12]]
    assert_identical(saved_and_loaded(dict(layer.state_dict())), entries)


@every_format
@pytest.mark.parametrize("way", ["copy", "assign", "meta"])
def test_a_layer_takes_the_format_of_a_state_dict(name, way):
    model = tied(name)
    with torch.device("meta" if way == "meta" else "cpu"):
        embedding = GroupEmbedding(N, K)
        other = torch.nn.Sequential(embedding, GroupLinear.sharing(embedding, torch.zeros(N)))
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    other.load_state_dict(state, assign=way != "copy")
    assert_identical(other(IDS), model(IDS))
    assert bytes_of(other) == bytes_of(model)
    assert all(tensor.is_cpu for tensor in other.parameters())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight": torch.ones(N, K)}, "load float weights first"),
        ({"weight_scale": None}, 'Missing key "weight_scale"'),
        ({"weight_codes": torch.ones(N, K // 2)}, "weight_codes must be torch.uint8"),
        ({"weight_zero": [1]}, "weight_zero must be torch.uint8, got list"),
        ({"weight_scale": torch.ones(N, 2)}, "size mismatch for weight_scale"),
        ({"weight_format": torch.tensor([8, K // 2, 8, 1])}, "weight_format is"),
        ({"weight_format": torch.tensor(4)}, "four numbers"),
        ({"weight_scale": torch.full((N, 4), torch.nan)}, "weight are damaged"),
        ({"weight_zero": None}, 'Missing key "weight_zero"'),
        ({"weight_order": torch.arange(K, dtype=torch.int32)}, 'Unexpected key "weight_order"'),
        ({"bias": torch.ones(3)}, "size mismatch for bias"),
    ],
)
def test_a_bad_state_dict_changes_nothing(changes, words):
    layer = linear()
    before = copy.deepcopy(layer.state_dict())
    state = {k: v for k, v in (linear().state_dict() | changes).items() if v is not None}
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=False)
    assert_identical(layer.state_dict(), before)


def test_absent_weights_are_reported():
    report = linear("int4").load_state_dict({"bias": torch.ones(N)}, strict=False)
    assert report.missing_keys == ["weight_codes", "weight_scale", "weight_format"]


def test_entries_and_their_layer_follow_each_other():
    layer, other = linear(), linear()
    before, state = copy.deepcopy(layer.state_dict()), layer.state_dict()
    for key, value in other.state_dict().items():
        state[key].copy_(value)
    assert_same_groups(layer.groups(), other.groups())
    layer.load_state_dict(before)
    assert_identical(state, before)
    with pytest.raises(RuntimeError, match="cannot take floats"):
        state["weight_codes"].mul_(0.5)
    with pytest.raises(ValueError, match="scale"):
        state["weight_scale"].fill_(torch.inf)
    assert_identical(state, before)


# ---- Ties ----


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: saved_and_loaded(model, weights_only=False),
        lambda model: pickle.loads(ForkingPickler.dumps(model.share_memory())),
    ],
    ids=["deepcopy", "torch.save", "another process"],
)
def test_a_tie_outlasts_copies(copied):
    model, other = tied(), tied("fp8")
    twin = copied(model)
    assert_identical(twin(IDS), model(IDS))
    assert bytes_of(twin) == bytes_of(model) == bytes_of(model[0]) + model[1].bias.nbytes
    twin[0].load_state_dict(other[0].state_dict())
    assert_same_groups(twin[1].groups(), other[0].groups())


def test_a_pickle_holds_the_codes_once_and_plain():
    model = tied("int8")
    data, groups = pickle.dumps(model), model[0].groups()
    assert data.count(groups.codes.numpy().tobytes()) == 1
    assert groups.pack().numpy().tobytes()[:8] not in data


def test_a_tied_pair_compiles_and_trains_around_its_weights():
    model, x = tied(), torch.randn(3, K, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(IDS), model(IDS))
    model[1](x).sum().backward()
    torch.testing.assert_close(x.grad, model[0].weight.sum(0).expand(3, K))
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["1.bias"]
