"""A saved low-bit model is the model, in opwright.hf.load and in transformers, or it raises."""

import copy
import dataclasses
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from group_formats import FORMATS
from hf_low_bit import make_low_bit
from hf_models import logits, relative_error, tiny, tokens
from opwright import hf
from opwright.hf.checkpoint import _compressed, _low_bit_config
from opwright.nn import GroupEmbedding, GroupLinear
from support import assert_identical

SIZES = {"intermediate_size": 64, "num_hidden_layers": 1}
IS_OLD = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
renames = pytest.mark.skipif(IS_OLD, reason="it casts no scales that it renames, and then raises")


def saved(folder, kind, sizes=SIZES, **formats):
    """The model, and a float one with the same weights."""
    model = tiny(kind, **sizes)
    exact = make_low_bit(model, **formats)
    model.save_pretrained(folder)
    return model, exact


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_we_open(folder, model):
    loaded = hf.load(folder)
    assert_identical(logits(loaded), logits(model))
    assert hf.accelerate(loaded).replaced == hf.accelerate(model).replaced
    assert loaded.get_memory_footprint() == model.get_memory_footprint()


def assert_they_open(folder, exact, bound=1e-5):
    theirs, report = type(exact).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert relative_error(logits(theirs), logits(exact)) < bound


def assert_they_refuse(folder, model, words):
    with pytest.raises(ValueError, match="open_with_opwright_hf_load"):
        type(model).from_pretrained(folder)
    assert re.search(f'transformers cannot read [^"]*{words}', (folder / "config.json").read_text())


# ---- Formats ----


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_of_a_linear_layer(name, tmp_path):
    sizes = SIZES | {"intermediate_size": 64 if "fp4" in name else 80, "tie_word_embeddings": False}
    model = tiny("llama", **sizes)
    if is_fp4 := "fp4" in name:  # which transformers expands to bfloat16 in any model
        rotary = copy.deepcopy(model.model.rotary_emb)
        model.bfloat16().model.rotary_emb = rotary
    exact = make_low_bit(model, layers=name, ends=None)
    model.save_pretrained(tmp_path)
    assert_we_open(tmp_path, model)
    if words := {"int4 reordered": "reordered", "int4 in groups of 32": "row of 80"}.get(name):
        assert_they_refuse(tmp_path, model, words)
    else:
        assert_they_open(tmp_path, exact, 0.02 if is_fp4 else 1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("mixtral", "int4", None),
        ("mixtral", "int4 in groups of 32", None),  # which is a whole row of one matrix
        ("mixtral", "fp8", None),
        ("mixtral", "mxfp4", None),
        ("mixtral", "int4 with zeros", "experts with zeros"),
        ("mixtral", "nvfp4", "a global scale"),
        ("granitemoe", "int4 with zeros", "stored as stacks"),
        ("granitemoe", "nvfp4", "stored as stacks"),
        ("gpt_oss", "mxfp4", "stored as stacks"),
        ("gpt_oss", "int4 reordered", "reordered"),
        ("gpt_oss", "fp8", "stored as stacks"),
        ("gpt_oss", "fp8 in blocks", "stored as stacks"),
    ],
)
def test_experts(kind, name, words, tmp_path):
    is_square = kind == "gpt_oss"  # as its real ones are, whose stacks are transposed
    sizes = SIZES | {"hidden_size": 64 if is_square else 32}
    model, exact = saved(tmp_path, kind, sizes, experts=name)
    assert_we_open(tmp_path, model)
    if words:
        assert_they_refuse(tmp_path, model, words)
    else:
        assert_they_open(tmp_path, exact, 2**-8)  # it multiplies in the dtype of the scales


@pytest.mark.parametrize(
    ("kind", "block"), [("mixtral", "mlp"), ("granitemoe", "block_sparse_moe")]
)
def test_a_quantizer_can_ask_whether_transformers_reads_the_experts(kind, block):
    is_read = _low_bit_config.reads_experts(tiny(kind, **SIZES), f"model.layers.0.{block}.experts")
    assert is_read == (kind == "mixtral")


def test_the_packed_words_are_those_of_the_format():
    groups = GroupLinear(8, 8, group_size=8).groups()
    codes = torch.tensor([0x50, 0x87, 0xA9, 0xFD], dtype=torch.uint8).expand(8, 4)
    zero = torch.tensor([0, 5, 7, 8, 9, 10, 13, 15], dtype=torch.uint8)[:, None]
    tensors = _compressed.tensors_of(dataclasses.replace(groups, codes=codes, zero=zero))
    word = 0xFDA98750 - (1 << 32)
    assert tensors["weight_packed"].tolist() == [[word]] * 8
    assert tensors["weight_zero_point"].tolist() == [[word]]


# ---- Families and ties ----


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2",
        "bert",
        "nomic_bert",
        "bart",
        *(pytest.param(k, marks=renames) for k in ("gpt_neox", "llava")),
    ],
)
def test_families_with_other_names_and_ties(kind, tmp_path):
    model, exact = saved(tmp_path, kind, {})
    assert_we_open(tmp_path, model)
    assert_they_open(tmp_path, exact)


def test_conv1d_is_beyond_transformers(tmp_path):
    model, _ = saved(tmp_path, "gpt2")
    assert_we_open(tmp_path, model)
    assert_they_refuse(tmp_path, model, "Conv1D")


@pytest.mark.parametrize("name", ["int8 with zeros", "int4", "fp8"])
def test_a_tied_matrix_is_stored_once(name, tmp_path):
    model, exact = saved(tmp_path, "llama", ends=name)
    config, stored = read_config(tmp_path), load_file(tmp_path / "model.safetensors")
    assert config["tie_word_embeddings"]
    assert [key for key, t in stored.items() if t.shape == (96, 32)] == [
        "model.embed_tokens.weight"
    ]
    formats = "mixed-precision" if name == "fp8" else "pack-quantized"
    assert config["quantization_config"]["format"] == formats
    assert_we_open(tmp_path, model)
    assert_they_open(tmp_path, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_gives_its_rows_in_transformers_before_any_call(dtype, is_tied, tmp_path):
    model = tiny("llama", **SIZES, tie_word_embeddings=is_tied).to(dtype)
    model.model.embed_tokens.weight.data[0] = 0
    hf.accelerate(model, "w4a8")
    model.save_pretrained(tmp_path)
    table = model.model.embed_tokens
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_identical(theirs.get_input_embeddings()(tokens()).detach(), table(tokens()))
    assert_identical(hf.load(tmp_path).model.embed_tokens.groups().codes, table.groups().codes)


@pytest.mark.parametrize("scheme", ["w4a8", "w8a8"])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("again", [None, "w4a8"])
def test_accelerating_what_transformers_has_opened_points_to_load(scheme, has_run, again, tmp_path):
    model = tiny("llama", **SIZES)
    hf.accelerate(model, scheme)
    model.save_pretrained(tmp_path)
    theirs, twin = (type(model).from_pretrained(tmp_path) for _ in range(2))
    if has_run:
        logits(theirs)
    with pytest.warns(UserWarning, match=r"hf\.load or opwright\.hf\.register opens"):
        hf.accelerate(theirs, again, **({"quantize_head": False} if again else {}))
    assert relative_error(logits(theirs), logits(twin)) < 0.02  # their int8 activations may flip


@pytest.mark.parametrize(
    "options",
    [{"quantize": "w8a8"}, {"group_size": 16}, {"skip": "mlp"}, {"calibration": tokens()}],
)
def test_options_that_come_too_late_are_reported(options):
    model = tiny("llama", **SIZES)
    hf.accelerate(model, "w4a8")
    with pytest.warns(UserWarning, match="9 layers are low-bit already"):
        hf.accelerate(model, **{"quantize": "w4a8"} | options)


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "model.safetensors").write_text("version 1\noid sha256:00\nsize 9\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        hf.load(tmp_path)


def test_an_embedding_whose_values_fit_no_codes_is_refused(tmp_path):
    saved(tmp_path, "llama", ends="int4")
    stored = load_file(tmp_path / "model.safetensors")
    stored["model.embed_tokens.weight"][5, 3] += stored["model.embed_tokens.weight_scale"][5, 0] / 3
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"embed_tokens\.weight` is not made of multiples"):
        hf.load(tmp_path)


@pytest.mark.parametrize("part", ["lm_head", "embed_tokens"])
def test_half_of_a_tie_may_be_put_in_by_hand(part, tmp_path):
    model = tiny("llama", **SIZES)
    owner, cls = (model, GroupLinear) if part == "lm_head" else (model.model, GroupEmbedding)
    setattr(owner, part, cls.from_float(getattr(owner, part)))
    model.save_pretrained(tmp_path)
    hf.accelerate(model)
    assert_we_open(tmp_path, model)
    getattr(owner, part).activations = "float"
    assert_they_open(tmp_path, model)


def test_int8_and_float_layers_beside_low_bit_ones(tmp_path):
    model = tiny("llama")
    hf.accelerate(model.model.layers[0], "w8a8")
    down = model.model.layers[1].mlp.down_proj
    make_low_bit(model)
    model.model.layers[1].mlp.down_proj = down
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert_we_open(tmp_path, model)
    assert_they_open(tmp_path, model, 0.05)  # each rounds the activations in its own way


@renames
def test_a_base_model_is_saved_and_opened_apart(tmp_path):
    model, exact = saved(tmp_path / "whole", "llama")
    model.model.save_pretrained(tmp_path / "base")
    assert_identical(hf.load(tmp_path / "base")(tokens())[0], model.model(tokens())[0])
    for name in "whole", "base":
        theirs = transformers.AutoModel.from_pretrained(tmp_path / name)
        torch.testing.assert_close(theirs(tokens())[0], exact.model(tokens())[0])


@pytest.mark.skipif(IS_OLD, reason="it dequantizes each layer by its own scheme")
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_dequantizing_with_one_scheme_for_all_raises(tmp_path):
    model, _ = saved(tmp_path, "qwen2", SIZES | {"hidden_size": 64})
    config = transformers.CompressedTensorsConfig(dequantize=True)
    with pytest.raises(RuntimeError, match="conversion"):
        type(model).from_pretrained(tmp_path, quantization_config=config)


# ---- The folder ----


def test_nothing_is_left_of_another_quantizers_settings(tmp_path):
    model = tiny("llama", **SIZES)
    make_low_bit(model)
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    assert "quantize_config.json" not in before
    assert b"gptq" not in before["config.json"]
    model.config.save_pretrained(tmp_path)
    assert (
        read_config(tmp_path)["quantization_config"]
        == (json.loads(before["config.json"])["quantization_config"])
    )


def test_a_float_model_with_the_same_config_is_saved_as_float(tmp_path):
    model, _ = saved(tmp_path, "llama")
    type(model)(model.config).save_pretrained(tmp_path / "float")
    assert "quantization_config" not in read_config(tmp_path / "float")


def test_a_refused_save_leaves_the_old_checkpoint(tmp_path):
    model, exact = saved(tmp_path, "llama")
    before, mlp = contents(tmp_path), model.model.layers[0].mlp
    with pytest.raises(ValueError, match="`state_dict` does not fit"):
        model.save_pretrained(tmp_path, state_dict=exact.state_dict())
    state = model.state_dict()
    groups = dataclasses.replace(mlp.up_proj.groups(), channel_scale=torch.rand(64), zero=None)
    mlp.up_proj = GroupLinear.from_groups(groups)
    with pytest.raises(ValueError, match="in another format than its layer"):
        model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=r"up_proj\.weight` cannot be stored"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before
