"""Models that read the `weight` of a linear layer: the probe, and reads that it cannot foresee."""

import copy
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import opwright as opw
from hf_models import logits, relative_error, tiny, tokens
from hf_quantizing import small
from opwright import hf
from support import assert_identical

pytestmark = pytest.mark.filterwarnings("error:the model reads")


def quantized(summary):
    return {name for name, note in summary.replaced.items() if "W8A8" in note}


# ---- The probe ----


class Reader(torch.nn.Module):
    """Mentions `weight` and both layers. It reads the weight of `second` if `when` says so."""

    def __init__(self, when):
        super().__init__()
        self.first, self.second = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
        self.when = when
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.first(x)
        return x @ self.second.weight.T if self.when(self, x) else self.second(x)


class UncalledReader(Reader):
    def dtype_of_first(self):
        return self.first.weight.dtype


@pytest.mark.parametrize(
    ("reader", "floats"),
    [
        (Reader(lambda self, x: False), {}),
        (Reader(lambda self, x: True), {"second": "reads"}),
        (Reader(lambda self, x: self.training), {"second": "reads"}),
        (Reader(lambda self, x: x.shape[1] == 1), {"second": "reads"}),  # a decoding step
        (Reader(lambda self, x: 1 / 0), {"first": "may read", "second": "may read"}),
        (UncalledReader(lambda self, x: False), {"first": "may read"}),
    ],
)
def test_a_probe_finds_the_weights_that_are_read_and_leaves_no_trace(reader, floats):
    model, hooked = tiny("llama", attention_dropout=0.5), []
    model.model.layers[0].mlp = reader = copy.deepcopy(reader).eval()
    model.register_forward_hook(lambda *_: hooked.append(1))
    state = torch.get_rng_state()
    left = hf.accelerate(model, "w8a8", quantize_head=True).left
    assert left == {
        f"model.layers.0.mlp.{name}": f"not quantized: the model {verb} its weight directly"
        for name, verb in floats.items()
    }
    assert (hooked, reader.calls) == ([], 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())


def test_a_reader_that_takes_no_tokens_is_probed_alone():
    model = torch.nn.Sequential(Reader(lambda self, x: True))
    assert quantized(hf.accelerate(model, "w8a8")) == {"0.first"}


def test_the_probe_keeps_no_float_experts_alive():
    model = tiny("mixtral")
    model.model.layers[0].mlp = Reader(lambda self, x: True)
    model.model.layers[1].mlp.experts.cycle = [model.model.layers[1].mlp.experts]
    storage = weakref.ref(model.model.layers[1].mlp.experts.down_proj.untyped_storage())
    gc.disable()
    try:
        hf.accelerate(model, "w8a8", quantize_head=True)
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_read", [False, True])
def test_a_weight_that_only_some_configs_read(is_read, tmp_path):
    model = small("BloomForCausalLM", pretraining_tp=2, slow_but_exact=is_read)
    want, summary = logits(model), hf.accelerate(model, "w8a8", quantize_head=True)
    assert len(summary.left) == 4 * is_read
    assert relative_error(logits(model), want) < 0.05
    model.save_pretrained(tmp_path)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


def test_a_stored_int8_weight_that_the_model_reads_becomes_float(tmp_path):
    model = small("BloomForCausalLM", pretraining_tp=2)
    hf.accelerate(model, "w8a8")
    model.save_pretrained(tmp_path)
    loaded = hf.load(tmp_path, slow_but_exact=True)
    mlp = loaded.transformer.h[0].mlp
    assert mlp.dense_h_to_4h.weight.dtype == torch.int8
    assert mlp.dense_4h_to_h.weight.dtype == torch.float32
    assert relative_error(logits(loaded), logits(model)) < 0.05


def _project(layer, x):
    return x @ layer.weight.T


class Indirect(torch.nn.Module):
    """Each subclass reads one weight, but never says `name.weight`."""

    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(32, 32)
        self.items = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))


class ByAlias(Indirect):
    def forward(self, x):
        layer = self.proj
        return self.items[0](self.items[1](x)) @ layer.weight


class ByHelper(Indirect):
    def forward(self, x):
        return _project(self.proj, self.items[0](self.items[1](x)))


class ByItem(Indirect):
    def forward(self, x):
        return self.proj(self.items[0](x)) @ sum(item.weight for item in self.items[1:])


@pytest.mark.parametrize(
    ("reader", "name"), [(ByAlias, "proj"), (ByHelper, "proj"), (ByItem, "items.1")]
)
def test_the_probe_finds_indirect_reads(reader, name):
    left = hf.accelerate(reader(), "w8a8").left
    assert left == {name: "not quantized: the model reads its weight directly"}


class Restless(Reader):
    def __init__(self):
        super().__init__(lambda self, x: False)
        self.table = torch.nn.Embedding(4, 32, max_norm=0.1)
        self.average, self.act = torch.nn.Parameter(torch.ones(32)), torch.nn.ReLU()

    def forward(self, x):
        x = self.act(x) + self.table(torch.arange(4)) + random.random() + np.random.rand()
        x = x @ self.second.weight
        self.average.data.mul_(0.9)
        return x


def test_the_probe_reaches_no_parameter_hook_or_generator():
    model, seen = Restless(), []
    model.act.forward = lambda x: seen.append("forward") or x
    before = [parameter.clone() for parameter in (model.table.weight, model.average)]
    states = pickle.dumps((random.getstate(), np.random.get_state()))
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append("hook")):
        left = hf.accelerate(model, "w8a8").left
        assert not seen
        model.act(before[0])
    assert seen == ["hook", "forward"]
    assert "the model reads" in left["second"]
    assert all(map(torch.equal, before, (model.table.weight, model.average)))
    assert pickle.dumps((random.getstate(), np.random.get_state())) == states


# ---- Reads that the probe does not see ----


class Special(torch.nn.Module):
    """Only a special argument makes it read a weight."""

    def __init__(self, layer=torch.nn.Linear):
        super().__init__()
        self.norm, self.proj = torch.nn.LayerNorm(32), layer(32, 32)

    def forward(self, x, use=None):
        return self.proj(self.norm(x)) if use is None else use(x, self.proj.weight)

    def score(self, x):
        return x @ getattr(self.proj, "weight").to(x.dtype)  # noqa: B009 (hidden from the probe)


USES = {
    "cast": lambda x, w: x @ w.to(x.dtype),
    "linear": functional.linear,
    "embedding": lambda x, w: functional.embedding(torch.tensor([3, 1]), w),
    "dtype": lambda x, w: x.to(w.dtype),
    "index": lambda x, w: x + w[5],
    "promotion": lambda x, w: x[..., None] * w,
    "chunks": lambda x, w: x @ torch.cat(w.data.chunk(2)[::-1]).T,
}


def float_and_int8(layer=torch.nn.Linear, **options):
    floats = torch.nn.ModuleDict({"blocks": torch.nn.Sequential(Special(layer))}).eval()
    model = copy.deepcopy(floats)
    assert quantized(hf.accelerate(model, "w8a8", **options)) == {"blocks.0.proj"}
    return floats.blocks[0], model.blocks[0]


def slow_read():
    return pytest.warns(UserWarning, match=r"`blocks.0.proj`.*skip=\['blocks\.\*\.proj'\]")


def assert_near(got, want):
    assert (type(got), got.dtype) == (torch.Tensor, want.dtype)
    assert relative_error(got.float(), want.float()) < 0.02


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layer", [torch.nn.Linear, Conv1D])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_gets_floats_of_the_old_layout_and_the_current_dtype(use, layer, dtype):
    floats, model = (module.to(dtype) for module in float_and_int8(layer))
    x = torch.randn(3, 32, dtype=dtype)
    with slow_read():
        assert_near(model(x, USES[use]), floats(x, USES[use]))


def test_other_methods_copies_and_compiled_code_get_floats_too():
    floats, model = float_and_int8()
    x, use = torch.randn(3, 32), USES["cast"]
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with slow_read():
            assert_near(twin.score(x), floats.score(x))
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x, use), floats(x, use))


def test_a_method_need_not_call_its_module_self():
    class Owner(torch.nn.Module):
        def dtype(s):
            return s.inner.proj.weight.dtype

    class Tool:
        @staticmethod
        def dtype(owner):
            return owner.inner.proj.weight.dtype

    owner = Owner()
    _, owner.inner = float_and_int8()
    with slow_read():
        assert owner.dtype() == torch.float32
    assert Tool.dtype(owner) == torch.int8


def test_a_recomputation_gets_floats():
    floats, model = float_and_int8()
    gradients = []

    class Outer(torch.nn.Module):
        def forward(self, x, layer):
            return checkpoint(lambda x: _project(layer, x), x, use_reentrant=True)

    with slow_read():
        for block in model, floats:
            x = torch.ones(3, 32, requires_grad=True)
            Outer()(x, block.proj).sum().backward()
            gradients.append(x.grad)
    assert_near(*gradients)


def test_other_code_gets_the_codes():
    floats, model = float_and_int8()
    codes, _ = opw.quantize_per_token(floats.proj.weight.detach())
    seen = [model.proj.weight]
    model.apply(lambda module: module is model.proj and seen.append(module.weight))
    model.proj.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
    model(torch.ones(32))
    model.proj = opw.nn.QuantLinear.from_float(floats.proj)  # by one who knows that it is int8
    seen.append(model(None, lambda x, w: w))
    assert [torch.equal(weight, codes) for weight in seen] == [True] * 4


def test_the_upkeep_of_a_model_is_no_read():
    model = small("BertForMaskedLM")
    assert "cls.predictions.decoder" in quantized(hf.accelerate(model, "w8a8", quantize_head=True))
    model.tie_weights()
    model.resize_token_embeddings(96)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_module_that_quantizes_saves_or_loads_its_model_does_not_read(name, tmp_path):
    class Owner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny(name)
            hf.accelerate(self.model, "w8a8", quantize_head=True)
            self.model.save_pretrained(tmp_path)
            self.loaded = hf.load(tmp_path)

    owner = Owner()
    assert_identical(logits(owner.loaded), logits(owner.model))


def test_a_write_by_the_model_is_refused():
    _, model = float_and_int8()
    with slow_read(), pytest.raises(RuntimeError, match=r"writes to .*`blocks.0.proj`.*skip="):
        model(None, lambda x, w: w.data.div_(2))


def test_a_smoothed_weight_is_refused_and_the_skip_that_is_named_helps():
    floats = torch.nn.Sequential(torch.nn.Embedding(96, 32), torch.nn.Sequential(Special())).eval()
    floats[1][0].norm.weight.data[:4] *= 64
    model, skipping, x = copy.deepcopy(floats), copy.deepcopy(floats), torch.randn(3, 32)
    assert "smoothed" in hf.accelerate(model, "w8a8", calibration=tokens()).replaced["1.0.proj"]
    assert_identical(model[1][0](x, USES["dtype"]), x)
    for name in USES.keys() - {"dtype"}:
        with pytest.raises(RuntimeError, match=r"`1.0.proj`.*rescaled.*skip=\['1\.\*\.proj'\]"):
            model[1][0](x, USES[name])
    hf.accelerate(skipping, "w8a8", calibration=tokens(), skip=["1.*.proj"])
    assert_identical(skipping[1][0].score(x), floats[1][0].score(x))


def test_deberta_with_query_states(tmp_path, monkeypatch):
    try:
        model = small("DebertaModel", initializer_range=0.2)
    except ModuleNotFoundError:
        pytest.skip("this version of transformers cannot import DeBERTa with this PyTorch")
    hidden, query = torch.randn(2, 7, 32)
    # That path takes one sequence, and transformers fails to give its projections a batch axis.
    attention = type(model.encoder.layer[0].attention.self)
    split = attention.transpose_for_scores
    monkeypatch.setattr(
        attention,
        "transpose_for_scores",
        lambda self, x: split(self, x.T[None] if x.ndim == 2 else x),
    )

    def run(model):
        attention = model.encoder.layer[0].attention.self
        return attention(hidden, torch.ones(7, 7), query_states=query)[0]

    want = run(model)
    assert "encoder.layer.0.attention.self.in_proj" in quantized(hf.accelerate(model, "w8a8"))
    model.save_pretrained(tmp_path)
    for int8 in model, hf.load(tmp_path):
        with pytest.warns(UserWarning, match=r"skip=\['encoder.layer.\*.attention.self.in_proj'"):
            assert relative_error(run(int8), want) < 0.05
