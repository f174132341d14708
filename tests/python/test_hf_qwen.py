"""Qwen's hybrids as programs. What all families share is in test_hf_programs.py."""

import copy
import dataclasses
import pickle
from functools import cache, partial

import pytest
import torch
from transformers import DynamicCache

import opwright
from hf_decoders import (
    HAS_MIXER_STEPS,
    IMAGE,
    QWEN4,
    SEPARATOR,
    decoder_model,
    wrapped_model,
)
from hf_models import relative_error, tokens
from hf_programs import contents, count_calls, generate, logits
from opwright import hf
from opwright.hf import _cache
from opwright.hf.programs import _agreement, _decoder_model, _generating, _runner
from support import assert_identical

pytestmark = [
    pytest.mark.skipif(not HAS_MIXER_STEPS, reason="transformers' mixers are older"),
    pytest.mark.filterwarnings("error:a call took the slower"),
]

NEXT, DENSE, NGRAMS = "qwen3_next", "qwen3_5_text", "qwen4_moe_text"
IDS = tokens(3, 24)
IDS[0, 2] = IDS[1, 10] = IDS[1, 11] = IDS[2, 8] = SEPARATOR
MASK = (torch.arange(24) >= torch.tensor([[0], [1], [5]])).long()
PROMPT = {"ids": IDS[:, :7], "mask": MASK[:, :7], "max_new_tokens": 4}
ONE_ROW = {"ids": torch.tensor([[5, 9, 8, 5, 9, 8, 3, 5, 9]]), "mask": None, "max_new_tokens": 5}


@pytest.fixture(autouse=True)
def _small_and_without_gradients(monkeypatch):
    monkeypatch.setattr(_cache, "_MIN_CAPACITY", 16)
    with torch.no_grad():
        yield


def twins(name, make=decoder_model, **changes):
    """An accelerated model and a plain one."""
    theirs = make(name, **changes)
    theirs.set_attn_implementation("sdpa")
    ours = copy.deepcopy(theirs)
    assert hf.accelerate(ours).path == "programs"
    return ours, theirs


shared_twins = cache(twins)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def assert_same(function, models):
    assert_close(*map(function, models))


def in_calls(models, counts, cache=None):
    """The logits and the cache of the padded batch, of which each model takes the next tokens."""
    cache, results = cache or DynamicCache(config=models[0].config), []
    for model, count in zip(models, counts, strict=True):
        end = int(cache.get_seq_length()) + count
        mask = MASK[:, :end]
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -count:]
        options = {"attention_mask": mask, "position_ids": positions, "cache": cache}
        results.append(logits(model, IDS[:, end - count : end], **options))
    return torch.cat(results, 1), cache


# ---- Results and caches ----


@pytest.mark.parametrize("name", [NEXT, DENSE, *QWEN4])
def test_either_model_continues_the_others_cache(name, paths):
    (ours, theirs), counts = shared_twins(name), (6, 1, 1, 4, 1, 2, 1, 1)
    want, their_cache = in_calls([theirs] * 8, counts)
    for models in ([ours] * 8, [ours, theirs] * 4, [theirs, ours] * 4):
        got, our_cache = in_calls(models, counts)
        assert_close(got, want)
        assert_close(contents(our_cache), contents(their_cache))
    assert paths == [True] * 16


@pytest.mark.parametrize("name", [NEXT, NGRAMS])
def test_a_prompt_without_a_cache_has_the_same_bits_when_it_is_replayed(name, paths):
    ours, theirs = shared_twins(name)
    run = partial(logits, ids=IDS, attention_mask=MASK, use_cache=False)
    assert_close(first := run(ours), run(theirs))
    assert_identical(run(ours), first)
    assert paths == [True, True]


@pytest.mark.parametrize("name", [DENSE, NGRAMS])
def test_a_prompt_of_one_token_and_a_cache_that_was_reset(name, paths):
    def run(model):
        cache = model(IDS[:, 9:])["cache"]
        cache.reset()
        return [logits(model, IDS[:, i : i + 1], cache=cache) for i in range(5)]

    assert_same(run, shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.parametrize("name", [DENSE, NGRAMS])
def test_parts_of_a_prompt_may_be_all_padding(name, paths, monkeypatch):
    monkeypatch.setattr(_runner, "_MAX_TOKENS", 32)
    mask = (torch.arange(50) >= torch.tensor([[0], [29]])).long()
    run = partial(generate, ids=tokens(2, 50), mask=mask, max_new_tokens=3)
    assert_same(run, shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.parametrize("name", [DENSE, NGRAMS])
def test_beam_search(name, paths):
    assert_same(partial(generate, num_beams=2, **PROMPT), shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.parametrize("name", [DENSE, NGRAMS])
def test_a_cache_that_records_its_past_takes_the_modules(name, paths):
    ours, theirs = shared_twins(name)
    drafted = generate(ours, prompt_lookup_num_tokens=2, **ONE_ROW)
    assert not paths[-1]
    assert_close(drafted, generate(theirs, **ONE_ROW))


def test_copies_of_a_cache_are_transformers_own_and_stay_apart(paths):
    ours, theirs = shared_twins(NGRAMS)
    cache = in_calls([ours] * 2, (7, 1))[1]
    copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    assert {type(layer).__module__ for c in copies for layer in c.layers} == {
        DynamicCache.__module__
    }
    want = in_calls([theirs], [12])[0][:, 8:]
    for each in (cache, *copies):
        assert_close(in_calls([ours] * 4, [1] * 4, each)[0], want)
    assert set(paths) == {True}


def test_the_modules_take_over_where_the_indexer_starts_to_choose(paths):
    models = twins(NGRAMS, indexer_budget=6)
    assert "up to 8 tokens" in hf.accelerate(models[0]).replaced["model"]
    assert_same(partial(generate, **PROMPT | {"max_new_tokens": 8}), models)
    assert paths == [True] * 2 + [False] * 6


def test_the_trial_is_as_short_as_the_indexer_needs():
    def path(budget):
        model = decoder_model("qwen4_exp_text", indexer_budget=budget)
        return hf.accelerate(model).path

    assert path(4) == "programs"
    assert path(3) == "modules, since its indexer chooses among the keys after 3 tokens"


def test_embeddings_need_the_ids_of_their_ngrams(paths):
    def run(model):
        embeddings = model.get_input_embeddings()(IDS)
        given = model(inputs_embeds=embeddings, ple_input_ids=IDS.flip(1)).logits
        return given, model(inputs_embeds=embeddings).logits

    assert_same(run, shared_twins(NGRAMS))
    assert paths == [True, False]


def test_weights_that_change_in_place_reach_a_recorded_step(paths):
    def run(model):
        generate(model, **PROMPT)
        for name, tensor in model.state_dict().items():
            tensor.mul_(
                3 if "layer_multipliers" in name else 0.9 if tensor.is_floating_point() else 1
            )
        return generate(model, **PROMPT)

    assert_same(run, twins(NGRAMS))
    assert set(paths) == {True}


# ---- Interruptions ----


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("past", [0, 7])
def test_an_interrupted_prompt_leaves_the_cache_as_it_was(past, monkeypatch):
    ours, theirs = shared_twins(NGRAMS)
    cache = in_calls([ours], [past])[1] if past else DynamicCache(config=ours.config)
    before, advance = contents(cache), _runner.Past.advance
    with monkeypatch.context() as patch:
        patch.setattr(_runner.Past, "advance", lambda *arguments: interrupt(advance(*arguments)))
        with pytest.raises(KeyboardInterrupt):
            in_calls([ours], [9], cache)
    assert_identical(contents(cache), before)
    assert_close(in_calls([ours], [8], cache)[0], in_calls([theirs], [past + 8])[0][:, past:])


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_token_enters_all_states_or_none(has_run, monkeypatch):
    ours, theirs = shared_twins(NGRAMS)
    cache, run = in_calls([ours], [6])[1], opwright.Program.run
    with monkeypatch.context() as patch:
        patch.setattr(opwright.Program, "run", lambda *a, **k: interrupt(has_run and run(*a, **k)))
        with pytest.raises(KeyboardInterrupt):
            in_calls([ours], [1], cache)
    want = in_calls([theirs] * (1 + has_run), [6, 1][: 1 + has_run])[1]
    assert_close(contents(cache), contents(want))


def test_a_cache_that_the_modules_left_half_advanced_is_not_used_silently():
    ours, _ = shared_twins(DENSE)
    cache = ours(IDS)["cache"]
    hook = ours.model.layers[2].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        ours(IDS[:, :1], cache=cache)
    with pytest.warns(UserWarning, match="different numbers of tokens"):
        ours(IDS[:, :1], cache=cache)


def test_a_cache_from_inference_mode_is_refused_outside_it_and_stays_as_it_was():
    ours, _ = shared_twins(DENSE)
    with torch.inference_mode():
        cache = ours(IDS)["cache"]
    states = copy.deepcopy(cache.layers[2].recurrent_states)
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        ours(IDS[:, :1], cache=cache)
    assert_identical(cache.layers[2].recurrent_states, states)


# ---- Other number formats ----


@pytest.mark.parametrize("name", [NEXT, NGRAMS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_accurate_as_the_models_own(name, dtype, paths):
    ours, theirs = (copy.deepcopy(model).to(dtype) for model in shared_twins(name))
    got, own = (in_calls([model] * 3, (16, 1, 1))[0] for model in (ours, theirs))
    exact = in_calls([theirs.float()], [18])[0]
    errors = [(result - exact).norm(dim=2).median() for result in (got, own)]
    assert got.dtype == dtype
    assert errors[0] < 1.5 * errors[1]
    assert paths == [True] * 3


@pytest.mark.parametrize("name", [NEXT, "qwen3_5_moe_text", NGRAMS])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_a_quantized_model_runs_as_programs(name, scheme, paths):
    model = copy.deepcopy(shared_twins(name)[1])
    assert hf.accelerate(model, scheme).path == "programs"
    paths.clear()
    got = in_calls([model] * 3, (7, 1, 1))[0]
    assert paths == [True] * 3
    want = logits(model, IDS[:1, :9], output_hidden_states=True)
    # The last bit of an activation may move a code, which then shows in the later tokens.
    assert relative_error(got[0, 0], want[0, 0]) < 1e-5
    assert relative_error(got[0], want[0]) < 0.05


# ---- The trial ----


def test_a_deep_model_passes_although_its_rounding_errors_grow(monkeypatch):
    types = ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8
    model = decoder_model(DENSE, layer_types=types, num_hidden_layers=32, rms_norm_eps=1e-6)
    assert hf.accelerate(model.bfloat16()).path == "programs"
    monkeypatch.setattr(_agreement, "_multiplies_errors", lambda decoder: False)
    assert "our step differs" in hf.accelerate(model).path


@pytest.mark.parametrize("name", [DENSE, "qwen4_text"])
@pytest.mark.parametrize(("layer", "place"), [(0, "input of layer 1"), (2, "last hidden states")])
def test_a_faulty_layer_is_found_and_named(name, layer, place, monkeypatch):
    def faulty(model):
        decoder = read(model)
        layers = list(decoder.layers)
        layers[layer] = dataclasses.replace(layers[layer], blocks=layers[layer].blocks[:1])
        return dataclasses.replace(decoder, layers=tuple(layers))

    model, read = copy.deepcopy(shared_twins(name)[1]), _decoder_model.read_decoder
    monkeypatch.setattr(_decoder_model, "read_decoder", faulty)
    assert hf.accelerate(model).path.endswith(place)


# ---- Within the models for images ----


@pytest.mark.parametrize("name", [DENSE, "qwen3_5_moe_text", *QWEN4])
def test_a_wrapper_generates_text_in_our_loop(name, paths, monkeypatch):
    loops = count_calls(monkeypatch, _generating, "_usual_steps")
    assert_same(partial(generate, **PROMPT), shared_twins(name, wrapped_model))
    assert (paths, len(loops)) == ([True] * 4, 1)


@pytest.mark.parametrize("name", [DENSE, NGRAMS])
def test_an_image_has_positions_on_three_axes(name, paths):
    ids = torch.cat([IDS[:1, :3], torch.full((1, 6), IMAGE), IDS[:1, 3:6]], 1)
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    image["mm_token_type_ids"] = (ids == IMAGE).int()

    def run(model):
        whole = logits(model, ids, **image)
        return whole, generate(model, ids, None, max_new_tokens=3, **image)

    assert_same(run, shared_twins(name, wrapped_model))
    assert paths == [True] * 4


@pytest.mark.parametrize("name", [NEXT, DENSE])
def test_packed_positions_take_the_modules(name, paths):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    positions = positions if name == NEXT else positions.expand(4, 1, 7)
    run = partial(logits, ids=IDS[:1, :7], position_ids=positions, use_cache=False)
    assert_same(run, shared_twins(name))
    assert paths == [False]
