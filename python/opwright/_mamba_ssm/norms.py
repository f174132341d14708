"""`rmsnorm_fn` is upstream's gated norm. The other two add a residual first."""

from __future__ import annotations

import math
from typing import Any

from opwright import _ops
from opwright._mamba_ssm.arrays import Array, Shapes, converted, dtype_of, expanded, random_mask


def rmsnorm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Array:
    """`rmsnorm_gated`, under upstream's name."""
    return _ops.rmsnorm_gated(x, weight, bias, z, eps, group_size, norm_before_gate)


def layer_norm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    x1: Array | None = None,
    weight1: Array | None = None,
    bias1: Array | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Array | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """A layer norm or an RMS norm over the last axis, of a sum that it takes in float32.

        sum = dropout(x * rowscale) + dropout(x1) + residual
        y = norm(sum) * weight + bias        y1 = norm(sum) * weight1 + bias1

    Returns:
        y in the dtype of `x`; y1 if there is `weight1`; the sum with `prenorm`; and with
        `return_dropout_mask` what was kept of `x` and of `x1`, or None where nothing is dropped.
        The sum has the dtype of `residual`. Without that it is like `x`, or `residual_in_fp32`.
    """
    caller = "rms_norm_fn" if is_rms_norm else "layer_norm_fn"
    _check_terms(caller, x, rowscale, residual=residual, x1=x1)
    Shapes(caller, D=x.shape[-1]).allow("D", weight=weight, bias=bias, weight1=weight1, bias1=bias1)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"{caller}: `dropout_p` must be in [0, 1), got {dropout_p}")

    scaled = x
    if rowscale is not None:
        scaled = _ops.multiply_add(x, expanded(rowscale.reshape(*x.shape[:-1], 1), x.shape))
    total, mask = _add_with_dropout(scaled, residual, dropout_p)
    total, mask1 = (total, None) if x1 is None else _add_with_dropout(x1, total, dropout_p)

    def normalised(weight: Array, bias: Array | None) -> Array:
        if not is_rms_norm:
            y = _ops.layer_norm(total, weight, bias, eps)
        elif bias is None:
            y = _ops.rmsnorm(total, weight, eps)
        else:
            y = _ops.rmsnorm_gated(total, weight, bias, None, eps)
        return converted(y, dtype_of(x))

    results = [normalised(weight, bias)]
    if weight1 is not None:
        results.append(normalised(weight1, bias1))
    if prenorm:
        first = "float32" if residual_in_fp32 else dtype_of(x)
        results.append(converted(total, first if residual is None else dtype_of(residual)))
    if return_dropout_mask:
        results += [mask, mask1]
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    x1: Array | None = None,
    weight1: Array | None = None,
    bias1: Array | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Array | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    return layer_norm_fn(
        *(x, weight, bias, residual, x1, weight1, bias1),
        eps=eps,
        dropout_p=dropout_p,
        rowscale=rowscale,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=True,
        return_dropout_mask=return_dropout_mask,
    )


def _check_terms(caller: str, x: Array, rowscale: Array | None, **others: Array | None) -> None:
    shapes = Shapes(caller)
    shapes.need_floats("x", x)
    rows = " ".join(f"n{axis}" for axis in range(x.ndim - 1))
    shapes.allow(f"{rows} D", x=x, **others)
    if getattr(rowscale, "ndim", None) == 1 and x.ndim != 2:
        Shapes(caller, rows=math.prod(x.shape[:-1])).need("rows", rowscale=rowscale)
    else:
        shapes.allow(rows, rowscale=rowscale)


def _add_with_dropout(x: Array, addend: Array | None, p: float) -> tuple[Array, Array | None]:
    """dropout(x) + addend, and the mask."""
    if not p:
        return (x if addend is None else _ops.multiply_add(x, None, addend)), None
    mask, factor = random_mask(x, p)
    return _ops.multiply_add(x, factor, addend, scale=1 / (1 - p)), mask
