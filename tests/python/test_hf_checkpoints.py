"""What opwright.hf.load opens and what it refuses, also of the compressed-tensors package."""

import sys
import traceback
from operator import methodcaller

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.quantizers.base import SequentialLlama4TextExperts

from hf_models import edit_json, edit_tensors, logits, relative_error, tiny
from opwright import hf
from opwright.nn import QuantLinear
from support import ROOT, assert_identical, run

DOWN = "model.layers.1.mlp.down_proj"


def save(folder, kind="llama", **options):
    model = tiny(kind)
    hf.accelerate(model, "w8a8", quantize_head=False)
    model.save_pretrained(folder, **options)
    return model


def compress_with_the_package(model, folder, strategy="channel", ignore=("lm_head",)):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme("W8A8", ["Linear"])
    scheme.weights.strategy = strategy
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            weight = layer.weight.data if strategy == "channel" else layer.weight.data.view(1, -1)
            scale, _ = calculate_qparams(weight.amin(1), weight.amax(1), scheme.weights)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="int-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB")
    compressor.update_config(folder)


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_we_open_what_the_package_writes(strategy, dtype, tmp_path):
    compress_with_the_package(tiny("qwen2").to(dtype), tmp_path, strategy)
    stored = {
        name: value
        for path in tmp_path.glob("*.safetensors")
        for name, value in load_file(path).items()
    }
    assert min(value.min() for value in stored.values()) == -128

    class NoFloatWeights(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if torch.is_tensor(out) and out.is_cpu and out.is_floating_point():
                assert out.shape != stored[f"{DOWN}.weight"].shape
            return out

    with NoFloatWeights():
        model = hf.load(tmp_path)
    assert model.dtype == dtype
    assert_identical(model.state_dict()[f"{DOWN}.weight"].clone(), stored[f"{DOWN}.weight"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(model), logits(theirs)) < 0.04


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_zero_points_of_zeros_are_ignored(kind, tmp_path):
    def add(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("scale", "zero_point")] = torch.zeros_like(tensors[name]).char()

    model = save(tmp_path, kind)
    edit_tensors(tmp_path / "model.safetensors", add)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_config_with_every_empty_field_opens(key, tmp_path):
    def change(config):
        ours = config.pop("quantization_config")
        ours |= {"sparsity_config": {}, "transform_config": {}, "global_compression_ratio": None}
        group = ours["config_groups"]["group_0"]
        group["format"] = None
        for part in (group["weights"], group["input_activations"]):
            part |= dict.fromkeys(["actorder", "block_structure", "group_size", "observer"])
        config[key] = ours

    model = save(tmp_path)
    edit_json(tmp_path / "config.json", change)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("changes", "stored", "words"),
    [
        ({"dynamic": False}, ["input_scale"], "static int8 activations"),
        ({"symmetric": False}, ["input_scale", "input_zero_point"], "asymmetric int8 activations"),
        (None, ["k_scale", "v_scale"], "a quantized key-value cache"),
    ],
)
def test_the_scheme_of_activations_is_ignored_and_we_say_so(changes, stored, words, tmp_path):
    def change(config):
        if changes:
            group = config["quantization_config"]["config_groups"]["group_0"]
            group["input_activations"] |= changes
        else:
            config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}

    model, layer = save(tmp_path), DOWN if changes else "model.layers.0.self_attn"
    added = {
        f"{layer}.{name}": torch.ones(1).to(torch.int8 if "zero" in name else torch.float32)
        for name in stored
    }
    edit_json(tmp_path / "config.json", change)
    edit_tensors(tmp_path / "model.safetensors", methodcaller("update", added))
    with pytest.warns(UserWarning, match=f"asks for {words}, which Opwright ignores") as caught:
        assert_identical(logits(hf.load(tmp_path)), logits(model))
    assert len(caught) == 1


def test_options_reach_the_config(tmp_path):
    save(tmp_path)
    model = hf.load(tmp_path, use_cache=False, dtype="bfloat16", attn_implementation="eager")
    assert (model.config.use_cache, model.dtype) == (False, torch.bfloat16)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(TypeError, match="does not take `config`"):
        hf.load(tmp_path, config=model.config)


def test_experts_are_stored_as_a_linear_layer_each(tmp_path):
    experts = save(tmp_path, "mixtral").model.layers[1].mlp.experts
    stored, prefix = (
        load_file(tmp_path / "model.safetensors"),
        "model.layers.1.block_sparse_moe.experts",
    )
    assert_identical(stored[f"{prefix}.2.w3.weight"], experts.gate_up_proj[2, 48:].clone())
    assert_identical(stored[f"{prefix}.2.w3.weight_scale"], experts.gate_up_proj_scale[2, 48:])

    def one_scale_each(tensors):
        tensors.update(
            {n: value[0].clone() for n, value in tensors.items() if n.endswith("_scale")}
        )

    edit_tensors(tmp_path / "model.safetensors", one_scale_each)
    scales = hf.load(tmp_path).model.layers[1].mlp.experts.gate_up_proj_scale
    assert_identical(scales, experts.gate_up_proj_scale[:, ::48].repeat_interleave(48, 1))


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        ("", {"quant_method": "gptq"}, "'gptq'"),
        ("", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("", {"config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        ("", {"config_groups": [1]}, "malformed"),
        ("group", {"format": "pack-quantized"}, "pack-quantized"),
        ("group", {"output_activations": {"num_bits": 8}}, "output_activations"),
        ("weights", {"num_bits": 3}, "W3A8"),
        ("weights", {"type": "float"}, "FP8"),
        ("weights", {"dynamic": True}, "dynamic weights"),
    ],
)
def test_other_schemes_are_refused_by_name(part, changes, words, tmp_path):
    def change(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        {"": config["quantization_config"], "group": group, **group}[part].update(changes)

    save(tmp_path)
    edit_json(tmp_path / "config.json", change)
    with pytest.raises(ValueError, match=f"config.json: .*{words}"):
        hf.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{DOWN}.weight_scale": None}, "weight_scale` is missing"),
        ({f"{DOWN}.weight": None}, "has no int8 weight"),
        ({f"{DOWN}.weight": torch.ones(32, 48)}, "has no int8 weight; that is F32"),
        ({f"{DOWN}.weight": torch.ones(32, 40, dtype=torch.int8)}, r"needs \[32, 48\]"),
        ({f"{DOWN}.weight_scale": torch.ones(32, 2)}, r"must be floats of shape \[32, 1\]"),
        ({f"{DOWN}.weight_scale": torch.full((32, 1), torch.nan)}, "NaN"),
        ({f"{DOWN}.input_scale": torch.ones(1)}, "another scheme"),
        ({f"{DOWN}.weight_zero_point": torch.ones(32, 1).char()}, "another scheme"),
        ({f"{DOWN}.weight_scale": torch.ones(1, 48)}, "a scale per input"),
        ({f"{DOWN}.weight_scale": torch.arange(32.0)[:, None]}, "a scale of zero"),
        ({"model.norm.weight": torch.ones(32).int()}, "is I32, but must be floats"),
        ({"model.norm.weight": None}, "`model.norm.weight` is missing"),
        ({"model.norm.weight": torch.ones(3)}, r"needs \[32\]"),
        ({"a.weight": torch.ones(1, 1).char(), "a.weight_scale": torch.ones(1)}, "no such linear"),
    ],
)
def test_an_inconsistent_file_is_named(changes, words, tmp_path):
    def change(tensors):
        tensors.update(changes)
        for name in [name for name, value in changes.items() if value is None]:
            del tensors[name]

    save(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", change)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{words}"):
        hf.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "layer"),
    [("llama", "down_proj"), ("gpt2", "c_fc"), ("mixtral", "w2"), ("gpt_oss", "down_proj")],
)
def test_codes_without_their_scale_are_refused(kind, layer, dtype, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if layer in name and name.endswith("_scale")]:
            del tensors[name]
            tensors[name.removesuffix("_scale")] = tensors[name.removesuffix("_scale")].to(dtype)

    save(tmp_path, kind)
    edit_tensors(tmp_path / "model.safetensors", change)
    with pytest.raises(ValueError, match=f"{layer}.*(must be floats|without their scale)"):
        hf.load(tmp_path)


def test_a_row_of_zeros_may_have_a_scale_of_zero(tmp_path):
    def change(tensors):
        tensors[f"{DOWN}.weight"][3] = tensors[f"{DOWN}.weight_scale"][3] = 0

    save(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", change)
    assert logits(hf.load(tmp_path)).isfinite().all()


def test_the_scheme_may_stand_in_the_text_config(tmp_path):
    def move(config):
        config["text_config"]["quantization_config"] = config.pop("quantization_config")

    model = save(tmp_path, "llava")
    edit_json(tmp_path / "config.json", move)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


def test_int8_weights_under_a_float_config_are_named(tmp_path):
    save(tmp_path)
    edit_json(tmp_path / "config.json", methodcaller("pop", "quantization_config"))
    with pytest.raises(ValueError, match=r"is int8, but config\.json has no quantization_config"):
        hf.load(tmp_path)


def test_experts_that_are_stored_transposed_open(tmp_path):
    def transpose(tensors):
        tensors.update({n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n})

    model = save(tmp_path, "qwen3_vl_moe")
    edit_tensors(tmp_path / "model.safetensors", transpose)
    assert_identical(logits(hf.load(tmp_path)), logits(model))


def test_llama4_opens_with_an_int8_linear_layer_per_expert(tmp_path):
    model = tiny("llama4_text")
    block = model.model.layers[1].feed_forward
    block.experts = SequentialLlama4TextExperts(model.config)
    compress_with_the_package(model, tmp_path / "first", ignore=["lm_head", "re:.*router"])
    ours = hf.load(tmp_path / "first")
    assert isinstance(ours.model.layers[1].feed_forward.experts[3].up_proj, QuantLinear)
    theirs = type(model).from_pretrained(tmp_path / "first")
    assert relative_error(logits(ours), logits(theirs)) < 0.04
    ours.save_pretrained(tmp_path / "second")
    assert_identical(logits(hf.load(tmp_path / "second")), logits(ours))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 10**8}, "`num_hidden_layers` is 100000000, and the limit is 1024"),
        ({"text_config": {"n_layer": 10**8}}, "`n_layer` is 100000000"),
        ({"num_labels": 10**9}, "`num_labels` is 1000000000"),
        ({"vocab_size": 10**10}, "it describes 320,000,0.* weights, but only .* are stored"),
    ],
)
def test_a_config_of_absurd_size_is_refused_at_once(changes, words, tmp_path):
    save(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=f"config.json: {words}"):
        hf.load(tmp_path)


def test_tied_weights_and_labels_do_not_count_against_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("opwright.hf.checkpoint._pretrained._MAX_MISSING", 0)
    model = save(tmp_path)
    edit_json(tmp_path / "config.json", methodcaller("update", {"label2id": {"depth": 5000}}))
    # The tied head, were it counted, would outweigh the stored scales.
    assert_identical(logits(hf.load(tmp_path)), logits(model))


def test_names_from_files_are_shown_as_text(tmp_path):
    name, shown = "a\x1b[2Jb", r"a\\x1b\[2Jb"
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    for edit, path, changes in [
        (edit_tensors, weights, {name: torch.ones(2, 2).char()}),
        (edit_json, config, {"architectures": [name]}),
        (edit_json, config, {"model_type": name}),
    ]:
        save(tmp_path)
        edit(path, methodcaller("update", changes))
        with pytest.raises(ValueError, match=shown) as caught:
            hf.load(tmp_path)
        assert "\x1b" not in "".join(traceback.format_exception(caught.value))
    save(tmp_path)
    edit_tensors(weights, methodcaller("update", {name: torch.ones(2)}))
    with pytest.warns(UserWarning, match=shown):
        hf.load(tmp_path)


def test_damaged_and_missing_files_are_named(tmp_path):
    save(tmp_path, max_shard_size="10KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    for path in (shard, tmp_path / "config.json", tmp_path / "model.safetensors.index.json"):
        whole = path.read_bytes()
        for length in (0, 20, len(whole) - 5):
            path.write_bytes(whole[:length])
            with pytest.raises(ValueError, match=path.name):
                hf.load(tmp_path)
        path.write_bytes(whole)
    edit_tensors(shard, dict.popitem)
    with pytest.raises(ValueError, match=f"{shard.name}: .* is missing"):
        hf.load(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        hf.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        hf.load(tmp_path / "absent")


def test_the_example_generates(download):
    folder = download("openai-community/gpt2")
    done = run(
        sys.executable,
        ROOT / "examples/generate.py",
        "--model",
        folder,
        "--tokens",
        4,
        "The capital of",
    )
    assert "The capital of" in done.stdout
    assert "tokens a second" in done.stdout
