"""The rules of sparse attention."""

import numpy as np
from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, error_bound


def _draw_choices(args: Arguments, random: Generator) -> Results:
    """Lengths that agree, and distinct indices of rows that a query may see, followed by -1."""
    (batch, queries), keys = args["q"].shape[:2], args["ori_kv"].shape[1]
    entries, ratio = args["cmp_kv"].shape[1] if "cmp_kv" in args else 0, args["cmp_ratio"]
    drawn = {
        "seqused_ori_kv": random.integers(min(queries, keys), keys + 1, batch),
        "seqused_cmp_kv": random.integers(entries // 2, entries + 1, batch),
    }
    end, used = (
        (drawn[name] if name in args else np.full(batch, most))[:, None, None, None]
        for name, most in (("seqused_ori_kv", keys), ("seqused_cmp_kv", entries))
    )
    first = random.integers(0, end // 2 + 1) * ("leftpad_ori_kv" in args)
    drawn["leftpad_ori_kv"] = first.ravel()
    seen = end - np.arange(queries)[::-1, None, None]  # [B, Sq, 1, 1]: the end of a query's keys
    ranges = {
        "ori_sparse_indices": (first, seen, keys),
        "cmp_sparse_indices": (0, np.minimum((seen - first) // ratio, used), entries),
    }
    for name, (low, high, rows) in ranges.items():
        if name in args:
            places = np.arange(max(rows, args[name].shape[3]))
            is_hidden = (places < low) | (places >= high)
            order = (random.random(is_hidden.shape) + is_hidden).argsort()
            order[np.take_along_axis(is_hidden, order, 3)] = -1
            drawn[name] = order[..., : args[name].shape[3]]
    return {name: values for name, values in drawn.items() if name in args}


def _allow_rounded_operands(args: Arguments, expected: Expectations) -> None:
    """With 16-bit inputs, a device rounds the probabilities and their gradients to that dtype."""
    dtype = args["q"].dtype.name
    for name, it in expected.items():
        if it.may_widen and dtype != "float32" and name != "softmax_lse":
            it.widen(error_bound(it.magnitude, dtype, roundings=4))


RULES = {
    "sparse_flash_mla": Rules(draw_indices=_draw_choices, adjust_tolerance=_allow_rounded_operands)
}
