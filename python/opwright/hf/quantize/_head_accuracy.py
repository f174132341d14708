"""Whether a language-model head keeps its accuracy in int8.

No later layer averages the head's error out, and its size differs a hundredfold between models. So
it is measured, on a few tokens that the model writes itself.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from opwright._torch.private import without_forward_hooks
from opwright.hf._progress import shown
from opwright.hf.evaluation._distance import divergences
from opwright.hf.quantize import _memory, _roles
from opwright.hf.quantize._calibration import evaluating
from opwright.nn import QuantLinear

# What a head may add to the KL divergence. The budget of a whole model is 0.012, of which the other
# layers take up to 0.008. Perplexity suffers near that limit, so a head may use all the rest only
# if it is a large share of the weights, and so of the time per token.
_MAX_DIVERGENCE, _MAX_DIVERGENCE_IF_LARGE, _LARGE_SHARE = 0.002, 0.004, 1 / 6

# A row starts with a random token, after which the first predictions are unlike those in real text.
_ROWS, _LENGTH, _WARM_UP = 4, 12, 2
_FLOAT32_ROWS = 4096  # how many rows of the head's weight are converted at a time


def why_float(model: torch.nn.Module, name: str, progress: bool = False) -> str | None:
    """Why the head called `name` should stay float, or None. The model is left as it is."""
    head: Any = model.get_submodule(name)
    owner = _roles.owner_of(model, name)
    if not _roles.is_decoder(owner):
        return "only a decoder's head is int8 by default"
    try:
        with evaluating(owner), without_forward_hooks(owner), torch.autocast("cpu", enabled=False):
            divergence = _divergence(owner, head, _sample_tokens(owner, progress))
    except Exception as error:  # unknown code may fail in any way
        if _memory.is_exhausted(error):
            raise
        return "its accuracy in int8 cannot be tried on tokens alone"
    weights = sum(tensor.numel() for tensor in (*owner.parameters(), *owner.buffers()))
    is_large = head.weight.numel() >= _LARGE_SHARE * weights
    if divergence <= (_MAX_DIVERGENCE_IF_LARGE if is_large else _MAX_DIVERGENCE):
        return None
    return f"in int8 it would add {divergence:.2g} to the KL divergence"


def _sample_tokens(model: Any, progress: bool) -> Tensor:
    """Text that the model samples with a fixed seed. torch's global generator is unused."""
    source = torch.Generator().manual_seed(0)
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, (_ROWS, 1), generator=source, device="cpu")
    takes = inspect.signature(model.forward).parameters
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    for _ in shown(range(1, _LENGTH), "Trying the head", "token", progress):
        logits = model(input_ids=ids, use_cache=False, return_dict=True, **only_last).logits
        following = logits[:, -1, :vocabulary].float().softmax(-1).multinomial(1, generator=source)
        ids = torch.cat([ids, following], 1)
    return ids


def _divergence(model: Any, head: Any, ids: Tensor) -> float:
    """The mean KL divergence between the float and the int8 head. A hook returns both results as
    one float32 batch, so that the model's own scaling or soft cap applies to both."""

    def both_forms(_: Any, inputs: tuple[Tensor], __: Any) -> Tensor:
        x = inputs[0].float()
        exact = torch.cat([x @ rows.float().T for rows in head.weight.split(_FLOAT32_ROWS)], -1)
        exact += 0 if head.bias is None else head.bias
        return torch.cat([exact, QuantLinear.from_float(head)(x)])

    with head.register_forward_hook(both_forms):
        logits = model(input_ids=ids, use_cache=False, return_dict=True).logits
    want, got = logits[:, _WARM_UP:].float().log_softmax(-1).split(len(ids))
    return float(divergences(want, got).mean())
