"""The rules of rotary position embeddings."""

import numpy as np
from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._roundings import allow, step_error, wide
from opwright.testing._tolerance import Expectations


def draw_tables(args: Arguments, random: Generator) -> Results:
    """Of random angles, so that every pair turns and no port can guess the frequencies."""
    angles = random.uniform(-np.pi, np.pi, args["cos"].shape)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def _plant_end_positions(args: Arguments, random: Generator) -> Results:
    if "position_ids" not in args:
        return {}
    positions = args["position_ids"].copy()
    positions.flat[1::16], positions.flat[2::16] = len(args["cos"]) - 1, 0
    return {"position_ids": positions}


@np.errstate(all="ignore")
def _allow_rounded_products(args: Arguments, expected: Expectations) -> None:
    """transformers rounds the tables to the dtype of the input, and both products of a channel
    before it adds them."""
    pairs = args["cos"].shape[1]
    channels = np.arange(2 * pairs)
    halves = channels.reshape(pairs, 2).T if args["interleaved"] else channels.reshape(2, pairs)
    first, second = ((..., half) for half in halves)
    for name, it in expected.items():
        x = np.abs(wide(args["input" if name == "out" else "out_grad"]))
        positions = args.get("position_ids", np.arange(x.shape[-3]) if x.ndim > 2 else 0)
        cos, sin = (np.abs(wide(args[table][positions]))[..., None, :] for table in ("cos", "sin"))
        terms = np.zeros(x.shape)
        terms[first] = x[first] * cos + x[second] * sin
        terms[second] = x[second] * cos + x[first] * sin
        roundings = 1 + (args["cos"].dtype.name != it.dtype)
        allow(expected, name, roundings * step_error(it.dtype) * terms)


RULES = {
    "rope": Rules(
        draw_indices=draw_tables,
        plant_edges=_plant_end_positions,
        adjust_tolerance=_allow_rounded_products,
    )
}
