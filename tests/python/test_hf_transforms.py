"""`torch.func` on accelerated models, whose own code then supplies the derivatives."""

import copy

import pytest
import torch

import hf_delta_models
from hf_models import tiny, tokens
from opwright import hf
from test_hf import assert_close


def accelerated(model):
    model = copy.deepcopy(model)
    hf.accelerate(model)
    return model


def gradients(model, **options):
    def loss(weights):
        out = torch.func.functional_call(model, weights, tokens(1, 9), options)
        return out.logits.sin().mean()

    return torch.func.grad(loss)({name: p.detach() for name, p in model.named_parameters()})


@pytest.mark.parametrize("kind", ["qwen3_next", "kimi_linear", "mamba", "mamba2", "deepseek_v4"])
def test_func_grad_gives_transformers_gradients(kind):
    theirs = (hf_delta_models.tiny if kind in hf_delta_models.TEXT else tiny)(kind)
    got, want = (gradients(model, use_cache=False) for model in (accelerated(theirs), theirs))
    assert_close(got, want)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_packed_samples_are_refused_and_not_mixed(kind):
    model = accelerated((hf_delta_models.tiny if kind in hf_delta_models.TEXT else tiny)(kind))
    with pytest.raises(NotImplementedError, match=r"torch\.func\.grad"):
        gradients(model, use_cache=False, seq_idx=(torch.arange(9) >= 4).int()[None])
