"""The rules of attention and its caches."""

from functools import partial

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import FLOATS, cast
from opwright.testing._families import Rules
from opwright.testing._families.indexer import draw_entries
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._tolerance import Expectations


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


def _widen_sinks_grad(op: str, args: Arguments, expected: Expectations) -> None:
    """A device takes delta from its own `out`, which it has rounded. Those errors add up at random;
    this allows several times their deviation."""
    if "sinks_grad" not in expected or "out" in args or args["q"].itemsize > 2:
        return
    out, lse = run_op(_schema.find(op), args).values()
    lse = lse[:, 0] if lse.ndim == 4 else lse.transpose(0, 2, 1)  # [B, Sq, H]
    with np.errstate(all="ignore"):
        share = np.exp(cast(args["sinks"], "float64") - lse)[..., None]
        terms = np.nan_to_num(
            share * out * cast(args.get("out_grad", 0 * out), "float64"), posinf=0, neginf=0
        )
    rounding = FLOATS[args["q"].dtype.name].epsilon
    expected["sinks_grad"].widen(2 * rounding * np.sqrt((terms**2).sum((0, 1, 3))))


RULES = {
    "attention": Rules(adjust_tolerance=partial(_widen_sinks_grad, "attention")),
    "kv_cache_update": Rules(draw_indices=_draw_lengths),
    "sparse_flash_mla": Rules(
        draw_indices=_draw_sparse_keys,
        adjust_tolerance=partial(_widen_sinks_grad, "sparse_flash_mla"),
    ),
}
