"""Our attention inside transformers' modules, against the model's own."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.t5 import modeling_t5

import opwright
from hf_models import logits, relative_error, tiny, tokens
from opwright import hf
from opwright.hf._cache import GrowingLayer
from opwright.hf.layers import _amx, _masks
from opwright.hf.layers._attention import Attention
from opwright.hf.layers._attention_function import AttentionFunction
from support import assert_identical

pytestmark = pytest.mark.usefixtures("module_path")

LOWEST = torch.finfo(torch.float32).min
SDPA, EAGER = sdpa_attention_forward, modeling_llama.eager_attention_forward

each_implementation = pytest.mark.parametrize("name", ["sdpa", "eager"])
each_function = pytest.mark.parametrize("theirs", [SDPA, EAGER], ids=["sdpa", "eager"])


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of the op, but for those of the trials."""
    seen, attention = [], opwright.attention

    def logged(q, k, v, **keywords):
        if (q.shape[3], v.shape[3]) != (6, 7):
            seen.append(keywords)
        return attention(q, k, v, **keywords)

    monkeypatch.setattr(opwright, "attention", logged)
    return seen


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


# ---- Masks ----


def pattern(queries, keys, past=None, window=99, starts=(0, 0), stops=(99, 99)):
    """[2, 1, queries, keys], causal if `past` keys come before the first query's."""
    j, position = torch.arange(keys), torch.arange(queries)[:, None] + (past or 0)
    owned = (j >= torch.tensor(starts)[:, None]) & (j < torch.tensor(stops)[:, None])
    band = (j <= position) & (j > position - window) | (past is None)
    return owned[:, None, None] & band


def additive(visible, hidden=LOWEST, dtype=torch.float32):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, hidden)


RANGES = {
    "causal": pattern(7, 7, 0),
    "continued": pattern(3, 9, 6),
    "static cache": pattern(3, 12, 4, starts=(0, 2)),
    "static step": pattern(1, 12, 6, starts=(3, 0)),
    "window": pattern(7, 9, 2, window=3, starts=(1, 0)),
    "left padding": pattern(7, 7, 0, starts=(0, 3)),
    "encoder": pattern(5, 7, stops=(7, 2)),
    "one row for all": pattern(1, 7, stops=(4, 7)).expand(-1, -1, 5, -1),
    "one sequence for all": pattern(4, 7, 3, starts=(2, 2))[:1],
    "empty sequence": pattern(5, 7, stops=(7, 0)),
}
HOLES = {
    "right padding": pattern(7, 7, 0, stops=(7, 4)),
    "right padding beyond the window": pattern(7, 7, 0, window=2, stops=(7, 3)),
    "packed": pattern(7, 7, 0) & (torch.arange(7)[:, None] // 4 == torch.arange(7) // 4),
    "prefix": pattern(7, 7, 0) | pattern(7, 7, stops=(3, 0)),
    "more queries than keys": pattern(7, 4, 0),
    "by head": torch.cat([pattern(5, 5, 0, window=n) for n in (1, 2, 3, 9)], 1),
}
MASKS = RANGES | HOLES


def outcome(function, mask, queries=7, keys=7, dtype=torch.float32, **keywords):
    """The result and all gradients. Values are wider than keys, and two heads share a group."""
    torch.manual_seed(0)
    if mask is not None:
        queries, keys = mask.shape[2:]
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 12)
    q, k, v = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    groups = 1 if "position_bias" in keywords else 2
    module = SimpleNamespace(num_key_value_groups=groups, training=True, is_causal=True)
    module.sinks = keywords.get("s_aux")
    k_v = (k, v) if groups == 2 else (k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))
    out = function(module, q, *k_v, mask, **{"scaling": 0.4} | keywords)[0]
    leaves = [x for x in (q, k, v, mask, *keywords.values()) if getattr(x, "requires_grad", False)]
    return out, *torch.autograd.grad(out, leaves, torch.randn(out.shape, dtype=out.dtype))


def assert_agrees(theirs, mask, **keywords):
    ours = AttentionFunction(theirs)
    assert_close(outcome(ours, mask, **keywords), outcome(theirs, mask, **keywords))


@pytest.mark.parametrize("case", MASKS)
def test_masks_as_booleans_and_as_terms(case, calls):
    assert_agrees(SDPA, MASKS[case])
    assert ("mask" in calls[0]) == (case in HOLES)
    for theirs, hidden in [(SDPA, -torch.inf), *itertools.product((SDPA, EAGER), (LOWEST, -1e9))]:
        assert_agrees(theirs, additive(MASKS[case], hidden))
    assert len(calls) == (6 if MASKS[case][:, :, -1].any(-1).all() else 1)


def test_any_reading_shows_what_the_mask_does():
    torch.manual_seed(0)
    for _ in range(300):
        queries, keys, past, window, *edges = torch.randint(1, 7, (8,)).tolist()
        starts = edges[0] // 2, edges[1] - 1
        visible = pattern(queries, keys, past - 2, window, starts, (edges[2] + 3, edges[3] + 1))
        visible ^= torch.rand(visible.shape) < 0.01
        q, v = torch.zeros(2, queries, 1, keys), torch.eye(keys)[None, :, None].repeat(2, 1, 1, 1)
        weights = opwright.attention(q, v, v, **_masks.read(visible).arguments(2, queries))
        assert_identical(weights.transpose(1, 2) > 0, visible)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masks_of_16_bits(dtype, calls, monkeypatch):
    monkeypatch.setattr(_amx, "_DTYPES", set())
    mask = additive(MASKS["left padding"], torch.finfo(dtype).min, dtype)
    got, want = (outcome(f, mask, dtype=dtype) for f in (AttentionFunction(EAGER), EAGER))
    assert max(map(relative_error, got, want)) < 2 * torch.finfo(dtype).eps
    assert calls[0]["causal"]
    assert calls[0]["bias"] is None


@each_function
@pytest.mark.parametrize("scale", [0, 1])
def test_a_mask_that_needs_a_gradient_gets_it(theirs, scale, calls):
    mask = additive(MASKS["left padding"]) + scale * torch.randn(2, 4, 7, 7)
    with torch.no_grad():
        _masks.read(mask.requires_grad_())
    assert_agrees(theirs, mask)
    assert len(calls) == 1


def test_a_mask_is_read_once_and_again_after_any_write():
    with torch.inference_mode():
        mask = MASKS["causal"].clone()
        assert _masks.read(mask) is _masks.read(mask)
        mask[1, :, :, :2] = False
        assert _masks.read(mask).start.tolist() == [0, 2]
    mask = MASKS["causal"].clone()
    assert_agrees(SDPA, mask)
    mask.numpy()[0, 0, 5, 1] = False
    assert_agrees(SDPA, mask)
    count = len(_masks._READINGS)
    del mask
    assert len(_masks._READINGS) == count - 1


@each_function
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (1, 5), (3, 9), (9, 3)])
@pytest.mark.parametrize("is_causal", [None, False])
def test_no_mask(theirs, queries, keys, is_causal, calls):
    assert_agrees(theirs, None, queries=queries, keys=keys, is_causal=is_causal)
    assert calls or queries > keys


# ---- Keywords ----


@pytest.mark.parametrize("case", ["window", "left padding", "packed"])
def test_softcap_sinks_and_position_bias(case, calls):
    mask = additive(MASKS[case])
    bias = torch.randn(1, 4, *mask.shape[2:], requires_grad=True)
    sinks = torch.randn(4, requires_grad=True)
    assert_agrees(modeling_gemma2.eager_attention_forward, mask, softcap=0.7)
    assert_agrees(modeling_gpt_oss.eager_attention_forward, mask, s_aux=sinks)
    assert len(calls) == 2
    for theirs, given in (modeling_t5.eager_attention_forward, mask), (SDPA, MASKS[case]):
        assert_agrees(theirs, given, position_bias=bias)
        assert_agrees(theirs, None, queries=7, keys=mask.shape[3], position_bias=bias + mask)
    assert len(calls) == 4


@pytest.mark.parametrize(
    "keywords",
    [
        {"dropout": 0.5},
        {"output_attentions": True},
        {"block_table": torch.zeros(2, 1)},
        {"softcap": 0.7},  # which these functions do not know
        {"s_aux": torch.ones(4)},
        {"scaling": 0.0},
        {"dtype": torch.float64},
        {"mask": MASKS["causal"]},
    ],
    ids=lambda keywords: "+".join(keywords),
)
def test_other_calls_run_the_models_function(keywords, calls):
    keywords = {"mask": None} | keywords
    got, want = (outcome(function, **keywords) for function in (AttentionFunction(EAGER), EAGER))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert not calls


def test_amx_takes_prompts_and_leaves_steps(calls, monkeypatch):
    monkeypatch.setattr(_amx, "_DTYPES", {torch.float32})
    for queries in (1, 9):
        assert_agrees(SDPA, None, queries=queries, keys=9)
    assert len(calls) == 1


# ---- Models ----


def pair(kind, name, **changes):
    ours, theirs = (tiny(kind, attn_implementation=name, **changes) for _ in range(2))
    summary = hf.accelerate(ours)
    assert any(note == "attention" for note in summary.replaced.values()), summary
    return ours, theirs


def padding(is_left=True):
    mask = (torch.arange(21) >= torch.tensor([[0], [6]])).long()
    return mask if is_left else mask.flip(1)


def gradients(model, **options):
    model.zero_grad()
    loss = model(tokens(), labels=tokens(), use_cache=False, **options).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def generated(model, **options):
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(tokens(), max_new_tokens=4, **options)


@each_implementation
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "bert", "t5", "bart"])
def test_padded_logits_and_gradients(kind, name, calls):
    ours, theirs = pair(kind, name)
    for mask in (None, padding(), padding(is_left=False)):
        calls.clear()
        assert_close(*(logits(model, attention_mask=mask) for model in (ours, theirs)))
        assert_close(*(gradients(model, attention_mask=mask) for model in (ours, theirs)))
        assert len(calls) >= 2 * 2


@each_implementation
@pytest.mark.parametrize("kind", ["gpt_neox", "bart"])
def test_generation_with_each_cache(kind, name, calls):
    models = pair(kind, name)
    static = {"cache_implementation": "static"}
    for options in (static, static | {"attention_mask": padding()}, {"num_beams": 2}, {}):
        got, want = (generated(model, **options) for model in models)
        assert_close(got.logits, want.logits)
    cache = getattr(got.past_key_values, "self_attention_cache", got.past_key_values)
    assert all(isinstance(layer, GrowingLayer) for layer in cache.layers)
    assert len(calls) >= 4 * 4 * 2


@pytest.mark.skipif(not hasattr(transformers, "DoryConfig"), reason="it has no Dory")
def test_a_model_that_demands_plain_cache_layers_keeps_them():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 200}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.DoryConfig(recurrent_kv_cache_mode="last_loop", **sizes, **heads)
    theirs = transformers.DoryForCausalLM(config).eval()
    ours = copy.deepcopy(theirs)
    assert "attention" in hf.accelerate(ours).replaced.values()
    assert_close(generated(ours).logits, generated(theirs).logits)


def test_a_vision_tower(calls):
    ours, theirs = (model.model.vision_tower for model in pair("llava", "sdpa"))
    image = torch.randn(2, 3, 8, 8)
    assert_close(ours(image).last_hidden_state, theirs(image).last_hidden_state)
    assert len(calls) == 1


def test_attention_weights_reach_whoever_reads_them(calls):
    ours, theirs = pair("gpt_neox", "eager")
    want = theirs(tokens(), output_attentions=True).attentions
    assert_close(ours(tokens(), output_attentions=True).attentions, want)
    ours.config.output_attentions = True
    assert_close(ours(tokens()).attentions, want)
    ours.config.output_attentions = False
    assert not calls

    seen, layer = [], ours.gpt_neox.layers[1].attention
    with layer.register_forward_hook(lambda module, args, output: seen.append(output[1])):
        ours(tokens())
    assert_close(seen, [want[1]])
    assert len(calls) == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(("name", "weights"), [("sdpa", False), ("eager", False), ("eager", True)])
def test_gradient_checkpointing(name, weights, is_reentrant, calls):
    ours, theirs = (model.train() for model in pair("llama", name, output_attentions=weights))
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_close(*(gradients(model, attention_mask=padding()) for model in (ours, theirs)))
    assert weights or len(calls) == 4


@each_implementation
def test_autocast(name, calls, monkeypatch):
    monkeypatch.setattr(_amx, "_DTYPES", set())
    with torch.autocast("cpu"):
        got, want = (gradients(model, attention_mask=padding())[1] for model in pair("llama", name))
    assert max(relative_error(got[key], want[key]) for key in want) < 0.05
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_second_and_forward_derivatives(kind, calls):
    def penalty_gradients(model):
        loss = model(tokens(), attention_mask=padding(), labels=tokens()).loss
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), list(model.parameters()))

    def other_derivatives(model):
        def run(x):
            return getattr(model, "encoder", model)(inputs_embeds=x)[0].sin().sum()

        x = model.get_input_embeddings()(tokens()).detach()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, torch.func.grad(run)(x)

    models = pair(kind, "eager")
    assert max(map(relative_error, *map(penalty_gradients, models))) < 1e-4
    assert calls
    assert max(map(relative_error, *map(other_derivatives, models))) < 1e-4


@each_implementation
def test_compiled_code_follows_its_mask(name):
    ours, theirs = pair("llama", name, num_hidden_layers=1)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for mask in (padding(), padding(is_left=False)):
        assert_close(*(logits(model, attention_mask=mask) for model in (compiled, theirs)))
    assert all(("opwright.attention" in code) == (name == "sdpa") for code in graphs)


def test_exported_and_traced_code_follows_its_mask():
    ours, theirs = pair("llama", "sdpa", num_hidden_layers=1, use_cache=False)
    sample = {"input_ids": tokens(), "attention_mask": padding()}
    exported = torch.export.export(ours, (), sample).module()
    sample["attention_mask"] = padding(is_left=False)
    assert_close(exported(**sample).logits, theirs(**sample).logits)

    q, function = torch.randn(2, 2, 7, 8), AttentionFunction(SDPA)
    traced = make_fx(lambda q, mask: function(None, q, q, q, mask)[0])(q, MASKS["causal"])
    assert_close(traced(q, MASKS["packed"]), SDPA(None, q, q, q, MASKS["packed"])[0])


def test_one_model_changes_and_can_be_copied_switched_and_restored(calls, monkeypatch):
    ours, theirs = pair("gpt_neox", "sdpa")
    want = logits(theirs)
    assert not calls
    assert ours.config.to_dict() == theirs.config.to_dict()
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        twin.set_attn_implementation("eager")
        assert_close(logits(twin), want)
    assert len(calls) == 4

    def doubled(*args, **keywords):
        return 2 * SDPA(*args, **keywords)[0], None

    for module in ours.modules():
        if isinstance(module, torch.nn.LayerNorm):  # ours rounds in another way
            hf.restore(module)
    with monkeypatch.context() as patch:
        patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", doubled)
        assert_identical(logits(ours), logits(theirs))
    hf.restore(ours)
    assert_identical(logits(ours), want)
    assert len(calls) == 4


@pytest.mark.parametrize("patched", ["apply_rotary_pos_emb", "forward"])
def test_a_later_patch_of_transformers_takes_effect(patched, monkeypatch):
    ours, theirs = pair("llama", "sdpa")
    if patched == "forward":
        monkeypatch.setattr(
            modeling_llama.LlamaAttention,
            patched,
            lambda _, hidden_states, **__: (hidden_states, 0),
        )
    else:
        monkeypatch.setattr(modeling_llama, patched, lambda q, k, *_: (q, k))
    assert_close(gradients(ours), gradients(theirs))


@pytest.mark.parametrize(
    "change",
    [lambda module, q: q.clamp(-500, 500), lambda module, q: q * getattr(module, "temperature", 1)],
    ids=["a clamp", "an attribute"],
)
def test_an_eager_function_that_does_more_is_left_alone(change, monkeypatch):
    def eager(module, query, *args, **keywords):
        return EAGER(module, change(module, query), *args, **keywords)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager)
    model = tiny("llama", attn_implementation="eager")
    assert "not one that we know" in hf.accelerate(model).left["model.layers.0.self_attn"]
    assert not any(isinstance(module, Attention) for module in model.modules())


def test_only_the_queries_may_train(calls):
    """As with an adapter on their projection."""
    models = pair("llama", "eager")
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("q_proj" in name)
    assert_close(*(gradients(model, attention_mask=padding()) for model in models))
    assert len(calls) == 2


def test_a_quantized_model_keeps_our_attention(calls):
    model = tiny("llama")
    want = gradients(model)[0]
    summary = hf.accelerate(model, "w8a8", calibration=tokens())
    assert summary.replaced["model.layers.0.self_attn"] == "attention"
    assert "smoothed" in summary.replaced["model.layers.0.self_attn.q_proj"]
    calls.clear()
    assert relative_error(gradients(model)[0], want) < 0.01
    assert len(calls) == 2
