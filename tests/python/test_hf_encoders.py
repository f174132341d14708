"""BERT-style encoders run as programs where they can, with the results of their own code."""

import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers
from transformers.models.roberta import modeling_roberta

import opwright
from hf_models import relative_error, tokens
from hf_programs import count_calls
from opwright import hf
from opwright.hf.programs.encoders import _model, _runner
from opwright.hf.programs.encoders._families import FAMILIES

pytestmark = pytest.mark.filterwarnings("error:a call took the slower")

SIZES = {"vocab_size": 96, "max_position_embeddings": 40, "pad_token_id": 1}
SIZES |= {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
OWN = {
    "DistilBert": {"hidden_dim": 48},
    "Electra": {"embedding_size": 16},
    "XLMRoberta": {"hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    "Ernie": {"hidden_act": "relu", "type_vocab_size": 4},
}
KINDS = [name.removesuffix("Model") for name in FAMILIES]

MASK = (torch.arange(11) < torch.tensor([[7], [11], [1], [4]])).long()
IDS = tokens(4, 11).where(MASK == 1, 1)
BATCH = {"input_ids": IDS, "attention_mask": MASK}
TYPES = tokens(4, 11) % 2


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@cache
def original(kind="Bert", head="Model", **changes):
    torch.manual_seed(1)
    cls = getattr(transformers, kind + head)
    own = {"intermediate_size": 48} | OWN.get(kind, {})
    model = cls(cls.config_class(**SIZES | own | changes)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    return model


def twins(kind="Bert", head="Model", *, skip_padding=False, **changes):
    ours, theirs = (copy.deepcopy(original(kind, head, **changes)) for _ in range(2))
    hf.accelerate(ours, skip_padding=skip_padding)
    return ours, theirs


shared_twins = cache(twins)


def assert_close(got, want):
    assert type(got) is type(want)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def assert_same(models, *args, **kwargs):
    assert_close(*(model(*args, **kwargs) for model in models))


# ---- What programs serve ----


@pytest.mark.parametrize("kind", KINDS)
def test_every_position_has_the_result_of_the_models_own_code(kind, paths):
    models = shared_twins(kind)
    embeddings = torch.randn(4, 11, models[1].get_input_embeddings().embedding_dim)
    calls = [
        BATCH,
        {"input_ids": IDS},  # RoBERTa's positions still pass over the padding id
        {"input_ids": IDS[:1, :1]},
        BATCH | {"token_type_ids": TYPES, "return_dict": False},
        BATCH | {"position_ids": tokens(4, 11) % 40, "output_attentions": False},
        {"input_ids": IDS.int(), "attention_mask": MASK.bool(), "token_type_ids": TYPES[:1]},
        {"inputs_embeds": embeddings, "attention_mask": MASK.float()},
        {"input_ids": IDS, "position_ids": torch.arange(3, 14)[None]},
    ]
    for call in calls:
        for _ in range(3):  # op by op, recording, and replaying
            assert_same(models, **call)
    assert_same(models, IDS, MASK)
    assert len(paths) == 3 * len(calls) + 1
    assert all(paths)


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "MPNet"])
def test_padding_on_the_left_or_within(kind, paths):
    for mask in MASK.flip(1), MASK.roll(5, 1):
        assert_same(shared_twins(kind), IDS, mask)
    assert paths == [kind != "MPNet"] * 2


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("kind", ["Bert", "MPNet"])
def test_a_large_batch_runs_in_parts(kind, skip_padding, monkeypatch):
    ours, theirs = shared_twins(kind, skip_padding=skip_padding)
    monkeypatch.setattr(_runner, "_MAX_TOKENS", 10)
    steps = count_calls(monkeypatch, _runner.Runner, "_step")
    for mask in MASK, torch.ones_like(MASK):
        want = theirs(IDS, mask).last_hidden_state
        assert_close(ours(IDS, mask)[0], want * mask[..., None] if skip_padding else want)
    assert len(steps) == (6 if skip_padding else 8)


@pytest.mark.parametrize(
    "head",
    [
        *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"),
        *("ForMaskedLM", "ForMultipleChoice"),
    ],
)
@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert", "Electra", "MPNet"])
def test_task_heads(kind, head, paths):
    shape = (2, 2, 11) if head == "ForMultipleChoice" else (4, 11)
    assert_same(twins(kind, head), **{name: t.view(shape) for name, t in BATCH.items()})
    assert paths == [True]


def test_a_tuple_has_the_models_own_length():
    for kind in "Bert", "MPNet":
        models = [model.base_model for model in twins(kind, "ForMaskedLM", return_dict=False)]
        for option in {}, {"return_dict": None}, {"return_dict": True}:
            assert_same(models, **BATCH, **option)


def test_a_short_query_is_replayed_with_the_same_bits(monkeypatch):
    ours, _ = twins()
    runs = count_calls(monkeypatch, opwright.Program, "run")
    first = ours(IDS[1:2]).last_hidden_state
    kept = first.clone()
    other = ours(IDS[1:2].flip(1)).last_hidden_state
    assert torch.equal(ours(IDS[1:2]).last_hidden_state, first)
    assert torch.equal(first, kept)
    assert not torch.equal(other, first)
    assert len(runs) == 2


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("kind", ["Bert", "MPNet"])
def test_a_cast_model(kind, dtype, bound, paths):
    ours, theirs = twins(kind)
    got = ours.to(dtype)(IDS[2:, :4], MASK[2:, :4]).last_hidden_state
    assert got.dtype == dtype
    assert relative_error(got, theirs(IDS[2:, :4], MASK[2:, :4]).last_hidden_state) < bound
    assert paths == [True]


@pytest.mark.parametrize(("scheme", "bound"), [("w8a8", 0.05), ("w4a8", 0.3)])
@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert", "Electra", "MPNet"])
def test_a_quantized_model_gives_what_its_modules_do(kind, scheme, bound, paths):
    model = copy.deepcopy(original(kind))
    assert hf.accelerate(model, scheme).path == "programs"
    paths.clear()
    got = model(**BATCH).last_hidden_state
    by_modules = model(**BATCH, output_hidden_states=True).last_hidden_state
    assert paths == [True, False]
    assert relative_error(got, by_modules) < 0.01  # a rounding may pick another code
    assert 0 < relative_error(got, original(kind)(**BATCH).last_hidden_state) < bound


def test_threads_share_a_model():
    ours, theirs = shared_twins()
    queries = [tokens(1, 3 + i % 4) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(ours), queries))
    for query, got in zip(queries, results, strict=True):
        assert_close(got, theirs(query))


# ---- Skipping padding ----


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert", "MPNet"])
def test_skipped_padding_gets_zeros_and_changes_nothing_else(kind):
    ours, theirs = shared_twins(kind, skip_padding=True)
    want = theirs(**BATCH)
    want["last_hidden_state"] = want.last_hidden_state * MASK[..., None]
    for model in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_close(model(**BATCH), want)


def test_the_first_position_is_never_skipped_since_heads_read_it():
    assert_same(twins("Bert", "ForSequenceClassification", skip_padding=True), IDS, MASK.flip(1))


def test_each_call_of_accelerate_decides_on_padding():
    ours, theirs = twins()
    assert "zeros" in hf.accelerate(ours, skip_padding=True).replaced[""]
    assert not ours(**BATCH).last_hidden_state[MASK == 0].any()
    assert "zeros" not in hf.accelerate(ours).replaced[""]
    assert_same((ours, theirs), **BATCH)
    with pytest.raises(ValueError, match="`skip_padding` needs a BERT-style encoder"):
        hf.accelerate(torch.nn.PReLU(), skip_padding=True)
    with pytest.raises(TypeError, match="`skip_padding` must be True or False, got 'no'"):
        hf.accelerate(ours, skip_padding="no")


# ---- What takes the modules ----

EMPTY_ROW = MASK * torch.tensor([[1], [1], [0], [1]])
CALLS = {
    "hidden states": BATCH | {"output_hidden_states": True},
    "attentions": BATCH | {"output_attentions": True},
    "a row of padding": BATCH | {"attention_mask": EMPTY_ROW},
    "a mask of weights": BATCH | {"attention_mask": MASK * 0.5},
    "a mask for each query": BATCH | {"attention_mask": torch.randn(4, 1, 11, 11)},
    "packed positions": {"input_ids": IDS, "position_ids": torch.arange(11)[None] % 4},
    "causal": {"input_ids": IDS, "is_causal": True},
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_that_take_the_modules(name, paths):
    assert_same(shared_twins(attn_implementation="eager"), **CALLS[name])
    assert paths == [False]


@pytest.mark.parametrize(
    "call",
    [
        {"input_ids": IDS + 96},
        {"input_ids": tokens(1, 41)},
        {"input_ids": IDS, "token_type_ids": TYPES + 1},
        {"input_ids": IDS, "position_ids": torch.arange(35, 46)[None]},
        {"input_ids": IDS, "inputs_embeds": torch.zeros(4, 11, 32)},
        {"input_ids": IDS.float()},
    ],
)
@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_mistakes_raise_what_transformers_does(kind, call):
    ours, theirs = shared_twins(kind)
    with pytest.raises((ValueError, IndexError, RuntimeError)) as expected:
        theirs(**call)
    with pytest.raises(expected.type) as raised:
        ours(**call)
    assert str(raised.value) == str(expected.value)


def test_gradients_and_dropout_are_the_models_own(paths):
    models = twins()
    with torch.enable_grad():
        for model in models:
            model(**BATCH).pooler_output.sum().backward()
    assert_close(*(model.embeddings.LayerNorm.weight.grad for model in models))
    assert_close(*((torch.manual_seed(0), model.train()(**BATCH))[1] for model in models))
    assert paths == [False, False]


@pytest.mark.parametrize("kind", ["Bert", "Albert"])
def test_the_modules_have_our_layer_norm_in_inference(kind, monkeypatch):
    models = twins(kind, layer_norm_eps=0.1)
    calls = count_calls(monkeypatch, opwright, "layer_norm")
    assert_same(models, **BATCH, output_hidden_states=True)
    assert len(calls) == 5
    with torch.enable_grad():
        assert_same(models, **BATCH)
    assert len(calls) == 5
    with torch.autocast("cpu"):
        got, want = (model(**BATCH).last_hidden_state for model in models)
    assert got.dtype == want.dtype
    assert relative_error(got, want) < 0.05


def first_layer(model):
    return model.encoder.layer[0]


CHANGES = {
    "a weight in place": (True, lambda m: first_layer(m).output.dense.weight.data.mul_(2)),
    "a new bias": (
        True,
        lambda m: setattr(first_layer(m).output.dense.bias, "data", torch.ones(32)),
    ),
    "fewer layers": (True, lambda m: setattr(m.encoder, "layer", m.encoder.layer[:1].eval())),
    "another eps": (True, lambda m: setattr(first_layer(m).output.LayerNorm, "eps", 1.0)),
    "another scale": (True, lambda m: setattr(first_layer(m).attention.self, "scaling", 1.0)),
    "no pooler": (True, lambda m: setattr(m, "pooler", None)),
    "default types": (True, lambda m: m.embeddings.token_type_ids[:, 5:].fill_(1)),
    "default positions": (True, lambda m: m.embeddings.position_ids[:, 5:].fill_(1)),
    "a larger vocabulary": (True, lambda m: m.resize_token_embeddings(99, mean_resizing=False)),
    "a hook": (False, lambda m: first_layer(m).register_forward_hook(lambda _, __, y: 2 * y)),
    "a dropout that trains": (False, lambda m: first_layer(m).output.dropout.train()),
    "a decoder": (False, lambda m: setattr(m.config, "is_decoder", True)),
    "a method": (False, lambda m: setattr(first_layer(m), "feed_forward_chunk", lambda x: x)),
    "an activation": (
        False,
        lambda m: setattr(first_layer(m).intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_recording_takes_effect(name, paths):
    (is_served, change), models = CHANGES[name], twins()
    for _ in range(2):
        models[0](**BATCH)
    results = []
    for model in models:
        torch.manual_seed(0)
        change(model)
        results.append(model(**BATCH, use_cache=False))
    assert_close(*results)
    assert paths[-1] == is_served


def test_patched_positions_are_noticed(monkeypatch):
    monkeypatch.setattr(
        modeling_roberta.RobertaEmbeddings,
        "create_position_ids_from_inputs_embeds",
        staticmethod(lambda embeddings, _: torch.zeros(embeddings.shape[:2], dtype=torch.long)),
    )
    assert "that something has replaced" in hf.accelerate(twins("Roberta")[1]).path


def test_the_trial_finds_a_step_that_differs(monkeypatch):
    def without_a_layer(model):
        encoder = read(model)
        return dataclasses.replace(encoder, layers=encoder.layers[1:])

    read = _model.read_encoder
    monkeypatch.setattr(_model, "read_encoder", without_a_layer)
    ours, theirs = twins()
    assert "our step differs from its `forward`" in hf.accelerate(ours).path
    assert_same((ours, theirs), **BATCH)


def test_the_summary_restore_and_freeing():
    ours, theirs = twins("MPNet")
    assert hf.accelerate(ours).path == "programs"
    decoder = copy.deepcopy(original(is_decoder=True))
    assert hf.accelerate(decoder).path == "modules, since its config has is_decoder=True"
    hf.restore(ours)
    assert type(ours) is type(theirs)
    hf.accelerate(ours)
    ours(**BATCH)
    gc.disable()
    try:
        weight = weakref.ref(ours.embeddings.word_embeddings.weight)
        del ours
        assert weight() is None
    finally:
        gc.enable()
