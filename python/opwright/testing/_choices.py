"""Ops with several right answers. Each function turns the golden into the valid answer that is
nearest to the device's, so what still differs is wrong under every choice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright import _schema
from opwright.testing._arrays import Array, cast
from opwright.testing._golden import Results, run_op

_Values = dict[str, Any]


def _prune(values: _Values, got: Results, want: Results) -> None:
    """Any routes may stay, as long as each expert keeps as many."""
    ids = values["gate_idx"].ravel()
    order = np.argsort(got["out_gate_idx"].ravel() != ids, kind="stable")
    pruned = run_op(_schema.find("prune_gate_by_capacity"), values | {"gate_idx": ids[order]})
    want["out_gate_idx"] = np.empty(want["out_gate_idx"].shape, ids.dtype)
    want["out_gate_idx"].flat[order] = pruned["out_gate_idx"]


def _limit(values: _Values, got: Results, want: Results) -> None:
    """Each expert may serve its senders in any order."""
    asked = values["expert_count"].reshape(values["n_worker"], values["capacity"].size)
    granted = got["out"].reshape(asked.shape)
    order = np.lexsort((granted == 0, granted != asked), axis=0)
    queued = {"expert_count": np.take_along_axis(asked, order, 0)}
    served = run_op(_schema.find("limit_by_capacity"), values | queued)["out"]
    want["out"] = np.take_along_axis(served, order.argsort(0), 0).reshape(want["out"].shape)


def _reordered(ours: Array, theirs: Array, ids: Array) -> Array:
    """A list of routes by expert, with each expert's routes where `theirs` has them."""
    listed = ours[ours >= 0]
    theirs = theirs[: listed.size].astype(np.int64)
    slots = np.flatnonzero((theirs >= 0) & (theirs < ids.size))
    slots = slots[ids[theirs[slots]] == ids[listed[slots]]]
    slots = slots[np.unique(theirs[slots], return_index=True)[1]]
    result = ours.copy()
    result[slots] = theirs[slots]
    result[np.setdiff1d(np.arange(listed.size), slots)] = listed[~np.isin(listed, theirs[slots])]
    return result


def _assign(values: _Values, got: Results, want: Results) -> None:
    listed = np.count_nonzero(want["out"] >= 0)
    if got["out"].size < listed:
        raise ValueError(f"`out.out` must list {listed} routes, got {got['out'].size}")
    want["out"] = _reordered(want["out"], got["out"], values["x"].ravel())[: got["out"].size]


def _permute(values: _Values, got: Results, want: Results) -> None:
    """An expert's rows may stand in any order."""
    index, theirs = values["top_k_index"], got.get("route_of_row")
    if theirs is None:
        rows = got["row_of_route"].ravel()
        routes = np.flatnonzero((rows >= 0) & (rows < index.size))
        theirs = np.full(index.size, -1)
        theirs[rows[routes]] = routes
    want["route_of_row"] = _reordered(want["route_of_row"], theirs, index.ravel())
    routes = want["route_of_row"][: want["offsets"][-1]]
    want["rows"][: routes.size] = want["rows"][want["row_of_route"].flat[routes]]
    want["row_of_route"].flat[routes] = np.arange(routes.size)


def _gate(values: _Values, got: Results, want: Results) -> None:
    """Scores that float32 can hardly tell apart may rank either way. A choice is valid if the
    reference makes it too, once the bias favours it by a few roundings."""
    op, (_, experts) = _schema.find("moe_gate"), values["logits"].shape
    bias = cast(values.get("bias", np.zeros(experts)), "float64")
    ranking = {"top_k": experts, "normalize": False, "scale": 1, "num_groups": 1, "top_groups": 1}
    for token in np.flatnonzero((got["top_k_index"] != want["top_k_index"]).any(1)):
        theirs, row = got["top_k_index"][token], {"logits": values["logits"][token : token + 1]}
        if theirs.min() < 0 or theirs.max() >= experts:
            continue
        ranked, size = run_op(op, values | row | ranking), np.abs(bias) + 2.0**-104
        size[ranked["top_k_index"][0]] += ranked["top_k_weights"][0]
        favoured = bias.copy()
        favoured[theirs] += size[theirs] * 2.0**-21 * np.arange(theirs.size, 0, -1)
        spurned = np.setdiff1d(want["top_k_index"][token], theirs)
        favoured[spurned] -= size[spurned] * 2.0**-21
        again = run_op(op, values | row | {"bias": favoured})
        if np.array_equal(again["top_k_index"][0], theirs):
            for name, array in again.items():
                want[name][token] = array[0]


def _drop(values: _Values, got: Results, want: Results) -> None:
    """Among equal weights, any may stay."""
    weights = cast(values["top_k_weights"], "float64")
    if values["drop_policy"] == "weight":
        favoured = np.where(got["kept_index"] >= 0, np.nextafter(weights, np.inf), weights)
        want |= run_op(_schema.find("moe_drop_routes"), values | {"top_k_weights": favoured})


# The results that show a device's choice, and the function that follows it.
_CHOICES: dict[str, tuple[tuple[str, ...], Callable[[_Values, Results, Results], None]]] = {
    "prune_gate_by_capacity": (("out_gate_idx",), _prune),
    "limit_by_capacity": (("out",), _limit),
    "assign_pos": (("out",), _assign),
    "moe_permute": (("route_of_row", "row_of_route"), _permute),
    "moe_gate": (("top_k_index",), _gate),
    "moe_drop_routes": (("kept_index",), _drop),
}


def has_choices(op: str) -> bool:
    return op in _CHOICES


def follow(op: str, values: _Values, got: Results, want: Results) -> int:
    """Changes `want`. Returns in how many places the device chose otherwise than Opwright."""
    evidence, adopt = _CHOICES[op]
    name = next((name for name in evidence if name in got), None)
    if name is None:
        return 0
    ours = want[name].flatten()
    adopt(values, got, want)
    return int(np.count_nonzero(ours[: want[name].size] != want[name].ravel()))
