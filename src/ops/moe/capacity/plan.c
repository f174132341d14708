/* prune_gate_by_capacity and the other four ops that Paddle builds its routing from. */
#include "base/half.h"
#include "generated/moe.h"
#include "ops/moe/ids.h"

/* ---- prune_gate_by_capacity ---- */

/* Pruning a part needs the counts of the parts before it. So the first needs none, and the last
 * need not be counted. With one part more than threads, all threads are busy in both passes: first
 * one prunes part 0 while the others count, then all prune the rest. */
static ow_tally lay_out_pruning(ow_arena *arena, const ow_prune_gate_by_capacity *op, int threads) {
    return ow_tally_take(arena, op->expert_count->numel, threads + 1);
}

void ow_prune_gate_by_capacity_plan(opw_plan *plan) {
    const ow_prune_gate_by_capacity op = ow_prune_gate_by_capacity_operands(&plan->call);
    plan->kernel = "prune";
    plan->threads = ow_tally_threads(op.gate_idx->numel, op.expert_count->numel, plan->threads);
    lay_out_pruning(&plan->shared, &op, plan->threads);
}

typedef struct prune_job {
    ow_prune_gate_by_capacity op;
    ow_tally tally; /* counts minus quotas: a route stays if its expert's is still negative */
} prune_job;

/* Branch-free: the sign of `excess` selects the id or -1. */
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
    const bool is_dense = ow_view_is_dense(ids) && ow_view_is_dense(out);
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
    prune_job job = {op, lay_out_pruning(&(ow_arena){team->shared, 0}, &op, plan->threads)};
    ow_tally_begin(&job.tally, op.gate_idx);
    for (int64_t e = 0; e < job.tally.experts; e++)
        ow_tally_before(&job.tally, 1)[e] = -ow_max(ow_view_index(op.expert_count, e), 0);
    ow_parallel(team, job.tally.parts - 1, prune_first_or_count, &job);
    ow_tally_accumulate(&job.tally);
    ow_parallel(team, job.tally.parts - 1, prune_the_rest, &job);
}

/* ---- number_count ---- */

void ow_number_count_plan(opw_plan *plan) {
    const ow_number_count op = ow_number_count_operands(&plan->call);
    plan->kernel = "count";
    plan->threads = ow_tally_threads(op.numbers->numel, op.upper_range, plan->threads);
    ow_tally_take(&plan->shared, op.upper_range, plan->threads);
}

void ow_number_count_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_number_count op = ow_number_count_operands(call);
    ow_tally tally = ow_tally_take(&(ow_arena){team->shared, 0}, op.upper_range, plan->threads);
    ow_tally_begin(&tally, op.numbers);
    ow_tally_count(&tally, team);
    ow_ids_store(op.out, 0, op.upper_range, ow_tally_before(&tally, tally.parts));
}

/* ---- limit_by_capacity ---- */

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

void ow_assign_pos_plan(opw_plan *plan) {
    const ow_assign_pos op = ow_assign_pos_operands(&plan->call);
    plan->kernel = "sort";
    plan->threads = ow_tally_threads(op.routes, op.E, plan->threads);
    ow_routes_take(&plan->shared, op.routes, op.E, plan->threads);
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
    enum { CYCLES_PER_TOKEN = 6 };
    const ow_random_routing op = ow_random_routing_operands(&plan->call);
    plan->kernel = "route";
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_TOKEN * (double)op.T);
}

void ow_random_routing_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_random_routing op = ow_random_routing_operands(call);
    (void)plan;
    ow_parallel(team, ow_ceil_div(2 * op.T, OW_ID_PIECE), route_pieces, &op);
}
