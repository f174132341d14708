/* The plans and task loops of the Mamba-1 scan; kernel.h has the loop nest. */
#include "ops/mamba/selective/kernel.h"

#include <inttypes.h>

#include "generated/mamba.h"

/* ---- The call ---- */

static ow_operand operand_of(const ow_call *call, int name, const char *axes) {
    return (ow_operand){ow_field_of(ow_named_tensor(call, name), axes),
                        ow_field_of(ow_named_gradient(call, name), axes)};
}

static ow_selective selective_of(const ow_call *call) {
    static const int key_names[OW_KEYS] = {OW_MAMBA_B, OW_MAMBA_C};
    const ow_view *u = ow_named_tensor(call, OW_MAMBA_u), *A = ow_named_tensor(call, OW_MAMBA_A);
    OW_ASSUME(u && A);
    ow_selective op = {
        .u = operand_of(call, OW_MAMBA_u, "bct"),
        .delta = operand_of(call, OW_MAMBA_delta, "bct"),
        .z = operand_of(call, OW_MAMBA_z, "bct"),
        .out = operand_of(call, OW_MAMBA_out, "bct"),
        .first_state = operand_of(call, OW_MAMBA_initial_state, "bcp"),
        .last_state = operand_of(call, OW_MAMBA_last_state, "bcp"),
        .constant[OW_CONSTANT_A] = operand_of(call, OW_MAMBA_A, "cp"),
        .constant[OW_CONSTANT_D] = operand_of(call, OW_MAMBA_D, "c"),
        .constant[OW_CONSTANT_BIAS] = operand_of(call, OW_MAMBA_delta_bias, "c"),
        .seq_idx = ow_named_tensor(call, OW_MAMBA_seq_idx),
        .b = u->shape[0],
        .dim = u->shape[1],
        .L = u->shape[2],
        .N = A->shape[1],
        .has_softplus = ow_named_attr(call, OW_MAMBA_delta_softplus).integer,
        .is_backward = ow_named_gradient(call, OW_MAMBA_out),
    };
    for (int which = 0; which < OW_KEYS; which++) {
        const ow_view *keys = ow_named_tensor(call, key_names[which]);
        OW_ASSUME(keys);
        op.groups[which] = keys->rank == 4 ? keys->shape[1] : 1;
        if (keys->rank == 2)
            op.constant[which] = operand_of(call, key_names[which], "cp");
        else
            op.keys[which] = operand_of(call, key_names[which], "bHct");
    }
    return op;
}

/* ---- The tiling ---- */

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Wide blocks read longer runs of dense channels, and leave fewer shares of the gradients of B and
 * C. Backward they fix the order of those sums, so they must not depend on the threads. */
static int64_t widest_block(const ow_selective *op, int64_t strips, int threads) {
    enum { MAX_STRIPS = 16, TASKS_PER_THREAD = 4, BACKWARD_TASKS = 64 };
    const int64_t wanted =
        op->is_backward ? ow_ceil_div(strips, BACKWARD_TASKS) : strips / TASKS_PER_THREAD / threads;
    return ow_min(ow_max(wanted, 1), MAX_STRIPS);
}

static ow_selective_tiling tiling_of(const ow_selective *op, int threads) {
    ow_selective_tiling it = {
        .chunks = op->b ? ow_ceil_div(op->L, OW_SELECTIVE_CHUNK) : 0,
        .state_rows = ow_round_up(op->N, OW_SELECTIVE_ROWS),
    };
    for (ow_constant which = 0; which < OW_CONSTANTS; which++) {
        const int64_t rows = which >= OW_CONSTANT_D ? 1 : it.state_rows;
        const bool varies = (int)which < OW_KEYS && op->keys[which].value.view;
        it.constant_row[which + 1] = it.constant_row[which] + (varies ? 0 : rows);
    }
    if (op->dim == 0)
        return it;
    it.band_channels = common_divisor(op->dim / op->groups[0], op->dim / op->groups[1]);
    it.bands = op->dim / it.band_channels;
    it.band_strips = ow_ceil_div(it.band_channels, OW_SELECTIVE_STRIP);
    const int64_t strips = ow_capped_product(op->b, it.bands * it.band_strips);
    it.band_blocks = ow_ceil_div(it.band_strips, widest_block(op, strips, threads));
    it.block_strips = ow_ceil_div(it.band_strips, it.band_blocks);
    return it;
}

/* Without tokens or states to write there are none, since an empty tensor's batch may be huge. */
static int64_t task_count(const ow_selective_job *job) {
    const ow_view *state =
        job->op.is_backward ? job->op.first_state.grad.view : job->op.last_state.value.view;
    const bool is_empty = job->op.L == 0 && (!state || state->numel == 0);
    return is_empty ? 0 : ow_capped_product(job->op.b, job->tiling.bands * job->tiling.band_blocks);
}

static void describe(const opw_plan *plan, ow_text *text) {
    const ow_selective_tiling *tiling = OW_PLAN_STATE(plan, const ow_selective_tiling);
    ow_text_add(text, "blocks of %" PRId64 " channels", tiling->block_strips * OW_SELECTIVE_STRIP);
}

/* ---- The workspace ---- */

/* An odd number of rows in all, or the same token of each array would fall into one cache set. */
static ow_floats take_strips(ow_arena *arena, int64_t count, int64_t rows) {
    return ow_arena_floats(arena, ow_capped_product(count, rows) | 1, OW_SELECTIVE_STRIP);
}

static void lay_out_task(ow_selective_task *task, const ow_selective_job *job, ow_arena *arena) {
    const ow_selective *op = &job->op;
    const ow_selective_tiling *tiling = &job->tiling;
    const int64_t tokens = ow_min(op->L, OW_SELECTIVE_CHUNK), strips = tiling->block_strips;
    *task = (ow_selective_task){.job = job};
    task->constants = take_strips(arena, strips, tiling->constant_row[OW_CONSTANTS]);
    task->states = take_strips(arena, strips, tiling->state_rows);
    for (int which = 0; which < OW_KEYS; which++)
        task->keys[which] = ow_arena_floats(arena, tokens, op->N);
    task->u = take_strips(arena, 1, tokens);
    task->dt = take_strips(arena, 1, tokens);
    task->z = take_strips(arena, 1, tokens);
    task->y = take_strips(arena, 1, tokens);
    task->x = take_strips(arena, 1, tokens);
    task->decays = take_strips(arena, OW_SELECTIVE_ROWS, tokens);
    if (!op->is_backward)
        return;
    task->history = take_strips(arena, OW_SELECTIVE_ROWS, tokens);
    task->slopes = take_strips(arena, 1, tokens);
    task->dy = take_strips(arena, 1, tokens);
    task->dx = take_strips(arena, 1, tokens);
    task->ddt = take_strips(arena, 1, tokens);
    for (int which = 0; which < OW_KEYS; which++)
        task->lane_sums[which] =
            ow_arena_floats(arena, tiling->state_rows, tokens * OW_LINE_FLOATS);
    task->checkpoints = take_strips(arena, tiling->chunks, strips * tiling->state_rows);
}

static void lay_out_shares(ow_selective_job *job, ow_arena *arena) {
    const ow_selective_tiling *tiling = &job->tiling;
    const int64_t strips = ow_capped_product(job->op.b, tiling->bands * tiling->band_strips);
    const int64_t tokens = ow_capped_product(task_count(job), job->op.L);
    job->constant_shares =
        take_strips(arena, job->op.L ? strips : 0, tiling->constant_row[OW_CONSTANTS]);
    for (int which = 0; which < OW_KEYS; which++)
        job->key_shares[which] =
            ow_arena_floats(arena, job->op.keys[which].grad.view ? tokens : 0, job->op.N);
}

static void plan_scan(opw_plan *plan, const char *kernel, double cycles_per_element) {
    enum { AROUND_THE_STATE = 6 }; /* added to N, for the loads, softplus and the gate */
    ow_selective_job job = {.op = selective_of(&plan->call)};
    const double elements =
        (double)job.op.u.value.view->numel * (double)(job.op.N + AROUND_THE_STATE);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_element * elements);
    job.tiling = tiling_of(&job.op, plan->threads);
    job.tiling.kernels = OW_SIMD_SELECT(ow_selective, &plan->cpu);
    *OW_PLAN_STATE(plan, ow_selective_tiling) = job.tiling;
    plan->threads = (int)ow_max(ow_min(plan->threads, task_count(&job)), 1);
    plan->kernel = kernel;
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->describe = describe;
    lay_out_task(&(ow_selective_task){0}, &job, &plan->scratch);
    if (job.op.is_backward)
        lay_out_shares(&job, &plan->shared);
}

void ow_selective_scan_fn_plan(opw_plan *plan) {
    plan_scan(plan, "selective_scan", 1);
}

void ow_selective_scan_fn_grad_plan(opw_plan *plan) {
    plan_scan(plan, "selective_scan_backward", 3);
}

/* ---- The runs ---- */

static ow_selective_job job_of(const opw_plan *plan, const ow_call *call) {
    return (ow_selective_job){.op = selective_of(call),
                              .tiling = *OW_PLAN_STATE(plan, const ow_selective_tiling)};
}

static void scan_blocks(const void *context, ow_worker *worker) {
    const ow_selective_job *job = context;
    const ow_selective_tiling *tiling = &job->tiling;
    ow_selective_task task;
    lay_out_task(&task, job, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.b = index / (tiling->bands * tiling->band_blocks);
        task.block = index % (tiling->bands * tiling->band_blocks);
        const int64_t band = task.block / tiling->band_blocks;
        const int64_t part = task.block % tiling->band_blocks;
        const int64_t first = ow_part_start(tiling->band_strips, tiling->band_blocks, part);
        task.first_strip = band * tiling->band_strips + first;
        task.strips = ow_part_start(tiling->band_strips, tiling->band_blocks, part + 1) - first;
        (job->op.is_backward ? tiling->kernels->backward : tiling->kernels->forward)(&task);
    }
}

/* The tasks that finish the gradient of B or C: one for each chunk of each group and row. */
static int64_t key_tasks(const ow_selective_job *job, int which) {
    const ow_view *grad = job->op.keys[which].grad.view;
    return grad && grad->numel ? job->op.b * job->op.groups[which] * job->tiling.chunks : 0;
}

/* The tasks are those of B, those of C, and then the strips. */
static void add_shares(const void *context, ow_worker *worker) {
    const ow_selective_job *job = context;
    const ow_selective_tiling *tiling = &job->tiling;
    ow_selective_task task;
    lay_out_task(&task, job, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        int which = 0;
        while (which < OW_KEYS && index >= key_tasks(job, which))
            index -= key_tasks(job, which++);
        if (which == OW_KEYS) {
            task.first_strip = index;
            tiling->kernels->finish_constants(&task);
            continue;
        }
        const int64_t group = index / tiling->chunks, groups = job->op.groups[which];
        task.b = group / groups;
        tiling->kernels->finish_keys(&task, which, group % groups, index % tiling->chunks);
    }
}

void ow_selective_scan_fn_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_selective_job job = job_of(plan, call);
    ow_parallel(team, task_count(&job), scan_blocks, &job);
}

void ow_selective_scan_fn_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    ow_selective_job job = job_of(plan, call);
    const int64_t strips = job.tiling.bands * job.tiling.band_strips;
    lay_out_shares(&job, &(ow_arena){team->shared, 0});
    ow_parallel(team, task_count(&job), scan_blocks, &job);
    ow_parallel(team, key_tasks(&job, 0) + key_tasks(&job, 1) + strips, add_shares, &job);
}
