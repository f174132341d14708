"""The rules of the ops that count routes and keep experts within their capacity."""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._families import Rules
from opwright.testing._families.moe import choice_of, draw_routes, plant_skipped_routes, reordered
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._rounded import Rounded, allow
from opwright.testing._tolerance import Expectations, mark_padding

_LEAST_SUM = 2.0**-23  # that `renormalize` divides by

# ---- Inputs for `opwright case` ----


def _starting_with(array: Array, *edges: int) -> Array:
    """At least half of the elements stay."""
    result, count = array.copy(), min(len(edges), array.size // 2)
    result.flat[:count] = edges[:count]
    return result


def _draw_quotas(args: Arguments, random: Generator) -> Results:
    """Around the mean demand, so that some experts drop routes and some do not."""
    ids, quotas = args["gate_idx"], args["expert_count"]
    return {
        "gate_idx": random.integers(-1, quotas.size, ids.shape),
        "expert_count": random.integers(0, 2 * ids.size // quotas.size + 2, quotas.shape),
    }


def _plant_quotas(args: Arguments, random: Generator) -> Results:
    """One short of the demand, negative, the demand itself, and zero."""
    ids, quotas = args["gate_idx"], args["expert_count"]
    demand = np.bincount(ids[ids >= 0], minlength=3)
    return {"expert_count": _starting_with(quotas, demand[0] - 1, -1, demand[2], 0)}


def _draw_numbers(args: Arguments, random: Generator) -> Results:
    return {"numbers": random.integers(-1, args["upper_range"], args["numbers"].shape)}


def _plant_numbers(args: Arguments, random: Generator) -> Results:
    """Both ends of the range and what lies past them. 2^32 is 0 to a port that reads 32 bits."""
    numbers, end = args["numbers"], args["upper_range"]
    far = 1 << 32 if numbers.dtype == np.int64 else 1 << 30
    return {"numbers": _starting_with(numbers, end, -1, end - 1, 0, -2, end + 7, far)}


def _plant_requests(args: Arguments, random: Generator) -> Results:
    """A negative request before others that exceed the capacity, and capacities of -1 and 0."""
    requests, capacity = args["expert_count"], args["capacity"]
    return {
        "expert_count": _starting_with(requests + 1, -3),
        "capacity": _starting_with(capacity, 1, -1, 0),
    }


def _counted(ids: Array, args: Arguments) -> Results:
    sums = np.bincount(ids[ids >= 0], minlength=args["cum_count"].size).cumsum()
    return {"x": ids, "cum_count": sums} | (
        {"eff_num_len": sums[-1:]} if "eff_num_len" in args else {}
    )


def _draw_counts(args: Arguments, random: Generator) -> Results:
    return _counted(random.integers(-1, args["cum_count"].size, args["x"].shape), args)


def _plant_idle_expert(args: Arguments, random: Generator) -> Results:
    """Its routes get another negative id than -1."""
    return _counted(np.where(args["x"] == 1, -2, args["x"]), args)


def _plant_even_chances(args: Arguments, random: Generator) -> Results:
    """At 2 * topk_value = prob the route stays. Multiples of 1/64 are exact in every dtype."""
    prob, values = args["prob"].copy(), args["topk_value"].copy()
    prob[1::8] = random.integers(0, 64, prob[1::8].shape) / 64
    values[1::8, 1] = cast(prob[1::8], "float64") / 2
    return {"prob": prob, "topk_value": values}


def _plant_tied_weights(args: Arguments, random: Generator) -> Results:
    weights = cast(args["top_k_weights"], "float64").copy()
    weights[::2] = np.ceil(8 * weights[::2]) / 8
    return plant_skipped_routes(args, random) | {"top_k_weights": weights}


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


def _match_positions(args: Arguments, got: Results, want: Results) -> None:
    """An expert's routes may stand in any order."""
    listed = np.count_nonzero(want["out"] >= 0)
    if got["out"].size < listed:
        raise ValueError(f"`out.out` must list {listed} routes, got {got['out'].size}")
    want["out"] = reordered(want["out"], got["out"], args["x"].ravel())[: got["out"].size]


def _match_tied_weights(args: Arguments, got: Results, want: Results) -> None:
    """Among routes of equal weight, any may stay."""
    weights = cast(args["top_k_weights"], "float64")
    if args["drop_policy"] == "weight":
        favoured = np.where(got["kept_index"] >= 0, np.nextafter(weights, np.inf), weights)
        want |= run_op(_schema.find("moe_drop_routes"), args | {"top_k_weights": favoured})


# ---- Tolerances and padding ----


def _mark_unused_positions(args: Arguments, expected: Expectations) -> None:
    mark_padding(expected, expected["out"].golden < 0, "out")


@np.errstate(all="ignore")
def _allow_rounded_shares(args: Arguments, expected: Expectations) -> None:
    """The shares are w / S, and the gradient is g / S - sum(g * share) / S, whose terms cancel."""
    weights, dtype = args["top_k_weights"], args["top_k_weights"].dtype.name
    if not args["renormalize"]:
        return
    is_kept = choice_of("moe_drop_routes", "kept_index", args, expected) >= 0
    weights = Rounded.of(np.where(is_kept, weights, np.zeros_like(weights)), dtype)
    total = np.maximum(weights.values.sum(1, keepdims=True), _LEAST_SUM)
    inverse = Rounded.of(is_kept / total, dtype).rounded()  # the sum is rounded too
    allow(expected, kept_weights=(shares := weights * inverse))
    if "kept_weights_grad" in args:
        g = Rounded.of(args["kept_weights_grad"], dtype)
        allow(expected, top_k_weights_grad=g * inverse - (g * shares).sum(1)[:, None] * inverse)


RULES = {
    "prune_gate_by_capacity": Rules(
        draw_indices=_draw_quotas,
        plant_edges=_plant_quotas,
        match_choice=_match_survivors,
        choice_results=("out_gate_idx",),
    ),
    "number_count": Rules(draw_indices=_draw_numbers, plant_edges=_plant_numbers),
    "limit_by_capacity": Rules(
        plant_edges=_plant_requests, match_choice=_match_sender_order, choice_results=("out",)
    ),
    "assign_pos": Rules(
        draw_indices=_draw_counts,
        plant_edges=_plant_idle_expert,
        match_choice=_match_positions,
        choice_results=("out",),
        adjust_tolerance=_mark_unused_positions,
        may_omit_padding=True,  # as Paddle does
    ),
    "random_routing": Rules(plant_edges=_plant_even_chances),
    "moe_drop_routes": Rules(
        draw_indices=draw_routes,
        plant_edges=_plant_tied_weights,
        match_choice=_match_tied_weights,
        choice_results=("kept_index",),
        adjust_tolerance=_allow_rounded_shares,
    ),
}
