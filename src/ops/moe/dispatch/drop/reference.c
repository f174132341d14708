#include <stdlib.h>

#include "base/element.h"
#include "base/status.h"
#include "generated/moe.h"
#include "ops/rank.h"

typedef struct contender {
    int64_t expert, route;
    double priority;
} contender;

static int by_expert_and_rank(const void *left, const void *right) {
    const contender *a = left, *b = right;
    if (a->expert != b->expert)
        return a->expert < b->expert ? -1 : 1;
    return ow_ranks_before(b->priority, b->route, a->priority, a->route) -
           ow_ranks_before(a->priority, a->route, b->priority, b->route);
}

static double kept_sum(const ow_view *kept_index, const ow_view *weights, int64_t t) {
    double sum = 0;
    for (int64_t i = t * weights->shape[1]; i < (t + 1) * weights->shape[1]; i++)
        sum += ow_get(kept_index, i) >= 0 ? ow_get(weights, i) : 0;
    return sum;
}

opw_status ow_moe_drop_routes_reference(const ow_call *call) {
    const ow_moe_drop_routes op = ow_moe_drop_routes_operands(call);
    const int64_t routes = op.top_k_index->numel;
    contender *queue = calloc((size_t)routes + 1, sizeof *queue);
    if (!queue)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, call->op->info.name, "no memory for the routes");
    for (int64_t i = 0; i < routes; i++)
        queue[i] =
            (contender){ow_view_index(op.top_k_index, i), i,
                        op.drop_policy == OW_MOE_DROP_POLICY_WEIGHT   ? ow_get(op.top_k_weights, i)
                        : op.drop_policy == OW_MOE_DROP_POLICY_CHOICE ? (double)-(i % op.k)
                                                                      : 0};
    qsort(queue, (size_t)routes, sizeof *queue, by_expert_and_rank);
    for (int64_t i = 0; i < routes; i++) {
        const int64_t e = queue[i].expert;
        const bool is_full = i >= op.capacity && queue[i - op.capacity].expert == e;
        ow_set(op.kept_index, queue[i].route, is_full || e == op.num_experts ? -1 : (double)e);
    }
    for (int64_t i = 0; i < routes; i++) {
        const double sum = op.renormalize ? kept_sum(op.kept_index, op.top_k_weights, i / op.k) : 1;
        const double weight = ow_get(op.top_k_weights, i) / (sum < 0x1p-23 ? 0x1p-23 : sum);
        ow_set(op.kept_weights, i, ow_get(op.kept_index, i) >= 0 ? weight : 0);
    }
    free(queue);
    return OPW_OK;
}

opw_status ow_moe_drop_routes_grad_reference(const ow_call *call) {
    const ow_moe_drop_routes_grad op = ow_moe_drop_routes_grad_operands(call);
    for (int64_t i = 0; op.top_k_weights_grad && i < op.T * op.k; i++) {
        const int64_t t = i / op.k;
        const double sum = kept_sum(op.kept_index, op.top_k_weights, t);
        double grad = ow_get(op.kept_weights_grad, i), mean = 0;
        for (int64_t j = t * op.k; j < (t + 1) * op.k; j++)
            if (ow_get(op.kept_index, j) >= 0)
                mean += ow_get(op.kept_weights_grad, j) * (ow_get(op.top_k_weights, j) / sum);
        if (op.renormalize)
            grad = sum < 0x1p-23 ? grad / 0x1p-23 : (grad - mean) / sum;
        ow_set(op.top_k_weights_grad, i, ow_get(op.kept_index, i) >= 0 ? grad : 0);
    }
    return OPW_OK;
}
