"""The rules of quantization and the int8 products."""

import math

import numpy as np

import opwright
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations


def _block_scale_shape(sizes: Sizes) -> None:
    if (size := sizes.all_attrs()["block_size"] or 0) > 0:
        m, k = (math.prod(sizes.evaluate(name)) for name in "mk")
        sizes.default_shape("a_block_scale", [m, math.ceil(k / size)])


def _finite_abs(array: Array) -> Array:
    """In float64, with 0 for NaN and infinity."""
    return np.nan_to_num(np.abs(cast(array, "float64")), posinf=0)


def _allow_any_epilogue_order(args: Arguments, expected: Expectations) -> None:
    """The scales and the bias may be applied in any order."""
    for it in (expected[name] for name in ("out", "scale") if name in expected):
        it.rtol = 4 * FLOAT32_ROUNDING
        if "bias" in args:
            it.atol = it.atol + it.rtol * _finite_abs(args["bias"])


def _allow_any_block_order(args: Arguments, expected: Expectations) -> None:
    """Blocks may be added in any order, and with or without fma. To first order, that is off by at
    most (blocks + 4) * 2^-24 * (the sum of the magnitudes of all products and of the bias)."""
    _allow_any_epilogue_order(args, expected)
    if not (size := args.get("block_size")) or "out" not in expected:
        return
    b = opwright.unpack(args["b"]) if args["b"].dtype == np.uint8 else args["b"]
    if "x" in args:
        x = _finite_abs(args["x"])
    else:
        block_scales = _finite_abs(args["a_block_scale"]).repeat(size, 1)[:, : len(b)]
        x = _finite_abs(args["a"]) * block_scales * _finite_abs(args["a_scale"])[:, None]
    total = x @ _finite_abs(b) * _finite_abs(args["b_scale"])
    total += _finite_abs(args["bias"]) if "bias" in args else 0
    it = expected["out"]
    it.atol = it.atol + (math.ceil(len(b) / size) + 4) * FLOAT32_ROUNDING * total


RULES = {
    "quant_matmul": Rules(
        default_sizes=_block_scale_shape, adjust_tolerance=_allow_any_block_order
    ),
    "quant_linear": Rules(adjust_tolerance=_allow_any_block_order),
    "quantize_per_token": Rules(adjust_tolerance=_allow_any_epilogue_order),
}
