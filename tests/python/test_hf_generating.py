"""Our loop of `generate` does what transformers' own does around the same model."""

import copy
import pickle
from functools import cache

import pytest
import torch
import transformers
from transformers import GenerationMixin

from hf_decoders import NAMES, decoder_model
from hf_models import tokens
from opwright import hf
from opwright.hf import _private
from opwright.hf.programs import _choosing, _generating

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("5.17."), reason="its loop is left alone"
)

IDS = tokens(3, 7)
MASK = (torch.arange(7) >= torch.tensor([[0], [3], [1]])).long()


@cache
def accelerated(name="llama"):
    model = decoder_model(name)
    if name != "mamba2":
        model.set_attn_implementation("sdpa")
    kind = type(model)
    assert hf.accelerate(model).loop == "ours"
    assert type(model) is kind
    return model


class Log:
    """A streamer, processor or criterion that notes what it is given."""

    def __init__(self, notes, answer=None):
        self.notes, self.answer = notes, answer

    def put(self, tokens):
        self.notes.append(tokens.clone())

    def end(self):
        self.notes.append(torch.zeros(0))

    def __call__(self, input_ids, scores):
        self.notes.append(copy.deepcopy((input_ids, scores)))
        return self.answer(input_ids, scores)


def run(model, **options):
    notes, calls = [], []

    def note_call(module, args, kwargs):
        calls.append(
            {k: v.clone() if torch.is_tensor(v) else type(v) is type for k, v in kwargs.items()}
        )

    options = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 9} | options
    options = {
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
    } | options
    for name in options.keys() & {"logits_processor", "stopping_criteria"}:
        options[name] = [Log(notes, options[name])]
    torch.manual_seed(0)
    with model.register_forward_pre_hook(note_call, with_kwargs=True):
        output = model.generate(streamer=Log(notes), pad_token_id=1, **options)
    if not torch.is_tensor(output):
        output = {
            **output,
            "cache": copy.deepcopy(vars(copy.copy(output.cache.layers[0])).get("keys")),
        }
    return output, notes, calls, torch.rand(1)


def assert_as_its_own_loop(monkeypatch, model, is_ours=True, **options):
    used, loop = [], _generating._generate
    with monkeypatch.context() as patch:
        patch.setattr(_generating, "_generate", lambda *given: used.append(1) or loop(*given))
        ours = run(model, **options)
        assert bool(used) == is_ours
        patch.setattr(_generating, "_suits", lambda *_: False)
        torch.testing.assert_close(ours, run(model, **options), rtol=0, atol=0)
    return ours[0]


def in_place(input_ids, scores):
    scores[:, ::2] -= 1
    return scores


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mask": None},
        {"return_dict_in_generate": False},
        {"output_scores": False, "max_new_tokens": 1},
        {"do_sample": True, "top_k": 0},
        {
            "do_sample": True,
            "top_k": 6,
            "top_p": 0.7,
            "temperature": 1.3,
            "num_return_sequences": 2,
        },
        {"do_sample": True, "top_k": 0, "top_p": 0.5, "min_p": 0.1},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "renormalize_logits": True},
        {"logits_processor": in_place, "min_new_tokens": 2, "eos_token_id": 0},
        {"logits_processor": lambda ids, scores: scores.bfloat16()},
        {"stopping_criteria": lambda ids, scores: ids.shape[1] > 9},
        {"stopping_criteria": lambda ids, scores: torch.tensor([8, 12, 10]) <= ids.shape[1]},
        {"prefill_chunk_size": 3},
        {"position_ids": torch.arange(5, 12)[None], "attention_mask": None},
        {"guidance_scale": 1.5, "input_ids": IDS[:1], "attention_mask": None},
    ],
    ids=lambda options: ",".join(options),
)
def test_options(monkeypatch, options):
    assert_as_its_own_loop(monkeypatch, accelerated(), **options)


@pytest.mark.parametrize("least", [{}, {"min_new_tokens": 4}, {"min_length": 11}])
def test_rows_end_one_by_one(monkeypatch, least):
    free = run(accelerated())[0]["sequences"]
    ends = [int(free[0, 8]), int(free[1, 12]), 10**6]
    ended = assert_as_its_own_loop(monkeypatch, accelerated(), eos_token_id=ends, **least)
    assert not torch.equal(ended["sequences"][:, :11], free[:, :11])


def test_top_p_keeps_the_same_of_equal_scores():
    warpers = transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.7)
    source = torch.Generator().manual_seed(0)
    for _ in range(8):
        scores = (16 + torch.randn(2, 5000, generator=source)).bfloat16().float()
        theirs = transformers.LogitsProcessorList(warpers)(IDS, scores)
        assert torch.equal(_choosing.processed(warpers, IDS, scores), theirs)


def test_the_callers_tensors_can_still_be_resized():
    given = {"input_ids": IDS.clone(), "attention_mask": MASK.clone()}
    accelerated().generate(**given, max_new_tokens=2)
    assert all(tensor.untyped_storage().resizable() for tensor in given.values())


def test_embeddings_as_the_prompt(monkeypatch):
    embeddings = accelerated().get_input_embeddings()(IDS).detach()
    assert_as_its_own_loop(monkeypatch, accelerated(), input_ids=None, inputs_embeds=embeddings)


@pytest.mark.parametrize("name", sorted({"gpt2", "phi3", "granite", "mamba2", "bamba"} & {*NAMES}))
def test_families_that_prepare_their_inputs_or_scale_their_logits(monkeypatch, name):
    assert_as_its_own_loop(monkeypatch, accelerated(name))


@pytest.mark.parametrize("option", ["use_cache", "output_hidden_states"])
def test_other_calls_keep_transformers_loop(monkeypatch, option):
    options = {option: option != "use_cache", "return_dict_in_generate": option != "use_cache"}
    assert_as_its_own_loop(monkeypatch, accelerated(), is_ours=False, **options)


def test_a_model_without_programs_keeps_transformers_loop(monkeypatch):
    assert_as_its_own_loop(monkeypatch, decoder_model("llama"), is_ours=False)


def test_a_hook_that_a_processor_adds_takes_effect_at_the_next_token():
    def steered(model):
        def steer(input_ids, scores):
            if input_ids.shape[1] == 10:
                model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out)
            return scores

        return run(model, logits_processor=steer)[0]["logits"]

    plain = copy.deepcopy(accelerated())
    hf.restore(plain)
    ours = steered(pickle.loads(pickle.dumps(accelerated.__wrapped__())))
    torch.testing.assert_close(ours, steered(plain), rtol=2e-4, atol=2e-4)
    assert not torch.allclose(ours[4], run(accelerated())[0]["logits"][4], atol=1e-2)


def test_a_loop_that_we_do_not_know_is_left_alone(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_sample", _private.OWN_LOOP)
    assert "since we do not know" in str(hf.accelerate(decoder_model("llama")))

    monkeypatch.undo()
    monkeypatch.setattr(_private, "_LOOP_NAMES", _private._LOOP_NAMES.replace("do_sample", ""))
    assert not _private.is_loop_known()
