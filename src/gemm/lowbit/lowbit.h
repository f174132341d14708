/* The low-bit engine: rows of floats times a packed matrix (matrix.h), into float32 totals.
 *
 *   for each block of mc rows             quantize or convert it, over all of k     rows.c
 *     for each block of nc columns        one task                                  multiply.c
 *       for each slice of kc terms
 *         for each tile's panels          expand 4-bit codes to bytes, in L1
 *           for each tile of mr rows      the micro-kernel                          tiles/body.h
 *
 * With few rows, a GEMV reads each panel in place and over all of k. On the float path, many rows
 * go through the float engine, which has the weights widened as it packs them.
 *
 * A matrix's kind is in its header, which no plan reads. So a tiling has room for every kind, and
 * each task chooses among the kernels of the planned tier. */
#ifndef OW_GEMM_LOWBIT_LOWBIT_H
#define OW_GEMM_LOWBIT_LOWBIT_H

#include "gemm/float/float.h"
#include "gemm/lowbit/tile.h"
#include "gemm/quantize.h"
#include "gemm/rows.h"

typedef struct ow_lowbit_tiling {
    const ow_lowbit_tier *tier;
    const ow_lowbit_widener *widener;
    const ow_quantizer *quantizer;
    const ow_converter *convert;
    bool is_gemv, has_many_streams, prefetches_each_line;
    int64_t mc, nc, kc; /* at most */
    int64_t scratch_bytes;
    ow_float_tiling floats; /* unless it is a GEMV */
} ow_lowbit_tiling;

/* One matrix, and how a call multiplies by it. */
typedef struct ow_lowbit_product {
    const ow_lowbit_tiling *tiling;
    const char *packed;
    ow_lowbit_matrix matrix;
    bool is_float, is_narrow;
    int64_t a_size, run; /* the bytes per k of a loaded row, and the k of its runs */
    int64_t row_bytes;   /* its share of a tile's stream; with floats, the stride of the rows */
} ow_lowbit_product;

/* For blocks of at most mc rows. Those of up to OW_LOWBIT_FEW_ROWS get a GEMV. */
void ow_lowbit_plan(ow_lowbit_tiling *tiling, int64_t mc, int64_t n, int64_t k, const ow_cpu *cpu);

/* The most bytes that a loaded row has, whatever the matrix's kind. */
int64_t ow_lowbit_max_row_bytes(int64_t k);

ow_lowbit_product ow_lowbit_product_of(const ow_lowbit_tiling *tiling, const char *packed,
                                       bool has_float_activations);

void ow_lowbit_load_rows(const ow_lowbit_product *product, char *a, const ow_rows *in,
                         int64_t first, int64_t count, char *scratch);

/* Multiplies loaded rows by at most nc columns, from the start of a panel on. The totals, before
 * the channel scales, lie in `scratch`. */
ow_floats ow_lowbit_multiply(const ow_lowbit_product *product, const char *a, int64_t rows,
                             int64_t column, int64_t columns, char *scratch);

/* `columns` x `depth` weights as float32, in the order of the codes. `buffer` is as for an
 * ow_float_fetch, whose padding takes the rest of the panels. */
ow_block ow_lowbit_widen_block(const ow_lowbit_product *product, char *buffer, int64_t column,
                               int64_t columns, int64_t k, int64_t depth,
                               bool applies_channel_scale);

/* The float32 channel scales from `column` on, or NULL. */
static inline const char *ow_lowbit_channel_scales(const ow_lowbit_product *product,
                                                   int64_t column) {
    const ow_lowbit_matrix *matrix = &product->matrix;
    const int64_t at = matrix->channel_scale_at + column * (int64_t)sizeof(float);
    return matrix->header.has_channel_scale ? product->packed + at : NULL;
}

/* ---- A worker's scratch. Loading rows, and each path of a product, use it in turn. ---- */

typedef struct ow_lowbit_row_scratch {
    char *gathered;
    int8_t *codes;
    ow_i8_block_scale *blocks;
} ow_lowbit_row_scratch;

static inline ow_lowbit_row_scratch ow_lowbit_lay_out_row(ow_arena *arena, int64_t depth) {
    ow_lowbit_row_scratch row;
    row.gathered = ow_arena_take(arena, depth, sizeof(float));
    row.codes = OW_ARENA_TAKE(arena, int8_t, depth);
    row.blocks = OW_ARENA_TAKE(arena, ow_i8_block_scale, depth / OW_LOWBIT_MIN_BLOCK);
    return row;
}

typedef struct ow_lowbit_scratch {
    ow_floats totals;
    char *expanded; /* a tile's panels, with `expanded_stride` bytes for each */
    int64_t expanded_stride;
} ow_lowbit_scratch;

static inline ow_lowbit_scratch ow_lowbit_lay_out(ow_arena *arena, const ow_lowbit_tiling *tiling) {
    /* 16 bytes per k, and a line of scales for every 16 k at most. */
    enum { BYTES_PER_K = OW_LOWBIT_COLUMNS + OW_LOWBIT_LINE / OW_LOWBIT_MIN_BLOCK };
    const int64_t stride = ow_skewed_stride(tiling->kc * BYTES_PER_K);
    const ow_floats totals = ow_arena_floats(arena, tiling->mc, tiling->nc);
    return (ow_lowbit_scratch){totals, ow_arena_take(arena, tiling->tier->panels, stride), stride};
}

#endif
