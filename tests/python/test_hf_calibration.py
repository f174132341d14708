"""`calibration`: what it takes, and that smoothing keeps the float model's function."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_models import logits, tiny, tokens
from hf_quantizing import FAMILIES, small, worst_token_error
from opwright import hf
from opwright.nn import QuantLinear
from support import assert_identical

TEXT = "Ein Text, der für 32 Tokens reicht.\nÉté, 夏.\n"


def tokenizer(text, **_):
    return {"input_ids": [2 + ord(letter) % 94 for letter in text]}


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def with_outliers(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and ("norm" in name.lower() or "ln_" in name):
            parameter.data[1:5] *= 16
    return model


@pytest.fixture
def smooth(monkeypatch):
    """Calibrates, and stops short of quantizing. Returns the names of the changed parameters."""

    def run(model, calibration, **options):
        before = copy.deepcopy(model.state_dict())
        run.report = hf.accelerate(model, "w8a8", calibration=calibration, **options).calibration
        return {name for name, t in model.state_dict().items() if not torch.equal(t, before[name])}

    monkeypatch.setattr("opwright.hf.quantize._convert.to_int8", lambda *_, **__: None)
    return run


# ---- The function stays ----


def results(model):
    """Of a prompt that is longer than any in calibration, and of a step after it."""
    with torch.no_grad():
        prompt = model(tokens(2, 40), output_hidden_states=True, use_cache=True)
        cache = {key: prompt[key] for key in ("past_key_values", "cache_params") if key in prompt}
        return prompt.logits, prompt.hidden_states, model(tokens(2, 1), **cache).logits


@pytest.mark.filterwarnings("ignore:.*Use `cache` instead")  # which older versions lack
@pytest.mark.parametrize("kind", FAMILIES)
def test_calibration_leaves_the_float_function(kind, smooth):
    model = with_outliers(tiny(kind))
    plain = copy.deepcopy(model)
    hf.accelerate(plain, "w8a8")
    assert smooth(model, tokens(4, 12))
    torch.testing.assert_close(results(model), results(plain), rtol=0, atol=0)


@pytest.mark.parametrize("length", [3, 8, 128])
def test_an_indexer_is_rescaled_with_the_queries_or_nothing_is(length, smooth):
    model = with_outliers(tiny("deepseek_v4", index_topk=16))
    hf.accelerate(model)
    want = logits(model, tokens(1, 128))
    changed = smooth(model, tokens(1, length))
    assert_identical(logits(model, tokens(1, 128)), want)
    norm, indexer = "q_a_norm.weight", "compressor.indexer.q_b_proj.weight"
    both = {f"model.layers.0.self_attn.{name}" for name in (norm, indexer)}
    assert both <= changed or (length < 128 and not both & changed)


def test_the_indexer_of_deepseek_v32_is_rescaled_too(smooth):
    if not hasattr(transformers, "DeepseekV32ForCausalLM"):
        pytest.skip("this version of transformers has no DeepSeek-V3.2")
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 8}
    sizes |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "index_head_dim": 16}
    model = with_outliers(small("DeepseekV32ForCausalLM", **sizes, index_n_heads=4, index_topk=16))
    hf.accelerate(model)
    want = logits(model, tokens(1, 128))
    assert "model.layers.0.self_attn.indexer.wq_b.weight" in smooth(model, tokens(1, 128))
    assert_identical(logits(model, tokens(1, 128)), want)


class Block(nn.Module):
    """A norm and its reader, and whatever else `more` does."""

    def __init__(self, more):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.reader, self.other = nn.RMSNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.more = more

    def forward(self, x):
        y = self.norm(x)
        return self.reader(y) + self.more(self, x, y)


def _kept(block, x, y):
    block.cache = y
    return block.other(x)


# Times 0, a use is hidden from any comparison of outputs.
USES = {
    "long inputs": (lambda m, x, y: m.other(y) if len(x) > 50 else 0, "did not run"),
    "residual": (lambda m, x, y: m.other(x) + 0 * y, "goes to `add`"),
    "square": (lambda m, x, y: 0 * m.other(y * y), "goes to `mul`"),
    "some channels": (lambda m, x, y: m.other(x) + 0 * y[:, :1], "goes to `mul`"),
    "other axis": (lambda m, x, y: 0 * m.other(y[:16].T).sum(), "goes to `addmm`"),
    "reader again": (lambda m, x, y: 0 * m.reader(m.other(x)), "another use"),
    "reader's row": (lambda m, x, y: m.other(x) + 0 * m.reader.weight[3], "another use"),
    "norm's weight": (lambda m, x, y: m.other(x) + 0 * m.norm.weight, "another use"),
    "cache": (_kept, "outlives the call"),
    "numpy": (lambda m, x, y: m.other(x) + float(y.numpy().sum()), "changed the model's outputs"),
}


@pytest.mark.parametrize("use", USES)
def test_a_result_with_another_use_is_not_rescaled(use, smooth):
    more, words = USES[use]
    assert not smooth(with_outliers(Block(more)), torch.randn(20, 16))
    assert words in smooth.report


def test_an_idle_reader_that_is_int8_already_is_not_overlooked(smooth):
    model = with_outliers(Block(USES["long inputs"][0]))
    model.other = QuantLinear(16, 16, bias=False)
    assert not smooth(model, torch.randn(20, 16))


def test_a_reader_that_stays_float_is_rescaled_too(smooth):
    model, x = with_outliers(Block(lambda m, x, y: m.other(2 * y.clone()))), torch.randn(20, 16)
    want = model(x)
    assert not smooth(model, x, skip="other")
    model.other.register_forward_hook(lambda *_: None)  # which keeps it float
    assert smooth(model, x) == {"norm.weight", "reader.weight", "other.weight"}
    assert_identical(model(x).data, want.data)


def test_a_weight_that_an_idle_layer_shares_is_not_rescaled(smooth):
    block = with_outliers(Block(lambda m, x, y: m.other(y)))
    model = nn.Sequential(block, nn.Identity())
    model[1].idle = nn.Linear(16, 16)
    model[1].idle.weight = block.other.weight
    assert not smooth(model, torch.randn(20, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_model_is_smoothed(dtype, smooth):
    norm = "model.layers.1.post_attention_layernorm.weight"
    assert norm in smooth(with_outliers(tiny("llama")).to(dtype), tokens())
    assert norm not in smooth(with_outliers(tiny("gemma")).to(dtype), tokens())
    assert "not proportional to the weight" in smooth.report


class Interrupting(TorchFunctionMode):
    """Ctrl-C, just after a function's `count`-th call."""

    def __init__(self, name, count):
        super().__init__()
        self.name, self.count = name, count

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count -= function.__name__ == self.name
        if self.count == 0:
            self.count = -1
            raise KeyboardInterrupt
        return result


@pytest.mark.parametrize(
    ("name", "count"),
    # The model runs three times: traced, before the rescaling, and after it.
    [
        ("embedding", 1),
        ("embedding", 2),
        ("embedding", 3),
        ("mul_", 1),
        ("mul_", 6),
        ("nonzero", 4),
    ],
)
def test_an_interruption_leaves_the_model_as_it_was(name, count):
    def outline():
        return [(type(m), m.training, len(m._forward_hooks)) for m in model.modules()]

    model = with_outliers(tiny("mixtral")).half().train()
    model.model.layers[0].self_attn.q_proj.weight.data[0] = 3 * 2.0**-24  # which halving rounds
    state, before = copy.deepcopy(model.state_dict()), outline()
    with pytest.raises(KeyboardInterrupt), Interrupting(name, count):
        hf.accelerate(model, "w8a8", quantize_head=False, calibration=tokens(1))
    assert outline() == before
    assert_same_state(model, state)


# ---- What it gains, and says ----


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
        return worst_token_error(model, quantize_head=False, **options)

    assert error(calibration=tokens(4, 30)) < error() / 3


def test_calibration_runs_on_our_kernels():
    model, swapped = tiny("mamba2"), []
    mixer = model.backbone.layers[0].mixer
    original = type(mixer)
    mixer.register_forward_pre_hook(lambda module, _: swapped.append(type(module) is not original))
    summary = hf.accelerate(model, "w8a8", calibration=tokens())
    assert set(swapped) == {True}
    assert "smoothed" in summary.replaced["backbone.layers.0.mixer.in_proj"]


def test_the_summary_says_what_calibration_did():
    summary = hf.accelerate(tiny("llama"), "w8a8", calibration=tokens())
    assert "Calibration: 42 tokens; smoothed 12 layers\n" in str(summary)
    assert sum("smoothed" in note for note in summary.replaced.values()) == 12


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_norms_that_also_feed_the_residual_are_left_and_the_summary_says_so(family, smooth):
    assert not smooth(with_outliers(small(f"{family}ForSequenceClassification")), tokens())
    assert smooth.report.startswith("42 tokens; smoothed 0 layers")
    assert "4 norms not rescaled: the result also goes to `add`" in smooth.report


def test_a_model_made_in_inference_mode_is_smoothed():
    with torch.inference_mode():
        model = tiny("llama")
    assert "smoothed 12 layers" in hf.accelerate(model, "w8a8", calibration=tokens()).calibration


# ---- What it takes ----


def test_a_path_is_read_as_utf8(tmp_path):
    def calibrated(calibration):
        model = with_outliers(tiny("llama"))
        summary = hf.accelerate(model, "w8a8", calibration=calibration, tokenizer=tokenizer)
        assert summary.calibration.startswith(f"{len(TEXT)} tokens")
        return model

    path, state = tmp_path / "notes.txt", calibrated(TEXT).state_dict()
    path.write_text(TEXT, "utf-8")
    assert_same_state(calibrated(path), state)
    path.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert_same_state(calibrated([path]), state)


def test_a_name_a_short_text_and_other_encodings_are_refused(tmp_path):
    def refused(calibration, words, error=ValueError):
        with pytest.raises(error, match=words):
            hf.accelerate(model, "w8a8", calibration=calibration, tokenizer=tokenizer)

    model, path = tiny("llama"), tmp_path / "notes.txt"
    refused("notes.txt", "too short to calibrate on: 9 tokens")
    refused(path, "notes.txt", FileNotFoundError)
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_text(TEXT[:36], encoding)
        refused(path, "notes.txt: it is not UTF-8")
    path.write_text(TEXT[:10], "utf-16-le")  # which is valid UTF-8 too
    refused(path, "NUL bytes")
    refused(str(path), "pass Path")
    path.write_text(" \n")
    refused(path, "no text")


def test_padding_is_not_counted(smooth):
    mask = torch.arange(21) < torch.tensor([[21], [10]])
    assert smooth(tiny("llama"), {"attention_mask": mask.long(), "input_ids": tokens()})
    assert smooth.report.startswith("31 tokens")


@pytest.mark.parametrize("architecture", ["WhisperForConditionalGeneration", "WhisperModel"])
def test_a_models_own_inputs_are_taken(architecture, smooth):
    settings = {"num_mel_bins": 8, "max_source_positions": 15, "decoder_start_token_id": 1}
    original = with_outliers(small(architecture, **settings, begin_suppress_tokens=None)).bfloat16()
    hf.accelerate(original)
    features = torch.randn(2, 8, 30)
    inputs = {"input_features": features.bfloat16(), "decoder_input_ids": tokens()}
    for calibration in (features, [{"input_features": features.numpy()}], inputs):
        model = copy.deepcopy(original)
        changed = " ".join(smooth(model, calibration))
        assert "encoder.layers.1.fc1" in changed
        assert "decoder.layers.1.fc1" in changed
        assert smooth.report.startswith("2 inputs")
        assert_identical(model(**inputs)[0].data, original(**inputs)[0].data)
    with pytest.raises(ValueError, match="takes `input_features`"):
        smooth(original, TEXT, tokenizer=tokenizer)


def test_an_encoder_decoder_is_calibrated_on_text(smooth):
    model = with_outliers(small("MBartForConditionalGeneration"))
    assert "model.decoder.layers.1.fc1.weight" in smooth(model, TEXT, tokenizer=tokenizer)
