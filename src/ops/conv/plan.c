#include "ops/conv/kernel.h"

#include "generated/mamba.h"

/* Blocks, chunks and parts fix the order of the sums, so they do not depend on the threads. */
typedef struct conv_tiling {
    void (*kernel)(const ow_conv_task *task, int64_t first, int64_t end);
    int64_t block_tokens, block_channels, channel_blocks;
    int64_t chunk_tokens, row_chunks, chunks, parts;
} conv_tiling;

typedef struct conv_job {
    ow_conv op;
    conv_tiling tiling;
    double *sums; /* backward: [parts, w + 1, dim], of the taps' gradients and then the bias's */
} conv_job;

/* A block is long on the axis that is dense in memory. The history is copied to the front after
 * each block, so a block has at least as many tokens. An update overwrites the history that its
 * first tokens read, so its rows are not cut into chunks. */
static conv_tiling choose_tiling(const ow_conv *op, const ow_conv_kernels *kernels) {
    enum {
        BLOCK_FLOATS = 4096, /* the signal and the result of a block fit in L1 */
        DENSE_TOKENS = 128,
        STRIDED_TOKENS = 16,
        CHUNK_TOKENS = 256, /* repay loading the taps and the history */
        MAX_PARTS = 32      /* bounds the memory of the sums */
    };
    const bool tokens_are_dense = op->S > 1 && ow_abs(op->x->stride[2]) < ow_abs(op->x->stride[1]);
    const int64_t tokens = ow_max(tokens_are_dense ? DENSE_TOKENS : STRIDED_TOKENS, op->length);
    conv_tiling tiling = {.kernel = op->out_grad ? kernels->backward : kernels->forward};
    tiling.block_tokens = ow_max(ow_min(tokens, op->S), 1);
    tiling.block_channels = ow_round_up(
        ow_ceil_div(BLOCK_FLOATS, ow_max(tiling.block_tokens, op->length)), OW_LINE_FLOATS);
    tiling.channel_blocks = ow_ceil_div(op->dim, tiling.block_channels);
    tiling.chunk_tokens = op->final && op->final == op->history ? ow_max(op->S, 1) : CHUNK_TOKENS;
    tiling.row_chunks = ow_max(ow_ceil_div(op->S, tiling.chunk_tokens), 1);
    tiling.chunks = op->active * tiling.row_chunks;
    tiling.parts = op->out_grad ? ow_min(tiling.chunks, MAX_PARTS) : tiling.chunks;
    return tiling;
}

static void lay_out(ow_conv_task *task, const conv_job *job, ow_arena *arena) {
    const ow_conv *op = &job->op;
    const int64_t margins = op->out_grad ? 2 * op->length : op->length;
    const int64_t rows = job->tiling.block_tokens + margins,
                  channels = ow_min(job->tiling.block_channels, op->dim);
    *task = (ow_conv_task){.op = op, .block_tokens = job->tiling.block_tokens};
    task->taps = ow_arena_floats(arena, op->w + 1, channels);
    task->signal = ow_arena_floats(arena, rows, channels);
    task->result = ow_arena_floats(arena, op->out_grad ? rows : job->tiling.block_tokens, channels);
    task->masks = ow_arena_take(arena, rows, sizeof *task->masks);
    task->grads = ow_arena_floats(arena, op->out_grad ? rows : 0, channels);
    task->dtaps = ow_arena_floats(arena, op->out_grad ? op->w + 1 : 0, channels);
}

static void lay_out_shared(conv_job *job, ow_arena *arena) {
    const int64_t rows = job->op.out_grad ? job->tiling.parts * (job->op.w + 1) : 0;
    job->sums = OW_ARENA_TAKE(arena, double, ow_capped_product(rows, job->op.dim));
}

static void run_tasks(const void *context, ow_worker *worker) {
    const conv_job *job = context;
    const ow_conv *op = &job->op;
    const conv_tiling *tiling = &job->tiling;
    ow_conv_task task;
    lay_out(&task, job, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t part = index / tiling->channel_blocks;
        task.channel = index % tiling->channel_blocks * tiling->block_channels;
        task.channels = ow_min(tiling->block_channels, op->dim - task.channel);
        if (op->out_grad)
            task.sums = job->sums + part * (op->w + 1) * op->dim + task.channel;
        for (int64_t i = 0; op->out_grad && i <= op->w; i++)
            memset(task.sums + i * op->dim, 0, (size_t)task.channels * sizeof(double));
        for (int64_t chunk = ow_part_start(tiling->chunks, tiling->parts, part);
             chunk < ow_part_start(tiling->chunks, tiling->parts, part + 1); chunk++) {
            const int64_t first = chunk % tiling->row_chunks * tiling->chunk_tokens;
            task.b = chunk / tiling->row_chunks;
            task.state_row = ow_state_row(op->state_rows, task.b);
            tiling->kernel(&task, first, ow_min(first + tiling->chunk_tokens, op->S));
        }
    }
}

void ow_conv_plan(opw_plan *plan) {
    conv_job job = {.op = ow_conv_of(&plan->call)};
    const ow_conv *op = &job.op;
    const double cycles_per_element = op->out_grad ? 6 : 3;
    job.tiling = choose_tiling(op, OW_SIMD_SELECT(ow_conv_blocks, &plan->cpu));
    *OW_PLAN_STATE(plan, conv_tiling) = job.tiling;
    plan->kernel = op->out_grad ? "conv_backward" : "conv";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op->x->numel * cycles_per_element);
    lay_out(&(ow_conv_task){0}, &job, &plan->scratch);
    lay_out_shared(&job, &plan->shared);
}

void ow_conv_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    conv_job job = {ow_conv_of(call), .tiling = *OW_PLAN_STATE(plan, const conv_tiling)};
    const ow_conv *op = &job.op;
    lay_out_shared(&job, &(ow_arena){team->shared, 0});
    ow_parallel(team, job.tiling.parts * job.tiling.channel_blocks, run_tasks, &job);
    const int64_t stride = (op->w + 1) * op->dim;
    for (int64_t i = 0; op->weight_grad && i < op->w; i++) {
        ow_view tap = *op->weight_grad;
        tap.data += i * tap.stride[1];
        tap.rank = 1;
        tap.numel = op->dim;
        ow_view_sum_parts(&tap, job.sums + i * op->dim, job.tiling.parts, stride);
    }
    if (op->bias_grad)
        ow_view_sum_parts(op->bias_grad, job.sums + op->w * op->dim, job.tiling.parts, stride);
}
