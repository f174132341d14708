"""`opwright eval`, `hf.evaluate`, and the last line of `opwright quantize`."""

import json
import shlex

import pytest
import torch

from dumps import cli, refused
from hf_formats import LAYERS, awq, fp8, gptq, write_checkpoint
from hf_models import edit_json, tiny
from hf_quantizing import small
from hf_texts import BOS, SIZES, byte_tokenizer, saved
from opwright import hf
from opwright.hf.evaluation import _distance, _shares, _speed
from opwright.hf.evaluation._task import EncoderTask, Task

TEXT = "Größe is size.\nA second line follows the first, and is longer than that one was."
IDS = torch.tensor([[BOS, *TEXT.encode()]])
CULPRIT = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(_speed, "_ROUNDS", 1)
    monkeypatch.setattr(_speed, "_STEPS", 2)
    monkeypatch.setattr(_shares, "_TOKENS", 128)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text").write_text(TEXT + "\n", "utf-8")
    return path


def with_outlier():
    """The same function, but one input of `CULPRIT` dwarfs the others."""
    model = tiny("llama", **SIZES)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[3] *= 256
        model.get_submodule(CULPRIT).weight[:, 3] /= 256
    return model


def report(*words):
    return json.loads(cli("eval", *words, "--json").out)


def pair(make, scheme="w4a8"):
    hf.accelerate(model := make(), scheme)
    return model, make()


def test_the_figures_are_those_of_their_definitions(tmp_path, text, monkeypatch):
    monkeypatch.setattr(Task, "window", 51)
    monkeypatch.setattr(_distance, "_CHUNK", 7 * SIZES["vocab_size"])
    got = report("--quantize", "W4A8", saved(tmp_path / "m"), "--text", text)
    model, reference = pair(lambda: tiny("llama", **SIZES))
    windows = IDS[:, :51], torch.cat([IDS[:, :1], IDS[:, 51:]], 1)
    with torch.no_grad():
        q, p = (
            torch.cat([m(ids).logits[0, :-1] for ids in windows]).double().log_softmax(-1)
            for m in (model, reference)
        )
    assert got["tokens"] == len(p) == len(TEXT.encode())
    want = {
        "kl": torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True),
        "top1": (p.argmax(1) == q.argmax(1)).double().mean(),
        "perplexity": torch.nn.functional.nll_loss(q, IDS[0, 1:]).exp(),
        "float_perplexity": torch.nn.functional.nll_loss(p, IDS[0, 1:]).exp(),
    }
    assert {key: got[key] for key in want} == pytest.approx(
        {key: value.item() for key, value in want.items()}, rel=1e-3
    )
    assert got["bytes"] < 0.5 * got["float_bytes"]
    assert all(got[f"{form}{what}speed"] > 0 for form in ("", "float_") for what in ("", "prompt_"))
    assert got["cosine"] is None


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_the_skip_names_the_culprit_and_does_what_it_promises(scheme, tmp_path, text):
    words = saved(tmp_path / "m", with_outlier()), "--quantize", scheme, "--text", text
    words += ("--dtype", "bf16") * (scheme == "w8a8")
    first = report(*words, "--skip", "q_proj")
    assert next(iter(first["layers"])) == CULPRIT
    assert first["skip"][:2] == ["q_proj", CULPRIT]
    pasted = shlex.split(cli("eval", *words, "--skip", "q_proj").out.splitlines()[-1])
    second = report(*words, *pasted)
    assert second["kl"] == pytest.approx(first["kl_with_skip"], rel=1e-3)
    assert second["kl"] < 0.6 * first["kl"]
    assert second["bytes"] == first["bytes_with_skip"]


def test_a_tied_head_takes_no_room_in_float():
    def make():
        return tiny("llama", tie_word_embeddings=True, **SIZES)

    hf.accelerate(model := make(), "w8a8", quantize_head=True, skip=["*_proj"])
    result = hf.evaluate(model, make(), byte_tokenizer(), TEXT)
    assert result.skip == ["lm_head"]
    assert result.bytes_with_skip == result.float_bytes < result.bytes


@pytest.mark.parametrize(
    ("kind", "scheme"), [("mixtral", "w8a8"), ("gpt2", "w4a8"), ("mamba2", "w4a8"), ("t5", "w4a8")]
)
def test_each_kind_of_layer_is_ranked_and_no_model_changes(kind, scheme):
    model, reference = pair(lambda: tiny(kind, **SIZES), scheme)
    before = {name: tensor.clone() for name, tensor in model.train().state_dict().items()}
    trained = [parameter.requires_grad for parameter in model.parameters()]
    result = hf.evaluate(model, reference, byte_tokenizer(), TEXT)
    assert result.skip
    hf.accelerate(better := tiny(kind, **SIZES), scheme, skip=result.skip)
    kl = hf.evaluate(better, reference, byte_tokenizer(), TEXT).kl
    assert kl == pytest.approx(result.kl_with_skip, rel=1e-3)
    assert kl < result.kl
    assert model.training
    assert [parameter.requires_grad for parameter in model.parameters()] == trained
    for name, tensor in model.state_dict().items():
        assert tensor.equal(before[name])


@pytest.mark.parametrize("architecture", ["BertModel", "BertForSequenceClassification"])
def test_an_encoder_gets_the_cosine(architecture, monkeypatch):
    monkeypatch.setattr(EncoderTask, "window", 100)
    model, reference = pair(lambda: small(architecture, **SIZES, initializer_range=0.2))
    result = hf.evaluate(model, reference, byte_tokenizer(), TEXT)
    with torch.no_grad():
        cosine = torch.cosine_similarity(
            *(m.base_model(IDS)[0].mean(1) for m in (model, reference))
        )
    assert 1 - result.cosine == pytest.approx(1 - cosine.item(), rel=0.01)
    assert result.cosine < result.cosine_with_skip
    assert (result.kl is None) == (architecture == "BertModel")
    assert result.perplexity is result.speed is None
    assert f"cosine {result.cosine:.5f}" in str(result)


def test_quantize_ends_with_a_line_of_it_and_its_result_is_evaluated(tmp_path):
    source, out = saved(tmp_path / "float"), tmp_path / "out"
    last = cli("quantize", "--skip", "q_proj,", "o_proj", source, "--quantize", "w4a8", out).out
    whole = cli("eval", out, "--reference", source, "--max-tokens", 512).out
    assert last.splitlines()[-1] == whole.splitlines()[0]
    assert whole.startswith("On 511 tokens beside the float model: KL ")  # a window, after its BOS
    assert "q_proj" not in whole
    assert "o_proj" not in whole
    alone = cli("eval", out, "--max-tokens", 512, "--json")
    assert json.loads(alone.out)["kl"] is None
    assert f" to {json.loads(alone.out)['perplexity']:.2f}\n" in whole
    assert "--reference" in alone.err.splitlines()[-1]
    other = saved(tmp_path / "other", hidden_size=64)
    assert "hidden_size 64" in refused("eval", out, "--reference", other)
    assert "must be a float model" in refused("eval", out, "--reference", out)
    assert "is float" in refused("eval", source, "--reference", source)


@pytest.mark.filterwarnings("ignore:.*Opwright ignores")
@pytest.mark.parametrize("writer", [gptq(desc_act=True), awq(), fp8()], ids=["gptq", "awq", "fp8"])
def test_a_checkpoint_of_another_tool_is_evaluated(writer, tmp_path, text):
    source = saved(tmp_path / "float", "mixtral", hidden_size=64, intermediate_size=96)
    edit_json(source / "generation_config.json", lambda config: config.update(stop_strings=["a"]))
    write_checkpoint(source, tmp_path / "low", {LAYERS: writer})
    got = report(tmp_path / "low", "--reference", source, "--text", text)
    assert 0 <= got["kl"] < 0.01  # the weights are the same
    assert got["bytes"] < 0.5 * got["float_bytes"]
    assert got["speed"] > 0


def test_quantize_says_why_it_has_not_evaluated(tmp_path):
    def last(*options):
        return cli("quantize", tmp_path / "m", tmp_path / "out", *options).out.splitlines()[-1]

    tiny("llama").save_pretrained(tmp_path / "m")
    assert last().startswith(f"Not evaluated: {tmp_path / 'm'} has no tokenizer")
    assert last("--force", "--no-eval").startswith("Wrote")


def test_smoothed_layers_are_not_ranked(tmp_path, text):
    model = tiny("llama", **SIZES)
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight[3] *= 64
    got = report(saved(tmp_path / "m", model), "--text", text, "--calibration", text)
    assert "rescaled" in got["why_unranked"]
    assert not got["layers"]
    assert 0 < got["kl"] < 0.01


def test_the_text_is_bounded_and_the_same_however_it_was_saved(tmp_path, text):
    def kl(data, *options):
        text.write_bytes(data)
        return report(folder, "--no-quantize-head", "--text", text, *options)["kl"]

    folder = saved(tmp_path / "m")
    assert kl(TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == kl(TEXT.encode() + b"\n")
    assert kl(TEXT.encode() * 1000 + b"\xff", "--max-tokens", 9) == kl(TEXT.encode()[:9])
    assert kl(TEXT.encode(), "--max-tokens", 10**15) == kl(TEXT.encode())
    for data, words in (b"a", "too short"), (b" ", "no text"), (TEXT.encode("utf-16"), "UTF-8"):
        text.write_bytes(data)
        assert words in refused("eval", folder, "--text", text)
    assert "absent: No such file" in refused("eval", folder, "--text", tmp_path / "absent")


def test_what_cannot_be_measured_is_refused(tmp_path):
    assert "reads `input_features`" in refused("eval", saved(tmp_path, "whisper"))
    model, reference = pair(lambda: tiny("llama", **SIZES))
    with pytest.raises(ValueError, match="load `reference` separately"):
        hf.evaluate(model, model, byte_tokenizer())
    with pytest.raises(ValueError, match="`reference` is quantized"):
        hf.evaluate(reference, model, byte_tokenizer())
    with pytest.raises(ValueError, match="pass Path"):
        hf.evaluate(model, reference, byte_tokenizer(), __file__)
    reference.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        hf.evaluate(model, reference, byte_tokenizer(), TEXT)
