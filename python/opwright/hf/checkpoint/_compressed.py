"""One low-bit matrix, as compressed-tensors stores it. Nothing is quantized again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opwright.hf.checkpoint.formats import _fields
from opwright.hf.checkpoint.formats._fp4 import MXFP4_GROUP, NVFP4_GROUP, TWICE_E2M1
from opwright.nn import Groups

PACKED = "pack-quantized"
DENSE, _FP8 = "dense", "float-quantized"
_MXFP4, _NVFP4 = "mxfp4-pack-quantized", "nvfp4-pack-quantized"


def _format_of(groups: Groups, needs_weight: bool) -> str:
    if groups.kind == "e4m3":
        return _FP8
    if groups.table is not None:
        return _NVFP4 if groups.scale_kind == "e4m3" else _MXFP4
    return DENSE if needs_weight and groups.order is None else PACKED


def can_keep_weight(groups: Groups) -> bool:
    """Whether it has a form with a tensor `weight`."""
    return _format_of(groups, needs_weight=True) in (DENSE, _FP8)


def scheme_of(groups: Groups, needs_weight: bool = False, as_group: bool = False) -> dict[str, Any]:
    """An entry of `config_groups`, but for its targets. `groups` may be on the meta device.

    It names no activations: how they are quantized is the runtime's choice.

    Args:
        needs_weight: Whether a tensor must be named `weight`, if any form allows that. transformers
            needs it in an embedding, and in a layer that it ties.
        as_group: Whether a row with one scale counts as a group, and not as a channel.
    """
    stored_as, size = _format_of(groups, needs_weight), groups.group_size
    weights: dict[str, Any] = {
        "num_bits": groups.bits,
        "type": "int" if stored_as in (PACKED, DENSE) else "float",
        "symmetric": groups.zero is None,
        "dynamic": False,
    }
    if stored_as == _NVFP4:
        weights |= {"strategy": "tensor_group", "group_size": size}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
    elif stored_as == _MXFP4:
        weights |= {"strategy": "group", "group_size": size, "scale_dtype": "torch.uint8"}
    elif size >= groups.in_features and groups.order is None and not as_group:
        weights["strategy"] = "channel"
    elif stored_as == _FP8:  # only blocks may be partial
        weights |= {"strategy": "block", "block_structure": [1, size]}
    else:
        weights |= {"strategy": "group", "group_size": size}
    if groups.order is not None:
        weights["actorder"] = "group"
    activations = dict.fromkeys(("input_activations", "output_activations"))
    return {"weights": weights, **activations, "format": stored_as}


def tensors_of(
    groups: Groups, weight_dtype: torch.dtype | None = None, omits_weight: bool = False
) -> dict[str, Tensor]:
    """By their names in a linear layer. A ValueError says what the format cannot express.

    Args:
        weight_dtype: That of the float weight, if the layer `needs_weight`.
        omits_weight: Whether that tensor is left out, since a tied layer stores it.
    """
    stored_as = _format_of(groups, needs_weight=weight_dtype is not None)
    if groups.order is not None and stored_as != PACKED:
        raise ValueError(f"{stored_as} has no order of columns")
    if stored_as in (_MXFP4, _NVFP4):
        return _fp4_tensors(groups, stored_as)
    if groups.channel_scale is not None or groups.scale_kind != "float":
        raise ValueError(f"{stored_as} has neither E4M3 scales nor a second scale per channel")
    tensors = {"weight_scale": groups.scale}
    if stored_as == _FP8:
        return tensors | (
            {} if omits_weight else {"weight": groups.codes.view(torch.float8_e4m3fn)}
        )
    if stored_as == PACKED:
        return tensors | _packed_tensors(groups)
    # transformers unpacks codes only when the whole model first runs. Until then an embedding would
    # give codes for rows, so it is stored as its values, from which the codes follow again.
    if groups.zero is not None:
        tensors["weight_zero_point"] = (groups.zero - (1 << groups.bits - 1)).view(torch.int8)
    if omits_weight:
        return tensors
    is_short = weight_dtype == groups.scale.dtype
    values = groups.dequantize(groups.scale.dtype if is_short else torch.float32)
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise ValueError(f"its values are beyond the range of {values.dtype}")
    return tensors | {"weight": values}


# ---- Integers in words ----


def _packed_tensors(groups: Groups) -> dict[str, Tensor]:
    codes, shape = groups.codes, [groups.out_features, groups.in_features]
    tensors = {"weight_shape": torch.tensor(shape, device="cpu")}
    if groups.order is not None:
        column_of_input = groups.order.argsort()
        fields = _fields.unpacked(codes, groups.in_features, groups.bits)
        codes = _fields.packed(fields[:, column_of_input], groups.bits)
        tensors["weight_g_idx"] = (column_of_input // groups.group_size).int()
    if groups.zero is not None:
        zeros = _fields.as_words(_fields.packed(groups.zero.T, groups.bits))
        tensors["weight_zero_point"] = zeros.T.contiguous()
    return tensors | {"weight_packed": _fields.as_words(codes)}


# ---- FP4 ----


def _fp4_tensors(groups: Groups, stored_as: str) -> dict[str, Tensor]:
    size, table = NVFP4_GROUP if stored_as == _NVFP4 else MXFP4_GROUP, groups.table
    assert table is not None
    is_e2m1 = table.is_meta or table.tolist() == TWICE_E2M1
    if not is_e2m1 or groups.group_size != size or groups.in_features % size:
        raise ValueError(f"{stored_as} has E2M1 values in whole groups of {size}")
    factors = groups.channel_scale
    if factors is None:
        factors = groups.scale.new_ones(groups.out_features, dtype=torch.float32)
    factors = 2 * factors  # of the E2M1 values
    if stored_as == _MXFP4:
        scale = _e8m0(groups.scale.float() * factors[:, None])
        return {"weight_packed": groups.codes, "weight_scale": scale}
    return {
        "weight_packed": groups.codes,
        "weight_scale": groups.scale.view(torch.float8_e4m3fn),
        "weight_global_scale": _divisor_for(factors),
    }


def _e8m0(scale: Tensor) -> Tensor:
    exponents = scale.to(torch.float8_e8m0fnu)
    if not scale.is_meta and not exponents.float().equal(scale):
        raise ValueError(f"{_MXFP4} has scales that are powers of two")
    return exponents.view(torch.uint8)


def _divisor_for(factors: Tensor) -> Tensor:
    """float32 [1], whose reciprocal rounds to the factor if that of any number does."""
    if factors.is_meta:
        return factors.new_empty(1)
    if not (factors == factors[0]).all():
        raise ValueError(f"{_NVFP4} has one global scale a matrix, but its rows have several")
    nearest = 1 / factors[:1]
    trials = torch.cat([nearest, nearest.nextafter(nearest * 2), nearest.nextafter(nearest / 2)])
    return trials[(1 / trials - factors[0]).abs().argmin()][None]
