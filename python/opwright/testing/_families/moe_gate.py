"""The rules of the ops that read a router's logits.

With 16-bit logits a device may keep its scores in that dtype, as routers of transformers do.
"""

import numpy as np
from numpy.random import Generator

from opwright import _schema
from opwright.testing._arrays import FLOATS, Array, cast, ulp_at
from opwright.testing._families import Rules
from opwright.testing._families.moe import choice_of
from opwright.testing._golden import Arguments, Results, run_op
from opwright.testing._rounded import finite, rounding
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations

_GATE = _schema.find("moe_gate")
_PAST_EXP = 110  # e^110 overflows float32, and e^-110 underflows it


def _plant_extremes(args: Arguments, random: Generator) -> Results:
    """Tokens with one huge logit and, for a softmax, with all logits huge or hugely negative. The
    bias falls by 1, so that an expert masked with 0 would beat the others."""
    logits = cast(args["logits"], "float32").copy()
    logits[2::16, -1:] = _PAST_EXP
    if args.get("scoring", "softmax") == "softmax":
        logits[1::16] += _PAST_EXP
        logits[3::16] -= _PAST_EXP
    return {"logits": logits} | ({"bias": args["bias"] - 1} if "bias" in args else {})


def _weights(args: Arguments, ids: Array, *, normalize: bool = False, scale: float = 1) -> Array:
    """What the gate gives these experts; by default, their scores."""
    given = {"logits": args["logits"], "expert_ids": ids, "top_k": ids.shape[1]}
    options = {"scoring": args.get("scoring", "softmax"), "normalize": normalize, "scale": scale}
    ungrouped = {"num_groups": 1, "top_groups": 1, "group_top_k": 1}
    return run_op(_GATE, given | options | ungrouped)["top_k_weights"]


def _scores(args: Arguments) -> Array:
    tokens, experts = args["logits"].shape
    return _weights(args, np.tile(np.arange(experts), (tokens, 1)))


def _is_choice(ids: Array, experts: int) -> Array:
    """For each token, whether it names distinct experts."""
    are_distinct = np.diff(np.sort(ids, 1), axis=1).all(1)
    return np.asarray(are_distinct & ((ids >= 0) & (ids < experts)).all(1))


# ---- Ties ----


def _ranks(args: Arguments) -> tuple[Array, Array]:
    """The least and the most that a device may find for score + bias. Beside eight roundings to
    float32, the score may be rounded 1.5 times, as sqrt(softplus) is, and the sum once."""
    scores, dtype = _scores(args), args["logits"].dtype.name
    bias = cast(args.get("bias", np.zeros(1)), "float64")
    slack = 8 * FLOAT32_ROUNDING * (scores + np.abs(bias)) + FLOATS["float32"].tiny
    slack += 0.75 * ulp_at(scores, dtype)
    if "bias" in args:
        slack += 0.5 * ulp_at(scores + bias, args["bias"].dtype.name)
    ranks = np.where(np.isnan(scores + bias), np.inf, scores + bias)
    return ranks - finite(slack), ranks + finite(slack)


def _may_be_chosen(args: Arguments, ids: Array) -> Array:
    """For each token, whether ranks within their bounds give these experts in this order."""
    low, high = _ranks(args)
    weakest = np.minimum.accumulate(np.take_along_axis(high, ids, 1), 1)
    is_ordered = (np.take_along_axis(low, ids, 1) <= weakest).all(1)
    is_chosen = np.zeros(low.shape, bool)
    np.put_along_axis(is_chosen, ids, True, 1)
    grouped = len(ids), args["num_groups"], -1
    is_used = is_chosen.reshape(grouped).any(2)
    is_barred = (~is_chosen & (low > weakest[:, -1:])).reshape(grouped).any(2)

    def of_groups(ranks: Array, sign: int) -> Array:
        sums = np.sort(ranks.reshape(grouped))[..., -args["group_top_k"] :].sum(2)
        dtype = args["bias" if "bias" in args else "logits"].dtype.name
        return np.asarray(sums + sign * finite(0.5 * ulp_at(sums, dtype)))

    # The groups that take part: those in use, then the best in which no expert was passed over.
    low, high = of_groups(low, -1), of_groups(high, 1)
    order = np.lexsort((-low, -high, is_barred, ~is_used), axis=1)
    top, rest = np.split(order, [args["top_groups"]], 1)
    beats_rest = np.take_along_axis(high, top, 1).min(1) >= np.take_along_axis(low, rest, 1).max(
        1, initial=-np.inf
    )
    is_wrong = np.take_along_axis(is_barred, top, 1).any(1) | np.take_along_axis(
        is_used, rest, 1
    ).any(1)
    return np.asarray(is_ordered & beats_rest & ~is_wrong)


@np.errstate(all="ignore")
def _match_tied_scores(args: Arguments, got: Results, want: Results) -> None:
    ids = got["top_k_index"].astype(np.int64)
    differs = (ids != want["top_k_index"]).any(1) & _is_choice(ids, args["logits"].shape[1])
    if "expert_ids" in args or not differs.any():
        return
    tokens = np.flatnonzero(differs)
    tokens = tokens[_may_be_chosen(args | {"logits": args["logits"][tokens]}, ids[tokens])]
    want["top_k_index"][tokens] = ids[tokens]
    if "top_k_weights" in want:
        want["top_k_weights"] = _weights(
            args, want["top_k_index"], normalize=args["normalize"], scale=args["scale"]
        )


def _match_tied_logits(args: Arguments, got: Results, want: Results) -> None:
    """Equal logits may rank either way, which does not change the weights."""
    logits, ids = args["logits"], got["top_k_index"].astype(np.int64)
    tokens = np.flatnonzero(_is_choice(ids, logits.shape[1]))[:, None]
    is_tie = logits[tokens, ids[tokens[:, 0]]] == logits[tokens, want["top_k_index"][tokens[:, 0]]]
    tied = tokens[is_tie.all(1), 0]
    want["top_k_index"][tied] = ids[tied]


# ---- Tolerances ----


@np.errstate(all="ignore")
def _allow_rounded_scores(args: Arguments, expected: Expectations) -> None:
    """A weight has six roundings: 1.5 of its score and of the others', and those of the sum, the
    quotient and the scale. With p a score, or its share under `normalize`, the gradient has terms
    of at most scale * p * dw, which cancel. Each has the roundings of its three factors, and under
    `normalize` those of the sum and of two quotients. Two more come after they have cancelled."""
    dtype = args["logits"].dtype.name
    if it := expected.get("top_k_weights"):
        it.widen(finite(6 * rounding(it.golden, dtype)))
    if "logits_grad" not in expected or "top_k_weights_grad" not in args:
        return
    ids, shares = choice_of("moe_gate", "top_k_index", args, expected), _scores(args)
    if args["normalize"]:  # an expert that was passed over may outweigh the chosen ones
        shares = np.minimum(
            shares / (np.take_along_axis(shares, ids, 1).sum(1)[:, None] + 1e-20), 1
        )
    dw, terms = np.abs(cast(args["top_k_weights_grad"], "float64")), np.zeros(shares.shape)
    np.add.at(terms, (np.arange(len(ids))[:, None], ids), dw)
    if args["normalize"] or args["scoring"] == "softmax":
        terms += (terms * shares).sum(1, keepdims=True)
    it, roundings = expected["logits_grad"], 6 if args["normalize"] else 3
    of_terms = roundings * rounding(args["scale"] * terms * shares, dtype)
    it.widen(finite(of_terms + 2 * rounding(it.golden, dtype)))


@np.errstate(all="ignore")
def _allow_rounded_losses(args: Arguments, expected: Expectations) -> None:
    """A loss sums positive terms, so its relative error is that of five roundings: of a term, twice
    if it is a square, of its square or its factor, of the sum, and of the mean. The gradient's
    terms, p * E * f and p * sum(p * E * f), cancel under an even load."""
    (tokens, experts), dtype = args["logits"].shape, args["logits"].dtype.name
    for loss in (expected[name] for name in ("balance_loss", "z_loss") if name in expected):
        loss.widen(finite(5 * rounding(loss.golden, dtype)))
    if (it := expected.get("logits_grad")) and it.golden.size:
        counts, p = cast(args["expert_count"], "float64"), _scores(args)
        loads = experts * counts / max(counts.sum(), 1)
        factor = float(args.get("balance_loss_grad", 0)) / tokens
        terms = np.abs(factor) * p * (loads + (p @ loads)[:, None])
        it.widen(finite(5 * rounding(terms + np.abs(it.golden), dtype)))


@np.errstate(all="ignore")
def _allow_a_rounded_threshold(args: Arguments, expected: Expectations) -> None:
    """A logit within three roundings of the threshold may fall on either side: of the difference,
    the quotient and the threshold itself. The softmax adds three more."""
    if it := expected.get("top_k_weights"):
        op, dtype, eps = (
            _schema.find("moe_sparsemixer"),
            args["logits"].dtype.name,
            args["jitter_eps"],
        )
        moved = (
            run_op(op, args | {"jitter_eps": eps * (1 + by * rounding(1, dtype))}) for by in (-3, 3)
        )
        change = np.maximum(*(np.abs(other["top_k_weights"] - it.golden) for other in moved))
        it.widen(it.atol + finite(change + 3 * rounding(it.golden + change, dtype)))


RULES = {
    "moe_gate": Rules(
        plant_edges=_plant_extremes,
        match_choice=_match_tied_scores,
        choice_results=("top_k_index",),
        adjust_tolerance=_allow_rounded_scores,
    ),
    "moe_router_loss": Rules(plant_edges=_plant_extremes, adjust_tolerance=_allow_rounded_losses),
    "moe_sparsemixer": Rules(
        plant_edges=_plant_extremes,
        match_choice=_match_tied_logits,
        choice_results=("top_k_index",),
        adjust_tolerance=_allow_a_rounded_threshold,
    ),
}
