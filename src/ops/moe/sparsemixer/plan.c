/* A task is one token. There are few experts, and few of them pass the threshold: no vectors. */
#include <math.h>

#include "generated/moe.h"
#include "ops/ids.h"
#include "ops/rank.h"

void ow_moe_sparsemixer_plan(opw_plan *plan) {
    enum { CYCLES_PER_LOGIT = 20 };
    const ow_view *logits = ow_moe_sparsemixer_operands(&plan->call).logits;
    plan->kernel = "sparsemixer";
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_LOGIT * (double)logits->numel);
}

static float logit_of(const ow_view *logits, int64_t token, int64_t expert) {
    return ow_load_f32(ow_view_row(logits, token) + expert * logits->stride[1], logits->dtype);
}

/* The best expert but `taken`, and its weight. */
static int64_t choose(const ow_moe_sparsemixer *op, int64_t token, int64_t taken, float *weight) {
    int64_t best = 0;
    uint32_t best_key = 0;
    for (int64_t e = 0; e < op->E; e++) {
        const uint32_t key = ow_rank_key(logit_of(op->logits, token, e));
        if (e != taken && key > best_key)
            best = e, best_key = key;
    }
    const double m = logit_of(op->logits, token, best);
    double total = 0;
    for (int64_t e = 0; e < op->E; e++) {
        const double z = logit_of(op->logits, token, e);
        const bool is_far = (m - z) / (fabs(z) > m ? fabs(z) : m) > 2 * op->jitter_eps;
        if (e != taken && !is_far)
            total += exp(z - m);
    }
    *weight = (float)(1 / total);
    return best;
}

static void route_tokens(const void *job, ow_worker *worker) {
    const ow_moe_sparsemixer *op = job;
    for (int64_t token; (token = ow_next_task(worker)) >= 0;) {
        int64_t expert = -1;
        for (int64_t route = 2 * token; route < 2 * token + 2; route++) {
            float weight;
            expert = choose(op, token, expert, &weight);
            ow_ids_store(op->top_k_index, route, 1, &expert);
            ow_store_f32(ow_view_element(op->top_k_weights, route), OPW_FLOAT32, weight);
        }
    }
}

void ow_moe_sparsemixer_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_sparsemixer op = ow_moe_sparsemixer_operands(call);
    (void)plan;
    ow_parallel(team, op.T, route_tokens, &op);
}
