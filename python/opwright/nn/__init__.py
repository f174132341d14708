"""PyTorch layers on Opwright's ops."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError('opwright.nn needs PyTorch: pip install "opwright[torch]"') from error

from opwright.nn import _peft, _transformers
from opwright.nn._compressor import Compressor, CompressorState
from opwright.nn._group_layers import GroupEmbedding, GroupLinear
from opwright.nn._groups import Groups
from opwright.nn._mamba1 import Mamba
from opwright.nn._mamba2 import Mamba2
from opwright.nn._mamba3 import Mamba3
from opwright.nn._mamba_state import InferenceParams, MambaState
from opwright.nn._moe import MoE
from opwright.nn._moe_statistics import MoEOutput
from opwright.nn._norms import RMSNorm, RMSNormGated
from opwright.nn._prelu import PReLU
from opwright.nn._quant_linear import QuantLinear

__all__ = [
    "Compressor",
    "CompressorState",
    "GroupEmbedding",
    "GroupLinear",
    "Groups",
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MambaState",
    "MoE",
    "MoEOutput",
    "PReLU",
    "QuantLinear",
    "RMSNorm",
    "RMSNormGated",
]

# Pickles name a class by its module, and must outlive the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__

_transformers.install()
_peft.install()
