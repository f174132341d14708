/* The checks, plan and tasks of the gated norm. A task is a range of rows. */
#include "ops/norm/gated/kernel.h"

#include <inttypes.h>

#include "base/status.h"
#include "generated/mamba.h"

ow_gated_norm ow_gated_norm_of(const ow_call *call) {
    ow_gated_norm op = {
        .x = &call->tensor[0],
        .weight = &call->tensor[1],
        .bias = ow_named_tensor(call, OW_MAMBA_bias),
        .z = ow_named_tensor(call, OW_MAMBA_z),
        .out = ow_named_tensor(call, OW_MAMBA_out),
        .out_grad = ow_named_tensor(call, OW_MAMBA_out_grad),
        .x_grad = ow_named_tensor(call, OW_MAMBA_x_grad),
        .weight_grad = ow_named_tensor(call, OW_MAMBA_weight_grad),
        .bias_grad = ow_named_tensor(call, OW_MAMBA_bias_grad),
        .z_grad = ow_named_tensor(call, OW_MAMBA_z_grad),
        .group = ow_named_attr(call, OW_MAMBA_group_size).integer,
        .eps = ow_named_attr(call, OW_MAMBA_eps).real,
        .gates_first = !ow_named_attr(call, OW_MAMBA_norm_before_gate).integer,
    };
    op.D = op.weight->numel;
    op.rows = op.D ? op.x->numel / op.D : 0;
    op.group = op.group && op.D ? op.group : op.D;
    op.groups = op.D ? op.D / op.group : 0;
    return op;
}

opw_status ow_gated_norm_infer(const ow_call *call, ow_shapes *shapes) {
    const ow_gated_norm op = ow_gated_norm_of(call);
    (void)shapes;
    if (op.groups * op.group != op.D)
        return ow_fail(OPW_ERROR_ARGUMENT, call->op->info.name,
                       "`group_size` must divide the %" PRId64 " channels, got %" PRId64, op.D,
                       op.group);
    return OPW_OK;
}

typedef struct norm_job {
    ow_gated_norm op;
    const ow_gated_norm_kernels *kernels;
    int64_t parts;
    double *sums; /* [parts, 2, D] */
} norm_job;

/* Backward, a part's sums take as many bytes as four rows, so it has more rows. */
static norm_job job_of(const ow_call *call, const ow_cpu *cpu) {
    enum { FEWEST_ELEMENTS = 16384, MOST_PARTS = 128 };
    norm_job job = {ow_gated_norm_of(call), .kernels = OW_SIMD_SELECT(ow_gated_norm_rows, cpu)};
    job.parts = ow_min(ow_min(ow_ceil_div(job.op.x->numel, FEWEST_ELEMENTS),
                              ow_ceil_div(job.op.rows, job.op.out_grad ? 32 : 4)),
                       MOST_PARTS);
    return job;
}

static int64_t lay_out(ow_gated_norm_work *work, const ow_gated_norm *op, char *scratch) {
    ow_floats *const parameters[] = {&work->weight, &work->bias, &work->dweight, &work->dbias};
    ow_floats *const stages[] = {&work->x, &work->z, &work->grad, &work->sigmoid};
    ow_arena arena = {scratch, 0};
    work->op = op;
    for (int i = 0; i < (op->out_grad ? OW_COUNT(parameters) : 2); i++)
        *parameters[i] = ow_arena_floats(&arena, op->groups, op->group);
    for (int i = 0; i < OW_COUNT(stages); i++)
        *stages[i] = ow_arena_floats(&arena, 1, op->group);
    return arena.used;
}

static void run_tasks(const void *context, ow_worker *worker) {
    const norm_job *job = context;
    const ow_gated_norm *op = &job->op;
    ow_gated_norm_work work;
    lay_out(&work, op, worker->scratch);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        if (op->out_grad)
            work.sums = memset(job->sums + 2 * part * op->D, 0, 2 * (size_t)op->D * sizeof(double));
        (op->out_grad ? job->kernels->backward
                      : job->kernels->forward)(&work, ow_part_start(op->rows, job->parts, part),
                                               ow_part_start(op->rows, job->parts, part + 1));
    }
}

void ow_gated_norm_plan(opw_plan *plan) {
    const norm_job job = job_of(&plan->call, &plan->cpu);
    const ow_gated_norm *op = &job.op;
    plan->kernel = op->out_grad ? "gated_norm_backward" : "gated_norm";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op->x->numel * (op->out_grad ? 4 : 2));
    plan->threads = (int)ow_max(ow_min(plan->threads, job.parts), 1);
    plan->scratch_bytes = lay_out(&(ow_gated_norm_work){0}, op, NULL);
    if (op->out_grad)
        plan->shared_bytes = ow_capped_product(2 * job.parts * (int64_t)sizeof(double), op->D);
}

void ow_gated_norm_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    norm_job job = job_of(call, &plan->cpu);
    const ow_gated_norm *op = &job.op;
    job.sums = (double *)team->shared;
    ow_parallel(team, job.parts, run_tasks, &job);
    ow_view_sum_parts(op->weight_grad, job.sums, job.parts, 2 * op->D);
    ow_view_sum_parts(op->bias_grad, job.parts ? job.sums + op->D : NULL, job.parts, 2 * op->D);
}
