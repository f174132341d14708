"""A whole tiny DeepSeek-V4, with every part replaced, beside transformers' own in float64."""

import copy
import re

import pytest
import torch

from hf_models import FUSES_COMPRESSORS, logits, tiny, tokens
from opwright import hf
from support import assert_identical
from test_hf import OurOps

pytestmark = pytest.mark.skipif(not FUSES_COMPRESSORS, reason="needs a newer transformers")

IDS = tokens(2, 37)  # the indexer chooses from the 16th token on
MASK = torch.arange(37) >= torch.tensor([[0], [6]])

PARTS = {
    "layers.*": "mixing of streams",
    "layers.*.attn_hc": "hyper-connection",
    "layers.*.ffn_hc": "hyper-connection",
    "layers.*.self_attn": "sparse attention",
    "layers.*.self_attn.compressor": "KV compressor",
    "layers.*.self_attn.compressor.indexer": "lightning indexer and its KV compressor",
    "layers.*.self_attn.o_a_proj": "block-diagonal linear",
    "layers.0.mlp.gate": "hash router",
    "layers.[12].mlp.gate": "router",
    "layers.*.mlp.experts": "experts",
    "hc_head": "hyper-connection head",
}
TRAINED_OPS = {"mhc_pre_sinkhorn", "mhc_post", "mhc_head", "block_diagonal_linear", "compressor"}
TRAINED_OPS |= {"sparse_flash_mla", "moe_gate", "moe_experts"}


@pytest.fixture(scope="module")
def theirs():
    # With so many heads no score of the indexer is zero, so none are tied.
    settings = {"index_n_heads": 32, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    model = tiny("deepseek_v4", experts_implementation="eager", **settings)
    model.model.layers[0].mlp.gate.tid2eid.random_(4)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    return model.double()


@pytest.fixture(scope="module")
def ours(theirs):
    model = copy.deepcopy(theirs).float()
    hf.accelerate(model)
    return model


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_the_summary_lists_each_part(theirs):
    summary = hf.accelerate(copy.deepcopy(theirs).float())
    assert not summary.left
    for pattern, label in PARTS.items():
        is_part = re.compile(f"model.{pattern}".replace("*", r"\d")).fullmatch
        names = filter(is_part, dict(theirs.named_modules()))
        assert {summary.replaced.get(name) for name in names} == {label}


def test_logits_and_greedy_tokens(ours, theirs):
    assert_close(logits(ours, IDS), logits(theirs, IDS))
    options = {"attention_mask": MASK.long(), "max_new_tokens": 9, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with OurOps() as ops:
        got = ours.generate(IDS, **options)
    want = theirs.generate(IDS, **options)
    assert_identical(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)
    for name in *TRAINED_OPS, "lightning_indexer":
        assert ops.seen.count(name) >= 9, f"{name} does not run in each step"


@pytest.mark.parametrize("checkpoints", [False, True])
def test_gradients(ours, theirs, checkpoints):
    def gradients(model):
        out = model.train()(IDS, attention_mask=MASK.long(), use_cache=False)
        out.logits[MASK].sin().mean(-1).sum().backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    model = copy.deepcopy(ours)
    if checkpoints:
        model.gradient_checkpointing_enable()
    with OurOps() as ops:
        got = gradients(model)
    assert_close(got, gradients(copy.deepcopy(theirs)))
    assert set(ops.seen) >= {f"{name}_grad" for name in TRAINED_OPS}
