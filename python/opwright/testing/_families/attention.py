"""The rules of attention's caches, and of sparse attention."""

import numpy as np
from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._families.indexer import draw_entries
from opwright.testing._golden import Arguments, Results


def _draw_lengths(args: Arguments, random: Generator) -> Results:
    """Anywhere from the new tokens alone to a full cache."""
    batch, tokens = args["k"].shape[:2]
    pages = args["block_table"].shape[1] if "block_table" in args else 1
    capacity = max(pages * args["k_cache"].shape[1], tokens)  # the op refuses a smaller one
    return {"seqused_k": random.integers(tokens, capacity + 1, batch)}


def _draw_sparse_keys(args: Arguments, random: Generator) -> Results:
    """As an indexer gives them: no key twice, fewer for earlier queries, and then -1."""
    (batch, queries), drawn = args["q"].shape[:2], {}
    later = np.arange(queries)[::-1]  # the tokens after each query
    for part, ratio in ("ori", 1), ("cmp", args["cmp_ratio"]):
        if (name := f"{part}_sparse_indices") in args and f"{part}_kv" in args:
            rows = np.full(batch, args[f"{part}_kv"].shape[1])
            first = args.get(f"leftpad_{part}_kv", 0 * rows)[:, None]
            owned = args.get(f"seqused_{part}_kv", rows)[:, None] - first
            indices = draw_entries(args[name].shape, (owned - later // ratio).clip(0), random)
            drawn[name] = np.where(indices < 0, -1, indices + first[..., None, None])
    return drawn


RULES = {
    "kv_cache_update": Rules(draw_indices=_draw_lengths),
    "sparse_flash_mla": Rules(draw_indices=_draw_sparse_keys),
}
