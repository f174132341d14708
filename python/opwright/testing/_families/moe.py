"""The rules of the ops that move rows to their experts and back.

A route is one token's choice of one expert.
"""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._rounded import Rounded, allow, finite, rounding
from opwright.testing._tolerance import Expectations, mark_padding

# ---- Inputs for `opwright case` ----


def _experts(args: Arguments) -> int:
    return int(args.get("num_experts") or len(args["down_proj"]))


def _distinct_ids(tokens: int, k: int, experts: int, random: Generator) -> Array:
    steps = random.integers(1, experts // k + 1, (tokens, k)).cumsum(1)
    return random.permuted((random.integers(0, experts, (tokens, 1)) + steps) % experts, axis=1)


def draw_routes(args: Arguments, random: Generator) -> Results:
    """As a gate gives them: no expert twice for a token."""
    (tokens, k), experts = args["top_k_index"].shape, _experts(args)
    return {"top_k_index": _distinct_ids(tokens, k, experts, random)} if 0 < k <= experts else {}


def plant_uneven_load(args: Arguments, random: Generator) -> Results:
    """Expert 0 gets nearly every token, and expert 1 none."""
    (tokens, k), experts = args["top_k_index"].shape, _experts(args)
    if not 0 < k < experts - 1:
        return {}
    ids = _distinct_ids(tokens, k, experts - 1, random)
    joining = np.flatnonzero(ids.all(1) & (random.random(tokens) < (0.8 if k > 1 else 0.3)))
    ids[joining, random.integers(0, k, joining.size)] = 0
    return {"top_k_index": ids + (ids > 0)}


def plant_skipped_routes(args: Arguments, random: Generator) -> Results:
    """An uneven load with both marks, tokens without routes, and tokens that repeat an expert."""
    ids = (args | plant_uneven_load(args, random))["top_k_index"].copy()
    ids[1::16, :1], ids[3::16, -1:], ids[5::16] = -1, _experts(args), -1
    ids[7::16] = ids[7::16, :1]
    return {"top_k_index": ids}


def _draw_offsets(args: Arguments, random: Generator) -> Results:
    rows, edges = len(args["x"]), args["offsets"].size
    inner = np.sort(random.integers(0, rows + 1, max(edges - 2, 0)))
    return {"offsets": np.array([0, *inner, rows][:edges])}


def _plant_group_sizes(args: Arguments, random: Generator) -> Results:
    """The first group has over half of the rows, the second none, and the third one."""
    rows, offsets = len(args["x"]), args["offsets"].copy()
    offsets[1:-1] = (offsets[1:-1] + rows + 1) // 2
    if offsets.size > 4:
        offsets[2:4] = offsets[1], min(offsets[1] + 1, offsets[4])
    return {"offsets": offsets}


def _draw_rows(args: Arguments, random: Generator) -> Results:
    """As `moe_permute` gives them: no row twice."""
    routes, rows = args["row_of_route"], len(args["rows"])
    drawn = random.permutation(max(routes.size, rows))[: routes.size].reshape(routes.shape)
    return {"row_of_route": np.where(drawn < rows, drawn, -1)}


def _plant_dropped_rows(args: Arguments, random: Generator) -> Results:
    """Tokens that lack one route, and tokens that lack all."""
    rows = args["row_of_route"].copy()
    rows[1::8, :1], rows[5::16] = -1, -1
    return {"row_of_route": rows}


# ---- An expert's routes may stand in any order ----


def reordered(want: Array, got: Array, ids: Array) -> Array:
    """`want` lists the routes by expert. Moves them, within an expert, to where `got` has them."""
    listed = want[want >= 0]
    got = got[: listed.size].astype(np.int64)
    slots = np.flatnonzero((got >= 0) & (got < ids.size))
    slots = slots[ids[got[slots]] == ids[listed[slots]]]
    slots = slots[np.unique(got[slots], return_index=True)[1]]
    result = want.copy()
    result[slots] = got[slots]
    result[np.setdiff1d(np.arange(listed.size), slots)] = listed[~np.isin(listed, got[slots])]
    return result


def _match_row_order(args: Arguments, got: Results, want: Results) -> None:
    """An expert's rows may stand in any order."""
    index, order = args["top_k_index"], got.get("route_of_row")
    if order is None:
        rows = got["row_of_route"].ravel()
        routes = np.flatnonzero((rows >= 0) & (rows < index.size))
        order = np.full(index.size, -1)
        order[rows[routes]] = routes
    want["route_of_row"] = reordered(want["route_of_row"], order, index.ravel())
    routes = want["route_of_row"][: want["offsets"][-1]]
    want["rows"][: routes.size] = want["rows"][want["row_of_route"].flat[routes]]
    want["row_of_route"].flat[routes] = np.arange(routes.size)


# ---- Tolerances and padding ----


def choice_of(op: str, name: str, args: Arguments, expected: Expectations) -> Array:
    """An index result of a forward op: as the device chose it, if the dump tells."""
    if name in expected:
        return expected[name].golden
    return np.asarray((args if name in args else run_op(_schema.find(op), args))[name])


def _by_route(rows: Array, row_of_route: Array, dtype: str) -> Rounded:
    """[T, k, H], with zeros for skipped routes."""
    routed = np.zeros((*row_of_route.shape, rows.shape[1]), rows.dtype)
    routed[row_of_route >= 0] = rows[row_of_route[row_of_route >= 0]]
    return Rounded.of(routed, dtype)


@np.errstate(all="ignore")
def _adjust_permute(args: Arguments, expected: Expectations) -> None:
    """A token's gradients may be added up in their own dtype."""
    if (ids := args.get("top_k_index")) is not None:
        used = np.count_nonzero((ids >= 0) & (ids < args["num_experts"]))
        mark_padding(expected, np.arange(ids.size) >= used, "rows", "route_of_row")
    if "x_grad" not in expected or "rows_grad" not in args:
        return
    rows = choice_of("moe_permute", "row_of_route", args, expected)
    if rows.shape[1] > 2:  # the sum of two is rounded once
        allow(
            expected,
            x_grad=_by_route(args["rows_grad"], rows, expected["x_grad"].dtype).running_sum(1),
        )


@np.errstate(all="ignore")
def _allow_rounded_terms(args: Arguments, expected: Expectations) -> None:
    """The weights, their products with the rows and the sums may be in the dtype of the rows."""
    rows, dtype = args["row_of_route"], args["rows"].dtype.name
    routed = _by_route(args["rows"], rows, dtype)
    weights = Rounded.of(args.get("top_k_weights", np.ones(rows.shape)), dtype)[..., None]
    allow(expected, out=(weights * routed).running_sum(1))
    if "out_grad" in args:
        g = Rounded.of(args["out_grad"], dtype)[:, None]
        allow(expected, top_k_weights_grad=(g * routed).sum(2))
        if it := expected.get("rows_grad"):  # of the weight, beside the ULP of the product
            it.widen(finite(rounding(it.golden, dtype)))


@np.errstate(all="ignore")
def _adjust_products(args: Arguments, expected: Expectations) -> None:
    """The product and the bias may each be rounded before they are added, and so may the bias's
    gradient before it is widened."""
    rows, offsets, dtype = np.arange(len(args["x"])), args["offsets"], args["x"].dtype.name
    mark_padding(expected, (rows < offsets[0]) | (rows >= offsets[-1]), "out", "x_grad")
    if (it := expected.get("out")) and "bias" in args:
        bias = np.zeros(it.golden.shape)
        bias[offsets[0] : offsets[-1]] = cast(args["bias"], "float64").repeat(np.diff(offsets), 0)
        it.widen(it.atol + finite(rounding(it.golden - bias, dtype) + rounding(bias, dtype)))
    if it := expected.get("bias_grad"):
        it.widen(it.atol + finite(rounding(it.golden, dtype)))


RULES = {
    "moe_permute": Rules(
        draw_indices=draw_routes,
        plant_edges=plant_skipped_routes,
        match_choice=_match_row_order,
        choice_results=("route_of_row", "row_of_route"),
        adjust_tolerance=_adjust_permute,
    ),
    "grouped_matmul": Rules(
        draw_indices=_draw_offsets,
        plant_edges=_plant_group_sizes,
        adjust_tolerance=_adjust_products,
    ),
    "moe_unpermute": Rules(
        draw_indices=_draw_rows,
        plant_edges=_plant_dropped_rows,
        adjust_tolerance=_allow_rounded_terms,
    ),
}
