"""DeepSeek-V4's routers under `accelerate`, against transformers' modules in float64."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from hf_models import tiny, tokens
from opwright import hf
from test_hf import OurOps

KINDS = ["hash_moe", "moe", "hash_moe"]


def make(**changes):
    """The last table stays as a fresh one is: all zeros."""
    model = tiny("deepseek_v4", mlp_layer_types=KINDS, routed_scaling_factor=1.5, **changes)
    first, second, _ = (layer.mlp.gate for layer in model.model.layers)
    first.tid2eid.random_(first.num_experts)
    second.e_score_correction_bias.normal_(std=0.2)
    for gate in (first, second):
        gate.weight.data *= 4
    return model


@pytest.fixture(scope="module")
def models():
    theirs = make()
    ours = copy.deepcopy(theirs)
    replaced = hf.accelerate(ours).replaced
    labels = [replaced[f"model.layers.{i}.mlp.gate"] for i in range(3)]
    assert labels == ["hash router", "router", "hash router"]
    return ours, theirs


@pytest.mark.parametrize("layer", range(3))
@pytest.mark.parametrize("length", [1, 21])
def test_blocks_and_their_gradients_match_float64(models, layer, length):
    """Both tables repeat experts within a row."""
    ids = tokens(3, length)
    x, grad = torch.randn(2, *ids.shape, models[0].config.hidden_size)
    exact = copy.deepcopy(models[1]).double()
    exact.set_experts_implementation("eager")

    def run(model, dtype):
        block, leaf = model.model.layers[layer].mlp, x.to(dtype).requires_grad_()
        out = block(leaf, input_ids=ids)
        grads = torch.autograd.grad(out, [leaf, *block.parameters()], grad.to(dtype))
        return [it.float() for it in (out, *grads)]

    with OurOps() as ops:
        got = run(models[0], torch.float32)
    assert {"moe_gate", "moe_gate_grad", "moe_experts"} <= set(ops.seen)
    assert_close(got, run(exact, torch.float64), rtol=1e-4, atol=2e-5)


def test_router_logits_and_the_auxiliary_loss_are_recorded(models):
    def run(model):
        out = model(tokens(), labels=tokens(), output_router_logits=True)
        weight = model.model.layers[1].mlp.gate.weight
        return out.loss, out.aux_loss, out.router_logits, torch.autograd.grad(out.aux_loss, weight)

    got, want = map(run, models)
    assert len(got[2]) == 1
    assert got[3][0].any()
    assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_decoding_gives_the_same_tokens(models):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    with OurOps() as ops:
        got = models[0].generate(tokens(), **options)
    assert ops.seen.count("moe_gate") == 5 * len(KINDS)
    assert torch.equal(got, models[1].generate(tokens(), **options))


@pytest.mark.parametrize("layer", range(2))
def test_routers_survive_pickling_casts_and_compiling(layer):
    theirs = make().model.layers[layer].mlp.gate
    ours = copy.deepcopy(theirs)
    assert hf.accelerate(ours).replaced
    ours = pickle.loads(pickle.dumps(ours))
    x = torch.randn(2, 21, ours.hidden_dim)
    ids = (tokens(),)[: KINDS[layer] == "hash_moe"]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, *ids), ours(x, *ids), rtol=0, atol=0)
    for dtype in (torch.bfloat16, torch.float64):
        got, want = (gate.to(dtype)(x.to(dtype), *ids) for gate in (ours, theirs))
        assert [it.dtype for it in got] == [it.dtype for it in want]
        assert_close(got[0], want[0])


@pytest.mark.parametrize(("scoring", "is_known"), [("sigmoid", True), ("relu", False)])
def test_other_scorings_are_followed_or_left(scoring, is_known):
    ours, theirs = (make(scoring_func=scoring).model.layers[1].mlp for _ in range(2))
    assert ("gate" in hf.accelerate(ours).replaced) == is_known
    x = torch.randn(2, 5, ours.gate.hidden_dim)
    assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("quantize", [None, "w8a8", "w4a8"])
def test_an_expert_that_every_route_names_counts_each_time(quantize):
    model = make(moe_intermediate_size=32)
    summary = hf.accelerate(model, quantize)
    assert "model.layers.0.mlp.experts" not in summary.left
    experts = model.model.layers[0].mlp.experts
    for count in (1, 300):
        x, weights = torch.randn(count, experts.hidden_dim), torch.rand(count, 6)
        index = torch.zeros(count, 6, dtype=torch.long)
        with torch.no_grad():
            want = experts(x, index[:, :1], weights.sum(1, True))
            assert_close(experts(x, index, weights), want, rtol=1e-4, atol=1e-5)
