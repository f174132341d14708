"""What the tests of quantizing and of calibration share."""

from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

from hf_models import COMPRESSOR, DENSE, MAMBA, MOE, logits
from opwright import hf
from opwright.hf.layers import _indexer, _routers

FAMILIES = [*DENSE, *MAMBA, *MOE, *COMPRESSOR]

_SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_SIZES |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 2}
_SIZES |= {"decoder_attention_heads": 4}


def small(architecture, **settings):
    """A tiny model for any task, by the name of its class."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(1)
    return model_class(model_class.config_class(**_SIZES | settings)).eval()


class SameChoices(TorchFunctionMode):
    """Notes what each `topk` of a first run chooses, and has later runs choose the same. Rounding
    may tip a near tie between two experts, and the token's logits then say nothing about int8."""

    def __init__(self):
        super().__init__()
        self.choices = []
        self.indexers = mock.patch.object(_indexer, "best_entries", self._same_entries)
        self.routers = mock.patch.object(_routers, "can_run", return_value=False)  # their own code

    def __enter__(self):
        self.count = 0
        self.indexers.start()
        self.routers.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.indexers.stop()
        self.routers.stop()
        return super().__exit__(*error)

    def _same_entries(self, q, k, w, seen, budget):
        """An accelerated indexer calls no `topk`."""
        indices, self.count = self.choices[self.count], self.count + 1
        return indices.where(indices < seen[..., None], -1)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if self.count == len(self.choices):
            self.choices.append(result.indices)
        indices, self.count = self.choices[self.count], self.count + 1
        return type(result)((args[0].gather(-1, indices), indices))


def worst_token_error(model, **options):
    """Quantizes the model. The error is that of a token's logits, relative to them."""
    same_choices = SameChoices()
    with same_choices:
        want = logits(model)
    hf.accelerate(model, "w8a8", **options)
    with same_choices:
        got = logits(model)
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).max()
