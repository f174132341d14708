"""The rules of the activation functions, and of `multiply_add`."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing import _attrs
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._roundings import allow, allow_sum, step_error, wide
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import Expectations

_FAST_MATH = 2e-5  # the relative error of a device's exp, tanh or erf, with its argument's


def _slope_shape(sizes: Sizes) -> None:
    dims, attrs = sizes.evaluate("dims"), sizes.all_attrs()
    channels = dims[1:2] if attrs["data_format"].startswith("NC") else dims[-1:]
    shapes = {"channel": channels, "element": [1, *dims[1:]]}
    sizes.default_shape("alpha", shapes.get(attrs["mode"], [1]))


def _plant_steep_slope(args: Arguments, random: Generator) -> Results:
    """max(x, a * x) is right for slopes up to 1, so even a lone slope must be larger."""
    alpha = wide(args["alpha"]).copy()
    alpha.flat[::8] = random.uniform(1.5, 2, alpha.flat[::8].shape)
    return {"alpha": alpha}


@np.errstate(all="ignore")
def _allow_rounded_slope_terms(args: Arguments, expected: Expectations) -> None:
    """torch rounds each x * out_grad to the dtype before it sums them."""
    if not (it := expected.get("alpha_grad")):
        return
    x = wide(args["x"])
    terms = np.where(x > 0, 0, x * wide(args["out_grad"]))
    channel = 1 if args["data_format"].startswith("NC") else x.ndim - 1
    kept = {"all": (), "channel": (channel,), "element": range(1, x.ndim)}[args["mode"]]
    summed = tuple(axis for axis in range(x.ndim) if axis not in kept)
    allow_sum(expected, "alpha_grad", terms, step_error(it.dtype) * np.abs(terms), summed)


class Activation(NamedTuple):
    """A function's values and slopes, and the sizes to which their errors are relative."""

    value: Array
    slope: Array
    value_size: Array
    slope_size: Array


def activate(z: Array, **attrs: object) -> Activation:
    """A sigmoid or tanh that is rounded is off by a rounding of 1, however small 1 - sigmoid or
    1 + tanh are. That reaches the slope as it is, and the value times z until it saturates."""
    op = _schema.find("gated_activation_grad")
    gate = cast(z, "float32")
    ones = np.ones_like(gate)
    given = {"gate": gate, "up": ones, "out_grad": ones}
    results = run_op(op, given | _attrs.with_defaults(op, attrs))
    value, slope = results["up_grad"], results["gate_grad"]
    return Activation(value, slope, np.abs(value) + np.minimum(np.abs(gate), 1), np.abs(slope) + 1)


@np.errstate(all="ignore")
def _bound_each_gated_element(args: Arguments, expected: Expectations) -> None:
    """No element depends on another, so a large one loosens nothing. Separate ops round alpha * z,
    the sigmoid, its product with z, and up + up_offset; the backward ones add one more product."""
    gate, limit, is_late = wide(args["gate"]), args["limit"], args["limit_after_activation"]
    act = activate(
        gate if is_late else np.minimum(gate, limit),
        activation=args["activation"],
        alpha=args["alpha"],
    )
    left = np.minimum(act.value_size, limit + 1) if is_late else act.value_size
    up = np.abs(np.clip(wide(args["up"]), -limit, limit) + args["up_offset"]) if "up" in args else 1
    grad, step = np.abs(wide(args.get("out_grad", 0))), step_error(args["gate"].dtype.name)
    sizes = {"out": left * up, "up_grad": left * grad, "gate_grad": act.slope_size * up * grad}
    # A subnormal intermediate is off by a rounding of `tiny`. Later factors magnify that.
    tiny = FLOATS[args["gate"].dtype.name].tiny
    sizes["gate_grad"] += tiny * (1 + np.minimum(np.square(gate), 25))
    sizes["out"] += tiny * up
    for name, it in expected.items():
        it.atol, it.may_widen = FLOATS["float32"].tiny, False
        allow(expected, name, (_FAST_MATH + (4 + (name == "gate_grad")) * step) * sizes[name])
    # At the limit itself a clamp has no one slope, and versions of torch differ. A rounded
    # activation may even lie on its other side.
    is_at = np.abs(act.value - limit) <= 3 * step * act.value_size if is_late else gate == limit
    allow(expected, "gate_grad", is_at * np.abs(act.slope) * up * grad)
    if "up" in args:
        allow(expected, "up_grad", (np.abs(wide(args["up"])) == limit) * left * grad)


@np.errstate(all="ignore")
def _allow_rounded_products(args: Arguments, expected: Expectations) -> None:
    """scale * input and its product with `factor` may be rounded before `addend` cancels them. In
    a gradient, the first of the two products may."""
    if it := expected.get("out"):
        roundings = (args["scale"] != 1) + ("factor" in args)
        product = args["scale"] * wide(args["input"]) * wide(args.get("factor", 1))
        allow(expected, "out", roundings * step_error(it.dtype) * np.abs(product))
    for name in expected.keys() & {"input_grad", "factor_grad"}:
        expected[name].rtol = step_error(expected[name].dtype)


RULES = {
    "prelu": Rules(
        default_sizes=_slope_shape,
        plant_edges=_plant_steep_slope,
        adjust_tolerance=_allow_rounded_slope_terms,
    ),
    "gated_activation": Rules(adjust_tolerance=_bound_each_gated_element),
    "multiply_add": Rules(adjust_tolerance=_allow_rounded_products),
}
