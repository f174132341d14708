"""Accelerated decoders run as programs where they can, with the results of their own code."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, wraps

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.models.llama import modeling_llama

import opwright
from hf_decoders import NAMES, decoder_model
from hf_models import relative_error, tiny, tokens
from hf_programs import IDS, MASK, contents, count_calls, generate, logits
from opwright import hf
from opwright.hf import _cache
from opwright.hf.programs import _call, _decoder_model, _runner
from support import assert_identical

CACHE = "cache"
if CACHE not in inspect.signature(transformers.LlamaModel.forward).parameters:
    CACHE = "past_key_values"

pytestmark = pytest.mark.filterwarnings("error:a call took the slower")

EAGER = "gemma2", "gpt_oss", "gpt2-scales"
HYBRID = pytest.param(
    "falcon_h1", marks=pytest.mark.skipif("falcon_h1" not in NAMES, reason="it has no step")
)


@pytest.fixture(autouse=True)
def _small_and_without_gradients(monkeypatch):
    monkeypatch.setattr(_cache, "_MIN_CAPACITY", 16)
    with torch.no_grad():
        yield


@cache
def original(name):
    model = decoder_model(name)
    if name not in (*EAGER, "mamba2"):
        model.set_attn_implementation("sdpa")
    return model


def twins(name="llama"):
    """An accelerated model and a plain one, to change at will."""
    ours = copy.deepcopy(original(name))
    assert hf.accelerate(ours).path == "programs"
    return ours, copy.deepcopy(original(name))


shared_twins = cache(twins)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


def assert_same(function, models):
    assert_close(*map(function, models))


# ---- Generating ----


@pytest.mark.parametrize("name", NAMES)
def test_each_family_generates_from_a_padded_batch(name, paths):
    assert_same(partial(generate, max_new_tokens=10), shared_twins(name))
    want = [name not in EAGER or name == "gpt_oss"] + [True] * 9
    # Where its frequencies change, an older Phi-3 drops the cache that its mask still covers.
    if name == "phi3-longrope" and CACHE != "cache":
        want[4:] = [False] * 6
    assert paths == want


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", HYBRID])
def test_even_the_results_at_padding_are_the_models_own(name):
    assert_same(partial(logits, attention_mask=MASK), shared_twins(name))


ONE_ROW = {"ids": torch.tensor([[5, 9, 7, 5, 9, 7, 3, 5, 9]]), "mask": None}
OPTIONS = {
    "sampling": {"do_sample": True, "top_k": 9, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "repetition_penalty": 1.3},
    "no cache": {"use_cache": False, "max_new_tokens": 3},
    "prompt lookup": ONE_ROW | {"prompt_lookup_num_tokens": 3},
    "chunked prompt": ONE_ROW | {"prefill_chunk_size": 4},
    "guidance": ONE_ROW | {"guidance_scale": 1.5, "max_new_tokens": 4},
}


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text"])
@pytest.mark.parametrize("option", OPTIONS)
def test_the_options_of_generate(option, name, paths):
    assert_same(partial(generate, **OPTIONS[option]), shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.parametrize("name", [HYBRID])
@pytest.mark.parametrize("option", ["beams", "no cache"])
def test_the_options_of_generate_with_mixers(option, name, paths):
    assert_same(partial(generate, **OPTIONS[option]), shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_assisted_decoding(name, paths):
    pairs = zip(shared_twins(name), shared_twins("qwen3"), strict=True)
    assert_same(lambda pair: generate(pair[0], assistant_model=pair[1], **ONE_ROW), pairs)
    assert set(paths) == {True}


def test_a_streamer_gets_each_token(paths):
    def streamed(model):
        streamer = transformers.generation.BaseStreamer()
        streamer.put, streamer.end = (seen := []).append, lambda: None
        generate(model, streamer=streamer, **ONE_ROW)
        return seen

    assert_same(streamed, shared_twins())
    assert set(paths) == {True}


@pytest.mark.parametrize("name", ["granite", "gpt2"])
def test_generating_from_embeddings(name, paths):
    embeddings = torch.randn(2, 7, 32)
    assert_same(partial(generate, ids=None, inputs_embeds=embeddings), shared_twins(name))
    assert set(paths) == {True}


@pytest.mark.skipif(not transformers.Gemma2Model._supports_sdpa, reason="it is always eager")
def test_sdpa_has_no_softcap(paths):
    theirs = decoder_model("gemma2")
    theirs.set_attn_implementation("sdpa")
    hf.accelerate(ours := copy.deepcopy(theirs))
    assert_same(logits, (ours, theirs))
    assert paths == [True]


def test_a_static_cache_takes_the_modules(paths):
    options = {"cache_implementation": "static", "max_new_tokens": 3}
    assert_same(partial(generate, **options), shared_twins())
    assert set(paths) == {False}


@pytest.mark.parametrize("name", ["gemma3_text", "phi3-longrope", HYBRID])
def test_threads_share_a_model(name, paths):
    (ours, theirs), prompts = twins(name), [tokens(1, length) for length in (3, 4, 5, 5)]
    run = partial(generate, mask=None, max_new_tokens=5)
    ours.float()  # so that they race to read it again
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(partial(run, ours), prompts))
    assert_close(got, [run(theirs, prompt) for prompt in prompts])
    assert set(paths) == {True}


# ---- Caches ----


@pytest.mark.parametrize("name", ["llama", "gemma3_text", HYBRID])
def test_either_model_continues_the_others_cache(name, paths):
    def run(*models):
        cache = DynamicCache(config=models[0].config)
        parts = tokens(2, 12).split([7, 1, 3, 1], 1)
        calls = zip(models, parts, strict=True)
        return [logits(m, ids, **{CACHE: cache}) for m, ids in calls], cache.get_seq_length()

    ours, theirs = shared_twins(name)
    want = run(*[theirs] * 4)
    assert_close(run(ours, theirs, ours, theirs), want)
    assert_close(run(theirs, ours, theirs, ours), want)
    assert paths == [True] * 4


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_prompts_cache_is_reused_and_cropped(name, paths):
    def run(model):
        cache = DynamicCache()  # without a config, no layer slides
        results = [logits(model, tokens(1, 6), **{CACHE: cache}), cache.layers[0].keys]
        for length in (8, 9):
            ids = torch.cat([tokens(1, 6), tokens(1, length)], 1)
            results.append(generate(model, ids, None, **{CACHE: copy.deepcopy(cache)}))
        cache.crop(-2)
        return results, logits(model, tokens(1, 3), **{CACHE: cache})

    assert_same(run, shared_twins(name))
    assert set(paths) == {True}


def test_the_caches_of_other_classes_and_shapes_take_the_modules(paths):
    class Halving(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    def sliding():
        return DynamicCache(config=original("mistral").config)

    for new in (Halving, sliding):
        assert_same(lambda m, new=new: generate(m, max_new_tokens=2, **{CACHE: new()}), twins())
    assert set(paths) == {False}


@pytest.mark.parametrize("name", ["gpt2", "mistral", "llama-dynamic", HYBRID])
def test_a_long_prompt_enters_in_parts(name, paths, monkeypatch):
    ours, theirs = twins(name)
    lengths, step = [], _runner.step
    monkeypatch.setattr(_runner, "_MAX_TOKENS", 32)
    monkeypatch.setattr(_runner, "step", lambda *a: lengths.append(a[1].shape[1]) or step(*a))
    mask = (torch.arange(60) >= torch.tensor([[0], [20]])).long()
    assert_same(partial(generate, ids=tokens(2, 60), mask=mask, max_new_tokens=2), (ours, theirs))
    assert max(lengths) == 15
    assert set(paths) == {True}


@pytest.mark.parametrize("name", ["gemma3_text", HYBRID])
@pytest.mark.parametrize("past", [0, 7])
def test_an_interrupted_prompt_leaves_the_cache_as_it_was(past, name, monkeypatch):
    ours, theirs = shared_twins(name)
    caches = [DynamicCache(config=ours.config) for _ in range(2)]
    for model, cache_ in zip((ours, theirs), caches, strict=True) if past else ():
        model(IDS, **{CACHE: cache_})
    before, advance, parts = contents(caches[0]), _runner.Past.advance, iter([True, True])

    def interrupted(*arguments):
        advance(*arguments)
        if not next(parts, False):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_runner, "_MAX_TOKENS", 32)
        patch.setattr(_runner.Past, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ours(tokens(2, 60), **{CACHE: caches[0]})
    assert_identical(contents(caches[0]), before)
    assert_close(logits(ours, **{CACHE: caches[0]}), logits(theirs, **{CACHE: caches[1]}))


@pytest.mark.parametrize("name", ["gemma3_text", HYBRID])
@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_token_leaves_a_sound_cache(has_run, name, monkeypatch):
    ours, theirs = shared_twins(name)
    cache, run = ours(IDS)[CACHE], opwright.Program.run

    def interrupted(*args, **kwargs):
        if has_run:
            run(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(opwright.Program, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ours(IDS[:, :1], **{CACHE: cache})
    stays = has_run and name == "falcon_h1"
    assert cache.get_seq_length() == 7 + stays
    want = logits(theirs, torch.cat([IDS, IDS[:, : int(stays)], IDS], 1))[:, -7:]
    assert_close(logits(ours, **{CACHE: cache}), want)


@pytest.mark.parametrize("name", [HYBRID])
def test_an_interrupt_while_the_mixers_tokens_are_counted_keeps_their_number(name, monkeypatch):
    def interrupted(tensor):
        raise KeyboardInterrupt

    ours = shared_twins(name)[0]
    cache = ours(IDS)[CACHE]
    before = contents(cache)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__int__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ours(IDS[:, :1], **{CACHE: cache})
    assert_close(contents(cache), before)


@pytest.mark.parametrize("name", ["gpt2", HYBRID])
@pytest.mark.parametrize("count", [1, 3])
def test_a_bad_token_raises_as_in_transformers_and_changes_nothing(count, name):
    ours, _ = shared_twins(name)
    cache = ours(IDS)[CACHE]
    before = contents(cache)
    with pytest.raises(IndexError, match="index out of range"):
        ours(torch.full((2, count), 96), **{CACHE: cache})
    assert_identical(contents(cache), before)


def test_a_call_that_an_op_refuses_takes_the_modules_with_a_warning(monkeypatch):
    models = shared_twins()
    monkeypatch.setattr(
        _runner, "step", lambda *_: opwright.linear(torch.ones(2), torch.ones(3, 3))
    )
    with pytest.warns(UserWarning, match="slower module path: linear"):
        assert_same(partial(logits, ids=tokens(3, 2)), models)


def test_a_cache_from_inference_mode_continues_under_no_grad(paths):
    def run(model):
        with torch.inference_mode():
            cache = model(IDS)[CACHE]
            model(IDS[:, :1], **{CACHE: cache})
        return logits(model, IDS[:, :1], **{CACHE: cache})

    assert_same(run, twins())
    assert set(paths) == {True}


# ---- Programs ----


def test_a_shape_is_recorded_when_it_decodes_or_comes_again(monkeypatch):
    ours, _ = twins()
    recorded = count_calls(monkeypatch, opwright.Program, "finish")
    replayed = count_calls(monkeypatch, opwright.Program, "run")
    first = generate(ours, max_new_tokens=5)
    assert (len(recorded), len(replayed)) == (1, 4)
    assert_identical(generate(ours, max_new_tokens=5), first)
    assert (len(recorded), len(replayed)) == (2, 9)


def test_few_programs_are_kept(monkeypatch):
    monkeypatch.setattr(_runner, "_SHAPES_KEPT", 2)
    ours, _ = twins()
    alive, finish = weakref.WeakSet(), opwright.Program.finish
    monkeypatch.setattr(opwright.Program, "finish", lambda p, y: alive.add(p) or finish(p, y))
    for rows in range(1, 6):
        ours(tokens(rows, 1))
    assert len(alive) == 2


# ---- Calls ----

EMBEDDINGS = torch.linspace(-1, 1, 2 * 7 * 32).view(2, 7, 32).sin()
CAUSAL = torch.ones(2, 1, 7, 7, dtype=torch.bool).tril()
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
SERVED = {
    "int32 ids": {"input_ids": IDS.int()},
    "strided ids": {"input_ids": IDS.T.contiguous().T},
    "float mask": {"attention_mask": MASK.float()},
    "bool mask without a cache": {"attention_mask": MASK.bool(), "use_cache": False},
    "shared positions": {"position_ids": torch.arange(4, 11)[None]},
    "flags that are off": {"output_hidden_states": False, "output_attentions": None},
    "a tuple": {"return_dict": False},
}
DECLINED = {
    "hidden states": {"output_hidden_states": True},
    "an unknown keyword": {"is_causal": False},
    "right padding": {"attention_mask": MASK.flip(1)},
    "a hole": {"attention_mask": MASK.roll(2, 1)},
    "an empty row": {"attention_mask": MASK * torch.tensor([[1], [0]])},
    "a short mask": {"attention_mask": MASK[:, :5]},
    "a long mask": {"attention_mask": MASK.repeat_interleave(2, 1)},
    "a 4-D mask": {"attention_mask": CAUSAL.mT},
    "packed positions": {"position_ids": PACKED, "use_cache": False},
}


@pytest.mark.parametrize("case", SERVED | DECLINED)
def test_a_call_takes_the_path_that_honours_it(case, paths):
    arguments = {"input_ids": IDS} | (SERVED | DECLINED)[case]
    got, want = (model.model(**arguments) for model in twins())
    assert type(got) is type(want)
    assert len(got) == len(want)
    assert_close(got[0], want[0])
    assert paths == [case in SERVED]


def test_arguments_may_be_positional(paths):
    assert_same(lambda model: model.transformer(IDS, None, MASK)[0][0], shared_twins("gpt2"))
    assert_same(lambda model: model.transformer(IDS, None, None, IDS)[0], shared_twins("gpt2"))
    assert paths == [True, False]


def test_a_dict_of_masks_and_router_logits_take_the_modules(paths):
    masks = dict.fromkeys(["full_attention", "sliding_attention"], CAUSAL.mT.float().log())
    assert_same(partial(logits, attention_mask=masks), shared_twins("gemma3_text"))
    assert_same(lambda m: m(IDS, output_router_logits=True).router_logits, twins("mixtral"))
    assert paths == [False, False]


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": None},
        {"inputs_embeds": EMBEDDINGS},
        {"input_ids": IDS.float()},
        {"position_ids": PACKED[:, :3]},
    ],
)
def test_a_bad_call_raises_as_in_transformers(arguments):
    errors = []
    for model in shared_twins():
        with pytest.raises((ValueError, RuntimeError)) as caught:
            model(**{"input_ids": IDS} | arguments)
        errors.append(caught.type)
    assert errors[0] is errors[1]


def test_gradients_take_the_modules_only_where_they_are_needed(paths):
    def gradients(model):
        logits(model).sum().backward()
        model.requires_grad_(False)
        embeddings = EMBEDDINGS.clone().requires_grad_()
        model(inputs_embeds=embeddings).logits.sum().backward()
        model.lm_head.requires_grad_()
        logits(model).sum().backward()
        return embeddings.grad, [parameter.grad for parameter in model.parameters()]

    with torch.enable_grad():
        torch.testing.assert_close(*map(gradients, twins()), rtol=1e-3, atol=1e-3)
    assert paths == [False, False, True]


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Intercepting(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def doubled(module, args, output):
    return output * 2 if isinstance(module, torch.nn.Embedding) else None


@contextlib.contextmanager
def training(module):
    module.train()
    yield
    module.eval()


@contextlib.contextmanager
def changed(owner, name, value):
    old = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if old is None else setattr(owner, name, old)


def wrapped(owner, name, change):
    """A patch that takes the name and the module of its original."""
    function = getattr(owner, name)
    return changed(owner, name, wraps(function)(lambda *a, **k: change(function, *a, **k)))


def beyond_the_trial(forward, module, x):
    return forward(module, x) * (2 if x.shape[1] == IDS.shape[1] else 1)


def with_a_window(create_mask, **arguments):
    if arguments["inputs_embeds"].shape[1] != IDS.shape[1]:
        return create_mask(**arguments)
    return torch.ones(1, 1, 7, 7).tril().triu(-2).bool()


def with_halved_values(update, cache, keys, values, *args, **kwargs):
    return update(cache, keys, values / 2, *args, **kwargs)


@contextlib.contextmanager
def another_sdpa():
    table = modeling_llama.ALL_ATTENTION_FUNCTIONS
    sdpa = table["sdpa"]
    table["sdpa"] = lambda *a, **k: (sdpa(*a, **k)[0] * 2, None)
    try:
        yield
    finally:
        del table["sdpa"]


@contextlib.contextmanager
def another_mask():
    table = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    table["sdpa"] = lambda q_length, kv_length, **_: torch.eye(q_length, kv_length)[None, None] > 0
    try:
        yield
    finally:
        del table["sdpa"]


def mlp_of(model):
    return model.model.layers[1].mlp


PASSING = {
    "autocast": lambda model: torch.autocast("cpu", torch.float16),
    "a dispatch mode": lambda model: Dispatching(),
    "a function mode": lambda model: Intercepting(),
    "a global hook": lambda model: torch.nn.modules.module.register_module_forward_hook(doubled),
    "a hook": lambda model: model.model.embed_tokens.register_forward_hook(doubled),
    "a pre-hook": lambda model: mlp_of(model).register_forward_pre_hook(lambda _, x: -x[0]),
    "training": training,
    "a part in training": lambda model: training(model.model.layers[0].self_attn),
    "an adapter": lambda model: changed(
        mlp_of(model), "up_proj", torch.nn.Sequential(mlp_of(model).up_proj, torch.nn.Tanh()).eval()
    ),
    "a patched class": lambda model: changed(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
    "a patched function": lambda model: changed(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    ),
    "a wrapped class": lambda model: wrapped(modeling_llama.LlamaMLP, "forward", beyond_the_trial),
    "a wrapped mask": lambda model: wrapped(modeling_llama, "create_causal_mask", with_a_window),
    "a wrapped cache": lambda model: wrapped(transformers.Cache, "update", with_halved_values),
    "a wrapped cache layer": lambda model: wrapped(DynamicLayer, "update", with_halved_values),
    "another sdpa": lambda model: another_sdpa(),
    "another mask": lambda model: another_mask(),
    "hidden states by config": lambda model: changed(model.config, "output_hidden_states", True),
    "two-way attention": lambda model: changed(model.config, "is_causal", False),
}


@pytest.mark.parametrize("case", PASSING)
def test_the_modules_run_while_something_stands_in_the_way(case, paths):
    def run(model):
        model.model.layers[0].self_attn.attention_dropout = 0.5
        before = logits(model)
        with PASSING[case](model):
            torch.manual_seed(0)
            during = logits(model)
        return before, during, logits(model)

    for got, want in zip(*map(run, twins()), strict=True):
        assert relative_error(got, want) < (1e-4 if got.dtype == torch.float32 else 1e-2)
    assert paths == [True, False, True]


def test_an_instances_forward_and_an_own_attention_function_are_honoured(paths, monkeypatch):
    def values_alone(module, query, key, value, *_, **__):
        return value.repeat_interleave(2, 1).transpose(1, 2), None

    def run(model):
        mlp_of(model).forward = torch.tanh
        first = logits(model)
        del mlp_of(model).forward
        model.set_attn_implementation("values_alone")
        return first, logits(model)

    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, "values_alone", values_alone
    )
    assert_same(run, twins())
    assert paths == [False, False]


def test_what_leaves_the_step_alone_leaves_it_in_use(paths):
    def run(model):
        model(IDS, output_hidden_states=True)  # which leaves hooks behind
        model.model.register_forward_pre_hook(lambda *_: calls.append(1))
        with torch.device("meta"):
            return logits(model)

    calls = []
    assert_same(run, twins())
    assert (paths, calls) == ([False, True], [1, 1])


def test_amx_takes_the_prompts_of_16_bit_models(paths, monkeypatch):
    ours, _ = twins()
    monkeypatch.setattr(_call, "amx_is_faster", lambda dtype, rows: rows > 8)
    generate(ours.bfloat16(), max_new_tokens=2)
    hf.accelerate(ours, "w8a8")
    generate(ours, max_new_tokens=2)
    assert paths == [False, True, True, True]


# ---- Changes to the model ----


def prune(model):
    """Of which the first two keep their address."""
    mlp = mlp_of(model)
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data = layer.weight.data[:40]
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :40]


def drop_layer(model):
    del model.model.layers[0]
    model.model.layers[0].self_attn.layer_idx, model.config.num_hidden_layers = 0, 1


def negated_state(model):
    return {key: -value for key, value in model.state_dict().items()}


def parameter(*shape):
    return torch.nn.Parameter(torch.randn(shape) / 4)


CHANGES = {
    "in place": lambda model: mlp_of(model).up_proj.weight.data.mul_(2),
    "new data": lambda model: setattr(model.model.norm.weight, "data", torch.randn(32)),
    "new parameter": lambda model: setattr(mlp_of(model).up_proj, "weight", parameter(48, 32)),
    "new bias": lambda model: setattr(mlp_of(model).up_proj, "bias", parameter(48)),
    "new module": lambda model: setattr(mlp_of(model), "act_fn", torch.nn.ReLU().eval()),
    "new embeddings": lambda model: model.set_input_embeddings(torch.nn.Embedding(96, 32).eval()),
    "new frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "shared memory": lambda model: mlp_of(model).share_memory(),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "config": lambda model: setattr(model.config, "sliding_window", 3),
    "assigned state": lambda model: model.load_state_dict(negated_state(model), assign=True),
    "cast": lambda model: model.half().float(),
    "cast part": lambda model: mlp_of(model).bfloat16().float(),
    "resized": lambda model: model.resize_token_embeddings(100, mean_resizing=False),
    "pruned": prune,
    "fewer layers": drop_layer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_read_again(change, paths):
    def run(model):
        generate(model, max_new_tokens=2)
        torch.manual_seed(0)
        CHANGES[change](model)
        return generate(model.eval(), max_new_tokens=3)

    assert_same(run, twins("mistral"))
    # Only a replay notices a storage that has moved under its tensors.
    assert paths == [True, True, True, change != "shared memory", True]


@pytest.mark.parametrize(
    "change",
    [torch.nn.Module.half, partial(hf.accelerate, quantize="w8a8"), lambda model: model.to("meta")],
)
def test_old_weights_are_freed(change):
    ours, _ = twins("gpt2")
    generate(ours, max_new_tokens=2)
    storage = weakref.ref(ours.transformer.h[0].mlp.c_fc.weight.untyped_storage())
    change(ours)
    assert storage() is None


@pytest.mark.parametrize("name", ["gpt2", HYBRID])
def test_parameters_can_be_swapped_after_generating(name):
    def swapped(model):
        generate(model)
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter * 0.9))
        return generate(model)

    assert_same(swapped, twins(name))


def test_a_deleted_model_is_freed_at_once():
    ours, _ = twins()
    generate(ours, max_new_tokens=2)
    weight = weakref.ref(mlp_of(ours).up_proj.weight)
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()


# ---- The trial, the summary and copies ----


def changed_block(decoder, index, **changes):
    *others, last = decoder.layers
    blocks = list(last.blocks)
    blocks[index] = dataclasses.replace(blocks[index], **changes)
    return dataclasses.replace(
        decoder, layers=(*others, dataclasses.replace(last, blocks=tuple(blocks)))
    )


def changed_branch(decoder, index, **changes):
    branch = dataclasses.replace(decoder.layers[-1].blocks[index].branches[0], **changes)
    return changed_block(decoder, index, branches=(branch,))


FAULTS = {
    "no rope": partial(changed_branch, index=0, rotary=None),
    "window": partial(changed_branch, index=0, window=2),
    "scale": partial(changed_branch, index=0, scale=3.0),
    "activation": partial(changed_branch, index=1, activation="relu2"),
    "residual": partial(changed_block, index=1, scale=0.3),
}


@pytest.mark.parametrize("form", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_step_is_not_used(fault, form, paths, monkeypatch):
    model, read = copy.deepcopy(original("llama")), _decoder_model.read_decoder
    model.model.norm.weight[3] = 1000  # a massive activation
    model.to(torch.bfloat16 if form == "bfloat16" else torch.float32)
    assert hf.accelerate(model, "w8a8" if form == "int8" else None).path == "programs"
    monkeypatch.setattr(_decoder_model, "read_decoder", lambda model: FAULTS[fault](read(model)))
    trials = count_calls(monkeypatch, _decoder_model, "check_agreement")
    assert hf.accelerate(model).path.startswith(
        "modules, since our step differs from its `forward`"
    )
    model(IDS)
    assert (paths, len(trials)) == ([False], 1)


def test_the_trial_leaves_no_trace_and_is_not_repeated(monkeypatch):
    model, calls = copy.deepcopy(original("llama")), []
    for module in (model, model.model, model.lm_head):
        module.register_forward_hook(lambda *_: calls.append(1))
    trials, state = (
        count_calls(monkeypatch, _decoder_model, "check_agreement"),
        torch.get_rng_state(),
    )
    assert hf.accelerate(model).path == "programs"
    assert not calls
    assert_identical(torch.get_rng_state(), state)
    model.train()(IDS)
    model.load_state_dict(negated_state(model), assign=True)
    model.eval()(IDS)
    assert len(trials) == 1


def test_the_summary_says_which_path_and_why():
    model = copy.deepcopy(original("llama"))
    assert "\nPath: programs" in repr(hf.accelerate(model))
    with mlp_of(model).register_forward_hook(doubled):
        assert hf.accelerate(model).path == "modules, since `layers.1.mlp` has hooks"
    assert hf.accelerate(model.train()).path == "modules, since it is in training mode"
    assert "float64" in hf.accelerate(model.eval().double()).path
    assert hf.accelerate(tiny("t5")).path.startswith("modules, since there is no program for T5")
    assert hf.accelerate(torch.nn.PReLU()).path is None


def test_the_class_of_an_accelerated_model_makes_new_ones(paths):
    ours, theirs = (model.model for model in shared_twins())
    new = type(ours)(ours.config).eval()
    new.load_state_dict(theirs.state_dict())
    assert_close(new(IDS)[0], theirs(IDS)[0])
    assert paths == [True]


def test_restore_brings_back_the_models_own_code(paths):
    ours, theirs = twins()
    assert inspect.signature(ours.model.forward) == inspect.signature(theirs.model.forward)
    assert "model" in hf.restore(ours).replaced
    assert vars(ours.model).keys() == vars(theirs.model).keys()
    assert_identical(logits(ours), logits(theirs))
    assert not paths


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_an_int8_model_and_its_copies_run_as_programs(name, paths, tmp_path):
    model = copy.deepcopy(original(name))
    assert hf.accelerate(model, "w8a8").path == "programs"
    want = generate(model, max_new_tokens=3)
    model.save_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), hf.load(tmp_path)):
        assert_identical(generate(other, max_new_tokens=3), want)
    assert paths == [True] * 12
    assert relative_error(logits(model), logits(model, output_hidden_states=True)) < 0.02
