"""Pipelines, `SentenceTransformer` and `CrossEncoder`: accelerated, saved and opened again."""

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from dumps import cli
from hf_models import edit_json, relative_error, tiny
from hf_quantizing import small
from opwright import hf
from opwright.nn._quantized import Quantized
from support import assert_identical

TEXTS = ["w3 w9 w4", " ".join(f"w{n}" for n in range(20, 60))]
PAIRS = [("w5 w6", text) for text in TEXTS]


def with_tokenizer(model, folder):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, "w1")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def embedder(model, folder):
    steps = modules.Transformer(with_tokenizer(model, folder)), modules.Pooling(32, "cls")
    return SentenceTransformer(modules=[*steps, modules.Dense(32, 16), modules.Normalize()])


def results(holder):
    run, inputs = (
        (holder.predict, PAIRS) if type(holder) is CrossEncoder else (holder.encode, TEXTS)
    )
    return run(inputs, convert_to_tensor=True)


def is_quantized(holder):
    return any(isinstance(module, Quantized) for module in holder.modules())


def reopened(holder_class, folder):
    with hf.register():
        holder = holder_class(str(folder), device="cpu")
    assert is_quantized(holder)
    return holder


HOLDERS = {
    "encoder": lambda folder: embedder(small("BertModel"), folder),
    "decoder": lambda folder: embedder(tiny("llama"), folder),
    "half of T5": lambda folder: embedder(tiny("t5"), folder),
    "reranker": lambda folder: CrossEncoder(
        with_tokenizer(small("BertForSequenceClassification", num_labels=1), folder)
    ),
}


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("encoder", "w4a8"), ("decoder", "w4a8"), ("half of T5", "w8a8"), ("reranker", "w8a8")],
)
def test_the_command_and_accelerate_give_one_model_that_reopens(name, scheme, tmp_path):
    holder = HOLDERS[name](tmp_path / "model").to("cpu")
    floats = results(holder)
    holder.save(str(tmp_path / "float"), create_model_card=False)
    cli("quantize", tmp_path / "float", tmp_path / "command", "--quantize", scheme)
    hf.accelerate(holder, scheme)
    want = results(holder)
    assert 0 < relative_error(want, floats) < (0.03 if scheme == "w8a8" else 0.3)
    holder.save(str(tmp_path / "saved"), create_model_card=False)
    for folder in "command", "saved":
        assert_identical(results(reopened(type(holder), tmp_path / folder)), want)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_an_embedder_that_names_a_head_which_it_lacks(is_pickled, tmp_path):
    holder = embedder(small("BertModel"), tmp_path / "model")
    holder.save(str(source := tmp_path / "float"), create_model_card=False)
    edit_json(source / "config.json", lambda c: c.update(architectures=["BertForMaskedLM"]))
    if is_pickled:
        (source / "model.safetensors").unlink()
        torch.save(holder.transformers_model.state_dict(), source / "pytorch_model.bin")
    cli("quantize", source, tmp_path / "int8")
    assert isinstance(hf.load(tmp_path / "int8"), transformers.BertModel)
    hf.accelerate(holder.to("cpu"), "w8a8")
    assert_identical(results(reopened(SentenceTransformer, tmp_path / "int8")), results(holder))


def test_models_in_subfolders_are_quantized_in_process(tmp_path):
    steps = [[modules.Transformer(with_tokenizer(small("BertModel"), tmp_path / n))] for n in "qd"]
    router = modules.Router.for_query_document(*steps)
    holder = SentenceTransformer(modules=[router, modules.Pooling(32)], device="cpu")
    holder.save(str(tmp_path / "float"), create_model_card=False)
    assert "in a subfolder" in cli("quantize", tmp_path / "float", tmp_path / "no", expect=2).err
    hf.accelerate(holder, "w8a8")
    assert all(is_quantized(step) for [step] in steps)
    holder.save(str(tmp_path / "int8"), create_model_card=False)
    assert_identical(results(reopened(SentenceTransformer, tmp_path / "int8")), results(holder))


def test_an_embedder_is_calibrated_with_its_tokenizer(tmp_path):
    holder = embedder(tiny("llama"), tmp_path).to("cpu")
    (tmp_path / "tokenizer.json").unlink()
    assert "40 tokens" in hf.accelerate(holder, "w8a8", calibration=TEXTS[1]).calibration


def generator(folder):
    options = {"max_new_tokens": 4, "do_sample": False, "device": "cpu"}
    return transformers.pipeline("text-generation", str(folder), **options)


def test_a_pipeline_is_accelerated_restored_saved_and_reopened(tmp_path):
    pipe = generator(with_tokenizer(tiny("llama"), tmp_path / "float"))
    classes, want = list(map(type, pipe.model.modules())), pipe(TEXTS[0])
    assert hf.accelerate(pipe).path == "programs"
    assert pipe(TEXTS[0]) == want
    hf.restore(pipe)
    assert list(map(type, pipe.model.modules())) == classes
    (tmp_path / "float/tokenizer.json").unlink()
    hf.accelerate(pipe, "w4a8", calibration=TEXTS[1])
    pipe.save_pretrained(tmp_path / "low")
    with hf.register():
        again = generator(tmp_path / "low")
    assert is_quantized(again.model)
    assert again(TEXTS[0]) == pipe(TEXTS[0])


def test_a_pretrained_embedder_encodes_after_the_command(download, tmp_path):
    download(name := "sentence-transformers/all-MiniLM-L6-v2")
    cli("quantize", name, tmp_path)
    texts = ["A cat sat on the mat.", "Paris is the capital of France, and its largest city."]
    holders = reopened(SentenceTransformer, tmp_path), SentenceTransformer(name, device="cpu")
    got, want = (holder.encode(texts, convert_to_tensor=True) for holder in holders)
    assert (got * want).sum(1).min() > 0.995  # both are normalized
    assert got.norm(dim=1).allclose(torch.ones(2))
