/* compressor and compressor_grad in doubles, with no rounding before the results. */
#include <math.h>
#include <stdlib.h>

#include "core/dense.h"
#include "core/element.h"
#include "core/status.h"
#include "ops/compressor/generated.h"

/* Sequence b has `count` new tokens from position `start`, in the rows of x from `row`. */
typedef struct span {
    int64_t row, start, count, out_row;
} span;

typedef struct layout {
    const ow_view *x, *cu_seqlens, *seqused, *start_pos;
    int64_t r, c, C, H;
} layout;

static int64_t sequence_count(const layout *of) {
    return of->cu_seqlens ? of->cu_seqlens->numel - 1 : of->x->shape[0];
}

static int64_t windows(const layout *of, span s) {
    return (s.start + s.count) / of->r - s.start / of->r;
}

static span next_span(const layout *of, int64_t b, span before) {
    span s = {.start = of->start_pos ? ow_view_index(of->start_pos, b) : 0};
    s.row = of->cu_seqlens ? ow_view_index(of->cu_seqlens, b) : b * of->x->shape[1];
    s.count = of->cu_seqlens ? ow_view_index(of->cu_seqlens, b + 1) - s.row : of->x->shape[1];
    s.out_row =
        of->cu_seqlens ? before.out_row + windows(of, before) : b * ow_ceil_div(s.count, of->r);
    s.count = of->seqused ? ow_view_index(of->seqused, b) : s.count;
    return s;
}

static int64_t position_of_slot(const layout *of, int64_t window, int64_t slot) {
    return (window - (of->c - 1) + slot % of->c) * of->r + slot / of->c;
}

static void fill(const ow_view *view, const double *values) {
    for (int64_t i = 0; view && i < view->numel; i++)
        ow_set(view, i, values ? values[i] : 0);
}

/* ---- Forward. A token's row is [V | Z], as in the cache. ---- */

/* The flat index of a position's cache row; -1 for a write that is skipped. */
static int64_t cache_row(const ow_compressor *op, int64_t b, int64_t t, bool to_write) {
    const ow_view *table = op->state_block_table;
    const bool is_paged = op->cache_mode == 1;
    OW_ASSUME(table && op->state_cache);
    const int64_t block =
        ow_view_index(table, is_paged ? b * table->shape[1] + t / op->block_size : b);
    return to_write && is_paged && block == 0
               ? -1
               : (block * op->block_size + t % op->block_size) * 2 * op->C;
}

static double token_value(const ow_compressor *op, const double *rows, int64_t b, span s, int64_t t,
                          int64_t column) {
    if (t < 0)
        return column < op->C ? 0 : -INFINITY;
    OW_ASSUME(t >= s.start || op->state_cache);
    if (t < s.start)
        return ow_get(op->state_cache, cache_row(op, b, t, false) + column);
    return rows[(t - s.start) * 2 * op->C + column];
}

static void pool(const ow_compressor *op, const layout *of, const double *rows, int64_t b, span s,
                 int64_t window, int64_t d) {
    const int64_t slots = of->c * of->r, width = of->C / of->c,
                  row = s.out_row + window - s.start / of->r;
    double largest = -INFINITY, total = 0, pooled = 0;
    for (int pass = 0; pass < 3; pass++)
        for (int64_t slot = 0; slot < slots; slot++) {
            const int64_t t = position_of_slot(of, window, slot), column = slot % of->c * width + d;
            const double value = token_value(op, rows, b, s, t, column);
            const double gate = token_value(op, rows, b, s, t, of->C + column);
            largest = fmax(largest, gate);
            total += pass == 1 ? exp(gate - largest) : 0;
            if (pass < 2)
                continue;
            pooled += exp(gate - largest) / total * value;
            if (op->softmax_score)
                ow_set(op->softmax_score, (row * slots + slot) * width + d,
                       exp(gate - largest) / total);
            if (op->kv)
                ow_set(op->kv, (row * slots + slot) * width + d, value);
        }
    ow_set(op->cmp_kv, row * width + d, pooled);
}

static void store(const ow_compressor *op, const double *rows, int64_t b, span s) {
    const int64_t end = s.start + s.count;
    const int64_t first[] = {0, (end / op->cmp_ratio - (op->coff - 1)) * op->cmp_ratio,
                             end - op->block_size};
    for (int64_t t = ow_max(s.start, first[op->cache_mode - 1]); t < end; t++)
        for (int64_t i = 0, row = cache_row(op, b, t, true); row >= 0 && i < 2 * op->C; i++)
            ow_set(op->state_cache, row + i, rows[(t - s.start) * 2 * op->C + i]);
}

static void compress(const ow_compressor *op, const layout *of, const double *weights, double *x,
                     double *rows) {
    span s = {0};
    for (int64_t b = 0; b < sequence_count(of); b++) {
        s = next_span(of, b, s);
        for (int64_t i = 0; i < s.count * op->H; i++)
            x[i] = ow_get(op->x, s.row * op->H + i);
        for (int64_t i = 0; i < s.count * 2 * op->C; i++) {
            const int64_t t = s.start + i / (2 * op->C), column = i % (2 * op->C) - op->C;
            rows[i] = op->ape && column >= 0 ? ow_get(op->ape, t % of->r * op->C + column) : 0;
        }
        ow_dense_multiply(rows, x, op->H, 1, weights, s.count, 2 * op->C, op->H);
        for (int64_t w = 0; w < windows(of, s); w++)
            for (int64_t d = 0; d < op->C / op->coff; d++)
                pool(op, of, rows, b, s, s.start / of->r + w, d);
        if (op->state_cache)
            store(op, rows, b, s);
    }
}

opw_status ow_compressor_reference(const ow_call *call) {
    const ow_compressor op = ow_compressor_operands(call);
    const layout of = {op.x,         op.cu_seqlens, op.seqused, op.start_pos,
                       op.cmp_ratio, op.coff,       op.C,       op.H};
    if (op.cmp_kv->numel == 0)
        return OPW_OK;
    const int64_t longest = op.x->shape[op.x->rank - 2];
    double *weights = ow_dense_zeros(op.H, 2 * op.C), *x = ow_dense_zeros(longest, op.H);
    double *rows = ow_dense_zeros(longest, 2 * op.C);
    const bool has_memory = weights && x && rows;
    if (has_memory) {
        for (int64_t i = 0; i < op.C * op.H; i++) {
            weights[i % op.H * 2 * op.C + i / op.H] = ow_get(op.wkv, i);
            weights[i % op.H * 2 * op.C + op.C + i / op.H] = ow_get(op.wgate, i);
        }
        fill(op.cmp_kv, NULL);
        fill(op.softmax_score, NULL);
        fill(op.kv, NULL);
        compress(&op, &of, weights, x, rows);
    }
    free(weights);
    free(x);
    free(rows);
    return has_memory
               ? OPW_OK
               : ow_fail(OPW_ERROR_OUT_OF_MEMORY, "compressor", "no memory for the reference");
}

/* ---- Backward. `slots` has a row [dV | dZ] for each token. ---- */

typedef struct gradients {
    double *weights, *x, *slots, *d_x, *d_weights, *d_ape;
} gradients;

static void spread(const ow_compressor_grad *op, const layout *of, const gradients *all, span s,
                   int64_t window, int64_t d) {
    const int64_t slots = of->c * of->r, width = of->C / of->c,
                  row = s.out_row + window - s.start / of->r;
    const int64_t first = row * slots * width + d;
    double pooled = 0;
    for (int64_t slot = 0; slot < slots; slot++)
        pooled +=
            ow_get(op->softmax_score, first + slot * width) * ow_get(op->kv, first + slot * width);
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t t = position_of_slot(of, window, slot), column = slot % of->c * width + d;
        if (t < s.start)
            continue;
        double *token = all->slots + (t - s.start) * 2 * of->C;
        token[column] =
            ow_get(op->d_cmp_kv, row * width + d) * ow_get(op->softmax_score, first + slot * width);
        token[of->C + column] = token[column] * (ow_get(op->kv, first + slot * width) - pooled);
        all->d_ape[t % of->r * of->C + column] += token[of->C + column];
    }
}

static void differentiate(const ow_compressor_grad *op, const layout *of, const gradients *all) {
    const int64_t C = op->C, H = op->H;
    for (int64_t i = 0; i < C * H; i++) {
        all->weights[i] = ow_get(op->wkv, i);
        all->weights[C * H + i] = ow_get(op->wgate, i);
    }
    span s = {0};
    for (int64_t b = 0; b < sequence_count(of); b++) {
        s = next_span(of, b, s);
        const int64_t tokens = ow_max((s.start + s.count) / of->r * of->r - s.start, 0);
        memset(all->slots, 0, (size_t)(tokens * 2 * C) * sizeof(double));
        for (int64_t w = 0; w < windows(of, s); w++)
            for (int64_t d = 0; d < C / op->coff; d++)
                spread(op, of, all, s, s.start / of->r + w, d);
        for (int64_t i = 0; i < tokens * H; i++)
            all->x[i] = ow_get(op->x, s.row * H + i);
        ow_dense_multiply(all->d_x + s.row * H, all->slots, 2 * C, 1, all->weights, tokens, H,
                          2 * C);
        ow_dense_multiply(all->d_weights, all->slots, 1, 2 * C, all->x, 2 * C, H, tokens);
    }
    fill(op->d_x, all->d_x);
    fill(op->d_wkv, all->d_weights);
    fill(op->d_wgate, all->d_weights + C * H);
    fill(op->d_ape, all->d_ape);
}

opw_status ow_compressor_grad_reference(const ow_call *call) {
    const ow_compressor_grad op = ow_compressor_grad_operands(call);
    const layout of = {op.x,         op.cu_seqlens, op.seqused, op.start_pos,
                       op.cmp_ratio, op.coff,       op.C,       op.H};
    const int64_t longest = op.x->shape[op.x->rank - 2];
    const gradients all = {ow_dense_zeros(2 * op.C, op.H),    ow_dense_zeros(longest, op.H),
                           ow_dense_zeros(longest, 2 * op.C), ow_dense_zeros(op.x->numel, 1),
                           ow_dense_zeros(2 * op.C, op.H),    ow_dense_zeros(op.cmp_ratio, op.C)};
    const bool has_memory =
        all.weights && all.x && all.slots && all.d_x && all.d_weights && all.d_ape;
    if (has_memory)
        differentiate(&op, &of, &all);
    free(all.weights);
    free(all.x);
    free(all.slots);
    free(all.d_x);
    free(all.d_weights);
    free(all.d_ape);
    return has_memory
               ? OPW_OK
               : ow_fail(OPW_ERROR_OUT_OF_MEMORY, "compressor_grad", "no memory for the reference");
}
