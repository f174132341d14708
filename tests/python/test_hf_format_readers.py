"""The readers of single low-bit matrices, and of the configs that choose them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import hf_formats
import opwright
from hf_formats import awq, compressed, fp8, gptq, packed_with_order
from opwright.hf.checkpoint._contents import _matrices_in
from opwright.hf.checkpoint._files import DTYPES, read_header
from opwright.hf.checkpoint._schemes import format_of
from support import assert_identical


def groups_in(tensors, config, folder):
    """Of the one matrix or stack that these tensors are."""
    names = {f"layer.{role}": tensor.contiguous() for role, tensor in tensors.items()}
    save_file(names, folder / "layer.safetensors")
    stored = read_header(folder / "layer.safetensors")
    config = json.loads(json.dumps(config))
    (matrix,) = _matrices_in(stored, format_of(config).schemes).values()
    experts = range(matrix.shape[0]) if len(matrix.shape) == 3 else [None]
    return [matrix.read(expert) for expert in experts]


def weight_in(tensors, config, folder):
    return torch.cat([groups.dequantize() for groups in groups_in(tensors, config, folder)])


def test_every_golden_layer_is_reproduced(golden, tmp_path):
    paths = sorted((golden / "low-bit").glob("*.safetensors"))
    assert paths
    for path in paths:
        with safe_open(path, "pt") as file:
            tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
        want = tensors.pop("expected").flatten(0, -2)
        parts = groups_in(tensors, json.loads(metadata["quantization_config"]), tmp_path)
        identity = torch.eye(want.shape[1])
        products = [opwright.group_linear(identity, g.pack(), None, "float").T for g in parts]
        for got in (torch.cat([groups.dequantize() for groups in parts]), torch.cat(products)):
            rtol = 3e-7 if "nvfp4" in path.name else 0  # it has two roundings, in another order
            torch.testing.assert_close(
                got, want, rtol=rtol, atol=0, msg=f"{path.name}: {{}}".format
            )


# ---- Files ----


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_is_read_as_safetensors_wrote_it(shape, tmp_path):
    dtypes = [dtype for name, dtype in DTYPES.items() if not name.endswith("FNUZ")]
    tensors = {str(dtype): (1 + 9 * torch.rand(shape)).to(dtype) for dtype in dtypes}
    save_file(tensors, tmp_path / "all")
    for key, stored in read_header(tmp_path / "all").items():
        assert stored.read().dtype == tensors[key].dtype
        assert stored.read().tolist() == tensors[key].tolist()
        assert stored.is_zero() == (0 in shape)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "I7"},
        {"dtype": ["U8"]},
        {"shape": [-2, -2]},
        {"shape": [4.0]},
        {"shape": [0, 1 << 62, 1 << 62], "data_offsets": [0, 0]},
        {"shape": None},
        {"data_offsets": [1, 5]},
        {"shape": [3], "data_offsets": [0, 3]},
    ],
)
def test_a_damaged_header_is_named(changes, tmp_path):
    entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes
    header, data = json.dumps({"a": entry}).encode(), bytes(4 * any(entry["data_offsets"]))
    (tmp_path / "bad").write_bytes(len(header).to_bytes(8, "little") + header + data)
    with pytest.raises(ValueError, match="bad: truncated or damaged"):
        read_header(tmp_path / "bad")


# ---- Known words ----

CODES = torch.tensor([0.0, 5, 7, 8, 9, 10, 13, 15])
INT4 = {"num_bits": 4, "type": "int", "strategy": "channel"}


def word(value, *shape):
    return torch.full(shape, value).int()


def byte(*values):
    return torch.tensor([values], dtype=torch.uint8)


def test_known_words_of_compressed_tensors(tmp_path):
    tensors = {"weight_packed": word(0xFDA98750, 1, 1), "weight_scale": torch.tensor([[0.5]])}
    tensors["weight_shape"] = torch.tensor([1, 8])
    assert_identical(
        weight_in(tensors, compressed({"weights": INT4}), tmp_path)[0], (CODES - 8) / 2
    )
    asymmetric = compressed({"weights": INT4 | {"symmetric": False}})
    got = weight_in(tensors | {"weight_zero_point": word(3, 1, 1)}, asymmetric, tmp_path)
    assert_identical(got[0], (CODES - 3) / 2)
    old_zeros = {"weight_zero_point": torch.tensor([[-5]], dtype=torch.int8)}
    assert_identical(weight_in(tensors | old_zeros, asymmetric, tmp_path), got)
    tensors |= {"weight_packed": word(0xFF807F00, 1, 1), "weight_shape": torch.tensor([1, 4])}
    got = weight_in(tensors, compressed({"weights": INT4 | {"num_bits": 8}}), tmp_path)
    assert got.tolist() == [[-64, -0.5, 0, 63.5]]


@pytest.mark.parametrize(
    ("version", "zeros", "zero"), [(1, 0x77777777, 8), (2, 0x88888888, 8), (1, 0xFFFFFFFF, 0)]
)
def test_known_words_of_gptq(version, zeros, zero, tmp_path):
    tensors = {"qweight": word(0xFDA98750, 1, 8), "qzeros": word(zeros, 1, 1)}
    tensors["scales"] = torch.full((1, 8), 0.5).half()
    got = weight_in(tensors, gptq(group_size=-1, version=version).config, tmp_path)
    assert got.tolist() == [((CODES - zero) / 2).tolist()] * 8


def test_known_words_of_awq(tmp_path):
    tensors = {"qweight": word(0xFA85D970, 16, 1), "qzeros": word(0x33333333, 1, 1)}
    got = weight_in(tensors | {"scales": torch.full((1, 8), 0.5).half()}, awq().config, tmp_path)
    assert got.T.tolist() == [((CODES - 3) / 2).tolist()] * 16


def test_known_bytes_of_fp8_and_fp4(tmp_path):
    tensors = {"weight": byte(0x38, 0xC4, 0x7E, 0x01).view(torch.float8_e4m3fn)}
    got = weight_in(tensors | {"weight_scale_inv": byte(126)}, fp8().config, tmp_path)
    assert got.tolist() == [[0.5, -1.5, 224, 2**-10]]
    fp4 = {"num_bits": 4, "type": "float", "group_size": 32}
    tensors = {"weight_packed": byte(*[0xA7] * 16), "weight_scale": byte(125)}
    assert weight_in(tensors, compressed({"weights": fp4}), tmp_path).tolist() == [
        [1.5, -0.25] * 16
    ]
    tensors["weight_scale"] = torch.full((1, 2), 3.0).to(torch.float8_e4m3fn)
    tensors["weight_global_scale"] = torch.tensor([8.0])
    got = weight_in(tensors, compressed({"weights": fp4 | {"group_size": 16}}), tmp_path)
    assert got.tolist() == [[2.25, -0.375] * 16]


# ---- Shapes that fill no word, group or block ----


@pytest.mark.parametrize(
    "writer",
    [
        gptq(desc_act=True),
        gptq(8, 32, desc_act=True, version=2),
        gptq(group_size=-1, sym=True),
        gptq(group_size=128),
        awq(32),
        packed_with_order(4),
        packed_with_order(8),
        fp8(),
        fp8(None, "weight_scale"),
        fp8(is_e8m0=True),
    ],
)
@pytest.mark.parametrize("shape", [(8, 48), (19, 75), (40, 7)])
def test_any_shape_is_exact(writer, shape, tmp_path):
    torch.manual_seed(0)
    n = shape[0] + (-shape[0] % 8 if writer.config["quant_method"] == "awq" else 0)
    tensors, want = writer.write(torch.empty(n, shape[1]))
    assert weight_in(tensors, writer.config, tmp_path).equal(want)


def test_a_g_idx_counts_whatever_the_config_says_unless_it_is_unset(tmp_path):
    tensors, want = gptq(desc_act=True).write(torch.empty(8, 48))
    assert weight_in(tensors, gptq().config, tmp_path).equal(want)
    writer = packed_with_order()
    tensors = writer.write(want)[0] | {"weight_g_idx": word(-1, 48)}
    assert groups_in(tensors, writer.config, tmp_path)[0].order is None


# ---- Faults ----


def at(index, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).view(-1)[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("writer", "role", "change", "words"),
    [
        (gptq(), "scales", None, "`layer.scales` is missing"),
        (gptq(desc_act=True), "g_idx", None, "`layer.g_idx` is missing"),
        (gptq(), "scales", torch.t, r"`layer.scales` must be floats of shape \[4, 24\]"),
        (gptq(), "qweight", torch.Tensor.long, "`layer.qweight` must be I32, got I64"),
        (gptq(), "qweight", torch.flatten, "`layer.qweight` must have 2 axes"),
        (gptq(), "scales", at(5, torch.inf), "`layer.scales` has a scale that is NaN or infinite"),
        (gptq(), "g_idx", at(5, 4), "`layer.g_idx` is out of range: it has 4, for 4 groups"),
        (gptq(), "g_idx", at(5, 3), "`layer.g_idx` has unequal groups"),
        (gptq(sym=True), "qzeros", at(2, 0), "`layer.qzeros` has zeros off the middle"),
        (awq(), "qzeros", None, "`layer.qzeros` is missing"),
        (awq(), "scales", at(0, torch.nan), "`layer.scales` has a scale that is NaN"),
        (packed_with_order(), "weight_g_idx", at(0, -1), "is out of range: it has -1"),
        (packed_with_order(), "weight_zero_point", None, "weight_zero_point` is missing"),
        (
            packed_with_order(),
            "weight_shape",
            at(1, 32),
            r"weight_packed` must be I32 of shape \[24, 4\]",
        ),
        (fp8(), "weight", at(7, 0x7F), "`layer.weight` holds NaN"),
        (fp8(), "weight", at(7, 0xFF), "`layer.weight` holds NaN"),
        (fp8(is_e8m0=True), "weight_scale_inv", at(1, 255), "has a scale that is NaN"),
        (
            hf_formats.deepseek_fp4(),
            "scale",
            torch.t,
            r"`layer.scale` must be F8_E8M0 of shape \[24, 2\]",
        ),
        (hf_formats.modelopt(), "weight_scale", at(3, 0x7F), "`layer.weight_scale` holds NaN"),
        (hf_formats.modelopt(), "weight_scale_2", None, "`layer.weight_scale_2` is missing"),
    ],
)
def test_a_damaged_tensor_is_named(writer, role, change, words, tmp_path):
    tensors = writer.write(torch.empty(24, 64))[0]
    old = tensors.pop(role).contiguous()
    with pytest.raises(ValueError, match=f"layer.safetensors: .*{words}"):
        groups_in(tensors | ({role: change(old)} if change else {}), writer.config, tmp_path)


@pytest.mark.parametrize(
    ("writer", "changes", "words"),
    [
        (gptq(), {"bits": 8}, "GPTQ of 8 bits"),
        (gptq(), {"group_size": 32}, "per group of 32"),
        (gptq(sym=True, version=2), {"checkpoint_format": None}, "`checkpoint_format` is wrong"),
        (awq(), {"group_size": 32}, "AWQ per group of 32"),
        (fp8(), {"weight_block_size": [128, 128]}, "per block of 128 x 128"),
        (fp8(), {"weight_block_size": None}, "FP8 per tensor"),
        (packed_with_order(), {"num_bits": 8}, "W8A16"),
        (packed_with_order(), {"symmetric": True}, "says `symmetric`"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_named(writer, changes, words, tmp_path):
    config = writer.config | changes
    if groups := config.get("config_groups"):
        config = compressed(groups["group_0"] | {"weights": groups["group_0"]["weights"] | changes})
    with pytest.raises(ValueError, match=f"layer.safetensors: `layer.*config.json.*{words}"):
        groups_in(writer.write(torch.empty(24, 64))[0], config, tmp_path)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (gptq(bits=3).config, "`bits` 3"),
        (gptq(group_size=8).config, "groups of 8"),
        (gptq(group_size=0).config, "`group_size` must be a positive integer or -1"),
        (gptq().config | {"checkpoint_format": "marlin"}, "marlin"),
        (gptq().config | {"is_marlin_format": True}, "marlin"),
        (gptq().config | {"dynamic": {".*mlp": {"bits": 2}}}, "`bits` 2"),
        (gptq().config | {"dynamic": {"(": {}}}, "malformed"),
        (awq().config | {"version": "GEMV"}, "gemv"),
        (awq().config | {"zero_point": False}, "`zero_point` False"),
        (fp8().config | {"fmt": "e5m2", "weight_block_size": None}, "e5m2"),
        (fp8().config | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "(?i)nvfp4.awq"),
        (compressed({"weights": INT4, "format": "marlin-24"}), "marlin-24"),
        (compressed({"weights": {"type": "codebook"}, "format": "lut-b"}), "lut-b"),
        (compressed({"weights": {"type": "float", "num_bits": 6}}), "FP6"),
        (compressed({"weights": INT4 | {"strategy": "attn_head"}}), "per attn.head"),
    ],
)
def test_another_scheme_is_refused_by_name(config, words):
    with pytest.raises(ValueError, match=words):
        format_of(config)
