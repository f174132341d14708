/* The gradient, a chunk of tokens at a time. First a task takes one token through all five
 * products, and leaves its *terms*: what it adds to the gradient of each of its keys, and of the
 * sinks. Then a task owns some of the keys, and adds their terms in the order of the tokens. So the
 * length of a chunk, which follows the threads, changes no bit. */
#include "ops/attention/sparse/kernel.h"

#include "base/element.h"
#include "generated/attention.h"
#include "simd/convert.h"

enum { STORED_ROWS = 64 /* by a task */ };

typedef struct backward_tiling {
    const ow_attention_multiplier *multiplier;
    const ow_sparse_kernels *kernels;
    const ow_converter *convert;
    int64_t tokens, chunk;
    int64_t owners; /* a power of two; a key belongs to its id modulo this */
} backward_tiling;

typedef struct backward_job {
    ow_sparse_call op;
    backward_tiling tiling;
    int64_t most_keys, ids; /* of a token, and of a sequence */
    int64_t first, count;   /* the chunk's tokens */
    ow_key_list *keys;      /* [chunk] */
    int64_t *key_ids;       /* [chunk, most_keys] */
    ow_floats key_terms;    /* [chunk * most_keys, D]; no data unless a key's gradient is wanted */
    ow_floats key_sums;     /* [B * ids, D]; likewise */
    float *sink_terms;      /* [chunk, H] */
    double *sink_sums;      /* [H] */
} backward_job;

static bool wants_keys(const ow_sparse_call *op) {
    return op->ori.grad || op->cmp.grad;
}

static void lay_out_shared(ow_arena *arena, backward_job *job) {
    const ow_sparse_call *op = &job->op;
    const int64_t chunk = job->tiling.chunk;
    job->most_keys = ow_sparse_most_keys(op);
    job->ids = op->B ? op->ori.rows + op->cmp.rows : 0;
    job->keys = OW_ARENA_TAKE(arena, ow_key_list, chunk);
    job->key_ids = OW_ARENA_TAKE(arena, int64_t, ow_capped_product(chunk, job->most_keys));
    job->sink_terms = OW_ARENA_TAKE(arena, float, ow_capped_product(chunk, op->H));
    job->sink_sums = OW_ARENA_TAKE(arena, double, op->sinks_grad ? op->H : 0);
    if (wants_keys(op)) {
        job->key_terms = ow_arena_floats(arena, ow_capped_product(chunk, job->most_keys), op->D);
        job->key_sums = ow_arena_floats(arena, op->B * job->ids, op->D);
    }
}

static ow_sparse_task lay_out(ow_arena *arena, const backward_job *job) {
    const int64_t D = job->op.D, depth = job->tiling.multiplier->word_depth;
    ow_sparse_task task = {&job->op, .multiplier = job->tiling.multiplier};
    ow_sparse_lay_out(&task, arena);
    task.grad = ow_arena_floats(arena, ow_ceil_div(D, depth), OW_SPARSE_SKEWED);
    task.grads = ow_arena_floats(arena, OW_SPARSE_KEYS, OW_STRIP);
    task.paired = ow_arena_floats(arena, OW_SPARSE_KEYS / 2, OW_STRIP);
    task.lse = OW_ARENA_TAKE(arena, float, OW_STRIP);
    task.delta = OW_ARENA_TAKE(arena, float, OW_STRIP);
    task.q_by_heads = ow_arena_floats(arena, OW_STRIP / depth, D);
    task.grad_by_heads = ow_arena_floats(arena, OW_STRIP / depth, D);
    task.q_sums = ow_arena_floats(arena, OW_STRIP, D);
    return task;
}

static void compute_terms(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const ow_sparse_call *op = &job->op;
    const ow_sparse_task task = lay_out(&(ow_arena){worker->scratch, 0}, job);
    for (int64_t i; (i = ow_next_task(worker)) >= 0;) {
        const int64_t token = job->first + i, row = i * job->most_keys;
        const ow_floats terms =
            wants_keys(op) ? ow_floats_from(job->key_terms, row) : (ow_floats){0};
        job->keys[i] = ow_sparse_list_keys(op, token, job->key_ids + row, task.spare_ids);
        for (int64_t head = 0; head < op->H; head += OW_STRIP)
            job->tiling.kernels->differentiate(&task, ow_sparse_strip_at(op, token, head, OW_STRIP),
                                               job->keys[i], terms, job->sink_terms + i * op->H);
    }
}

static void add_key_terms(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    for (int64_t owner; (owner = ow_next_task(worker)) >= 0;)
        for (int64_t i = 0; i < job->count; i++) {
            const ow_key_list keys = job->keys[i];
            const ow_floats terms = ow_floats_from(job->key_terms, i * job->most_keys);
            const ow_floats sums =
                ow_floats_from(job->key_sums, (job->first + i) / job->op.Sq * job->ids);
            for (int64_t j = 0; j < keys.count; j++)
                if ((keys.ids[j] & (job->tiling.owners - 1)) == owner)
                    ow_accumulate(job->tiling.convert, ow_floats_row(sums, keys.ids[j]), 1,
                                  ow_f32_span(ow_floats_row(terms, j)), job->op.D);
        }
}

static void clear_key_sums(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t rows = ow_min(job->op.B * job->ids - task * STORED_ROWS, STORED_ROWS);
        memset(ow_floats_row(job->key_sums, task * STORED_ROWS), 0,
               (size_t)(rows * job->key_sums.stride) * sizeof(float));
    }
}

static void store_key_sums(const void *context, ow_worker *worker) {
    const backward_job *job = context;
    const ow_sparse_call *op = &job->op;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * STORED_ROWS, op->B * job->ids);
        for (int64_t row = task * STORED_ROWS; row < end; row++) {
            const int64_t b = row / job->ids, id = row % job->ids, entry = id - op->ori.rows;
            const ow_view *grad = entry < 0 ? op->ori.grad : op->cmp.grad;
            if (grad)
                ow_narrow(job->tiling.convert,
                          ow_span_of(grad, b * grad->shape[1] + (entry < 0 ? id : entry)),
                          ow_floats_row(job->key_sums, row), op->D);
        }
    }
}

void ow_sparse_flash_mla_grad_plan(opw_plan *plan) {
    /* More would wait less at a chunk's end, but their terms would leave the caches. */
    enum { TOKENS_PER_THREAD = 4 };
    backward_job job = {.op = ow_sparse_call_of(&plan->call)};
    const ow_sparse_call *op = &job.op;
    const ow_attention_multiplier *multiplier =
        ow_attention_multiplier_for(&plan->cpu, op->q->dtype);
    const int64_t tokens = op->q->numel ? op->B * op->Sq : 0;
    plan->threads = ow_threads_worth(plan->threads, 5 * ow_sparse_cycles(op, multiplier));
    plan->threads = (int)ow_max(ow_min(plan->threads, tokens), 1);
    job.tiling = (backward_tiling){multiplier,
                                   OW_SIMD_SELECT(ow_sparse_attention, &plan->cpu),
                                   OW_SIMD_SELECT(ow_convert, &plan->cpu),
                                   tokens,
                                   ow_min(TOKENS_PER_THREAD * plan->threads, tokens),
                                   1};
    while (job.tiling.owners < 2 * plan->threads - 1)
        job.tiling.owners *= 2;
    *OW_PLAN_STATE(plan, backward_tiling) = job.tiling;
    plan->kernel = "sparse_attention_backward";
    plan->isa = multiplier->isa;
    lay_out_shared(&plan->shared, &job);
    lay_out(&plan->scratch, &job);
}

void ow_sparse_flash_mla_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    backward_job job = {ow_sparse_call_of(call),
                        .tiling = *OW_PLAN_STATE(plan, const backward_tiling)};
    const ow_sparse_call *op = &job.op;
    lay_out_shared(&(ow_arena){team->shared, 0}, &job);
    const int64_t stores = wants_keys(op) ? ow_ceil_div(op->B * job.ids, STORED_ROWS) : 0;
    const int64_t sinks = op->sinks_grad ? op->H : 0;
    ow_parallel(team, stores, clear_key_sums, &job);
    for (int64_t head = 0; head < sinks; head++)
        job.sink_sums[head] = 0;
    for (; job.first < job.tiling.tokens; job.first += job.count) {
        job.count = ow_min(job.tiling.tokens - job.first, job.tiling.chunk);
        ow_parallel(team, job.count, compute_terms, &job);
        if (wants_keys(op))
            ow_parallel(team, job.tiling.owners, add_key_terms, &job);
        for (int64_t i = 0; i < job.count; i++)
            job.tiling.convert->add_wide(job.sink_sums, job.sink_terms + i * op->H, sinks);
    }
    ow_parallel(team, stores, store_key_sums, &job);
    for (int64_t head = 0; head < sinks; head++)
        ow_set(op->sinks_grad, head, job.sink_sums[head]);
}
