#include "generated/norm.h"
#include "ops/norm/plain/kernel.h"
#include "ops/rowwise.h"

typedef struct norm_plan {
    const ow_converter *convert;
    ow_norm_kernel *kernel;
    opw_dtype dense;
    bool has_dense_parameters;
    int64_t rows, parts; /* by shape alone, since the parts fix the order of the sums */
} norm_plan;

typedef struct norm_job {
    ow_norm op;
    const norm_plan *plan;
    double *sums; /* [parts, 2, D], or NULL */
} norm_job;

static bool has_sums(const ow_norm *op) {
    return op->weight_grad || op->bias_grad;
}

static double *lay_out(ow_arena *arena, const norm_job *job) {
    const int64_t count = has_sums(&job->op) ? 2 * job->plan->parts * job->op.D : 0;
    return count ? OW_ARENA_TAKE(arena, double, count) : NULL;
}

static ow_norm_task lay_out_scratch(ow_arena *arena, const norm_job *job) {
    const ow_norm *op = &job->op;
    ow_norm_task task = {op, job->plan->dense, job->plan->has_dense_parameters, .sums = NULL};
    task.u = OW_ARENA_TAKE(arena, float, op->D);
    task.dweight = op->weight_grad ? OW_ARENA_TAKE(arena, float, op->D) : NULL;
    task.dbias = op->bias_grad ? OW_ARENA_TAKE(arena, float, op->D) : NULL;
    task.weight = op->out_grad && op->weight ? OW_ARENA_TAKE(arena, float, op->D) : NULL;
    return task;
}

/* A part's sums are as large as four rows of floats, so it needs many rows to repay them. */
static int64_t count_parts(const ow_norm *op) {
    enum { LEAST_ROWS = 32, MOST_PARTS = 128 };
    const int64_t parts = ow_count_row_parts(op->input);
    const int64_t by_rows = ow_ceil_div(ow_count_rows(op->input), LEAST_ROWS);
    return has_sums(op) ? ow_min(ow_min(parts, by_rows), MOST_PARTS) : parts;
}

void ow_norm_plan(opw_plan *plan) {
    norm_plan *state = OW_PLAN_STATE(plan, norm_plan);
    const norm_job job = {ow_norm_of(&plan->call), state, NULL};
    const ow_norm *op = &job.op;
    const ow_view *const forward[] = {op->input, op->residual, op->post_residual, op->out, op->sum};
    const ow_view *const backward[] = {
        op->input,      op->residual,      op->out_grad,          op->sum_grad,
        op->input_grad, op->residual_grad, op->post_residual_grad};
    const ow_view *const parameters[] = {op->weight, op->bias};
    const ow_norm_kernels *kernels = OW_SIMD_SELECT(ow_norm_rows, &plan->cpu);
    const opw_dtype dtype = op->input->dtype;
    *state = (norm_plan){
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
        .kernel = op->out_grad ? kernels->backward : kernels->forward,
        .dense = op->out_grad ? ow_dense_dtype(dtype, backward, OW_COUNT(backward))
                              : ow_dense_dtype(dtype, forward, OW_COUNT(forward)),
        .has_dense_parameters = ow_dense_dtype(dtype, parameters, OW_COUNT(parameters)) == dtype,
        .rows = ow_count_rows(op->input),
        .parts = count_parts(op),
    };
    lay_out(&plan->shared, &job);
    if (state->parts)
        lay_out_scratch(&plan->scratch, &job);
    const double cycles_per_element = op->out_grad ? 2 : 0.75;
    plan->kernel = op->out_grad ? "norm_backward" : "norm";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_element * (double)op->input->numel);
    plan->threads = (int)ow_max(ow_min(plan->threads, state->parts), 1);
}

static void run_parts(const void *context, ow_worker *worker) {
    const norm_job *job = context;
    const norm_plan *plan = job->plan;
    const int64_t sums = 2 * job->op.D;
    ow_norm_task task = lay_out_scratch(&(ow_arena){worker->scratch, 0}, job);
    if (task.weight)
        ow_widen(plan->convert, task.weight, ow_span_of(job->op.weight, 0), job->op.D);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        if (job->sums)
            task.sums = memset(job->sums + part * sums, 0, (size_t)sums * sizeof(double));
        plan->kernel(&task, ow_part_start(plan->rows, plan->parts, part),
                     ow_part_start(plan->rows, plan->parts, part + 1));
    }
}

void ow_norm_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    norm_job job = {ow_norm_of(call), OW_PLAN_STATE(plan, const norm_plan), NULL};
    const ow_norm *op = &job.op;
    const int64_t parts = job.plan->parts;
    job.sums = lay_out(&(ow_arena){team->shared, 0}, &job);
    if (parts)
        ow_parallel(team, parts, run_parts, &job);
    if (!has_sums(op))
        return;
    ow_view_sum_parts(op->weight_grad, job.sums, parts, 2 * op->D);
    ow_view_sum_parts(op->bias_grad, job.sums ? job.sums + op->D : NULL, parts, 2 * op->D);
}
