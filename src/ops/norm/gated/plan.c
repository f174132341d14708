#include "ops/norm/gated/kernel.h"

#include "generated/mamba.h"

typedef struct norm_tiling {
    void (*kernel)(const ow_gated_norm_task *task, int64_t first_row, int64_t end);
    int64_t parts; /* ranges of rows, by shape alone since they fix the order of the sums */
} norm_tiling;

typedef struct norm_job {
    ow_gated_norm op;
    norm_tiling tiling;
    double *sums; /* backward: [parts, 2, D] */
} norm_job;

/* Each part loads the weight and the bias. Backward it also writes sums as large as four rows of
 * floats, and so needs more rows to repay that. */
static int64_t count_parts(const ow_gated_norm *op) {
    enum { PART_ELEMENTS = 16384, FORWARD_ROWS = 4, BACKWARD_ROWS = 32, MAX_PARTS = 128 };
    const int64_t by_rows = ow_ceil_div(op->rows, op->out_grad ? BACKWARD_ROWS : FORWARD_ROWS);
    return ow_min(ow_min(ow_ceil_div(op->x->numel, PART_ELEMENTS), by_rows), MAX_PARTS);
}

static void lay_out(ow_gated_norm_task *task, const ow_gated_norm *op, ow_arena *arena) {
    ow_floats *const parameters[] = {&task->weight, &task->bias, &task->dweight, &task->dbias};
    ow_floats *const stages[] = {&task->x, &task->z, &task->grad, &task->sigmoid};
    task->op = op;
    for (int i = 0; i < (op->out_grad ? OW_COUNT(parameters) : 2); i++)
        *parameters[i] = ow_arena_floats(arena, op->groups, op->group_size);
    for (int i = 0; i < OW_COUNT(stages); i++)
        *stages[i] = ow_arena_floats(arena, 1, op->group_size);
}

static void lay_out_shared(norm_job *job, ow_arena *arena) {
    const int64_t rows = job->op.out_grad ? 2 * job->tiling.parts : 0;
    job->sums = OW_ARENA_TAKE(arena, double, ow_capped_product(rows, job->op.D));
}

static void run_tasks(const void *context, ow_worker *worker) {
    const norm_job *job = context;
    const ow_gated_norm *op = &job->op;
    ow_gated_norm_task task;
    lay_out(&task, op, &(ow_arena){worker->scratch, 0});
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        if (op->out_grad)
            task.sums = memset(job->sums + 2 * part * op->D, 0, 2 * (size_t)op->D * sizeof(double));
        job->tiling.kernel(&task, ow_part_start(op->rows, job->tiling.parts, part),
                           ow_part_start(op->rows, job->tiling.parts, part + 1));
    }
}

void ow_gated_norm_plan(opw_plan *plan) {
    norm_job job = {.op = ow_gated_norm_of(&plan->call)};
    const ow_gated_norm *op = &job.op;
    const ow_gated_norm_kernels *kernels = OW_SIMD_SELECT(ow_gated_norm_rows, &plan->cpu);
    const double cycles_per_element = op->out_grad ? 4 : 2;
    job.tiling =
        (norm_tiling){op->out_grad ? kernels->backward : kernels->forward, count_parts(op)};
    *OW_PLAN_STATE(plan, norm_tiling) = job.tiling;
    plan->kernel = op->out_grad ? "gated_norm_backward" : "gated_norm";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)op->x->numel * cycles_per_element);
    plan->threads = (int)ow_max(ow_min(plan->threads, job.tiling.parts), 1);
    lay_out(&(ow_gated_norm_task){0}, op, &plan->scratch);
    lay_out_shared(&job, &plan->shared);
}

void ow_gated_norm_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    norm_job job = {ow_gated_norm_of(call), .tiling = *OW_PLAN_STATE(plan, const norm_tiling)};
    const ow_gated_norm *op = &job.op;
    const int64_t parts = job.tiling.parts;
    lay_out_shared(&job, &(ow_arena){team->shared, 0});
    ow_parallel(team, parts, run_tasks, &job);
    ow_view_sum_parts(op->weight_grad, job.sums, parts, 2 * op->D);
    ow_view_sum_parts(op->bias_grad, parts ? job.sums + op->D : NULL, parts, 2 * op->D);
}
