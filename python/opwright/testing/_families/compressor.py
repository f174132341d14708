"""The rules of the KV compressor."""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._tolerance import Expectations, mark_padding
from opwright.testing._variance import allow, finite, rounding_variance, squares

_MOST_ROUNDINGS = 9  # of the largest magnitude


def _draw_start_positions(args: Arguments, random: Generator) -> Results:
    """Anywhere in the cache. Every other sequence starts with the last token of a window."""
    if not {"start_pos", "state_cache"} <= args.keys():
        return {}
    ratio = args["cmp_ratio"]
    capacity = args["state_block_table"].shape[-1] * args["state_cache"].shape[1]
    last = max(capacity - args["x"].shape[-2], 0) if args["cache_mode"] == 1 else 4096
    starts = random.integers(0, last + 1, args["start_pos"].shape)
    starts[::2] = np.minimum(starts[::2] // ratio * ratio + ratio - 1, last)
    table = args["state_block_table"]
    return {"start_pos": starts, "state_block_table": random.permuted(table)}


def _plant_edges(args: Arguments, _: Generator) -> Results:
    """A page that is not allocated, a score whose exponential overflows, and a channel whose
    exponentials all underflow. In 16 bits that channel would be all rounding error, and so would
    one with two such scores."""
    planted = {}
    if "ape" in args:
        planted["ape"] = ape = args["ape"].copy()
        ape.reshape(len(ape), args["coff"], -1)[-1, -1, 2:3] = 100
        if args["x"].dtype == np.float32:
            ape.reshape(len(ape), args["coff"], -1)[..., 1:2] -= 128
    if args["cache_mode"] == 1 and {"start_pos", "state_cache"} <= args.keys():
        planted["state_block_table"] = table = args["state_block_table"].copy()
        for pages, start in zip(table[:1], args["start_pos"], strict=False):
            pages[start // args["state_cache"].shape[1] + 2 :][:1] = 0
    return planted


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


def _slots(args: Arguments) -> tuple[Array, Array, Array]:
    """P, V and wgate . x of each slot, as [rows..., N, D]."""
    op = _schema.find("compressor")
    saved = run_op(op, args, kernels=True)
    gates = run_op(op, args | {"wkv": args["wgate"]}, kernels=True)["kv"]
    return finite(saved["softmax_score"]), finite(saved["kv"]), finite(gates)


def _through_projection(args: Arguments, weight: str, variance: Array) -> tuple[Array, Array]:
    """The variances of d_x and of a weight's gradient, from that of the slots' dV or dZ. The
    gradient op sums them if it gets squares, and the variance as P, with g = 1 and K = 0."""
    probe = {"x": squares(args["x"]), "wkv": squares(args[weight]), "softmax_score": variance}
    probe |= {"wgate": 0 * probe["wkv"], "kv": 0 * variance}
    probe["d_cmp_kv"] = np.ones(args["d_cmp_kv"].shape, np.float32)
    sums = run_op(_schema.find("compressor_grad"), args | probe, ("d_x", "d_wkv"), kernels=True)
    return sums["d_x"], sums["d_wkv"]


def _allow_rounded_slots(args: Arguments, expected: Expectations) -> None:
    """A device may round both projections, Z, P, P V and their gradients to the dtype of x, as
    transformers does. An error e in Z changes P by P (e - sum of P e)."""
    unit = rounding_variance(args["x"].dtype.name)
    P, V, gate = _slots(args)
    ape = finite(args["ape"]).reshape(P.shape[-2:]) if "ape" in args else 0
    in_Z = unit * P**2 * (gate**2 + (gate + ape) ** 2 + ape**2)  # the variance of P e
    in_others = (in_Z.sum(-2, keepdims=True) - in_Z).clip(0)
    in_P = in_Z * (1 - P) ** 2 + P**2 * (in_others + 2 * unit)
    spread = (V - (P * V).sum(-2, keepdims=True)) ** 2
    in_out = (in_Z * spread + 3 * unit * (P * V) ** 2).sum(-2)
    variances = {"cmp_kv": in_out, "softmax_score": in_P, "kv": unit * V**2}
    if it := expected.get("state_cache"):
        written = it.golden != cast(args["state_cache"], "float64")
        variances["state_cache"] = unit * np.where(written, it.golden, 0) ** 2
    if "d_cmp_kv" in args:
        g2 = squares(args["d_cmp_kv"])[..., None, :]
        in_dZ = g2 * (in_P * spread + P**2 * (2 * unit * V**2 + in_out[..., None, :]))
        by_V, variances["d_wkv"] = _through_projection(args, "wkv", g2 * in_P)
        by_Z, variances["d_wgate"] = _through_projection(args, "wgate", in_dZ)
        variances["d_x"] = by_V + by_Z
        variances["d_ape"] = in_dZ.sum(tuple(range(P.ndim - 2))).reshape(args["cmp_ratio"], -1)
    for name in variances.keys() & expected.keys():  # or a real fault would hide in it
        most = unit * (_MOST_ROUNDINGS / 3 * expected[name].largest) ** 2
        variances[name] = np.minimum(variances[name], most)
    allow(expected, variances)


def _adjust(args: Arguments, expected: Expectations) -> None:
    _mark_unused_rows(args, expected)
    if "softmax_score" not in args:  # the gradient op alone is given P and V
        with np.errstate(all="ignore"):
            _allow_rounded_slots(args, expected)


RULES = {
    "compressor": Rules(
        draw_indices=_draw_start_positions, plant_edges=_plant_edges, adjust_tolerance=_adjust
    )
}
