"""accelerate on the models of Mamba-1."""

import contextlib
import copy
import pickle

import pytest
import torch
import transformers

from hf_models import MAMBA1, logits, relative_error, tiny, tokens
from opwright import hf
from support import assert_identical
from test_hf import OurOps, assert_close, continue_with, generate

pytestmark = pytest.mark.usefixtures("module_path")

every_model = pytest.mark.parametrize("kind", MAMBA1)


def pair(kind):
    """With steps, keys and queries so large that the logits depend on the state."""
    theirs = tiny(kind)
    for name, parameter in theirs.named_parameters():
        if name.endswith(("dt_proj.bias", "dt_proj_bias")):
            parameter.data.uniform_(-3, 0)
        elif "x_proj" in name or "conv1d" in name:
            parameter.data *= 3
    ours = copy.deepcopy(theirs)
    assert hf.accelerate(ours).left == {}
    return ours, theirs


@every_model
def test_logits_and_padded_generation(kind):
    ours, theirs = pair(kind)
    assert_close(logits(ours, tokens(2, 70)), logits(theirs, tokens(2, 70)))
    ids, mask = tokens(3, 9), torch.arange(9) >= torch.tensor([[0], [4], [8]])
    with OurOps() as ops:
        ours.generate(ids, max_new_tokens=2, do_sample=False)
    assert set(ops.seen) >= {"selective_scan_fn", "selective_state_update"}
    assert set(ops.seen) >= {"causal_conv1d_fn", "causal_conv1d_update"}
    got, want = (generate(m, ids * mask, attention_mask=mask.long()) for m in (ours, theirs))
    assert_identical(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@every_model
@pytest.mark.parametrize("checkpoints", [False, True])
def test_training_gives_the_same_gradients(kind, checkpoints):
    ours, theirs = pair(kind)
    with OurOps() as ops:
        for model in (ours, theirs):
            if checkpoints:
                model.gradient_checkpointing_enable()
            model.train()(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    assert set(ops.seen) >= {"selective_scan_fn_grad", "causal_conv1d_fn_grad"}
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad, want.grad)


def _in_pieces(model, lengths):
    cache, ids = transformers.DynamicCache(config=model.config), tokens(2, sum(lengths))
    pieces = torch.arange(sum(lengths)).split(lengths)
    return torch.cat([continue_with(model, cache, ids, places) for places in pieces], 1)


@every_model
@pytest.mark.parametrize("with_grad", [False, True])
def test_a_cache_continues_with_any_number_of_tokens(kind, with_grad):
    ours, theirs = pair(kind)
    whole = logits(theirs, tokens(2, 8))
    with torch.set_grad_enabled(with_grad):
        for lengths in [6, 1, 1], [3, 1, 3, 1]:
            assert_close(_in_pieces(ours, lengths), whole)
        lost = (_in_pieces(theirs, [3, 1, 3, 1]) - whole).abs().max()
    assert lost > 1e-3, "transformers keeps the state now, so `_continue` can go"


def test_packed_sequences_are_left_to_the_models_own_code():
    model = pair("zamba")[0]
    with OurOps() as ops, contextlib.suppress(ValueError):  # 5.17 ignores them, and 5.27 refuses
        logits(model, seq_idx=(torch.arange(21) >= 8).int().expand(2, -1))
    assert "rmsnorm_gated" in ops.seen
    assert "causal_conv1d_fn" not in ops.seen


@pytest.mark.parametrize("kind", ["mamba", "zamba"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_near_to_float32_as_in_transformers(kind, dtype):
    ours, theirs = (model.to(dtype) for model in pair(kind))
    with torch.no_grad():
        got, narrow, want = (
            _in_pieces(model, [20, 1, 1]) for model in (ours, theirs, copy.deepcopy(theirs).float())
        )
    assert relative_error(got, want) < 1.5 * relative_error(narrow, want)


def test_a_pickled_model_stays_accelerated_until_it_is_restored():
    ours, theirs = pair("falcon_mamba")
    twin = pickle.loads(pickle.dumps(ours))
    with OurOps() as ops:
        assert_close(logits(twin), logits(theirs))
    assert "selective_scan_fn" in ops.seen
    hf.restore(twin)
    assert_identical(logits(twin), logits(theirs))


@pytest.mark.filterwarnings("error:the model reads")
@pytest.mark.parametrize("kind", ["mamba", "jamba"])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_only_the_projection_whose_weight_is_read_stays_float(kind, scheme):
    model = tiny(kind)
    want = logits(model)
    summary = hf.accelerate(model, scheme, calibration=tokens())
    mixer = next(name for name, label in summary.replaced.items() if "Mamba-1" in label)
    assert [name for name in summary.left if name.startswith(mixer)] == [f"{mixer}.dt_proj"]
    assert "reads its weight" in summary.left[f"{mixer}.dt_proj"]
    for is_training in (False, True):
        error = relative_error(logits(model.train(is_training), use_cache=False), want)
        assert error < (0.05 if scheme == "w8a8" else 0.3)
