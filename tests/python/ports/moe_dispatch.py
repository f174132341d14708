"""Counting routes, keeping experts within their capacity, and moving rows to them and back."""

import itertools

import torch
import torch.nn.functional as F

from ports import port


def _places(ids):
    """How many routes to the same expert come before each."""
    ordered, order = ids.long().sort(stable=True)
    places = torch.arange(len(ids)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter(0, order, places)


@port(
    "prune_gate_by_capacity",
    [
        "one route too many",
        "one route too few",
        "a negative quota is no limit",
        "-1 uses the first quota",
        "only the first worker's quotas count",
    ],
)
def prune_the_earliest(gate_idx, expert_count, n_expert, n_worker, fault=""):
    ids = gate_idx.flatten().flip(0)
    experts = ids % n_expert if fault == "only the first worker's quotas count" else ids
    quotas = expert_count.flatten()[experts]
    quotas = quotas + {"one route too many": 1, "one route too few": -1}.get(fault, 0)
    stays = _places(ids.clamp(min=0) if fault == "-1 uses the first quota" else ids) < quotas
    stays |= (quotas < 0) & (fault == "a negative quota is no limit")
    return ids.where(stays, -1).flip(0).view(gate_idx.shape)


@port(
    "number_count",
    ["ids are clamped", "-1 is the last expert", "the range includes its end", "ids have 32 bits"],
)
def count(numbers, upper_range, fault=""):
    ids = numbers.flatten().int() if fault == "ids have 32 bits" else numbers.flatten()
    ids = ids.clamp(0, upper_range - 1) if fault == "ids are clamped" else ids
    last = {"-1 is the last expert": -1, "the range includes its end": upper_range}
    ids = ids.masked_fill(ids == last[fault], upper_range - 1) if fault in last else ids
    return ids[(ids >= 0) & (ids < upper_range)].bincount(minlength=upper_range)


@port(
    "limit_by_capacity",
    [
        "each sender has the whole capacity",
        "requests are read as [n_expert, n_worker]",
        "negative requests count",
        "negative capacities count",
        "a request is granted whole or not at all",
    ],
)
def serve_the_last_first(expert_count, capacity, n_worker, fault=""):
    asked = expert_count.reshape(n_worker, -1)
    if fault == "requests are read as [n_expert, n_worker]":
        asked = expert_count.reshape(-1, n_worker).T
    asked = asked if fault == "negative requests count" else asked.clamp(min=0)
    left, grants = capacity if fault == "negative capacities count" else capacity.clamp(min=0), []
    for request in asked.flip(0):
        grant = request.minimum(left)
        grant = grant * (grant == request) if fault.endswith("whole or not at all") else grant
        left = left if fault == "each sender has the whole capacity" else left - grant
        grants.insert(0, grant)
    return torch.cat(grants).view(expert_count.shape)


@port("assign_pos", ["only -1 is skipped", "the inverse order", "experts descend"])
def positions_from_the_end(x, cum_count, eff_num_len=None, fault=""):
    """As Paddle's, the list ends with the last route."""
    ids = x.flatten()
    routes = (ids != -1 if fault == "only -1 is skipped" else ids >= 0).nonzero()[:, 0].flip(0)
    order = ids[routes].argsort(stable=True, descending=fault == "experts descend")
    return routes[order.argsort() if fault == "the inverse order" else order]


@port("random_routing", ["<=", "no factor 2", "the first weight decides", "both choices go"])
def drop_second_choices(prob, topk_value, topk_idx, fault=""):
    chances = topk_value[:, int(fault != "the first weight decides")].double()
    chances = chances if fault == "no factor 2" else 2 * chances
    drops = chances <= prob if fault == "<=" else chances < prob
    return topk_idx.masked_fill(torch.stack([drops & (fault == "both choices go"), drops], 1), -1)


@port(
    "moe_drop_routes",
    [
        "one route too many",
        "first choices come first",
        "the mark E stays",
        "dropped routes keep their weight",
        "the policy is ignored: drop_policy=choice",
        "the lightest routes stay: drop_policy=weight",
        "a token without routes gives NaN: renormalize=true",
        "dropped weights count in the sum: renormalize=true",
        "the sum has no gradient: renormalize=true",
    ],
)
def drop(top_k_index, top_k_weights, num_experts, capacity, drop_policy, renormalize, fault=""):
    """The later route wins a tie of weights."""
    ids, order = top_k_index.flatten(), torch.arange(top_k_index.numel())
    policy = {"first choices come first": "choice", "the policy is ignored": "position"}
    if policy.get(fault, drop_policy) == "choice":
        order = order.view(top_k_index.shape).T.flatten()
    elif drop_policy == "weight":
        order = top_k_weights.flatten().argsort(stable=True)
        order = order if fault == "the lightest routes stay" else order.flip(0)
    places = _places(ids[order])[order.argsort()]
    stays = (places < capacity + (fault == "one route too many")) & (ids >= 0)
    stays = (stays & ((ids < num_experts) | (fault == "the mark E stays"))).view(top_k_index.shape)
    weights = top_k_weights.where(stays | (fault == "dropped routes keep their weight"), 0)
    if renormalize:
        total = (top_k_weights if fault.endswith("count in the sum") else weights).sum(1)[:, None]
        total = total if fault == "a token without routes gives NaN" else total.clamp(min=2**-23)
        weights = weights / (total.detach() if fault == "the sum has no gradient" else total)
    return top_k_index.where(stays, -1), weights


@port(
    "moe_permute",
    [
        "-1 sorts first",
        "the token is route % T",
        "idle experts have no offset",
        "both maps are the same",
        "skipped routes keep a row",
        "skipped routes get a gradient",
    ],
)
def permute(x, top_k_index, num_experts, fault=""):
    """An expert's routes descend."""
    (tokens, k), ids = top_k_index.shape, top_k_index.flatten().long()
    ids = ids if fault == "-1 sorts first" else ids.masked_fill(ids < 0, num_experts)
    ordered, routes = ids.flip(0).sort(stable=True)
    routes, is_used = len(ids) - 1 - routes, ordered < num_experts
    offsets = torch.searchsorted(ordered, torch.arange(num_experts + 1))
    if fault == "idle experts have no offset":
        offsets = F.pad(offsets.unique(), (0, num_experts), value=offsets[-1])[: num_experts + 1]
    rows = x[routes % tokens if fault == "the token is route % T" else routes // k]
    rows = rows if fault == "skipped routes get a gradient" else rows.where(is_used[:, None], 0)
    row_of_route = routes if fault == "both maps are the same" else routes.argsort()
    row_of_route = row_of_route.where(
        (ids < num_experts) | (fault == "skipped routes keep a row"), -1
    )
    return rows, offsets, routes, row_of_route.view(tokens, k)


@port(
    "moe_unpermute",
    [
        "-1 is the last row",
        "weights are normalized",
        "weights have no gradient",
        "only two routes are added",
    ],
)
def gather_and_sum(rows, row_of_route, top_k_weights=None, fault=""):
    weights = torch.ones(row_of_route.shape) if top_k_weights is None else top_k_weights.float()
    weights = (
        weights / weights.sum(1, keepdim=True) if fault == "weights are normalized" else weights
    )
    weights = weights.detach() if fault == "weights have no gradient" else weights
    weights = weights.where((row_of_route >= 0) | (fault == "-1 is the last row"), 0)
    terms = weights[..., None] * rows.float()[row_of_route]
    return (terms[:, :2] if fault == "only two routes are added" else terms).sum(1).to(rows.dtype)


@port("moe_unpermute")
def add_in_the_dtype_of_the_rows(rows, row_of_route, top_k_weights=None):
    out = rows.new_zeros(len(row_of_route), rows.shape[1])
    for j, places in enumerate(row_of_route.T):
        tokens = (places >= 0).nonzero()[:, 0]
        weights = 1 if top_k_weights is None else top_k_weights[tokens, j, None].to(rows.dtype)
        out = out.index_add(0, tokens, weights * rows[places[tokens]])
    return out


@port(
    "grouped_matmul",
    [
        "empty groups take no matrix",
        "a group has at most 128 rows",
        "the tail of K is skipped",
        "all groups have the first bias: bias=auto",
        "the first group starts at 0: M=100 E=3 offsets={7,40,40,100}",
        "the last group ends at M: M=100 E=5 offsets={0,0,70,71,90,90} bias=auto",
    ],
    subtle=["operands are rounded to bfloat16"],
)
def product_by_product(x, weight, offsets, bias=None, fault=""):
    """The bias is added to the rounded product."""
    edges, out = offsets.tolist(), x.new_zeros(len(x), weight.shape[1])
    edges[0] = 0 if fault == "the first group starts at 0" else edges[0]
    edges[-1] = len(x) if fault == "the last group ends at M" else edges[-1]
    edges = sorted(set(edges)) if fault == "empty groups take no matrix" else edges
    x = x.bfloat16().float() if fault == "operands are rounded to bfloat16" else x
    depth = x.shape[1] // 32 * 32 if fault == "the tail of K is skipped" else None
    for e, (start, end) in enumerate(itertools.pairwise(edges)):
        end = min(end, start + 128) if fault == "a group has at most 128 rows" else end
        rows = (x[start:end, :depth].float() @ weight[e, :, :depth].float().T).to(x.dtype)
        if bias is not None:
            rows = rows + bias[0 if fault == "all groups have the first bias" else e].to(x.dtype)
        out[start:end] = rows
    return out
