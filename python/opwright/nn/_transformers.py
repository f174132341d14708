"""Has transformers' `save_pretrained` describe the quantized layers that it writes.

A layer does not know the models that hold it, and any of them may be the one that is saved. It may
also have been put there by hand or come from a pickle, in a program that never imports
`opwright.hf`. So the method itself is wrapped, as soon as both packages are loaded.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from opwright._import_hook import when_imported
from opwright.nn._quantized import Quantized

_MODELING = "transformers.modeling_utils"


def install() -> None:
    when_imported(_MODELING, _wrap_save_pretrained)


def _wrap_save_pretrained() -> None:
    model_class = sys.modules[_MODELING].PreTrainedModel
    original = model_class.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        # opwright.hf needs a recent transformers, and a float model must be saved with any.
        is_ours = any(isinstance(module, Quantized) for module in self.modules())
        if not is_ours and "opwright.hf" not in sys.modules:
            return original(self, *args, **kwargs)
        from opwright.hf.checkpoint._save import save

        return save(original, self, *args, **kwargs)

    model_class.save_pretrained = save_pretrained
