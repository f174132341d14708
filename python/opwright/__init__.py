"""The operators of current language models, on any CPU.

Every op takes NumPy arrays or torch tensors and returns the same kind. `opwright ops` lists them.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from opwright import _openmp  # noqa: F401 - before the extension is loaded

# isort: split
from opwright import _import_hook, _native, _ops, reference
from opwright._api import (
    call,
    get_num_threads,
    isa,
    packed_size,
    set_num_threads,
    synchronize,
    unpack_groups,
)
from opwright._mamba_ssm.mamba1 import mamba_inner_fn
from opwright._mamba_ssm.mamba2 import mamba_split_conv1d_scan_combined
from opwright._mamba_ssm.mamba3 import (
    apply_rotary_qk_inference_fwd,
    mamba3_siso_step,
    mamba3_step_fn,
)
from opwright._mamba_ssm.norms import layer_norm_fn, rms_norm_fn, rmsnorm_fn
from opwright._ops import *  # noqa: F403
from opwright._program import Program

if TYPE_CHECKING:
    from opwright import distributed as distributed
    from opwright import hf as hf
    from opwright import nn as nn
    from opwright import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("distributed", "hf", "nn", "testing"):  # slow to import
            return importlib.import_module(f"opwright.{name}")
        raise AttributeError(f"module 'opwright' has no attribute {name!r}")


__version__ = _native.version
__all__ = [
    "Program",
    "apply_rotary_qk_inference_fwd",
    "call",
    "get_num_threads",
    "isa",
    "layer_norm_fn",
    "mamba3_siso_step",
    "mamba3_step_fn",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "packed_size",
    "reference",
    "rms_norm_fn",
    "rmsnorm_fn",
    "set_num_threads",
    "synchronize",
    "unpack_groups",
]
__all__ += _ops.__all__

_import_hook.when_imported("torch", lambda: importlib.import_module("opwright._torch"))
