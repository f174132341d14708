/* What the gate, the losses and their gradients share: a task is a few tokens. */
#ifndef OW_OPS_MOE_GATE_ROUTER_H
#define OW_OPS_MOE_GATE_ROUTER_H

#include "generated/moe.h"
#include "ops/moe/gate/kernel.h"
#include "simd/convert.h"

typedef struct ow_router {
    int64_t tokens, experts, tasks;
    ow_moe_scoring scoring;
    const ow_converter *convert;
    const ow_scorer *scorer;
} ow_router;

/* Also sets the plan's kernel and threads. */
static inline ow_router ow_router_plan(opw_plan *plan, const char *kernel, const ow_view *logits,
                                       ow_moe_scoring scoring) {
    enum { CYCLES_PER_LOGIT = 6 };
    plan->kernel = kernel;
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_LOGIT * (double)logits->numel);
    return (ow_router){
        .tokens = logits->shape[0],
        .experts = logits->shape[1],
        .tasks = logits->numel ? ow_ceil_div(logits->shape[0], OW_ROUTER_TASK_TOKENS) : 0,
        .scoring = scoring,
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
        .scorer = OW_SIMD_SELECT(ow_moe_scores, &plan->cpu),
    };
}

/* The first token of a task. Past the last task, it is the total. */
static inline int64_t ow_router_start(const ow_router *router, int64_t task) {
    return ow_min(task * OW_ROUTER_TASK_TOKENS, router->tokens);
}

static inline float *ow_router_take_scores(ow_arena *arena, const ow_router *router) {
    return OW_ARENA_TAKE(arena, float, router->experts + OW_SCORES_PADDING);
}

/* Scores token t. */
static inline void ow_router_score(const ow_router *router, float *scores, const ow_view *logits,
                                   int64_t t) {
    ow_widen(router->convert, scores, ow_span_of(logits, t), router->experts);
    if (router->scoring == OW_MOE_SCORING_SOFTMAX)
        router->scorer->softmax(scores, router->experts);
    else if (router->scoring == OW_MOE_SCORING_SIGMOID)
        router->scorer->sigmoid(scores, router->experts);
    else
        router->scorer->sqrt_softplus(scores, router->experts);
}

#endif
