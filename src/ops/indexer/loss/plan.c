/* A task is a token. Many tokens add to one row of dk, so they go in *rounds*: each leaves its rows
 * in shared memory, and then each thread adds those of its own entries, in the order of the tokens.
 * The size of a round thus changes no bit. */
#include "generated/attention.h"
#include "ops/indexer/loss/kernel.h"

enum { TASK_ENTRIES = 64 };

typedef struct tiling {
    const ow_indexer_loss_kernel *kernel;
    const ow_block_mover *mover;
    int64_t round;  /* its tokens */
    int64_t owners; /* of entries */
} tiling;

typedef struct job {
    ow_indexer_loss op;
    tiling tiling;
    int64_t first, count; /* the tokens of this round */
    /* For dk. */
    ow_floats sums; /* [B * n, D] */
    ow_floats rows; /* [round * topk, D] */
    int64_t *goals; /* [round, topk]: the row of `sums` for each of those, or -1 */
} job;

static void lay_out_shared(ow_arena *arena, job *it) {
    const ow_indexer_batch *batch = &it->op.batch;
    if (!it->op.dk)
        return;
    const int64_t rows = it->tiling.round * it->op.topk;
    it->sums = ow_arena_floats(arena, batch->B * batch->n, batch->D);
    it->rows = ow_arena_floats(arena, rows, batch->D);
    it->goals = OW_ARENA_TAKE(arena, int64_t, rows);
}

static ow_indexer_loss_task lay_out(ow_arena *arena, const ow_indexer_loss *op) {
    ow_indexer_loss_task task = {op, .chosen = ow_chosen_lay_out(arena, &op->batch, op->topk)};
    task.w = ow_arena_floats(arena, 1, op->batch.H);
    task.dw = ow_arena_floats(arena, 1, op->batch.H);
    task.dq = ow_arena_floats(arena, op->batch.H, op->batch.D);
    task.scores = OW_ARENA_TAKE(arena, float, op->topk);
    task.target = OW_ARENA_TAKE(arena, float, op->topk);
    task.y = OW_ARENA_TAKE(arena, float, op->topk);
    return task;
}

static void visit_tokens(const void *context, ow_worker *worker) {
    const job *it = context;
    const ow_indexer_loss *op = &it->op;
    ow_indexer_loss_task task = lay_out(&(ow_arena){worker->scratch, 0}, op);
    for (int64_t i; (i = ow_next_task(worker)) >= 0;) {
        const ow_indexer_token token = ow_indexer_token_at(&op->batch, it->first + i);
        const int64_t first = i * op->topk, start = token.row * op->batch.n;
        it->tiling.kernel->visit(&task, &token,
                                 op->dk ? ow_floats_from(it->rows, first) : it->rows);
        for (int64_t j = 0; op->dk && j < op->topk; j++)
            it->goals[first + j] = j < task.chosen.count ? start + task.chosen.entry[j] : -1;
    }
}

/* Neighbouring entries have different owners, since tokens may all choose the same range. */
static void add_rows(const void *context, ow_worker *worker) {
    const job *it = context;
    for (int64_t owner; (owner = ow_next_task(worker)) >= 0;)
        for (int64_t i = 0; i < it->count * it->op.topk; i++)
            if (it->goals[i] >= 0 && (it->goals[i] & (it->tiling.owners - 1)) == owner)
                it->tiling.kernel->add_row(ow_floats_row(it->sums, it->goals[i]),
                                           ow_floats_row(it->rows, i), it->op.batch.D);
}

static void store_sums(const void *context, ow_worker *worker) {
    const job *it = context;
    const int64_t n = it->op.batch.n, each = ow_ceil_div(n, TASK_ENTRIES);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t row = task / each, first = task % each * TASK_ENTRIES;
        it->tiling.mover->store(ow_indexer_entries(it->op.dk, row, first),
                                ow_floats_from(it->sums, row * n + first),
                                ow_min(TASK_ENTRIES, n - first), it->op.batch.D);
    }
}

void ow_indexer_loss_plan(opw_plan *plan) {
    job it = {.op = ow_indexer_loss_of(&plan->call)};
    const ow_indexer_loss *op = &it.op;
    const int64_t tokens = op->batch.B * op->batch.S, products = 1 + !!op->dq + !!op->dk;
    const double macs = (double)op->batch.q->numel * (double)(op->topk * products);
    plan->threads = ow_threads_worth(plan->threads, macs / OW_CHOSEN_MACS_PER_CYCLE);
    plan->threads = (int)ow_max(ow_min(plan->threads, tokens), 1);

    /* A thread's rows of one round are about its share of L3. */
    const int64_t token_bytes = (op->topk + 1) * (op->batch.D + OW_LINE_FLOATS) * 4;
    const int64_t each = ow_max(4 * plan->cpu.l2_bytes / token_bytes, 2);
    it.tiling =
        (tiling){OW_SIMD_SELECT(ow_indexer_kl, &plan->cpu), OW_SIMD_SELECT(ow_blocks, &plan->cpu),
                 op->dk ? ow_min(each * plan->threads, tokens) : tokens, 1};
    while (it.tiling.owners < plan->threads)
        it.tiling.owners *= 2;
    *OW_PLAN_STATE(plan, tiling) = it.tiling;
    plan->kernel = "indexer_loss";
    plan->isa = ow_simd_isa(&plan->cpu);
    lay_out_shared(&plan->shared, &it);
    lay_out(&plan->scratch, op);
}

void ow_indexer_loss_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    job it = {ow_indexer_loss_of(call), .tiling = *OW_PLAN_STATE(plan, const tiling)};
    const ow_indexer_batch *batch = &it.op.batch;
    const int64_t tokens = batch->B * batch->S;
    lay_out_shared(&(ow_arena){team->shared, 0}, &it);
    const bool has_sums = it.sums.data && batch->k->numel;
    if (has_sums)
        memset(it.sums.data, 0, (size_t)(batch->B * batch->n * it.sums.stride) * sizeof(float));
    for (; it.first < tokens; it.first += it.count) {
        it.count = ow_min(it.tiling.round, tokens - it.first);
        ow_parallel(team, it.count, visit_tokens, &it);
        if (has_sums)
            ow_parallel(team, it.tiling.owners, add_rows, &it);
    }
    if (has_sums)
        ow_parallel(team, batch->B * ow_ceil_div(batch->n, TASK_ENTRIES), store_sums, &it);
}
