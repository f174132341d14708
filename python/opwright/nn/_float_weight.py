"""What a model's code sees as the `weight` of a layer that `opwright.hf` has quantized.

That code was written for floats. It could not tell codes from them, and neither could the codes
defend themselves: `h.to(layer.weight.dtype)` never touches them. So while a module's method runs,
`weight` is the dequantized matrix, in the dtype and layout of the layer that was replaced.
"""

from __future__ import annotations

import inspect
import re
import warnings
from dataclasses import dataclass
from types import FrameType

import torch
from torch.nn import Module

from opwright._torch import private
from opwright._torch.recomputation import is_in_backward
from opwright.nn._codes import read_only, unusable


@dataclass(frozen=True)
class FloatOrigin:
    """The float layer that a quantized one has replaced."""

    name: str
    dtype: torch.dtype
    is_transposed: bool  # as in GPT-2's Conv1D
    is_rescaled: bool  # by smoothing, which suits only the uses that calibration saw
    is_adapted: bool = False  # some adapters, such as DoRA, must read the weight in each call

    def shown(self, floats: torch.Tensor) -> torch.Tensor:
        """The dequantized matrix [outputs, inputs], as the model may see it."""
        floats = floats.to(self.dtype)
        floats = floats.T.contiguous() if self.is_transposed else floats
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and not self.is_rescaled:
            return floats
        in_all_blocks = re.sub(r"(?<=\.)\d+(?=\.)", "*", self.name)
        subject = f"the weight of `{self.name}`, which is quantized"
        remedy = f"quantize the float model with skip=[{in_all_blocks!r}]"
        if self.is_rescaled:
            refusal = f"the model reads {subject} and was rescaled by calibration; {remedy}"
            if is_compiling:
                raise RuntimeError(refusal)
            return unusable(floats, refusal)
        slow = f"the model reads {subject}, so each read dequantizes it; for speed, {remedy}"
        if not self.is_adapted:
            warnings.warn(slow, stacklevel=3)
        return read_only(floats, f"the model writes to {subject}; {remedy}")


def _module_running_in(frame: FrameType) -> Module | None:
    """Of torch's own methods only the call counts: `apply` and the like run the user's code."""
    code = frame.f_code
    is_torchs = frame.f_globals is Module.__call__.__globals__
    if is_torchs and code is not Module.__call__.__code__:
        return None
    names, scope = code.co_varnames + code.co_freevars, code.co_qualname.rpartition(".")[0]
    if "self" in names:
        owner = frame.f_locals.get("self")
        return owner if isinstance(owner, Module) else None
    first = frame.f_locals.get(names[0]) if scope and code.co_argcount else None
    is_its_method = any(base.__qualname__ == scope for base in type(first).__mro__)
    return first if isinstance(first, Module) and is_its_method else None


def is_model_reading(layer: Module) -> bool:
    """Whether the innermost module whose code is running is another than `layer`. Only the getter
    of its `weight` may call this."""
    if torch.compiler.is_compiling():
        return True
    frame = inspect.currentframe()
    for _ in range(2):  # past this function and the getter
        frame = frame.f_back if frame else None
    while frame:
        if (module := _module_running_in(frame)) is not None:
            # PreTrainedModel only ties, resizes and measures layers, and knows quantized ones.
            is_upkeep = frame.f_globals.get("__name__") == "transformers.modeling_utils"
            return module is not layer and not is_upkeep
        frame = frame.f_back
    return not private.RECOMPUTATION.reason and is_in_backward()
