"""quantize="w8a8"."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import opwright as opw
from hf_models import logits, relative_error, tiny, tokens
from hf_quantizing import FAMILIES, small, worst_token_error
from opwright import hf
from support import assert_identical

# Text that stays the same as our docs change: Python's own page on its execution model.
_PROSE = topics["execmodel"]


def quantized(summary):
    return {name for name, note in summary.replaced.items() if "W8A8" in note}


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_stays_close_and_generates(kind):
    model = tiny(kind)
    config = model.config
    assert 0 < worst_token_error(model, quantize_head=False) < 0.05
    assert len(quantized(hf.accelerate(model))) >= 4
    assert model.generate(tokens(), max_new_tokens=3).shape == (2, 24)
    assert_identical(logits(copy.deepcopy(model)), logits(model))
    assert not hasattr(config, "quantization_config")
    scales = {
        name: value
        for name, value in model.state_dict().items()
        if name.endswith(("weight_scale", "proj_scale"))
    }
    narrow = model.bfloat16().state_dict()
    assert all(torch.equal(narrow[name], scale) for name, scale in scales.items())
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("calibration", [None, tokens()])
def test_each_float_weight_is_freed_before_the_next_but_one(calibration, monkeypatch):
    model, alive = tiny("llama"), []
    storages = [
        weakref.ref(p.untyped_storage()) for n, p in model.named_parameters() if "proj" in n
    ]
    quantize = opw.quantize_per_token

    def count(weight):
        alive.append(sum(storage() is not None for storage in storages))
        return quantize(weight)

    monkeypatch.setattr(opw, "quantize_per_token", count)
    gc.disable()
    try:
        hf.accelerate(model, "w8a8", quantize_head=False, calibration=calibration)
    finally:
        gc.enable()
    assert alive == list(range(14, 0, -1))


def test_the_skip_list():
    def left(skip):
        return set(hf.accelerate(tiny("llama"), "w8a8", skip=skip, quantize_head=False).left) - {
            "lm_head"
        }

    downs = {f"model.layers.{i}.mlp.down_proj" for i in range(2)}
    assert left(None) == left([]) == left("lm_head") == set()
    assert left(["down_proj"]) == left(["re:.*down"]) == left(["*.mlp.d*"]) == downs
    assert len(left(["LlamaMLP"])) == 6
    assert len(left(["layers.1"])) == 7
    classifier = transformers.LlamaForSequenceClassification(tiny("llama").config)
    assert set(hf.accelerate(classifier, "w8a8").left) == {"score"}


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_never_quantizes_more_than_told(kind):
    def run(**options):
        model = copy.deepcopy(original)
        summary = hf.accelerate(model, "w8a8", **options)
        assert not summary.replaced.keys() & summary.left.keys()
        weights = (name for name, t in model.state_dict().items() if t.dtype == torch.int8)
        return {name.rpartition(".")[0] for name in weights}

    original = tiny(kind)
    default = run()
    assert not [name for name in default if "router" in name or name.endswith("gate")]
    assert run(skip=[]) == default
    assert run(quantize_head=False) == default - {"lm_head"}
    last = min(default - {"lm_head"}).rpartition(".")[2]
    assert run(skip=[last]) == {name for name in default if not name.endswith(f".{last}")}


def test_a_shared_module_is_skipped_by_any_of_its_names():
    model = tiny("llama")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    hf.accelerate(model, "w8a8", skip=["layers.1"])
    assert model.model.layers[0].mlp.up_proj.weight.is_floating_point()


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}


@pytest.mark.parametrize(
    ("architecture", "settings", "floats"),
    [
        ("Qwen2MoeForCausalLM", _SHARED, {"shared_expert_gate"}),
        ("Qwen3_5ForCausalLM", {}, {"in_proj_a", "in_proj_b"}),
        ("HunYuanMoEV1ForCausalLM", _EXPERTS | {"head_dim": 8}, {"gate.wg"}),
        ("DogeForCausalLM", {"is_moe": True, "num_experts": 16}, {"router_gate"}),
        ("xLSTMForCausalLM", {"num_heads": 2, "hidden_size": 128}, {"gate_preact"}),
        ("GPT2DoubleHeadsModel", {}, {"multiple_choice_head.summary"}),
        ("BertForPreTraining", {}, {"transform.dense", "cls.seq_relationship"}),
        ("RobertaForSequenceClassification", {}, {"classifier.dense", "classifier.out_proj"}),
        ("DistilBertForSequenceClassification", {}, {"pre_classifier", "classifier"}),
        ("BertForQuestionAnswering", {}, {"qa_outputs"}),
        ("LlamaForSequenceClassification", {}, {"score"}),
    ],
)
def test_routers_gates_and_classifiers_stay_float(architecture, settings, floats):
    if not hasattr(transformers, architecture):
        pytest.skip(f"this version of transformers has no {architecture}")
    model = small(architecture, **settings)
    hf.accelerate(model, "w8a8", skip=[], quantize_head=False)
    linear = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    names = [name for name, layer in linear.items() if layer is not model.get_output_embeddings()]
    assert not [name for name in names if not name.endswith(tuple(floats))]
    assert all(any(name.endswith(end) for name in names) for end in floats)


def test_a_users_module_keeps_its_classifier_and_a_model_that_routes_is_quantized():
    model = torch.nn.ModuleDict({"router": tiny("llama").model, "head": torch.nn.Linear(32, 3)})
    summary = hf.accelerate(model, "w8a8")
    assert summary.left.keys() == {"head"}
    assert len(quantized(summary)) == 14


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_head_is_int8_by_default_unless_that_costs_accuracy(dtype):
    assert "lm_head" in quantized(hf.accelerate(tiny("qwen2").to(dtype), "w8a8"))
    # As in GPT-2: a huge channel that adds the same to every logit, until it is rounded.
    model = tiny("gpt2", tie_word_embeddings=False).to(dtype)
    model.transformer.ln_f.bias.data[0], model.lm_head.weight.data[:, 0] = 2000, 2**-7
    assert "it would add" in hf.accelerate(model, "w8a8").left["lm_head"]
    assert not isinstance(model.lm_head, opw.nn.QuantLinear)


def test_trying_the_head_leaves_no_trace():
    model, calls = tiny("llama").train(), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    assert "lm_head" in quantized(hf.accelerate(model, "w8a8"))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert not calls
    logits(model)
    assert calls == [1]


def test_a_wish_for_the_head_that_cannot_be_met_is_refused():
    with pytest.raises(ValueError, match="no linear layer as its language-model head"):
        hf.accelerate(tiny("llama").model, "w8a8", quantize_head=True)
    with pytest.raises(ValueError, match="`lm_head` stays float: the model reads its weight"):
        hf.accelerate(tiny("mamba2"), "w8a8", quantize_head=True)
    model = tiny("llama")
    for _ in range(2):
        hf.accelerate(model, "w8a8", quantize_head=True)
    with pytest.raises(ValueError, match="quantized already"):
        hf.accelerate(model, "w8a8", quantize_head=False)


@pytest.mark.parametrize(
    "architecture",
    ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM", "BartForConditionalGeneration"],
)
def test_a_tied_head_leaves_the_embeddings_float(architecture):
    model = small(architecture, tie_word_embeddings=True)
    embeddings, floats = model.get_input_embeddings().weight.clone(), logits(model)
    hf.accelerate(model, "w8a8", quantize_head=True)
    model, want = pickle.loads(pickle.dumps(model)), logits(model)
    assert 0 < relative_error(want, floats) < 0.05
    model.tie_weights()
    model.resize_token_embeddings(96)
    for sizes in ((100,), (90,), (None, 64)):
        with pytest.raises(ValueError, match="quantize_head=False"):
            model.resize_token_embeddings(*sizes)
    assert model.get_output_embeddings().weight.dtype == torch.int8
    assert_identical(model.get_input_embeddings().weight.data, embeddings.data)
    assert_identical(logits(model), want)
    if model.can_generate():
        assert model.generate(tokens(), max_new_tokens=2).max() < 96


@pytest.mark.parametrize("copied", [False, True])
def test_a_tied_int8_head_follows_the_embeddings(copied):
    model, floats = tiny("llama"), tiny("llama")
    hf.accelerate(model, "w8a8")
    new = floats.model.embed_tokens.weight.detach().flip(0)
    changes = (
        lambda m: m.get_input_embeddings().weight.detach().copy_(new),
        lambda m: m.load_state_dict({"model.embed_tokens.weight": new.roll(1, 0)}, strict=False),
    )
    for change in changes:
        change(model), change(floats)
        model = pickle.loads(pickle.dumps(model)) if copied else model
        codes, _ = opw.quantize_per_token(floats.lm_head.weight.detach())
        assert_identical(copy.deepcopy(model).state_dict()["lm_head.weight"].clone(), codes)
        assert relative_error(logits(model), logits(floats)) < 0.05


def test_training_freezes_a_tied_int8_head_and_its_state_loads_as_it_is():
    model, other = tiny("llama").train(), tiny("llama")
    hf.accelerate(model, "w8a8"), hf.accelerate(other, "w8a8")
    codes = model.lm_head.weight.clone()
    model(tokens(), labels=tokens()).loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    other.load_state_dict(model.eval().state_dict())
    assert_identical(logits(other), logits(model))
    assert_identical(other.lm_head.weight.clone(), codes)


def test_what_an_int8_head_could_not_follow_is_refused():
    model = tiny("llama")
    hf.accelerate(model, "w8a8")
    want, wrapper = logits(model), torch.nn.ModuleDict({"modules_to_save": torch.nn.ModuleDict()})
    for change in (
        lambda: model.model.resize_token_embeddings(100, mean_resizing=False),
        lambda: model.set_input_embeddings(torch.nn.Embedding(96, 32)),
        lambda: setattr(model, "lm_head", wrapper),  # as PEFT does
    ):
        with pytest.raises(ValueError, match="quantize_head=False"):
            change()
    assert model.config.vocab_size == 96
    assert_identical(logits(model), want)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_state_dict_loads_whichever_layers_stayed_float(kind):
    more, fewer = tiny(kind), tiny(kind)
    hf.accelerate(more, "w8a8", quantize_head=True)
    hf.accelerate(fewer, "w8a8", quantize_head=False, skip="mlp")
    for tensor in fewer.parameters():
        tensor.detach().zero_()
    fewer.load_state_dict(more.state_dict())
    assert relative_error(logits(fewer), logits(more)) < 0.03

    float_head = tiny(kind)
    float_head.lm_head.weight.detach().neg_()
    hf.accelerate(float_head, "w8a8", quantize_head=False)
    more.load_state_dict(float_head.state_dict())
    assert relative_error(logits(more), logits(float_head)) < 0.03


def test_calibration_leaves_skipped_and_adapted_weights_alone():
    model = tiny("llama")
    first, second = (layer.self_attn for layer in model.model.layers)
    for layer in model.model.layers:
        layer.input_layernorm.weight.data[:4] *= 64
        layer.post_attention_layernorm.weight.data[:4] *= 64
    second.v_proj = torch.nn.Sequential(OrderedDict(base_layer=second.v_proj))
    kept = first.q_proj.weight, second.v_proj.base_layer.weight
    before = [weight.clone() for weight in kept]
    summary = hf.accelerate(model, "w8a8", skip=iter(["0.self_attn.q_proj"]), calibration=tokens())
    assert all(map(torch.equal, kept, before))
    assert "2 norms not rescaled: a weight that would change is skipped" in summary.calibration
    assert "smoothed" in summary.replaced["model.layers.0.mlp.up_proj"]


def test_a_float_head_is_resized():
    model = tiny("llama")
    hf.accelerate(model, "w8a8", quantize_head=False)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert logits(model).shape[-1] == 100


def test_the_summary_gives_the_sizes_and_lists_a_module_once():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
    summary = hf.accelerate(model, "w8a8", skip=["1"])
    assert summary.bytes_before == 2 * 4 * 512**2
    assert summary.bytes_after == 4 * 512**2 + 4 * 512 + opw.packed_size(512, 512)
    assert (summary.replaced.keys(), summary.left.keys()) == ({"0"}, {"1"})
    assert str(summary).endswith("Size: 2.10 MB before, 1.31 MB after")


def test_a_summary_pickled_without_the_newer_fields_prints():
    summary = object.__new__(hf.Summary)
    vars(summary).update(replaced={"a": "PReLU"}, left={})
    assert str(pickle.loads(pickle.dumps(summary))) == "Replaced:\n    1 x a  PReLU"


def test_layers_that_the_model_reads_stay_float():
    summary = hf.accelerate(tiny("mamba2"), "w8a8")
    assert summary.left == {"lm_head": "not quantized: the model reads its weight directly"}
    encoder = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert not hf.accelerate(encoder, "w8a8").replaced


def test_adapters_train_around_it_and_restore_says_what_stays():
    model = tiny("gpt2")
    hf.accelerate(model, "w8a8", quantize_head=False)
    model.train()(tokens(), labels=tokens()).loss.backward()
    assert model.transformer.wpe.weight.grad.abs().sum() > 0
    with pytest.warns(UserWarning, match="8 layers stay quantized"):
        summary = hf.restore(model)
    assert "quantized weights cannot be undone" in str(summary)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "nemotron_h"])
def test_gradients_pass_straight_through_int8_experts(kind):
    def gradients(experts):
        torch.manual_seed(0)
        x, weights = torch.randn(9, 32, requires_grad=True), torch.rand(9, 2, requires_grad=True)
        out = experts(x, torch.rand(9, 4).topk(2).indices, weights)
        biases = [p for name, p in experts.named_parameters() if name.endswith("bias")]
        return torch.autograd.grad(out, [x, weights, *biases], torch.randn_like(out))

    model = tiny(kind)
    name = next(name for name, _ in model.named_modules() if name.endswith(".experts"))
    ours, theirs = model.get_submodule(name), tiny(kind).get_submodule(name)
    hf.accelerate(model, "w8a8")
    for key, scale in ours.named_buffers():
        getattr(theirs, key.removesuffix("_scale")).data = (
            getattr(ours, key.removesuffix("_scale")) * scale
        )
    torch.testing.assert_close(gradients(ours), gradients(theirs))
    model.bfloat16().train()(tokens(), labels=tokens()).loss.backward()
    assert model.get_input_embeddings().weight.grad.abs().sum() > 0


def test_layers_in_an_adapter_stay_float():
    model = tiny("llama")
    attention, name = model.model.layers[0].self_attn, "model.layers.0.self_attn.q_proj"
    attention.q_proj = torch.nn.ModuleDict(
        {"base_layer": attention.q_proj, "lora_A": torch.nn.Linear(32, 2)}
    )
    summary = hf.accelerate(model, "w8a8", quantize_head=False)
    assert summary.left.keys() == {"lm_head", f"{name}.base_layer", f"{name}.lora_A"}
    assert name in model.config.quantization_config["ignore"]


def test_it_leaves_no_inference_tensors():
    model = tiny("mixtral")
    with torch.inference_mode():
        hf.accelerate(model, "w8a8", calibration=tokens())
    assert not any(t.is_inference() for t in (*model.parameters(), *model.buffers()))


def test_a_partly_quantized_model_is_saved_as_such(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    interrupted, by_parts = tiny("llama"), tiny("llama")
    hf.accelerate(by_parts.model.layers[0], "w8a8")
    hf.accelerate(by_parts)
    with monkeypatch.context() as patch:
        patch.setattr("opwright.hf.quantize._memory.trim_heap", interrupt)
        with pytest.raises(KeyboardInterrupt):
            hf.accelerate(interrupted, "w8a8")
    for index, model in enumerate((interrupted, by_parts)):
        model.save_pretrained(tmp_path / str(index))
        assert relative_error(logits(hf.load(tmp_path / str(index))), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"quantize": "w4a16"}, ValueError, 'must be None or "w8a8"'),
        ({"quantize": None, "skip": ["lm_head"]}, ValueError, "need quantize"),
        (
            {"skip": ["lm_haed"]},
            ValueError,
            "'lm_haed', which matches no module; perhaps 'lm_head'",
        ),
        ({"skip": ["self_attn.qproj"]}, ValueError, "perhaps 'self_attn.q_proj'"),
        ({"skip": ["model.layer.*.mlp"]}, ValueError, r"perhaps 'model.layers.\*.mlp'"),
        ({"skip": ["re:lm_haed"]}, ValueError, "which matches no module$"),
        ({"skip": ["zzz"]}, ValueError, "'zzz', which matches no module$"),
        ({"quantize": None, "quantize_head": True}, ValueError, "need quantize"),
        ({"quantize_head": "no"}, TypeError, "True, False or None"),
        ({"quantize_head": True, "skip": ["lm_head"]}, ValueError, "float: it is on the skip list"),
        ({"skip": ["re:("]}, ValueError, "bad pattern"),
        ({"calibration": "text"}, ValueError, "pass `tokenizer`"),
        ({"calibration": []}, ValueError, "is empty"),
        ({"calibration": [1, 2]}, TypeError, "got int"),
        ({"calibration": {"input_ids": [1, 2]}}, TypeError, "return_tensors"),
        ({"calibration": torch.ones(2, 3)}, ValueError, "token ids"),
        ({"calibration": torch.tensor([[1, 999]])}, IndexError, "out of range"),
        ({"calibration": tokens(), "smoothing": 2}, ValueError, "from 0 to 1"),
        ({"skip": ["lm_head"]}, ValueError, "`model.layers.1.mlp.experts` hold NaN"),
    ],
)
def test_a_refused_call_changes_nothing(options, error, words):
    model = tiny("mixtral")
    if "NaN" in words:
        model.model.layers[1].mlp.experts.down_proj.data[3, 2, 1] = torch.nan
    classes, state = [type(m) for m in model.modules()], copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=words):
        hf.accelerate(model, **{"quantize": "w8a8"} | options)
    assert [type(module) for module in model.modules()] == classes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_keeps_its_predictions_and_perplexity(download, name):
    folder = download(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(_PROSE).input_ids[:1024])
    ids = ids.view(2, -1)
    before = logits(model, ids).log_softmax(-1)
    hf.accelerate(model, quantize="w8a8")
    change = before - logits(model, ids).log_softmax(-1)
    assert (before.exp() * change).sum(-1).mean() < 0.012
    assert change[:, :-1].gather(2, ids[:, 1:, None]).mean().exp() < 1.015
