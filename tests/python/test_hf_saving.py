"""A saved model is the model, in opwright.hf.load and in transformers, or it raises."""

import json
import re
import resource
import signal

import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.core_model_loading import WeightRenaming

from hf_models import FAMILIES, MOE, logits, relative_error, tiny, tokens
from opwright import hf
from opwright.hf.checkpoint._llama4 import split_tensors
from opwright.nn import QuantLinear
from support import assert_identical, run_python

# Their int8 experts or Conv1D layers are beyond transformers.
ONLY_OURS = {*MOE, "gpt2", "granitemoehybrid", "nemotron_h", "qwen3_vl_moe"}
ONLY_OURS |= {"deepseek_v3", "deepseek_v4", "jamba"}
READ_THEIR_HEADS = {"mamba", "falcon_mamba", "mamba2"}


def quantized(kind, **options):
    model = tiny(kind)
    hf.accelerate(model, "w8a8", **options)
    return model


def assert_same_state(got, want):
    assert type(got) is type(want)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def with_float_products(model, fresh):
    """`fresh`, with the weights that the codes and scales of `model` stand for."""
    state = model.state_dict()
    for name in [name for name, tensor in state.items() if tensor.dtype == torch.int8]:
        state[name] = state[name] * state.pop(f"{name}_scale")
    fresh.load_state_dict(state, assign=True)  # which also parts a head from its embeddings
    return fresh


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_opens_as_the_same_model_or_raises(kind, tmp_path):
    model = quantized(kind, quantize_head=kind not in READ_THEIR_HEADS)
    want, first, second = logits(model), tmp_path / "first", tmp_path / "second"
    model.save_pretrained(first, max_shard_size="20KB")
    assert (first / "model.safetensors.index.json").exists()
    loaded = hf.load(first)
    assert_identical(logits(loaded), want)
    loaded.save_pretrained(second)
    assert_same_state(hf.load(second), model)

    dequantize = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    if kind in ONLY_OURS:
        for options in ({}, dequantize):
            with pytest.raises(ValueError, match="open_with_opwright_hf_load"):
                type(model).from_pretrained(first, **options)
        return
    exact = with_float_products(model, tiny(kind))
    theirs, report = type(model).from_pretrained(first, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert relative_error(logits(theirs), logits(exact)) < 0.05  # it rounds the activations
    if kind != "nomic_bert":  # its joined layers stay int8 there, and the first call raises
        theirs = type(model).from_pretrained(first, **dequantize)
        assert relative_error(logits(theirs), logits(exact)) < 0.05
        got, want = theirs.state_dict(), split_tensors(exact, exact.state_dict())
        torch.testing.assert_close({name: got[name] for name in want}, want)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "llama4_text"])
def test_the_names_of_the_model_may_be_kept(kind, tmp_path):
    model = quantized(kind)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_state(hf.load(tmp_path), model)


@pytest.mark.parametrize(
    ("kind", "quantize", "save"),
    [
        ("llama", "model", ""),
        ("mixtral", "model.layers.1", ""),
        ("llama", "", "model"),
        ("llava", "", "model.language_model"),
        ("llava", "model.language_model", ""),
        ("gemma3", "model.vision_tower", "model"),
        ("qwen3_vl_moe", "model.language_model", ""),
    ],
)
def test_a_part_or_a_holder_of_the_quantized_model_is_saved_right(kind, quantize, save, tmp_path):
    whole = tiny(kind)
    hf.accelerate(whole.get_submodule(quantize), "w8a8")
    model = whole.get_submodule(save)
    config, before = model.config, model.config.to_dict()
    model.save_pretrained(tmp_path)
    assert config.to_dict() == before  # other models may share it
    assert_same_state(hf.load(tmp_path), model)
    assert (tmp_path / "config.json").read_text().count("quantization_config") == 1


def test_a_layer_that_was_put_in_by_hand_is_saved_right(tmp_path):
    model = tiny("llama")
    model.lm_head = QuantLinear.from_float(model.lm_head)
    model.save_pretrained(tmp_path)
    assert_same_state(hf.load(tmp_path), model)
    assert relative_error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.05


WITHOUT_HF = """
import sys
import torch
from opwright.nn import QuantLinear

assert "transformers" not in sys.modules
model = torch.load("model.pickle", weights_only=False)
model.save_pretrained("float")
assert "opwright.hf" not in sys.modules
model.lm_head = QuantLinear.from_float(model.lm_head)
model.save_pretrained("int8")
"""


def test_a_program_need_not_import_opwright_hf(tmp_path):
    model = tiny("qwen2")
    torch.save(model, tmp_path / "model.pickle")
    run_python(WITHOUT_HF, cwd=tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path / "float"), model)
    model.lm_head = QuantLinear.from_float(model.lm_head)
    assert_same_state(hf.load(tmp_path / "int8"), model)


def test_a_float_model_is_saved_as_transformers_saves_it(tmp_path):
    models = tiny("mixtral"), tiny("mixtral")
    models[0].save_pretrained(tmp_path / "wrapped", max_shard_size="20KB")
    unwrapped = transformers.PreTrainedModel.save_pretrained.__wrapped__
    unwrapped(models[1], tmp_path / "plain", max_shard_size="20KB")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "plain")
    assert models[0].config == models[1].config


@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_a_subclass_keeps_its_own_way_of_saving(quantize, tmp_path):
    class LlamaForCausalLM(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder):
            super().save_pretrained(folder)
            (folder / "more.txt").write_text("mine")

    model = LlamaForCausalLM(tiny("llama").config)
    hf.accelerate(model, quantize)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "more.txt").exists()
    assert ("quantization_config" in read_config(tmp_path)) == bool(quantize)


def test_a_float_part_is_saved_as_float(tmp_path):
    base = quantized("llama", skip="layers", quantize_head=True).model
    base.save_pretrained(tmp_path)
    assert "quantization_config" not in read_config(tmp_path)
    assert_same_state(type(base).from_pretrained(tmp_path), base)


def test_transformers_opens_a_base_model_with_a_head_and_the_reverse(tmp_path):
    model = quantized("llama", skip="o_proj", quantize_head=False)
    model.model.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "whole")
    with_head = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert relative_error(logits(with_head), logits(model)) < 0.05
    base = transformers.AutoModel.from_pretrained(tmp_path / "whole")
    assert relative_error(base(tokens())[0], model.model(tokens())[0]) < 0.05


@pytest.mark.parametrize(
    ("kind", "skip"),
    [
        ("deepseek_v4", ["q_a_proj"]),
        ("mixtral", ["layers.0.mlp.experts"]),
        ("granitemoe", ["layers.0.block_sparse_moe"]),
        ("gemma3", ["vision_tower", "o_proj"]),
        ("gpt_neox", []),
        ("llama4", []),
    ],
)
def test_ignore_matches_the_stored_names_of_the_float_layers(kind, skip, tmp_path):
    def is_ignored(layer):  # as vLLM decides it
        return any(re.match(e[3:], layer) if e.startswith("re:") else e == layer for e in ignore)

    quantized(kind, skip=skip, quantize_head=False).save_pretrained(tmp_path)
    ignore = read_config(tmp_path)["quantization_config"]["ignore"]
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        is_lookup = re.search(r"embed(ding|_tokens|_in)?\.weight", name)
        if name.endswith(".weight") and tensor.ndim in (2, 3) and not is_lookup:
            assert is_ignored(name.removesuffix(".weight")) == tensor.is_floating_point(), name


@pytest.mark.parametrize("stored", ["mlp.wo.weight", "mlp.wo_kernel"])
def test_a_scale_that_transformers_would_lose_makes_it_refuse(stored, tmp_path, monkeypatch):
    def rules(*arguments, **options):
        return [WeightRenaming(stored, "mlp.down_proj.weight")]

    model = quantized("llama")
    if stored.endswith("weight") and rules()[0].rename_source_key(f"{stored}_scale")[1]:
        pytest.skip("in this version of transformers, a weight's renaming also fits its scale")
    model._weight_conversions = rules()
    monkeypatch.setattr(hf._private, "conversion_rules_of", rules)
    monkeypatch.setattr(transformers.modeling_utils, "get_model_conversion_mapping", rules)
    model.save_pretrained(tmp_path)
    assert f"model.layers.0.{stored}_scale" in load_file(tmp_path / "model.safetensors")
    assert_same_state(hf.load(tmp_path), model)
    with pytest.raises(ValueError, match="open_with_opwright_hf_load"):
        type(model).from_pretrained(tmp_path)


def test_int8_and_float_layers_are_never_joined_in_one_tensor(tmp_path):
    model = quantized("nomic_bert", skip="q_proj")
    model.save_pretrained(tmp_path)
    assert_same_state(hf.load(tmp_path), model)
    assert relative_error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.05


@pytest.mark.parametrize("kind", ["nemotron_h", "mixtral"])
def test_transformers_never_drops_float_experts(kind, tmp_path):
    model = quantized(kind, skip="experts")
    model.save_pretrained(tmp_path)
    assert_same_state(hf.load(tmp_path), model)
    with pytest.raises(ValueError, match="open_with_opwright_hf_load"):
        type(model).from_pretrained(tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    theirs = type(model).from_pretrained(tmp_path).state_dict()
    for name, weight in model.state_dict().items():
        assert_identical(theirs[name], weight.clone())


def test_a_float_state_dict_is_not_saved_under_an_int8_config(tmp_path):
    with pytest.raises(ValueError, match="as int8 with a scale"):
        quantized("llama").save_pretrained(tmp_path, state_dict=tiny("llama").state_dict())
    assert not list(tmp_path.iterdir())


def test_an_int8_head_is_stored_where_a_tied_one_is_not(tmp_path):
    model = quantized("llama", quantize_head=True)
    model._keys_to_ignore_on_save = ["lm_head.weight"]
    model.save_pretrained(tmp_path)
    assert_same_state(hf.load(tmp_path), model)


# ---- Into the folder of the float model ----


def test_a_full_disk_leaves_the_old_model(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model, before = quantized("llama"), contents(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # room for the config alone
    try:
        with pytest.raises(SafetensorError, match="too large"):
            model.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before


def test_an_interruption_leaves_the_old_model(tmp_path, monkeypatch):
    def write_and_stop(*arguments, **options):
        write(*arguments, **options)
        raise KeyboardInterrupt

    tiny("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    before, write = contents(tmp_path), transformers.modeling_utils.safe_save_file
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        quantized("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old_size", "new_size"), [("1GB", "10KB"), ("10KB", "1GB")])
def test_no_old_weights_stay_under_the_new_config(old_size, new_size, tmp_path):
    folder, fresh = tmp_path / "own", tmp_path / "fresh"
    tiny("llama").save_pretrained(folder, max_shard_size=old_size)
    (folder / "notes.txt").write_text("mine")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    hf.accelerate(model, "w8a8")
    with pytest.raises(ValueError, match="would share one config"):
        model.save_pretrained(folder, variant="int8")
    for place in (folder, fresh):
        model.save_pretrained(place, max_shard_size=new_size)
    assert contents(folder) == contents(fresh) | {"notes.txt": b"mine"}
    assert_identical(logits(hf.load(folder)), logits(model))


def test_the_config_may_be_saved_again_by_itself(tmp_path):
    model = tiny("llama")
    hf.accelerate(model.model, "w8a8")
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert relative_error(logits(hf.load(tmp_path)), logits(model)) < 1e-5
