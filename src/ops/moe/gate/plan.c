/* moe_gate and its gradient. */
#include "ops/moe/gate/best.h"
#include "ops/moe/gate/router.h"
#include "ops/moe/ids.h"

/* Added to the sum of a token's weights, as the op's definition says. */
static const double TINY_SUM = 1e-20;

/* ---- moe_gate ---- */

typedef struct gate_plan {
    ow_router router;
    enum { GIVEN, AMONG_ALL, AMONG_BEST_GROUPS, AMONG_SHORTLIST } search;
} gate_plan;

typedef struct gate_job {
    ow_moe_gate op;
    const gate_plan *plan;
} gate_job;

typedef struct gate_scratch {
    float *scores, *values; /* values = scores + bias, by which experts are chosen */
    uint64_t *best;         /* [top_k] entries */
    uint64_t *best_of_group, *best_groups;
    float *group_totals;
    int64_t *shortlist;
} gate_scratch;

static gate_scratch lay_out_scratch(ow_arena *arena, const gate_job *job) {
    const ow_moe_gate *op = &job->op;
    gate_scratch scratch = {.scores = ow_router_take_scores(arena, &job->plan->router)};
    scratch.values = op->bias ? OW_ARENA_TAKE(arena, float, op->E) : scratch.scores;
    scratch.best = OW_ARENA_TAKE(arena, uint64_t, op->top_k);
    scratch.best_of_group = OW_ARENA_TAKE(arena, uint64_t, op->group_top_k);
    scratch.best_groups = OW_ARENA_TAKE(arena, uint64_t, op->top_groups);
    scratch.group_totals = OW_ARENA_TAKE(arena, float, op->num_groups);
    scratch.shortlist = OW_ARENA_TAKE(arena, int64_t, op->E);
    return scratch;
}

/* Leaves the best `count` of values[first:end] in `places`, best first. */
static void choose(uint64_t *places, int64_t count, const float *values, int64_t first,
                   int64_t end) {
    const ow_best best = ow_best_in(places, count);
    ow_best_offer(best, values, first, end);
    ow_best_sort(best);
}

static void choose_in_best_groups(const ow_moe_gate *op, const gate_scratch *scratch) {
    const int64_t size = op->E / op->num_groups;
    const float *values = scratch->values;
    for (int64_t g = 0; g < op->num_groups; g++) {
        choose(scratch->best_of_group, op->group_top_k, values, g * size, (g + 1) * size);
        float total = 0;
        for (int64_t i = 0; i < op->group_top_k; i++)
            total += values[ow_entry_id(scratch->best_of_group[i])];
        scratch->group_totals[g] = total;
    }
    choose(scratch->best_groups, op->top_groups, scratch->group_totals, 0, op->num_groups);
    const ow_best best = ow_best_in(scratch->best, op->top_k);
    for (int64_t i = 0; i < op->top_groups; i++) {
        const int64_t first = ow_entry_id(scratch->best_groups[i]) * size;
        ow_best_offer(best, values, first, first + size);
    }
    ow_best_sort(best);
}

/* A threshold rules out most experts without a branch. Only the others are sorted. */
static void choose_in_shortlist(const gate_job *job, const gate_scratch *scratch) {
    const float *values = scratch->values;
    const int64_t experts = job->op.E;
    const ow_best best = ow_best_in(scratch->best, job->op.top_k);
    const float threshold = job->plan->router.scorer->threshold(values, experts, best.count);
    int64_t *shortlist = scratch->shortlist, count = 0;
    for (int64_t id = 0; id < experts; id++) {
        shortlist[count] = id;
        count += !(values[id] < threshold);
    }
    for (int64_t i = 0; i < count; i++)
        ow_insert_sorted(best.place, ow_min(best.count, i + 1),
                         ow_entry_for(values[shortlist[i]], shortlist[i]));
}

static void take_given(const ow_moe_gate *op, uint64_t *places, int64_t t) {
    const int64_t row = op->token_ids ? ow_view_index(op->token_ids, t) : t;
    for (int64_t j = 0; j < op->top_k; j++)
        places[j] = ow_entry_for(0, ow_route_id(op->expert_ids, row, j));
}

static void gate_token(const gate_job *job, const gate_scratch *scratch, int64_t t) {
    const ow_moe_gate *op = &job->op;
    const ow_router *router = &job->plan->router;
    const float *scores = scratch->scores;
    const uint64_t *best = scratch->best;
    ow_router_score(router, scratch->scores, op->logits, t);
    if (op->bias) {
        memcpy(scratch->values, scores, (size_t)op->E * sizeof(float));
        ow_accumulate(router->convert, scratch->values, 1, ow_span_of(op->bias, 0), op->E);
    }
    switch (job->plan->search) {
    case GIVEN: take_given(op, scratch->best, t); break;
    case AMONG_ALL: choose(scratch->best, op->top_k, scratch->values, 0, op->E); break;
    case AMONG_BEST_GROUPS: choose_in_best_groups(op, scratch); break;
    case AMONG_SHORTLIST: choose_in_shortlist(job, scratch); break;
    }
    double sum = 0;
    for (int64_t j = 0; j < op->top_k; j++)
        sum += scores[ow_entry_id(best[j])];
    const double factor = op->normalize ? op->scale / (sum + TINY_SUM) : op->scale;
    for (int64_t j = 0; j < op->top_k; j++) {
        const int64_t id = ow_entry_id(best[j]);
        memcpy(ow_route_at(op->top_k_index, t, j), &id, sizeof id);
        ow_store_f32(ow_route_at(op->top_k_weights, t, j), OPW_FLOAT32,
                     (float)(factor * scores[id]));
    }
}

static void gate_tokens(const void *context, ow_worker *worker) {
    const gate_job *job = context;
    const ow_router *router = &job->plan->router;
    OW_ASSUME(worker->scratch);
    const gate_scratch scratch = lay_out_scratch(&(ow_arena){worker->scratch, 0}, job);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = ow_router_start(router, task); t < ow_router_start(router, task + 1); t++)
            gate_token(job, &scratch, t);
}

void ow_moe_gate_plan(opw_plan *plan) {
    const ow_moe_gate op = ow_moe_gate_operands(&plan->call);
    gate_plan *state = OW_PLAN_STATE(plan, gate_plan);
    state->router = ow_router_plan(plan, "gate", op.logits, op.scoring);
    /* A threshold needs more experts than a vector has lanes, and a shortlist is not kept in a
     * heap. */
    const bool has_shortlist = op.E > OW_SCORES_PADDING && op.top_k <= OW_MOST_SORTED;
    state->search = op.expert_ids                   ? GIVEN
                    : op.top_groups < op.num_groups ? AMONG_BEST_GROUPS
                    : has_shortlist                 ? AMONG_SHORTLIST
                                                    : AMONG_ALL;
    lay_out_scratch(&plan->scratch, &(gate_job){op, state});
}

void ow_moe_gate_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const gate_job job = {ow_moe_gate_operands(call), OW_PLAN_STATE(plan, const gate_plan)};
    ow_parallel(team, job.plan->router.tasks, gate_tokens, &job);
}

/* ---- moe_gate_grad ---- */

typedef struct gate_grad_job {
    ow_moe_gate_grad op;
    const ow_router *router;
} gate_grad_job;

typedef struct gate_grad_scratch {
    float *scores, *grad;
} gate_grad_scratch;

static gate_grad_scratch lay_out_grad_scratch(ow_arena *arena, const ow_router *router) {
    float *scores = ow_router_take_scores(arena, router);
    return (gate_grad_scratch){scores, OW_ARENA_TAKE(arena, float, router->experts)};
}

static int64_t chosen(const ow_moe_gate_grad *op, int64_t t, int64_t j) {
    return ow_route_id(op->top_k_index, t, j);
}

static double weight_grad(const ow_moe_gate_grad *op, int64_t t, int64_t j) {
    return ow_load_f32(ow_route_at(op->top_k_weights_grad, t, j), OPW_FLOAT32);
}

/* The derivative of a score s by its own logit, with a softmax's denominator held fixed. That of
 * sqrt(softplus) is sigmoid / 2s, where sigmoid = 1 - e^-softplus; it tends to s / 2. */
static double slope_at(double s, ow_moe_scoring scoring) {
    if (scoring == OW_MOE_SCORING_SQRTSOFTPLUS)
        return s == 0 ? 0 : -expm1(-s * s) / (2 * s);
    return scoring == OW_MOE_SCORING_SOFTMAX ? s : s * (1 - s);
}

/* weight_grad - mean may cancel, so the few sums over the chosen experts are in doubles. */
static void differentiate_token(const gate_grad_job *job, int64_t t, const float *scores,
                                float *grad) {
    const ow_moe_gate_grad *op = &job->op;
    const bool is_softmax = op->scoring == OW_MOE_SCORING_SOFTMAX;
    double sum = 0, mean = 0;
    for (int64_t j = 0; j < op->top_k; j++)
        sum += scores[chosen(op, t, j)];
    const double divisor = op->normalize ? sum + TINY_SUM : 1;
    for (int64_t j = 0; j < op->top_k; j++)
        mean += weight_grad(op, t, j) * (scores[chosen(op, t, j)] / divisor);

    /* `normalize` cancels the softmax's denominator, so then experts not chosen get no gradient. */
    if (is_softmax && !op->normalize)
        for (int64_t e = 0; e < op->E; e++)
            grad[e] = (float)(-op->scale * mean) * scores[e];
    else
        ow_span_zero(ow_f32_span(grad), op->E);
    for (int64_t j = 0; j < op->top_k; j++) {
        const double slope = slope_at(scores[chosen(op, t, j)], op->scoring);
        const double excess = weight_grad(op, t, j) - (op->normalize ? mean : 0);
        grad[chosen(op, t, j)] += (float)(op->scale * slope * excess / divisor);
    }
}

static void differentiate_tokens(const void *context, ow_worker *worker) {
    const gate_grad_job *job = context;
    const ow_router *router = job->router;
    OW_ASSUME(worker->scratch);
    const gate_grad_scratch scratch = lay_out_grad_scratch(&(ow_arena){worker->scratch, 0}, router);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = ow_router_start(router, task); t < ow_router_start(router, task + 1);
             t++) {
            ow_router_score(router, scratch.scores, job->op.logits, t);
            differentiate_token(job, t, scratch.scores, scratch.grad);
            ow_narrow(router->convert, ow_span_of(job->op.logits_grad, t), scratch.grad, job->op.E);
        }
}

void ow_moe_gate_grad_plan(opw_plan *plan) {
    const ow_moe_gate_grad op = ow_moe_gate_grad_operands(&plan->call);
    ow_router *router = OW_PLAN_STATE(plan, ow_router);
    *router = ow_router_plan(plan, "gate_grad", op.logits, op.scoring);
    lay_out_grad_scratch(&plan->scratch, router);
}

void ow_moe_gate_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const gate_grad_job job = {ow_moe_gate_grad_operands(call),
                               OW_PLAN_STATE(plan, const ow_router)};
    if (job.op.logits_grad)
        ow_parallel(team, job.router->tasks, differentiate_tokens, &job);
}
