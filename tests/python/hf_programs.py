"""What the tests of models that run as programs share."""

import copy

import torch

from hf_models import tokens

IDS = tokens(2, 7)
MASK = (torch.arange(7) >= torch.tensor([[0], [3]])).long()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or function(*a, **k))
    return calls


def generate(model, ids=IDS, mask=MASK, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 12, "attention_mask": mask} | options
    output = model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)
    return output.sequences, output.logits


def logits(model, ids=IDS, **options):
    return model(ids, **options).logits


def contents(cache):
    names = "keys", "values", "conv_states", "recurrent_states", "has_previous_state"
    names += "is_initialized", "cumulative_length", "cumulative_length_linear"
    names += "compressed_states", "compression_tails"
    held = [{name: getattr(layer, name, None) for name in names} for layer in cache.layers]
    return copy.deepcopy(held)
