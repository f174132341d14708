"""DeepSeek-V4's attention in `accelerate`, beside transformers' own in float64."""

import copy
import sys

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from hf_models import FUSES_COMPRESSORS, logits, relative_error, tiny, tokens
from opwright import hf

pytestmark = pytest.mark.skipif(not FUSES_COMPRESSORS, reason="needs a newer transformers")

LENGTH = 41  # the indexer chooses from the 16th token on
PLACES = torch.arange(LENGTH)
PADDINGS = {
    "none": None,
    "left": torch.tensor([[0], [9]]) <= PLACES,
    "right": torch.tensor([[30], [LENGTH]]) > PLACES,
    "holes": torch.stack([PLACES % 7 > 1, (PLACES < 11) | (PLACES > 22)]),
}


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.shapes = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += op.name() == "opwright::sparse_flash_mla"
        result = op(*args, **(kwargs or {}))
        self.shapes |= {result.shape} if isinstance(result, torch.Tensor) else set()
        return result


def pair(**changes):
    # With so many heads no score of the indexer is zero, so none are tied.
    ours = tiny("deepseek_v4", index_n_heads=32, experts_implementation="eager", **changes)
    theirs = copy.deepcopy(ours).double()
    assert not hf.accelerate(ours).left
    return ours, theirs


@pytest.fixture(scope="module")
def shared():
    return pair()


@pytest.fixture
def models(shared):
    return copy.deepcopy(shared)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_dtype=False)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("padding", PADDINGS)
def test_logits_and_gradients_with_any_padding(padding, models):
    def run(model):
        out = model.train()(tokens(2, LENGTH), attention_mask=PADDINGS[padding], use_cache=False)
        out.logits.sin().mean(-1).sum().backward()
        return out.logits, gradients(model)

    with Watch() as watch:
        got = run(models[0])
    assert watch.calls == 3
    assert_close(got, run(models[1]))


def test_packed_sequences_keep_their_windows_apart(shared):
    options = {"position_ids": PLACES[None] % 17, "use_cache": False}
    assert_close(*(logits(model, tokens(2, LENGTH), **options) for model in shared))


@pytest.mark.parametrize("padding", ["none", "holes"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_cache_takes_pieces_of_any_length(padding, is_static, shared):
    def run(model):
        cache, mask = transformers.DynamicCache(config=model.config), PADDINGS[padding]
        if is_static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=50)
        for places in PLACES.split([2, 1, 9, 1, 1, 14, 13]):
            seen = None if mask is None else mask[:, : places[-1] + 1]
            yield logits(model, tokens(2, LENGTH)[:, places], attention_mask=seen, cache=cache)

    with Watch() as watch:
        got = list(run(shared[0]))
    assert watch.calls == 3 * 7
    assert_close(got, list(run(shared[1])))


@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}],
)
def test_generation(options, shared):
    rows = slice(1, 2) if "prompt_lookup_num_tokens" in options else slice(2)
    ids, mask = tokens(2, LENGTH)[rows] % 5 + 3, PADDINGS["left"][rows].long()
    settings = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False} | options
    with Watch() as watch:
        got = shared[0].generate(ids, **settings)
    assert watch.calls > 3
    assert torch.equal(got, shared[1].generate(ids, **settings))


def test_gradients_flow_through_a_cache(models):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        pieces = tokens(2, 23).split([21, 1, 1], 1)  # the last two write into the same entries
        sum(model(ids, cache=cache).logits.sin().mean() for ids in pieces).backward()
        return gradients(model)

    assert_close(*map(run, models))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_checkpointing(use_reentrant, output_attentions, models):
    models[0].gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    for model in models:
        ids, options = tokens(2, LENGTH), {"use_cache": False, "attention_mask": PADDINGS["right"]}
        model.train()(
            ids, labels=ids, output_attentions=output_attentions, **options
        ).loss.backward()
    assert_close(*map(gradients, models))


def test_no_tensor_is_tokens_times_context(shared):
    def widest(model):
        with Watch() as watch:
            logits(model, tokens(1, 599), attention_mask=torch.arange(599)[None] > 4)
        contexts = 599, 150, 100  # the tokens, and the entries of either kind
        return [s for s in watch.shapes if 599 in s and sum(size in contexts for size in s) > 1]

    assert widest(shared[1])
    assert not widest(shared[0])


def test_what_the_op_cannot_give_comes_from_the_models_code(models):
    ids, mask = tokens(2, LENGTH), PADDINGS["holes"]
    with torch.no_grad():
        got, want = (model(ids, mask, output_attentions=True).attentions for model in models)
    assert len(got) == 3
    assert_close(got, want)

    own = {"sliding_attention": torch.randn(2, 1, LENGTH, LENGTH)}
    own["compression"] = torch.arange(LENGTH + 1).expand(2, -1)
    assert_close(*(logits(model, ids, attention_mask=own) for model in models))

    for model in models:
        model.train().model.layers[1].self_attn.attention_dropout = 1.0
    assert_close(*(logits(model, ids) for model in models))


@pytest.mark.parametrize("part", ["", "q_b_norm", "compressor", "compressor.indexer"])
def test_hooks_see_what_they_always_saw(part, models):
    seen = []
    for model in models:
        module = model.model.layers[0].self_attn.get_submodule(part)
        module.register_forward_hook(lambda module, inputs, result: seen.append(result))
    assert_close(*map(logits, models))
    if part == "compressor":  # its last entry is incomplete, and may hold anything
        seen = [(entries[:, :, :-1], mask) for entries, mask in seen]
    assert_close(*(result.sort().values if "indexer" in part else result for result in seen))


@pytest.mark.parametrize("kind", ["hook", "pre_hook"])
def test_backward_hooks_are_called(kind, models):
    parts = "self_attn.q_b_norm", "self_attn.compressor.kv_proj", "attn_hc.input_norm"
    called = set()
    for part in parts:
        module = models[0].model.layers[0].get_submodule(part)
        getattr(module, f"register_full_backward_{kind}")(lambda *_, part=part: called.add(part))
    models[0](tokens(1, 9), use_cache=False).logits.sum().backward()
    assert called == set(parts)


def test_a_wrapper_around_a_compressor_is_called(models):
    for model in models:
        attention = model.model.layers[0].self_attn
        attention.compressor = checkpoint_wrapper(attention.compressor)
    assert_close(*(logits(model, tokens(2, LENGTH), use_cache=False) for model in models))


def test_a_layers_hook_gets_a_dense_mask(models):
    def hide_first_key(layer, args, kwargs):
        kwargs["attention_mask"]["sliding_attention"][..., 0] = -torch.inf

    for model in models:
        model.model.layers[0].register_forward_pre_hook(hide_first_key, with_kwargs=True)
    with Watch() as watch:
        assert_close(*map(logits, models))
    assert watch.calls == 3


def test_patched_code_is_followed(models, monkeypatch):
    source = sys.modules[type(models[1]).__module__]
    attend = source.eager_attention_forward
    monkeypatch.setattr(
        source, "eager_attention_forward", lambda m, q, *a, **k: attend(m, 2 * q, *a, **k)
    )
    assert_close(*map(logits, models))
    assert "model.layers.0.self_attn" in hf.accelerate(tiny("deepseek_v4")).left


def test_it_compiles(shared):
    compiled = torch.compile(shared[0], backend="eager", fullgraph=True)
    options = {"attention_mask": PADDINGS["left"], "use_cache": False}
    assert_close(*(logits(model, tokens(2, LENGTH), **options) for model in (compiled, shared[1])))


@pytest.mark.parametrize("quantize", ["w8a8", "w4a8"])
def test_quantized_projections_run_around_the_op(quantize):
    model = tiny("deepseek_v4", index_topk=16)
    hf.accelerate(model, quantize)
    assert not isinstance(model.model.layers[0].self_attn.q_b_proj, torch.nn.Linear)
    with Watch() as watch:
        got = logits(model)
    assert watch.calls == 3
    assert relative_error(got, logits(model, output_attentions=True)) < 0.02
