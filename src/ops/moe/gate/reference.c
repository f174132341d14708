/* The gate and the router's losses, one token at a time. */
#include <stdlib.h>

#include "base/element.h"
#include "generated/moe.h"
#include "ops/rank.h"
#include "reference/dense.h"

/* ---- The gate ---- */

/* Returns logsumexp. */
static double score(double *s, const ow_view *logits, int64_t t, ow_moe_scoring scoring) {
    const int64_t E = logits->shape[1];
    double peak = -INFINITY, total = 0;
    for (int64_t e = 0; e < E; e++)
        peak = fmax(peak, ow_get(logits, t * E + e));
    for (int64_t e = 0; e < E; e++)
        total += exp(ow_get(logits, t * E + e) - peak);
    for (int64_t e = 0; e < E; e++) {
        const double z = ow_get(logits, t * E + e);
        s[e] = scoring == OW_MOE_SCORING_SOFTMAX   ? exp(z - peak) / total
               : scoring == OW_MOE_SCORING_SIGMOID ? 1 / (1 + exp(-z))
                                                   : sqrt((z > 0 ? z : 0) + log1p(exp(-fabs(z))));
    }
    return peak + log(total);
}

/* An expert or a group. It takes the room of two doubles. */
typedef struct candidate {
    double value;
    int64_t id;
} candidate;

static int by_rank(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return ow_ranks_before(b->value, b->id, a->value, a->id) -
           ow_ranks_before(a->value, a->id, b->value, b->id);
}

static void sort_by_rank(candidate *candidates, int64_t count) {
    qsort(candidates, (size_t)count, sizeof *candidates, by_rank);
}

/* Sorts each group's experts, and then the groups. */
static void rank_groups(candidate *groups, candidate *experts, const ow_moe_gate *op) {
    const int64_t size = op->E / op->num_groups;
    for (int64_t g = 0; g < op->num_groups; g++) {
        sort_by_rank(experts + g * size, size);
        groups[g] = (candidate){0, g};
        for (int64_t i = 0; i < op->group_top_k; i++)
            groups[g].value += experts[g * size + i].value;
    }
    sort_by_rank(groups, op->num_groups);
}

static void choose_experts(const ow_moe_gate *op, int64_t t, double *s) {
    const int64_t size = op->E / op->num_groups;
    candidate *experts = (candidate *)(s + op->E), *groups = experts + op->E,
              *allowed = groups + op->E;
    for (int64_t e = 0; e < op->E; e++) /* what float32 cannot tell apart is a tie */
        experts[e] =
            (candidate){ow_round_to(OPW_FLOAT32, s[e] + (op->bias ? ow_get(op->bias, e) : 0)), e};
    rank_groups(groups, experts, op);
    for (int64_t i = 0; i < op->top_groups * size; i++)
        allowed[i] = experts[groups[i / size].id * size + i % size];
    sort_by_rank(allowed, op->top_groups * size);
    for (int64_t j = 0; j < op->top_k; j++)
        ow_set(op->top_k_index, t * op->top_k + j, (double)allowed[j].id);
}

static void gate_token(const void *job, int64_t t, double *s) {
    const ow_moe_gate *op = job;
    const int64_t row = op->token_ids ? ow_view_index(op->token_ids, t) : t;
    score(s, op->logits, t, op->scoring);
    if (!op->expert_ids)
        choose_experts(op, t, s);
    double sum = 0;
    for (int64_t j = 0; j < op->top_k; j++) {
        if (op->expert_ids)
            ow_set(op->top_k_index, t * op->top_k + j, ow_get(op->expert_ids, row * op->top_k + j));
        sum += s[ow_view_index(op->top_k_index, t * op->top_k + j)];
    }
    for (int64_t i = t * op->top_k; i < (t + 1) * op->top_k; i++)
        ow_set(op->top_k_weights, i,
               op->scale * s[ow_view_index(op->top_k_index, i)] /
                   (op->normalize ? sum + 1e-20 : 1));
}

opw_status ow_moe_gate_reference(const ow_call *call) {
    const ow_moe_gate op = ow_moe_gate_operands(call);
    return ow_dense_each(call, op.T, 7 * op.E, gate_token, &op);
}

static void gate_token_back(const void *job, int64_t t, double *s) {
    const ow_moe_gate_grad *op = job;
    const bool is_softmax = op->scoring == OW_MOE_SCORING_SOFTMAX;
    double *ds = memset(s + op->E, 0, (size_t)op->E * sizeof *s), sum = 1e-20, mean = 0, all = 0;
    const int64_t first = t * op->top_k, end = first + op->top_k;
    score(s, op->logits, t, op->scoring);
    for (int64_t i = first; i < end; i++)
        sum += s[ow_view_index(op->top_k_index, i)];
    for (int64_t i = first; i < end; i++)
        mean += ow_get(op->top_k_weights_grad, i) * (s[ow_view_index(op->top_k_index, i)] / sum);
    for (int64_t i = first; i < end; i++) {
        const double dw = ow_get(op->top_k_weights_grad, i);
        ds[ow_view_index(op->top_k_index, i)] +=
            op->scale * (op->normalize ? (dw - mean) / sum : dw);
    }
    /* With `normalize` this sum is 0. */
    for (int64_t e = 0; !op->normalize && e < op->E; e++)
        all += ds[e] != 0 ? s[e] * ds[e] : 0;
    for (int64_t e = 0; e < op->E; e++) {
        const double sigmoid = 1 / (1 + exp(-ow_get(op->logits, t * op->E + e)));
        const double slope = op->scoring == OW_MOE_SCORING_SIGMOID ? s[e] * (1 - s[e])
                             : s[e] == 0                           ? 0
                                                                   : sigmoid / (2 * s[e]);
        const double dz = is_softmax ? s[e] * (ds[e] - all) : slope * ds[e];
        ow_set(op->logits_grad, t * op->E + e,
               ds[e] == 0 && (op->normalize || !is_softmax) ? 0 : dz);
    }
}

opw_status ow_moe_gate_grad_reference(const ow_call *call) {
    const ow_moe_gate_grad op = ow_moe_gate_grad_operands(call);
    return ow_dense_each(call, op.T, 2 * op.E, gate_token_back, &op);
}

/* ---- The losses ---- */

/* Leaves the softmax in p and E * f after it. Returns E * sum(f * p). */
static double balance_of(double *p, double *log_sum, const ow_view *logits, const ow_view *counts,
                         int64_t t) {
    const int64_t E = counts->numel;
    double total = 0, balance = 0;
    *log_sum = score(p, logits, t, OW_MOE_SCORING_SOFTMAX);
    for (int64_t e = 0; e < E; e++)
        total += ow_get(counts, e);
    for (int64_t e = 0; e < E; e++) {
        p[E + e] = total != 0 ? (double)E * ow_get(counts, e) / total : 0;
        balance += p[E + e] * p[e];
    }
    return balance;
}

opw_status ow_moe_router_loss_reference(const ow_call *call) {
    const ow_moe_router_loss op = ow_moe_router_loss_operands(call);
    ow_dense dense = ow_dense_open(call, 0);
    double *p = ow_dense_take(&dense, 2, op.E), balance = 0, z = 0, log_sum;
    if (dense.lacks_memory)
        return ow_dense_close(&dense);
    for (int64_t t = 0; op.E && t < op.T; t++) {
        balance += balance_of(p, &log_sum, op.logits, op.expert_count, t) / (double)op.T;
        z += log_sum * log_sum / (double)op.T;
    }
    ow_set(op.balance_loss, 0, balance);
    ow_set(op.z_loss, 0, z);
    return ow_dense_close(&dense);
}

static void loss_token_back(const void *job, int64_t t, double *p) {
    const ow_moe_router_loss_grad *op = job;
    double log_sum;
    const double balance = balance_of(p, &log_sum, op->logits, op->expert_count, t);
    for (int64_t e = 0; e < op->E; e++)
        ow_set(op->logits_grad, t * op->E + e,
               p[e] / (double)op->T *
                   (ow_get(op->balance_loss_grad, 0) * (p[op->E + e] - balance) +
                    ow_get(op->z_loss_grad, 0) * 2 * log_sum));
}

opw_status ow_moe_router_loss_grad_reference(const ow_call *call) {
    const ow_moe_router_loss_grad op = ow_moe_router_loss_grad_operands(call);
    return ow_dense_each(call, op.T, 2 * op.E, loss_token_back, &op);
}
