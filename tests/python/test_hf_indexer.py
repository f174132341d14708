"""Indexers in `accelerate`, against transformers' own, with more entries than they choose."""

import copy
import pickle
import sys
import types

import pytest
import torch

from hf_models import FUSES_COMPRESSORS, logits, tiny, tokens
from hf_quantizing import small
from opwright import hf
from support import assert_identical
from test_hf import OurOps, assert_close, generate

pytestmark = [
    pytest.mark.usefixtures("module_path"),
    pytest.mark.skipif(not FUSES_COMPRESSORS, reason="needs transformers 5.26"),
]

_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 8}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "mlp_layer_types": ["dense"] * 2}
# With so few heads, many scores are exactly 0 and tie.
_LATENT |= {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 5}
_QWEN4 = {"layer_types": ["indexed_attention"] * 2, "head_dim": 16, "hc_count": 2, "hc_lowrank": 8}
_QWEN4 |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 6, "indexer_compress_ratio": 2}
INLINE = {"DeepseekV32": _LATENT, "HYV4": _LATENT, "Qwen4": _QWEN4}


def model_of(kind, **changes):
    if kind in INLINE:
        return small(f"{kind}ForCausalLM", **INLINE[kind], initializer_range=0.1, **changes)
    return tiny("deepseek_v4", **{"index_n_heads": 2} | changes)


def pair(kind="DeepseekV4", **changes):
    ours, theirs = model_of(kind, **changes), model_of(kind, **changes)
    hf.accelerate(ours)
    return ours, theirs


def indexer_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".indexer"))


def choices_of(model):
    """A list that gets what its first indexer returns, sorted."""
    choices = []
    indexer_of(model).register_forward_hook(lambda m, x, y: choices.append(y.sort().values))
    return choices


def padded(length):
    """A full row, one with padding at its start, and one with holes."""
    places = torch.arange(length)
    mask = torch.stack([places >= 0, places >= length // 3, places % 7 != 3])
    return tokens(3, length) * mask, mask.long()


@pytest.mark.parametrize("kind", ["DeepseekV4", *INLINE])
def test_padded_prompts_and_steps_choose_as_transformers_does(kind):
    ours, theirs = pair(kind)
    got, want = choices_of(ours), choices_of(theirs)
    for length in 5, 41:  # the first starts to choose while it decodes
        ids, mask = padded(length)
        assert_close(
            *(generate(model, ids, attention_mask=mask).logits for model in (ours, theirs))
        )
    assert_identical(got, want)
    with OurOps() as ops:
        logits(ours, ids, use_cache=False)
    assert "lightning_indexer" in ops.seen


def test_it_chooses_as_the_module_does_in_float64():
    model = model_of("DeepseekV4", index_n_heads=64, index_head_dim=16, index_topk=32)
    theirs = copy.deepcopy(indexer_of(model)).double()
    hf.accelerate(model)
    counts = torch.nn.functional.pad(padded(300)[1].cumsum(1), (1, 0))
    x, residual = torch.randn(3, 300, 32), torch.randn(3, 300, 16)
    got = indexer_of(model)(x, residual, counts[:, :-1], counts)
    want = theirs(x.double(), residual.double(), counts[:, :-1], counts)
    assert_identical(got.sort().values, want.sort().values)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}])
def test_other_caches(options):
    ids, mask = padded(18)
    got, want = (generate(model, ids, attention_mask=mask, **options) for model in pair())
    assert_close(got.logits, want.logits)


def test_training_with_checkpoints_gives_the_same_gradients():
    models, (ids, mask) = pair(), padded(30)
    for model in models:
        model.activation_checkpointing_enable()
        model.train()(ids, attention_mask=mask, labels=ids.where(mask > 0, -100)).loss.backward()
    for got, want in zip(*(model.parameters() for model in models), strict=True):
        assert_close(got.grad, want.grad)


def test_no_queries_are_made_while_every_entry_is_chosen(monkeypatch):
    model, calls = pair()[0], []
    projection = type(indexer_of(model).q_b_proj)
    forward = projection.forward
    monkeypatch.setattr(projection, "forward", lambda m, x: calls.append(m) or forward(m, x))
    for length, chooses in (15, False), (16, True):
        logits(model, tokens(1, length))
        assert (indexer_of(model).q_b_proj in calls) == chooses


@pytest.mark.parametrize("part", ["scorer", "scorer.weights_proj", "q_b_proj", "kv_proj"])
def test_a_hook_on_a_part_still_runs(part):
    models, calls = pair(), []
    for model in models:
        module = indexer_of(model).get_submodule(part)
        module.register_forward_hook(lambda m, x, y: calls.append(y.shape) or -y)
    for length in 6, 30:
        assert_close(*(logits(model, tokens(2, length)) for model in models))
    assert calls[::2] == calls[1::2]


@pytest.mark.parametrize("kind", ["DeepseekV4", "DeepseekV32"])
def test_it_survives_pickling_and_casts(kind):
    ours, theirs = pair(kind)
    twin = pickle.loads(pickle.dumps(ours))
    assert_identical(logits(twin), logits(ours))
    for dtype in torch.bfloat16, torch.float16:
        with OurOps() as ops:
            assert logits(copy.deepcopy(ours).to(dtype)).isfinite().all()
        assert "lightning_indexer" in ops.seen
    with torch.autocast("cpu"):
        assert logits(ours).isfinite().all()
    x, counts = torch.randn(1, 20, 32).double(), torch.arange(21)[None]
    angles = torch.randn(1, 20, 8).double()
    places = counts[:, :-1] if kind == "DeepseekV4" else (angles.cos(), angles.sin())
    got, want = (indexer_of(m).double()(x, x[..., :16], places, counts) for m in (ours, theirs))
    assert_identical(got.sort().values, want.sort().values)


def test_it_compiles():
    indexer, counts = indexer_of(pair(index_n_heads=16)[0]), torch.arange(31)[None]
    call = torch.randn(1, 30, 32), torch.randn(1, 30, 16), counts[:, :-1], counts
    compiled = torch.compile(indexer, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(*call).sort().values, indexer(*call).sort().values)


def test_packed_sequences_see_only_their_own_entries():
    indexers, x = map(indexer_of, pair("DeepseekV32")), torch.randn(1, 20, 32)
    counts = torch.cat([torch.arange(-1, 10), torch.arange(11, 22)])  # a jump starts a sequence
    call = x, x[..., :16], (x[..., :8].cos(), x[..., :8].sin()), counts
    got, want = (indexer(*call) for indexer in indexers)
    assert_identical(got, want)
    assert got[0, 9:].max() > 9 > got[0, :9].max()


def test_another_formula_runs_as_it_is_written():
    ours, theirs = pair("DeepseekV32")
    for model in ours, theirs:
        indexer_of(model).softmax_scale = -1.0
    assert_close(logits(ours), logits(theirs))


def test_an_indexer_that_writes_in_place_is_left_alone(monkeypatch):
    def forward(self, q, k, mask):
        scores = torch.matmul(q, k).relu().sum(2)
        scores.neg_()
        return select_indexer_tokens(scores, mask, 3)  # noqa: F821

    model = model_of("DeepseekV32")
    indexer = type(indexer_of(model))
    namespace = vars(sys.modules[indexer.__module__])
    monkeypatch.setattr(indexer, "forward", types.FunctionType(forward.__code__, namespace))
    assert set(hf.accelerate(model).left.values()) == {"it does not score and choose as we know"}


def test_an_unknown_scorer_is_left_alone_and_reported(monkeypatch):
    model = model_of("DeepseekV4")
    scorer = type(indexer_of(model).scorer)
    forward = scorer.forward
    monkeypatch.setattr(scorer, "forward", lambda *arguments: -forward(*arguments))
    want, summary = logits(model), hf.accelerate(model)
    assert list(summary.left.values()) == ["it does not score and choose as we know"]
    assert_close(logits(model), want)
