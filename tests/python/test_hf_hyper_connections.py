"""Hyper-connections and the grouped output projection in `accelerate`."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import hf_delta_models
from hf_models import logits, relative_error, tiny, tokens
from opwright import hf
from support import assert_identical
from test_hf import OurOps, assert_close

_OPS = ["mhc_pre_sinkhorn", "mhc_post", "mhc_head", "block_diagonal_linear"]
_ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
_ONE_LAYER |= {"mlp_layer_types": ["moe"], "num_experts_per_tok": 4}  # no choice to flip


@pytest.fixture(scope="module")
def original():
    settings = {"hc_mult": 3, "hc_sinkhorn_iters": 4, "hc_eps": 0.01, "rms_norm_eps": 0.02}
    return tiny("deepseek_v4", **_ONE_LAYER, **settings)


@pytest.fixture
def theirs(original):
    return copy.deepcopy(original)


@pytest.fixture
def ours(original):
    model = copy.deepcopy(original)
    assert not hf.accelerate(model).left
    return model


def _counts(run, suffix=""):
    with OurOps() as ops:
        run()
    return [ops.seen.count(name + suffix) for name in _OPS]


def _gradients(model):
    model.zero_grad()
    model.train()(tokens(), labels=tokens(), use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_the_ops_run_in_a_prompt_a_step_and_training(ours, theirs):
    assert _counts(lambda: ours.generate(tokens(), max_new_tokens=2)) == [4, 4, 2, 2]
    assert _counts(lambda: _gradients(ours), "_grad") == [2, 2, 1, 1]
    assert_close(logits(ours), logits(theirs))
    assert_close(_gradients(ours), _gradients(theirs))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(ours, is_reentrant):
    want = _gradients(ours)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert _counts(lambda: assert_close(_gradients(ours), want))[0] == 4  # each runs again


def test_hooks_and_hidden_states_see_what_they_saw(ours, theirs):
    def watch(model):
        seen, layer = [], model.model.layers[0]
        for module in layer, layer.attn_hc, layer.ffn_hc.input_norm, layer.self_attn.o_a_proj:
            module.register_forward_hook(lambda module, inputs, output: seen.append(output))
        layer.ffn_hc.register_forward_hook(lambda _, __, out: (out[0] / 2, out[1].mT, out[2]))
        return model(tokens(), output_hidden_states=True).hidden_states, seen

    assert_close(watch(ours), watch(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_narrow_floats_lose_no_more_than_in_transformers(ours, theirs, dtype, autocasts):
    def streams(model):
        seen = []
        with model.model.layers[0].register_forward_hook(lambda *call: seen.append(call[-1])):
            logits(model)
        return seen[0]

    want = streams(theirs)
    with torch.autocast("cpu", dtype, enabled=autocasts):
        got, narrow = (streams(model if autocasts else model.to(dtype)) for model in (ours, theirs))
    assert got.dtype == narrow.dtype
    assert relative_error(got, want) < 1.2 * relative_error(narrow, want)


def test_a_cast_to_float64_returns_to_their_code(ours, theirs):
    head, x = ours.model.hc_head.double(), torch.randn(1, 2, 3, 32, dtype=torch.float64)
    assert_identical(head(x), theirs.model.hc_head.double()(x))
    layers = [model.model.layers[0].self_attn.o_a_proj.double() for model in (ours, theirs)]
    assert_identical(*(layer(x[..., :2, :]) for layer in layers))


def test_pickles_keep_the_ops_and_restore_removes_them(ours, theirs):
    twin = pickle.loads(pickle.dumps(ours))
    assert _counts(lambda: logits(twin)) == [2, 2, 1, 1]
    hf.restore(twin)
    assert_identical(logits(twin), logits(theirs))


class _Block(torch.nn.Module):
    def __init__(self, is_attention=False):
        super().__init__()
        self.is_attention = is_attention

    def forward(self, hidden_states, *args, **kwargs):
        return (hidden_states.sin(), None) if self.is_attention else hidden_states.cos()


def test_a_layer_compiles_into_one_graph(ours):
    def backend(graph, inputs):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    layer, x, called = ours.model.layers[0], torch.randn(2, 5, 3, 32), []
    layer.self_attn, layer.mlp = _Block(is_attention=True), _Block()
    assert_identical(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
    assert sum("mhc_post" in name for name in called) == 2


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_the_grouped_projection_is_not_quantized_as_a_linear_layer(ours, theirs, scheme):
    want, name = logits(theirs), "model.layers.0.self_attn.o_a_proj"
    for model in ours, theirs:  # one is accelerated already
        summary = hf.accelerate(model, scheme, calibration=tokens())
        assert summary.left[name].startswith("not quantized")
        assert model.get_submodule(name).weight.dtype == torch.float32
        assert _counts(lambda model=model: logits(model)) == [2, 2, 1, 1]
        assert relative_error(logits(model), want) < {"w8a8": 0.03, "w4a8": 0.3}[scheme]


def test_other_code_is_left_alone(theirs):
    class Layer(v4.DeepseekV4DecoderLayer):
        def forward(self, x, **kwargs):
            post, comb, y = self.attn_hc(x)
            return post.unsqueeze(-1) * y.unsqueeze(-2) + torch.matmul(comb, x)

    class Connection(v4.DeepseekV4HyperConnection):
        def forward(self, x):
            post, comb, y = v4.DeepseekV4HyperConnection.forward(self, x)
            return post + self.hc_eps, comb, y

    class Projection(v4.DeepseekV4GroupedLinear):
        def forward(self, x):
            return v4.DeepseekV4GroupedLinear.forward(self, x.flip(-2))

    layer = theirs.model.layers[0]
    layer.__class__, layer.attn_hc.__class__ = Layer, Connection
    layer.self_attn.o_a_proj.__class__ = Projection
    want = logits(theirs)
    assert hf.accelerate(theirs).left == {
        "model.layers.0": "it mixes its streams in a way that we do not know",
        "model.layers.0.attn_hc": "it is no hyper-connection that we know",
        "model.layers.0.self_attn.o_a_proj": "it is no grouped projection that we know",
    }
    assert_close(logits(theirs), want)


def test_a_layer_that_is_patched_later_gets_tensors(ours, theirs, monkeypatch):
    def forward(self, x, **kwargs):
        return x * self.attn_hc(x)[0].sqrt()[..., None]

    monkeypatch.setattr(v4.DeepseekV4DecoderLayer, "forward", forward)
    assert_close(logits(ours), logits(theirs))


def test_too_many_streams_are_left_alone():
    model = tiny("deepseek_v4", **_ONE_LAYER, hc_mult=17)
    want, summary = logits(model), hf.accelerate(model)
    names = "layers.0", "layers.0.attn_hc", "layers.0.ffn_hc", "hc_head"
    assert summary.left == {f"model.{name}": "it has over 16 streams" for name in names}
    assert_close(logits(model), want)


def test_glm5_next_has_the_same_connections_and_a_mean_as_its_head():
    model = hf_delta_models.tiny("glm5_next")
    want = logits(model, tokens() % hf_delta_models.IMAGE_TOKEN)
    hf.accelerate(model)
    with OurOps() as ops:
        assert_close(logits(model, tokens() % hf_delta_models.IMAGE_TOKEN), want)
    assert [ops.seen.count(name) for name in _OPS] == [4, 4, 0, 0]


def test_of_hy_v4_only_the_head_is_the_same():
    hy = pytest.importorskip("transformers.models.hy_v4.modeling_hy_v4")
    config = SimpleNamespace(
        hc_mult=4, hidden_size=8, hc_eps=1e-6, rms_norm_eps=0.1, hc_magnitude=2
    )
    model = torch.nn.ModuleList([hy.HYV4HyperConnection(config), hy.HYV4HyperHead(config)])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(2, 3, 4, 8)
    want, summary = model[1](x), hf.accelerate(model)
    assert (list(summary.left), list(summary.replaced)) == (["0"], ["1"])
    assert_close(model[1](x), want)
