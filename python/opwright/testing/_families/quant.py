"""The rules of quantization and the int8 products."""

import math

import numpy as np
from numpy.random import Generator

import opwright
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.linear import allow_bias_grad, as_matrix
from opwright.testing._golden import Arguments, Results
from opwright.testing._roundings import allow_product, wide
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations


def _block_scale_shape(sizes: Sizes) -> None:
    if (size := sizes.all_attrs()["block_size"] or 0) > 0:
        m, k = (math.prod(sizes.evaluate(name)) for name in "mk")
        sizes.default_shape("a_block_scale", [m, math.ceil(k / size)])


def _plant_extreme_codes(args: Arguments, random: Generator) -> Results:
    """Runs of the largest products, which saturate 16-bit sums. They are short enough for a float16
    result."""
    a, b = args["a"].copy(), args["b"].copy()
    a[1::32, :1024], a[2::32, :1024] = -128, 127
    if b.dtype == np.int8:
        b[:1024, 1::32] = -128
    return {"a": a, "b": b}


def plant_halves(args: Arguments, random: Generator) -> Results:
    """Rows that lie halfway between codes, in blocks of any size. They round to the even one."""
    x = as_matrix(args["x"]).copy()
    halves = random.integers(-127, 127, x[5::16].shape) + 0.5
    halves[:, ::16] = -127
    x[5::16] = halves / 32
    return {"x": x.reshape(args["x"].shape)}


def _plain_weights(args: Arguments) -> Array:
    return np.asarray(opwright.unpack(args["b"]) if args["b"].dtype == np.uint8 else args["b"])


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
    b = _plain_weights(args)
    if "x" in args:
        x = _finite_abs(args["x"])
    else:
        block_scales = _finite_abs(args["a_block_scale"]).repeat(size, 1)[:, : len(b)]
        x = _finite_abs(args["a"]) * block_scales * _finite_abs(args["a_scale"])[:, None]
    total = x @ _finite_abs(b) * _finite_abs(args["b_scale"])
    total += _finite_abs(args["bias"]) if "bias" in args else 0
    it = expected["out"]
    it.atol = it.atol + (math.ceil(len(b) / size) + 4) * FLOAT32_ROUNDING * total


@np.errstate(all="ignore")
def _allow_linear(args: Arguments, expected: Expectations) -> None:
    """The backward product is one of floats. A port may round the scale to the dtype of `x`, and
    its product with the weights or with the gradient."""
    _allow_any_block_order(args, expected)
    if "x_grad" in expected:
        weights = wide(_plain_weights(args)) * wide(args["b_scale"])
        allow_product(expected, "x_grad", as_matrix(args["out_grad"]), weights.T, roundings=2)
    allow_bias_grad(args, expected)


RULES = {
    "quant_matmul": Rules(
        default_sizes=_block_scale_shape,
        plant_edges=_plant_extreme_codes,
        adjust_tolerance=_allow_any_block_order,
    ),
    "quant_linear": Rules(plant_edges=plant_halves, adjust_tolerance=_allow_linear),
    "quantize_per_token": Rules(
        plant_edges=plant_halves, adjust_tolerance=_allow_any_epilogue_order
    ),
}
