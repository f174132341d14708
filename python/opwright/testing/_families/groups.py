"""The rules of low-bit weights with a scale for each group."""

import math

import numpy as np
from numpy.random import Generator

import opwright
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.linear import allow_bias_grad, allow_late_bias, as_matrix
from opwright.testing._families.quant import plant_halves
from opwright.testing._golden import Arguments, Results
from opwright.testing._roundings import allow_product, wide
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import Expectations

_LEAST_IMPORTANCE = 2.0**-16  # OW_LEAST_IMPORTANCE
# Trials are ranked in float32, where w / scale - code is off by up to 2^-16 of a step. That moves a
# squared error of about 1/12 by 2^-13 of itself, and a few such roundings by this.
_CLOSE_TRIALS = 2.0**-10


def _count_groups(sizes: Sizes) -> None:
    attrs = sizes.all_attrs()
    k = math.prod(sizes.evaluate("code_bytes")) * (2 if attrs["kind"] == "u4" else 1)
    k = k if attrs["in_features"] < 0 else attrs["in_features"]
    sizes.default_size("groups", str(math.ceil(k / max(attrs["group_size"], 1))))
    if sizes.is_present(next(it for it in sizes.op.inputs if it.name == "order")):
        sizes.default_shape("order", [k])


def _draw_valid_parts(args: Arguments, random: Generator) -> Results:
    """`order` is a permutation, no FP8 number is NaN, and zeros span the codes."""
    parts = {"order": random.permutation(args["order"].size)} if "order" in args else {}
    for name, kind in ("codes", args["kind"]), ("scale", args["scale_kind"]):
        if kind == "e4m3" and args[name].dtype == np.uint8:
            drawn = random.integers(0, 256, args[name].shape)
            parts[name] = drawn - (drawn & 0x7F == 0x7F)
    if "zero" in args and args["kind"] == "u8":
        parts["zero"] = random.integers(0, 256, args["zero"].shape)
    return parts


@np.errstate(all="ignore")
def _allow_dequantized_weights(args: Arguments, expected: Expectations) -> None:
    """Where weights meet floats, a port may dequantize them in the dtype of `x`: it rounds the
    scale, and the product. A scale's error is the same for all its group, and no larger for that,
    since the terms have either sign."""
    x, packed = as_matrix(args["x"]), args["packed"]
    if not x.size or not len(packed):
        return
    w = wide(opwright.group_embedding(np.arange(len(packed)), packed, embedding_dim=x.shape[1]))
    if "out" in expected:
        is_float = (
            args["activations"] == "float" or opwright.unpack_groups(packed)["kind"] == "e4m3"
        )
        allow_product(expected, "out", x, w.T, roundings=2 * is_float)
        allow_late_bias(args, expected)
    if "out_grad" in args:
        allow_product(expected, "x_grad", as_matrix(args["out_grad"]), w, roundings=2)
        allow_bias_grad(args, expected)


def _plant_one_signed_rows(args: Arguments, random: Generator) -> Results:
    """The range of such a group must still hold 0."""
    weight = wide(args["weight"]).copy()
    weight[1::16], weight[2::16] = np.abs(weight[1::16]) + 0.02, -np.abs(weight[2::16]) - 0.02
    return {"weight": weight}


def _levels(codes: Array, bits: int, k: int) -> Array:
    """The code of each weight."""
    codes = codes.astype(np.int64)
    return (
        codes
        if bits == 8
        else np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)[:, :k]
    )


@np.errstate(all="ignore")
def _match_grids(args: Arguments, got: Results, want: Results) -> None:
    """A group may have any scale and zero that leave no more error, with the nearest codes.

    Some trials put the largest weight halfway between two codes, so roundings decide their error,
    and a quarter of the groups may miss the best one. None is worse than rounding to the nearest.
    """
    weight, bits, size = wide(args["weight"]), args["bits"], args["group_size"]
    if not weight.size or any(
        name not in got or got[name].shape != want[name].shape for name in want
    ):
        return
    k, top = weight.shape[1], 2**bits - 1
    starts, group = np.arange(0, k, size), np.arange(k) // size
    importance = wide(args.get("importance", np.ones(k)))
    importance = np.nan_to_num(importance / np.maximum.reduceat(importance, starts)[group], nan=1)
    importance = np.maximum(importance, _LEAST_IMPORTANCE)

    def judge(results: Results) -> tuple[Array, Array]:
        """Each group's error, and whether its codes are the nearest."""
        scale = wide(cast(results["scale"], args["weight"].dtype.name))[:, group]
        codes, exact = (
            _levels(results["codes"], bits, k),
            weight / scale + results["zero"][:, group],
        )
        squares = importance * np.square((exact - codes) * scale)
        is_nearest = np.abs(np.clip(exact, 0, top) - codes) <= 0.5 + _CLOSE_TRIALS
        return np.add.reduceat(squares, starts, 1), np.logical_and.reduceat(is_nearest, starts, 1)

    (error, is_valid), (least, _) = judge(got), judge(want)
    noise = np.add.reduceat(np.square(2.0**-22 * weight), starts, 1)  # of a fit that is exact
    is_worse = ~(error <= least * (1 + _CLOSE_TRIALS) + noise)
    if np.count_nonzero(is_worse) <= math.ceil(is_worse.size / 4):
        half_step = np.maximum.reduceat(np.abs(weight), starts, 1) / (top - 2)
        is_worse &= ~(error <= np.square(half_step) * np.add.reduceat(importance, starts))
    is_valid &= ~is_worse
    is_valid &= (got["zero"] == want["zero"]) if args["symmetric"] else (got["zero"] <= top)
    is_valid &= (got["scale"] > 0) | (args["symmetric"] and bits == 4)
    for name in "scale", "zero":
        want[name][is_valid] = got[name][is_valid]
    of_bytes = is_valid[:, group[:: 8 // bits]]
    want["codes"][of_bytes] = got["codes"][of_bytes]
    if bits == 4 and k % 2:
        want["codes"][:, -1] &= 15


RULES = {
    "pack_groups": Rules(default_sizes=_count_groups, draw_indices=_draw_valid_parts),
    "group_linear": Rules(plant_edges=plant_halves, adjust_tolerance=_allow_dequantized_weights),
    "quantize_groups": Rules(
        plant_edges=_plant_one_signed_rows, match_choice=_match_grids, choice_results=("scale",)
    ),
}
