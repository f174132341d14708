/* Mamba-3's gradients of Angles, DT and Trap take terms from other chunks: the sum of dtheta over
 * all later tokens, and dfactor of the token before. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_TOKEN_TERMS_H
#define OW_OPS_MAMBA_SCAN_TOKEN_TERMS_H

#include "ops/mamba/scan/products_grad.h"

static void begin_token_terms(const ow_scan_task *task, ow_head *head) {
    const ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    load_small_state(head->dtheta, &scan->grad[OW_LAST_ANGLE], chunk->segment.sequence, head->index,
                     1, scan->pairs);
    if (ow_scan_defers(scan, task->tiling)) {
        const int64_t token =
            (chunk->segment.b * scan->H + head->index) * scan->S + chunk->segment.first;
        head->dfactor = task->shared->dfactor + token;
        head->dgamma = task->shared->dgamma + token;
        head->deferred_dtheta = ow_floats_from(task->shared->dtheta, token);
    }
}

static void end_token_terms(ow_chunk *chunk, const ow_head *head, float dfactor_before) {
    const ow_scan *scan = chunk->scan;
    if (wants_keys(scan))
        store_trapezoid_gradients(chunk, head, dfactor_before);
    store_small_state(&scan->grad[OW_FIRST_ANGLE], head->dtheta, chunk->segment.sequence,
                      head->index, 1, scan->pairs);
}

/* What the slices could not do: the sum of dtheta from the end, and all that follows from it. */
static void finish_deferred(ow_scan_task *task, int64_t sequence) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    ow_head *head = chunk->heads;
    chunk->segment = ow_scan_first_segment(scan, sequence);
    const bool with_keys = wants_keys(scan);
    begin_token_terms(task, head);
    for (int64_t c = chunk_count(chunk) - 1; with_keys && c >= 0; c--) {
        go_to_chunk(chunk, c);
        load_scalars(chunk, chunk->scalar.dt, OW_DT, head->index, chunk->tokens);
        make_rates(chunk, head);
        vf_load_block(chunk->dtheta, ow_block_of(deferred_dtheta(chunk, head)), chunk->tokens,
                      scan->pairs);
        store_angle_gradients(chunk, head);
    }
    end_token_terms(chunk, head, task->shared->dfactor_before[sequence * scan->H + head->index]);
}

#endif
