/* The plans and tasks of the one-token steps. */
#include "ops/mamba/step/kernel.h"

#include "generated/mamba.h"

/* ---- selective_state_update. A task is some rows of a head. ---- */

typedef struct update_job {
    ow_update op;
    const ow_step_kernels *kernels;
    int64_t task_rows, head_tasks;
} update_job;

static update_job update_job_of(const ow_call *call, const ow_cpu *cpu) {
    enum { TASK_ELEMENTS = 8192 };
    const ow_selective_state_update in = ow_selective_state_update_operands(call);
    const int rank = in.state->rank;
    const ow_update op = {
        .state = ow_field_of(in.state, "bHpc"),
        .x = ow_field_of(in.x, "bHc"),
        .dt = ow_field_of(in.dt, "bHc"),
        .A = ow_field_of(in.A, "Hpc"),
        .B = ow_field_of(in.B, "bHc"),
        .C = ow_field_of(in.C, "bHc"),
        .D = ow_field_of(in.D, "Hc"),
        .z = ow_field_of(in.z, "bHc"),
        .dt_bias = ow_field_of(in.dt_bias, "Hc"),
        .out = ow_field_of(in.out, "bHc"),
        .state_rows = in.state_batch_indices,
        .b = in.x->shape[0],
        .H = rank == 4 ? in.state->shape[1] : 1,
        .G = rank == 4 ? in.B->shape[1] : 1,
        .P = in.state->shape[rank - 2],
        .N = in.state->shape[rank - 1],
        .has_softplus = in.dt_softplus,
    };
    const int64_t task_rows =
        ow_round_up(ow_ceil_div(TASK_ELEMENTS, ow_max(op.N, 8)), OW_LINE_FLOATS);
    return (update_job){op, OW_SIMD_SELECT(ow_step, cpu), task_rows, ow_ceil_div(op.P, task_rows)};
}

static int64_t lay_out(ow_update_work *work, const update_job *job, char *scratch) {
    const ow_update *op = work->op = &job->op;
    const int64_t rows = ow_min(job->task_rows, op->P);
    ow_arena arena = {scratch, 0};
    work->x = ow_arena_floats(&arena, 1, rows);
    work->dt = ow_arena_floats(&arena, 1, rows);
    work->other = ow_arena_floats(&arena, 1, rows);
    work->y = ow_arena_floats(&arena, 1, rows);
    work->decays = ow_update_decays_vary(op) ? ow_arena_floats(&arena, rows, op->N)
                                             : ow_arena_floats(&arena, 1, rows);
    work->B = ow_arena_floats(&arena, 1, op->N);
    work->C = ow_arena_floats(&arena, 1, op->N);
    work->stage = ow_arena_floats(&arena, 1, op->N);
    return arena.used;
}

static void run_updates(const void *context, ow_worker *worker) {
    const update_job *job = context;
    ow_update_work work;
    lay_out(&work, job, worker->scratch);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        work.b = task / job->head_tasks / job->op.H;
        work.head = task / job->head_tasks % job->op.H;
        work.first = task % job->head_tasks * job->task_rows;
        work.rows = ow_min(job->task_rows, job->op.P - work.first);
        job->kernels->update(&work);
    }
}

void ow_selective_state_update_plan(opw_plan *plan) {
    const update_job job = update_job_of(&plan->call, &plan->cpu);
    const double per_element = ow_update_decays_vary(&job.op) ? 2 : 0.5;
    plan->kernel = "state_update";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads,
                                     per_element * (double)job.op.x.view->numel * (double)job.op.N);
    plan->scratch_bytes = lay_out(&(ow_update_work){0}, &job, NULL);
}

void ow_selective_state_update_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const update_job job = update_job_of(call, &plan->cpu);
    ow_parallel(team, job.op.b * job.op.H * job.head_tasks, run_updates, &job);
}

/* ---- mamba3_step. A task is a head. ---- */

static const ow_scan_tiling ONE_TOKEN = {.chunk = 1, .heads = 1};

typedef struct step_job {
    ow_scan scan;
    const ow_step_kernels *kernels;
} step_job;

static void run_steps(const void *context, ow_worker *worker) {
    const step_job *job = context;
    const ow_scan *scan = &job->scan;
    ow_scan_work work = {.scan = scan, .tiling = &ONE_TOKEN};
    ow_scan_lay_out(&work, OW_STEP, worker->scratch);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        work.span = ow_scan_first_span(scan, task / scan->H);
        work.head->index = task % scan->H;
        work.group = work.head->index / (scan->H / scan->G);
        job->kernels->mamba3(&work);
    }
}

void ow_mamba3_step_plan(opw_plan *plan) {
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    plan->kernel = "state_update";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, 0.6 * (double)scan.value[OW_V].view->numel *
                                                        (double)(scan.R * scan.N));
    plan->scratch_bytes =
        ow_scan_lay_out(&(ow_scan_work){.scan = &scan, .tiling = &ONE_TOKEN}, OW_STEP, NULL);
}

void ow_mamba3_step_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    step_job job = {.kernels = OW_SIMD_SELECT(ow_step, &plan->cpu)};
    ow_scan_of(&job.scan, call);
    ow_parallel(team, job.scan.b * job.scan.H, run_steps, &job);
}
