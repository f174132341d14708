/* The five ops on decays. A task is a range of slots in one row. */
#include "ops/mamba/decay/kernel.h"

#include "base/half.h"
#include "generated/mamba.h"
#include "ops/mamba/decay/call.h"

enum { TASK_ELEMENTS = 4096, STAGES = 6 };

typedef struct decay_job {
    ow_decay_call op;
    const ow_decay_kernels *kernels;
    const ow_block_mover *blocks;
    int64_t task_slots, row_tasks;
} decay_job;

/* Consecutive slots of one sequence, and the tokens in them. */
typedef struct run {
    const decay_job *job;
    int64_t row, slot, slots, first, count;
    bool starts_sequence;
    ow_floats stages, square, other_square;
} run;

static int64_t lay_out(run *at, char *scratch) {
    const ow_decay_call *op = &at->job->op;
    const int64_t side = op->segsum && op->segsum->numel ? op->L : 0;
    const int64_t tokens = ow_capped_product(at->job->task_slots, op->L);
    ow_arena arena = {scratch, 0};
    at->stages =
        ow_arena_floats(&arena, op->rows ? STAGES : 0, ow_min(tokens, ow_max(op->S, side)));
    at->square = ow_arena_floats(&arena, side, side);
    at->other_square = ow_arena_floats(&arena, op->dSSdA ? side : 0, side);
    return arena.used;
}

/* ---- Tensors as dense floats: where they lie, or in a stage ---- */

static ow_block tokens_of(const run *at, const ow_view *view) {
    const int64_t stride = view->stride[2];
    return (ow_block){ow_view_row(view, at->row) + at->first * stride, view->dtype, 0, stride};
}

static ow_block square_of(const run *at, const ow_view *view, int64_t slot) {
    char *data = view->data + ow_view_offset(view, 2, at->row) + slot * view->stride[2];
    return (ow_block){data, view->dtype, view->stride[3], view->stride[4]};
}

static bool is_floats(ow_block block) {
    return block.dtype == OPW_FLOAT32 && block.column_stride == sizeof(float) &&
           (uintptr_t)block.data % sizeof(float) == 0;
}

static ow_floats square_place(ow_block square, ow_floats stage) {
    return is_floats(square)
               ? (ow_floats){(float *)square.data, square.row_stride / (int64_t)sizeof(float)}
               : stage;
}

/* The work on a square comes in bursts, between which the hardware would not fetch. */
static void prefetch_next(const run *at, const ow_view *view, int64_t slot) {
    enum { LEAD = 4096, MOST = 16384 };
    const uintptr_t square = (uintptr_t)square_of(at, view, slot).data;
    ow_prefetch_run(square + (uintptr_t)ow_max(view->stride[2], LEAD),
                    ow_min(view->stride[2], MOST));
}

static float *place_for(const run *at, const ow_view *view, int stage) {
    const ow_block block = tokens_of(at, view);
    return is_floats(block) ? (float *)block.data : ow_floats_row(at->stages, stage);
}

static float *input(const run *at, const ow_view *view, int stage) {
    if (!is_floats(tokens_of(at, view)))
        at->job->blocks->load(ow_floats_from(at->stages, stage), tokens_of(at, view), 1, at->count);
    return place_for(at, view, stage);
}

static void deliver(const run *at, const ow_view *view, int stage) {
    if (!is_floats(tokens_of(at, view)))
        at->job->blocks->store(tokens_of(at, view), ow_floats_from(at->stages, stage), 1,
                               at->count);
}

/* ---- The ops ---- */

static void run_sums(const run *at) {
    const ow_decay_call *op = &at->job->op;
    const ow_decay_kernels *kernels = at->job->kernels;
    const float *a = input(at, op->da, 0);
    float *up_to = place_for(at, op->dA_cs, 1), *after = place_for(at, op->dA_cs_rev, 2);
    for (int64_t slot = 0, t = 0; slot < at->slots; slot++, t += op->L) {
        const int64_t count = ow_min(op->L, at->count - t);
        const ow_block segsum = square_of(at, op->segsum, at->slot + slot);
        prefetch_next(at, op->segsum, at->slot + slot);
        if (count > 0)
            kernels->sums(up_to + t, after + t, a + t, count);
        kernels->segment_sums(square_place(segsum, at->square), count > 0 ? a + t : NULL, count,
                              op->L);
        if (!is_floats(segsum))
            at->job->blocks->store(segsum, at->square, op->L, op->L);
    }
    kernels->clamp(up_to, at->count);
    kernels->clamp(after, at->count);
    deliver(at, op->dA_cs, 1);
    deliver(at, op->dA_cs_rev, 2);
}

static void run_backward(const run *at) {
    const ow_decay_call *op = &at->job->op;
    const ow_decay_kernels *kernels = at->job->kernels;
    float *da = place_for(at, op->result, 0);
    if (op->so_far) {
        memmove(da, input(at, op->so_far, 1), (size_t)at->count * sizeof *da);
    } else {
        const ow_cumsum_terms terms = {input(at, op->ddA_cs, 1), input(at, op->ddA_cs_rev, 2),
                                       input(at, op->dA_cs, 3), input(at, op->dA_cs_rev, 4)};
        kernels->cumsum_backward(da, terms, at->count, op->L);
    }
    for (int64_t slot = at->slot, t = 0; op->dSSdA && t < at->count; slot++, t += op->L) {
        const ow_block segsum = square_of(at, op->segsum, slot);
        prefetch_next(at, op->dSSdA, slot);
        at->job->blocks->load(at->square, ow_block_transposed(square_of(at, op->dSSdA, slot)),
                              op->L, op->L);
        prefetch_next(at, op->segsum, slot);
        if (!is_floats(segsum))
            at->job->blocks->load(at->other_square, segsum, op->L, op->L);
        kernels->weigh(at->square, square_place(segsum, at->other_square), op->L);
        kernels->segsum_backward(da + t, at->square, ow_min(op->L, at->count - t), op->L);
    }
    deliver(at, op->result, 0);
}

static void run_trap(const run *at) {
    const ow_decay_call *op = &at->job->op;
    const ow_block dfactor = tokens_of(at, op->dfactor);
    const ow_trap_terms terms = {
        input(at, op->trap, 2), input(at, op->dt, 3), input(at, op->dfactor, 4),
        input(at, op->dgamma, 5),
        at->starts_sequence ? 0 : ow_load_f32(ow_block_from(dfactor, 0, -1).data, dfactor.dtype)};
    at->job->kernels->trap_backward(place_for(at, op->result, 0), place_for(at, op->dtrap, 1),
                                    terms, at->count);
    deliver(at, op->result, 0);
    deliver(at, op->dtrap, 1);
}

/* ---- Tasks ---- */

static int64_t first_slot(const void *op, int64_t sequence) {
    return ow_decay_slot(op, sequence);
}

static void run_tasks(const void *context, ow_worker *worker) {
    const decay_job *job = context;
    const ow_decay_call *op = &job->op;
    run at = {.job = job};
    lay_out(&at, worker->scratch);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        at.row = task / job->row_tasks;
        at.slot = task % job->row_tasks * job->task_slots;
        const int64_t end = ow_min(at.slot + job->task_slots, op->slots);
        for (int64_t i = ow_sequence_holding(&op->sequences, at.slot, first_slot, op);
             at.slot < end; i++, at.slot += at.slots) {
            const int64_t skipped = at.slot - ow_decay_slot(op, i),
                          last = ow_sequence_start(&op->sequences, i + 1);
            at.slots = ow_min(end, ow_decay_slot(op, i + 1)) - at.slot;
            at.first = ow_min(ow_sequence_start(&op->sequences, i) + skipped * op->L, last);
            at.count = ow_min(last - at.first, at.slots * op->L);
            at.starts_sequence = skipped == 0;
            if (op->da)
                run_sums(&at);
            else if (at.count)
                (op->trap ? run_trap : run_backward)(&at);
        }
    }
}

static decay_job job_of(const ow_call *call, const ow_cpu *cpu) {
    decay_job job = {ow_decay_call_of(call), OW_SIMD_SELECT(ow_decay, cpu),
                     OW_SIMD_SELECT(ow_blocks, cpu), 0, 0};
    job.task_slots = ow_max(TASK_ELEMENTS / job.op.L / (job.op.segsum ? job.op.L : 1), 1);
    job.row_tasks = ow_ceil_div(job.op.slots, job.task_slots);
    return job;
}

void ow_decay_plan(opw_plan *plan) {
    const decay_job job = job_of(&plan->call, &plan->cpu);
    const ow_decay_call *op = &job.op;
    plan->kernel = op->da ? "decay_sums" : op->trap ? "trap_backward" : "decay_backward";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads =
        ow_threads_worth(plan->threads, 3.0 * (double)op->tokens->numel +
                                            (double)(op->segsum ? op->segsum->numel : 0));
    plan->scratch_bytes = lay_out(&(run){.job = &job}, NULL);
}

void ow_decay_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const decay_job job = job_of(call, &plan->cpu);
    ow_parallel(team, job.op.rows * job.row_tasks, run_tasks, &job);
}
