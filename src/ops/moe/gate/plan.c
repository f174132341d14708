/* moe_gate, moe_router_loss and their gradients. A task is a few tokens. */
#include <inttypes.h>

#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/gate/best.h"
#include "ops/moe/gate/kernel.h"
#include "ops/moe/ids.h"
#include "simd/convert.h"

enum { TASK_TOKENS = 16 };

/* The rows of a worker's scratch. */
enum { SCORES, BIASED, GRADIENT = BIASED, BEST_EXPERTS, BEST_GROUPS, SCRATCH_ROWS };

/* ---- What all four share ---- */

typedef struct router {
    const ow_view *logits;
    int64_t tokens, experts;
    bool is_softmax;
    const ow_converter *convert;
    const ow_scorer *scorer;
} router;

static router router_of(const opw_plan *plan, const ow_view *logits, ow_moe_scoring scoring) {
    return (router){logits,
                    logits->shape[0],
                    logits->shape[1],
                    scoring == OW_MOE_SCORING_SOFTMAX,
                    OW_SIMD_SELECT(ow_convert, &plan->cpu),
                    OW_SIMD_SELECT(ow_moe_scores, &plan->cpu)};
}

static int64_t task_count(const ow_view *logits) {
    return logits->numel ? ow_ceil_div(logits->shape[0], TASK_TOKENS) : 0;
}

static int64_t task_end(const router *of, int64_t task) {
    return ow_min((task + 1) * TASK_TOKENS, of->tokens);
}

/* A row has an 8-byte value for each expert. */
static int64_t row_bytes(int64_t experts) {
    return ow_round_up((experts + OW_SCORES_PADDING) * 8, OW_CACHE_LINE);
}

static void *scratch_row(const router *of, const ow_worker *worker, int row) {
    return worker->scratch + row * row_bytes(of->experts);
}

static void plan_router(opw_plan *plan, const char *kernel) {
    const ow_view *logits = &plan->call.tensor[0];
    plan->kernel = kernel;
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, 6 * (double)logits->numel);
    plan->scratch_bytes = SCRATCH_ROWS * row_bytes(logits->shape[1]);
}

/* Returns logsumexp, for a softmax. */
static float score_token(const router *of, int64_t t, float *scores) {
    ow_widen(of->convert, scores, ow_span_of(of->logits, t), of->experts);
    if (of->is_softmax)
        return of->scorer->softmax(scores, of->experts);
    of->scorer->sigmoid(scores, of->experts);
    return 0;
}

static const double TINY_SUM = 1e-20;

/* ---- moe_gate ---- */

opw_status ow_moe_gate_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_moe_gate op = ow_moe_gate_operands(call);
    const char *name = call->op->info.name;
    const int64_t group = op.E / op.num_groups;
    (void)shapes;
    if (op.E % op.num_groups)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`num_groups` must divide the %" PRId64 " experts, got %" PRId64, op.E,
                       op.num_groups);
    if (op.top_groups > op.num_groups)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`top_groups` must be at most num_groups = %" PRId64 ", got %" PRId64,
                       op.num_groups, op.top_groups);
    if (op.top_k > op.top_groups * group)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`top_k` must be at most the %" PRId64
                       " experts that a token can use, got %" PRId64,
                       op.top_groups * group, op.top_k);
    if (op.group_top_k > group)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`group_top_k` must be at most the %" PRId64
                       " experts of a group, got %" PRId64,
                       group, op.group_top_k);
    return OPW_OK;
}

/* Leaves the best `count` of values[first:end] in `places`, best first. */
static void choose(uint64_t *places, int64_t count, const float *values, int64_t first,
                   int64_t end) {
    const ow_best best = ow_best_in(places, count);
    ow_best_offer(best, values, first, end);
    ow_best_sort(best);
}

typedef struct gate_job {
    ow_moe_gate op;
    router router;
} gate_job;

/* Leaves the best groups in `groups`. */
static void choose_groups(const ow_moe_gate *op, const float *values, float *totals,
                          uint64_t *groups) {
    const int64_t size = op->E / op->num_groups;
    for (int64_t g = 0; g < op->num_groups; g++) {
        choose(groups, op->group_top_k, values, g * size, (g + 1) * size);
        totals[g] = 0;
        for (int64_t i = 0; i < op->group_top_k; i++)
            totals[g] += values[ow_entry_id(groups[i])];
    }
    choose(groups, op->top_groups, totals, 0, op->num_groups);
}

/* Most experts are ruled out a vector at a time. */
static void choose_by_shortlist(const gate_job *job, ow_best best, const float *values,
                                uint64_t *shortlist) {
    const float threshold = job->router.scorer->threshold(values, job->op.E, job->op.top_k);
    int64_t count = 0;
    for (int64_t id = 0; id < job->op.E; id++) {
        shortlist[count] = (uint64_t)id;
        count += !(values[id] < threshold);
    }
    for (int64_t i = 0; i < count; i++)
        ow_insert_sorted(best.place, ow_min(best.count, i + 1),
                         ow_entry_for(values[shortlist[i]], (int64_t)shortlist[i]));
}

static void choose_experts(const gate_job *job, const ow_worker *worker, const float *values,
                           uint64_t *best) {
    const ow_moe_gate *op = &job->op;
    const int64_t size = op->E / op->num_groups;
    uint64_t *groups = scratch_row(&job->router, worker, BEST_GROUPS);
    if (op->top_groups < op->num_groups) {
        choose_groups(op, values, (float *)best, groups); /* `best` is free until then */
        const ow_best experts = ow_best_in(best, op->top_k);
        for (int64_t i = 0; i < op->top_groups; i++) {
            const int64_t first = ow_entry_id(groups[i]) * size;
            ow_best_offer(experts, values, first, first + size);
        }
        ow_best_sort(experts);
    } else if (op->E > OW_SCORES_PADDING && op->top_k <= OW_MOST_SORTED) {
        choose_by_shortlist(job, ow_best_in(best, op->top_k), values, groups);
    } else {
        choose(best, op->top_k, values, 0, op->E);
    }
}

static void gate_tokens(const void *context, ow_worker *worker) {
    const gate_job *job = context;
    const ow_moe_gate *op = &job->op;
    float *scores = scratch_row(&job->router, worker, SCORES);
    float *values = op->bias ? scratch_row(&job->router, worker, BIASED) : scores;
    uint64_t *best = scratch_row(&job->router, worker, BEST_EXPERTS);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = task * TASK_TOKENS; t < task_end(&job->router, task); t++) {
            score_token(&job->router, t, scores);
            if (op->bias) {
                memcpy(values, scores, (size_t)op->E * sizeof(float));
                ow_accumulate(job->router.convert, values, 1, ow_span_of(op->bias, 0), op->E);
            }
            choose_experts(job, worker, values, best);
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
}

void ow_moe_gate_plan(opw_plan *plan) {
    plan_router(plan, "gate");
}

void ow_moe_gate_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    gate_job job = {.op = ow_moe_gate_operands(call)};
    job.router = router_of(plan, job.op.logits, job.op.scoring);
    ow_parallel(team, task_count(job.op.logits), gate_tokens, &job);
}

/* ---- moe_gate_grad ---- */

typedef struct gate_grad_job {
    ow_moe_gate_grad op;
    router router;
} gate_grad_job;

static int64_t chosen(const ow_moe_gate_grad *op, int64_t t, int64_t j) {
    return ow_load_index(ow_route_at(op->top_k_index, t, j), OPW_INT64);
}

static double weight_grad(const ow_moe_gate_grad *op, int64_t t, int64_t j) {
    return ow_load_f32(ow_route_at(op->top_k_weights_grad, t, j), OPW_FLOAT32);
}

/* The differences cancel, so the few sums over the chosen experts are in doubles. */
static void differentiate_token(const gate_grad_job *job, int64_t t, const float *scores,
                                float *grad) {
    const ow_moe_gate_grad *op = &job->op;
    const bool is_softmax = job->router.is_softmax;
    double sum = 0, mean = 0;
    for (int64_t j = 0; j < op->top_k; j++)
        sum += scores[chosen(op, t, j)];
    const double divisor = op->normalize ? sum + TINY_SUM : 1;
    for (int64_t j = 0; j < op->top_k; j++)
        mean += weight_grad(op, t, j) * (scores[chosen(op, t, j)] / divisor);

    /* Dividing by the sum cancels the softmax's own, and with it the experts not chosen. */
    if (is_softmax && !op->normalize)
        for (int64_t e = 0; e < op->E; e++)
            grad[e] = (float)(-op->scale * mean) * scores[e];
    else
        ow_span_zero(ow_f32_span(grad), op->E);
    for (int64_t j = 0; j < op->top_k; j++) {
        const double s = scores[chosen(op, t, j)], slope = is_softmax ? s : s * (1 - s);
        const double excess = weight_grad(op, t, j) - (op->normalize ? mean : 0);
        grad[chosen(op, t, j)] += (float)(op->scale * slope * excess / divisor);
    }
}

static void differentiate_tokens(const void *context, ow_worker *worker) {
    const gate_grad_job *job = context;
    float *scores = scratch_row(&job->router, worker, SCORES);
    float *grad = scratch_row(&job->router, worker, GRADIENT);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = task * TASK_TOKENS; t < task_end(&job->router, task); t++) {
            score_token(&job->router, t, scores);
            differentiate_token(job, t, scores, grad);
            ow_narrow(job->router.convert, ow_span_of(job->op.logits_grad, t), grad, job->op.E);
        }
}

opw_status ow_moe_gate_grad_check(const ow_call *call) {
    const ow_moe_gate_grad op = ow_moe_gate_grad_operands(call);
    return ow_ids_check(op.top_k_index, 0, op.E - 1, call->op->info.name, "top_k_index");
}

void ow_moe_gate_grad_plan(opw_plan *plan) {
    plan_router(plan, "gate_grad");
}

void ow_moe_gate_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    gate_grad_job job = {.op = ow_moe_gate_grad_operands(call)};
    job.router = router_of(plan, job.op.logits, job.op.scoring);
    if (job.op.logits_grad)
        ow_parallel(team, task_count(job.op.logits), differentiate_tokens, &job);
}

/* ---- moe_router_loss and its gradient ---- */

typedef struct losses {
    double balance, z;
} losses;

typedef struct loss_job {
    router router;
    float *load;   /* E * f */
    losses *sums;  /* of each task */
    losses factor; /* of each token's losses in the gradient */
    const ow_view *logits_grad;
} loss_job;

static loss_job loss_job_of(const opw_plan *plan, const ow_view *logits, const ow_view *counts,
                            char *shared) {
    float *load = (float *)shared;
    double total = 0;
    for (int64_t e = 0; e < counts->numel; e++)
        total += (double)ow_view_index(counts, e);
    for (int64_t e = 0; e < counts->numel; e++)
        load[e] =
            total ? (float)((double)ow_view_index(counts, e) / total * (double)counts->numel) : 0;
    return (loss_job){.router = router_of(plan, logits, OW_MOE_SCORING_SOFTMAX),
                      .load = load,
                      .sums = (losses *)(shared + row_bytes(counts->numel))};
}

static void visit_tokens(const void *context, ow_worker *worker) {
    const loss_job *job = context;
    const router *of = &job->router;
    float *p = scratch_row(of, worker, SCORES);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        losses sum = {0};
        for (int64_t t = task * TASK_TOKENS; t < task_end(of, task); t++) {
            const float log_sum = score_token(of, t, p);
            const float balance =
                ow_dot(of->convert, ow_f32_span(job->load), ow_f32_span(p), of->experts);
            sum.balance += balance;
            sum.z += (double)log_sum * log_sum;
            if (!job->logits_grad)
                continue;
            const float slope = (float)job->factor.balance;
            const float shift = (float)(2 * job->factor.z * log_sum);
            for (int64_t e = 0; e < of->experts; e++)
                p[e] *= slope * (job->load[e] - balance) + shift;
            ow_narrow(of->convert, ow_span_of(job->logits_grad, t), p, of->experts);
        }
        job->sums[task] = sum;
    }
}

opw_status ow_moe_router_loss_check(const ow_call *call) {
    return ow_ids_check(&call->tensor[1], 0, INT64_MAX, call->op->info.name, "expert_count");
}

opw_status ow_moe_router_loss_grad_check(const ow_call *call) {
    return ow_moe_router_loss_check(call);
}

void ow_moe_router_loss_plan(opw_plan *plan) {
    const ow_view *logits = &plan->call.tensor[0];
    plan_router(plan, "router_loss");
    plan->shared_bytes = row_bytes(logits->shape[1]) + task_count(logits) * (int64_t)sizeof(losses);
}

void ow_moe_router_loss_grad_plan(opw_plan *plan) {
    ow_moe_router_loss_plan(plan);
}

void ow_moe_router_loss_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_router_loss op = ow_moe_router_loss_operands(call);
    const loss_job job = loss_job_of(plan, op.logits, op.expert_count, team->shared);
    ow_parallel(team, task_count(op.logits), visit_tokens, &job);
    losses mean = {0};
    for (int64_t task = 0; task < task_count(op.logits); task++) {
        mean.balance += job.sums[task].balance / (double)op.T;
        mean.z += job.sums[task].z / (double)op.T;
    }
    ow_store_f32(op.balance_loss->data, OPW_FLOAT32, (float)mean.balance);
    ow_store_f32(op.z_loss->data, OPW_FLOAT32, (float)mean.z);
}

void ow_moe_router_loss_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_router_loss_grad op = ow_moe_router_loss_grad_operands(call);
    if (!op.logits_grad || !op.logits->numel)
        return;
    loss_job job = loss_job_of(plan, op.logits, op.expert_count, team->shared);
    job.factor = (losses){ow_load_f32(op.balance_loss_grad->data, OPW_FLOAT32) / (double)op.T,
                          ow_load_f32(op.z_loss_grad->data, OPW_FLOAT32) / (double)op.T};
    job.logits_grad = op.logits_grad;
    ow_parallel(team, task_count(op.logits), visit_tokens, &job);
}
