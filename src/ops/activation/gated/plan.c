/* A task is a range of rows, or a piece of one row if that is too long for a task. */
#include <math.h>

#include "generated/activation.h"
#include "ops/activation/gated/kernel.h"
#include "ops/rowwise.h"

typedef struct gating_plan {
    ow_gating_kernel *kernel;
    opw_dtype dense;
    int64_t rows, columns, parts, pieces;
} gating_plan;

typedef struct gating_job {
    ow_gating_call op;
    const gating_plan *plan;
} gating_job;

static ow_gating_kernel *choose_kernel(opw_plan *plan, const ow_gating_call *op) {
    const ow_gating_kernels *kernels = OW_SIMD_SELECT(ow_gating_rows, &plan->cpu);
    const ow_nonlinearity function = op->gating.function;
    const bool is_backward = op->out_grad;
    if (isinf(op->gating.limit) && (function == OW_SILU || function == OW_GELU_TANH)) {
        plan->kernel = is_backward ? "gating_sigmoid_backward" : "gating_sigmoid";
        return (function == OW_SILU ? kernels->silu : kernels->gelu_tanh)[is_backward];
    }
    if (isinf(op->gating.limit) && function == OW_GELU) {
        plan->kernel = is_backward ? "gating_gelu_backward" : "gating_gelu";
        return kernels->gelu[is_backward];
    }
    plan->kernel = is_backward ? "gating_backward" : "gating";
    return kernels->any[is_backward];
}

void ow_gating_plan(opw_plan *plan) {
    const ow_gating_call op = ow_gating_call_of(&plan->call);
    const ow_view *const views[] = {op.gate, op.up, op.out, op.out_grad, op.gate_grad, op.up_grad};
    const int64_t columns = op.gate->shape[op.gate->rank - 1];
    const double cycles_per_element = op.out_grad ? 2 : 1;
    gating_plan *state = OW_PLAN_STATE(plan, gating_plan);
    *state = (gating_plan){
        .kernel = choose_kernel(plan, &op),
        .dense = ow_dense_dtype(op.gate->dtype, views, OW_COUNT(views)),
        .rows = ow_count_rows(op.gate),
        .columns = columns,
        .parts = ow_count_row_parts(op.gate),
        .pieces = ow_ceil_div(columns, OW_TASK_ELEMENTS),
    };
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_element * (double)op.gate->numel);
}

static void run_tasks(const void *context, ow_worker *worker) {
    const gating_job *job = context;
    const gating_plan *plan = job->plan;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t part = task / plan->pieces, column = task % plan->pieces * OW_TASK_ELEMENTS;
        plan->kernel(&(ow_gating_task){&job->op, plan->dense,
                                       ow_part_start(plan->rows, plan->parts, part),
                                       ow_part_start(plan->rows, plan->parts, part + 1), column,
                                       ow_min(column + OW_TASK_ELEMENTS, plan->columns)});
    }
}

void ow_gating_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const gating_job job = {ow_gating_call_of(call), OW_PLAN_STATE(plan, const gating_plan)};
    ow_parallel(team, job.plan->parts * job.plan->pieces, run_tasks, &job);
}
