"""The rules of attention's caches."""

from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results


def _draw_lengths(args: Arguments, random: Generator) -> Results:
    """Anywhere from the new tokens alone to a full cache."""
    batch, tokens = args["k"].shape[:2]
    pages = args["block_table"].shape[1] if "block_table" in args else 1
    capacity = max(pages * args["k_cache"].shape[1], tokens)  # the op refuses a smaller one
    return {"seqused_k": random.integers(tokens, capacity + 1, batch)}


RULES = {"kv_cache_update": Rules(draw_indices=_draw_lengths)}
