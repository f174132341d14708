"""The rules of the KV compressor."""

import numpy as np
from numpy.random import Generator

from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._tolerance import Expectations, mark_padding


def _draw_start_positions(args: Arguments, random: Generator) -> Results:
    """Anywhere in the cache. Every other sequence starts with the last token of a window."""
    if not {"start_pos", "state_cache"} <= args.keys():
        return {}
    ratio = args["cmp_ratio"]
    capacity = args["state_block_table"].shape[-1] * args["state_cache"].shape[1]
    last = max(capacity - args["x"].shape[-2], 0) if args["cache_mode"] == 1 else 4096
    starts = random.integers(0, last + 1, args["start_pos"].shape)
    starts[::2] = np.minimum(starts[::2] // ratio * ratio + ratio - 1, last)
    return {"start_pos": starts}


def _mark_unused_rows(args: Arguments, expected: Expectations) -> None:
    """A call emits a row per window that it completes. The other rows need not be written."""
    names = [name for name in ("cmp_kv", "softmax_score", "kv") if name in expected]
    if not names:
        return
    x, ratio, is_packed = args["x"], args["cmp_ratio"], "cu_seqlens" in args
    lengths = np.diff(args["cu_seqlens"]) if is_packed else np.full(x.shape[0], x.shape[1])
    start = np.asarray(args.get("start_pos", 0), np.int64)
    windows = (start + args.get("seqused", lengths)) // ratio - start // ratio
    rows = np.arange(expected[names[0]].golden.shape[0 if is_packed else 1])
    mark_padding(expected, rows >= (windows.sum() if is_packed else windows[:, None]), *names)


RULES = {
    "compressor": Rules(draw_indices=_draw_start_positions, adjust_tolerance=_mark_unused_rows)
}
