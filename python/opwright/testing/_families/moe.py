"""The rules of the mixture-of-experts ops. A route is one token's choice of one expert."""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations, largest_finite, mark_padding

# ---- Inputs for `opwright case` ----


def _ungated_size(sizes: Sizes) -> None:
    if sizes.attrs.get("gate_layout") == "none":
        sizes.default_size("N", "I")


def _draw_quotas(args: Arguments, random: Generator) -> Results:
    """Around the mean demand, so that some experts drop routes and some do not."""
    ids, quotas = args["gate_idx"], args["expert_count"]
    return {
        "gate_idx": random.integers(-1, quotas.size, ids.shape),
        "expert_count": random.integers(0, 2 * ids.size // quotas.size + 2, quotas.shape),
    }


def _draw_counts(args: Arguments, random: Generator) -> Results:
    experts = args["cum_count"].size
    ids = random.integers(-1, experts, args["x"].shape)
    return {"x": ids, "cum_count": np.bincount(ids[ids >= 0], minlength=experts).cumsum()}


def _draw_offsets(args: Arguments, random: Generator) -> Results:
    rows, edges = len(args["x"]), args["offsets"].size
    inner = np.sort(random.integers(0, rows + 1, max(edges - 2, 0)))
    return {"offsets": np.array([0, *inner, rows][:edges])}


def _draw_routes(args: Arguments, random: Generator) -> Results:
    """As a gate gives them: no expert twice for a token."""
    tokens, k = args["top_k_index"].shape
    experts = args.get("num_experts") or len(args["down_proj"])
    if not 0 < k <= experts:
        return {}
    steps = random.integers(1, experts // k + 1, (tokens, k)).cumsum(1)
    ids = (random.integers(0, experts, (tokens, 1)) + steps) % experts
    return {"top_k_index": random.permuted(ids, axis=1)}


def _draw_rows(args: Arguments, random: Generator) -> Results:
    """As `moe_permute` gives them: no row twice."""
    routes, rows = args["row_of_route"], len(args["rows"])
    drawn = random.permutation(max(routes.size, rows))[: routes.size].reshape(routes.shape)
    return {"row_of_route": np.where(drawn < rows, drawn, -1)}


# ---- Ops with several right answers ----


def _match_survivors(args: Arguments, got: Results, want: Results) -> None:
    """Any routes may stay, as long as each expert keeps as many."""
    ids = args["gate_idx"].ravel()
    order = np.argsort(got["out_gate_idx"].ravel() != ids, kind="stable")
    pruned = run_op(_schema.find("prune_gate_by_capacity"), args | {"gate_idx": ids[order]})
    want["out_gate_idx"] = np.empty(want["out_gate_idx"].shape, ids.dtype)
    want["out_gate_idx"].flat[order] = pruned["out_gate_idx"]


def _match_sender_order(args: Arguments, got: Results, want: Results) -> None:
    """Each expert may serve its senders in any order."""
    asked = args["expert_count"].reshape(args["n_worker"], args["capacity"].size)
    granted = got["out"].reshape(asked.shape)
    order = np.lexsort((granted == 0, granted != asked), axis=0)
    queued = {"expert_count": np.take_along_axis(asked, order, 0)}
    served = run_op(_schema.find("limit_by_capacity"), args | queued)["out"]
    want["out"] = np.take_along_axis(served, order.argsort(0), 0).reshape(want["out"].shape)


def _reordered(want: Array, got: Array, ids: Array) -> Array:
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


def _match_positions(args: Arguments, got: Results, want: Results) -> None:
    """An expert's routes may stand in any order."""
    listed = np.count_nonzero(want["out"] >= 0)
    if got["out"].size < listed:
        raise ValueError(f"`out.out` must list {listed} routes, got {got['out'].size}")
    want["out"] = _reordered(want["out"], got["out"], args["x"].ravel())[: got["out"].size]


def _match_row_order(args: Arguments, got: Results, want: Results) -> None:
    """An expert's rows may stand in any order."""
    index, order = args["top_k_index"], got.get("route_of_row")
    if order is None:
        rows = got["row_of_route"].ravel()
        routes = np.flatnonzero((rows >= 0) & (rows < index.size))
        order = np.full(index.size, -1)
        order[rows[routes]] = routes
    want["route_of_row"] = _reordered(want["route_of_row"], order, index.ravel())
    routes = want["route_of_row"][: want["offsets"][-1]]
    want["rows"][: routes.size] = want["rows"][want["row_of_route"].flat[routes]]
    want["row_of_route"].flat[routes] = np.arange(routes.size)


def _match_tied_scores(args: Arguments, got: Results, want: Results) -> None:
    """Scores that float32 can hardly tell apart may rank either way. A choice is valid if the
    reference makes it too, once the bias favours it by a few roundings."""
    if "expert_ids" in args:
        return
    op, (_, experts) = _schema.find("moe_gate"), args["logits"].shape
    bias = cast(args.get("bias", np.zeros(experts)), "float64")
    rank_all = {"top_k": experts, "normalize": False, "scale": 1, "num_groups": 1, "top_groups": 1}
    for token in np.flatnonzero((got["top_k_index"] != want["top_k_index"]).any(1)):
        chosen, row = got["top_k_index"][token], {"logits": args["logits"][token : token + 1]}
        if chosen.min() < 0 or chosen.max() >= experts:
            continue
        ranked, magnitude = run_op(op, args | row | rank_all), np.abs(bias) + 2.0**-104
        magnitude[ranked["top_k_index"][0]] += ranked["top_k_weights"][0]
        favoured = bias.copy()
        favoured[chosen] += magnitude[chosen] * 2.0**-21 * np.arange(chosen.size, 0, -1)
        not_chosen = np.setdiff1d(want["top_k_index"][token], chosen)
        favoured[not_chosen] -= magnitude[not_chosen] * 2.0**-21
        again = run_op(op, args | row | {"bias": favoured})
        if np.array_equal(again["top_k_index"][0], chosen):
            for name, array in again.items():
                want[name][token] = array[0]


def _match_tied_weights(args: Arguments, got: Results, want: Results) -> None:
    """Among routes of equal weight, any may stay."""
    weights = cast(args["top_k_weights"], "float64")
    if args["drop_policy"] == "weight":
        favoured = np.where(got["kept_index"] >= 0, np.nextafter(weights, np.inf), weights)
        want |= run_op(_schema.find("moe_drop_routes"), args | {"top_k_weights": favoured})


# ---- Tolerances and padding ----


def _widen_gate_grad(args: Arguments, expected: Expectations) -> None:
    """Where a score is near 1, the gradient's terms cancel."""
    if "logits_grad" in expected:
        largest = largest_finite(cast(args["top_k_weights_grad"], "float64"))
        expected["logits_grad"].widen(4 * FLOAT32_ROUNDING * abs(args["scale"]) * largest)


def _widen_loss_grad(args: Arguments, expected: Expectations) -> None:
    """Under an even load, the terms of the balance loss's gradient cancel."""
    if "logits_grad" in expected and "balance_loss_grad" in args:
        term = largest_finite(cast(args["balance_loss_grad"], "float64"))
        expected["logits_grad"].widen(4 * FLOAT32_ROUNDING * term / max(len(args["logits"]), 1))


def _mark_unused_rows(args: Arguments, expected: Expectations) -> None:
    if (ids := args.get("top_k_index")) is not None:
        used = np.count_nonzero((ids >= 0) & (ids < args["num_experts"]))
        mark_padding(expected, np.arange(ids.size) >= used, "rows", "route_of_row")


def _mark_unused_positions(args: Arguments, expected: Expectations) -> None:
    mark_padding(expected, expected["out"].golden < 0, "out")


def _mark_ungrouped_rows(args: Arguments, expected: Expectations) -> None:
    rows, offsets = np.arange(args["x"].shape[0]), args["offsets"]
    mark_padding(expected, (rows < offsets[0]) | (rows >= offsets[-1]), "out", "x_grad")


def _mark_skipped_routes(args: Arguments, expected: Expectations) -> None:
    ids = args["top_k_index"]
    mark_padding(expected, (ids < 0) | (ids == args["down_proj"].shape[0]), "gate_up")


RULES = {
    "moe_gate": Rules(
        match_choice=_match_tied_scores,
        choice_results=("top_k_index",),
        adjust_tolerance=_widen_gate_grad,
    ),
    "moe_router_loss": Rules(adjust_tolerance=_widen_loss_grad),
    "moe_drop_routes": Rules(
        draw_indices=_draw_routes, match_choice=_match_tied_weights, choice_results=("kept_index",)
    ),
    "moe_permute": Rules(
        draw_indices=_draw_routes,
        match_choice=_match_row_order,
        choice_results=("route_of_row", "row_of_route"),
        adjust_tolerance=_mark_unused_rows,
    ),
    "grouped_matmul": Rules(draw_indices=_draw_offsets, adjust_tolerance=_mark_ungrouped_rows),
    "moe_unpermute": Rules(draw_indices=_draw_rows),
    "moe_experts": Rules(
        default_sizes=_ungated_size,
        draw_indices=_draw_routes,
        adjust_tolerance=_mark_skipped_routes,
    ),
    "quant_moe_experts": Rules(default_sizes=_ungated_size, draw_indices=_draw_routes),
    "group_moe_experts": Rules(
        default_sizes=_ungated_size,
        draw_indices=_draw_routes,
        adjust_tolerance=_mark_skipped_routes,
    ),
    "prune_gate_by_capacity": Rules(
        draw_indices=_draw_quotas, match_choice=_match_survivors, choice_results=("out_gate_idx",)
    ),
    "limit_by_capacity": Rules(match_choice=_match_sender_order, choice_results=("out",)),
    "assign_pos": Rules(
        draw_indices=_draw_counts,
        match_choice=_match_positions,
        choice_results=("out",),
        adjust_tolerance=_mark_unused_positions,
        may_omit_padding=True,  # as Paddle does
    ),
}
