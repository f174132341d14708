"""`opwright quantize`. test_outputs.py has what it shares with the other commands that write."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import opwright as opw
from dumps import cli
from hf_models import edit_json, edit_tensors, logits, relative_error, tiny, tokens
from hf_quantizing import small
from opwright import hf
from opwright._cli import main
from opwright.hf.checkpoint import _shards
from support import assert_identical

DOWN = "model.layers.1.mlp.down_proj"


def interrupted_after(count, function):
    calls = []

    def call(*arguments):
        calls.append(function(*arguments))
        if len(calls) == count:
            raise KeyboardInterrupt

    return call


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def tensors_in(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def last_line(*words):
    return cli("quantize", *words, expect=2).err.splitlines()[-1]


@pytest.fixture
def source(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "int8"


@pytest.mark.parametrize("kind", ["qwen2", "falcon"])
def test_the_package_opens_what_the_command_writes(kind, tmp_path, capsys):
    original = tiny(kind)
    original.save_pretrained(tmp_path / "float")
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "int8")]) == 0
    output = capsys.readouterr()
    assert "linear, W8A8" in output.out
    assert "Quantizing: 100%" in output.err
    theirs, report = type(original).from_pretrained(tmp_path / "int8", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]  # noqa: PT018
    assert relative_error(logits(theirs), logits(original)) < 0.04
    assert relative_error(logits(theirs), logits(hf.load(tmp_path / "int8"))) < 0.04


def test_the_command_writes_all_or_nothing(tmp_path, capsys, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    source, target = str(tmp_path / "float"), tmp_path / "int8"
    tiny("llama").save_pretrained(source)
    hf.accelerate(old := tiny("llama"), "w8a8")
    old.save_pretrained(target, max_shard_size="10KB")
    for name in ("notes.txt", "model_of_mine.safetensors"):
        (target / name).write_text("mine")
    before = contents()
    for arguments, words in [
        ([source, str(target)], "not empty"),
        ([source, source, "--force"], "the model's own folder"),
        ([source, str(target / "notes.txt"), "--force"], "not a folder"),
        ([str(target), str(tmp_path / "again")], "quantized already"),
        ([source, str(tmp_path / "new/er"), "--skip", "nothing"], "matches no module"),
        ([source, str(tmp_path / "new"), "--smoothing", "0.8"], "needs --calibration"),
        ([source, str(tmp_path / "new"), "--calibration", __file__], "has no tokenizer"),
        (
            [source, str(tmp_path / "new"), "--calibration", str(tmp_path / "absent")],
            "No such file",
        ),
    ]:
        assert main(["quantize", *arguments]) == 2
        assert words in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("No space left")))
        assert main(["quantize", source, str(target), "--force"]) == 2
    for moves in (1, len(list(target.iterdir())) - 2):  # the first and a late one of the files
        with monkeypatch.context() as patch:
            patch.setattr(Path, "hardlink_to", interrupted_after(moves, Path.hardlink_to))
            assert main(["quantize", source, str(target), "--force"]) == 130
    assert contents() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "int8"]

    monkeypatch.chdir(target)
    assert main(["quantize", source, ".", "--force", "--skip", "lm_head", "down_proj"]) == 0
    assert {path.name for path in Path().iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("notes.txt", "model_of_mine.safetensors"),
    }
    assert (target / "notes.txt").read_text() == "mine"
    assert not isinstance(hf.load(target).get_submodule(DOWN), opw.nn.QuantLinear)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 64}, "config.json needs [96, 64]"),
        ({"hidden_size": "wide"}, "config.json: "),
        ({"model_type": "unknown"}, "config.json: "),
        ({"architectures": ["pipeline"]}, "no architecture pipeline"),
        ({"hidden_act": "unknown"}, "KeyError: 'unknown'"),
    ],
)
def test_the_command_refuses_a_bad_config_in_one_line(changes, words, tmp_path, capsys):
    tiny("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(changes))
    assert main(["quantize", str(tmp_path), str(tmp_path / "int8")]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"opwright: {tmp_path}")
    assert words in last


def test_the_command_calibrates_and_carries_the_preprocessing_over(tmp_path, capsys):
    def quantize(data):
        text.write_bytes(data)
        return main(["quantize", str(source), str(target), "--force", "--calibration", str(text)])

    source, target, text = tmp_path / "float", tmp_path / "new/int8", tmp_path / "text"
    tiny("llama").save_pretrained(source)
    letters = tokenizers.models.BPE({c: i for i, c in enumerate("abcé\r\n")}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    results = set()
    for data in ("abc\né".encode() * 200, ("abc\r\né" * 200).encode("utf-8-sig")):
        assert quantize(data) == 0
        results.add((target / "model.safetensors").read_bytes())
    assert len(results) == 1
    assert "smoothed" in capsys.readouterr().out
    assert {path.name for path in target.iterdir()} == {path.name for path in source.iterdir()}
    for data in (b" ", "é".encode("latin-1"), "abc".encode("utf-16-le"), "abc".encode("utf-16")):
        assert quantize(data) == 2
        assert f"{text}: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ([], {}),
        (["--skip"], {}),
        (["--skip", "down_proj"], {"skip": ["down_proj"]}),
        (["--quantize-head"], {"quantize_head": True}),
        (["--no-quantize-head"], {"quantize_head": False}),
    ],
)
def test_the_options_are_those_of_accelerate(options, keywords, source, target):
    cli("quantize", source, target, *options)
    hf.accelerate(want := tiny("llama"), "w8a8", **keywords)
    got = hf.load(target)
    assert_identical(logits(got), logits(want))
    if "quantize_head" in keywords:
        assert isinstance(got.lm_head, opw.nn.QuantLinear) == keywords["quantize_head"]


# ---- All that is not quantized is carried over ----


@pytest.mark.filterwarnings("ignore:.*has no use for")
@pytest.mark.parametrize("form", ["one file", "shards", "pickle"])
def test_tensors_that_the_model_does_not_load_are_carried(form, tmp_path, target, monkeypatch):
    experts = "model.layers.2.block_sparse_moe.experts"
    unused = {
        "mtp.fc.weight": torch.randn(32, 64).bfloat16(),
        "mtp.norm.weight": torch.randn(32),
        f"{experts}.0.w1.weight": torch.randn(48, 32),
        "model.rotary_emb.inv_freq": torch.randn(4),  # which transformers drops without a word
        "\x1b[2Jids": torch.arange(3),
    }
    (model := tiny("mixtral")).save_pretrained(source := tmp_path / "float")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(unused))
    if form == "pickle":
        torch.save(tensors_in(source), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    if form == "shards":
        monkeypatch.setattr(_shards, "_SHARD_BYTES", 20_000)
    done = cli("quantize", source, target)
    assert r"\x1b[2Jids" in done.out
    assert "\x1b[2J" not in done.out + done.err
    assert (target / "model.safetensors.index.json").exists() == (form == "shards")
    assert not (target / "pytorch_model.bin").exists()
    for name, tensor in unused.items():
        assert_identical(tensors_in(target)[name], tensor)
    ignore = json.loads((target / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [entry.removeprefix("re:") for entry in ignore if entry.startswith("re:")]
    assert "mtp.fc" in ignore
    assert any(re.match(pattern, f"{experts}.0.w1") for pattern in patterns)
    hf.accelerate(model, "w8a8")
    assert_identical(logits(hf.load(target)), logits(model))


def test_float_tensors_keep_the_precision_in_which_they_are_stored(tmp_path, target):
    model = tiny("llama")
    exact = {name: t.clone() for name, t in model.state_dict().items() if "norm" in name}
    exact["model.embed_tokens.weight"] = model.lm_head.weight.detach().clone()
    model.bfloat16().save_pretrained(source := tmp_path / "float")
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(exact))
    cli("quantize", source, target, "--no-quantize-head")
    for name, tensor in exact.items():
        assert_identical(tensors_in(target)[name], tensor)
    assert "lm_head.weight" not in tensors_in(target)
    assert hf.load(target).dtype == torch.bfloat16


def test_files_are_carried_but_for_other_copies_of_the_model(source):
    kept = ["LICENSE", "README.md", "tokenizer.model", "modeling_x.py", "sparse_linear.pt"]
    kept += ["2_Dense/model.safetensors", "codec/model.safetensors", "pictures/a.png"]
    files = {name: name for name in kept} | {
        "modules.json": '[{"path": ""}, {"path": "2_Dense"}]',
        "codec/config.json": '{"model_type": "mimi"}',
        "generation_config.json": '{"temperature": 0.5}',  # which transformers would not save
    }
    left_out = ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", "optimizer.pt"]
    write_files(source, files | dict.fromkeys([*left_out, ".git/HEAD"], ""))
    (source / "pictures/up").symlink_to("..")
    (source / "LICENSE").chmod(0o600)
    for _ in range(2):  # the second time, the source holds an earlier output
        shown = cli("quantize", source, source / "int8", "--force").out
        written = files_in(source / "int8")
        assert written.keys() - files.keys() == {
            *("config.json", "model.safetensors", "opwright_carried.json")
        }
        assert {name: written[name].decode() for name in files} == files
        assert "Files left out" in shown
    assert (source / "int8/LICENSE").stat().st_mode & 0o777 == 0o600


def test_a_sentence_embedder_from_the_hub_keeps_its_steps(download, target):
    original = Path(download(name := "sentence-transformers/all-MiniLM-L6-v2"))
    cli("quantize", name, target)
    for file in "modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "README.md":
        assert (target / file).read_bytes() == (original / file).read_bytes()
    ids = transformers.AutoTokenizer.from_pretrained(target)("A cat sat.", return_tensors="pt")
    got, want = (
        model(**ids).last_hidden_state.mean(1)
        for model in (hf.load(target), transformers.AutoModel.from_pretrained(original))
    )
    assert torch.cosine_similarity(got, want) > 0.99


def test_only_tensors_for_training_may_be_missing(tmp_path, target):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).eval()
    model.save_pretrained(source := tmp_path / "float")
    edit_tensors(source / "model.safetensors", lambda t: t.pop("wav2vec2.masked_spec_embed"))
    assert "masked_spec_embed" in cli("quantize", source, target).out
    audio = torch.randn(1, 2000)
    assert relative_error(logits(hf.load(target), audio), logits(model, audio)) < 0.04
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.pop("lm_head.bias"))
    assert "`lm_head.bias` is missing" in last_line(source, target, "--force")


@pytest.mark.parametrize("architecture", ["BertModel", "AlbertModel"])
def test_a_model_without_its_optional_pooler_stays_so(architecture, tmp_path, target):
    model = small(architecture)
    model.pooler = None
    model.save_pretrained(source := tmp_path / "float")
    cli("quantize", source, target)
    assert not any("pooler" in name for name in tensors_in(target))
    ours, theirs = hf.load(target), transformers.AutoModel.from_pretrained(target)
    assert ours(tokens()).pooler_output is None
    assert theirs(tokens()).pooler_output.isfinite().all()
    for opened in ours, theirs:
        assert relative_error(opened(tokens())[0], model(tokens())[0]) < 0.04


def test_a_pooler_that_the_model_needs_may_not_be_missing(tmp_path, target):
    model = small("BertForSequenceClassification")
    model.bert.pooler = None
    model.save_pretrained(source := tmp_path / "float")
    assert "`bert.pooler.dense.bias` is missing" in last_line(source, target)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{DOWN}.weight": torch.ones(32, 48, dtype=torch.int8)}, "holds integers (I8)"),
        ({f"{DOWN}.weight": torch.ones(32, 48, dtype=torch.int32)}, "holds integers (I32)"),
        ({"model.embed_tokens.weight": torch.ones(96, 32).byte()}, "holds integers (U8)"),
        ({f"{DOWN}.weight_scale": torch.ones(32, 1)}, "belongs to a quantized layer"),
        ({f"{DOWN}.weight_scale_inv": torch.ones(1, 1)}, "belongs to a quantized layer"),
        ({"\x1b[2J.weight": torch.ones(2, 2, dtype=torch.int8)}, r"`\x1b[2J.weight` holds"),
    ],
)
def test_codes_in_a_float_source_are_refused(changes, words, source, target):
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(changes))
    assert words in last_line(source, target)
    assert not target.exists()


def test_a_source_with_an_adapter_is_refused(source, target):
    write_files(source, {"adapter_config.json": "{}"})
    assert "merge it" in last_line(source, target)
    (source / "config.json").unlink()
    assert "is an adapter of" in last_line(source, target)


def test_force_spares_a_trained_adapter(source, target):
    write_files(target, {"adapter_config.json": "{}", "adapter_model.safetensors": "weeks"})
    assert "trained adapter" in last_line(source, target, "--force")
    assert (target / "adapter_model.safetensors").read_text() == "weeks"


# ---- --force ----


@pytest.mark.parametrize("by_the_command", [False, True])
def test_nothing_of_the_old_model_is_read_and_the_users_files_stay(by_the_command, source, target):
    names = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer.json"]
    names += [
        "added_tokens.json",
        "merges.txt",
        "preprocessor_config.json",
        "1_Pooling/config.json",
    ]
    names += ["LICENSE", "codec/config.json"] * by_the_command
    old = source.with_name("old") if by_the_command else target
    tiny("qwen2").save_pretrained(old, max_shard_size="20KB")
    modules = [{"path": path} for path in ("1_Pooling", ".", "../float", str(source))]
    write_files(old, dict.fromkeys(names, "{}") | {"modules.json": json.dumps(modules)})
    if by_the_command:
        cli("quantize", old, target)
    names = ["README.md", "results/config.json", "model_of_mine.safetensors", "model.pth"]
    names += ["model.backup.safetensors", "model-2024-best.bin", "pytorch_model.old.bin"]
    mine = dict.fromkeys(names, "mine")
    write_files(target, mine | {"adapter_config.json": "{}", "pytorch_model.bin": ""})
    before = files_in(source)
    cli("quantize", source, target, "--force")
    cli("quantize", source, fresh := source.with_name("fresh"))
    assert files_in(target) == files_in(fresh) | dict.fromkeys(mine, b"mine")
    assert [path.name for path in target.iterdir() if path.is_dir()] == ["results"]
    assert files_in(source) == before


def test_a_users_file_is_not_replaced_by_one_of_the_same_name(source, target):
    write_files(source, {"README.md": "a model card"})
    for name in "README.md", "config.json":  # in a folder that holds no model
        write_files(target, {name: "mine", "model.pth": "mine"})
        assert name in last_line(source, target, "--force")
        assert files_in(target) == {name: b"mine", "model.pth": b"mine"}
        shutil.rmtree(target)
    cli("quantize", source, target)
    write_files(source, {"README.md": "a new model card"})
    cli("quantize", source, target, "--force")
    assert (target / "README.md").read_text() == "a new model card"
    write_files(target, {"README.md": "edited"})
    assert "README.md" in last_line(source, target, "--force")
    assert (target / "README.md").read_text() == "edited"


def test_links_out_of_the_output_are_not_written_through(source, target):
    write_files(source, {"1_Pooling/config.json": "{}"})
    before = files_in(source)
    target.mkdir()
    for name in "model.safetensors", "config.json", "1_Pooling":
        (target / name).symlink_to(f"../float/{name}")
    assert "1_Pooling" in last_line(source, target, "--force")
    (target / "1_Pooling").unlink()
    cli("quantize", source, target, "--force")
    assert not any(path.is_symlink() for path in target.iterdir())
    assert files_in(source) == before
