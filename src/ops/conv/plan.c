#include "generated/mamba.h"
#include "machine/tuning.h"
#include "ops/conv/task.h"

/* Backward, the tokens of sweeps, chunks and parts fix the order of the sums, so they do not depend
 * on the threads. The blocks of channels may. */
typedef struct conv_plan {
    ow_conv_method method;
    int64_t block_channels, channel_blocks;
    int64_t blocked_channels; /* any others are a last block of their own */
    int64_t chunk_tokens, row_chunks, chunks, parts;
} conv_plan;

typedef struct conv_job {
    ow_conv op;
    const conv_plan *plan;
    double *sums;    /* backward: [parts, w + 1, dim], of the taps' gradients and then the bias's */
    ow_floats dtaps; /* their totals */
} conv_job;

/* ---- The plan ---- */

enum { CHANNELS = 1, TOKENS = 2 }; /* the axes of x */

static bool is_dense_in(const ow_view *view, int axis) {
    return view && axis < view->rank && view->stride[axis] == ow_dtype_size(view->dtype);
}

/* Whether all that a sweep reads and writes is dense along an axis. */
static bool sweeps_along(const ow_conv *op, int axis) {
    return op->w == OW_CONV_TAPS && op->x->rank == 3 && op->x->shape[axis] > 1 &&
           is_dense_in(op->x, axis) &&
           (op->out_grad ? is_dense_in(op->out_grad, axis) && is_dense_in(op->x_grad, axis)
                         : is_dense_in(op->out, axis));
}

/* Whether the last two axes are dense as one. */
static bool has_dense_planes(const ow_view *view) {
    const int last = view->rank - 1;
    return is_dense_in(view, last) &&
           view->stride[last - 1] == view->shape[last] * view->stride[last];
}

static bool is_step(const ow_conv *op) {
    return op->S == 1 && op->final && op->final == op->history && !op->counts &&
           op->w == OW_CONV_TAPS && op->length <= OW_CONV_TAPS && has_dense_planes(op->history) &&
           has_dense_planes(op->weight) && is_dense_in(op->x, CHANNELS) &&
           is_dense_in(op->out, CHANNELS) && (!op->bias || is_dense_in(op->bias, 0));
}

static ow_conv_method choose_loops(const ow_conv *op, const opw_plan *plan) {
    enum { LEAST_LINE = 32 }; /* tokens that repay a line's carry */
    const bool is_backward = op->out_grad;
    ow_conv_method method = {
        .mover = OW_SIMD_SELECT(ow_blocks, &plan->cpu),
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
        .sweeps = OW_SIMD_SELECT(ow_conv_sweep_loops, &plan->cpu),
        .stepper = is_step(op) ? OW_SIMD_SELECT(ow_conv_step_loop, &plan->cpu) : NULL,
        /* The inputs pass through the caches too, and push the result out. */
        .prefers_nontemporal = ow_outgrows_caches(
            &plan->cpu, ow_capped_product(ow_view_bytes(op->x), is_backward ? 3 : 2),
            plan->threads),
    };
    if (op->w == OW_CONV_TAPS)
        method.staged = method.sweeps->tiles(OPW_FLOAT32, is_backward);
    if (sweeps_along(op, CHANNELS)) {
        method.direct = method.sweeps->tiles(op->x->dtype, is_backward);
    } else if (sweeps_along(op, TOKENS) && op->S >= LEAST_LINE) {
        method.direct = method.sweeps->lines(op->x->dtype, is_backward);
        method.has_lines = method.direct.run;
    }
    return method;
}

/* A staged block is long on the axis that is dense in memory. Beside a direct loop it only takes
 * what that leaves. */
static void choose_tokens(conv_plan *plan, const ow_conv *op) {
    enum {
        DENSE_TOKENS = 128,
        STRIDED_TOKENS = 16,
        CHUNK_TOKENS = 256, /* repay loading the carry */
        LINE_TOKENS = 8192,
        /* What tiles and lines sum in floats, before the doubles take over. */
        TILE_SUM_TOKENS = 64,
        LINE_SUM_TOKENS = 1024,
        MAX_PARTS = 32 /* bounds the memory of the sums */
    };
    ow_conv_method *method = &plan->method;
    const bool tokens_are_dense = op->S > 1 && ow_abs(op->x->stride[2]) < ow_abs(op->x->stride[1]);
    const int64_t staged = method->direct.run ? method->direct.tokens
                           : tokens_are_dense ? DENSE_TOKENS
                                              : STRIDED_TOKENS;
    plan->chunk_tokens = !method->has_lines ? CHUNK_TOKENS
                         : op->out_grad     ? LINE_SUM_TOKENS
                                            : LINE_TOKENS;
    plan->row_chunks = ow_max(ow_ceil_div(op->S, plan->chunk_tokens), 1);
    plan->chunks = op->active * plan->row_chunks;
    plan->parts = op->out_grad ? ow_min(plan->chunks, MAX_PARTS) : plan->chunks;
    method->direct_tokens =
        op->out_grad && !method->has_lines ? TILE_SUM_TOKENS : plan->chunk_tokens;
    method->staged_tokens = ow_max(ow_min(staged, op->S), 1);
}

/* Nearly equal blocks, and enough of them for the threads. */
static void choose_channels(conv_plan *plan, const ow_conv *op, int threads) {
    enum {
        STAGED_FLOATS = 4096, /* stay in L1 */
        LINE_CHANNELS = 64,   /* a task's edges are in cache when its lines come to them */
        UNIT = OW_CONV_BLOCK_UNIT,
        TASKS_PER_THREAD = 2
    };
    const ow_conv_method *method = &plan->method;
    const bool needs_vectors = method->stepper || (method->direct.run && !method->has_lines);
    const int64_t channels = needs_vectors ? op->dim - op->dim % OW_LINE_FLOATS : op->dim,
                  rows = ow_max(method->staged_tokens, op->length),
                  most = ow_min(ow_round_up(ow_ceil_div(STAGED_FLOATS, rows), UNIT),
                                method->has_lines ? LINE_CHANNELS : OW_CONV_MOST_CHANNELS),
                  tasks = threads > 1 ? TASKS_PER_THREAD * (int64_t)threads : 1,
                  for_caches = ow_ceil_div(channels, ow_max(ow_ceil_div(channels, most), 1)),
                  for_threads = channels / ow_ceil_div(tasks, ow_max(plan->parts, 1));
    plan->blocked_channels = channels;
    plan->block_channels = ow_round_up(for_caches, UNIT);
    if (for_threads < for_caches)
        plan->block_channels = for_threads - for_threads % UNIT;
    plan->block_channels = ow_max(plan->block_channels, UNIT);
    plan->channel_blocks = ow_ceil_div(channels, plan->block_channels) + (channels < op->dim);
}

static void lay_out(ow_conv_task *task, const conv_job *job, ow_arena *arena) {
    const ow_conv *op = &job->op;
    const ow_conv_method *method = &job->plan->method;
    const int64_t channels = ow_min(job->plan->block_channels, op->dim),
                  carry_rows = ow_conv_carry_rows(op->w, op->out_grad);
    *task = (ow_conv_task){.op = op, .method = method};
    task->carry = op->w == OW_CONV_TAPS
                      ? (ow_floats){OW_ARENA_TAKE(arena, float, carry_rows *OW_CONV_CARRY_STRIDE),
                                    OW_CONV_CARRY_STRIDE}
                      : ow_arena_floats(arena, carry_rows, channels);
    task->history = ow_arena_floats(arena, op->length + ow_min(op->length, op->S), channels);
    task->signal = ow_arena_floats(arena, method->staged_tokens, channels);
    task->grads = ow_arena_floats(arena, op->out_grad ? method->staged_tokens : 0, channels);
}

static void lay_out_shared(conv_job *job, ow_arena *arena) {
    const int64_t rows = job->op.out_grad ? job->op.w + 1 : 0, dim = job->op.dim;
    job->sums =
        OW_ARENA_TAKE(arena, double, ow_capped_product(ow_max(job->plan->parts, 1) * rows, dim));
    job->dtaps = ow_arena_floats(arena, rows, dim);
}

void ow_conv_plan(opw_plan *plan) {
    conv_plan *state = OW_PLAN_STATE(plan, conv_plan);
    conv_job job = {ow_conv_of(&plan->call), .plan = state};
    const ow_conv *op = &job.op;
    const double cycles_per_element = op->out_grad || op->S == 1 ? 4 : 2;
    plan->threads = ow_threads_worth(plan->threads, (double)op->x->numel * cycles_per_element);
    *state = (conv_plan){.method = choose_loops(op, plan)};
    choose_tokens(state, op);
    choose_channels(state, op, plan->threads);
    plan->kernel = state->method.stepper      ? "conv_step"
                   : state->method.has_lines  ? "conv_lines"
                   : state->method.direct.run ? "conv_tiles"
                                              : "conv_staged";
    plan->isa = ow_simd_isa(&plan->cpu);
    lay_out(&(ow_conv_task){0}, &job, &plan->scratch);
    lay_out_shared(&job, &plan->shared);
}

/* ---- The run ---- */

static void run_tasks(const void *context, ow_worker *worker) {
    const conv_job *job = context;
    const ow_conv *op = &job->op;
    const conv_plan *plan = job->plan;
    ow_conv_task task;
    lay_out(&task, job, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t part = index / plan->channel_blocks, blocked = plan->blocked_channels;
        task.channel = ow_min(index % plan->channel_blocks * plan->block_channels, blocked);
        task.channels = task.channel < blocked
                            ? ow_min(plan->block_channels, blocked - task.channel)
                            : op->dim - blocked;
        if (op->out_grad)
            task.sums = job->sums + part * (op->w + 1) * op->dim + task.channel;
        for (int64_t i = 0; op->out_grad && i <= op->w; i++)
            memset(task.sums + i * op->dim, 0, (size_t)task.channels * sizeof(double));
        for (int64_t chunk = ow_part_start(plan->chunks, plan->parts, part);
             chunk < ow_part_start(plan->chunks, plan->parts, part + 1); chunk++) {
            const int64_t first = chunk % plan->row_chunks * plan->chunk_tokens,
                          end = ow_min(first + plan->chunk_tokens, op->S);
            task.b = chunk / plan->row_chunks;
            task.state_row = ow_state_row(op->state_rows, task.b);
            (op->out_grad ? ow_conv_backward : ow_conv_forward)(&task, first, end);
        }
    }
}

/* Adds up the parts in their order, and stores the gradients of the weight and the bias. */
static void store_sums(const conv_job *job) {
    const ow_conv *op = &job->op;
    const ow_block_mover *mover = job->plan->method.mover;
    const int64_t count = (op->w + 1) * op->dim;
    double *restrict totals = job->sums;
    if (job->plan->parts == 0)
        memset(totals, 0, (size_t)count * sizeof *totals);
    for (int64_t part = 1; part < job->plan->parts; part++)
        for (int64_t i = 0; i < count; i++)
            totals[i] += totals[part * count + i];
    for (int64_t i = 0; i <= op->w; i++)
        for (int64_t d = 0; d < op->dim; d++)
            ow_floats_row(job->dtaps, i)[d] = (float)totals[i * op->dim + d];
    if (op->weight_grad)
        mover->store(ow_conv_taps(op->weight_grad), job->dtaps, op->w, op->dim);
    if (op->bias_grad)
        mover->store(ow_conv_taps(op->bias_grad), ow_floats_from(job->dtaps, op->w), 1, op->dim);
}

void ow_conv_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    conv_job job = {ow_conv_of(call), .plan = OW_PLAN_STATE(plan, const conv_plan)};
    lay_out_shared(&job, &(ow_arena){team->shared, 0});
    ow_parallel(team, job.plan->parts * job.plan->channel_blocks, run_tasks, &job);
    if (job.op.out_grad && job.op.dim)
        store_sums(&job);
}
