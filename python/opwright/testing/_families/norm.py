"""The rules of the norms. Each is n = r * (s - mean) with a gain, and has its own steps before and
after. The errors of those are carried through the norm to first order."""

import functools
import math
from typing import Any

import numpy as np
from numpy.random import Generator

from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.activation import activate
from opwright.testing._families.linear import as_matrix
from opwright.testing._families.rope import draw_tables
from opwright.testing._golden import Arguments, Results
from opwright.testing._roundings import allow, allow_sum, error_of_sum, step_error, wide
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations


class _Norm:
    """Over the last axis of `s`, which a port may have off by `error`."""

    def __init__(self, s: Array, error: Any, eps: float, step: float, *, centres: bool) -> None:
        self._step, self._centres, self._width = step, centres, s.shape[-1]
        if centres:  # the mean is a running sum in float32
            mean = _mean(s)
            error = error + self._error_of_mean(np.broadcast_to(error, s.shape))
            error += (4 + math.sqrt(self._width)) * FLOAT32_ROUNDING * np.abs(mean)
            s = s - mean
        self.r = 1 / np.sqrt(_mean(np.square(s)) + eps)
        self.n = s * self.r
        # A port may round r, as it saves it, and n before the gain, as Llama's norm does.
        moved = (np.abs(self.n) + self.r * error) * error  # the square matters where s is near 0
        self._r_error = self.r * self._error_of_mean(moved) + step  # relative
        self.n_error = self.r * error + (self._r_error + step) * np.abs(self.n)

    def _error_of_mean(self, errors: Array) -> Array:
        return np.asarray(error_of_sum(errors, -1) / self._width)

    def backward(self, h: Array, h_error: Array) -> tuple[Array, Array]:
        """From the gradient h of n: that of s, r * (h - mean(h) - n * mean(h * n)), and its error.
        The terms cancel, in a row of one element entirely."""
        n, mean, along = self.n, _mean(h) * self._centres, _mean(h * self.n)
        along_error = self._error_of_mean(h_error * np.abs(n) + np.abs(h) * self.n_error)
        error = h_error + np.abs(n) * along_error + self.n_error * np.abs(along)
        error += self._error_of_mean(h_error) * self._centres
        error += (self._r_error + self._step) * (np.abs(h) + np.abs(mean) + np.abs(n * along))
        return self.r * (h - mean - n * along), self.r * error

    def allow_gain_grad(
        self, expected: Expectations, grad: Array, grad_error: Any, dtype: str = "float32"
    ) -> None:
        """The sum over the rows, axis 0, of grad * n. Each product may be rounded."""
        errors = np.abs(grad) * self.n_error + (grad_error + self._step * np.abs(grad)) * abs(
            self.n
        )
        allow_sum(expected, "weight_grad", grad * self.n, errors, 0, dtype)


def _mean(rows: Array) -> Array:
    return np.asarray(rows.mean(-1, keepdims=True))


@np.errstate(all="ignore")
def _allow_plain(args: Arguments, expected: Expectations, *, centres: bool) -> None:
    if not args["input"].size:
        return
    dtype, scale, offset = args["input"].dtype.name, args["input_scale"], args["weight_offset"]
    step, width = step_error(dtype), args["input"].shape[-1]

    def rows(name: str) -> Array:
        return wide(args[name]).reshape(-1, width) if name in args else np.zeros((1, width))

    # A fused kernel need not round the steps of `sum` as the golden does, or at all.
    scaled = scale * rows("input")
    s = wide(cast(wide(cast(scaled, dtype)) + rows("residual"), dtype))
    error = step * ((scale != 1) * 2 * np.abs(scaled) + ("residual" in args) * np.abs(s))
    if scale != 1:
        allow(expected, "sum", error)
    norm = _Norm(s, error, args["eps"], step, centres=centres)

    # The gain is rounded if it has an offset, and so is what comes before each addition.
    gain, gain_steps = wide(args.get("weight", 1)) + offset, offset != 0
    y = norm.n * gain
    rounded = (gain_steps + ("bias" in args)) * np.abs(y)
    rounded += ("post_residual" in args) * np.abs(y + rows("bias"))
    allow(expected, "out", np.abs(gain) * norm.n_error + step * rounded)
    if not expected.keys() - {"out", "sum"}:
        return

    # On the CPU, torch's layer norm saves the mean in the dtype of the input, and sums the
    # gradients of the gain and the bias in 16 bits if the input or the gain has them.
    narrow = [
        args[n].dtype.name for n in ("input", "weight") if n in args and args[n].itemsize == 2
    ]
    sums_in = narrow[0] if centres and narrow else "float32"
    if centres:
        norm.n_error += step * np.abs(norm.r * _mean(s))
    grad = np.broadcast_to(rows("out_grad"), s.shape)
    s_grad, error = norm.backward(grad * gain, (1 + gain_steps) * step * np.abs(grad * gain))
    allow(expected, "residual_grad", error)
    error += (scale != 1) * step * np.abs(s_grad + rows("sum_grad"))
    allow(expected, "input_grad", abs(scale) * error)
    norm.allow_gain_grad(expected, grad, 0, sums_in)
    allow_sum(expected, "bias_grad", grad, 0, 0, sums_in)


@np.errstate(all="ignore")
def _allow_gated(args: Arguments, expected: Expectations) -> None:
    """The gate multiplies either s or the norm's result. It and that product may be rounded."""
    if not args["x"].size:
        return
    step, width = step_error(args["x"].dtype.name), args["x"].shape[-1]
    size = args["group_size"] or width

    def groups(name: str) -> Array:
        return wide(args.get(name, np.zeros(width))).reshape(-1, width // size, size)

    x, gain, bias = groups("x"), groups("weight"), groups("bias")
    act = activate(groups("z"), activation=args["activation"])
    is_late, is_early = ("z" in args and args["norm_before_gate"] == it for it in (True, False))
    early, late = (act.value if it else 1 for it in (is_early, is_late))
    norm = _Norm(
        x * early, is_early * 3 * step * np.abs(x * early), args["eps"], step, centres=False
    )
    y = norm.n * gain + bias
    y_error = np.abs(gain) * norm.n_error + ("bias" in args) * step * np.abs(norm.n * gain)
    y_error += is_late * 3 * step * np.abs(y)
    allow(expected, "out", np.abs(late) * y_error)
    if expected.keys() == {"out"}:
        return

    grad = groups("out_grad")
    y_grad = grad * late
    y_grad_error = is_late * 3 * step * np.abs(y_grad)
    s_grad, error = norm.backward(y_grad * gain, (y_grad_error + step * abs(y_grad)) * abs(gain))
    allow(expected, "x_grad", np.abs(early) * (error + is_early * 2 * step * np.abs(s_grad)))
    norm.allow_gain_grad(expected, y_grad, y_grad_error)
    allow_sum(expected, "bias_grad", y_grad, y_grad_error, 0)
    act_grad, error = (grad * y, abs(grad) * y_error) if is_late else (s_grad * x, error * abs(x))
    allow(expected, "z_grad", error * abs(act.slope) + 3 * step * abs(act_grad) * act.slope_size)


@np.errstate(all="ignore")
def _allow_rotated(args: Arguments, expected: Expectations) -> None:
    """Turning the gradient back may round the tables, both products of a channel, and their sum."""
    if not args["x"].size or expected.keys() == {"out"}:
        return
    x, gain, step = wide(args["x"]), wide(args["weight"]), step_error(args["x"].dtype.name)
    grad, grad_error = wide(args["out_grad"]).copy(), np.zeros(x.shape)
    cos, sin, start = wide(args["cos"]), wide(args["sin"]), x.shape[-1] - 2 * args["cos"].shape[-1]
    even, odd = np.s_[..., start::2], np.s_[..., start + 1 :: 2]
    products = (grad[even] * cos, grad[odd] * sin), (grad[odd] * cos, -grad[even] * sin)
    for at, (a, b) in zip((even, odd), products, strict=True):
        grad[at], grad_error[at] = a + b, 3 * step * (np.abs(a) + np.abs(b))
    norm = _Norm(as_matrix(x), 0, args["eps"], step, centres=False)
    rows, errors = as_matrix(grad), as_matrix(grad_error)
    _, error = norm.backward(rows * gain, (errors + step * np.abs(rows)) * np.abs(gain))
    allow(expected, "x_grad", error)
    norm.allow_gain_grad(expected, rows, errors)


def _plant_large_means(args: Arguments, random: Generator) -> Results:
    """mean(x^2) - mean(x)^2 loses the variance of such rows. In 16 bits, a mean as large would
    leave them few digits."""
    x = wide(args["input"]).copy()
    if x.size:
        rows = x.reshape(-1, x.shape[-1])
        ordinary = np.flatnonzero(np.abs(rows.std(1) - 1) < 0.5)
        rows[ordinary[3::8]] += 300 if args["input"].dtype == np.float32 else 4
    return {"input": x}


def _keep_edges_apart(args: Arguments, random: Generator) -> Results:
    """A large x beside an extreme gate would overflow the intermediates of a float16 port."""
    if "z" not in args:
        return {}
    x, z = wide(args["x"]), wide(args["z"])
    return {"z": np.where((np.abs(x) > 16) & ((z == 0) | (np.abs(z) > 16)), 1, z)}


def _group_only_what_divides(sizes: Sizes) -> None:
    if "group_size" not in sizes.attrs and sizes.evaluate("D")[0] % sizes.all_attrs()["group_size"]:
        sizes.default_size("group_size", "0")


RULES = {
    "rmsnorm": Rules(adjust_tolerance=functools.partial(_allow_plain, centres=False)),
    "layer_norm": Rules(
        plant_edges=_plant_large_means,
        adjust_tolerance=functools.partial(_allow_plain, centres=True),
    ),
    "rmsnorm_gated": Rules(
        default_sizes=_group_only_what_divides,
        plant_edges=_keep_edges_apart,
        adjust_tolerance=_allow_gated,
    ),
    "rmsnorm_rope": Rules(draw_indices=draw_tables, adjust_tolerance=_allow_rotated),
}
