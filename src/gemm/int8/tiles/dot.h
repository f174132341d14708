/* The GEMV micro-kernels on a column-major B: dot products along k. See body.h. */
#ifndef OW_GEMM_INT8_TILES_DOT_H
#define OW_GEMM_INT8_TILES_DOT_H

#include "gemm/int8/tiles/prepare.h"

enum { DOT_COLUMNS = OW_I8_DOT_COLUMNS };

/* One vector of k, for `count` columns from `first` on. */
OW_INLINE void add_dot_vectors(vi acc[][DOT_COLUMNS], int rows, int first, int count, const char *a,
                               int64_t a_stride, const vi *plain) {
    OW_UNROLL
    for (int i = 0; i < PARTS * rows; i++) {
        const int part = i / rows, r = i % rows;
        const vi row = load_row(a + r * a_stride + part * VECTOR_BYTES);
        OW_UNROLL
        for (int c = 0; c < count; c++)
            acc[r][first + c] =
                multiply_add(acc[r][first + c], weights_of(stored(plain[c]), part), row);
    }
}

/* One vector of k, of which `left` exist. The operands that stay in registers are the rows or the
 * columns, whichever are fewer. */
OW_INLINE void dot_vector(vi acc[][DOT_COLUMNS], int rows, const char *a, int64_t a_stride,
                          const char *const *column, int64_t k, int64_t left) {
    const int at_once = rows > DOT_COLUMNS ? DOT_COLUMNS : 1;
    vi plain[DOT_COLUMNS];
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++)
        plain[c] = vi_load_bytes(column[c] + k, left);
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c += at_once)
        add_dot_vectors(acc, rows, c, at_once, a + PARTS * k, a_stride, plain + c);
}

OW_INLINE void spill_dots(vi acc[][DOT_COLUMNS], const ow_i8_tile *tile, int rows) {
    OW_UNROLL
    for (int r = 0; r < rows; r++)
        u8x16_store(tile->partial + r * NR,
                    (u8x16)(horizontal_sums(acc[r]) + (uint32_t)tile->row[r].compensation));
}

/* With fewer columns than DOT_COLUMNS, the last one is repeated. */
OW_INLINE void find_columns(const char *column[DOT_COLUMNS], const ow_i8_tile *tile) {
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++)
        column[c] = tile->b + ow_min(c, tile->columns - 1) * tile->b_stride;
}

/* A cache line of each column. */
OW_INLINE void dot_line(vi acc[][DOT_COLUMNS], ow_i8_tile *tile, int rows,
                        const char *const *column, int64_t k) {
    ow_i8_prefetch_issue(&tile->prefetch);
    OW_UNROLL
    for (int i = 0; i < OW_CACHE_LINE; i += VECTOR_BYTES)
        dot_vector(acc, rows, tile->a, tile->a_stride, column, k + i, VECTOR_BYTES);
}

/* From k to the end of the row. */
OW_INLINE void add_dots(vi acc[][DOT_COLUMNS], ow_i8_tile *tile, int rows,
                        const char *const *column, int64_t k) {
    for (; k + OW_CACHE_LINE <= tile->depth; k += OW_CACHE_LINE)
        dot_line(acc, tile, rows, column, k);
    for (; k < tile->depth; k += VECTOR_BYTES)
        dot_vector(acc, rows, tile->a, tile->a_stride, column, k, tile->depth - k);
}

OW_INLINE void dot_tile(const ow_i8_tile *given, int rows) {
    ow_i8_tile tile = *given;
    vi acc[DOT_ROWS][DOT_COLUMNS] = {{{0}}};
    const char *column[DOT_COLUMNS];
    find_columns(column, &tile);
    add_dots(acc, &tile, rows, column, 0);
    spill_dots(acc, &tile, rows);
}

static void dot(const ow_i8_tile *tile) {
    switch (ow_min(tile->rows, DOT_ROWS)) {
    case 1: dot_tile(tile, 1); break;
    case 2: dot_tile(tile, 2); break;
    case 3: dot_tile(tile, (int)ow_min(3, DOT_ROWS)); break;
    case 4: dot_tile(tile, (int)ow_min(4, DOT_ROWS)); break;
    case 5: dot_tile(tile, (int)ow_min(5, DOT_ROWS)); break;
    default: dot_tile(tile, DOT_ROWS); break;
    }
}

/* One row can be read again from L1 for each column, so that memory sees a single stream. */
static void dot_one_stream(const ow_i8_tile *given) {
    const ow_i8_tile tile = *given;
    vi acc[1][DOT_COLUMNS] = {{{0}}};
    OW_UNROLL
    for (int c = 0; c < DOT_COLUMNS; c++) {
        const char *b = tile.b + ow_min(c, tile.columns - 1) * tile.b_stride;
        ow_i8_prefetch prefetch = tile.prefetch;
        prefetch.address += (uintptr_t)(c * tile.b_stride);
        for (int64_t k = 0; k < tile.depth; k += VECTOR_BYTES) {
            if (k % (4 * OW_CACHE_LINE) == 0)
                ow_i8_prefetch_issue(&prefetch);
            const vi plain = vi_load_bytes(b + k, tile.depth - k);
            add_dot_vectors(acc, 1, c, 1, tile.a + PARTS * k, 0, &plain);
        }
    }
    spill_dots(acc, &tile, 1);
}

/* ---- With scale blocks ---- */

/* Each row pays a horizontal sum per scale block, so packing B wins after fewer rows. */
enum { SCALED_DOT_ROWS = DOT_ROWS < 3 ? DOT_ROWS : 3 };

OW_INLINE void end_dot_scale_block(vi acc[][DOT_COLUMNS], f32x4 *total, const char *blocks,
                                   int64_t stride, int rows) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const ow_i8_block_scale block = block_of_row(blocks, stride, r);
        const i32x4 exact = (i32x4)(horizontal_sums(acc[r]) + (uint32_t)block.compensation);
        total[r] = fused_x4(__builtin_convertvector(exact, f32x4), block.scale, total[r]);
    }
}

/* A scale block is one or two cache lines of each column, so whole ones need no loop. */
OW_INLINE void scaled_dot_tile(const ow_i8_tile *given, int rows) {
    ow_i8_tile tile = *given;
    const char *blocks = tile.a + tile.scales_offset, *column[DOT_COLUMNS];
    find_columns(column, &tile);
    f32x4 total[SCALED_DOT_ROWS] = {{0}};
    int64_t k = 0;
    for (; k + tile.scale_block <= tile.depth; k += tile.scale_block) {
        vi acc[SCALED_DOT_ROWS][DOT_COLUMNS] = {{{0}}};
        dot_line(acc, &tile, rows, column, k);
        if (tile.scale_block > OW_CACHE_LINE)
            dot_line(acc, &tile, rows, column, k + OW_CACHE_LINE);
        end_dot_scale_block(acc, total, blocks, tile.a_stride, rows);
        blocks += sizeof(ow_i8_block_scale);
    }
    if (k < tile.depth) {
        vi acc[SCALED_DOT_ROWS][DOT_COLUMNS] = {{{0}}};
        add_dots(acc, &tile, rows, column, k);
        end_dot_scale_block(acc, total, blocks, tile.a_stride, rows);
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++)
        u8x16_store(tile.partial + r * NR, (u8x16)total[r]);
}

static void scaled_dot(const ow_i8_tile *tile) {
    switch (ow_min(tile->rows, SCALED_DOT_ROWS)) {
    case 1: scaled_dot_tile(tile, 1); break;
    case 2: scaled_dot_tile(tile, 2); break;
    default: scaled_dot_tile(tile, SCALED_DOT_ROWS); break;
    }
}

#endif
