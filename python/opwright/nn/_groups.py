"""A low-bit matrix as plain tensors: what readers, the quantizer, layers and writers exchange."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

import opwright

_BY_ROW = "codes", "scale", "zero", "channel_scale"
_BY_MATRIX = "table", "order"
TENSORS = *_BY_ROW, *_BY_MATRIX


@dataclass(frozen=True, eq=False)
class Groups:
    """A matrix [out_features, in_features], as the arguments of `opwright.pack_groups`:

    w[j, order[c]] = (value(codes[j, c]) - zero[j, c // G]) * scale[j, c // G] * channel_scale[j]
    """

    codes: Tensor
    scale: Tensor
    kind: Any  # "u4", "u8" or "e4m3"
    group_size: int
    in_features: int
    zero: Tensor | None = None
    table: Tensor | None = None
    channel_scale: Tensor | None = None
    order: Tensor | None = None
    scale_kind: Any = "float"  # or "e4m3"

    @property
    def out_features(self) -> int:
        return len(self.codes)

    @property
    def bits(self) -> int:
        return 4 if self.kind == "u4" else 8

    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by the name of their field."""
        return {name: t for name in TENSORS if (t := getattr(self, name)) is not None}

    def map(self, function: Callable[[Tensor], Tensor], names: Iterable[str] = TENSORS) -> Self:
        """With `function` applied to the named tensors."""
        changes: dict[str, Any] = {k: function(t) for k, t in self.tensors().items() if k in names}
        return replace(self, **changes)

    def describe(self) -> str:
        """Such as "int4 in groups of 32"."""
        values = "fp8" if self.kind == "e4m3" else f"int{self.bits}"
        values = values if self.table is None else "fp4"
        is_whole_row = self.group_size == self.in_features
        return (
            f"{values} per channel" if is_whole_row else f"{values} in groups of {self.group_size}"
        )

    # ---- Packing ----

    @torch.inference_mode(False)  # in that mode the result would have no version to watch
    def pack(self) -> Tensor:
        # The function refuses meta tensors. For the operator, they have a shape like any other.
        pack = torch.ops.opwright.pack_groups if self.codes.is_meta else opwright.pack_groups
        packed: Tensor = pack(**vars(self))
        return packed

    @classmethod
    def unpack(cls, packed: Tensor) -> Self:
        return cls(**opwright.unpack_groups(packed))

    # ---- Floats ----

    @classmethod
    def quantize(
        cls,
        weight: Tensor,
        bits: int = 4,
        group_size: int = 32,
        importance: Tensor | None = None,
        symmetric: bool = False,
    ) -> Self:
        """By `opwright.quantize_groups`. A weight that is not finite is refused."""
        codes, scale, zero = opwright.quantize_groups(
            weight, bits=bits, group_size=group_size, importance=importance, symmetric=symmetric
        )
        if not scale.is_meta and scale.isnan().any():
            raise ValueError("weights that hold NaN or infinity cannot be quantized")
        zeros = None if symmetric else zero
        return cls(codes, scale, f"u{bits}", group_size, weight.shape[1], zeros)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize(self.pack(), self.in_features, dtype)

    # ---- Rows ----

    def rows(self, index: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[index], _BY_ROW)

    @classmethod
    def cat(cls, parts: Iterable[Self]) -> Self:
        """The rows of all. A ValueError says why they do not fit together."""
        first, *_ = parts = list(parts)
        for name in ("kind", "group_size", "in_features", "scale_kind", *_BY_MATRIX):
            if not all(_are_equal(getattr(first, name), getattr(part, name)) for part in parts):
                raise ValueError(f"the parts of one matrix differ in their `{name}`")
        changes: dict[str, Any] = {
            name: torch.cat([part._or_default(name) for part in parts])
            for name in _BY_ROW
            if any(name in part.tensors() for part in parts)
        }
        return replace(first, **changes)

    def _or_default(self, name: str) -> Tensor:
        if name in self.tensors():
            return self.tensors()[name]
        if name == "zero":
            return torch.full_like(self.scale, 1 << self.bits - 1, dtype=torch.uint8)
        return self.scale.new_ones(self.out_features, dtype=torch.float32)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and (a.is_meta or b.is_meta or torch.equal(a, b))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


def look_up(ids: Tensor, packed: Tensor, in_features: int, dtype: torch.dtype) -> Tensor:
    """Rows of a packed matrix."""
    made: Any = torch.float32 if dtype == torch.float64 else dtype
    rows: Tensor = opwright.group_embedding(ids, packed, embedding_dim=in_features, out_dtype=made)
    return rows.to(dtype)


def dequantize(packed: Tensor, in_features: int, dtype: torch.dtype) -> Tensor:
    if packed.is_meta:
        return packed.new_empty(len(packed), in_features, dtype=dtype)
    return look_up(torch.arange(len(packed), device=packed.device), packed, in_features, dtype)
