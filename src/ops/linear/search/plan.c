#include "ops/linear/search/kernel.h"
#include "ops/linear/search/trials.h"

typedef struct search_job {
    ow_quantize_groups op;
    ow_search_kernels kernels;
} search_job;

static ow_search_task lay_out(const ow_quantize_groups *op, ow_arena *arena) {
    const int64_t size = op->n ? ow_min(op->group_size, op->k) : 0;
    ow_search_task task = {.op = op};
    task.weights = OW_ARENA_TAKE(arena, float, ow_capped_product(size, OW_SEARCH_ROWS));
    task.importance = OW_ARENA_TAKE(arena, float, size);
    return task;
}

static void run_tasks(const void *context, ow_worker *worker) {
    const search_job *job = context;
    const ow_search_task task = lay_out(&job->op, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;)
        job->kernels.quantize(&task, index * OW_SEARCH_ROWS,
                              ow_min((index + 1) * OW_SEARCH_ROWS, job->op.n));
}

void ow_quantize_groups_plan(opw_plan *plan) {
    const ow_quantize_groups op = ow_quantize_groups_operands(&plan->call);
    const double cycles = (double)op.weight->numel * ow_trial_count(op.bits);
    *OW_PLAN_STATE(plan, ow_search_kernels) = *OW_SIMD_SELECT(ow_search_rows, &plan->cpu);
    plan->kernel = "search_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles);
    lay_out(&op, &plan->scratch);
}

void ow_quantize_groups_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const search_job job = {ow_quantize_groups_operands(call),
                            *OW_PLAN_STATE(plan, const ow_search_kernels)};
    if (job.op.k)
        ow_parallel(team, ow_ceil_div(job.op.n, OW_SEARCH_ROWS), run_tasks, &job);
}
