/* The planning that all formats share, and the task loop. */
#include "gemm/gemm.h"

#include <math.h>

#include "gemm/split.h"

/* Reading a weight from memory takes as long as multiplying it by this many rows. */
enum { ROWS_PER_READ = 8 };

static const ow_gemm_tiling *tiling_for(const ow_gemm_plan *plan, int64_t rows) {
    return &plan->tiling[rows > plan->tiling[0].mc];
}

static void lay_out(ow_arena *scratch, const ow_gemm_plan *plan, ow_gemm_task *task) {
    task->engine_scratch = ow_arena_take(scratch, plan->engine_bytes, 1);
    task->a = ow_arena_take(scratch, plan->mc, plan->a_stride);
}

/* ---- Planning ---- */

int64_t ow_gemm_mc(int64_t m, const ow_cpu *cpu) {
    /* A block of A then fits L2 up to 2 KB a row. At 256 rows, packing B costs a few percent. */
    enum { ROW_BYTES = 2048, MIN_MC = 16, MAX_MC = 256 };
    const int64_t mc = ow_min(ow_max(cpu->l2_bytes / ROW_BYTES, MIN_MC), MAX_MC);
    return ow_max(ow_min(m, mc), 1);
}

double ow_gemm_cycles(const ow_gemm *gemm) {
    /* Two 512-bit multiply-adds take 128 bytes of weights a cycle. An epilogue costs some k. */
    enum { BYTES_PER_CYCLE = 128, EPILOGUE_DEPTH = 16 };
    const ow_weights *weights = &gemm->weights;
    const double m = (double)gemm->m, reads = fmin(m, (double)weights->groups);
    return (m + reads * ROWS_PER_READ) * (double)weights->n *
           (double)(weights->k + EPILOGUE_DEPTH) * (double)ow_dtype_size(weights->dtype) /
           BYTES_PER_CYCLE;
}

static void choose(ow_gemm_plan *plan, const ow_gemm *gemm, const ow_cpu *cpu, int pool_size,
                   bool is_dense) {
    *plan = (ow_gemm_plan){
        .format = gemm->weights.format,
        .convert = OW_SIMD_SELECT(ow_convert, cpu),
        .is_dense = is_dense,
        .pool_size = pool_size,
        .threads = ow_readers_worth(cpu, pool_size, ow_gemm_cycles(gemm)),
        .mc = ow_gemm_mc(gemm->m, cpu),
    };
    plan->format->plan(plan, gemm, cpu);
}

static void choose_for_op(ow_gemm_plan *plan, const ow_gemm *gemm, opw_plan *op_plan,
                          bool is_dense) {
    ow_arena scratch = {0};
    choose(plan, gemm, &op_plan->cpu, op_plan->threads, is_dense);
    lay_out(&scratch, plan, &(ow_gemm_task){0});
    op_plan->isa = plan->isa;
    ow_arena_fit(&op_plan->scratch, scratch.used);
}

void ow_gemm_plan_grouped(ow_gemm_plan *plan, const ow_gemm *gemm, opw_plan *op_plan) {
    choose_for_op(plan, gemm, op_plan, false);
}

void ow_gemm_plan_weights(ow_gemm_plan *plan, const ow_weights *weights, const ow_cpu *cpu) {
    choose(plan, &(ow_gemm){.weights = *weights}, cpu, 1, true);
}

static void describe_dense(const opw_plan *op_plan, ow_text *text) {
    const ow_gemm_plan *plan = OW_PLAN_STATE(op_plan, const ow_gemm_plan);
    plan->format->describe(tiling_for(plan, plan->mc), text);
}

void ow_gemm_plan_dense(opw_plan *op_plan, const ow_gemm *gemm) {
    ow_gemm_plan *plan = OW_PLAN_STATE(op_plan, ow_gemm_plan);
    choose_for_op(plan, gemm, op_plan, true);
    op_plan->kernel = tiling_for(plan, plan->mc)->kernel;
    op_plan->threads = plan->threads;
    op_plan->describe = describe_dense;
}

/* ---- Cutting tasks ---- */

typedef struct gemm_job {
    const ow_gemm_plan *plan;
    const ow_gemm *gemm;
    ow_row_range range;
    int64_t thread_cost; /* an even share of the range, in rows x columns */
    int tasks_per_thread;
} gemm_job;

static int64_t cost_per_column(ow_row_block block) {
    return ow_max(block.rows, ROWS_PER_READ);
}

static gemm_job job_for(const ow_gemm_plan *plan, const ow_gemm *gemm, ow_row_range range,
                        int threads) {
    enum { TASKS_PER_THREAD = 8 }; /* so threads end within an eighth of a share of each other */
    int64_t cost = 0;
    for (ow_row_range rest = range; !plan->row_blocks && rest.first < rest.end;)
        cost += cost_per_column(ow_take_row_block(&rest, plan->mc)) * gemm->weights.n;
    return (gemm_job){plan, gemm, range, cost / threads, threads > 1 ? TASKS_PER_THREAD : 1};
}

/* A task is a small part of a thread's share, so that one busy group spreads over all threads. */
static int64_t task_columns(const gemm_job *job, ow_row_block block) {
    /* A tile narrower than a panel is bound by latency. So a task that should have WIDEN_FROM
     * columns or more takes whole panels of the widest tier, at some cost in balance. Not so if a
     * thread's whole share is well below one, since that would leave many threads without work. */
    enum { WIDEST_PANEL = 64, WIDEN_FROM = 24, LEAST_WIDENED_SHARE = 48 };
    const ow_gemm_plan *plan = job->plan;
    const ow_gemm_tiling *tiling = tiling_for(plan, block.rows);
    if (plan->row_blocks)
        return tiling->nc;
    const int64_t share = job->thread_cost / cost_per_column(block);
    const int64_t columns =
        ow_max(ow_max(share / job->tasks_per_thread, ow_min(share, tiling->min_nc)), 1);
    const bool widens = columns >= WIDEN_FROM && share >= LEAST_WIDENED_SHARE;
    const int64_t multiple = widens ? ow_max(plan->nr, WIDEST_PANEL) : plan->nr;
    return ow_min(even_part(job->gemm->weights.n, columns, multiple), tiling->nc);
}

int64_t ow_gemm_task_columns(const ow_gemm_plan *plan, const ow_gemm *gemm, ow_row_range range,
                             ow_row_block block, int threads) {
    const gemm_job job = job_for(plan, gemm, range, threads);
    return task_columns(&job, block);
}

/* A block, its tasks [first_task, end_task) of nc columns, and what follows it. */
typedef struct cursor {
    ow_row_block block;
    int64_t first_task, end_task, nc;
    ow_row_range rest;
    int64_t blocks_left; /* if the plan has fixed their number */
} cursor;

static cursor before_first_block(const gemm_job *job) {
    return (cursor){.rest = job->range, .blocks_left = job->plan->row_blocks};
}

static void next_block(cursor *at, const gemm_job *job) {
    const int64_t mc = at->blocks_left
                           ? ow_ceil_div(at->rest.end - at->rest.first, at->blocks_left--)
                           : job->plan->mc;
    at->block = ow_take_row_block(&at->rest, mc);
    at->nc = task_columns(job, at->block);
    at->first_task = at->end_task;
    at->end_task += ow_ceil_div(job->gemm->weights.n, at->nc);
}

/* ---- The task loop ---- */

static void multiply(const void *context, ow_worker *worker) {
    const gemm_job *job = context;
    const ow_format *format = job->plan->format;
    ow_gemm_task task = {job->gemm, job->plan, .block.first = -1};
    cursor at = before_first_block(job);
    lay_out(&(ow_arena){worker->scratch, 0}, job->plan, &task);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        if (index < at.first_task) /* taken over from an earlier worker */
            at = before_first_block(job);
        while (index >= at.end_task)
            next_block(&at, job);
        if (task.block.first != at.block.first) {
            task.block = at.block;
            task.tiling = tiling_for(job->plan, at.block.rows);
            format->load_rows(&task);
        }
        task.column = (index - at.first_task) * at.nc;
        task.columns = ow_min(at.nc, job->gemm->weights.n - task.column);
        format->multiply(&task);
    }
}

void ow_gemm_run(const ow_gemm_plan *plan, const ow_gemm *gemm, ow_row_range range,
                 const ow_team *team) {
    const gemm_job job = job_for(plan, gemm, range, team->threads);
    cursor at = before_first_block(&job);
    while (gemm->weights.n && at.rest.first < at.rest.end)
        next_block(&at, &job);
    ow_parallel(team, at.end_task, multiply, &job);
}

void ow_gemm_run_groups(const ow_gemm_plan *plan, const ow_gemm *gemm, const int64_t *offsets,
                        const ow_team *team) {
    const int64_t n = gemm->weights.n, first = offsets[0], end = offsets[gemm->weights.groups];
    if (n == 0)
        return;
    ow_gemm_run(plan, gemm, (ow_row_range){offsets, 0, first, end}, team);
    for (int64_t r = 0; r < first; r++)
        ow_span_zero(ow_row(&gemm->out, r), n);
    for (int64_t r = end; r < gemm->m; r++)
        ow_span_zero(ow_row(&gemm->out, r), n);
}

void ow_gemm_run_dense(const opw_plan *op_plan, const ow_gemm *gemm, const ow_team *team) {
    const int64_t offsets[] = {0, gemm->m};
    ow_gemm_run(OW_PLAN_STATE(op_plan, const ow_gemm_plan), gemm,
                (ow_row_range){offsets, 0, 0, gemm->m}, team);
}
