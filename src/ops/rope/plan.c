#include "generated/rope.h"
#include "ops/rope/kernel.h"
#include "ops/rowwise.h"

typedef struct rope_plan {
    const ow_rotator *rotator;
    opw_dtype dense;
    int64_t rows, parts;
} rope_plan;

typedef struct rope_job {
    ow_rotation op;
    const rope_plan *plan;
} rope_job;

static ow_rotation_task lay_out(ow_arena *scratch, const rope_job *job) {
    const int64_t count = job->op.is_interleaved ? 2 * job->op.pairs : job->op.pairs;
    ow_rotation_task task = {&job->op, job->plan->dense, NULL, NULL};
    task.cos = OW_ARENA_TAKE(scratch, float, count);
    task.sin = OW_ARENA_TAKE(scratch, float, count);
    return task;
}

void ow_rotation_plan(opw_plan *plan) {
    const double cycles_per_element = 0.5;
    rope_plan *state = OW_PLAN_STATE(plan, rope_plan);
    const rope_job job = {ow_rotation_of(&plan->call), state};
    const ow_view *from = job.op.from, *const views[] = {from, job.op.to};
    *state = (rope_plan){
        .rotator = OW_SIMD_SELECT(ow_rotate, &plan->cpu),
        .dense = ow_dense_dtype(from->dtype, views, OW_COUNT(views)),
        .rows = ow_count_rows(from),
        .parts = job.op.to ? ow_count_row_parts(from) : 0,
    };
    if (state->parts)
        lay_out(&plan->scratch, &job);
    plan->kernel = "rope_rows";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_element * (double)from->numel);
}

static void run_parts(const void *context, ow_worker *worker) {
    const rope_job *job = context;
    const rope_plan *plan = job->plan;
    const ow_rotation_task task = lay_out(&(ow_arena){worker->scratch, 0}, job);
    for (int64_t part; (part = ow_next_task(worker)) >= 0;)
        plan->rotator->rotate(&task, ow_part_start(plan->rows, plan->parts, part),
                              ow_part_start(plan->rows, plan->parts, part + 1));
}

void ow_rotation_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const rope_job job = {ow_rotation_of(call), OW_PLAN_STATE(plan, const rope_plan)};
    if (job.plan->parts)
        ow_parallel(team, job.plan->parts, run_parts, &job);
}
