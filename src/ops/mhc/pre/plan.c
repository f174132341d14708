#include "gemm/split.h"
#include "generated/mhc.h"
#include "ops/mhc/pre/kernel.h"

typedef struct pre_plan {
    const ow_mhc_forward_kernels *forward; /* one of the two is NULL */
    const ow_mhc_backward_kernels *backward;
    int64_t width, slices, blocks;
    bool slices_are_tasks; /* forward */
} pre_plan;

typedef struct pre_job {
    ow_mhc_job base;
    const pre_plan *plan;
    float *slice_sums; /* of all blocks, if slices are tasks */
} pre_job;

/* ---- Memory ---- */

static int64_t count_slices(const pre_job *job) {
    return job->base.op.n * job->plan->slices;
}

static int64_t block_sums(const pre_job *job) {
    return count_slices(job) * ow_mhc_slice_sums(&job->base.op);
}

static pre_job lay_out(ow_arena *shared, const pre_plan *plan, const ow_call *call) {
    pre_job job = {{ow_mhc_pre_of(call), plan->width, .slices = plan->slices}, .plan = plan};
    const ow_mhc_pre *op = &job.base.op;
    if (plan->slices_are_tasks)
        job.slice_sums = OW_ARENA_TAKE(shared, float, plan->blocks *block_sums(&job));
    if (plan->backward) {
        job.base.factors = ow_arena_floats(shared, op->R, op->tokens);
        job.base.pre = ow_arena_floats(shared, op->n, op->tokens);
        job.base.along = OW_ARENA_TAKE(shared, float, op->tokens);
        job.base.sums = ow_arena_take(shared, plan->blocks, (op->R + 3) * (int64_t)sizeof(double));
    }
    return job;
}

static void *take_vectors(ow_arena *arena, int64_t count) {
    return ow_arena_take(arena, count, OW_CACHE_LINE);
}

/* Returns the room for a block's sums, where they are a worker's own. */
static float *lay_out_scratch(ow_arena *arena, const pre_job *job, ow_mhc_scratch *scratch) {
    const ow_mhc_pre *op = &job->base.op;
    const pre_plan *plan = job->plan;
    scratch->mixes = take_vectors(arena, op->R);
    scratch->gates = take_vectors(arena, op->R);
    if (plan->forward) {
        scratch->x = ow_arena_floats(arena, ow_min(op->tokens, OW_MHC_BLOCK), plan->width);
        if (!ow_view_rows_are_dense(op->phi))
            scratch->phi = ow_arena_floats(arena, op->R, plan->width);
        return plan->slices_are_tasks ? NULL : OW_ARENA_TAKE(arena, float, block_sums(job));
    }
    scratch->grads = take_vectors(arena, op->R);
    scratch->matrix = take_vectors(arena, op->n * op->n);
    scratch->divisors = take_vectors(arena, op->steps * op->n);
    scratch->phi_entries = OW_ARENA_TAKE(arena, float, 2 * op->R * plan->width);
    scratch->factors = take_vectors(arena, op->R);
    return NULL;
}

/* ---- The plan ---- */

/* Forward, the slices fix the order of the sums, so only C chooses them: three rows of phi fill
 * under half of L1. Backward they change no bit. There phi and phi_grad fill at most half of L2,
 * and each thread gets a slice. */
static int64_t slice_width(const ow_mhc_pre *op, const opw_plan *plan) {
    enum { FORWARD = 1024, MULTIPLE = 64 };
    const int64_t in_l2 = plan->cpu.l2_bytes / 2 / (2 * op->R * (int64_t)sizeof(float));
    const int64_t backward = ow_max(ow_min(in_l2, op->n * op->C / plan->threads), MULTIPLE);
    return even_part(op->C, op->h_in_grad ? backward : FORWARD, MULTIPLE);
}

void ow_mhc_pre_plan(opw_plan *plan) {
    enum { MACS_PER_CYCLE = 16, TOKENS_PER_READ = 8, BLOCKS_PER_THREAD = 4 };
    const ow_mhc_pre op = ow_mhc_pre_of(&plan->call);
    const bool is_backward = op.h_in_grad;
    const double cycles = (1 + is_backward) * (double)(op.tokens + TOKENS_PER_READ) *
                          (double)((op.R + 4) * op.n * op.C) / MACS_PER_CYCLE;
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads, cycles);
    plan->kernel = is_backward ? "mhc_backward" : "mhc_forward";
    plan->isa = ow_simd_isa(&plan->cpu);

    pre_plan *state = OW_PLAN_STATE(plan, pre_plan);
    *state = (pre_plan){
        .forward = is_backward ? NULL : OW_SIMD_SELECT(ow_mhc_forward, &plan->cpu),
        .backward = is_backward ? OW_SIMD_SELECT(ow_mhc_backward, &plan->cpu) : NULL,
        .width = slice_width(&op, plan),
        .blocks = ow_ceil_div(op.tokens, OW_MHC_BLOCK),
    };
    state->slices = ow_ceil_div(op.C, state->width);
    state->slices_are_tasks =
        !is_backward && plan->threads > 1 && state->blocks < BLOCKS_PER_THREAD * plan->threads;
    const pre_job job = lay_out(&plan->shared, state, &plan->call);
    lay_out_scratch(&plan->scratch, &job, &(ow_mhc_scratch){0});
}

/* ---- The run ---- */

static void project_slices(const void *context, ow_worker *worker) {
    const pre_job *job = context;
    ow_mhc_scratch scratch = {0};
    lay_out_scratch(&(ow_arena){worker->scratch, 0}, job, &scratch);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t block = task / count_slices(job);
        job->plan->forward->project(&job->base, &scratch, block, task % count_slices(job),
                                    job->slice_sums + block * block_sums(job));
    }
}

static void forward_blocks(const void *context, ow_worker *worker) {
    const pre_job *job = context;
    const ow_mhc_forward_kernels *kernels = job->plan->forward;
    ow_mhc_scratch scratch = {0};
    float *own = lay_out_scratch(&(ow_arena){worker->scratch, 0}, job, &scratch);
    for (int64_t block; (block = ow_next_task(worker)) >= 0;) {
        for (int64_t slice = 0; own && slice < count_slices(job); slice++)
            kernels->project(&job->base, &scratch, block, slice, own);
        kernels->finish(&job->base, &scratch, block,
                        own ? own : job->slice_sums + block * block_sums(job));
    }
}

static void differentiate_blocks(const void *context, ow_worker *worker) {
    const pre_job *job = context;
    ow_mhc_scratch scratch = {0};
    lay_out_scratch(&(ow_arena){worker->scratch, 0}, job, &scratch);
    for (int64_t block; (block = ow_next_task(worker)) >= 0;)
        job->plan->backward->differentiate(&job->base, &scratch, block);
}

static void spread_slices(const void *context, ow_worker *worker) {
    const pre_job *job = context;
    ow_mhc_scratch scratch = {0};
    lay_out_scratch(&(ow_arena){worker->scratch, 0}, job, &scratch);
    for (int64_t slice; (slice = ow_next_task(worker)) >= 0;)
        job->plan->backward->spread(&job->base, &scratch, slice);
}

void ow_mhc_pre_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const pre_plan *state = OW_PLAN_STATE(plan, const pre_plan);
    const pre_job job = lay_out(&(ow_arena){team->shared, 0}, state, call);
    const ow_mhc_pre *op = &job.base.op;
    if (state->slices_are_tasks)
        ow_parallel(team, state->blocks * count_slices(&job), project_slices, &job);
    ow_parallel(team, state->blocks, state->forward ? forward_blocks : differentiate_blocks, &job);
    if (state->forward)
        return;
    if (op->x_grad || op->phi_grad)
        ow_parallel(team, count_slices(&job), spread_slices, &job);
    const double *sums = state->blocks ? job.base.sums : NULL;
    ow_view_sum_parts(op->bias_grad, sums, state->blocks, op->R + 3);
    ow_view_sum_parts(op->alpha_grad, sums ? sums + op->R : NULL, state->blocks, op->R + 3);
}
