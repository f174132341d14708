/* The heads of a group share Q and K, so dQ and dK are sums over them: first over the heads of a
 * bundle, then over the bundles. The order is the same whether one task has the bundle, or its
 * heads are spread. For a *.simd.c file. */
#ifndef OW_OPS_MAMBA_SCAN_GROUP_SUMS_H
#define OW_OPS_MAMBA_SCAN_GROUP_SUMS_H

#include "ops/mamba/scan/products_grad.h"

/* A block's terms for the current chunk, in the shared workspace. Only spread heads of Mamba-2 have
 * `dscores`. */
typedef struct partial {
    ow_floats dQ, dK, dscores;
} partial;

static partial partial_of(const ow_scan_task *task, int64_t block) {
    const ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const int64_t line = (block * scan->b + chunk->segment.b) * scan->G + chunk->group;
    const ow_floats dQ =
        ow_floats_from(task->shared->partials, (line * scan->S + chunk->first) * scan->R);
    const int64_t width = ow_round_up(scan->N, OW_LINE_FLOATS);
    return (partial){dQ, {dQ.data + width, dQ.stride}, {dQ.data + 2 * width, dQ.stride}};
}

/* Sums start as -0, since -0 + x has the bits of x even for x = -0. */
static void begin_sums(ow_floats sums, int64_t rows) {
    vf_fill(vf_row(sums, 0), -0.0f, rows * sums.stride / VF_LANES);
}

static void begin_bundle(const ow_chunk *chunk) {
    begin_sums(chunk->dQ, chunk->rows);
    begin_sums(chunk->dK, chunk->rows);
    begin_sums(chunk->dscores_sum, chunk->rows);
}

/* Mamba-2: dQ += dscores_sum k, and dK += dscores_sum^T q. */
static void end_bundle(ow_chunk *chunk) {
    if (!chunk->scan->is_mamba3 && ow_scan_has_grad(chunk->scan, OW_Q))
        add_within_chunk(chunk, OW_Q, chunk->dQ, NULL, chunk->dscores_sum);
    if (!chunk->scan->is_mamba3 && ow_scan_has_grad(chunk->scan, OW_K))
        add_within_chunk(chunk, OW_K, chunk->dK, NULL, chunk->dscores_sum);
}

/* Which of two NaNs a sum keeps depends on the order of its operands in the instruction, which may
 * differ between the code for whole and for spread bundles. So all NaNs become the same one. */
static void store_keys(const ow_chunk *chunk, ow_floats dQ, ow_floats dK) {
    const ow_scan *scan = chunk->scan;
    for (int64_t row = 0; row < chunk->rows; row++)
        for (int64_t i = 0; i < vf_count(scan->N); i++) {
            vf_row(dQ, row)[i] = vf_unify_nan(vf_row(dQ, row)[i]);
            vf_row(dK, row)[i] = vf_unify_nan(vf_row(dK, row)[i]);
        }
    store_rows(chunk, &scan->grad[OW_Q], dQ, chunk->group, scan->R, scan->N);
    store_rows(chunk, &scan->grad[OW_K], dK, chunk->group, scan->R, scan->N);
}

static void add_rows(ow_floats to, ow_floats from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        vf_add_row(vf_row(to, row), vf_row(from, row), vf_count(columns));
}

static partial sum_spread_heads(ow_scan_task *task, int64_t bundle) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan_tiling *tiling = task->tiling;
    begin_bundle(chunk);
    for (int64_t head = ow_part_start(tiling->blocks, tiling->bundles, bundle);
         head < ow_part_start(tiling->blocks, tiling->bundles, bundle + 1); head++) {
        const partial terms = partial_of(task, head);
        add_rows(chunk->dQ, terms.dQ, chunk->rows, chunk->scan->N);
        add_rows(chunk->dK, terms.dK, chunk->rows, chunk->scan->N);
        if (!chunk->scan->is_mamba3)
            add_rows(chunk->dscores_sum, terms.dscores, chunk->rows, chunk->rows);
    }
    end_bundle(chunk);
    return (partial){chunk->dQ, chunk->dK, chunk->dscores_sum};
}

static void sum_chunk(ow_scan_task *task) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const bool is_spread = ow_scan_is_spread(task->tiling);
    if (is_spread && !scan->is_mamba3) {
        load_rows(chunk, chunk->Q, &scan->value[OW_Q], chunk->group, 1, scan->N);
        load_rows(chunk, chunk->K, &scan->value[OW_K], chunk->group, 1, scan->N);
    }
    begin_sums(chunk->dq, chunk->rows);
    begin_sums(chunk->dk, chunk->rows);
    for (int64_t bundle = 0; bundle < task->tiling->bundles; bundle++) {
        const partial terms = is_spread ? sum_spread_heads(task, bundle) : partial_of(task, bundle);
        add_rows(chunk->dq, terms.dQ, chunk->rows, scan->N);
        add_rows(chunk->dk, terms.dK, chunk->rows, scan->N);
    }
    store_keys(chunk, chunk->dq, chunk->dk);
}

/* Mamba-2's dscores are squares, so this must cut the same chunks as the scan did. Mamba-3 has only
 * rows, which may be cut anywhere. */
static void sum_blocks(ow_scan_task *task, int64_t b, int64_t first, int64_t end) {
    ow_chunk *chunk = &task->chunk;
    const ow_scan *scan = chunk->scan;
    const int64_t tokens = chunk->max_tokens;
    ow_segment *segment = &chunk->segment;
    *segment = scan->is_mamba3 ? (ow_segment){.b = b, .end = scan->S, .is_last = true}
                               : ow_scan_first_segment(scan, b);
    do
        for (int64_t at = segment->first + ow_round_up(ow_max(first - segment->first, 0), tokens);
             at < ow_min(end, segment->end); at += tokens) {
            set_chunk(chunk, at, ow_min(tokens, segment->end - at));
            sum_chunk(task);
        }
    while (segment->end < end && ow_scan_next_segment(scan, segment));
}

#endif
