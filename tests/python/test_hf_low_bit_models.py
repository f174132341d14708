"""Models with low-bit layers, embeddings and experts stand what W8A8 models do."""

import copy
import functools
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers

from hf_decoders import NAMES, decoder_model
from hf_low_bit import make_low_bit
from hf_models import logits, relative_error, tiny, tokens
from opwright import hf
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import UnrecognisedError
from opwright.hf.programs import _model
from opwright.hf.quantize import _convert
from opwright.nn import GroupEmbedding, GroupLinear, Groups
from support import assert_identical


@functools.cache
def _shared(kind):
    model = tiny(kind, tie_word_embeddings=True)
    return model, make_low_bit(model)


def low_bit(kind="mixtral"):
    """A model with a tied head, and a float one with the same weights."""
    return copy.deepcopy(_shared(kind))


def on_module_path(model):
    with torch.no_grad():
        return model(tokens(), output_hidden_states=True).logits


def bytes_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.fixture
def paths(monkeypatch):
    """For each call of an accelerated base model, whether a program served it."""
    served, serve = [], _model.BaseModel._serve

    def logged(*arguments):
        output = serve(*arguments)
        served.append(output is not None)
        return output

    monkeypatch.setattr(_model.BaseModel, "_serve", logged)
    return served


def without_rounding_of_activations(model):
    for module in model.modules():
        if isinstance(module, GroupLinear | _experts.GroupExperts):
            module.activations = "float"
    return model


# ---- Programs ----

DECODERS = "llama-biases", "gemma2", "gpt2", "gpt_oss", "granitemoeshared", "nemotron_h-latent"


@pytest.mark.parametrize("name", [name for name in DECODERS if name in NAMES])
def test_a_program_generates_as_the_float_model_with_those_weights_does(name, paths):
    model = decoder_model(name)
    exact = make_low_bit(model)
    assert hf.accelerate(model).path == "programs"
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    got, want = (
        each.generate(tokens(2, 7), **options)
        for each in (without_rounding_of_activations(model), exact)
    )
    assert paths == [True] * 4
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_program_mixes_low_bit_int8_and_float_layers(dtype, paths):
    model = tiny("mixtral").to(dtype)
    hf.accelerate(model.model.layers[0], "w8a8", skip="o_proj")
    make_low_bit(model, layers="fp8 in blocks")
    model.model.layers[1].self_attn.o_proj = torch.nn.Linear(32, 32, dtype=dtype).eval()
    labels = set(hf.accelerate(model).replaced.values())
    assert labels >= {"linear, W8A8", "experts, W8A8", "experts, int4 in groups of 16"}
    assert labels >= {"linear, fp8 per channel", "embedding, int8 in groups of 16"}
    errors = (logits(model) - on_module_path(model)).float().norm(dim=-1)
    assert paths == [True, False]
    assert errors.median() < 0.03 * logits(model).float().norm(dim=-1).median()


@pytest.mark.parametrize("change", ["load", "format", "entry", "activations", "scale"])
def test_a_program_sees_changes_of_its_layers(change, paths):
    model = without_rounding_of_activations(low_bit()[0])
    before, base = logits(model), model.model
    layer = base.layers[0].self_attn.v_proj
    if change == "load":
        layer.load_state_dict(base.layers[1].self_attn.v_proj.state_dict())
    elif change == "format":
        layer.load_state_dict(GroupLinear(32, 16, False, bits=8).state_dict())
    elif change == "entry":
        model.state_dict()["model.layers.1.mlp.experts.down_proj_scale"].mul_(2)
    elif change == "activations":
        base.layers[1].mlp.experts.activations = "int8"
    else:
        base.embed_tokens.embed_scale = 3.0
    got = logits(model)
    assert paths == [True, True]
    assert relative_error(got, on_module_path(model)) < relative_error(got, before) / 5


def test_a_bad_token_is_refused():
    with pytest.raises((ValueError, IndexError), match="ids"):
        logits(low_bit("llama")[0], torch.tensor([[1, 96]]))


# ---- Copies, casts and state dicts ----


@pytest.mark.parametrize(
    "copied",
    [
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: pickle.loads(ForkingPickler.dumps(model.share_memory())),
    ],
    ids=["pickle", "another process"],
)
def test_a_copy_is_the_same_model_at_the_same_size(copied):
    model, _ = low_bit("gpt_oss")
    twin = copied(model)
    assert_identical(logits(twin), logits(model))
    assert bytes_of(twin) == bytes_of(model) == bytes_of(_shared("gpt_oss")[0])


def test_the_dtype_of_a_model_follows_casts_and_its_codes_do_not():
    model, _ = low_bit("gpt_oss")
    before = {k: t.clone() for k, t in model.state_dict().items() if k.endswith(("codes", "scale"))}
    for dtype in torch.float16, torch.bfloat16:
        assert model.to(dtype).dtype == logits(model).dtype == dtype
    assert_identical({key: model.state_dict()[key] for key in before}, before)


def test_a_model_with_no_other_parameter_has_a_dtype():
    config = transformers.OlmoConfig(vocab_size=96, hidden_size=32, intermediate_size=32)
    config.update({"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2})
    model = transformers.OlmoForCausalLM(config).eval().bfloat16()
    make_low_bit(model)
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cpu")


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_fills_an_emptied_model(assign):
    model, _ = low_bit("gpt_oss")
    state, want, rotary = copy.deepcopy(model.state_dict()), logits(model), model.model.rotary_emb
    rotary = copy.deepcopy(rotary)  # whose buffers are in no state dict
    model.to("meta") if assign else model.to("meta").to_empty(device="cpu")
    model.load_state_dict(state, assign=assign)
    model.model.rotary_emb = rotary
    assert_identical(logits(model), want)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, exact = low_bit()
    want, state = logits(model), {key: t + 1 for key, t in exact.state_dict().items()}
    with pytest.raises(RuntimeError, match="load float weights first"):
        model.load_state_dict(state, strict=False)
    state = {k: t + 1 if "norm" in k else t for k, t in model.state_dict().items()}
    state["model.layers.1.mlp.experts.down_proj_codes"] = torch.zeros(3, 32, 24, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"size mismatch for .*down_proj_codes"):
        model.load_state_dict(state)
    assert_identical(logits(model), want)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_layers_that_stayed_float_take_low_bit_entries(kind):
    model, exact = low_bit(kind)
    other = tiny(kind, tie_word_embeddings=True)
    hf.accelerate(other)
    other.load_state_dict(model.state_dict())
    assert_identical(other.state_dict(), exact.state_dict())


def test_restore_leaves_a_model_that_runs():
    model, _ = low_bit()
    want = on_module_path(model)
    with pytest.warns(UserWarning, match="12 layers stay quantized"):
        hf.restore(model)
    assert relative_error(logits(model), want) < 0.05


# ---- Heads and embeddings ----


def test_the_vocabulary_cannot_change_and_the_tie_stays():
    model, _ = low_bit("llama")
    want = logits(model)
    for part in model, model.model:
        with pytest.raises(ValueError, match="low-bit embeddings cannot be resized"):
            part.resize_token_embeddings(100)
    with pytest.raises(ValueError, match="would not follow"):
        model.set_input_embeddings(torch.nn.Embedding(96, 32))
    assert model.resize_token_embeddings(96) is model.get_input_embeddings()
    model.tie_weights()
    assert_identical(logits(model), want)


def test_a_low_bit_head_follows_float_embeddings():
    model = tiny("llama")
    _convert.replace_layer(model, "lm_head", GroupLinear.from_float(model.lm_head, 8), model.dtype)
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(-2)
    logits(model)
    assert relative_error(model.lm_head.weight, model.model.embed_tokens.weight) < 0.01


def test_an_embedding_with_other_code_is_not_replaced():
    class DoubledScaledWordEmbedding(torch.nn.Embedding):
        embed_scale = 3.0

        def forward(self, ids):
            return 2 * super().forward(ids)

    model = torch.nn.Sequential(DoubledScaledWordEmbedding(8, 32))
    with pytest.raises(ValueError, match="whose code we do not know"):
        _convert.replace_layer(model, "0", GroupEmbedding(8, 32), torch.float32)


@pytest.mark.parametrize("name", ["transformer.wte", "transformer.h.0.mlp.c_fc"])
def test_model_code_that_reads_a_weight_gets_the_floats_of_the_old_layer(name):
    class Reader(torch.nn.Module):
        def forward(self, layer):
            return layer.weight

    model, exact = (each.half().get_submodule(name) for each in low_bit("gpt2"))
    with pytest.warns(UserWarning, match="each read dequantizes it"):
        weight = Reader()(model)
    assert_identical(weight.clone(), exact.weight.data)


# ---- Experts ----


def test_experts_stay_float_until_both_stacks_are_ready():
    model = tiny("mixtral")
    module, want = model.model.layers[0].mlp.experts, logits(model)
    first, second = ([Groups.quantize(w, 4, 16) for w in s] for s in _convert.matrices_of(module))
    other = Groups.quantize(module.down_proj[0].detach(), 8, 16)
    for down, words in [
        (second[:3], "4 matrices cannot be made of 3"),
        ([*second, *second], "4 matrices cannot be made of 8"),
        ([*second[:3], other], "matrix 3 has another shape or format"),
        (first, "`down_proj` must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            _experts.set_groups(module, first, down)
    assert_identical(logits(model), want)
    module.act_fn = torch.nn.Tanh()
    with pytest.raises(UnrecognisedError, match="cannot run its activation"):
        _experts.set_groups(module, first, second)


# ---- Training and compiling ----


@pytest.mark.parametrize("checkpoints", [False, True])
def test_gradients_pass_straight_through(checkpoints):
    model, exact = low_bit("gpt_oss")
    if checkpoints:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    for each in without_rounding_of_activations(model), exact:
        each.train()(tokens(), labels=tokens()).loss.backward()
    got = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert any(name.endswith("down_proj_bias") for name in got)
    want = {name: exact.get_parameter(name).grad for name in got}
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


def test_autocast_and_compile():
    model, _ = low_bit("granitemoe")
    want = on_module_path(model)
    with torch.autocast("cpu"):
        assert relative_error(logits(model), want) < 0.05
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    assert relative_error(logits(model), want) < 0.01
