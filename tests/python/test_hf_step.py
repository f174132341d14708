"""A decoder's step against the model's own forward."""

import copy

import pytest
import torch

import opwright.hf
from hf_decoders import NAMES, WINDOW, decoder_model
from hf_models import tokens
from opwright.hf.programs._decoder import KeyValues, MixerState
from opwright.hf.programs._read import read_decoder
from opwright.hf.programs._step import step

# A prompt that is longer than the window, steps, a second prompt and a last step.
CALLS = WINDOW + 2, 1, 1, 1, 1, 3, 1
PADDING = 0, 3
CACHE = "cache"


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
    base, cache, results = copy.deepcopy(model.base_model), None, []
    for span in spans(calls):
        output = base(
            **{"input_ids" if inputs.ndim == 2 else "inputs_embeds": inputs[:, span]},
            attention_mask=mask[:, : span.stop],
            position_ids=positions_of(mask)[:, span],
            use_cache=True,
            **{CACHE: cache},
        )
        cache = output[CACHE]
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
        states = conv, torch.zeros(len(mask), *mixer.ssm_shape)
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


def batch(padding=PADDING):
    ids = tokens(len(padding), sum(CALLS))
    return ids, (torch.arange(sum(CALLS)) >= torch.tensor(padding)[:, None]).long()


def token_errors(got, want):
    assert got.dtype == want.dtype
    return (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_through_the_cache(name):
    model = decoder_model(name)
    want = theirs(model, *batch())
    assert token_errors(ours(model, *batch()), want).max() < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_embeddings_without_a_cache(name):
    model, (_, mask) = decoder_model(name), batch()
    inputs = torch.randn(*mask.shape, 32), mask, [sum(CALLS)]
    want = theirs(model, *inputs)
    assert token_errors(ours(model, *inputs), want).max() < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_int8_layers_beside_float_ones(name):
    model = decoder_model(name)
    opwright.hf.accelerate(model, "w8a8", skip="re:.*[.]0[.].*(k|o|c|in)_proj", quantize_head=False)
    want = theirs(model, *batch())
    errors = token_errors(ours(model, *batch()), want)
    # The last bit of an activation may move a code, which then shows in the later tokens.
    assert errors.min() < 2e-6
    assert errors.max() < 0.05
