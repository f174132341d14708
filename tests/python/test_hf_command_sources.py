"""`opwright quantize` never holds a model whole, and yet writes what the library would."""

import errno
import json
import os
import re
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from dumps import cli, refused
from hf_models import edit_json, edit_tensors, logits, relative_error, tiny
from opwright import hf
from opwright.hf._deferred import Deferred, deferring_all_ops
from opwright.hf.checkpoint import _pieces, _shards
from opwright.hf.quantize import _head_accuracy, _memory
from support import assert_identical

SCHEMES = ["w8a8", "w4a8"]


@pytest.fixture(autouse=True)
def _smallest_pieces(monkeypatch):
    monkeypatch.setattr(_pieces, "_SMALL_BYTES", 0)


def tensors_in(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def assert_as_the_library(source, model_class, *options, scheme="w8a8", dtype="auto", **keywords):
    got, want = source.with_name("got"), source.with_name("want")
    cli("quantize", source, got, "--quantize", scheme.upper(), *options)
    model = model_class.from_pretrained(source, dtype=dtype)
    hf.accelerate(model, scheme, **keywords)
    model.save_pretrained(want)
    assert (got / "config.json").read_text() == (want / "config.json").read_text()
    ours, theirs = tensors_in(got), tensors_in(want)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert_identical(ours[key], tensor)
    return got


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),  # tied
        ("gpt2", {}),  # transposed
        ("mixtral", {}),  # experts one by one, and renamed
        ("granitemoe", {"tie_word_embeddings": True}),  # stacked experts
        ("zamba2", {}),  # blocks that share layers
        ("nomic_bert", {}),  # three layers in one tensor
        ("t5", {}),  # code that reads a layer's weight
        ("llava", {}),
    ],
)
def test_the_checkpoint_is_that_of_accelerate_and_save(
    kind, changes, scheme, tmp_path, monkeypatch
):
    monkeypatch.setattr(_shards, "_SHARD_BYTES", 5_000)
    model = tiny(kind, **changes).bfloat16()
    model.save_pretrained(source := tmp_path / "float", max_shard_size="8KB")
    got = assert_as_the_library(source, type(model), scheme=scheme)
    index = json.loads((got / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_in(got).values())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_calibration_gives_what_it_does_in_the_library(scheme, tmp_path):
    (model := tiny("mixtral")).save_pretrained(source := tmp_path / "float")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcd")}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(source)
    (text := tmp_path / "text").write_text("abacabad" * 10)
    options = "--calibration", text
    assert_as_the_library(source, type(model), *options, scheme=scheme, calibration=text)


def test_the_group_size_is_that_of_accelerate(tmp_path):
    (model := tiny("qwen2")).save_pretrained(source := tmp_path / "float")
    assert_as_the_library(source, type(model), "--group-size", 16, scheme="w4a8", group_size=16)


def test_a_pickle_may_hold_views_and_ties(tmp_path):
    (model := tiny("llama")).save_pretrained(source := tmp_path / "float")
    (source / "model.safetensors").unlink()
    state, name = model.state_dict(), "model.layers.0.mlp.up_proj.weight"
    state[name] = torch.cat([state[name], -state[name]]).T.contiguous().T[48:]
    torch.save(state, source / "pytorch_model.bin")
    assert_as_the_library(source, type(model))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_memory_follows_a_layer_and_not_the_model(scheme, tmp_path):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def source_with(layers):
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": layers}
        config = transformers.MixtralConfig(vocab_size=96, num_local_experts=4, **sizes)
        with torch.device("meta"):
            model = transformers.MixtralForCausalLM(config).bfloat16()
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.detach().copy_(torch.randn(parameter.shape[-1]) / 50)
        model.save_pretrained(tmp_path / str(layers))
        return tmp_path / str(layers)

    small, large = source_with(1), source_with(24)
    cli(
        "quantize", small, tmp_path / "warm", "--quantize", scheme
    )  # imports, threads and workspaces
    _memory.trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    cli("quantize", large, tmp_path / "out", "--quantize", scheme)
    written = (tmp_path / "out/model.safetensors").stat().st_size
    assert resident("VmHWM") - before < 0.7 * written


def test_a_full_disk_leaves_nothing_at_any_step(tmp_path, monkeypatch):
    def write_bytes(path, data):
        if path.suffix == suffix:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, data)

    tiny("llama").save_pretrained(source := tmp_path / "float")
    original = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    for suffix in ".raw", ".safetensors":  # noqa: B007 - a scratch file, and a shard
        last = cli("quantize", source, tmp_path / "out", expect=2).err.splitlines()[-1]
        assert last == f"opwright: cannot write {tmp_path / 'out'}: No space left on device"
        assert os.listdir(tmp_path) == ["float"]


def test_a_lack_of_memory_is_not_taken_for_a_verdict_on_the_head(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path / "float")
    monkeypatch.setattr(_head_accuracy, "_divergence", lambda *_: torch.empty(1 << 60))
    last = cli("quantize", tmp_path / "float", tmp_path / "out", expect=2).err.splitlines()[-1]
    assert last == "opwright: out of memory"


def test_progress_in_a_pipe_is_a_few_plain_lines(tmp_path):
    tiny("llama", num_hidden_layers=4).save_pretrained(tmp_path / "float")
    shown = cli("quantize", tmp_path / "float", tmp_path / "out").err
    assert re.fullmatch(r"([\w ]+: \d+% \(\d+/\d+\)\n){4,25}", shown)
    assert "Quantizing: 50% (14/28)" in shown


# ---- Deferred tensors ----


def test_a_deferred_tensor_is_read_only_for_its_values_and_keeps_what_is_written():
    def read():
        reads.append(1)
        return torch.arange(6.0).view(2, 3)

    reads = []
    with deferring_all_ops():
        stack = torch.stack([Deferred.of(torch.empty(2, 3, device="meta"), read)] * 2).half()
    columns = stack.mT.unbind(1)
    assert (stack.shape, stack.dtype, reads) == ((2, 2, 3), torch.float16, [])
    assert [column.sum().item() for column in columns] == [6, 10, 14]
    assert len(reads) == 2
    columns[1].zero_()
    assert stack.read().tolist() == [[[0, 0, 2], [3, 0, 5]]] * 2


# ---- --dtype, --revision and --trust-remote-code ----


@pytest.mark.parametrize(("word", "dtype"), [("BF16", torch.bfloat16), ("float16", torch.float16)])
def test_dtype_is_that_of_from_pretrained(word, dtype, tmp_path):
    (model := tiny("mixtral")).save_pretrained(source := tmp_path / "float")
    got = assert_as_the_library(source, type(model), "--dtype", word, dtype=dtype)
    assert tensors_in(got)["model.embed_tokens.weight"].dtype == dtype


def test_a_config_without_a_dtype_takes_that_of_the_weights(tmp_path):
    (model := tiny("llama").half()).save_pretrained(source := tmp_path / "float")
    edit_json(source / "config.json", lambda config: config.pop("dtype"))
    assert hf.load(assert_as_the_library(source, type(model))).dtype == torch.float16


def test_bad_options_are_refused_in_one_line(tmp_path):
    tiny("llama").save_pretrained(source := tmp_path / "float")
    words = "quantize", source, tmp_path / "out"
    assert "bfloat16, float16, float32, got 'int8'" in refused(*words, "--dtype", "int8")
    assert "w8a8 or w4a8, got 'w4a16'" in refused(*words, "--quantize", "w4a16")
    assert "needs --quantize w4a8" in refused(*words, "--group-size", 32)
    assert "multiple of 16, got 0" in refused(*words, "--quantize", "w4a8", "--group-size", 0)
    assert "does not smooth" in refused(*words, "--quantize", "w4a8", "--smoothing", 0.5)
    assert "is a folder" in refused(*words, "--revision", "main")
    edit_tensors(source / "model.safetensors", lambda t: t["model.norm.weight"].fill_(1e6))
    last = cli(*words, "--dtype", "fp16", expect=2).err.splitlines()[-1]
    assert "`model.norm.weight` has values too large for float16" in last
    assert os.listdir(tmp_path) == ["float"]


def test_all_files_are_of_the_revision(tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--some--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, kind in ("main", "a" * 40, "llama"), ("other", "b" * 40, "qwen2"):
        (repository / "refs" / branch).write_text(commit)
        (model := tiny(kind)).save_pretrained(repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "README.md").write_text(branch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cli("quantize", "some/model", tmp_path / "out", "--revision", "other")
    assert (tmp_path / "out/README.md").read_text() == "other"
    assert relative_error(logits(hf.load(tmp_path / "out")), logits(model)) < 0.04
    assert "absent" in refused("quantize", "some/model", tmp_path / "new", "--revision", "absent")


_OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({trace!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (model := tiny("llama")).save_pretrained(source := tmp_path / "float")
    (source / "own.py").write_text(code := _OWN_CODE.format(trace=str(trace := tmp_path / "ran")))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": auto_map}
    edit_json(source / "config.json", lambda config: config.update(changes))
    assert "--trust-remote-code" in refused("quantize", source, tmp_path / "out")
    assert not trace.exists()
    cli("quantize", source, out := tmp_path / "out", "--trust-remote-code")
    assert (out / "own.py").read_text() == code
    assert changes.items() <= json.loads((out / "config.json").read_text()).items()
    with pytest.raises(ValueError, match="needs trust_remote_code=True"):
        hf.load(out)
    hf.accelerate(model, "w8a8")
    assert_identical(logits(hf.load(out, trust_remote_code=True)), logits(model))
