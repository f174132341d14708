"""Opwright's kernels in Hugging Face models."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError('opwright.hf needs transformers: pip install "opwright[hf]"') from error

from opwright.hf._accelerate import accelerate, restore
from opwright.hf._summary import Summary
from opwright.hf.adapters._stand_ins import _ScaledEmbedding
from opwright.hf.adapters._wrappers import _follow_smoothing, _Times
from opwright.hf.checkpoint._load import load
from opwright.hf.checkpoint._registry import register, unregister
from opwright.hf.evaluation._evaluate import evaluate
from opwright.hf.evaluation._evaluation import Evaluation
from opwright.hf.layers._swap import _rebuild as _rebuild
from opwright.hf.quantize._quantized_head import _keep_vocabulary, _Tie, _Version
from opwright.hf.quantize._rescaling import _Rescaling
from opwright.hf.quantize._state_dicts import _check_state_dict as _check_state_dict

__all__ = [
    "Evaluation",
    "Summary",
    "accelerate",
    "evaluate",
    "load",
    "register",
    "restore",
    "unregister",
]

# Pickles refer to these by module and name. This module keeps that valid when private ones move.
for _named in (
    *(Summary, _rebuild, _check_state_dict, _keep_vocabulary, _Tie, _Version),
    *(Evaluation, _Rescaling, _ScaledEmbedding, _Times, _follow_smoothing),
):
    _named.__module__ = __name__
