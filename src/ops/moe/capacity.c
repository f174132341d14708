/* prune_gate_by_capacity and the other four ops that Paddle builds its routing from. */
#include <inttypes.h>

#include "core/half.h"
#include "core/status.h"
#include "ops/moe/generated.h"
#include "ops/moe/ids.h"

static void plan_tally(opw_plan *plan, const char *kernel, int64_t ids, int64_t experts) {
    plan->kernel = kernel;
    plan->threads = ow_tally_threads(ids, experts, plan->threads);
    plan->shared_bytes = ow_tally_bytes(ids, experts, plan->threads);
}

static opw_status expect_elements(const ow_call *call, const ow_view *expert_count,
                                  int64_t n_expert, int64_t n_worker) {
    if (expert_count->numel % n_worker || expert_count->numel / n_worker != n_expert)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`expert_count` must have n_expert * n_worker = %" PRId64 " * %" PRId64
                       " elements, got %" PRId64,
                       n_expert, n_worker, expert_count->numel);
    return OPW_OK;
}

/* Counts and positions of `ids` must fit the dtype of the result. */
static opw_status expect_countable(const ow_call *call, const char *name, const ow_view *ids,
                                   opw_dtype result) {
    if (result == OPW_INT32 && ids->numel > INT32_MAX)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`%s` has %" PRId64 " elements, too many for a result of int32", name,
                       ids->numel);
    return OPW_OK;
}

/* ---- prune_gate_by_capacity ---- */

opw_status ow_prune_gate_by_capacity_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    (void)shapes;
    return expect_elements(call, op.expert_count, op.n_expert, op.n_worker);
}

opw_status ow_prune_gate_by_capacity_check(const ow_call *call) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    return ow_ids_check(op.gate_idx, -1, op.expert_count->numel - 1, call->op->info.name,
                        "gate_idx");
}

void ow_prune_gate_by_capacity_plan(opw_plan *plan) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(&plan->call);
    plan_tally(plan, "prune", op.gate_idx->numel, op.expert_count->numel);
}

typedef struct prune_job {
    ow_prune_gate_by_capacity op;
    ow_tally tally;
} prune_job;

static void prune_parts(const void *context, ow_worker *worker) {
    const prune_job *job = context;
    const int64_t experts = job->tally.experts;
    int64_t kept[OW_ID_PIECE];
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        /* Routes so far less the quota: a route stays while that is negative. */
        int64_t *excess = ow_tally_before(&job->tally, part);
        for (int64_t e = 0; e < experts; e++)
            excess[e] -= ow_max(ow_view_index(job->op.expert_count, e), 0);
        const int64_t end = ow_tally_start(&job->tally, part + 1);
        for (int64_t first = ow_tally_start(&job->tally, part); first < end; first += OW_ID_PIECE) {
            const int64_t count = ow_min(OW_ID_PIECE, end - first);
            const int64_t *ids = ow_ids_load(job->op.gate_idx, first, count, kept);
            for (int64_t i = 0; i < count; i++) {
                const int64_t id = ids[i];
                kept[i] = ow_is_expert(id, experts) ? id | -(int64_t)(excess[id]++ >= 0) : -1;
            }
            ow_ids_store(job->op.out_gate_idx, first, count, kept);
        }
    }
}

void ow_prune_gate_by_capacity_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    prune_job job = {.op = ow_prune_gate_by_capacity_operands(call)};
    job.tally =
        ow_tally_in(team->shared, job.op.gate_idx, job.op.expert_count->numel, plan->threads);
    ow_tally_count(&job.tally, job.tally.parts - 1, team);
    ow_parallel(team, job.tally.parts, prune_parts, &job);
}

/* ---- number_count ---- */

opw_status ow_number_count_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *numbers = ow_number_count_operands(call).numbers;
    (void)shapes;
    return expect_countable(call, "numbers", numbers, numbers->dtype);
}

void ow_number_count_plan(opw_plan *plan) {
    const ow_number_count op = ow_number_count_operands(&plan->call);
    plan_tally(plan, "count", op.numbers->numel, op.upper_range);
}

void ow_number_count_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_number_count op = ow_number_count_operands(call);
    const ow_tally tally = ow_tally_in(team->shared, op.numbers, op.upper_range, plan->threads);
    ow_tally_count(&tally, tally.parts, team);
    ow_ids_store(op.out, 0, op.upper_range, ow_tally_before(&tally, tally.parts));
}

/* ---- limit_by_capacity ---- */

opw_status ow_limit_by_capacity_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_limit_by_capacity op = ow_limit_by_capacity_operands(call);
    (void)shapes;
    return expect_elements(call, op.expert_count, op.n_expert, op.n_worker);
}

void ow_limit_by_capacity_plan(opw_plan *plan) {
    plan->kernel = "limit";
    plan->threads = 1;
}

void ow_limit_by_capacity_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_limit_by_capacity op = ow_limit_by_capacity_operands(call);
    (void)plan;
    (void)team;
    for (int64_t e = 0; e < op.n_expert; e++) {
        int64_t left = ow_max(ow_view_index(op.capacity, e), 0);
        for (int64_t at = e; at < op.out->numel; at += op.n_expert) {
            const int64_t grant = ow_min(ow_max(ow_view_index(op.expert_count, at), 0), left);
            ow_ids_store(op.out, at, 1, &grant);
            left -= grant;
        }
    }
}

/* ---- assign_pos ---- */

opw_status ow_assign_pos_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    if (op.eff_num_len && op.eff_num_len->numel != 1)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`eff_num_len` must have one element, got %" PRId64, op.eff_num_len->numel);
    ow_dim routes = ow_dim_constant(1);
    for (int axis = 0; axis < op.x->rank; axis++)
        routes = ow_dim_apply(shapes, routes, OW_MULTIPLY, ow_dim_of(call, op.x, axis));
    ow_shapes_bind(shapes, "routes", routes);
    return expect_countable(call, "x", op.x, op.cum_count->dtype);
}

/* A check has no workspace, so it counts on the stack, this many experts at a time. */
enum { CHECKED_EXPERTS = 2048 };

static void count_some(int64_t *counts, const ow_view *ids, int64_t first_expert) {
    int64_t buffer[OW_ID_PIECE];
    for (int64_t first = 0; first < ids->numel; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, ids->numel - first);
        const int64_t *id = ow_ids_load(ids, first, count, buffer);
        for (int64_t i = 0; i < count; i++)
            if (id[i] >= first_expert && id[i] - first_expert < CHECKED_EXPERTS)
                counts[id[i] - first_expert]++;
    }
}

opw_status ow_assign_pos_check(const ow_call *call) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    const char *name = call->op->info.name;
    OW_TRY(ow_ids_check(op.x, INT64_MIN, op.E - 1, name, "x"));
    int64_t total = 0;
    for (int64_t first = 0; first < op.E; first += CHECKED_EXPERTS) {
        int64_t counts[CHECKED_EXPERTS] = {0};
        count_some(counts, op.x, first);
        for (int64_t e = first; e < ow_min(first + CHECKED_EXPERTS, op.E); e++) {
            total += counts[e - first];
            if (ow_view_index(op.cum_count, e) != total)
                return ow_fail(OPW_ERROR_ARGUMENT, name,
                               "`cum_count[%" PRId64 "]` must be %" PRId64
                               " to agree with `x`, got %" PRId64,
                               e, total, ow_view_index(op.cum_count, e));
        }
    }
    if (op.eff_num_len && ow_view_index(op.eff_num_len, 0) != total)
        return ow_fail(OPW_ERROR_ARGUMENT, name,
                       "`eff_num_len` must be %" PRId64 " to agree with `x`, got %" PRId64, total,
                       ow_view_index(op.eff_num_len, 0));
    return OPW_OK;
}

void ow_assign_pos_plan(opw_plan *plan) {
    const ow_assign_pos op = ow_assign_pos_operands(&plan->call);
    plan->kernel = "sort";
    plan->threads = ow_tally_threads(op.routes, op.E, plan->threads);
    plan->shared_bytes = ow_routes_bytes(op.routes, op.E, plan->threads);
}

void ow_assign_pos_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    const ow_routes sorted = ow_routes_sort(team->shared, op.x, op.E, team);
    (void)plan;
    for (int64_t row = sorted.rows; row < op.routes; row++)
        sorted.route[row] = -1;
    ow_ids_store(op.out, 0, op.routes, sorted.route);
}

/* ---- random_routing ---- */

static double load_real(const char *from, opw_dtype dtype) {
    double wide;
    if (dtype == OPW_FLOAT64)
        return memcpy(&wide, from, sizeof wide), wide;
    return ow_load_f32(from, dtype);
}

static void route_pieces(const void *job, ow_worker *worker) {
    const ow_random_routing *op = job;
    const ow_view *value = op->topk_value;
    int64_t buffer[OW_ID_PIECE], kept[OW_ID_PIECE];
    for (int64_t piece; (piece = ow_next_task(worker)) >= 0;) {
        const int64_t first = piece * OW_ID_PIECE, count = ow_min(OW_ID_PIECE, 2 * op->T - first);
        const int64_t *id = ow_ids_load(op->topk_idx, first, count, buffer);
        for (int64_t i = 0, t = first / 2; i < count; i += 2, t++) {
            const double second =
                load_real(value->data + t * value->stride[0] + value->stride[1], value->dtype);
            const double prob =
                load_real(op->prob->data + t * op->prob->stride[0], op->prob->dtype);
            kept[i] = id[i];
            kept[i + 1] = id[i + 1] | -(int64_t)(2 * second < prob);
        }
        ow_ids_store(op->out, first, count, kept);
    }
}

void ow_random_routing_plan(opw_plan *plan) {
    plan->kernel = "route";
    plan->threads =
        ow_threads_worth(plan->threads, 6 * (double)ow_random_routing_operands(&plan->call).T);
}

void ow_random_routing_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_random_routing op = ow_random_routing_operands(call);
    (void)plan;
    ow_parallel(team, ow_ceil_div(2 * op.T, OW_ID_PIECE), route_pieces, &op);
}
