"""The rules of tables of embeddings."""

import numpy as np
from numpy.random import Generator

import opwright
from opwright.testing._arrays import Array
from opwright.testing._families import Rules
from opwright.testing._families.linear import as_matrix
from opwright.testing._golden import Arguments, Results
from opwright.testing._roundings import allow, error_of_adding, step_error
from opwright.testing._tolerance import Expectations


def _with_edges(ids: Array, rows: int, padding: int) -> Array:
    """Both ends of the table and the padding, each several times. The first id stays ordinary."""
    ids = ids.copy()
    edges = [rows - 1, 0, *[padding % rows] * (-rows <= padding < rows)] if rows else []
    for at, edge in enumerate(edges, 1):
        ids.flat[at::8] = edge
    return ids


def _plant_ids(args: Arguments, random: Generator) -> Results:
    return {"input": _with_edges(args["input"], len(args["weight"]), args["padding_idx"])}


def _plant_group_ids(args: Arguments, random: Generator) -> Results:
    return {"ids": _with_edges(args["ids"], len(args["packed"]), 0)}


@np.errstate(all="ignore")
def _allow_adding_in_the_table(args: Arguments, expected: Expectations) -> None:
    """torch rounds each scale * out_grad, and on the CPU adds it to a row of the table's dtype."""
    if it := expected.get("weight_grad"):
        ids, squares = args["input"].ravel(), np.zeros(it.golden.shape)
        np.add.at(squares, ids, np.square(args["scale"] * as_matrix(args["out_grad"])))
        counts = np.bincount(ids, minlength=len(squares))[:, None]
        roundings = np.maximum(counts - 1, 0) + (args["scale"] != 1)
        error = error_of_adding(roundings, squares, it.golden, it.dtype)
        allow(expected, "weight_grad", error * (it.golden != 0).any(1, keepdims=True))


def _allow_folded_scales(args: Arguments, expected: Expectations) -> None:
    """A weight with one factor is correctly rounded. Several may be multiplied in any order, so the
    golden's rounding of w and the port's need not agree."""
    if args["scale"] != 1 or opwright.unpack_groups(args["packed"])["channel_scale"] is not None:
        it = expected["out"]
        it.rtol, it.ulps = 2 * step_error(it.dtype), 1


RULES = {
    "embedding": Rules(plant_edges=_plant_ids, adjust_tolerance=_allow_adding_in_the_table),
    "group_embedding": Rules(plant_edges=_plant_group_ids, adjust_tolerance=_allow_folded_scales),
}
