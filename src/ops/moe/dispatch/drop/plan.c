/* moe_drop_routes and its gradient. Three passes: sort the routes by expert; for each expert, mark
 * the routes that it keeps; for each token, write its marked routes. */
#include <float.h>

#include "generated/moe.h"
#include "ops/moe/ids.h"
#include "ops/rank.h"

enum { TASK_TOKENS = 256, CYCLES_PER_ROUTE = 10 };

static float weight_at(const ow_view *routes, int64_t t, int64_t j) {
    return ow_load_f32(ow_route_at(routes, t, j), routes->dtype);
}

static int64_t token_tasks(const ow_view *routes) {
    return routes->numel ? ow_ceil_div(routes->shape[0], TASK_TOKENS) : 0;
}

/* max(sum, 2^-23), but NaN for NaN. */
static double divisor_for(double sum) {
    return sum < FLT_EPSILON ? FLT_EPSILON : sum;
}

/* ---- moe_drop_routes ---- */

typedef struct drop_job {
    ow_moe_drop_routes op;
    bool by_choice, by_weight;
    ow_routes routes; /* numbered j * T + t if `by_choice`, so that first choices sort first */
    uint32_t *keys;   /* of the weights, in sorted order */
    bool *is_kept;    /* of each route */
} drop_job;

/* Radix select: the `*rank`-th largest key, counted from 1. Leaves in `*rank` how many keys equal
 * to that one are among the `*rank` largest. */
static uint32_t select_key(const uint32_t *keys, int64_t count, int64_t *rank) {
    uint32_t found = 0, found_mask = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int64_t histogram[256] = {0};
        for (int64_t i = 0; i < count; i++)
            histogram[keys[i] >> shift & 255] += (keys[i] & found_mask) == found;
        uint32_t byte = 255;
        for (; *rank > histogram[byte]; byte--)
            *rank -= histogram[byte];
        found |= byte << shift;
        found_mask |= 255u << shift;
    }
    return found;
}

static void keep_heaviest(const drop_job *job, int64_t first, int64_t count) {
    const int64_t *route = job->routes.route + first, k = job->op.k;
    uint32_t *keys = job->keys + first;
    for (int64_t i = 0; i < count; i++)
        keys[i] = ow_rank_key(weight_at(job->op.top_k_weights, route[i] / k, route[i] % k));
    int64_t ties = job->op.capacity;
    const uint32_t lightest = select_key(keys, count, &ties);
    for (int64_t i = 0; i < count; i++)
        job->is_kept[route[i]] = keys[i] == lightest ? ties-- > 0 : keys[i] > lightest;
}

static void mark_routes(const void *context, ow_worker *worker) {
    const drop_job *job = context;
    for (int64_t e; (e = ow_next_task(worker)) >= 0;) {
        const int64_t first = job->routes.offsets[e], count = job->routes.offsets[e + 1] - first;
        if (job->by_weight && count > job->op.capacity)
            keep_heaviest(job, first, count);
        else
            for (int64_t i = 0; i < ow_min(count, job->op.capacity); i++)
                job->is_kept[job->routes.route[first + i]] = true;
    }
}

static void write_token(const drop_job *job, int64_t t) {
    const ow_moe_drop_routes *op = &job->op;
    const bool *is_kept = job->is_kept + (job->by_choice ? t : t * op->k);
    const int64_t stride = job->by_choice ? op->T : 1, dropped = -1;
    double sum = 0;
    for (int64_t j = 0; op->renormalize && j < op->k; j++)
        sum += is_kept[j * stride] ? weight_at(op->top_k_weights, t, j) : 0;
    const double factor = op->renormalize ? 1 / divisor_for(sum) : 1;
    for (int64_t j = 0; j < op->k; j++) {
        const bool stays = is_kept[j * stride];
        const char *id = stays ? ow_route_at(op->top_k_index, t, j) : (const char *)&dropped;
        if (op->kept_index->dtype == OPW_INT32)
            memcpy(ow_route_at(op->kept_index, t, j), id, sizeof(int32_t));
        else
            memcpy(ow_route_at(op->kept_index, t, j), id, sizeof(int64_t));
        ow_store_f32(ow_route_at(op->kept_weights, t, j), op->kept_weights->dtype,
                     stays ? (float)(factor * weight_at(op->top_k_weights, t, j)) : 0);
    }
}

static void write_tokens(const void *context, ow_worker *worker) {
    const drop_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = task * TASK_TOKENS; t < ow_min((task + 1) * TASK_TOKENS, job->op.T); t++)
            write_token(job, t);
}

static void lay_out(drop_job *job, ow_arena *arena, int threads) {
    const int64_t routes = job->op.top_k_index->numel;
    job->routes = ow_routes_take(arena, routes, job->op.num_experts, threads);
    job->keys = OW_ARENA_TAKE(arena, uint32_t, routes);
    job->is_kept = OW_ARENA_TAKE(arena, bool, routes);
}

void ow_moe_drop_routes_plan(opw_plan *plan) {
    const ow_moe_drop_routes op = ow_moe_drop_routes_operands(&plan->call);
    const int64_t routes = op.top_k_index->numel;
    plan->kernel = "drop";
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_ROUTE * (double)routes);
    lay_out(&(drop_job){.op = op}, &plan->shared, plan->threads);
}

void ow_moe_drop_routes_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    drop_job job = {.op = ow_moe_drop_routes_operands(call)};
    ow_view ids = *job.op.top_k_index;
    job.by_choice = job.op.drop_policy == OW_MOE_DROP_POLICY_CHOICE;
    job.by_weight = job.op.drop_policy == OW_MOE_DROP_POLICY_WEIGHT;
    for (int axis = 0; job.by_choice && axis < 2; axis++) {
        ids.shape[axis] = job.op.top_k_index->shape[1 - axis];
        ids.stride[axis] = job.op.top_k_index->stride[1 - axis];
    }
    lay_out(&job, &(ow_arena){team->shared, 0}, plan->threads);
    ow_routes_sort(&job.routes, &ids, team);
    memset(job.is_kept, false, (size_t)ids.numel);
    ow_parallel(team, job.op.num_experts, mark_routes, &job);
    ow_parallel(team, token_tasks(job.op.top_k_index), write_tokens, &job);
}

/* ---- moe_drop_routes_grad ---- */

static bool was_kept(const ow_moe_drop_routes_grad *op, int64_t t, int64_t j) {
    return ow_load_index(ow_route_at(op->kept_index, t, j), op->kept_index->dtype) >= 0;
}

static void differentiate_token(const ow_moe_drop_routes_grad *op, int64_t t) {
    double sum = 0, mean = 0;
    for (int64_t j = 0; op->renormalize && j < op->k; j++)
        sum += was_kept(op, t, j) ? weight_at(op->top_k_weights, t, j) : 0;
    const double divisor = op->renormalize ? divisor_for(sum) : 1;
    for (int64_t j = 0; op->renormalize && !(sum < divisor) && j < op->k; j++)
        if (was_kept(op, t, j))
            mean +=
                weight_at(op->kept_weights_grad, t, j) * (weight_at(op->top_k_weights, t, j) / sum);
    for (int64_t j = 0; j < op->k; j++) {
        const double grad = (weight_at(op->kept_weights_grad, t, j) - mean) / divisor;
        ow_store_f32(ow_route_at(op->top_k_weights_grad, t, j), op->top_k_weights_grad->dtype,
                     was_kept(op, t, j) ? (float)grad : 0);
    }
}

static void differentiate_tokens(const void *job, ow_worker *worker) {
    const ow_moe_drop_routes_grad *op = job;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;)
        for (int64_t t = task * TASK_TOKENS; t < ow_min((task + 1) * TASK_TOKENS, op->T); t++)
            differentiate_token(op, t);
}

void ow_moe_drop_routes_grad_plan(opw_plan *plan) {
    const ow_view *routes = ow_moe_drop_routes_grad_operands(&plan->call).kept_index;
    plan->kernel = "drop_grad";
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_ROUTE * (double)routes->numel);
}

void ow_moe_drop_routes_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_moe_drop_routes_grad op = ow_moe_drop_routes_grad_operands(call);
    (void)plan;
    if (op.top_k_weights_grad)
        ow_parallel(team, token_tasks(op.kept_index), differentiate_tokens, &op);
}
