/* prune_gate_by_capacity and the other four ops that Paddle builds its routing from. */
#include <inttypes.h>

#include "base/half.h"
#include "base/status.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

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

/* The first part needs no counts, and the last gives none. So with a part more than threads, all of
 * them are busy in both rounds: one prunes the first part while the others count, then all prune.
 */
static int64_t prune_parts(const opw_plan *plan) {
    return plan->threads + 1;
}

void ow_prune_gate_by_capacity_plan(opw_plan *plan) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(&plan->call);
    plan->kernel = "prune";
    plan->threads = ow_tally_threads(op.gate_idx->numel, op.expert_count->numel, plan->threads);
    plan->shared_bytes = ow_tally_bytes(prune_parts(plan), op.expert_count->numel);
}

typedef struct prune_job {
    ow_prune_gate_by_capacity op;
    ow_tally tally; /* less the quotas, so a route stays while its slot is negative */
} prune_job;

OW_INLINE void prune_batch(char *kept, const char *ids, opw_dtype dtype, int count, int64_t *excess,
                           int64_t experts) {
    const int64_t size = ow_dtype_size(dtype);
    int64_t slot[OW_ID_BATCH];
    OW_UNROLL
    for (int i = 0; i < count; i++)
        slot[i] = ow_tally_slot(ow_load_index(ids + i * size, dtype), experts);
    OW_UNROLL
    for (int i = 0; i < count; i++) {
        const int64_t result = slot[i] | ~(excess[slot[i]]++ >> 63);
        memcpy(kept + i * size, &result, (size_t)size);
    }
}

OW_INLINE void prune_ids(char *kept, const char *ids, opw_dtype dtype, int64_t count,
                         int64_t *excess, int64_t experts) {
    const int64_t size = ow_dtype_size(dtype);
    int64_t i = 0;
    for (; i + OW_ID_BATCH <= count; i += OW_ID_BATCH)
        prune_batch(kept + i * size, ids + i * size, dtype, OW_ID_BATCH, excess, experts);
    for (; i < count; i++)
        prune_batch(kept + i * size, ids + i * size, dtype, 1, excess, experts);
}

static void prune_part(const prune_job *job, int64_t part, int64_t *excess) {
    const ow_view *ids = job->op.gate_idx, *out = job->op.out_gate_idx;
    const int64_t experts = job->tally.experts, end = ow_tally_start(&job->tally, part + 1);
    const bool is_dense = ow_ids_are_dense(ids) && ow_ids_are_dense(out);
    int64_t buffer[OW_ID_PIECE];
    for (int64_t first = ow_tally_start(&job->tally, part); first < end; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, end - first),
                      at = first * ow_dtype_size(ids->dtype);
        if (!is_dense) {
            prune_ids((char *)buffer, (const char *)ow_ids_load(ids, first, count, buffer),
                      OPW_INT64, count, excess, experts);
            ow_ids_store(out, first, count, buffer);
        } else if (ids->dtype == OPW_INT32) {
            prune_ids(out->data + at, ids->data + at, OPW_INT32, count, excess, experts);
        } else {
            prune_ids(out->data + at, ids->data + at, OPW_INT64, count, excess, experts);
        }
    }
}

static void prune_first_or_count(const void *context, ow_worker *worker) {
    const prune_job *job = context;
    for (int64_t part; (part = ow_next_task(worker)) >= 0;)
        if (part == 0)
            prune_part(job, 0, ow_tally_before(&job->tally, 1));
        else
            ow_tally_count_part(&job->tally, part);
}

static void prune_the_rest(const void *context, ow_worker *worker) {
    const prune_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        prune_part(job, task + 1, ow_tally_before(&job->tally, task + 1));
}

void ow_prune_gate_by_capacity_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(call);
    const prune_job job = {
        op, ow_tally_in(team->shared, op.gate_idx, op.expert_count->numel, prune_parts(plan))};
    for (int64_t e = 0; e < job.tally.experts; e++)
        ow_tally_before(&job.tally, 1)[e] = -ow_max(ow_view_index(op.expert_count, e), 0);
    ow_parallel(team, job.tally.parts - 1, prune_first_or_count, &job);
    ow_tally_accumulate(&job.tally);
    ow_parallel(team, job.tally.parts - 1, prune_the_rest, &job);
}

/* ---- number_count ---- */

opw_status ow_number_count_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_view *numbers = ow_number_count_operands(call).numbers;
    (void)shapes;
    return expect_countable(call, "numbers", numbers, numbers->dtype);
}

void ow_number_count_plan(opw_plan *plan) {
    const ow_number_count op = ow_number_count_operands(&plan->call);
    plan->kernel = "count";
    plan->threads = ow_tally_threads(op.numbers->numel, op.upper_range, plan->threads);
    plan->shared_bytes = ow_tally_bytes(plan->threads, op.upper_range);
}

void ow_number_count_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_number_count op = ow_number_count_operands(call);
    const ow_tally tally = ow_tally_in(team->shared, op.numbers, op.upper_range, plan->threads);
    ow_tally_count(&tally, team);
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
    ow_shapes_bind(shapes, OW_MOE_routes, routes);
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
    ow_arena arena = {0};
    ow_routes_take(&arena, op.routes, op.E, plan->threads);
    plan->shared_bytes = arena.used;
}

void ow_assign_pos_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_assign_pos op = ow_assign_pos_operands(call);
    ow_routes sorted = ow_routes_take(&(ow_arena){team->shared, 0}, op.routes, op.E, plan->threads);
    ow_routes_sort(&sorted, op.x, team);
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
            const double second = load_real(ow_route_at(value, t, 1), value->dtype);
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
