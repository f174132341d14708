/* The gradient. A task takes one group of one sequence through all five products. If those tasks
 * are too few, some take a span of keys for dK and dV, and others a tile of rows for dQ, at seven
 * products in all. Each sum has the same order either way. The bias and the sinks have tasks of
 * their own, which walk over all that shares an element. */
#include "ops/attention/dense/kernel.h"

#include <math.h>

#include "base/half.h"
#include "generated/attention.h"
#include "simd/convert.h"

enum { SPAN = 4 * OW_BACKWARD_KEYS };

typedef struct backward_tiling {
    const ow_attention_multiplier *multiplier;
    const ow_attention_backward *kernel;
    const ow_block_mover *blocks;
    int strips;
    bool is_split;
} backward_tiling;

typedef enum task_kind { KEYS, QUERIES, BIAS, SINKS, KINDS } task_kind;

typedef struct backward_job {
    ow_attention_call op;
    backward_tiling tiling;
    ow_pieces spans, tiles;
    int64_t tasks[KINDS];
} backward_job;

/* Returns their sum. */
static int64_t count_tasks(backward_job *job) {
    const ow_attention_call *op = &job->op;
    const ow_view *bias = op->bias_grad;
    const bool is_split = job->tiling.is_split;
    job->spans = (ow_pieces){&op->keys, 1, is_split ? SPAN : op->keys.row_length};
    job->tiles = (ow_pieces){&op->queries, op->heads, job->tiling.strips * OW_STRIP};
    if ((op->k_grad || op->v_grad) && op->k->numel)
        job->tasks[KEYS] =
            ow_capped_product(is_split ? ow_piece_count(&job->spans) : op->keys.count, op->G);
    if (op->q_grad && op->q->numel && is_split)
        job->tasks[QUERIES] = ow_capped_product(ow_piece_count(&job->tiles), op->G);
    if (bias && bias->numel)
        job->tasks[BIAS] = bias->shape[0] * bias->shape[1] * ow_ceil_div(bias->shape[2], OW_STRIP) *
                           ow_ceil_div(bias->shape[3], SPAN);
    job->tasks[SINKS] = op->sinks_grad ? op->H : 0;
    return job->tasks[KEYS] + job->tasks[QUERIES] + job->tasks[BIAS] + job->tasks[SINKS];
}

static void lay_out(ow_arena *arena, ow_attention_task *task, const backward_job *job) {
    const ow_attention_call *op = &job->op;
    const int64_t row_words = OW_STRIP / job->tiling.multiplier->word_depth;
    *task = (ow_attention_task){op, .multiplier = job->tiling.multiplier};
    ow_attention_lay_out(task, arena, job->tiling.strips, OW_BACKWARD_KEYS);
    task->grads = ow_arena_floats(arena, OW_BACKWARD_KEYS, OW_STRIP);
    task->paired = ow_arena_floats(arena, OW_BACKWARD_KEYS / 2, OW_STRIP);
    if (op->softcap != 0)
        task->slopes = ow_arena_floats(arena, OW_BACKWARD_KEYS, OW_STRIP);
    for (int i = 0; i < job->tiling.strips; i++) {
        ow_attention_strip *strip = &task->strip[i];
        strip->lse = OW_ARENA_TAKE(arena, float, OW_STRIP);
        strip->delta = OW_ARENA_TAKE(arena, float, OW_STRIP);
        strip->grad = ow_arena_floats(arena, task->value_words, OW_STRIP);
        strip->q_by_rows = ow_arena_floats(arena, row_words, op->D);
        strip->grad_by_rows = ow_arena_floats(arena, row_words, op->Dv);
    }
    task->k_sums = ow_arena_floats(arena, job->spans.size, op->D);
    task->v_sums = ow_arena_floats(arena, job->spans.size, op->Dv);
    task->bias_sums = ow_arena_floats(arena, op->bias_grad ? SPAN : 0, OW_STRIP);
}

static void clear(ow_floats sums, int64_t rows) {
    OW_ASSUME(sums.data); /* a run has scratch */
    memset(sums.data, 0, (size_t)(rows * sums.stride) * sizeof(float));
}

static void store_keys(const backward_job *job, const ow_view *view, ow_floats sums,
                       const ow_attention_sequence *s, int64_t group, ow_positions keys) {
    if (!view || keys.first >= keys.end)
        return;
    const ow_block to = {ow_attention_key(&job->op, view, s, keys.first, group), view->dtype,
                         view->stride[1], view->stride[3]};
    job->tiling.blocks->store(to, sums, ow_key_count(keys), view->shape[3]);
}

static void sum_for_keys(const backward_job *job, ow_attention_task *task, int64_t index) {
    const ow_attention_call *op = &job->op;
    const int64_t each = job->tasks[KEYS] / op->G, group = index / each;
    ow_attention_sequence s;
    ow_positions keys = {0};
    if (job->tiling.is_split)
        keys.first = ow_find_piece(op, &job->spans, index % each, &s);
    else
        s = ow_attention_sequence_at(op, index % each);
    keys.end = ow_min(keys.first + job->spans.size, s.capacity);
    const int wants = OW_WANTS_KV | (op->q_grad && !job->tiling.is_split ? OW_WANTS_Q : 0);
    clear(task->k_sums, ow_key_count(keys));
    clear(task->v_sums, ow_key_count(keys));
    for (int64_t row = 0; row < s.queries * op->heads; row += job->tiles.size) {
        const ow_attention_rows tile = ow_rows_of_group(op, &s, group, row, job->tiles.size);
        job->tiling.kernel->differentiate(task, &tile, keys, wants);
    }
    store_keys(job, op->k_grad, task->k_sums, &s, group, keys);
    store_keys(job, op->v_grad, task->v_sums, &s, group, keys);
}

static void sum_for_queries(const backward_job *job, ow_attention_task *task, int64_t index) {
    const ow_attention_call *op = &job->op;
    const int64_t each = job->tasks[QUERIES] / op->G;
    ow_attention_sequence s;
    const int64_t first = ow_find_piece(op, &job->tiles, each - 1 - index % each, &s);
    const ow_attention_rows tile = ow_rows_of_group(op, &s, index / each, first, job->tiles.size);
    if (tile.count > 0)
        job->tiling.kernel->differentiate(task, &tile, (ow_positions){0, s.capacity}, OW_WANTS_Q);
}

/* A strip of one head's queries times a span of keys. */
static void sum_for_bias(const backward_job *job, ow_attention_task *task, int64_t index) {
    const ow_attention_call *op = &job->op;
    const ow_view *grad = op->bias_grad;
    const int64_t spans = ow_ceil_div(grad->shape[3], SPAN), key = index % spans * SPAN;
    const int64_t strips = ow_ceil_div(grad->shape[2], OW_STRIP), matrix = index / spans / strips;
    const int64_t query = index / spans % strips * OW_STRIP;
    const int64_t batch = matrix / grad->shape[1], head = matrix % grad->shape[1];
    const int64_t count = ow_min(grad->shape[2] - query, OW_STRIP);
    const ow_positions keys = {key, ow_min(key + SPAN, grad->shape[3])};
    clear(task->bias_sums, ow_key_count(keys));
    for (int64_t b = batch; b < op->queries.count; b += grad->shape[0]) {
        const ow_attention_sequence s = ow_attention_sequence_at(op, b);
        for (int64_t h = head; h < op->H; h += grad->shape[1]) {
            const ow_attention_rows strip = {&s, h / op->heads, h, 1, query, count};
            job->tiling.kernel->differentiate(task, &strip, keys, OW_WANTS_BIAS);
        }
    }
    const ow_block to = {ow_attention_pair(grad, batch, head, query, key), grad->dtype,
                         grad->stride[3], grad->stride[2]};
    job->tiling.blocks->store(to, task->bias_sums, ow_key_count(keys), count);
}

static void sum_for_sink(const backward_job *job, int64_t head) {
    const ow_attention_call *op = &job->op;
    const float sink = op->sinks ? ow_element_f32(op->sinks, head) : -INFINITY;
    double sum = 0;
    for (int64_t b = 0; sink != -INFINITY && op->q->numel && b < op->queries.count; b++) {
        const ow_attention_sequence s = ow_attention_sequence_at(op, b);
        for (int64_t i = 0; i < s.queries; i++) {
            const float lse =
                ow_load_f32(ow_attention_statistic(op->lse, &s, i, head), OPW_FLOAT32);
            sum -= expf(sink - lse) * job->tiling.kernel->delta(op, &s, i, head);
        }
    }
    ow_store_f32(ow_view_element(op->sinks_grad, head), op->sinks_grad->dtype, (float)sum);
}

static void run_tasks(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    ow_attention_task task;
    lay_out(&(ow_arena){worker->scratch, 0}, &task, job);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        int kind = KEYS;
        while (kind < SINKS && index >= job->tasks[kind])
            index -= job->tasks[kind++];
        switch (kind) {
        case KEYS: sum_for_keys(job, &task, index); break;
        case QUERIES: sum_for_queries(job, &task, index); break;
        case BIAS: sum_for_bias(job, &task, index); break;
        default: sum_for_sink(job, index); break;
        }
    }
}

/* Whether seven products, evenly shared, end before five in whole groups do. Packed sequences may
 * differ much in length, so they count as one. */
static bool should_split(const ow_attention_call *op, int threads) {
    const int64_t groups = ow_capped_product(op->keys.cu_seqlens ? 1 : op->keys.count, op->G);
    return !(op->k_grad || op->v_grad) || op->k->numel == 0 ||
           7 * groups < 5 * ow_round_up(groups, threads);
}

void ow_attention_grad_plan(opw_plan *plan) {
    backward_job job = {.op = ow_attention_call_of(&plan->call)};
    const ow_attention_call *op = &job.op;
    const ow_attention_multiplier *multiplier =
        ow_attention_multiplier_for(&plan->cpu, op->q->dtype);
    const double macs = ow_attention_pairs(op) * (double)(3 * op->D + 2 * op->Dv);
    plan->threads = ow_threads_worth(plan->threads, macs / multiplier->macs_per_cycle);

    const bool is_split = should_split(op, plan->threads);
    const int64_t strip_words = op->D + 2 * (op->D + op->Dv) / multiplier->word_depth;
    job.tiling =
        (backward_tiling){multiplier, OW_SIMD_SELECT(ow_attention_backward_kernel, &plan->cpu),
                          OW_SIMD_SELECT(ow_blocks, &plan->cpu),
                          ow_attention_strips(op, &plan->cpu, strip_words * OW_STRIP * 4,
                                              is_split ? plan->threads : 1),
                          is_split};
    *OW_PLAN_STATE(plan, backward_tiling) = job.tiling;
    plan->kernel = is_split ? "attention_backward_split" : "attention_backward";
    plan->isa = multiplier->isa;
    plan->threads = (int)ow_max(ow_min(plan->threads, count_tasks(&job)), 1);
    lay_out(&plan->scratch, &(ow_attention_task){0}, &job);
}

void ow_attention_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    backward_job job = {ow_attention_call_of(call),
                        .tiling = *OW_PLAN_STATE(plan, const backward_tiling)};
    ow_parallel(team, count_tasks(&job), run_tasks, &job);
}
