"""quantize="w4a8": its recipe, its options and its calibration."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import opwright as opw
from hf_models import logits, relative_error, tiny, tokens
from hf_quantizing import SameChoices, small
from opwright import hf
from opwright.nn import GroupEmbedding, GroupLinear
from support import assert_identical

WIDE = {"hidden_size": 128, "intermediate_size": 256}


def formats(summary):
    """Of the quantized modules, by name."""
    notes = ((name, note.partition(", ")[2]) for name, note in summary.replaced.items())
    return {name: note for name, note in notes if note.startswith("int")}


def with_8_bits(summary):
    return {name for name, note in formats(summary).items() if note.startswith("int8")}


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert torch.equal(got[name], tensor), name


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "bamba", "nemotron_h", "qwen3_moe", "gpt_oss", "bert", "t5"]
)
def test_it_stays_close_and_reopens(kind, tmp_path):
    model, same_choices = tiny(kind), SameChoices()
    with same_choices:
        want = logits(model)
    summary = hf.accelerate(model, "w4a8", group_size=16)
    with same_choices:
        assert 0 < relative_error(logits(model), want) < 0.2
    assert sum("int4 in groups of 16" in note for note in formats(summary).values()) >= 4
    assert summary.bytes_after < summary.bytes_before * 0.75
    model.save_pretrained(tmp_path)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mixtral"])
def test_transformers_opens_the_same_model(kind, tmp_path):
    pytest.importorskip("compressed_tensors", minversion="0.21")
    pytest.importorskip("transformers", minversion="5.27")
    model, same_choices = tiny(kind, hidden_size=128, intermediate_size=96), SameChoices()
    hf.accelerate(model, "w4a8")
    model.save_pretrained(tmp_path)
    for module in model.modules():
        module.activations = "float"
    with same_choices:
        want = logits(model)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with same_choices:
        assert relative_error(logits(opened), want) < 1e-4


# ---- The recipe ----


def test_the_head_narrow_layers_and_the_last_mlp_get_8_bits():
    sizes = {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 96}
    want = {"lm_head", "model.embed_tokens"}
    want |= {f"model.layers.{i}.self_attn.{kv}_proj" for i in range(16) for kv in "kv"}
    want |= {f"model.layers.15.mlp.{part}_proj" for part in ("gate", "up", "down")}
    assert with_8_bits(hf.accelerate(tiny("llama", **sizes), "w4a8")) == want

    by_parts = tiny("llama", **sizes)
    hf.accelerate(by_parts, "w4a8", skip=["self_attn", "15"])
    assert with_8_bits(hf.accelerate(by_parts, "w4a8")) == want


def test_only_the_experts_that_a_token_takes_make_other_layers_narrow():
    model = tiny("mixtral", num_local_experts=32, num_key_value_heads=4, intermediate_size=32)
    values = {f"model.layers.{i}.self_attn.v_proj" for i in range(2)}
    assert with_8_bits(hf.accelerate(model, "w4a8")) == {"lm_head", "model.embed_tokens", *values}


@pytest.mark.parametrize(("kind", "are_alike"), [("mixtral", True), ("granitemoe", False)])
def test_experts_that_transformers_reads_are_symmetric_and_alike(kind, are_alike):
    model = tiny(kind, num_hidden_layers=16)
    notes = formats(hf.accelerate(model, "w4a8"))
    assert len({note for name, note in notes.items() if "experts" in name}) == 2 - are_alike
    assert any(key.endswith("experts.down_proj_zero") for key in model.state_dict()) != are_alike


@pytest.mark.parametrize(
    ("group_size", "inputs", "want"),
    [
        (None, 256, "int4 in groups of 64"),
        (128, 256, "int4 in groups of 128"),
        (128, 192, "int4 in groups of 64"),
        (48, 96, "int4 in groups of 48"),
        (128, 50, "int4 per channel"),
        (32, 50, "int8 per channel"),
    ],
)
def test_the_group_size_divides_the_inputs(group_size, inputs, want):
    model = torch.nn.Sequential(torch.nn.Linear(inputs, 8))
    assert formats(hf.accelerate(model, "w4a8", group_size=group_size)) == {"0": want}


@pytest.mark.parametrize(("group_size", "want"), [(None, [32, 64]), (64, [64, 64])])
def test_attention_has_smaller_groups_unless_a_size_is_given(group_size, want):
    notes = formats(hf.accelerate(tiny("llama", **WIDE), "w4a8", group_size=group_size))
    got = [notes[f"model.layers.0.{name}"] for name in ("self_attn.q_proj", "mlp.up_proj")]
    assert got == [f"int4 in groups of {size}" for size in want]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_scales_have_the_models_dtype(dtype):
    model = tiny("llama").to(dtype)
    want = logits(model)
    hf.accelerate(model, "w4a8", group_size=16)
    scales = {t.dtype for key, t in model.state_dict().items() if key.endswith("_scale")}
    assert scales == {dtype}
    assert logits(model).dtype == dtype
    assert relative_error(logits(model), want) < 0.2


# ---- Heads and embeddings ----


@pytest.mark.parametrize(
    ("is_tied", "options", "want"),
    [
        (True, {}, "shared"),
        (False, {}, "head embedding"),
        (True, {"quantize_head": False}, ""),
        (False, {"quantize_head": False}, ""),
        (True, {"skip": "lm_head"}, ""),
        (False, {"skip": "lm_head"}, "embedding"),
        (True, {"skip": "embed_tokens"}, "head"),
    ],
)
def test_the_head_and_the_embeddings(is_tied, options, want):
    model = tiny("llama", tie_word_embeddings=is_tied)
    summary = hf.accelerate(model, "w4a8", **options)
    head, table = model.lm_head, model.model.embed_tokens
    assert isinstance(head, GroupLinear) == ("head" in want or want == "shared")
    assert isinstance(table, GroupEmbedding) == ("embedding" in want or want == "shared")
    assert (want == "shared") == (isinstance(head, GroupLinear) and not list(head.buffers()))
    assert ("model.embed_tokens" in summary.left) != isinstance(table, GroupEmbedding)
    model.tie_weights()
    assert model.generate(tokens(), max_new_tokens=2).shape == (2, 23)


def test_a_head_that_follows_float_embeddings_keeps_its_format():
    model = tiny("llama", **WIDE)
    hf.accelerate(model, "w4a8", skip="embed_tokens")
    keys = model.state_dict().keys()
    with torch.no_grad():
        model.model.embed_tokens.weight.neg_()
    assert model.state_dict().keys() == keys
    assert relative_error(model.lm_head.weight, model.model.embed_tokens.weight) < 0.01


def test_a_cast_rounds_the_scale_of_embeddings_as_in_the_float_model():
    model, floats = (tiny("gemma", hidden_size=96) for _ in range(2))
    hf.accelerate(model, "w4a8")
    got, want = (m.bfloat16().model.embed_tokens.embed_scale for m in (model, floats))
    assert got == float(want) != 96**0.5


def test_embeddings_with_a_hook_stay_float():
    model = tiny("llama")
    model.enable_input_require_grads()
    assert "hooks" in hf.accelerate(model, "w4a8").left["model.embed_tokens"]


def test_an_encoders_embeddings_get_8_bits_and_other_heads_only_on_request():
    summary = hf.accelerate(small("BertForSequenceClassification"), "w4a8")
    assert "bert.embeddings.word_embeddings" in with_8_bits(summary)
    assert "classifier" in summary.left
    assert "only a decoder's" in hf.accelerate(tiny("bart"), "w4a8").left["lm_head"]
    assert "lm_head" in with_8_bits(hf.accelerate(tiny("bart"), "w4a8", quantize_head=True))


@pytest.mark.parametrize(("kind", "offset"), [("llama", 0), ("gemma", 1)])
def test_the_last_norm_tells_which_channels_of_the_head_matter(kind, offset):
    model = tiny(kind, **WIDE)
    model.model.norm.weight.data[:] = 0.01 - offset
    model.model.norm.weight.data[::64] = 1 - offset
    want = model.lm_head.weight.detach().clone()
    assert formats(hf.accelerate(model, "w4a8"))["lm_head"] == "int8 in groups of 16"
    assert formats(hf.accelerate(tiny("llama", **WIDE), "w4a8"))["lm_head"].endswith("of 64")
    errors = (model.lm_head.weight - want).square().mean(0)
    assert (errors[::64] < errors.median() / 2).all()


# ---- Calibration ----


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "model.layers.1.mlp.up_proj"),
        ("gpt2", "transformer.h.1.attn.c_attn"),
        ("mixtral", "model.layers.1.mlp.experts"),
        ("gpt_oss", "model.layers.1.mlp.experts"),
    ],
)
def test_calibration_lowers_a_layers_error_on_other_tokens(kind, name):
    original, calls = tiny(kind, **WIDE), []
    for key, weight in original.named_parameters():
        if "norm" in key or "ln_" in key:
            weight.data[torch.arange(128) % 64 != 0] /= 32
    with original.get_submodule(name).register_forward_hook(lambda _, *call: calls.append(call)):
        logits(original)
    [(inputs, want)], errors = calls, []
    for calibration in None, tokens(4, 50):
        summary = hf.accelerate(model := copy.deepcopy(original), "w4a8", calibration=calibration)
        errors.append(relative_error(model.get_submodule(name)(*inputs), want))
    assert errors[1] < 0.9 * errors[0]
    assert summary.calibration.startswith("200 tokens; measured the inputs of")


def test_each_expert_is_weighed_by_its_own_inputs(monkeypatch):
    model, seen, given = tiny("mixtral", num_hidden_layers=1, num_local_experts=8), [], []
    experts, quantize = model.model.layers[0].mlp.experts, opw.quantize_groups
    gate_up = experts.gate_up_proj.detach().clone()
    experts.register_forward_pre_hook(lambda _, args: seen.append(args))

    def note(weight, importance, **options):
        given.append(importance)
        return quantize(weight, importance=importance, **options)

    monkeypatch.setattr(opw, "quantize_groups", note)
    monkeypatch.setattr("opwright.hf.quantize._importance._PRIOR_TOKENS", 0)
    options = {"skip": "self_attn", "quantize_head": False, "calibration": tokens(1, 3)}
    summary = hf.accelerate(model, "w4a8", **options)
    x, index, _ = seen[0]
    assert f"no token reached {8 - len(index.unique())} of the experts" in summary.calibration
    for expert in range(8):
        rows = x[(index == expert).any(1)]
        gate, up = (rows @ gate_up[expert].T).chunk(2, 1)
        for got, inputs in zip(given[expert::8], (rows, gate * gate.sigmoid() * up), strict=True):
            sums = inputs.square().sum(0)
            torch.testing.assert_close(got, (sums / sums.max()).nan_to_num(1))


# ---- Memory, refusals and interruptions ----


@pytest.mark.parametrize("calibration", [None, tokens()])
def test_each_float_weight_is_freed_before_the_next(calibration, monkeypatch):
    model, alive, quantize = tiny("llama"), [], opw.quantize_groups
    storages = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.ndim == 2]

    def count(weight, **options):
        alive.append(sum(storage() is not None for storage in storages))
        return quantize(weight, **options)

    monkeypatch.setattr(opw, "quantize_groups", count)
    gc.disable()
    try:
        hf.accelerate(model, "w4a8", calibration=calibration)
    finally:
        gc.enable()
    assert alive == list(range(len(storages), 0, -1))


@pytest.mark.parametrize("calls", [0, 1, 8])  # the last is in the middle of the experts
def test_an_interrupted_call_leaves_a_model_that_saves_and_can_be_finished(calls, tmp_path):
    model, whole = (tiny("mixtral", tie_word_embeddings=True) for _ in range(2))
    quantize = iter([opw.quantize_groups] * calls)

    def interrupt(weight, **options):
        for function in quantize:
            return function(weight, **options)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opw, "quantize_groups", interrupt)
        with pytest.raises(KeyboardInterrupt):
            hf.accelerate(model, "w4a8")
    model.save_pretrained(tmp_path)
    opened = (hf.load if calls else type(model).from_pretrained)(tmp_path)
    assert relative_error(logits(opened), logits(model)) < 1e-2
    hf.accelerate(model, "w4a8")
    hf.accelerate(whole, "w4a8")
    assert_same_state(model.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"group_size": 24}, ValueError, "positive multiple of 16"),
        ({"group_size": 0}, ValueError, "positive multiple of 16"),
        ({"group_size": -16}, ValueError, "positive multiple of 16"),
        ({"group_size": 32.0}, TypeError, "an integer, got 32.0"),
        ({"quantize": "w8a8", "group_size": 32}, ValueError, 'needs quantize="w4a8"'),
        ({"quantize": None, "group_size": 32}, ValueError, 'needs quantize="w4a8"'),
        ({"smoothing": 0.8}, ValueError, "does not smooth"),
        ({"calibration": torch.tensor([[1, 999]])}, IndexError, "out of range"),
        ({}, ValueError, "`model.embed_tokens` hold NaN"),
    ],
)
def test_a_refused_call_changes_nothing(options, error, words):
    model = tiny("mixtral")
    if "NaN" in words:
        model.model.embed_tokens.weight.data[1, 0] = torch.inf
    before, classes = copy.deepcopy(model.state_dict()), list(map(type, model.modules()))
    with pytest.raises(error, match=words):
        hf.accelerate(model, **{"quantize": "w4a8"} | options)
    assert list(map(type, model.modules())) == classes
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert_same_state(model.state_dict(), before)


def test_int8_weights_are_not_passed_off_as_4_bits():
    model = tiny("llama")
    hf.accelerate(model, "w8a8")
    with pytest.raises(ValueError, match="W8A8 already"):
        hf.accelerate(model, "w4a8")


def test_a_layer_refuses_nan():
    layer = torch.nn.Linear(32, 4)
    layer.weight.data[2, 7] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        GroupLinear.from_float(layer)
