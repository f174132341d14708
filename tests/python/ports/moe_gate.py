"""Routers and their losses: in plain torch, and as transformers has them."""

import types

import torch
import torch.nn.functional as F
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.phimoe.modeling_phimoe import sparsemixer
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from ports import port


def _softmax(z, fault):
    if fault == "the maximum is not subtracted":
        return z.exp() / z.exp().sum(1, keepdim=True)
    if fault == "the maximum starts at 0":
        e = (z - z.amax(1, keepdim=True).clamp(min=0)).exp()
        return e / e.sum(1, keepdim=True)
    return z.softmax(1)


def _scores(z, scoring, fault):
    if scoring == "softmax":
        return _softmax(z, fault)
    if scoring == "sigmoid":
        return z.exp() / (1 + z.exp()) if fault == "exp / (1 + exp)" else z.sigmoid()
    return (torch.log(1 + z.exp()) if fault == "log(1 + exp)" else F.softplus(z)).sqrt()


def _within_best_groups(ranks, options, fault):
    groups = ranks.unflatten(1, (options["num_groups"], -1))
    best = 1 if fault == "a group ranks by its maximum" else options["group_top_k"]
    top = groups.topk(best).values.sum(2).topk(options["top_groups"]).indices
    is_out = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, top, False)
    mask = 0 if fault == "groups are masked with 0" else -torch.inf
    return groups.masked_fill(is_out[..., None], mask).flatten(1)


def _choose(scores, top_k, bias, options, fault):
    ranks = scores if bias is None or fault == "the bias is ignored" else scores + bias
    if fault != "the groups are ignored":
        ranks = _within_best_groups(ranks, options, fault)
    best = ranks.topk(top_k)
    if fault == "experts are found by their score":  # so a tie gives one of them twice
        return (ranks[:, None] == best.values[..., None]).int().argmax(2)
    return best.indices.sort().values if fault == "experts are in id order" else best.indices


def _gate(logits, top_k, bias=None, expert_ids=None, token_ids=None, fault="", **options):
    scores = _scores(logits, options["scoring"], fault)
    if expert_ids is None:
        index = _choose(scores.detach(), top_k, bias, options, fault)
    else:
        index = expert_ids if token_ids is None else expert_ids[token_ids]
    weights = (scores + bias if fault == "the weights hold the bias" else scores).gather(1, index)
    scale = options["scale"]
    if fault == "the scale comes before the sum":
        weights, scale = scale * weights, 1
    if options["normalize"] or fault == "it always normalizes":
        total = weights.sum(1, keepdim=True) + 1e-20
        weights = weights / (total.detach() if fault == "the sum has no gradient" else total)
    return index, scale * weights


@port(
    "moe_gate",
    [
        "the maximum is not subtracted",
        "the maximum starts at 0",
        "experts are found by their score",
        "experts are in id order",
        "it always normalizes",
        "the sum has no gradient: normalize=true",
        "exp / (1 + exp): scoring=sigmoid",
        "log(1 + exp): scoring=sqrtsoftplus",
        "the bias is ignored: deepseek_v3",
        "the weights hold the bias: deepseek_v3",
        "the scale comes before the sum: deepseek_v3",
        "the groups are ignored: deepseek_v3",
        "groups are masked with 0: deepseek_v3",
        "a group ranks by its maximum: deepseek_v3",
    ],
)
def gate_in_float32(logits, top_k, **options):
    return _gate(logits.float(), top_k, **options)


@port("moe_gate")
def gate_in_the_dtype_of_the_logits(logits, top_k, **options):
    is_steered = options.keys() & {"bias", "expert_ids"}
    if (
        logits.dtype == torch.float16
        and is_steered
        and options["normalize"]
        and options["scoring"] == "softmax"
    ):
        raise NotImplementedError("the sum of the chosen scores may underflow")
    return _gate(logits, top_k, **options)


def _routed(router, logits, top_k, **fields):
    """Its weight is the identity, so that its logits are these."""
    experts = logits.shape[1]
    identity = torch.eye(experts, dtype=logits.dtype)
    module = types.SimpleNamespace(
        top_k=top_k, num_experts=experts, hidden_dim=experts, weight=identity, **fields
    )
    _, weights, index = router.forward(module, logits.contiguous())
    return index, weights


def _normalizing(router, **fields):
    def gate(logits, top_k, normalize):
        if not normalize:
            raise NotImplementedError
        return _routed(router, logits, top_k, **fields)

    gate.__name__ = router.__name__
    return gate


port("moe_gate")(mixtral_router := _normalizing(MixtralTopKRouter))
port("moe_gate")(gpt_oss_router := _normalizing(GptOssTopKRouter, bias=None))


@port("moe_gate")
def qwen3_router(logits, top_k, normalize=False):
    return _routed(Qwen3MoeTopKRouter, logits, top_k, norm_topk_prob=normalize)


@port("moe_gate")
def deepseek_v3_router(
    logits, top_k, bias, scoring, normalize, scale, num_groups, top_groups, group_top_k
):
    if bias is None or (scoring, group_top_k) != ("sigmoid", 2):
        raise NotImplementedError
    fields = {"num_group": num_groups, "topk_group": top_groups, "e_score_correction_bias": bias}
    fields |= {"norm_topk_prob": normalize, "routed_scaling_factor": scale}
    index, weights = _routed(DeepseekV3TopkRouter, logits, top_k, **fields)
    order = (logits.float().sigmoid() + bias).gather(1, index).argsort(descending=True)
    return index.gather(1, order), weights.gather(1, order)  # it leaves them unsorted


@port(
    "moe_router_loss",
    [
        "the maximum is not subtracted",
        "log(sum(exp))",
        "the maximum is not added back",
        "the square of the mean",
        "counts are divided by the tokens",
        "the factor E is missing",
        "no routes give NaN: E=3 expert_count={0,0,0}",
    ],
    subtle=["the balance loss has no gradient"],
)
def losses(logits, expert_count, fault="", dtype=torch.float32):
    z, (tokens, experts) = logits.float(), logits.shape
    routes = tokens if fault == "counts are divided by the tokens" else expert_count.sum()
    shares = expert_count / (routes if fault == "no routes give NaN" else max(routes, 1))
    balance = (shares * _softmax(logits.to(dtype), fault).mean(0)).sum()
    balance = balance if fault == "the factor E is missing" else experts * balance
    log_sums = z.exp().sum(1).log() if fault == "log(sum(exp))" else z.logsumexp(1)
    log_sums = log_sums - z.amax(1) if fault == "the maximum is not added back" else log_sums
    z_loss = log_sums.mean() ** 2 if fault == "the square of the mean" else log_sums.square().mean()
    return balance.detach() if fault == "the balance loss has no gradient" else balance, z_loss


@port("moe_router_loss")
def losses_with_a_rounded_softmax(logits, expert_count):
    return losses(logits, expert_count, dtype=logits.dtype)


@port(
    "moe_sparsemixer",
    [
        "the maximum is not subtracted",
        "nothing is masked",
        "the threshold is jitter_eps",
        "the first expert stays in the second softmax",
        "ties with the first expert are taken out",
        "the gap is divided by the maximum: E=3 jitter_eps=0.6",
    ],
)
def mixer(logits, jitter_eps, fault=""):
    """The higher id wins a tie."""
    z = left = logits.float()
    chosen, weights = [], []
    for _ in range(2):
        best = z.shape[1] - 1 - left.flip(1).argmax(1, keepdim=True)
        m = z.gather(1, best)
        gaps = (m - z) / (m if fault == "the gap is divided by the maximum" else z.abs().maximum(m))
        threshold = {"nothing is masked": torch.inf, "the threshold is jitter_eps": jitter_eps}
        rivals = z if fault == "the first expert stays in the second softmax" else left
        rivals = rivals.masked_fill(gaps > threshold.get(fault, 2 * jitter_eps), -torch.inf)
        chosen.append(best)
        weights.append(_softmax(rivals, fault).gather(1, best))
        left = left.scatter(1, best, -torch.inf)
        if fault == "ties with the first expert are taken out":
            left = left.masked_fill(z == m, -torch.inf)
    return torch.cat(chosen, 1), torch.cat(weights, 1)


@port("moe_sparsemixer")
def phimoe_sparsemixer(logits, jitter_eps):
    return sparsemixer(logits, jitter_eps, training=False)[::-1]
