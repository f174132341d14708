#include "ops/delta/step.h"

static void store_output(const ow_delta_task *task) {
    vf_store_block(columns_of(task, task->op->value.o), half_of(task->reads, OW_QUERY),
                   task->tokens, task->columns);
}

/* For a sequence without a state. */
static void store_zeros(ow_delta_task *task) {
    const token_range all = tokens_of(task);
    vf_fill(vf_row(task->reads, OW_QUERY), 0, vf_count(task->columns));
    task->tokens = 1;
    for (task->token = all.first; task->token < all.end; task->token++)
        store_output(task);
}

/* With `gv`, each column would have scores of its own. So chunks have one token, and this comes
 * first. */
static void decay_columns(const ow_delta_task *task) {
    const int64_t vectors = vf_count(task->columns);
    vf *decay = vf_row(task->reads, 0);
    vf_load_block(task->reads, columns_of(task, task->op->gv), 1, task->columns);
    exponentiate(decay, vectors);
    for (int64_t c = 0; c < task->op->K; c++)
        for (int64_t d = 0; d < vectors; d++)
            vf_row(task->state, c)[d] *= decay[d];
}

static void forward(ow_delta_task *task) {
    const ow_delta *op = task->op;
    if (ow_state_row(op->state_rows, task->sequence) < 0) {
        store_zeros(task);
        return;
    }
    const token_range all = tokens_of(task);
    const int64_t length = op->gv ? 1 : OW_DELTA_CHUNK;
    load_gate_parameters(task);
    load_state(task, task->state, op->value.first_state);
    for (task->token = all.first; task->token < all.end; task->token += length) {
        task->tokens = ow_min(length, all.end - task->token);
        const token_range next = {task->token + length, ow_min(task->token + 2 * length, all.end)};
        ow_prefetch_queue queue;
        start_queue(task, &queue, 3);
        queue_values(task, &queue, op->value.o, next);
        queue_values(task, &queue, op->value.v, next);
        queue_chunk(task, &queue, next);

        load_chunk(task);
        if (op->gv)
            decay_columns(task);
        read_and_solve(task, true, &queue);
        store_output(task);
        if (next.first < all.end || op->value.last_state)
            update(task, task->state, &queue);
    }
    if (op->value.last_state)
        vf_store_block(state_of(task, op->value.last_state), task->state, op->K, task->columns);
}

static void step(ow_delta_task *task, uintptr_t next) {
    if (ow_state_row(task->op->state_rows, task->sequence) < 0) {
        store_zeros(task);
        return;
    }
    task->token = tokens_of(task).first;
    task->tokens = 1;
    load_gate_parameters(task);
    load_chunk(task);
    load_values(task);
    sweep_state(task, next);
    store_output(task);
}

const ow_delta_kernels OW_SIMD_NAME(ow_delta_forward) = {forward, step};
