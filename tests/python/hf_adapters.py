"""What the tests of adapters share."""

import copy
import functools
import pickle

import peft
import torch
from transformers.pytorch_utils import Conv1D

from hf_models import tiny, tokens
from opwright import hf
from opwright.nn._group_state import entries_in, groups_of

SCHEMES = "w8a8", "w4a8"
# The distance that int8 activations make, between a tiny model and its dequantized twin.
ACTIVATIONS = 0.03


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4} | options)


ON_EXPERTS = lora(target_modules=[], target_parameters=["gate_up_proj", "down_proj"])


@functools.cache
def _pickled(kind, scheme, **options):
    model = tiny(kind)
    hf.accelerate(model, scheme, **options)
    return pickle.dumps(model)


def quantized(kind, scheme, **options):
    return pickle.loads(_pickled(kind, scheme, **options))


def dequantized(model):
    """transformers' own tiny model, with the weights that the state dict of `model` stands for."""
    twin, state = tiny(model.config.model_type), model.state_dict()
    for place, module in twin.named_modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            key = f"{place}.{name}"
            if entries := entries_in(state, key) if f"{key}_format" in state else None:
                stack = range(len(entries["codes"])) if entries["codes"].ndim == 3 else [()]
                floats = torch.stack([groups_of(entries, i).dequantize() for i in stack]).squeeze(0)
                floats = floats.mT if getattr(module, "is_transposed", False) else floats
            else:
                floats = state[key] * state.get(f"{key}_scale", 1)
            is_transposed = isinstance(module, Conv1D) and name == "weight"
            setattr(module, name, torch.nn.Parameter(floats.T if is_transposed else floats))
    return twin


def shake(model, adapter="default", size=0.1):
    """In place of training. It depends on the parameters' shapes and the adapter's name alone."""
    source = torch.Generator().manual_seed(len(adapter))
    for name, parameter in model.named_parameters():
        if adapter in name.split(".") and "ranknum" not in name:
            parameter.data += size * torch.randn(parameter.shape, generator=source)
    return model


def adapted(model, config=None, size=0.1):
    torch.manual_seed(0)
    return shake(peft.get_peft_model(model, copy.deepcopy(config or lora())), size=size).eval()


def gradients(model):
    model.zero_grad()
    model(tokens(), labels=tokens()).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def base_state(model):
    """A copy of all but the adapters, under the names of the bare model."""
    return {
        key.removeprefix("base_model.model.").replace(".base_layer", ""): tensor.clone()
        for key, tensor in model.state_dict().items()
        if "lora_" not in key
    }


def layout(state):
    return {key: (tensor.dtype, tensor.shape) for key, tensor in state.items()}
