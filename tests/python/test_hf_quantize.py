"""quantize="w8a8"."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import opwright as opw
from hf_models import COMPRESSOR, DENSE, MAMBA, MOE, logits, relative_error, tiny, tokens
from opwright import hf
from support import ROOT, assert_identical


def quantized(summary):
    return {name for name, note in summary.replaced.items() if "W8A8" in note}


@pytest.mark.parametrize("kind", [*DENSE, *MAMBA, *MOE, *COMPRESSOR])
def test_it_stays_close_and_generates(kind):
    model = tiny(kind)
    want, config = logits(model), model.config
    assert len(quantized(hf.accelerate(model, "w8a8"))) >= 4
    # A router may choose otherwise for a few tokens.
    errors = (logits(model) - want).norm(dim=-1) / want.norm(dim=-1)
    assert 0 < errors.median() < 0.05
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


def test_each_float_weight_is_freed_before_the_next_but_one(monkeypatch):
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
        hf.accelerate(model, "w8a8")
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


def test_a_tied_head_leaves_the_embeddings_float():
    model = tiny("llama")
    embeddings, want = model.model.embed_tokens.weight.clone(), logits(model)
    assert "lm_head" in quantized(hf.accelerate(model, "w8a8", quantize_head=True))
    model.tie_weights()
    assert_identical(model.model.embed_tokens.weight.data, embeddings.data)
    assert relative_error(logits(model), want) < 0.05


def test_layers_that_the_model_reads_stay_float():
    summary = hf.accelerate(tiny("mamba2"), "w8a8", skip=[])
    assert summary.left == {"lm_head": "not quantized: the model reads its weight directly"}
    encoder = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert not hf.accelerate(encoder, "w8a8").replaced


def test_adapters_train_around_it_and_restore_says_what_stays():
    model = tiny("gpt2")
    hf.accelerate(model, "w8a8")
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
    summary = hf.accelerate(model, "w8a8")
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
        patch.setattr("opwright.hf._memory.trim_heap", interrupt)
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
        ({"skip": ["lm_haed"]}, ValueError, "'lm_haed', which matches no module"),
        ({"skip": ["re:("]}, ValueError, "bad pattern"),
        ({"calibration": "text"}, ValueError, "pass `tokenizer`"),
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


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_smoothing_tames_outliers(kind):
    def error(**options):
        model = tiny(kind)
        for name, parameter in model.named_parameters():
            if "layernorm.weight" in name or name.endswith(("ln_1.weight", "ln_2.weight")):
                parameter.data[5] *= 100
            elif name.endswith(("c_attn.weight", "c_fc.weight")):
                parameter.data[5] /= 100
            elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate", "up_proj")):
                parameter.data[..., 5] /= 100
        want = logits(model)
        hf.accelerate(model, "w8a8", **options)
        return (logits(model) - want).norm(dim=-1).median()

    assert error(calibration=tokens(4, 30)) < error() / 3


def test_calibration_runs_on_our_kernels():
    model, swapped = tiny("mamba2"), []
    mixer = model.backbone.layers[0].mixer
    original = type(mixer)
    mixer.register_forward_pre_hook(lambda module, _: swapped.append(type(module) is not original))
    summary = hf.accelerate(model, "w8a8", calibration=tokens())
    assert set(swapped) == {True}
    assert "smoothed" in summary.replaced["backbone.layers.0.mixer.in_proj"]


def test_a_norm_that_also_feeds_the_residual_is_not_smoothed():
    config = transformers.BertConfig(
        vocab_size=96,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=48,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.bert.embeddings.LayerNorm.weight.data[5] = 30
    plain = copy.deepcopy(model)
    hf.accelerate(plain, "w8a8")
    summary = hf.accelerate(model, "w8a8", calibration=tokens())
    assert "smoothed" not in summary.replaced["bert.encoder.layer.0.attention.self.query"]
    torch.testing.assert_close(
        model.bert.embeddings.state_dict(), plain.bert.embeddings.state_dict()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_smoothing_keeps_the_results_of_a_narrow_model(dtype):
    def is_smoothed(kind):
        model = tiny(kind).to(dtype)
        layer = model.model.layers[1]
        for reader in (layer.mlp.gate_proj, layer.mlp.up_proj):
            reader.weight.data[:, 5] /= 4
        before = layer.post_attention_layernorm.weight.clone()
        hf.accelerate(model, "w8a8", calibration=tokens())
        return not torch.equal(layer.post_attention_layernorm.weight, before)

    assert is_smoothed("llama")
    assert not is_smoothed("gemma")  # its norms multiply by 1 + weight


def test_gpt2_keeps_its_perplexity(download):
    folder = download("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    text = (ROOT / "docs/architecture.md").read_text()
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[:1024]
    ).view(2, -1)
    with torch.no_grad():
        before = model(ids, labels=ids).loss
        hf.accelerate(model, quantize="w8a8")
        assert (model(ids, labels=ids).loss - before).exp() < 1.05
