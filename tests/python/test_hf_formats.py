"""opwright.hf.load on whole low-bit checkpoints, beside the float model with the same weights."""

import copy
import json
import pickle
import shutil
import warnings
from operator import methodcaller

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import hf_formats
from hf_formats import LAYERS, awq, by_the_package, fp8, gptq, write_checkpoint
from hf_models import edit_json, edit_tensors, logits, relative_error, tiny
from opwright import hf
from opwright.hf.checkpoint._pretrained import read_model
from opwright.hf.layers._experts import GroupExperts, QuantExperts
from opwright.hf.layers._separate_experts import SeparateExperts
from opwright.nn import GroupEmbedding, GroupLinear, QuantLinear
from support import assert_identical

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:test_hf_formats", "ignore:.*Opwright ignores"
)

DOWN = "model.layers.1.mlp.down_proj"
EXPERTS = r"experts\.\d"
SIZES = {"hidden_size": 64, "intermediate_size": 96}
ROUTED = {"moe_intermediate_size": 32}
MODELS = {
    "llama": SIZES,
    "untied": SIZES | {"tie_word_embeddings": False},
    "mixtral": SIZES,
    "qwen3_moe": SIZES | ROUTED,
    "gpt_oss": SIZES,
    "deepseek_v3": SIZES | ROUTED,
    "deepseek_v4": SIZES | ROUTED,
}


@pytest.fixture(scope="module")
def float_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("floats")


@pytest.fixture
def write(float_folders, tmp_path):
    """Returns the quantized checkpoint's folder. The exact weights are in `floats` beside it."""

    def write(kind, writers, config=None):
        if not (float_folders / kind).exists():
            model = tiny("llama" if kind == "untied" else kind, **MODELS.get(kind, {}))
            model.save_pretrained(float_folders / kind)
        shutil.copytree(float_folders / kind, tmp_path / "floats")
        write_checkpoint(tmp_path / "floats", tmp_path / "low", writers, config)
        return tmp_path / "low"

    return write


def check(model, folder, tolerance=2e-5):
    """With float activations only rounding differs. Returns the model, as it was."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, GroupLinear | GroupExperts):
            module.activations = "float"
    want = type(model).from_pretrained(folder.with_name("floats"))
    assert relative_error(logits(twin), logits(want)) < tolerance
    return model


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def stored_bytes(folder):
    data = (folder / "model.safetensors").read_bytes()
    return len(data) - int.from_bytes(data[:8], "little")


# ---- Each format ----

OWN = {
    "gptq": gptq(sym=True),
    "gptq, reordered": gptq(group_size=64, desc_act=True),
    "gptq v2, 8 bits": gptq(8, -1, version=2),
    "awq": awq(32),
    "g_idx": hf_formats.packed_with_order(),
    "fp8 blocks": fp8((48, 48)),
    "fp8 tensors": fp8(None, "weight_scale"),
    "modelopt": hf_formats.modelopt(),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_format_opens_with_its_weights(kind, name, write):
    folder = write(kind, {LAYERS: OWN[name]})
    model = check(hf.load(folder), folder)
    assert (count(model, GroupLinear), count(model, GroupExperts)) == (
        (14, 0) if kind == "llama" else (8, 2)
    )


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 16}),
        ("W4A8", {"group_size": 32}),
        ("W8A16", {"group_size": None, "strategy": "channel", "symmetric": False}),
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {"block_structure": [48, 48]}),
        ("MXFP4", {}),
        ("MXFP8", {}),
        ("NVFP4", {}),
    ],
)
def test_experts_and_layers_of_the_package_open(preset, changes, write):
    folder = write("qwen3_moe", {LAYERS: by_the_package(preset, **changes)})
    # The package dequantizes NVFP4 in bfloat16.
    model = check(hf.load(folder), folder, 1e-2 if preset == "NVFP4" else 2e-5)
    assert (count(model, GroupLinear), count(model, GroupExperts)) == (8, 2)


def test_a_mixed_model_that_the_package_wrote_whole_opens(tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    model = tiny("qwen2", hidden_size=128, intermediate_size=128)
    presets = {"W4A16": ["Linear"], "W8A8": ["re:.*[qk]_proj"], "FP8_DYNAMIC": [DOWN]}
    config = quantization.QuantizationConfig(config_groups=presets, ignore=["re:.*v_proj"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            hf_formats.observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    ours = hf.load(tmp_path)
    assert (count(ours, GroupLinear), count(ours, QuantLinear)) == (9, 4)
    for name, layer in ours.named_modules():
        if isinstance(layer, GroupLinear):
            assert layer.weight.equal(model.get_submodule(name).weight)
    assert relative_error(logits(ours), logits(model)) < 0.05


def test_no_weight_passes_through_floats_or_grows(write):
    class NoFloatWeights(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if torch.is_tensor(out) and out.is_cpu and out.is_floating_point():
                assert out.shape[-2:] not in [(64, 96), (192, 64)]
            return out

    folder = write("mixtral", {LAYERS: gptq(group_size=32, desc_act=True)})
    with NoFloatWeights():
        model = hf.load(folder)
    in_memory = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert in_memory < 1.1 * stored_bytes(folder)


def test_a_loaded_model_generates_and_is_saved_as_it_is(write, tmp_path):
    model = hf.load(write("mixtral", {LAYERS: gptq(desc_act=True)}), dtype="bfloat16")
    assert model.generate(torch.tensor([[3, 4]]), max_new_tokens=2).shape == (1, 4)
    model.save_pretrained(tmp_path / "again")
    assert b"experts.3.w2.weight_packed" in (tmp_path / "again/model.safetensors").read_bytes()
    assert_identical(logits(hf.load(tmp_path / "again")), logits(model))


# ---- Families ----


def test_gpt_oss_opens(write):
    folder = write("gpt_oss", {r"experts\.\w+_proj$": hf_formats.gpt_oss()})
    assert count(check(hf.load(folder), folder), GroupExperts) == 2


@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoe", "qwen3_vl_moe"])
def test_stacks_of_fp8_open_in_either_layout(kind, write):
    folder = write(kind, {r"experts\.\w+_proj$|put_linear": fp8()})
    assert count(check(hf.load(folder), folder), GroupExperts) == 2


def test_a_layer_for_each_expert_opens_where_floats_are_stacks(write, tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            owner, _, own = name.rpartition(".")
            parts = ["down"] if own == "down_proj" else ["gate", "up"]
            for index, matrix in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{owner}.{index}.{part}_proj.weight"] = rows.clone()

    floats = write("qwen3_vl_moe", {"lm_head": awq()}).with_name("floats")
    edit_tensors(floats / "model.safetensors", unstack)
    write_checkpoint(floats, tmp_path / "each", {rf"layers\.0\..*{EXPERTS}": awq()})
    model, exact = hf.load(tmp_path / "each"), load_file(floats / "model.safetensors")
    name = "model.language_model.layers.{}.mlp.experts"
    first, second = (model.get_submodule(name.format(layer)) for layer in (0, 1))
    assert (type(second.down_proj), count(model, GroupExperts)) == (torch.nn.Parameter, 1)
    low_bit = [groups.dequantize() for groups in first._matrices()["gate_up_proj"].each()]
    for layer, stack in enumerate((low_bit, second.gate_up_proj.detach())):
        parts = [exact[f"{name.format(layer)}.2.{part}_proj.weight"] for part in ("gate", "up")]
        assert stack[2].equal(torch.cat(parts))
    model.save_pretrained(tmp_path / "again")
    assert_identical(logits(hf.load(tmp_path / "again")), logits(model))


def test_deepseek_v3_opens_without_its_layer_for_more_tokens(write):
    def add_layer(tensors):
        last = {name: value for name, value in tensors.items() if "layers.1." in name}
        tensors |= {name.replace("layers.1.", "layers.2."): t.clone() for name, t in last.items()}

    folder = write("deepseek_v3", {rf"{LAYERS}|with_mqa\.weight": fp8((32, 32))})
    edit_tensors(folder / "model.safetensors", add_layer)
    with pytest.warns(UserWarning, match=r"has no use for model\.layers\.2\."):
        model = hf.load(folder)
    assert count(check(model, folder), GroupExperts) == 1


@pytest.mark.parametrize("is_at_the_top", [False, True])
def test_deepseek_v4_opens_with_fp4_experts_and_fp8_layers(is_at_the_top, write):
    def move(config):
        config["expert_dtype"] = config["quantization_config"].pop("expert_dtype")

    layers = fp8(role="scale", is_e8m0=True)
    writers = {EXPERTS: hf_formats.deepseek_fp4(), "compressor|weights_proj": None, LAYERS: layers}
    folder = write("deepseek_v4", writers)
    if is_at_the_top:
        edit_json(folder / "config.json", move)
    with pytest.warns(UserWarning, match="o_a_proj` and 2 more: made float, since it has a `forw"):
        model = hf.load(folder)
    assert count(check(model, folder), GroupExperts) == 3


@pytest.mark.parametrize(("kind", "layers"), [("nomic_bert", "Wqkv"), ("llama4_text", LAYERS)])
def test_layers_that_are_stored_joined_or_renamed_open(kind, layers, write):
    folder = write(kind, {layers: gptq(desc_act=True)})
    assert count(check(hf.load(folder), folder), GroupLinear) >= 6


def test_conv1d_layers_open(write):
    def transposed(weight):
        tensors, exact = gptq().write(weight.T)
        return tensors, exact.T

    folder = write("gpt2", {r"\.c_\w+\.weight": hf_formats.Writer(gptq().config, transposed)})
    assert count(check(hf.load(folder), folder), GroupLinear) == 8


# ---- Mixtures of schemes ----


def test_gptq_overrides_apply_by_name(write):
    overrides = {r"-:.*v_proj": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 32, "sym": False}}
    writers = {"v_proj": None, "mlp": gptq(8, 32), f"{LAYERS}|lm_head": gptq(sym=True)}
    folder = write(
        "untied", writers, gptq(sym=True).config | {"dynamic": overrides, "lm_head": True}
    )
    model = check(hf.load(folder), folder)
    assert (model.get_submodule(DOWN).groups().bits, model.lm_head.groups().bits) == (8, 4)
    assert isinstance(model.model.layers[0].self_attn.v_proj, torch.nn.Linear)


def test_a_layer_without_its_zeros_does_not_pass_for_one_of_another_scheme(write):
    with_zeros = by_the_package("W4A16_ASYM", group_size=32)
    with_zeros.config["config_groups"]["group_0"]["targets"] = ["re:.*down_proj"]
    folder = write("llama", {"down": with_zeros, LAYERS: by_the_package("W4A16", group_size=32)})
    check(hf.load(folder), folder)
    edit_tensors(folder / "model.safetensors", methodcaller("pop", f"{DOWN}.weight_zero_point"))
    with pytest.raises(ValueError, match="weight_zero_point` is missing"):
        hf.load(folder)


def test_each_layer_of_experts_has_its_own_scheme(write):
    w8a8, nvfp4 = by_the_package("W8A8"), by_the_package("NVFP4A16")
    folder = write("mixtral", {rf"\.0\..*{EXPERTS}": w8a8, r"\.w2": w8a8, EXPERTS: nvfp4})
    model = check(hf.load(folder), folder, 0.02)
    assert (count(model, QuantExperts), count(model, GroupExperts)) == (1, 1)


@pytest.mark.parametrize(
    ("writers", "words"),
    [
        ({EXPERTS: gptq(desc_act="each")}, "differ in their `order`"),
        ({r"experts\.2": gptq(8), EXPERTS: gptq()}, "its experts are quantized differently"),
        ({r"\.w2": None, EXPERTS: gptq()}, "stored as floats"),
    ],
)
def test_experts_without_one_form_run_one_by_one(writers, words, write, tmp_path):
    config = writers[EXPERTS].config | {"dynamic": {r".*experts\.2": {"bits": 8}}}
    folder = write("mixtral", writers, config)
    with pytest.warns(UserWarning, match=f"experts` and 1 more: run one by one.*{words}"):
        model = check(hf.load(folder), folder)
    assert count(model, SeparateExperts) == 2
    assert_identical(logits(pickle.loads(pickle.dumps(model))), logits(model))
    model.save_pretrained(tmp_path / "again")
    with pytest.warns(UserWarning, match="run one by one"):
        assert_identical(logits(hf.load(tmp_path / "again")), logits(model))


def test_a_quantized_router_becomes_float_and_we_say_so(write):
    folder = write("mixtral", {rf"{LAYERS}|\.gate\.": gptq()})
    with pytest.warns(
        UserWarning, match="gate` and 1 more: made float, since .* MixtralTopKRouter"
    ):
        check(hf.load(folder), folder)


def test_a_layer_whose_weight_is_read_becomes_float_and_we_say_so(write):
    folder = write("t5", {r"\.w[io]\.weight": gptq()})
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = check(hf.load(folder), folder)
    assert [str(w.message) for w in caught if "made float, since the model reads" in str(w.message)]
    assert count(model, GroupLinear) == 4


# ---- Embeddings ----


@pytest.mark.parametrize(
    "stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]]
)
@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_a_tied_embedding_and_head_share_their_matrix(kind, stored, write):
    def store(tensors):
        for name in [name for name in tensors if "embed_tokens" in name]:
            value, role = tensors.pop(name), name.rpartition(".")[2]
            tensors |= {f"{layer}.{role}": value.clone() for layer in stored}

    folder = write(kind, {"embed_tokens": hf_formats.packed_with_order()})
    edit_tensors(folder / "model.safetensors", store)
    model = check(hf.load(folder), folder)
    assert (count(model, GroupEmbedding), count(model, GroupLinear)) == (1, 1)
    assert sum(buffer.dtype == torch.uint8 for buffer in model.buffers()) == 1


@pytest.mark.parametrize("layers", ["embed_tokens", "lm_head", "embed_tokens|lm_head"])
def test_an_embedding_and_a_head_that_differ_stay_apart(layers, write):
    folder = write("untied", {layers: hf_formats.packed_with_order()})
    edit_json(folder / "config.json", methodcaller("update", tie_word_embeddings=True))
    model = hf.load(folder)
    model.tie_weights()
    assert count(check(model, folder), GroupEmbedding | GroupLinear) == len(layers.split("|"))


def test_a_tied_head_may_repeat_the_scales_but_not_change_them(write):
    def add_scale(factor):
        def add(tensors):
            tensors["lm_head.weight_scale"] = tensors["model.embed_tokens.weight_scale"] * factor

        edit_tensors(folder / "model.safetensors", add)

    folder = write("llama", {"embed_tokens": by_the_package("W8A8")})
    add_scale(1)
    assert isinstance(check(hf.load(folder), folder).lm_head, GroupLinear)
    add_scale(2)
    with pytest.raises(ValueError, match=r"`lm_head\.weight_scale` differs from"):
        hf.load(folder)


# ---- Files as people have them ----


@pytest.mark.parametrize(
    ("writer", "name", "settings"),
    [
        (
            gptq(),
            "quantize_config.json",
            {"bits": 4, "group_size": 16, "model_file_base_name": "gptq_model-4bit-16g"},
        ),
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
        (
            hf_formats.modelopt(),
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": None}},
        ),
    ],
)
def test_the_settings_may_be_in_a_file_of_their_own(writer, name, settings, write):
    folder = write("llama", {LAYERS: writer})
    edit_json(folder / "config.json", methodcaller("pop", "quantization_config"))
    (folder / name).write_text(json.dumps(settings))
    if stem := settings.get("model_file_base_name"):
        (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    check(hf.load(folder), folder)


def test_codes_and_floats_both_come_from_the_file_that_the_config_names(write):
    def change(tensors):
        tensors[f"{DOWN}.scales"] *= 2

    folder = write("llama", {LAYERS: gptq()})
    shutil.copy(folder / "model.safetensors", folder / "new.safetensors")
    edit_tensors(folder / "model.safetensors", change)
    edit_json(
        folder / "config.json", methodcaller("update", transformers_weights="new.safetensors")
    )
    check(hf.load(folder), folder)


def test_an_adapter_of_a_quantized_layer_is_refused(write, monkeypatch):
    def read_with_adapter(*arguments):
        model, report = read_model(*arguments)
        model.set_submodule(DOWN, torch.nn.ModuleDict({"base_layer": model.get_submodule(DOWN)}))
        return model, report

    monkeypatch.setattr("opwright.hf.checkpoint._load.read_model", read_with_adapter)
    with pytest.raises(ValueError, match=f"low: it holds an adapter for `{DOWN}`"):
        hf.load(write("llama", {LAYERS: gptq()}))


def test_the_version_of_gptq_may_be_in_that_file_alone(write):
    config = gptq().config | {"quant_method": "GPTQ", "checkpoint_format": None, "dynamic": None}
    folder = write("llama", {LAYERS: gptq(version=2)}, config)
    (folder / "quantize_config.json").write_text('{"format": "GPTQ_V2"}')
    check(hf.load(folder), folder)
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(format="gptq"))
    with pytest.raises(ValueError, match=r"quantize_config\.json: its `checkpoint_format` is not"):
        hf.load(folder)


def test_zeros_for_a_bias_are_dropped_and_an_all_ones_zero_is_doubted(write):
    def change(tensors):
        tensors[f"{DOWN}.bias"] = torch.zeros(64)
        tensors[f"{DOWN}.qzeros"][0, 0] |= 15

    folder = write("llama", {LAYERS: gptq()})
    edit_tensors(folder / "model.safetensors", change)
    with pytest.warns(UserWarning, match=f"`{DOWN}`: an all-ones field") as caught:
        hf.load(folder)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("writer", "changes", "words"),
    [
        (gptq(), {f"{DOWN}.bias": torch.ones(64)}, "bias` is not zero"),
        (gptq(), {f"{DOWN}.weight": torch.rand(64, 96)}, "weight` is stored beside"),
        (gptq(), {f"{DOWN}.qweight": None}, "belongs to another scheme"),
        (awq(), {f"{DOWN}.g_idx": torch.zeros(96).int()}, "g_idx` belongs to another scheme"),
        (awq(), {"model.layers.0.mlp.act.scales": torch.ones(96)}, "scales` belongs to another"),
        (fp8(), {f"{DOWN}.weight": torch.rand(64, 96)}, "has no quantized weight; that is F32"),
        (fp8(), {f"{DOWN}.pre_quant_scale": torch.ones(96)}, "belongs to another scheme"),
        (
            fp8(),
            {f"{DOWN}.weight": torch.ones(64, 80).to(torch.float8_e4m3fn)},
            r"needs \[64, 96\]",
        ),
        (fp8(), {f"{DOWN}.weight": None, f"{DOWN}.weight_scale_inv": None}, "weight` is missing"),
    ],
)
def test_a_tensor_that_would_be_ignored_or_misread_is_named(writer, changes, words, write):
    def change(tensors):
        tensors |= changes
        for name in [name for name, value in changes.items() if value is None]:
            del tensors[name]

    folder = write("llama", {LAYERS: writer})
    edit_tensors(folder / "model.safetensors", change)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{words}"):
        hf.load(folder)


@pytest.mark.parametrize("gone", ["experts.1.w3.", "experts.3.", "0.block_sparse_moe.experts"])
def test_missing_experts_are_named(gone, write):
    def drop(tensors):
        for name in [name for name in tensors if gone in name]:
            del tensors[name]

    folder = write("mixtral", {LAYERS: awq()})
    edit_tensors(folder / "model.safetensors", drop)
    with pytest.raises(ValueError, match=r"model\.safetensors: .*experts"):
        hf.load(folder)


def test_codes_under_a_float_config_are_named(write):
    folder = write("llama", {LAYERS: awq()})
    edit_json(folder / "config.json", methodcaller("pop", "quantization_config"))
    with pytest.raises(ValueError, match=r"qweight` is quantized, but config\.json has no"):
        hf.load(folder)
