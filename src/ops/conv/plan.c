/* The checks, plan and tasks of the convolutions. A *span* is a range of one row's tokens; a task
 * is some consecutive spans of a block of channels. */
#include "ops/conv/kernel.h"

#include <inttypes.h>

#include "base/status.h"
#include "generated/mamba.h"

ow_conv ow_conv_of(const ow_call *call) {
    const ow_view *state = ow_named_tensor(call, OW_MAMBA_conv_state);
    ow_conv op = {
        .x = &call->tensor[0],
        .weight = ow_named_tensor(call, OW_MAMBA_weight),
        .bias = ow_named_tensor(call, OW_MAMBA_bias),
        .seq_idx = ow_named_tensor(call, OW_MAMBA_seq_idx),
        .history = state ? state : ow_named_tensor(call, OW_MAMBA_initial_states),
        .counts = ow_named_tensor(call, OW_MAMBA_cache_seqlens),
        .out = ow_named_tensor(call, OW_MAMBA_out),
        .final = state ? state : ow_named_tensor(call, OW_MAMBA_final_states),
        .out_grad = ow_named_tensor(call, OW_MAMBA_out_grad),
        .final_grad = ow_named_tensor(call, OW_MAMBA_final_states_grad),
        .x_grad = ow_named_tensor(call, OW_MAMBA_x_grad),
        .weight_grad = ow_named_tensor(call, OW_MAMBA_weight_grad),
        .bias_grad = ow_named_tensor(call, OW_MAMBA_bias_grad),
        .history_grad = ow_named_tensor(call, OW_MAMBA_initial_states_grad),
        .has_silu = ow_named_attr(call, OW_MAMBA_activation).integer != OW_MAMBA_ACTIVATION_NONE,
    };
    op.b = state ? state->shape[0] : op.x->shape[0];
    op.dim = op.weight->shape[0];
    op.S = op.x->rank == 3 ? op.x->shape[2] : 1;
    op.w = op.weight->shape[1];
    op.kept = state ? state->shape[2] : op.w - 1;
    op.visited = op.S || (op.kept && (op.final || op.history_grad)) ? op.b : 0;
    return op;
}

opw_status ow_conv_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_conv op = ow_conv_of(call);
    const int64_t sizes[] = {op.b, op.dim, op.kept};
    if (op.w == 0)
        return ow_fail_on_shape(call, op.weight, "[dim, w] with w > 0");
    OW_TRY(ow_expect_shape(call, op.history, "[b, dim, w - 1]", 3, sizes));
    OW_TRY(ow_expect_shape(call, op.final_grad, "[b, dim, w - 1]", 3, sizes));
    ow_shapes_bind(
        shapes, OW_MAMBA_past,
        ow_dim_apply(shapes, ow_dim_of(call, op.weight, 1), OW_ADD, ow_dim_constant(-1)));
    return OPW_OK;
}

opw_status ow_conv_update_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_conv op = ow_conv_of(call);
    (void)shapes;
    if (op.w == 0)
        return ow_fail_on_shape(call, op.weight, "[dim, w] with w > 0");
    if (op.kept < op.w - 1)
        return ow_fail_on_shape(call, op.history, "[b, dim, length] with length >= w - 1");
    return ow_expect_shape(call, op.x, op.x->rank == 3 ? "[b, dim, S]" : "[b, dim]",
                           op.x->rank == 3 ? 3 : 2, (int64_t[]){op.b, op.dim, op.S});
}

opw_status ow_conv_update_check(const ow_call *call) {
    const ow_view *counts = ow_named_tensor(call, OW_MAMBA_cache_seqlens);
    for (int64_t b = 0; counts && b < counts->numel; b++)
        if (ow_view_index(counts, b) < 0)
            return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                           "`cache_seqlens`[%" PRId64 "] must not be negative, got %" PRId64, b,
                           ow_view_index(counts, b));
    return OPW_OK;
}

/* ---- Tasks ---- */

/* Spans and parts decide the order of the sums. */
enum { TILE_FLOATS = 4096, SPAN_TOKENS = 256, MOST_PARTS = 32 };

typedef struct conv_job {
    ow_conv op;
    const ow_conv_kernels *kernels;
    int64_t tile_tokens, tile_channels, blocks, span_tokens, row_spans, spans, parts;
    double *sums; /* [parts, w + 1, dim] */
} conv_job;

/* A tile is long on the axis that is dense in memory. The history moves up after each tile, so a
 * tile has at least as many tokens. */
static conv_job job_of(const ow_call *call, const ow_cpu *cpu) {
    conv_job job = {ow_conv_of(call), .kernels = OW_SIMD_SELECT(ow_conv_tiles, cpu)};
    const ow_conv *op = &job.op;
    const bool tokens_are_dense = op->S > 1 && ow_abs(op->x->stride[2]) < ow_abs(op->x->stride[1]);
    job.tile_tokens = ow_max(ow_min(ow_max(tokens_are_dense ? 128 : 16, op->kept), op->S), 1);
    job.tile_channels =
        ow_round_up(ow_ceil_div(TILE_FLOATS, ow_max(job.tile_tokens, op->kept)), OW_LINE_FLOATS);
    job.blocks = ow_ceil_div(op->dim, job.tile_channels);
    job.span_tokens = op->final && op->final == op->history ? ow_max(op->S, 1) : SPAN_TOKENS;
    job.row_spans = ow_max(ow_ceil_div(op->S, job.span_tokens), 1);
    job.spans = op->visited * job.row_spans;
    job.parts = op->out_grad ? ow_min(job.spans, MOST_PARTS) : job.spans;
    return job;
}

static int64_t lay_out(ow_conv_work *work, const conv_job *job, char *scratch) {
    const ow_conv *op = &job->op;
    const int64_t margins = op->out_grad ? 2 * op->kept : op->kept;
    const int64_t rows = job->tile_tokens + margins, channels = ow_min(job->tile_channels, op->dim);
    ow_arena arena = {scratch, 0};
    *work = (ow_conv_work){.op = op, .tile_tokens = job->tile_tokens};
    work->taps = ow_arena_floats(&arena, op->w + 1, channels);
    work->signal = ow_arena_floats(&arena, rows, channels);
    work->result = ow_arena_floats(&arena, op->out_grad ? rows : job->tile_tokens, channels);
    work->masks = ow_arena_take(&arena, rows, sizeof *work->masks);
    work->grads = ow_arena_floats(&arena, op->out_grad ? rows : 0, channels);
    work->dtaps = ow_arena_floats(&arena, op->out_grad ? op->w + 1 : 0, channels);
    return arena.used;
}

static void run_tasks(const void *context, ow_worker *worker) {
    const conv_job *job = context;
    const ow_conv *op = &job->op;
    ow_conv_work work;
    lay_out(&work, job, worker->scratch);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t part = task / job->blocks;
        work.channel = task % job->blocks * job->tile_channels;
        work.channels = ow_min(job->tile_channels, op->dim - work.channel);
        if (op->out_grad)
            work.sums = job->sums + part * (op->w + 1) * op->dim + work.channel;
        for (int64_t i = 0; op->out_grad && i <= op->w; i++)
            memset(work.sums + i * op->dim, 0, (size_t)work.channels * sizeof(double));
        for (int64_t span = ow_part_start(job->spans, job->parts, part);
             span < ow_part_start(job->spans, job->parts, part + 1); span++) {
            const int64_t first = span % job->row_spans * job->span_tokens;
            work.b = span / job->row_spans;
            (op->out_grad ? job->kernels->backward : job->kernels->forward)(
                &work, first, ow_min(first + job->span_tokens, op->S));
        }
    }
}

void ow_conv_plan(opw_plan *plan) {
    const conv_job job = job_of(&plan->call, &plan->cpu);
    const ow_conv *op = &job.op;
    plan->kernel = op->out_grad ? "conv_backward" : "conv";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op->x->numel * (op->out_grad ? 6 : 3));
    plan->scratch_bytes = lay_out(&(ow_conv_work){0}, &job, NULL);
    if (op->out_grad)
        plan->shared_bytes =
            ow_capped_product(job.parts * (op->w + 1) * (int64_t)sizeof(double), op->dim);
}

void ow_conv_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    conv_job job = job_of(call, &plan->cpu);
    const ow_conv *op = &job.op;
    job.sums = (double *)team->shared;
    ow_parallel(team, job.parts * job.blocks, run_tasks, &job);
    const int64_t stride = (op->w + 1) * op->dim;
    for (int64_t i = 0; op->weight_grad && i < op->w; i++) {
        ow_view tap = *op->weight_grad;
        tap.data += i * tap.stride[1];
        tap.rank = 1;
        tap.numel = op->dim;
        ow_view_sum_parts(&tap, job.sums + i * op->dim, job.parts, stride);
    }
    if (op->bias_grad)
        ow_view_sum_parts(op->bias_grad, job.sums + op->w * op->dim, job.parts, stride);
}
