from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

import opwright
from opwright._torch import private
from opwright.nn._casts import keeping_dtypes
from opwright.nn._codes import in_place, linked, read_only
from opwright.nn._float_weight import is_model_reading
from opwright.nn._loading import State, faults_of_codes, faults_of_shape
from opwright.nn._quantized import Quantized, has_same_bytes, without_float64

_READ_ONLY = (
    "QuantLinear.weight is a read-only copy of packed int8 codes. Assign codes to it, use "
    "load_state_dict or from_float, or clone() it for a tensor of your own"
)


def block_size_for(in_features: int) -> int:
    """How many activations share a scale. Smaller blocks cost speed. Narrow models need them, since
    each rounding counts for more: SmolLM2-135M's KL divergence is a quarter higher with 128."""
    return 64 if in_features < 2048 else 128


class QuantLinear(Quantized, torch.nn.Module):
    """A linear layer with int8 weights, whose input is quantized as it arrives, with a scale for
    each `block_size` elements of a token.

    In memory the weights exist once: packed for this CPU, or plain on a GPU. The state dict and a
    pickle hold them plain: `weight`, int8 [out_features, in_features], and
    `weight_scale`, float32 [out_features, 1]. Gradients pass straight through to the input and
    reach the bias; the weights are frozen.

    A new layer has zero weights: load a state dict, or start with `from_float`. `dtype` is that
    of the bias. The output has the dtype of the input.
    """

    weight_scale: torch.Tensor
    _packed: torch.Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        private.check_quantized_layers()
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        zeros = torch.zeros(out_features, in_features, dtype=torch.int8, device=device)
        self.register_buffer("_packed", _pack(zeros), persistent=False)
        self.register_buffer("weight_scale", zeros.new_zeros(out_features, 1, dtype=torch.float32))
        self.bias: torch.nn.Parameter | None
        offsets = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", torch.nn.Parameter(offsets) if bias else None)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear) -> Self:
        """Quantizes a layer's weights with a scale per output channel. `linear` is unchanged."""
        weight, bias = without_float64(linear.weight), linear.bias
        if weight.ndim != 2:
            raise ValueError(f"from_float: the weight must be a matrix, got {list(weight.shape)}")
        codes, scale = opwright.quantize_per_token(weight)
        if not scale.isfinite().all():
            raise ValueError("from_float: the weight holds NaN or infinity")
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        layer._packed = _pack(codes)
        layer.weight_scale = scale.unsqueeze(1)
        if bias is not None:
            layer.bias = torch.nn.Parameter(without_float64(bias).clone(), bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> torch.Tensor:
        """A read-only copy of the int8 codes. Assigning codes to it replaces them.

        If `opwright.hf` made this layer, the methods of other modules see the dequantized floats.
        """
        codes = self._unpack()
        if self._origin is not None and is_model_reading(self):
            return self._origin.shown(codes * self.weight_scale)
        return codes if torch.compiler.is_compiling() else read_only(codes, _READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        """Module would take a Parameter for a new one before a property's setter saw it."""
        if name == "weight":
            if (got := getattr(value, "dtype", type(value).__name__)) != torch.int8:
                raise TypeError(
                    f"QuantLinear: `weight` must be int8, got {got}; from_float quantizes floats"
                )
            if fault := next(faults_of_shape({name: value}, name, self._shape()), None):
                raise ValueError(f"QuantLinear: {fault}")
            name, value = "_packed", self._pack_here(value)
        super().__setattr__(name, value)

    @property
    def block_size(self) -> int:
        """That of `opwright.quant_linear`: 64 under 2,048 inputs, and otherwise 128."""
        return block_size_for(self.in_features)

    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _pack_here(self, codes: torch.Tensor) -> torch.Tensor:
        return _pack(
            codes if self._packed.is_meta or codes.is_meta else codes.to(self._packed.device)
        )

    def _unpack(self) -> torch.Tensor:
        return _unpack(self._packed, self._shape())

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        scale = self.weight_scale.squeeze(1)
        weights = self._packed.T if _is_plain(self._packed) else self._packed
        return opwright.quant_linear(input, weights, scale, self.bias, self.block_size)

    def describe(self) -> str:
        return "linear, W8A8"

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`half()`, `to(dtype)` and `type()` convert the bias alone."""
        before = self._packed
        super()._apply(keeping_dtypes(fn, self._packed, self.weight_scale), recurse)
        if self._packed.is_cuda != _is_plain(before):
            codes, device = _unpack(before, self._shape()), self._packed.device
            self._packed = _pack(
                torch.zeros_like(codes, device=device) if codes.is_meta else codes.to(device)
            )
        elif (
            self._packed is not before
            and self._packed.is_cpu
            and not has_same_bytes(before, self._packed)
        ):
            zeros = torch.zeros(self._shape(), dtype=torch.int8, device="cpu")
            self._packed = _pack(zeros)  # `to_empty` left bytes that are no packed weights
        return self

    # ---- Packed bytes never leave this machine ----

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        is_plain = _is_plain(self._packed)
        codes = self._packed.detach() if is_plain else self._unpack()
        if type(codes) is torch.Tensor and not codes.is_meta:  # nor fake
            codes = in_place(codes) if is_plain else _linked(codes, self._packed)
        destination[prefix + "weight"] = codes
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _faults(self, state: State, prefix: str) -> Iterator[str]:
        yield from super()._faults(state, prefix)
        yield from faults_of_codes(state, prefix + "weight", self._shape(), (self.out_features, 1))
        yield from faults_of_shape(state, prefix + "bias", (self.out_features,))

    def _load_checked(
        self, state: State, prefix: str, assign: bool, missing_keys: list[str]
    ) -> None:
        if prefix + "weight" not in state:
            missing_keys.append(prefix + "weight")
            return
        state[prefix + "weight_scale"] = state[prefix + "weight_scale"].detach().float()
        codes = state.pop(prefix + "weight")
        if assign:
            self._packed = _pack(codes)
        else:
            self._packed.copy_(codes if _is_plain(self._packed) else self._pack_here(codes))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = private.buffers_of(self) | {"_packed": None}
        return {**state, **private.as_attributes(buffers=buffers), "weight": self._unpack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        private.check_quantized_layers()
        state = dict(state)
        codes = state.pop("weight", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if codes is not None:
            self._packed = _pack(codes)


def _is_plain(packed: torch.Tensor) -> bool:
    """As on a GPU. The device cannot tell, since offloading code moves buffers by itself."""
    return packed.dtype == torch.int8


def _linked(codes: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    return linked(
        codes,
        packed,
        read=lambda codes: opwright.unpack(packed, out=codes.T),
        write=lambda codes: packed.copy_(opwright.pack(codes.T)),
    )


@torch.inference_mode(False)  # in that mode it would have no version for `linked` to watch
def _pack(weight: torch.Tensor) -> torch.Tensor:
    if weight.is_meta:
        n, k = weight.shape
        return weight.new_empty(opwright.packed_size(k, n), dtype=torch.uint8)
    if weight.is_cuda:
        return weight.clone(memory_format=torch.contiguous_format)
    return opwright.pack(weight.cpu().T)


def _unpack(packed: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    if _is_plain(packed):
        return packed.clone()
    if torch.compiler.is_dynamo_compiling():  # which cannot compare sizes from data with `out`
        transposed = opwright.unpack(packed)
        for size, known in zip(transposed.shape, shape[::-1], strict=True):
            private.check_at_run_time(size == known)
        return transposed.T.contiguous()
    codes = packed.new_empty(shape, dtype=torch.int8)
    if not codes.is_meta:
        opwright.unpack(packed, out=codes.T)
    return codes
