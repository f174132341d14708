"""opwright.hf.register: `from_pretrained` gives what `load` does, or leaves the call alone."""

import copy
import pickle
import shutil
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.quantizers import auto

import hf_delta_models
import hf_formats
from hf_formats import LAYERS, write_checkpoint
from hf_models import edit_json, edit_tensors, logits, relative_error, tiny, tokens
from hf_quantizing import small
from opwright import hf
from opwright.hf.checkpoint import _installing
from opwright.nn import GroupLinear, QuantLinear
from support import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*Opwright ignores")

SIZES = {"hidden_size": 64, "intermediate_size": 96}
TABLES = auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING


@pytest.fixture
def registered(monkeypatch):
    with hf.register(), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "compressed_tensors", None)
        yield


def save(model, scheme, folder, **options):
    hf.accelerate(model, scheme, **options)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def w4a8(tmp_path_factory):
    """Its head is quantized, and not tied."""
    return save(tiny("qwen2", **SIZES), "w4a8", tmp_path_factory.mktemp("w4a8"))


@pytest.fixture
def changed(w4a8, tmp_path):
    return shutil.copytree(w4a8, tmp_path / "changed")


def published(kind, writer, folder, pattern=LAYERS):
    tiny(kind, **SIZES).save_pretrained(folder / "floats")
    write_checkpoint(folder / "floats", folder / "low", {pattern: writer})
    return folder / "low"


def assert_same_model(got, want):
    for (name, module), twin in zip(got.named_modules(), want.modules(), strict=True):
        assert type(module) is type(twin), name
        assert vars(module).keys() == vars(twin).keys(), name
    assert got.config.to_dict() == want.config.to_dict()
    state = want.state_dict()
    assert got.state_dict().keys() == state.keys()
    for name, tensor in got.state_dict().items():
        assert_identical(tensor, state[name])
    assert_identical(logits(got), logits(want))


def check_opens(folder, auto_class=AutoModelForCausalLM, **options):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    assert_same_model(model, hf.load(folder, **options))
    return model


# ---- The same model ----


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        *(("llama", "w8a8"), ("llama", "w4a8"), ("gpt2", "w4a8"), ("mixtral", "w8a8")),
        *(("granitemoe", "w4a8"), ("gpt_oss", "w4a8"), ("llama4_text", "w8a8")),
        *(("olmo_hybrid", "w8a8"), ("kimi_linear", "w4a8")),
    ],
)
def test_our_checkpoints_open_as_in_load(kind, scheme, registered, tmp_path):
    if kind == "granitemoe":
        model = small("GraniteMoeForCausalLM", num_local_experts=4)
    else:
        model = hf_delta_models.tiny(kind) if kind in hf_delta_models.TEXT else tiny(kind)
    opened = check_opens(save(model, scheme, tmp_path))
    assert_identical(logits(opened), logits(model))


PUBLISHED = {
    "gptq": ("mixtral", hf_formats.gptq(desc_act=True)),
    "awq": ("llama", hf_formats.awq()),
    "fp8": ("llama", hf_formats.fp8()),
    "modelopt": ("llama", hf_formats.modelopt()),
    "mxfp4": ("gpt_oss", hf_formats.gpt_oss(), r"experts\.\w+_proj$"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_open_as_in_load(name, registered, tmp_path):
    kind, writer, *pattern = PUBLISHED[name]
    check_opens(published(kind, writer, tmp_path, *pattern))


def test_gptq_settings_beside_the_config_count(registered, tmp_path):
    folder = published("llama", hf_formats.gptq(version=2), tmp_path)
    want = logits(hf.load(folder))
    edit_json(folder / "config.json", lambda c: c["quantization_config"].pop("checkpoint_format"))
    settings = '{"checkpoint_format": "gptq_v2", "model_file_base_name": "gptq_model-4bit"}'
    (folder / "quantize_config.json").write_text(settings)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
    assert_identical(logits(check_opens(folder)), want)


def test_options_mean_what_they_do_in_load(registered, w4a8):
    model = check_opens(w4a8, dtype=torch.bfloat16, attn_implementation="eager", rms_norm_eps=0.1)
    assert logits(model).dtype == torch.bfloat16
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.1)


def test_shards_subfolders_variants_and_key_mappings(registered, w4a8, tmp_path):
    model = hf.load(w4a8)
    model.save_pretrained(tmp_path / "part", max_shard_size="20kB")
    check_opens(tmp_path, subfolder="part")
    model.save_pretrained(folder := tmp_path / "variant", variant="low")
    edit_tensors(
        folder / "model.low.safetensors",
        lambda tensors: tensors.update(
            {key.replace("mlp", "ffn"): tensors.pop(key) for key in list(tensors)}
        ),
    )
    opened = AutoModelForCausalLM.from_pretrained(folder, variant="low", key_mapping={"ffn": "mlp"})
    assert_identical(logits(opened), logits(model))


@pytest.mark.parametrize("device_map", ["cpu", "auto", {"model": "cpu", "lm_head": "cpu"}], ids=str)
def test_device_maps_of_the_cpu_are_ours(device_map, registered, w4a8, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    model = AutoModelForCausalLM.from_pretrained(w4a8, device_map=device_map, max_memory={"cpu": 1})
    assert_same_model(model, hf.load(w4a8))


def test_the_model_outlives_the_registration(w4a8, tmp_path):
    with hf.register():
        model = AutoModelForCausalLM.from_pretrained(w4a8)
    model.save_pretrained(tmp_path)
    for twin in pickle.loads(pickle.dumps(model)), copy.deepcopy(model), hf.load(tmp_path):
        assert_identical(logits(twin), logits(model))


def test_an_adapter_opens_on_its_quantized_base(registered, changed, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(changed), config).eval()
    for folder in tmp_path / "adapter", changed:
        adapted.save_pretrained(folder)
        assert_identical(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(adapted))


def test_a_float_model_is_left_alone(registered, tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert list(map(type, opened.modules())) == list(map(type, model.modules()))


def test_a_head_that_is_not_tied_is_read_once(w4a8, monkeypatch):
    keys, read = [], _installing._groups
    monkeypatch.setattr(_installing, "_groups", lambda w: keys.append(w.key) or read(w))
    hf.load(w4a8)
    assert keys.count("lm_head.weight") == keys.count("model.embed_tokens.weight") == 1


# ---- Another class ----


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "w4a8"), ("qwen2", "w8a8")])  # tied, or not
@torch.no_grad()
def test_another_head_gets_the_same_base(kind, scheme, registered, tmp_path):
    save(model := tiny(kind), scheme, tmp_path, quantize_head=True)
    want = model.model(tokens()).last_hidden_state
    assert_identical(AutoModel.from_pretrained(tmp_path)(tokens()).last_hidden_state, want)
    classifier, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, num_labels=3, output_loading_info=True
    )
    assert set(report["missing_keys"]) == {"score.weight"}
    assert all(key.startswith("lm_head.") for key in report["unexpected_keys"])
    assert_identical(classifier.model(tokens()).last_hidden_state, want)
    assert 0 < classifier.score.weight.std() < 0.1


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
@torch.no_grad()
def test_a_base_model_gets_its_tied_head(scheme, registered, tmp_path):
    base = tiny("llama").model
    model = AutoModelForCausalLM.from_pretrained(save(base, scheme, tmp_path))
    want = base(tokens()).last_hidden_state @ base.embed_tokens.weight.T
    assert relative_error(logits(model), want) < 0.02  # the head may round its activations


def test_a_classifier_gets_a_new_pooler_and_other_labels(registered, tmp_path):
    save(small("BertForMaskedLM"), "w8a8", tmp_path / "masked")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "masked")
    assert isinstance(model.bert.encoder.layer[0].output.dense, QuantLinear)
    model.save_pretrained(tmp_path / "two")
    with pytest.raises((RuntimeError, ValueError), match=r"ignore_mismatched_sizes|classifier"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "two", num_labels=5)


# ---- Damage ----


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModel])
@pytest.mark.parametrize("lost", ["norm.weight", "layers.1.mlp.up_proj.weight"])
def test_a_lost_tensor_of_the_base_is_refused(lost, auto_class, registered, changed):
    edit_tensors(
        changed / "model.safetensors",
        lambda tensors: [tensors.pop(k) for k in list(tensors) if k.startswith(f"model.{lost}")],
    )
    with pytest.raises(ValueError, match=f"{lost}` is missing"):
        auto_class.from_pretrained(changed)


def test_a_float_tensor_of_another_shape_is_refused(registered, changed):
    wrong = {"model.norm.weight": torch.ones(1)}
    edit_tensors(changed / "model.safetensors", lambda tensors: tensors.update(wrong))
    with pytest.raises((RuntimeError, ValueError), match=r"mismatched_sizes|has the shape \[1\]"):
        AutoModelForCausalLM.from_pretrained(changed)


# ---- Calls that are not ours ----


class ReachedError(Exception):
    pass


@pytest.fixture
def original(monkeypatch):
    """Stands in for transformers' quantizer of compressed-tensors."""

    def quantizer(config, pre_quantized):
        raise ReachedError(type(config).__name__)

    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "compressed-tensors", quantizer)
    with hf.register():
        yield lambda: pytest.raises(ReachedError, match="CompressedTensorsConfig")


@pytest.mark.parametrize("device_map", ["cuda", 0, "auto", {"model": "cpu", "lm_head": "disk"}])
def test_other_devices_go_to_the_original(device_map, original, w4a8, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with original():
        AutoModelForCausalLM.from_pretrained(w4a8, device_map=device_map)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_config_of_the_callers_goes_to_the_original(original, w4a8):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    with original():
        AutoModelForCausalLM.from_pretrained(w4a8, quantization_config=config)
    with original():
        auto.AutoHfQuantizer.from_config(config.to_dict(), pre_quantized=True)


def test_other_formats_go_to_the_original_with_a_warning(original, changed):
    (changed / "model.safetensors").rename(changed / "pytorch_model.bin")
    with original(), pytest.warns(UserWarning, match="since Opwright reads only safetensors"):
        AutoModelForCausalLM.from_pretrained(changed)

    def to_2_bits(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] = 2

    edit_json(changed / "config.json", to_2_bits)
    with (
        original(),
        pytest.warns(UserWarning, match="left to transformers, since its scheme is W2"),
    ):
        AutoModelForCausalLM.from_pretrained(changed)


def test_a_method_without_an_original_is_refused(registered, tmp_path):
    folder = published("llama", hf_formats.modelopt(), tmp_path)
    with pytest.raises(ValueError, match=r"no quantizer for 'modelopt', and .* on the CPU alone"):
        AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")


# ---- Undoing ----


def entries():
    return [list(table.items()) for table in TABLES]


def test_unregister_restores_the_registry():
    before = entries()
    hf.unregister()
    hf.register()
    hf.register()
    assert entries() != before
    for _ in range(2):
        hf.unregister()
        assert entries() == before


def test_a_block_undoes_only_its_own_call(w4a8):
    before = entries()
    with hf.register():
        with hf.register():
            pass
        assert isinstance(AutoModelForCausalLM.from_pretrained(w4a8).lm_head, GroupLinear)
    assert entries() == before


def test_an_entry_that_another_library_made_since_stays(monkeypatch):
    monkeypatch.setitem(TABLES[0], "awq", TABLES[0]["awq"])
    with hf.register():
        TABLES[0]["awq"] = theirs = object()
    assert TABLES[0]["awq"] is theirs
