"""The rules of linear layers with float weights."""

import math

import numpy as np

from opwright.testing._arrays import Array
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments
from opwright.testing._roundings import (
    allow,
    allow_product,
    allow_sum,
    error_of_adding,
    step_error,
    wide,
)
from opwright.testing._tolerance import Expectations


def as_matrix(array: Array) -> Array:
    """In float64, with the leading axes as one."""
    return wide(array).reshape(math.prod(array.shape[:-1]), array.shape[-1])


def allow_late_bias(args: Arguments, expected: Expectations) -> None:
    """The product and the bias may each be rounded before they are added."""
    if "bias" in args and (it := expected.get("out")):
        bias = wide(args["bias"])
        allow(expected, "out", step_error(it.dtype) * (np.abs(it.golden - bias) + np.abs(bias)))


def allow_bias_grad(args: Arguments, expected: Expectations) -> None:
    if it := expected.get("bias_grad"):
        grad = wide(args["out_grad"])
        allow_sum(expected, "bias_grad", grad, 0, tuple(range(grad.ndim - it.golden.ndim)))


@np.errstate(all="ignore")
def _allow_dense(args: Arguments, expected: Expectations) -> None:
    x, weight = as_matrix(args["input"]), wide(args["weight"])
    allow_product(expected, "out", x, weight.T)
    allow_late_bias(args, expected)
    if "out_grad" in args:
        grad = as_matrix(args["out_grad"])
        allow_product(expected, "input_grad", grad, weight)
        allow_product(expected, "weight_grad", grad.T, x)
        allow_bias_grad(args, expected)


@np.errstate(all="ignore")
def _allow_blocks(args: Arguments, expected: Expectations) -> None:
    blocks, n, k = args["weight"].shape
    tokens = math.prod(args["input"].shape[:-2])
    shapes = {
        "input": (tokens, blocks, k),
        "weight": (blocks, n, k),
        "out_grad": (tokens, blocks, n),
    }
    products = {
        "out": ("input", "weight", "tbk,bnk->tbn", k),
        "input_grad": ("out_grad", "weight", "tbn,bnk->tbk", n),
        "weight_grad": ("out_grad", "input", "tbn,tbk->bnk", tokens),
    }
    for name in expected.keys() & products.keys():
        *names, formula, count = products[name]
        factors = (np.square(wide(args[it])).reshape(shapes[it]) for it in names)
        squares = np.einsum(formula, *factors, optimize=True).reshape(expected[name].golden.shape)
        allow(expected, name, error_of_adding(count, squares, expected[name].golden))
        if k == 1:  # einsum then multiplies element by element, and rounds each term
            allow(expected, name, 4 * step_error(expected[name].dtype) * np.sqrt(squares))
    allow_late_bias(args, expected)
    allow_bias_grad(args, expected)


RULES = {
    "linear": Rules(adjust_tolerance=_allow_dense),
    "block_diagonal_linear": Rules(adjust_tolerance=_allow_blocks),
}
