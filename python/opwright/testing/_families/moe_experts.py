"""The rules of the experts with float, int8 and low-bit weights.

A device may run the layer step by step and store each step in the dtype of `x`, as transformers
does. The tolerances follow those steps, forward and backward.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

import opwright
from opwright import _schema
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.moe import draw_routes, plant_uneven_load
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._rounded import Rounded, allow, rounding
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import Expectations, error_bound, mark_padding

_GATING = "activation", "alpha", "limit", "up_offset", "limit_after_activation"
_LARGEST_CODE = 127
# The results that sum over a token's routes, and those with a place for each route.
_SUMMED, _BY_ROUTE = {"out", "x_grad"}, {"gate_up", "top_k_weights_grad"}

# ---- Inputs for `opwright case` ----


def _ungated_size(sizes: Sizes) -> None:
    if sizes.attrs.get("gate_layout") == "none":
        sizes.default_size("N", "I")


def _draw_routes_and_scales(args: Arguments, random: Generator) -> Results:
    """The scales shrink with the root of the fan-in, as float weights do."""
    first, second = (cast(args[name], "float32") for name in ("gate_up_scale", "down_scale"))
    return draw_routes(args, random) | {
        "gate_up_scale": first / np.sqrt(max(second.shape[1], 1)),
        "down_scale": second / np.sqrt(max(first.shape[1], 1)),
    }


def _plant_outlier_channel(args: Arguments, random: Generator) -> Results:
    """It has no weights, so it shows only in how coarsely its row or its block is quantized."""
    x, weights = args["x"].copy(), args["gate_up_proj"].copy()
    if weights.dtype == np.int8 and x.shape[1] > 1:
        x[2::8, 0], weights[..., 0] = 100, 0
    return plant_uneven_load(args, random) | {"x": x, "gate_up_proj": weights}


# ---- The steps ----


def _matrix(args: Arguments, layer: str, expert: int, columns: int) -> Rounded:
    """Quantized weights may be dequantized to the dtype of `x`."""
    weights = args[f"{layer}_proj"][expert]
    if (scales := args.get(f"{layer}_scale")) is not None:
        codes = opwright.unpack(weights).T if weights.dtype == np.uint8 else weights
        weights = codes * cast(scales[expert], "float64")[:, None]
    elif weights.dtype == np.uint8:
        weights = opwright.group_embedding(np.arange(len(weights)), weights, embedding_dim=columns)
    return Rounded.of(weights, args["x"].dtype.name)


def _biased(product: Rounded, bias: Array | None, expert: int) -> Rounded:
    return product if bias is None else product + Rounded.of(bias[expert], product.dtype)


def _channels(args: Arguments, count: int) -> list[slice]:
    """Those of the gate, then those of `up` if there are any."""
    return {
        "concatenated": [slice(count // 2), slice(count // 2, None)],
        "interleaved": [slice(0, None, 2), slice(1, None, 2)],
        "none": [slice(None)],
    }[args["gate_layout"]]


def _hidden_and_slopes(args: Arguments, parts: list[Array]) -> Array:
    """Stacks `hidden` and its derivative by each part."""
    gate, up, *_ = *(cast(part, "float32") for part in parts), None
    options = {name: args[name] for name in _GATING}
    hidden = opwright.gated_activation(gate, up, **options)
    slopes = opwright.gated_activation_grad(
        gate=gate, up=up, out_grad=np.ones_like(gate), **options
    )
    return np.array([hidden, *slopes[: len(parts)]], np.float64)


def _activated(args: Arguments, parts: list[Rounded]) -> list[Rounded]:
    """`hidden` and its derivatives. Each part is moved both ways by twice its error, which covers
    its largest one. The first difference gives the smooth change. The second gives the jump of a
    slope at a clamp or at ReLU's corner, where a device may land on the other side.

    The activation rounds its sigmoid, the gate's product with that, up + up_offset, and the result.
    The slope of silu is a sum of such terms, each about as large as the factor `up`."""
    values = [part.values for part in parts]
    exact = _hidden_and_slopes(args, values)
    squares = np.zeros(exact.shape)
    for i, part in enumerate(parts):
        reach = 2 * np.sqrt(part.rounded().squares)  # alpha * gate or a limit is rounded too
        moved = ([*values[:i], values[i] + by, *values[i + 1 :]] for by in (-reach, reach))
        below, above = (_hidden_and_slopes(args, it) for it in moved)
        squares += np.square((above - below) / (2 * reach)) * part.squares
        squares += np.square(above + below - 2 * exact)
    times = 4 if args["up_offset"] else 3
    results = [
        Rounded(*it, parts[0].dtype).rounded(times) for it in zip(exact, squares, strict=True)
    ]
    factor = (
        np.minimum(np.abs(values[1]), args["limit"]) + abs(args["up_offset"]) if values[1:] else 1
    )
    results[1] = results[1].off_by(rounding(factor, parts[0].dtype))
    return results


def _code_step(hidden: Rounded) -> Any:
    return np.abs(hidden.values).max(1, keepdims=True, initial=0) / _LARGEST_CODE


def _quantized(hidden: Rounded) -> Rounded:
    """An error of bound b moves a code by a step in a share 0.35 b / step of the cases, which has
    the variance of a rounding of bound sqrt(2 b step). At worst both codes are half a step off."""
    step = _code_step(hidden)
    return hidden.off_by(np.sqrt(np.minimum(2 * np.sqrt(hidden.squares), step / 2) * step))


def _is_int8(args: Arguments) -> bool:
    return "gate_up_scale" in args or args.get("activations") == "int8"


def _steps(
    args: Arguments, expert: int, routes: tuple[Array, ...]
) -> Iterator[tuple[str, Rounded]]:
    """What one expert gives to each result: a row for each of its routes, or its own part."""
    dtype, (_, width) = args["x"].dtype.name, args["x"].shape
    x, w = Rounded.of(args["x"][routes[0]], dtype), Rounded.of(args["top_k_weights"][routes], dtype)
    first = _matrix(args, "gate_up", expert, width)
    if "gate_up" in args:
        gate_up = Rounded.of(args["gate_up"][routes], dtype).rounded()
    else:
        gate_up = _biased(x @ first.transposed(), args.get("gate_up_bias"), expert)
    yield "gate_up", gate_up
    channels = _channels(args, len(first.values))
    hidden, *slopes = _activated(args, [gate_up[:, part] for part in channels])
    second = _matrix(args, "down", expert, hidden.values.shape[1])
    stored = _quantized(hidden) if _is_int8(args) else hidden
    y = _biased(stored @ second.transposed(), args.get("down_bias"), expert)
    yield "out", w[:, None] * y
    if "out_grad" not in args:
        return
    g = Rounded.of(args["out_grad"][routes[0]], dtype)
    y_grad = w[:, None] * g
    hidden_grad, gate_up_grad = y_grad @ second, _zeros(gate_up.values.shape, dtype)
    for part, slope in zip(channels, slopes, strict=True):
        gate_up_grad[:, part] = hidden_grad * slope
    if _is_int8(args):  # the golden takes `hidden` for exact here, and autograd takes its codes
        y = y.off_by(_code_step(hidden) / 2 * np.linalg.norm(second.values, axis=1))
    yield "top_k_weights_grad", (g * y).sum(1)
    yield "x_grad", gate_up_grad @ first
    yield "down_bias_grad", y_grad.sum(0)
    yield "gate_up_bias_grad", gate_up_grad.sum(0)
    if args["down_proj"].dtype.name == dtype:
        yield "down_proj_grad", y_grad.transposed() @ hidden
        yield "gate_up_proj_grad", gate_up_grad.transposed() @ x


def _zeros(shape: tuple[int, ...], dtype: str) -> Rounded:
    return Rounded(np.zeros(shape), np.zeros(shape), dtype)


@np.errstate(all="ignore")
def _allow_rounded_steps(args: Arguments, expected: Expectations) -> None:
    ids, experts, dtype = args["top_k_index"], len(args["down_proj"]), args["x"].dtype.name
    mark_padding(expected, (ids < 0) | (ids == experts), "gate_up")
    if not all(it.golden.size for it in expected.values()):
        return
    by_route = {
        name: _zeros((*ids.shape, args["x"].shape[1]), dtype) for name in expected.keys() & _SUMMED
    }
    bounds = {
        name: np.zeros(it.golden.shape) for name, it in expected.items() if name not in by_route
    }
    for expert in np.intersect1d(ids, np.arange(experts)):
        routes = np.nonzero(ids == expert)
        for name, step in _steps(args, expert, routes):
            if name in by_route:
                by_route[name][routes] = step
            elif name in bounds:
                bounds[name][routes if name in _BY_ROUTE else expert] = step.bound()
    allow(expected, **{name: it.running_sum(1) for name, it in by_route.items()})
    for name, bound in bounds.items():
        expected[name].widen(bound)


def _adjust_low_bit(args: Arguments, expected: Expectations) -> None:
    """Float activations have no codes that could move. Quantized ones give another `gate_up` than
    `x` does, and only that tells which channels lie near a clamp."""
    if (it := expected.get("out")) and not _is_int8(args):
        it.atol = error_bound(it.magnitude, it.dtype, 2e-5) + FLOATS["float32"].tiny
    if _is_int8(args):
        args = args | run_op(_schema.find("group_moe_experts"), args, ["gate_up"], kernels=True)
    _allow_rounded_steps(args, expected)


RULES = {
    "moe_experts": Rules(
        default_sizes=_ungated_size,
        draw_indices=draw_routes,
        plant_edges=plant_uneven_load,
        adjust_tolerance=_allow_rounded_steps,
    ),
    "quant_moe_experts": Rules(
        default_sizes=_ungated_size,
        draw_indices=_draw_routes_and_scales,
        plant_edges=_plant_outlier_channel,
        adjust_tolerance=_allow_rounded_steps,
    ),
    "group_moe_experts": Rules(
        default_sizes=_ungated_size,
        draw_indices=draw_routes,
        plant_edges=plant_uneven_load,
        adjust_tolerance=_adjust_low_bit,
    ),
}
