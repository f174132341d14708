/* The plans and tasks of the one-token steps. */
#include "ops/mamba/step/kernel.h"

#include "generated/mamba.h"

/* ---- selective_state_update. A task is some rows of a head. ---- */

typedef struct update_tiling {
    const ow_step_kernels *kernels;
    int64_t task_rows, head_tasks;
} update_tiling;

typedef struct update_job {
    ow_update op;
    update_tiling tiling;
} update_job;

static ow_update update_of(const ow_call *call) {
    const ow_selective_state_update in = ow_selective_state_update_operands(call);
    const int rank = in.state->rank;
    return (ow_update){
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
        .G = in.B->rank == 3 ? in.B->shape[1] : 1,
        .P = in.state->shape[rank - 2],
        .N = in.state->shape[rank - 1],
        .has_softplus = in.dt_softplus,
    };
}

static void lay_out(ow_update_task *task, const update_job *job, ow_arena *arena) {
    const ow_update *op = task->op = &job->op;
    const int64_t rows = ow_min(job->tiling.task_rows, op->P), fours = ow_round_up(rows, 4);
    const bool varies = ow_update_decays_vary(op);
    task->x = ow_arena_floats(arena, 1, rows);
    task->dt = ow_arena_floats(arena, 1, rows);
    task->other = ow_arena_floats(arena, 1, rows);
    task->y = ow_arena_floats(arena, 1, rows);
    task->weights = ow_arena_floats(arena, 1, rows);
    task->A = varies ? ow_arena_floats(arena, fours, op->N) : ow_arena_floats(arena, 1, rows);
    task->B = ow_arena_floats(arena, 1, op->N);
    task->C = ow_arena_floats(arena, 1, op->N);
    task->stage = ow_arena_floats(arena, varies ? fours : 1, op->N);
}

static void update_rows(const void *context, ow_worker *worker) {
    const update_job *job = context;
    ow_update_task task;
    lay_out(&task, job, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.b = index / job->tiling.head_tasks / job->op.H;
        task.head = index / job->tiling.head_tasks % job->op.H;
        task.first = index % job->tiling.head_tasks * job->tiling.task_rows;
        task.rows = ow_min(job->tiling.task_rows, job->op.P - task.first);
        job->tiling.kernels->update(&task);
    }
}

void ow_selective_state_update_plan(opw_plan *plan) {
    /* A task has 32 KiB of a float32 state, and at most 1,024 rows. */
    enum { TASK_ELEMENTS = 8192, MIN_ROW_ELEMENTS = 8 };
    const ow_update op = update_of(&plan->call);
    const double cycles_per_element =
        ow_update_decays_vary(&op) ? 1.5 : 0.5; /* with an exp or not */
    update_tiling *tiling = OW_PLAN_STATE(plan, update_tiling);
    tiling->kernels = OW_SIMD_SELECT(ow_step, &plan->cpu);
    tiling->task_rows =
        ow_round_up(ow_ceil_div(TASK_ELEMENTS, ow_max(op.N, MIN_ROW_ELEMENTS)), OW_LINE_FLOATS);
    tiling->head_tasks = ow_ceil_div(op.P, tiling->task_rows);
    plan->kernel = "state_update";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads,
                                     cycles_per_element * (double)op.x.view->numel * (double)op.N);
    lay_out(&(ow_update_task){0}, &(update_job){op, *tiling}, &plan->scratch);
}

void ow_selective_state_update_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const update_job job = {update_of(call), *OW_PLAN_STATE(plan, const update_tiling)};
    ow_parallel(team, job.op.b * job.op.H * job.tiling.head_tasks, update_rows, &job);
}

/* ---- mamba3_step. A task is a head. ---- */

typedef struct step_job {
    ow_scan scan;
    const ow_step_kernels *kernels;
} step_job;

/* The spare rows hold the terms of the token before. */
static void lay_out_step(ow_chunk *chunk, ow_head *head, const ow_scan *scan, ow_arena *arena) {
    *chunk = (ow_chunk){scan, .max_tokens = 1, .heads = head};
    ow_chunk_lay_out(chunk, arena, scan->P, scan->R);
    ow_parameters_lay_out(head->parameter, arena, scan, scan->P);
    head->turns = ow_arena_floats(arena, 1, scan->pairs);
}

static void step_heads(const void *context, ow_worker *worker) {
    const step_job *job = context;
    const ow_scan *scan = &job->scan;
    ow_chunk chunk;
    ow_head head;
    lay_out_step(&chunk, &head, scan, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        head.index = index % scan->H;
        chunk.segment = ow_scan_first_segment(scan, index / scan->H);
        chunk.group = head.index / (scan->H / scan->G);
        job->kernels->mamba3(&chunk);
    }
}

void ow_mamba3_step_plan(opw_plan *plan) {
    const double cycles_per_element = 0.6; /* of the state, for each rank */
    ow_scan scan;
    ow_scan_of(&scan, &plan->call);
    *OW_PLAN_STATE(plan, const ow_step_kernels *) = OW_SIMD_SELECT(ow_step, &plan->cpu);
    plan->kernel = "state_update";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads =
        ow_threads_worth(plan->threads, cycles_per_element * (double)scan.value[OW_V].view->numel *
                                            (double)(scan.R * scan.N));
    lay_out_step(&(ow_chunk){0}, &(ow_head){0}, &scan, &plan->scratch);
}

void ow_mamba3_step_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    step_job job;
    ow_scan_of(&job.scan, call);
    job.kernels = *OW_PLAN_STATE(plan, const ow_step_kernels *const);
    ow_parallel(team, job.scan.b * job.scan.H, step_heads, &job);
}

/* ---- mamba3_rotate. A task is a head. ---- */

typedef struct rotate_job {
    ow_rotate op;
    const ow_step_kernels *kernels;
} rotate_job;

static ow_rotated rotated_of(const ow_view *in, const ow_view *bias, const ow_view *out) {
    return (ow_rotated){ow_field_of(in, "brhc"), ow_field_of(bias, "rhc"),
                        ow_field_of(out, "brhc")};
}

static ow_rotate rotate_of(const ow_call *call) {
    const ow_mamba3_rotate in = ow_mamba3_rotate_operands(call);
    return (ow_rotate){
        .q = rotated_of(in.q, in.bias_q, in.q_out),
        .k = rotated_of(in.k, in.bias_k, in.k_out),
        .last_theta = ow_field_of(in.angle_state, "bhc"),
        .rates = ow_field_of(in.angle_proj, "bhc"),
        .dt = ow_field_of(in.dt, "bh"),
        .theta = ow_field_of(in.theta, "bhc"),
        .b = in.b,
        .R = in.R,
        .H = in.H,
        .N = in.N,
        .pairs = in.Na,
        .is_conjugate = in.conjugate,
        .is_pairwise = in.rotate_pairwise,
    };
}

static void lay_out_rotation(ow_rotate_task *task, const ow_rotate *op, ow_arena *arena) {
    task->op = op;
    task->theta = ow_arena_floats(arena, 1, op->pairs);
    task->cos = ow_arena_floats(arena, 1, op->pairs);
    task->sin = ow_arena_floats(arena, 1, op->pairs);
    task->row = ow_arena_floats(arena, 1, op->N);
    task->bias = ow_arena_floats(arena, 1, op->N);
}

static void rotate_heads(const void *context, ow_worker *worker) {
    const rotate_job *job = context;
    ow_rotate_task task;
    lay_out_rotation(&task, &job->op, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.b = index / job->op.H;
        task.head = index % job->op.H;
        job->kernels->rotate(&task);
    }
}

void ow_mamba3_rotate_plan(opw_plan *plan) {
    const double cycles_per_element = 3; /* of q, with that of k and its share of the angles */
    const ow_rotate op = rotate_of(&plan->call);
    *OW_PLAN_STATE(plan, const ow_step_kernels *) = OW_SIMD_SELECT(ow_step, &plan->cpu);
    plan->kernel = "rotate";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads =
        ow_threads_worth(plan->threads, cycles_per_element * (double)op.q.in.view->numel);
    lay_out_rotation(&(ow_rotate_task){0}, &op, &plan->scratch);
}

void ow_mamba3_rotate_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const rotate_job job = {rotate_of(call), *OW_PLAN_STATE(plan, const ow_step_kernels *const)};
    ow_parallel(team, job.op.N ? job.op.b * job.op.H : 0, rotate_heads, &job);
}
