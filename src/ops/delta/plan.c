/* The plan and the tasks of the forward pass. */
#include "generated/delta.h"
#include "ops/delta/kernel.h"

static ow_delta_gate lay_out_gate(bool has_channels, int64_t channels, ow_arena *arena) {
    return (ow_delta_gate){ow_arena_floats(arena, OW_DELTA_CHUNK, has_channels ? channels : 1),
                           has_channels};
}

void ow_delta_lay_out(ow_delta_task *task, const ow_delta *op, int64_t columns, ow_arena *arena) {
    const int64_t tokens = OW_DELTA_CHUNK, gate_width = ow_max(op->K, tokens);
    *task = (ow_delta_task){op, .columns = columns};
    task->keys = ow_arena_floats(arena, OW_PAIR * tokens, op->K);
    task->norm_factors = OW_ARENA_TAKE(arena, float, OW_PAIR *tokens);
    task->decays = lay_out_gate(op->gk || ow_delta_has_channels(op->value.g), op->K, arena);
    task->chunk_decay = ow_arena_floats(arena, 1, op->K);
    task->beta = lay_out_gate(ow_delta_has_channels(op->value.beta), columns, arena);
    task->given = ow_arena_floats(arena, tokens, gate_width);
    task->bias = ow_arena_floats(arena, 1, gate_width);
    task->writers = ow_arena_floats(arena, tokens, op->K);
    task->reads = ow_arena_floats(arena, OW_PAIR * tokens, columns);
}

typedef struct tiling {
    const ow_delta_kernels *kernels;
    bool is_step;            /* a token for each sequence, or with `cu_seqlens` on average */
    int64_t slices, columns; /* of a head's V */
} tiling;

typedef struct job {
    ow_delta op;
    tiling tiling;
} job;

static void lay_out(ow_delta_task *task, const job *all, ow_arena *arena) {
    const int64_t columns = all->tiling.columns;
    ow_delta_lay_out(task, &all->op, columns, arena);
    task->values = ow_arena_floats(arena, OW_DELTA_CHUNK, columns);
    task->readers = task->keys;
    task->scores = ow_arena_floats(arena, OW_PAIR * OW_DELTA_CHUNK, OW_DELTA_CHUNK);
    task->state = ow_arena_floats(arena, all->op.K, columns);
}

/* The first state of the task after this one, or of this one if there is none. */
static uintptr_t next_state(const ow_delta *op, int64_t task) {
    const int64_t next = ow_min(task + 1, op->sequences.count * op->HV - 1);
    const int64_t row = ow_max(ow_state_row(op->state_rows, next / op->HV), 0);
    return (uintptr_t)ow_delta_stored_state(op->value.first_state, row, next % op->HV).data;
}

static void run_heads(const void *context, ow_worker *worker) {
    const job *all = context;
    const tiling *cut = &all->tiling;
    ow_delta_task task;
    lay_out(&task, all, &(ow_arena){worker->scratch, 0});
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        task.sequence = index / cut->slices / all->op.HV;
        task.head = index / cut->slices % all->op.HV;
        task.column = index % cut->slices * cut->columns;
        task.columns = ow_min(cut->columns, all->op.V - task.column);
        if (cut->is_step && ow_sequence_length(&all->op.sequences, task.sequence) == 1)
            cut->kernels->step(&task, next_state(&all->op, index));
        else
            cut->kernels->forward(&task);
    }
}

static bool suits_step(const ow_view *states) {
    return states && states->dtype == OPW_FLOAT32 && ow_view_rows_are_dense(states) &&
           states->shape[2] % OW_DELTA_STEP_MULTIPLE == 0 &&
           states->shape[3] % OW_DELTA_STEP_MULTIPLE == 0;
}

/* Each slice loads and scores the keys anew, which costs as much as about 20 more columns. */
enum { KEY_COLUMNS = 20 };

/* The width with which the busiest thread ends first. */
static int64_t best_slice(int64_t heads, int64_t V, int threads) {
    int64_t best = V, least = INT64_MAX;
    for (int64_t slices = 1; slices <= ow_min(threads, ow_ceil_div(V, OW_LINE_FLOATS)); slices++) {
        const int64_t columns = ow_round_up(ow_ceil_div(V, slices), OW_LINE_FLOATS);
        const int64_t tasks = ow_capped_product(heads, ow_ceil_div(V, columns));
        const int64_t cost = ow_ceil_div(tasks, threads) * (columns + KEY_COLUMNS);
        if (cost < least)
            least = cost, best = columns;
    }
    return best;
}

void ow_delta_plan(opw_plan *plan) {
    const double cycles_per_token = 0.25, cycles_per_state = 1; /* for each element of a state */
    const ow_delta op = ow_delta_of(&plan->call);
    const int64_t heads = ow_delta_heads(&op);
    tiling *cut = OW_PLAN_STATE(plan, tiling);
    *cut = (tiling){.kernels = OW_SIMD_SELECT(ow_delta_forward, &plan->cpu)};
    cut->is_step = op.T == (op.sequences.cu_seqlens ? op.sequences.count : 1) && !op.gv &&
                   suits_step(op.value.first_state) && suits_step(op.value.last_state);
    plan->kernel = cut->is_step ? "delta_step" : "delta_chunks";
    plan->isa = ow_simd_isa(&plan->cpu);
    const double cycles = cycles_per_token * (double)op.value.v->numel +
                          cycles_per_state * (double)heads * (double)op.V;
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads, cycles * (double)op.K);
    if (heads == 0)
        return;
    cut->columns = cut->is_step ? op.V : best_slice(heads, op.V, plan->threads);
    cut->slices = ow_ceil_div(op.V, cut->columns);
    lay_out(&(ow_delta_task){0}, &(job){op, *cut}, &plan->scratch);
}

void ow_delta_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const job all = {ow_delta_of(call), *OW_PLAN_STATE(plan, const tiling)};
    if (all.tiling.slices > 0)
        ow_parallel(team, ow_delta_heads(&all.op) * all.tiling.slices, run_heads, &all);
}
