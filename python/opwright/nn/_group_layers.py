"""The linear layer and the embedding with low-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor

import opwright
from opwright._torch import private
from opwright.nn._codes import read_only
from opwright.nn._float_weight import is_model_reading
from opwright.nn._group_weights import HoldsGroups, Matrices, zeros_like
from opwright.nn._groups import Groups, dequantize, look_up
from opwright.nn._loading import State
from opwright.nn._quantized import without_float64

Activations = Literal["int8", "float"]

_READ_ONLY = (
    "`weight` is a read-only copy, dequantized from low-bit codes. Use load_state_dict or "
    "from_float, or clone() it for a tensor of your own"
)


def _zeros(n: int, k: int, bits: int, group_size: int, device: torch.device | str | None) -> Groups:
    if bits not in (4, 8):
        raise ValueError(f"`bits` must be 4 or 8, got {bits}")
    if group_size < 1:
        raise ValueError(f"`group_size` must be positive, got {group_size}")
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"low-bit weights run on the CPU only, got the device {device}")
    codes = torch.empty(n, -(-k * bits // 8), dtype=torch.uint8, device="meta")
    scale = codes.new_empty(n, -(-k // group_size), dtype=torch.float32)
    form = Groups(codes, scale, f"u{bits}", group_size, k)
    return form if device.type == "meta" else zeros_like(form)


def _quantized(weight: Tensor, bits: int, group_size: int) -> Groups:
    if weight.ndim != 2:
        raise ValueError(f"from_float: the weight must be a matrix, got {list(weight.shape)}")
    return Groups.quantize(without_float64(weight), bits, group_size)


class GroupLayer(HoldsGroups, torch.nn.Module):
    """A layer with one matrix, `weight`."""

    _packed_weight: Tensor

    def __init__(self, groups: Groups) -> None:
        private.check_quantized_layers()
        super().__init__()
        self._forms = {}
        self._hold("weight", Matrices.of(groups))

    def groups(self) -> Groups:
        """A copy of the weights, as plain tensors."""
        return next(self._matrices()["weight"].each())

    @property
    def _form(self) -> Groups:
        return self._holder._forms["weight"]

    @property
    def _packed(self) -> Tensor:
        packed: Tensor = (self if self._lender is None else self._lender)._packed_weight  # type: ignore[assignment]
        return packed

    def _float_dtype(self) -> torch.dtype:
        return torch.float32 if self._origin is None else self._origin.dtype

    @property
    def weight(self) -> Tensor:
        """A read-only copy of the weights, dequantized."""
        floats = dequantize(self._packed, self._form.in_features, self._float_dtype())
        if self._origin is not None and is_model_reading(self):
            return self._origin.shown(floats)
        return floats if torch.compiler.is_compiling() else read_only(floats, _READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TypeError(
                f"{type(self).__name__}: `weight` is low-bit, so it cannot be assigned or tied; "
                "use load_state_dict, from_float or GroupLinear.sharing"
            )
        super().__setattr__(name, value)


class GroupLinear(GroupLayer):
    """A linear layer with 4- or 8-bit weights, which have a scale for each group of inputs.

    In memory the weights exist once, packed. The state dict and a pickle hold them as the plain
    tensors of `Groups`. Gradients pass straight through to the input and reach the bias; the
    weights are frozen.

    A new layer has zero weights: load a state dict, whose format it takes, or start with
    `from_float` or `from_groups`. `dtype` is that of the bias. The output has the dtype of the
    input.

    Attributes:
        activations: That of `opwright.group_linear`.
    """

    activations: Activations = "int8"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int = 4,
        group_size: int = 32,
    ) -> None:
        super().__init__(_zeros(out_features, in_features, bits, group_size, device))
        self.in_features = in_features
        self.out_features = out_features
        self.bias: torch.nn.Parameter | None
        offsets = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(offsets) if bias else None)

    @classmethod
    def _without_weights(cls, form: Groups, bias: Tensor | None) -> Self:
        layer = cls(form.in_features, form.out_features, False, "meta", group_size=form.group_size)
        if bias is not None:
            if bias.shape != (form.out_features,):
                raise ValueError(f"`bias` must be [{form.out_features}], got {list(bias.shape)}")
            is_parameter = isinstance(bias, torch.nn.Parameter)
            layer.bias = bias if is_parameter else torch.nn.Parameter(bias)  # type: ignore[assignment]
        return layer

    @classmethod
    def from_groups(cls, groups: Groups, bias: Tensor | None = None) -> Self:
        """It packs a copy of `groups`, and takes `bias` itself."""
        matrices = Matrices.of(groups)
        layer = cls._without_weights(groups, bias)
        layer._hold("weight", matrices)
        return layer

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, bits: int = 4, group_size: int = 32) -> Self:
        """Quantizes a layer's weights. `linear` is unchanged."""
        layer = cls.from_groups(_quantized(linear.weight, bits, group_size))
        if (bias := linear.bias) is not None:
            layer.bias = torch.nn.Parameter(without_float64(bias).clone(), bias.requires_grad)
        return layer.train(linear.training)

    @classmethod
    def sharing(cls, embedding: GroupEmbedding, bias: Tensor | None = None) -> Self:
        """A head that is tied to `embedding`: the two have one matrix, and keep it so."""
        if not isinstance(embedding, GroupEmbedding):
            raise TypeError(f"sharing: it takes a GroupEmbedding, got {type(embedding).__name__}")
        layer = cls._without_weights(embedding._form, bias)
        del layer._packed_weight
        vars(layer).update(_forms={}, _lender=embedding._holder)
        return layer.train(embedding.training)

    def forward(self, input: Tensor) -> Tensor:
        return opwright.group_linear(input, self._packed, self.bias, self.activations)

    def describe(self) -> str:
        return f"linear, {self._form.describe()}"

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._form.describe()}"


class GroupEmbedding(GroupLayer):
    """An embedding whose table is frozen and low-bit, as the weights of `GroupLinear` are.

    `dtype` is that of the rows which it gives, and follows casts of the module.

    Attributes:
        embed_scale: A factor of the rows, which a tied head does not see.
    """

    embed_scale = 1.0
    _is_scale_a_tensor = False  # in the float layer, where a cast would round it
    # The other options of nn.Embedding, which an adapter's lookup copies.
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int = 4,
        group_size: int = 32,
    ) -> None:
        super().__init__(_zeros(num_embeddings, embedding_dim, bits, group_size, device))
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        # Models take their dtype and device from their first parameter, which the table was.
        self._no_rows = _frozen(torch.empty(0, device=device, dtype=dtype))

    @classmethod
    def from_groups(
        cls, groups: Groups, dtype: torch.dtype, padding_idx: int | None = None
    ) -> Self:
        matrices, sizes = Matrices.of(groups), (groups.out_features, groups.in_features)
        layer = cls(*sizes, padding_idx, "meta", group_size=groups.group_size)
        layer._hold("weight", matrices)
        layer._no_rows = _frozen(matrices.packed.new_empty(0, dtype=dtype))
        return layer

    @classmethod
    def from_float(cls, embedding: torch.nn.Embedding, bits: int = 4, group_size: int = 32) -> Self:
        """Quantizes a layer's table. `embedding` is unchanged."""
        if embedding.max_norm is not None:
            raise ValueError("from_float: `max_norm` changes the table, which would be frozen")
        if type(embedding).forward is not torch.nn.Embedding.forward:
            raise TypeError(
                f"from_float: {type(embedding).__name__} has a `forward` of its own, which would "
                "be lost; use from_groups, and set `embed_scale` if it only scales its rows"
            )
        groups = _quantized(embedding.weight, bits, group_size)
        layer = cls.from_groups(groups, embedding.weight.dtype, embedding.padding_idx)
        return layer.train(embedding.training)

    def _float_dtype(self) -> torch.dtype:
        return self._no_rows.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._cast_scale()
        return self

    def _cast_scale(self) -> None:
        if self._is_scale_a_tensor:
            scale = torch.tensor(self.embed_scale, dtype=self._no_rows.dtype, device="cpu")
            self.embed_scale = float(scale)

    def forward(self, input: Tensor) -> Tensor:
        rows = look_up(input, self._packed, self.embedding_dim, self._no_rows.dtype)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def describe(self) -> str:
        return f"embedding, {self._form.describe()}"

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._form.describe()}"

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}_no_rows"]

    def _load_checked(
        self, state: State, prefix: str, assign: bool, missing_keys: list[str]
    ) -> None:
        super()._load_checked(state, prefix, assign, missing_keys)
        state[f"{prefix}_no_rows"] = self._packed.new_empty(0, dtype=self._no_rows.dtype)


def _frozen(tensor: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)
