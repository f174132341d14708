/* compressor and compressor_grad in doubles, with no rounding before the results. */
#include <math.h>

#include "base/element.h"
#include "generated/compressor.h"
#include "reference/dense.h"

/* Sequence b has `count` new tokens from position `start`, in the rows of x from `row`. */
typedef struct sequence {
    int64_t row, start, count, out_row;
} sequence;

typedef struct layout {
    const ow_view *x, *cu_seqlens, *seqused, *start_pos;
    int64_t r, c, C, H;
} layout;

static int64_t sequence_count(const layout *shape) {
    return shape->cu_seqlens ? shape->cu_seqlens->numel - 1 : shape->x->shape[0];
}

static int64_t windows(const layout *shape, sequence s) {
    return (s.start + s.count) / shape->r - s.start / shape->r;
}

static sequence next_sequence(const layout *shape, int64_t b, sequence before) {
    sequence s = {.start = shape->start_pos ? ow_view_index(shape->start_pos, b) : 0};
    s.row = shape->cu_seqlens ? ow_view_index(shape->cu_seqlens, b) : b * shape->x->shape[1];
    s.count =
        shape->cu_seqlens ? ow_view_index(shape->cu_seqlens, b + 1) - s.row : shape->x->shape[1];
    s.out_row = shape->cu_seqlens ? before.out_row + windows(shape, before)
                                  : b * ow_ceil_div(s.count, shape->r);
    s.count = shape->seqused ? ow_view_index(shape->seqused, b) : s.count;
    return s;
}

static int64_t position_of_slot(const layout *shape, int64_t window, int64_t slot) {
    return (window - (shape->c - 1) + slot % shape->c) * shape->r + slot / shape->c;
}

/* [wkv; wgate], as 2C rows. */
static double *read_weights(ow_dense *dense, const ow_view *wkv, const ow_view *wgate) {
    double *weights = ow_dense_take(dense, 2, wkv->numel);
    if (weights) {
        ow_dense_read(dense, weights, wkv, 0, wkv->numel);
        ow_dense_read(dense, weights + wkv->numel, wgate, 0, wkv->numel);
    }
    return weights;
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

static double token_value(const ow_compressor *op, const double *rows, int64_t b, sequence s,
                          int64_t t, int64_t column) {
    if (t < 0)
        return column < op->C ? 0 : -INFINITY;
    OW_ASSUME(t >= s.start || op->state_cache);
    if (t < s.start)
        return ow_get(op->state_cache, cache_row(op, b, t, false) + column);
    return rows[(t - s.start) * 2 * op->C + column];
}

typedef struct pooling {
    const ow_compressor *op;
    const layout *shape;
    const double *rows;
    int64_t b;
    sequence s;
} pooling;

/* One channel of one of a sequence's windows. */
static void pool(const void *context, int64_t item, double *scratch) {
    const pooling *job = context;
    const ow_compressor *op = job->op;
    const layout *shape = job->shape;
    const int64_t slots = shape->c * shape->r, width = shape->C / shape->c, d = item % width;
    const int64_t window = job->s.start / shape->r + item / width,
                  row = job->s.out_row + item / width;
    (void)scratch;
    double largest = -INFINITY, total = 0, pooled = 0;
    for (int pass = 0; pass < 3; pass++)
        for (int64_t slot = 0; slot < slots; slot++) {
            const int64_t t = position_of_slot(shape, window, slot),
                          column = slot % shape->c * width + d;
            const double value = token_value(op, job->rows, job->b, job->s, t, column);
            const double gate = token_value(op, job->rows, job->b, job->s, t, shape->C + column);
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

static void store(const ow_compressor *op, const double *rows, int64_t b, sequence s) {
    const int64_t end = s.start + s.count;
    const int64_t first[] = {0, (end / op->cmp_ratio - (op->coff - 1)) * op->cmp_ratio,
                             end - op->block_size};
    for (int64_t t = ow_max(s.start, first[op->cache_mode - 1]); t < end; t++)
        for (int64_t i = 0, row = cache_row(op, b, t, true); row >= 0 && i < 2 * op->C; i++)
            ow_set(op->state_cache, row + i, rows[(t - s.start) * 2 * op->C + i]);
}

opw_status ow_compressor_reference(const ow_call *call) {
    const ow_compressor op = ow_compressor_operands(call);
    const layout shape = {op.x,         op.cu_seqlens, op.seqused, op.start_pos,
                          op.cmp_ratio, op.coff,       op.C,       op.H};
    if (op.cmp_kv->numel == 0)
        return OPW_OK;
    const int64_t longest = op.x->shape[op.x->rank - 2];
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    double *x = ow_dense_take(&dense, longest, op.H),
           *rows = ow_dense_take(&dense, longest, 2 * op.C);
    const double *weights = read_weights(&dense, op.wkv, op.wgate);
    const ow_view *results[] = {op.cmp_kv, op.softmax_score, op.kv};
    for (int i = 0; i < OW_COUNT(results); i++)
        ow_dense_write(&dense, results[i], 0, results[i] ? results[i]->numel : 0, NULL);
    sequence s = {0};
    for (int64_t b = 0; !dense.lacks_memory && b < sequence_count(&shape); b++) {
        s = next_sequence(&shape, b, s);
        ow_dense_read(&dense, x, op.x, s.row * op.H, s.count * op.H);
        for (int64_t t = 0; t < s.count; t++) {
            double *row = rows + t * 2 * op.C;
            ow_dense_read(&dense, row, NULL, 0, op.C);
            ow_dense_read(&dense, row + op.C, op.ape, (s.start + t) % shape.r * op.C, op.C);
        }
        ow_dense_multiply(&dense, rows, ow_as_is(x, op.H), ow_transposed(weights, op.H), s.count,
                          2 * op.C, op.H);
        ow_dense_for(&dense, windows(&shape, s) * (op.C / op.coff), 0, pool,
                     &(pooling){&op, &shape, rows, b, s});
        if (op.state_cache)
            store(&op, rows, b, s);
    }
    return ow_dense_close(&dense);
}

/* ---- Backward. `slots` has a row [dV | dZ] for each token. ---- */

typedef struct spreading {
    const ow_compressor_grad *op;
    const layout *shape;
    double *slots;
    sequence s;
} spreading;

static void spread(const void *context, int64_t item, double *scratch) {
    const spreading *job = context;
    const ow_compressor_grad *op = job->op;
    const layout *shape = job->shape;
    const int64_t slots = shape->c * shape->r, width = shape->C / shape->c, d = item % width;
    const int64_t window = job->s.start / shape->r + item / width,
                  row = job->s.out_row + item / width;
    const int64_t first = row * slots * width + d;
    double pooled = 0;
    (void)scratch;
    for (int64_t slot = 0; slot < slots; slot++)
        pooled +=
            ow_get(op->softmax_score, first + slot * width) * ow_get(op->kv, first + slot * width);
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t t = position_of_slot(shape, window, slot),
                      column = slot % shape->c * width + d;
        if (t < job->s.start)
            continue;
        double *token = job->slots + (t - job->s.start) * 2 * shape->C;
        token[column] =
            ow_get(op->d_cmp_kv, row * width + d) * ow_get(op->softmax_score, first + slot * width);
        token[shape->C + column] = token[column] * (ow_get(op->kv, first + slot * width) - pooled);
    }
}

opw_status ow_compressor_grad_reference(const ow_call *call) {
    const ow_compressor_grad op = ow_compressor_grad_operands(call);
    const layout shape = {op.x,         op.cu_seqlens, op.seqused, op.start_pos,
                          op.cmp_ratio, op.coff,       op.C,       op.H};
    const int64_t C = op.C, H = op.H, longest = op.x->shape[op.x->rank - 2];
    ow_dense dense = ow_dense_open(call, OW_DENSE_PRODUCTS);
    double *x = ow_dense_take(&dense, longest, H), *slots = ow_dense_take(&dense, longest, 2 * C);
    double *d_x = ow_dense_take(&dense, op.x->numel, 1),
           *d_weights = ow_dense_take(&dense, 2 * C, H);
    double *d_ape = ow_dense_take(&dense, shape.r, C);
    const double *weights = read_weights(&dense, op.wkv, op.wgate);
    if (dense.lacks_memory)
        return ow_dense_close(&dense);
    sequence s = {0};
    for (int64_t b = 0; b < sequence_count(&shape); b++) {
        s = next_sequence(&shape, b, s);
        const int64_t tokens = ow_max((s.start + s.count) / shape.r * shape.r - s.start, 0);
        ow_dense_read(&dense, slots, NULL, 0, tokens * 2 * C);
        ow_dense_for(&dense, windows(&shape, s) * (C / op.coff), 0, spread,
                     &(spreading){&op, &shape, slots, s});
        for (int64_t t = 0; t < tokens; t++)
            for (int64_t column = 0; column < C; column++)
                d_ape[(s.start + t) % shape.r * C + column] += slots[t * 2 * C + C + column];
        ow_dense_read(&dense, x, op.x, s.row * H, tokens * H);
        ow_dense_multiply(&dense, d_x + s.row * H, ow_as_is(slots, 2 * C), ow_as_is(weights, H),
                          tokens, H, 2 * C);
        ow_dense_multiply(&dense, d_weights, ow_transposed(slots, 2 * C), ow_as_is(x, H), 2 * C, H,
                          tokens);
    }
    ow_dense_write(&dense, op.d_x, 0, op.x->numel, d_x);
    ow_dense_write(&dense, op.d_wkv, 0, C * H, d_weights);
    ow_dense_write(&dense, op.d_wgate, 0, C * H, d_weights + C * H);
    ow_dense_write(&dense, op.d_ape, 0, shape.r * C, d_ape);
    return ow_dense_close(&dense);
}
