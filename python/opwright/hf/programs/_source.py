"""Access to a model that accepts only code which we know, and notes all that it reads."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import activations, masking_utils
from transformers.pytorch_utils import Conv1D

from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf._patches import is_patched
from opwright.hf.layers._swap import UnrecognisedError, innermost, original_of
from opwright.hf.programs._decoder import Activation, Norm, Projection
from opwright.hf.programs._families import Family
from opwright.hf.programs._rotary import Rotary
from opwright.nn import GroupEmbedding, GroupLinear, QuantLinear
from opwright.nn._codes import FrozenCodes
from opwright.nn._group_weights import buffer_for

_EMBEDDINGS = nn.Embedding, "ScaledWordEmbedding", GroupEmbedding
_LINEAR = nn.Linear, Conv1D, QuantLinear, GroupLinear
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8
PLAIN_TENSORS = Tensor, nn.Parameter, FrozenCodes

_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}

# Libraries for long contexts patch these, and a short prompt would not show it.
_FUNCTIONS = (
    "apply_rotary_pos_emb",
    "rotate_half",
    "eager_attention_forward",
    "select_compression_indices",
    "select_topk_indices",
    "create_position_ids_from_input_ids",
)
_MASKS = (
    "create_bidirectional_mask",
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_compression_mask",
    "create_recurrent_attention_mask",
    "build_attention_mask_from_topk",
)

_Family = TypeVar("_Family")


def family_among(families: Mapping[str, _Family], model: Any) -> _Family | None:
    """By the name of its class, if that is the one which transformers exports under the name."""
    if (family := families.get(type(model).__name__)) is None:
        return None
    cls = original_of(model)
    is_theirs = cls.__module__.startswith("transformers.models.")
    return family if is_theirs and cls is getattr(transformers, cls.__name__, None) else None


def registered_attention(model: Any) -> tuple[Any, Any]:
    """The functions for attention and its mask that the name of its implementation stands for.
    "eager" has only the second."""
    table = vars(sys.modules[original_of(model).__module__]).get("ALL_ATTENTION_FUNCTIONS", {})
    name = transformers_private.attention_implementation_of(model.config)
    return table.get(name), masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name)


class Source:
    """One reading of a model. Each method raises an `UnrecognisedError` for what it cannot take."""

    def __init__(self, model: Any, embedding_name: str) -> None:
        self.model = model
        self._file = sys.modules[original_of(model).__module__]
        self._names = {module: name for name, module in model.named_modules()}
        self._known: set[nn.Module] = {model}
        self.tensors: list[Tensor] = []
        self.attributes: dict[tuple[nn.Module, str], None] = {}
        embedding = self.child(model, embedding_name, *_EMBEDDINGS)
        is_low_bit = isinstance(embedding, GroupEmbedding)
        self.dtype = self.tensor(embedding, "_no_rows" if is_low_bit else "weight").dtype

    def refusal(self, module: nn.Module, reason: str) -> UnrecognisedError:
        name = self._names[module]
        return UnrecognisedError(f"`{name}` {reason}" if name else f"it {reason}")

    # ---- Code ----

    def kind(self, module: nn.Module, *kinds: type | str) -> Any:
        """Which of `kinds` the module is: that very class, or a class of the model's own file whose
        name ends so. Subclasses and patched classes are none."""
        cls = original_of(module)
        name = cls.__name__
        is_in_file = cls.__module__ == self._file.__name__ and vars(self._file).get(name) is cls
        for kind in kinds:
            if (is_in_file and name.endswith(kind)) if isinstance(kind, str) else cls is kind:
                authors = cls.__module__, nn.Module.__module__  # lists inherit their `forward`
                is_own = not is_patched(cls.forward) and cls.forward.__module__.startswith(authors)
                if "forward" in vars(module) or not is_own:
                    raise self.refusal(module, "has a `forward` that something has replaced")
                self._known.add(module)
                return kind
        raise self.refusal(module, f"is a {cls.__module__}.{name}, whose code we do not know")

    def child(self, module: nn.Module, name: str, *kinds: type | str) -> Any:
        """The name may have dots."""
        if "." in name:
            parent, _, name = name.rpartition(".")
            module = self.child(module, parent)
        if (child := torch_private.children_of(module).get(name)) is None:
            raise self.refusal(module, f"has no `{name}`")
        if kinds:
            self.kind(child, *kinds)
        return child

    def has_child(self, module: nn.Module, name: str) -> bool:
        return torch_private.children_of(module).get(name) is not None

    def pass_over(self, module: nn.Module) -> None:
        """For a module, with all in it, that the model does not call or that runs as it is."""
        self._known.update(module.modules())

    def check_the_rest(self) -> None:
        """The modules that were not read must do nothing in inference."""
        for module in self._names:
            if module not in self._known:
                self.kind(module, nn.Dropout, nn.Identity, nn.ModuleList)
        for name in filter(vars(self._file).get, (*_FUNCTIONS, *_MASKS)):
            function = vars(self._file)[name]
            is_local = getattr(innermost(function), "__module__", None) == self._file.__name__
            if is_patched(function) or not (is_local or name in _MASKS):
                raise UnrecognisedError(f"something has replaced its `{name}`")
        if any(map(is_patched, registered_attention(self.model))):
            raise UnrecognisedError("something has replaced its attention or mask function")

    # ---- Values ----

    def option(self, key: str, default: Any = None) -> Any:
        return getattr(self.model.config, key, default)

    def check_unset(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (value := self.option(key)) is not None and value is not False:
                raise UnrecognisedError(f"its config has {key}={value}")

    def attribute(self, module: nn.Module, name: str) -> Any:
        if not hasattr(module, name):
            raise self.refusal(module, f"has no `{name}`")
        self.attributes[module, name] = None
        return getattr(module, name)

    def _stored(self, module: nn.Module, name: str, *dtypes: torch.dtype) -> Tensor:
        tables = torch_private.parameters_of(module) | torch_private.buffers_of(module)
        tensor: Tensor | None = tables.get(name)
        if tensor is None:
            raise self.refusal(module, f"has no parameter or buffer `{name}`")
        if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
            raise self.refusal(module, f"has a `{name}` that is no plain tensor")
        if not tensor.is_cpu:
            raise self.refusal(module, f"is on the device {tensor.device}")
        if tensor.dtype not in dtypes:
            raise self.refusal(module, f"is {tensor.dtype}")
        return tensor

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        self.tensors.append(tensor := self._stored(module, name, *_DTYPES))
        return tensor

    def integers(self, module: nn.Module, name: str) -> Tensor:
        """A tensor that is no weight, and that no op gets."""
        return self._stored(module, name, torch.int64)

    def optional_tensor(self, module: nn.Module, name: str) -> Tensor | None:
        return None if getattr(module, name, None) is None else self.tensor(module, name)

    def floats(self, module: nn.Module, name: str) -> Tensor:
        """A tensor that must have the dtype of the activations."""
        tensor = self.tensor(module, name)
        if tensor.dtype != self.dtype:
            raise self.refusal(module, f"is {tensor.dtype}, and the embeddings are {self.dtype}")
        return tensor

    def packed(self, module: nn.Module, name: str) -> Tensor:
        """A low-bit matrix, or a stack of them."""
        return self.tensor(module, buffer_for(name))

    # ---- The children that all parts of a model have ----

    def table(self, owner: nn.Module, name: str) -> tuple[Tensor, float]:
        """The rows of an embedding, and their scale."""
        module = self.child(owner, name)
        if (kind := self.kind(module, *_EMBEDDINGS)) is GroupEmbedding:
            return self.packed(module, "weight"), float(self.attribute(module, "embed_scale"))
        is_scaled = kind is not nn.Embedding
        if self.attribute(module, "max_norm") is not None:
            raise self.refusal(module, "has a `max_norm`")
        scale = self.tensor(module, "embed_scale").to(self.dtype) if is_scaled else 1
        return self.floats(module, "weight"), float(scale)

    def projection(self, owner: nn.Module, name: str) -> Projection:
        kind = self.kind(module := self.child(owner, name), *_LINEAR)
        bias = self.optional_tensor(module, "bias")
        if kind is QuantLinear:
            packed, scale = self.tensor(module, "_packed"), self.tensor(module, "weight_scale")
            return Projection(module.in_features, module.out_features, packed, bias, scale[:, 0])
        if kind is GroupLinear:
            sizes, packed = (module.in_features, module.out_features), self.packed(module, "weight")
            return Projection(
                *sizes, packed, bias, activations=self.attribute(module, "activations")
            )
        weight = self.floats(module, "weight")
        weight = weight.detach().T if kind is Conv1D else weight
        return Projection(weight.shape[1], weight.shape[0], weight, bias)

    def layer_norm(self, owner: nn.Module, name: str) -> Norm:
        module = self.child(owner, name, nn.LayerNorm)
        weight, bias = self.tensor(module, "weight"), self.optional_tensor(module, "bias")
        return Norm(weight, self.attribute(module, "eps"), is_centred=True, bias=bias)

    def activation(self, owner: nn.Module, name: str) -> Activation:
        return _ACTIVATIONS[self.kind(self.child(owner, name), *_ACTIVATIONS)]

    def named_activation(self, module: nn.Module, attribute: str) -> Activation:
        name = self.attribute(module, attribute)
        if name not in activations.ACT2FN or type(activations.ACT2FN[name]) not in _ACTIVATIONS:
            raise self.refusal(module, f"has the activation {name!r}")
        return _ACTIVATIONS[type(activations.ACT2FN[name])]


class DecoderSource(Source):
    """Also gathers what the layers of a decoder share."""

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__(model, family.embedding)
        self.family = family
        self.rotaries: dict[str | None, Rotary] = {}  # by the type of layer
        self.log_rates: list[Tensor] = []

    def norm(self, owner: nn.Module, name: str, group_size: int | None = None) -> Norm:
        """With a `group_size`, the weight has a row for each group."""
        kind = self.kind(module := self.child(owner, name), "RMSNorm", nn.LayerNorm)
        has_groups = group_size is not None or hasattr(module, "group_size")
        if has_groups and self.attribute(module, "group_size") != group_size:
            raise self.refusal(module, f"has groups of {module.group_size} channels")
        if kind is nn.LayerNorm:
            return self.layer_norm(owner, name)
        weight, offset = self.tensor(module, "weight"), self.family.norm_offset
        if weight.dtype != self.dtype:
            row = torch.ones_like(weight, dtype=self.dtype)
            if (dtype := original_of(module).forward(module, row).dtype) != self.dtype:
                raise self.refusal(module, f"turns {self.dtype} into {dtype}")
        if group_size is not None:
            weight = weight.detach().unflatten(0, (-1, group_size))
        return Norm(weight, self.attribute(module, "eps" if offset else "variance_epsilon"), offset)
