"""The rules of the hyper-connections."""

from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._tolerance import Expectations, error_bound
from opwright.testing._variance import allow, finite, rounding_variance, squares


def _plant_tokens(args: Arguments, random: Generator) -> Results:
    """One so small that `norm_eps` matters, one of zeros, and one with a value whose square
    float16 cannot hold."""
    x = cast(args["x"], "float32").copy()
    tokens = x.reshape(-1, x.shape[-2] * x.shape[-1])
    if len(tokens) >= 6:
        small, zero, large = random.choice(len(tokens), 3, replace=False)
        tokens[small] *= 1e-3
        tokens[zero] = 0
        tokens[large, -1] = 300
    return {"x": x}


def _plant_tokens_and_far_logits(args: Arguments, random: Generator) -> Results:
    """A row of `res` whose exponentials overflow, and one whose exponentials underflow."""
    bias, n = cast(args["bias"], "float32").copy(), args["x"].shape[-2]
    bias[2 * n : 3 * n] += 100
    bias[3 * n : 4 * n] -= 110
    return _plant_tokens(args, random) | {"bias": bias}


def _allow_two_paths(args: Arguments, expected: Expectations) -> None:
    """x reaches the results through the mixes and through the sum of the streams. Autograd rounds
    the gradient of each path to the dtype of x before it adds them."""
    if it := expected.get("x_grad"):
        it.atol = it.atol + error_bound(it.magnitude, it.dtype, roundings=2)


def _allow_rounded_terms(args: Arguments, expected: Expectations) -> None:
    """A device may round the weights, each product and each sum to the dtype of x, as transformers
    does. Every result is a sum of products, so on squares the op sums the squares of its terms."""
    tensors = {name: squares(it) for name, it in args.items()}
    terms = run_op(_schema.find("mhc_post"), tensors, expected)
    if "out_grad" in args:
        terms |= run_op(_schema.find("mhc_post_grad"), tensors, expected)
    unit = rounding_variance(args["x"].dtype.name)
    allow(
        expected, {n: unit * (2 * terms[n] + finite(it.golden) ** 2) for n, it in expected.items()}
    )


RULES = {
    "mhc_pre_sinkhorn": Rules(
        plant_edges=_plant_tokens_and_far_logits, adjust_tolerance=_allow_two_paths
    ),
    "mhc_head": Rules(plant_edges=_plant_tokens, adjust_tolerance=_allow_two_paths),
    "mhc_post": Rules(adjust_tolerance=_allow_rounded_terms),
}
