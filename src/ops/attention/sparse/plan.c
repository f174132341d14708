/* The forward pass. A task takes a strip of one token's heads through its keys. Where the tokens
 * are few, as in decoding, it takes a *part* of the keys, and the last to end merges all parts in
 * their order. The parts follow from the shapes and the lengths alone. Strips are narrower for more
 * threads, which changes no bit. */
#include "ops/attention/sparse/kernel.h"

#include <stdatomic.h>

#include "generated/attention.h"

/* ---- What the gradient shares ---- */

void ow_sparse_lay_out(ow_sparse_task *task, ow_arena *arena) {
    const ow_sparse_call *op = task->op;
    task->spare_ids = OW_ARENA_TAKE(arena, int64_t, ow_sparse_most_keys(op));
    task->keys = ow_take_word_matrix(arena, task->multiplier, OW_SPARSE_KEYS, op->D);
    task->q =
        ow_arena_floats(arena, ow_ceil_div(op->D, task->multiplier->word_depth), OW_SPARSE_SKEWED);
    task->scores = ow_arena_floats(arena, OW_SPARSE_KEYS, OW_STRIP);
}

double ow_sparse_cycles(const ow_sparse_call *op, const ow_attention_multiplier *multiplier) {
    return (double)op->q->numel * (double)ow_sparse_most_keys(op) / multiplier->macs_per_cycle;
}

/* ---- The forward pass ---- */

enum { SEGMENT = 2 * OW_SPARSE_KEYS /* a part is whole ones */ };

typedef struct forward_tiling {
    const ow_attention_multiplier *multiplier;
    const ow_sparse_kernels *kernels;
    int64_t tokens, strips, strip_heads;
    int64_t parts; /* at most */
} forward_tiling;

typedef struct forward_job {
    ow_sparse_call op;
    forward_tiling tiling;
    /* With several parts. */
    ow_attention_sums sums; /* [tokens, parts, H] */
    atomic_int *done;       /* [tokens, strips]: the parts that have ended */
} forward_job;

typedef struct forward_scratch {
    ow_sparse_task task;
    int64_t *ids;
    ow_attention_sums sums; /* of a strip that has a single part */
} forward_scratch;

static forward_scratch lay_out(ow_arena *arena, const forward_job *job) {
    forward_scratch own = {.task = {&job->op, .multiplier = job->tiling.multiplier}};
    ow_sparse_lay_out(&own.task, arena);
    own.task.top = OW_ARENA_TAKE(arena, float, OW_STRIP);
    own.task.total = OW_ARENA_TAKE(arena, float, OW_STRIP);
    own.ids = OW_ARENA_TAKE(arena, int64_t, ow_sparse_most_keys(&job->op));
    own.sums = ow_take_attention_sums(arena, job->tiling.strip_heads, job->op.D);
    return own;
}

static void lay_out_shared(ow_arena *arena, forward_job *job) {
    const forward_tiling *tiling = &job->tiling;
    if (tiling->parts > 1) {
        job->sums = ow_take_attention_sums(
            arena, ow_capped_product(tiling->tokens * tiling->parts, job->op.H), job->op.D);
        job->done = OW_ARENA_TAKE(arena, atomic_int, tiling->tokens * tiling->strips);
    }
}

static void run_task(const forward_job *job, const forward_scratch *own, ow_key_list keys,
                     int64_t token, int64_t strip_index, int64_t part) {
    const ow_sparse_call *op = &job->op;
    const forward_tiling *tiling = &job->tiling;
    const ow_sparse_strip strip =
        ow_sparse_strip_at(op, token, strip_index * tiling->strip_heads, tiling->strip_heads);
    const int64_t segments = ow_max(ow_ceil_div(keys.count, SEGMENT), 1);
    const int64_t parts = ow_min(tiling->parts, segments);
    if (part >= parts)
        return;
    const int64_t first = ow_part_start(segments, parts, part) * SEGMENT;
    const int64_t end = ow_part_start(segments, parts, part + 1) * SEGMENT;
    const ow_attention_sums sums =
        parts == 1 ? own->sums
                   : ow_attention_sums_from(job->sums, token * tiling->parts * op->H + strip.head);
    tiling->kernels->attend(&own->task, strip, ow_some_keys(keys, first, end - first),
                            ow_attention_sums_from(sums, part * op->H));
    if (parts == 1 ||
        atomic_fetch_add(&job->done[token * tiling->strips + strip_index], 1) == parts - 1)
        tiling->kernels->finish(op, strip, sums, parts, op->H);
}

static void run_tasks(const void *context, ow_worker *worker) {
    const forward_job *job = context;
    const int64_t parts = job->tiling.parts, each = job->tiling.strips * parts;
    const forward_scratch own = lay_out(&(ow_arena){worker->scratch, 0}, job);
    ow_key_list keys = {0};
    for (int64_t index, token = -1; (index = ow_next_task(worker)) >= 0;) {
        if (token != index / each) {
            token = index / each;
            keys = ow_sparse_list_keys(&job->op, token, own.ids, own.task.spare_ids);
        }
        run_task(job, &own, keys, token, index % each / parts, index % parts);
    }
}

/* A narrower strip would leave the micro-kernel too few accumulators. */
static int64_t choose_strip_heads(const ow_sparse_call *op, int64_t pieces, int threads) {
    enum { NARROWEST = 16, TASKS_PER_THREAD = 4 };
    int64_t heads = OW_STRIP;
    while (heads > NARROWEST && threads > 1 &&
           pieces * ow_ceil_div(op->H, heads) < TASKS_PER_THREAD * threads)
        heads /= 2;
    return heads;
}

void ow_sparse_flash_mla_plan(opw_plan *plan) {
    enum { PIECES = 16 }; /* of the tokens' keys; with the narrowest strips, for a large machine */
    forward_job job = {.op = ow_sparse_call_of(&plan->call)};
    const ow_sparse_call *op = &job.op;
    const ow_attention_multiplier *multiplier =
        ow_attention_multiplier_for(&plan->cpu, op->q->dtype);
    const int64_t tokens = op->q->numel ? op->B * op->Sq : 0;
    const int64_t segments = ow_ceil_div(ow_sparse_most_keys(op), SEGMENT);
    const int64_t parts = ow_max(ow_min(PIECES / ow_max(tokens, 1), segments), 1);
    plan->threads = ow_threads_worth(plan->threads, 2 * ow_sparse_cycles(op, multiplier));
    const int64_t heads = choose_strip_heads(op, tokens * parts, plan->threads);
    job.tiling = (forward_tiling){multiplier, OW_SIMD_SELECT(ow_sparse_attention, &plan->cpu),
                                  tokens,     ow_ceil_div(op->H, heads),
                                  heads,      parts};
    *OW_PLAN_STATE(plan, forward_tiling) = job.tiling;
    plan->kernel = parts > 1 ? "sparse_attention_parts" : "sparse_attention";
    plan->isa = multiplier->isa;
    plan->threads = (int)ow_max(ow_min(plan->threads, tokens * job.tiling.strips * parts), 1);
    lay_out_shared(&plan->shared, &job);
    lay_out(&plan->scratch, &job);
}

void ow_sparse_flash_mla_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    forward_job job = {ow_sparse_call_of(call),
                       .tiling = *OW_PLAN_STATE(plan, const forward_tiling)};
    const int64_t strips = job.tiling.tokens * job.tiling.strips;
    lay_out_shared(&(ow_arena){team->shared, 0}, &job);
    for (int64_t i = 0; job.done && i < strips; i++)
        atomic_init(&job.done[i], 0);
    ow_parallel(team, strips * job.tiling.parts, run_tasks, &job);
}
