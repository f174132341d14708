"""A decoder's step against the model's own forward."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.utils.prune

import opwright.hf
from hf_decoders import HAS_MIXER_STEPS, NAMES, QWEN4, WINDOW, decoder_model
from hf_models import tokens
from opwright.hf.layers._swap import UnrecognisedError
from opwright.hf.programs._decoder import KeyValues, MixerState
from opwright.hf.programs._read import read_decoder
from opwright.hf.programs._step import step

# A prompt that is longer than the window, steps, a second prompt and a last step.
CALLS = WINDOW + 2, 1, 1, 1, 1, 3, 1
PADDING = 0, 3

# Only `Past` makes the states of Qwen4, which test_hf_qwen.py tries.
PLAIN = [name for name in NAMES if name not in QWEN4]

shared_model = functools.cache(decoder_model)
needs_mixers = pytest.mark.skipif(not HAS_MIXER_STEPS, reason="transformers' mixers are older")


def each_of(*names):
    """Of those that have a step with this version of transformers."""
    return pytest.mark.parametrize("name", [name for name in names if name in NAMES])


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def spans(calls):
    ends = torch.tensor(calls).cumsum(0).tolist()
    return [slice(end - count, end) for end, count in zip(ends, calls, strict=True)]


def theirs(model, inputs, mask, calls=CALLS):
    base, cache, results = copy.deepcopy(model.base_model), {}, []
    for span in spans(calls):
        output = base(
            **{"input_ids" if inputs.ndim == 2 else "inputs_embeds": inputs[:, span]},
            attention_mask=mask[:, : span.stop],
            position_ids=positions_of(mask)[:, span],
            use_cache=True,
            **cache,
        )
        cache = {key: value for key, value in output.items() if key != "last_hidden_state"}
        results.append(output.last_hidden_state)
    return torch.cat(results, 1)[mask.bool()]


def new_states(decoder, layer, mask, is_cached):
    """The memory of a layer's `KeyValues` and of its `MixerState`."""
    pair, states = [None] * 2, [None] * 2
    if is_cached and (attention := layer.attention):
        shape = (2, len(mask), attention.groups, mask.shape[1] + 2, attention.key_width)
        pair = torch.full(shape, torch.nan, dtype=decoder.dtype).transpose(2, 3)
    if is_cached and (mixer := layer.mixer):
        conv = torch.zeros(len(mask), *mixer.conv_shape, dtype=decoder.dtype)
        states = conv, torch.zeros(len(mask), *mixer.recurrent_shape)
    return pair, states


def ours(model, inputs, mask, calls=CALLS, run=step):
    decoder, results = read_decoder(model.base_model), []
    memory = [new_states(decoder, layer, mask, len(calls) > 1) for layer in decoder.layers]
    for span in spans(calls):
        end, start = torch.full((len(mask),), span.stop), (mask == 0).sum(1)
        new_mask = None if mask[:, span].all() else mask[:, span].float()
        states = []
        for layer, (pair, mixer_states) in zip(decoder.layers, memory, strict=True):
            first = layer.attention and KeyValues(*pair, end, start)
            second = layer.mixer and MixerState(*mixer_states, span.start == 0, new_mask)
            states.append((first, second) if first and second else first or second)
        extra = decoder.position_inputs(positions_of(mask)[:, span])
        results.append(run(decoder, inputs[:, span].contiguous(), extra, states))
    return torch.cat(results, 1)[mask.bool()]


def replayed(decoder, tokens, extra, states):
    """`step` as a program that borrows the states."""
    program = opwright.Program()
    symbols = [program.input(tensor.shape, tensor.dtype) for tensor in (tokens, *extra)]
    program.finish(step(decoder, symbols[0], symbols[1:], states))
    return program.run(tokens, *extra)


def batch(padding=PADDING):
    ids = tokens(len(padding), sum(CALLS))
    return ids, (torch.arange(sum(CALLS)) >= torch.tensor(padding)[:, None]).long()


def token_errors(got, want):
    assert got.dtype == want.dtype
    return (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)


@each_of(*PLAIN)
def test_a_padded_batch_through_the_cache(name):
    model = shared_model(name)
    want, got = theirs(model, *batch()), ours(model, *batch())
    assert token_errors(got, want).max() < 2e-5
    assert torch.equal(ours(model, *batch(), run=replayed), got)


@each_of(*PLAIN)
def test_embeddings_without_a_cache(name):
    model, (_, mask) = shared_model(name), batch()
    inputs = torch.randn(*mask.shape, 32), mask, [sum(CALLS)]
    want, got = theirs(model, *inputs), ours(model, *inputs)
    assert token_errors(got, want).max() < 2e-5
    assert torch.equal(ours(model, *inputs, run=replayed), got)


@each_of("llama", "gpt2", "phi3", "qwen2_moe", "gpt_oss", "falcon_h1", "nemotron_h-latent")
def test_int8_layers_beside_float_ones(name):
    model = decoder_model(name)
    skip = r"re:.*\.0\..*(k|o|c)_proj"
    summary = opwright.hf.accelerate(model, "w8a8", skip=skip, quantize_head=False)
    assert "linear, W8A8" in summary.replaced.values()
    got = ours(model, *batch())
    assert torch.equal(ours(model, *batch(), run=replayed), got)
    errors = token_errors(got, theirs(model, *batch()))
    # The last bit of an activation may move a code, which then shows in the later tokens.
    assert errors.min() < 2e-6
    assert errors.max() < 0.05


@each_of("gemma3_text", "gpt2", "granitemoeshared", "qwen2_moe", "mamba2", "nemotron_h", "zamba2")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_accurate_as_the_models_own(name, dtype):
    model = decoder_model(name).to(dtype)
    got, own = ours(model, *batch()), theirs(model, *batch())
    assert got.dtype == own.dtype
    assert torch.equal(ours(model, *batch(), run=replayed), got)
    exact = theirs(model.float(), *batch())
    errors = [token_errors(result.float(), exact).median() for result in (got, own)]
    assert errors[0] < 1.5 * errors[1]


@needs_mixers
def test_a_scan_may_exceed_float16():
    model = decoder_model("mamba2").half()
    for layer in model.base_model.layers:
        layer.mixer.D.fill_(6e4)
    got = ours(model, *batch())
    assert token_errors(got, theirs(model.float(), *batch())).max() < 0.02


@needs_mixers
def test_the_first_token_alone_is_subject_to_the_limits_of_dt():
    inputs = shared_model("mamba2"), *batch([0]), [1] * sum(CALLS)
    assert token_errors(ours(*inputs), theirs(*inputs)).max() < 2e-5


# ---- What is derived from the model's tensors ----


def test_the_angles_that_are_computed_ahead_are_the_models():
    base = decoder_model("llama").base_model
    decoder = read_decoder(base)
    for position in [*range(70), 3, 10**6, -4, -3, -2]:
        if position == -2:
            base.rotary_emb.inv_freq.data.mul_(2)
        position_ids = torch.tensor([[position], [position + 7]])
        (table,) = decoder.position_inputs(position_ids)
        want = torch.cat(base.rotary_emb(table, position_ids), 1)[..., :4]
        assert table.is_contiguous()
        torch.testing.assert_close(table, want, rtol=0, atol=1e-6)


@needs_mixers
def test_the_decay_rates_follow_their_parameter():
    base = decoder_model("mamba2").base_model
    decoder, position_ids = read_decoder(base), torch.zeros(1, 1, dtype=torch.int64)
    (before,) = decoder.position_inputs(position_ids)
    base.layers[1].mixer.A_log.data.zero_()
    (after,) = decoder.position_inputs(position_ids)
    assert after.tolist() == [*before[:8].tolist(), *[-1] * 8]


def test_no_weight_is_copied():
    model = decoder_model("gpt2")
    decoder = read_decoder(model.base_model)
    (qkv,) = decoder.layers[0].attention.qkv
    assert qkv.weight.data_ptr() == model.transformer.h[0].attn.c_attn.weight.data_ptr()
    assert set(decoder.tensors) == set(model.parameters())


# ---- Refusals ----


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"hidden_act": "mish"}, "act_fn` is a .*Mish"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("olmoe", {"clip_qkv": 0.5}, "clip_qkv=0.5"),
        ("mixtral", {"hidden_act": "tanh"}, "Tanh"),
        ("granite", {"attention_multiplier": 0.0}, "the scale 0.0"),
        ("qwen2", {"use_sliding_window": False}, "without a window"),
        ("mamba2", {"hidden_act": "gelu"}, "'gelu'" if HAS_MIXER_STEPS else "transformers 5.27"),
    ],
)
def test_an_option_that_the_step_lacks_is_refused(name, options, reason):
    with pytest.raises(UnrecognisedError, match=reason):
        read_decoder(decoder_model(name, **options).base_model)


def _subclass(module):
    module.__class__ = type(type(module).__name__, (type(module),), {})


def _drop_a_layer(base):
    del base.layers[0]
    base.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_subclass, "no step for LlamaModel"),
        (lambda base: _subclass(base.layers[1].mlp), "`layers.1.mlp` is a .*do not know"),
        (lambda base: _subclass(base.layers[1].mlp.up_proj), "up_proj` is a .*do not know"),
        (lambda base: setattr(base.norm, "forward", abs), "`norm` has a `forward`"),
        (lambda base: base.layers[0].add_module("extra", torch.nn.Tanh()), "`layers.0.extra`"),
        (lambda base: setattr(base.embed_tokens, "max_norm", 1.0), "max_norm"),
        (lambda base: setattr(base.rotary_emb, "rope_type", "mine"), "rope type 'mine'"),
        (lambda base: setattr(base.config, "num_hidden_layers", 1), "number of layers"),
        (_drop_a_layer, "the cache of another layer"),
        (lambda base: base.layers[0].mlp.half(), "is torch.float16, and the embeddings"),
        (lambda base: base.half().norm.float(), "`norm` turns torch.float16 into torch.float32"),
        (lambda base: base.double(), "float64"),
        (lambda base: base.layers[1].to("meta"), "on the device meta"),
        (
            lambda base: torch.nn.utils.prune.identity(base.layers[0].mlp.up_proj, "weight"),
            "no parameter or buffer `weight`",
        ),
    ],
)
def test_a_changed_model_is_refused(change, reason):
    base = copy.deepcopy(shared_model("llama").base_model)
    change(base)
    with pytest.raises(UnrecognisedError, match=reason):
        read_decoder(base)


def test_patched_code_is_refused(monkeypatch):
    base = shared_model("llama").base_model
    monkeypatch.setattr(sys.modules[type(base).__module__], "apply_rotary_pos_emb", lambda: 0)
    with pytest.raises(UnrecognisedError, match="replaced its `apply_rotary_pos_emb`"):
        read_decoder(base)
    monkeypatch.setattr(type(base.norm), "forward", lambda self, x: x)
    with pytest.raises(UnrecognisedError, match="has a `forward` that something has replaced"):
        read_decoder(base)
