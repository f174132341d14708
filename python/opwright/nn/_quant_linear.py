from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

import opwright
from opwright.nn._casts import keeping_dtypes


class QuantLinear(torch.nn.Module):
    """A linear layer with int8 weights, whose input is quantized per token as it arrives.

    In memory the weights exist once, packed for this CPU. The state dict and a pickle
    hold them plain: `weight`, int8 [out_features, in_features], and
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
        weight, bias = _narrowed(linear.weight), linear.bias
        if weight.ndim != 2:
            raise ValueError(f"from_float: the weight must be a matrix, got {list(weight.shape)}")
        codes, scale = opwright.quantize_per_token(weight)
        if not scale.isfinite().all():
            raise ValueError("from_float: the weight holds NaN or infinity")
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        layer._packed = _pack(codes)
        layer.weight_scale = scale.unsqueeze(1)
        if bias is not None:
            layer.bias = torch.nn.Parameter(_narrowed(bias).clone(), bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> torch.Tensor:
        """A plain int8 copy of the weights. Changing it does not change the layer."""
        weight = self._packed.new_empty(self.out_features, self.in_features, dtype=torch.int8)
        if not weight.is_meta:
            opwright.unpack(self._packed, out=weight.T)
        return weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return opwright.quant_linear(input, self._packed, self.weight_scale.squeeze(1), self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`half()`, `to(dtype)` and `type()` convert the bias alone."""

        before = self._packed
        super()._apply(keeping_dtypes(fn, self._packed, self.weight_scale), recurse)  # type: ignore[no-untyped-call]
        if (
            self._packed is not before
            and self._packed.is_cpu
            and not _starts_alike(before, self._packed)
        ):
            zeros = torch.zeros(self.out_features, self.in_features, dtype=torch.int8, device="cpu")
            self._packed = _pack(zeros)  # `to_empty` left bytes that are no packed weights
        return self

    # ---- Packed bytes never leave ----

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = dict(state_dict)
        reports = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():  # they may rename keys, so they come first
            hook(state, prefix, *reports)
        faults = [fault for name in self._shapes() if (fault := self._fault(state, prefix, name))]
        if faults:
            error_msgs += faults
            return
        if prefix + "weight_scale" in state:
            state[prefix + "weight_scale"] = state[prefix + "weight_scale"].float()
        if prefix + "weight" in state:
            packed = _pack(state.pop(prefix + "weight"))
            if local_metadata.get("assign_to_params_buffers"):
                self._packed = packed
            else:
                self._packed.copy_(packed)
        elif strict:
            missing_keys.append(prefix + "weight")
        self._load_state_dict_pre_hooks = {}
        try:
            super()._load_from_state_dict(state, prefix, *reports)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _shapes(self) -> dict[str, list[int]]:
        n, k = self.out_features, self.in_features
        return {"weight": [n, k], "weight_scale": [n, 1], "bias": [n]}

    def _fault(self, state: dict[str, Any], prefix: str, name: str) -> str | None:
        """All is checked before anything is loaded, so weights never meet another's scales."""
        key, shape = prefix + name, self._shapes()[name]
        if key not in state:
            return None
        value = state[key]
        if not isinstance(value, torch.Tensor):
            return f"{key} must be a tensor, got {type(value).__name__}"
        if list(value.shape) != shape:
            return f"size mismatch for {key}: expected {shape}, got {list(value.shape)}"
        if name == "weight" and value.dtype != torch.int8:
            return f"{key} must be int8, got {value.dtype}; QuantLinear.from_float quantizes floats"
        return None

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_buffers": {**self._buffers, "_packed": None}, "weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        packed = _pack(state.pop("weight"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._packed = packed


def _starts_alike(old: torch.Tensor, new: torch.Tensor) -> bool:
    return not old.is_meta and torch.equal(old[:64].cpu(), new[:64])


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.dtype == torch.float64 else tensor.detach()


def _pack(weight: torch.Tensor) -> torch.Tensor:
    if weight.is_meta:
        n, k = weight.shape
        return weight.new_empty(opwright.packed_size(k, n), dtype=torch.uint8)
    return opwright.pack(weight.cpu().T)
