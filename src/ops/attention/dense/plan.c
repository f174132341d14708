/* The forward pass. A task takes a tile of one group's rows through its keys. Where such tasks are
 * few, as in decoding, it takes a *part* of the keys, and the last to end merges all parts in their
 * order. The parts follow from the shapes and the lengths alone. */
#include "ops/attention/dense/kernel.h"

#include <math.h>
#include <stdatomic.h>

#include "generated/attention.h"

/* ---- What the gradient shares ---- */

int ow_attention_strips(const ow_attention_call *op, const ow_cpu *cpu, int64_t bytes,
                        int threads) {
    enum { TASKS_PER_THREAD = 6 };
    const int64_t rows = ow_capped_product(op->queries.row_length, op->heads);
    int strips = 1;
    for (; strips < OW_MAX_STRIPS && strips * OW_STRIP < rows; strips *= 2) {
        const ow_pieces taller = {&op->queries, op->heads, 2 * strips * OW_STRIP};
        const int64_t tasks = ow_capped_product(ow_piece_count(&taller), op->G);
        if (2 * strips * bytes > cpu->l2_bytes / 2 ||
            (threads > 1 && tasks < TASKS_PER_THREAD * threads))
            break;
    }
    return strips;
}

double ow_attention_pairs(const ow_attention_call *op) {
    const double count = op->keys.cu_seqlens ? fmax((double)op->keys.count, 1) : 1;
    const double keys = fmin((double)op->keys.row_length / count, (double)op->window);
    return (double)op->q->numel / (double)op->D * keys;
}

void ow_attention_lay_out(ow_attention_task *task, ow_arena *arena, int strips, int64_t keys) {
    const ow_attention_call *op = task->op;
    const bool has_terms = op->mask || op->bias;
    task->key_words = ow_ceil_div(op->D, task->multiplier->word_depth);
    task->value_words = ow_ceil_div(op->Dv, task->multiplier->word_depth);
    task->rows = ow_arena_floats(arena, strips ? OW_STRIP : OW_FEW_ROWS, ow_max(op->D, op->Dv));
    if (strips == 0)
        return;
    task->k = ow_take_word_matrix(arena, task->multiplier, keys, op->D);
    task->v = ow_take_word_matrix(arena, task->multiplier, keys, op->Dv);
    task->scores = ow_arena_floats(arena, keys, OW_STRIP);
    task->terms = ow_arena_floats(arena, has_terms ? keys : 0, OW_STRIP);
    task->terms_by_rows = ow_arena_floats(arena, has_terms ? OW_STRIP : 0, keys);
    for (int i = 0; i < strips; i++) {
        task->strip[i].queries = OW_ARENA_TAKE(arena, float, OW_STRIP);
        task->strip[i].q = ow_arena_floats(arena, task->key_words, OW_STRIP);
        task->strip[i].sums = ow_arena_floats(arena, op->out_grad ? op->D : op->Dv, OW_STRIP);
    }
}

/* ---- The forward pass ---- */

typedef struct forward_tiling {
    const ow_attention_multiplier *multiplier;
    const ow_attention_forward *kernel;
    ow_attention_kernel *few_rows; /* for a sequence that has few; NULL if the strides forbid it */
    int strips;                    /* of a tile; 0 if all sequences take `few_rows` */
    int64_t parts;                 /* at most */
} forward_tiling;

typedef struct forward_job {
    ow_attention_call op;
    forward_tiling tiling;
    ow_pieces tiles;
    int64_t tile_count;
    /* With several parts. */
    int64_t rows;           /* of the whole call */
    ow_attention_sums sums; /* [parts, G, the rows of all sequences] */
    atomic_int *done;       /* [G, tiles]: the parts that have ended */
} forward_job;

static void lay_out(ow_arena *arena, ow_attention_task *task, ow_attention_sums *sums,
                    const forward_job *job) {
    const int strips = job->tiling.strips;
    *task = (ow_attention_task){&job->op, .multiplier = job->tiling.multiplier};
    ow_attention_lay_out(task, arena, strips, OW_FORWARD_KEYS);
    for (int i = 0; i < strips; i++) {
        task->strip[i].top = OW_ARENA_TAKE(arena, float, OW_STRIP);
        task->strip[i].total = OW_ARENA_TAKE(arena, float, OW_STRIP);
    }
    task->few_scores = ow_arena_floats(arena, OW_FEW_ROWS + 1, OW_SEGMENT);
    *sums = ow_take_attention_sums(arena, job->tiles.size, job->op.Dv);
}

static void lay_out_shared(ow_arena *arena, forward_job *job) {
    const ow_attention_call *op = &job->op;
    const int64_t parts = job->tiling.parts;
    job->tiles = (ow_pieces){&op->queries, op->heads,
                             job->tiling.strips ? job->tiling.strips * OW_STRIP : OW_FEW_ROWS};
    job->tile_count = op->q->numel ? ow_piece_count(&job->tiles) : 0;
    job->rows = op->q->numel / op->D;
    if (parts > 1) {
        job->sums = ow_take_attention_sums(arena, parts * job->rows, op->Dv);
        job->done = OW_ARENA_TAKE(arena, atomic_int, op->G * job->tile_count);
    }
}

static void run_task(const forward_job *job, ow_attention_task *task, ow_attention_sums sums,
                     int64_t group, int64_t piece, int64_t part) {
    const ow_attention_call *op = &job->op;
    const forward_tiling *tiling = &job->tiling;
    ow_attention_sequence s;
    const int64_t first = ow_find_piece(op, &job->tiles, piece, &s);
    const ow_attention_rows tile = ow_rows_of_group(op, &s, group, first, job->tiles.size);
    ow_positions keys = ow_keys_between(op, &s, 0, s.queries - 1);
    const int64_t segments = ow_max(ow_ceil_div(ow_key_count(keys), OW_SEGMENT), 1);
    const int64_t parts = ow_min(tiling->parts, segments);
    if (tile.count <= 0 || part >= parts)
        return;
    keys.end = ow_min(keys.first + ow_part_start(segments, parts, part + 1) * OW_SEGMENT, keys.end);
    keys.first += ow_part_start(segments, parts, part) * OW_SEGMENT;
    if (parts > 1)
        sums = ow_attention_sums_from(job->sums,
                                      group * (job->rows / op->G) + first +
                                          ow_sequence_start(&op->queries, s.index) * op->heads);
    const bool has_few = tiling->few_rows && s.queries * op->heads <= OW_FEW_ROWS;
    (has_few ? tiling->few_rows : tiling->kernel->attend)(
        task, &tile, keys, ow_attention_sums_from(sums, part * job->rows));
    if (parts == 1 || atomic_fetch_add(&job->done[group * job->tile_count + piece], 1) == parts - 1)
        tiling->kernel->finish(op, &tile, sums, parts, job->rows);
}

/* Tiles of one group follow each other, as they read the same keys, and the longest come first.
 * Where a sequence is mostly one tile, a key is read once. There the groups follow each other,
 * since their keys may share cache lines and pages. */
static void run_tasks(const void *context, ow_worker *worker) {
    const forward_job *job = context;
    const int64_t parts = job->tiling.parts, each = job->tile_count * parts, G = job->op.G;
    const bool shares_keys = job->rows > G * job->op.queries.count * job->tiles.size;
    ow_attention_task task;
    ow_attention_sums sums;
    lay_out(&(ow_arena){worker->scratch, 0}, &task, &sums, job);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t group = shares_keys ? index / each : index % G;
        const int64_t rest = shares_keys ? index % each : index / G;
        run_task(job, &task, sums, group, job->tile_count - 1 - rest / parts, rest % parts);
    }
}

/* Enough for a large machine, if the sequences are short enough for their sums to cost little. */
static int64_t count_parts(const ow_attention_call *op) {
    enum { TASKS = 64, MOST_ROWS = 4 * OW_STRIP };
    const int64_t rows = op->q->numel / op->D / op->G, count = op->queries.count;
    if (rows == 0 || count == 0 || rows / count > MOST_ROWS)
        return 1;
    const int64_t strips = ow_capped_product(ow_max(count, ow_ceil_div(rows, OW_STRIP)), op->G);
    const int64_t segments = ow_ceil_div(op->keys.row_length, OW_SEGMENT);
    return ow_max(ow_min(ow_ceil_div(TASKS, strips), segments), 1);
}

void ow_attention_plan(opw_plan *plan) {
    forward_job job = {.op = ow_attention_call_of(&plan->call)};
    const ow_attention_call *op = &job.op;
    const ow_attention_multiplier *multiplier =
        ow_attention_multiplier_for(&plan->cpu, op->q->dtype);
    const int64_t rows = ow_capped_product(op->queries.row_length, op->heads);
    const bool is_dense = ow_view_rows_are_dense(op->k) && ow_view_rows_are_dense(op->v);
    const bool has_few = is_dense && rows <= OW_FEW_ROWS;
    /* A key takes as long to read as to multiply by about this many rows. */
    const double reading = 8 / (double)ow_max(rows, 1);
    const double macs = ow_attention_pairs(op) * (double)(op->D + op->Dv) * (1 + reading);
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads, macs / multiplier->macs_per_cycle);

    const int64_t strip_bytes = (op->D / multiplier->word_depth + 2 * op->Dv) * OW_STRIP * 4;
    const int64_t parts = count_parts(op);
    const int threads_per_part = (int)ow_ceil_div(plan->threads, parts);
    job.tiling = (forward_tiling){
        multiplier, OW_SIMD_SELECT(ow_attention_forward_kernel, &plan->cpu),
        is_dense ? OW_SIMD_SELECT(ow_attention_few_kernel, &plan->cpu)->attend : NULL,
        has_few ? 0 : ow_attention_strips(op, &plan->cpu, strip_bytes, threads_per_part), parts};
    *OW_PLAN_STATE(plan, forward_tiling) = job.tiling;
    plan->kernel = has_few ? "attention_few_rows" : "attention_strips";
    plan->isa = has_few ? ow_simd_isa(&plan->cpu) : multiplier->isa;
    lay_out_shared(&plan->shared, &job);
    lay_out(&plan->scratch, &(ow_attention_task){0}, &(ow_attention_sums){0}, &job);
    const int64_t tasks = ow_capped_product(job.tile_count * parts, op->G);
    plan->threads = (int)ow_max(ow_min(plan->threads, tasks), 1);
}

void ow_attention_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    forward_job job = {ow_attention_call_of(call),
                       .tiling = *OW_PLAN_STATE(plan, const forward_tiling)};
    lay_out_shared(&(ow_arena){team->shared, 0}, &job);
    for (int64_t i = 0; job.done && i < job.op.G * job.tile_count; i++)
        atomic_init(&job.done[i], 0);
    ow_parallel(team, job.op.G * job.tile_count * job.tiling.parts, run_tasks, &job);
}
