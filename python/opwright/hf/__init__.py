"""Opwright's kernels in Hugging Face models."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError('opwright.hf needs transformers: pip install "opwright[hf]"') from error

from opwright.hf._accelerate import accelerate, restore
from opwright.hf._load import load
from opwright.hf._quantize import _keep_vocabulary as _keep_vocabulary
from opwright.hf._state_dicts import _check_state_dict as _check_state_dict
from opwright.hf._summary import Summary
from opwright.hf._swap import _rebuild as _rebuild

__all__ = ["Summary", "accelerate", "load", "restore"]

# Pickles name these by their module, and must outlive the private ones.
Summary.__module__ = _rebuild.__module__ = _keep_vocabulary.__module__ = __name__
_check_state_dict.__module__ = __name__
