/* The five ops on decays. A task is a range of slots in one row. */
#include "ops/mamba/log_decay.h"

#include "base/half.h"
#include "generated/mamba.h"
#include "ops/mamba/decay/call.h"

/* A row of staging for each tensor of tokens; bwd_dtrap_ddt has the most. */
enum { STAGES = 6 };

typedef struct chunk_range chunk_range;

typedef struct decay_tiling {
    void (*compute)(const chunk_range *range);
    const ow_decay_kernels *kernels;
    const ow_block_mover *blocks;
    int64_t task_slots, row_tasks;
} decay_tiling;

typedef struct decay_job {
    ow_decay_call op;
    decay_tiling tiling;
} decay_job;

/* Consecutive slots of one sequence, and the tokens in them. */
struct chunk_range {
    const decay_job *job;
    int64_t row, slot, slots, first, count;
    bool starts_sequence;
    ow_floats stages, square, exponents;
};

static void lay_out(chunk_range *range, ow_arena *arena) {
    const ow_decay_call *op = &range->job->op;
    const int64_t side = op->segsum && op->segsum->numel ? op->L : 0;
    const int64_t tokens = ow_capped_product(range->job->tiling.task_slots, op->L);
    range->stages =
        ow_arena_floats(arena, op->rows ? STAGES : 0, ow_min(tokens, ow_max(op->S, side)));
    range->square = ow_arena_floats(arena, side, side);
    range->exponents = ow_arena_floats(arena, op->dSSdA ? side : 0, side);
}

/* ---- Tensors as dense floats: in place if they are that already, else staged in scratch ---- */

static ow_block tokens_of(const chunk_range *range, const ow_view *view) {
    const int64_t stride = view->stride[2];
    return (ow_block){ow_view_row(view, range->row) + range->first * stride, view->dtype, 0,
                      stride};
}

static ow_block square_of(const chunk_range *range, const ow_view *view, int64_t slot) {
    char *data = view->data + ow_view_offset(view, 2, range->row) + slot * view->stride[2];
    return (ow_block){data, view->dtype, view->stride[3], view->stride[4]};
}

static bool is_dense_f32(ow_block block) {
    return block.dtype == OPW_FLOAT32 && block.column_stride == sizeof(float) &&
           (uintptr_t)block.data % sizeof(float) == 0;
}

static ow_floats floats_for_square(ow_block square, ow_floats stage) {
    return is_dense_f32(square)
               ? (ow_floats){(float *)square.data, square.row_stride / (int64_t)sizeof(float)}
               : stage;
}

/* The hardware prefetcher stops while the arithmetic on a square reads only cache, so this fetches
 * the next one. Small squares are fetched a page ahead, and of large ones only the start. */
static void prefetch_next(const chunk_range *range, const ow_view *view, int64_t slot) {
    enum { LEAD = 4096, MAX_BYTES = 16384 };
    const uintptr_t square = (uintptr_t)square_of(range, view, slot).data;
    ow_prefetch_span(square + (uintptr_t)ow_max(view->stride[2], LEAD),
                     ow_min(view->stride[2], MAX_BYTES));
}

static float *floats_for(const chunk_range *range, const ow_view *view, int stage) {
    const ow_block block = tokens_of(range, view);
    return is_dense_f32(block) ? (float *)block.data : ow_floats_row(range->stages, stage);
}

static float *load_input(const chunk_range *range, const ow_view *view, int stage) {
    if (!is_dense_f32(tokens_of(range, view)))
        range->job->tiling.blocks->load(ow_floats_from(range->stages, stage),
                                        tokens_of(range, view), 1, range->count);
    return floats_for(range, view, stage);
}

static void store_output(const chunk_range *range, const ow_view *view, int stage) {
    if (!is_dense_f32(tokens_of(range, view)))
        range->job->tiling.blocks->store(tokens_of(range, view),
                                         ow_floats_from(range->stages, stage), 1, range->count);
}

/* ---- The ops ---- */

static void sum_decays(const chunk_range *range) {
    const ow_decay_call *op = &range->job->op;
    const ow_decay_kernels *kernels = range->job->tiling.kernels;
    const float *a = load_input(range, op->da, 0);
    float *up_to = floats_for(range, op->dA_cs, 1), *after = floats_for(range, op->dA_cs_rev, 2);
    for (int64_t slot = 0, t = 0; slot < range->slots; slot++, t += op->L) {
        const int64_t count = ow_min(op->L, range->count - t);
        const ow_block segsum = square_of(range, op->segsum, range->slot + slot);
        prefetch_next(range, op->segsum, range->slot + slot);
        if (count > 0)
            kernels->sums(up_to + t, after + t, a + t, count);
        kernels->segment_sums(floats_for_square(segsum, range->square), count > 0 ? a + t : NULL,
                              count, op->L);
        if (!is_dense_f32(segsum))
            range->job->tiling.blocks->store(segsum, range->square, op->L, op->L);
    }
    kernels->clamp(up_to, range->count);
    kernels->clamp(after, range->count);
    store_output(range, op->dA_cs, 1);
    store_output(range, op->dA_cs_rev, 2);
}

static void differentiate_decays(const chunk_range *range) {
    const ow_decay_call *op = &range->job->op;
    const ow_decay_kernels *kernels = range->job->tiling.kernels;
    float *da = floats_for(range, op->result, 0);
    if (op->addend) {
        memmove(da, load_input(range, op->addend, 1), (size_t)range->count * sizeof *da);
    } else {
        const ow_cumsum_terms terms = {
            load_input(range, op->ddA_cs, 1), load_input(range, op->ddA_cs_rev, 2),
            load_input(range, op->dA_cs, 3), load_input(range, op->dA_cs_rev, 4)};
        kernels->cumsum_backward(da, terms, range->count, op->L);
    }
    for (int64_t slot = range->slot, t = 0; op->dSSdA && t < range->count; slot++, t += op->L) {
        const ow_block segsum = square_of(range, op->segsum, slot);
        prefetch_next(range, op->dSSdA, slot);
        range->job->tiling.blocks->load(
            range->square, ow_block_transposed(square_of(range, op->dSSdA, slot)), op->L, op->L);
        prefetch_next(range, op->segsum, slot);
        if (!is_dense_f32(segsum))
            range->job->tiling.blocks->load(range->exponents, segsum, op->L, op->L);
        kernels->weigh(range->square, floats_for_square(segsum, range->exponents), op->L);
        kernels->segsum_backward(da + t, range->square, ow_min(op->L, range->count - t), op->L);
    }
    store_output(range, op->result, 0);
}

static void differentiate_trapezoids(const chunk_range *range) {
    const ow_decay_call *op = &range->job->op;
    const ow_block dfactor = tokens_of(range, op->dfactor);
    const ow_trap_terms terms = {
        load_input(range, op->trap, 2), load_input(range, op->dt, 3),
        load_input(range, op->dfactor, 4), load_input(range, op->dgamma, 5),
        range->starts_sequence ? 0
                               : ow_load_f32(ow_block_from(dfactor, 0, -1).data, dfactor.dtype)};
    range->job->tiling.kernels->trap_backward(floats_for(range, op->result, 0),
                                              floats_for(range, op->dtrap, 1), terms, range->count);
    store_output(range, op->result, 0);
    store_output(range, op->dtrap, 1);
}

/* ---- Tasks ---- */

/* The first slot of a sequence. Past the last, it is the total. */
static int64_t first_slot(const void *call, int64_t sequence) {
    const ow_decay_call *op = call;
    return op->sequences.cu_seqlens ? ow_sequence_start(&op->sequences, sequence) / op->L + sequence
                                    : sequence * op->slots;
}

static void run_tasks(const void *context, ow_worker *worker) {
    const decay_job *job = context;
    const ow_decay_call *op = &job->op;
    chunk_range range = {.job = job};
    lay_out(&range, &(ow_arena){worker->scratch, 0});
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        range.row = task / job->tiling.row_tasks;
        range.slot = task % job->tiling.row_tasks * job->tiling.task_slots;
        const int64_t end = ow_min(range.slot + job->tiling.task_slots, op->slots);
        for (int64_t i = ow_sequence_holding(&op->sequences, range.slot, first_slot, op);
             range.slot < end; i++, range.slot += range.slots) {
            const int64_t skipped = range.slot - first_slot(op, i),
                          last = ow_sequence_start(&op->sequences, i + 1);
            range.slots = ow_min(end, first_slot(op, i + 1)) - range.slot;
            range.first = ow_min(ow_sequence_start(&op->sequences, i) + skipped * op->L, last);
            range.count = ow_min(last - range.first, range.slots * op->L);
            range.starts_sequence = skipped == 0;
            if (range.count || op->da) /* dacs_segsum also fills the slots without tokens */
                job->tiling.compute(&range);
        }
    }
}

void ow_decay_plan(opw_plan *plan) {
    enum { TASK_ELEMENTS = 4096 };     /* of one tensor, so that the stages stay in cache */
    const double cycles_per_token = 3; /* and one for each element of a square */
    const ow_decay_call op = ow_decay_call_of(&plan->call);
    decay_tiling *tiling = OW_PLAN_STATE(plan, decay_tiling);
    tiling->compute = op.da     ? sum_decays
                      : op.trap ? differentiate_trapezoids
                                : differentiate_decays;
    tiling->kernels = OW_SIMD_SELECT(ow_decay, &plan->cpu);
    tiling->blocks = OW_SIMD_SELECT(ow_blocks, &plan->cpu);
    tiling->task_slots = ow_max(TASK_ELEMENTS / op.L / (op.segsum ? op.L : 1), 1);
    tiling->row_tasks = ow_ceil_div(op.slots, tiling->task_slots);
    plan->kernel = op.da ? "decay_sums" : op.trap ? "trap_backward" : "decay_backward";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, cycles_per_token * (double)op.tokens->numel +
                                                        (double)(op.segsum ? op.segsum->numel : 0));
    lay_out(&(chunk_range){.job = &(decay_job){op, *tiling}}, &plan->scratch);
}

void ow_decay_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const decay_job job = {ow_decay_call_of(call), *OW_PLAN_STATE(plan, const decay_tiling)};
    ow_parallel(team, job.op.rows * job.tiling.row_tasks, run_tasks, &job);
}
