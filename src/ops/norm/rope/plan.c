#include "generated/compressor.h"
#include "ops/norm/rope/kernel.h"
#include "ops/rowwise.h"

typedef struct rope_plan {
    const ow_converter *convert;
    ow_rope_kernel *kernel;
    opw_dtype dense;
    int64_t rows, width, pairs;
    int64_t parts; /* by shape alone, so that the thread count cannot change weight_grad */
} rope_plan;

typedef struct rope_job {
    ow_norm_rope op;
    const rope_plan *plan;
    double *sums; /* [parts, width] */
} rope_job;

static double *lay_out(ow_arena *arena, const rope_job *job) {
    const rope_plan *plan = job->plan;
    return OW_ARENA_TAKE(arena, double, job->op.weight_grad ? plan->parts * plan->width : 0);
}

static ow_rope_task lay_out_scratch(ow_arena *arena, const rope_job *job) {
    const rope_plan *plan = job->plan;
    ow_rope_task task = {&job->op, plan->dense, plan->width, plan->pairs, .sums = NULL};
    task.weight = OW_ARENA_TAKE(arena, float, task.width);
    task.x = OW_ARENA_TAKE(arena, float, task.width);
    task.dn = OW_ARENA_TAKE(arena, float, job->op.out_grad ? task.width : 0);
    task.dweight = OW_ARENA_TAKE(arena, float, job->op.out_grad ? task.width : 0);
    task.cos = OW_ARENA_TAKE(arena, float, 2 * task.pairs);
    task.sin = OW_ARENA_TAKE(arena, float, 2 * task.pairs);
    return task;
}

static void run_parts(const void *context, ow_worker *worker) {
    const rope_job *job = context;
    const rope_plan *plan = job->plan;
    ow_rope_task task = lay_out_scratch(&(ow_arena){worker->scratch, 0}, job);
    ow_widen(plan->convert, task.weight, ow_span_of(job->op.weight, 0), task.width);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        if (job->op.weight_grad)
            task.sums =
                memset(job->sums + part * task.width, 0, (size_t)task.width * sizeof(double));
        plan->kernel(&task, ow_part_start(plan->rows, plan->parts, part),
                     ow_part_start(plan->rows, plan->parts, part + 1));
    }
}

static void plan_rows(opw_plan *plan, ow_norm_rope op) {
    enum { MOST_PARTS = 256 }; /* one for each of the most threads */
    const ow_view *const rows[] = {op.x, op.out_grad, op.result};
    const ow_rope_kernels *kernels = OW_SIMD_SELECT(ow_rope_rows, &plan->cpu);
    rope_plan *state = OW_PLAN_STATE(plan, rope_plan);
    *state = (rope_plan){
        .convert = OW_SIMD_SELECT(ow_convert, &plan->cpu),
        .kernel = op.out_grad ? kernels->backward : kernels->forward,
        .dense = ow_dense_dtype(op.x->dtype, rows, OW_COUNT(rows)),
        .rows = ow_count_rows(op.x),
        .width = op.weight->numel,
        .pairs = op.cos->shape[op.cos->rank - 1],
        .parts = ow_min(ow_count_row_parts(op.x), MOST_PARTS),
    };
    const rope_job job = {op, state, NULL};
    lay_out(&plan->shared, &job);
    if (state->rows)
        lay_out_scratch(&plan->scratch, &job);
    plan->kernel = "rmsnorm_rope_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op.x->numel); /* a cycle for each */
}

static void run_rows(const opw_plan *plan, ow_norm_rope op, const ow_team *team) {
    rope_job job = {op, OW_PLAN_STATE(plan, const rope_plan), NULL};
    job.sums = lay_out(&(ow_arena){team->shared, 0}, &job);
    if (job.plan->parts)
        ow_parallel(team, job.plan->parts, run_parts, &job);
    ow_view_sum_parts(op.weight_grad, job.sums, job.plan->parts, job.plan->width);
}

static ow_norm_rope forward_of(const ow_call *call) {
    const ow_rmsnorm_rope op = ow_rmsnorm_rope_operands(call);
    return (ow_norm_rope){op.x, op.weight, op.cos, op.sin, .result = op.out, .eps = op.eps};
}

static ow_norm_rope backward_of(const ow_call *call) {
    const ow_rmsnorm_rope_grad op = ow_rmsnorm_rope_grad_operands(call);
    return (ow_norm_rope){op.x,        op.weight, op.cos,         op.sin,
                          op.out_grad, op.x_grad, op.weight_grad, .eps = op.eps};
}

void ow_rmsnorm_rope_plan(opw_plan *plan) {
    plan_rows(plan, forward_of(&plan->call));
}

void ow_rmsnorm_rope_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_rows(plan, forward_of(call), team);
}

void ow_rmsnorm_rope_grad_plan(opw_plan *plan) {
    plan_rows(plan, backward_of(&plan->call));
}

void ow_rmsnorm_rope_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_rows(plan, backward_of(call), team);
}
