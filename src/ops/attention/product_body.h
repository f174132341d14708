/* `multiply`, written once over the including file's multiply_add(acc, a, b). */
#ifndef OW_OPS_ATTENTION_PRODUCT_BODY_H
#define OW_OPS_ATTENTION_PRODUCT_BODY_H

#include "gemm/float/tile.h"
#include "gemm/float/tiles/rank1.h"
#include "gemm/split.h"
#include "ops/attention/product.h"

/* Tiles of one height, below each other: the rows [row, end) of one panel. */
OW_INLINE void multiply_column(const ow_attention_product *p, int64_t row, int64_t end,
                               int64_t column, int rows, int vectors) {
    const int64_t a_stride = (p->a_is_transposed ? 1 : p->a.stride) * OW_WORD;
    const int64_t a_advance = (p->a_is_transposed ? p->a.stride : 1) * OW_WORD;
    for (; row < end; row += rows) {
        tile_cursor cursor = {(const char *)p->a.data + row * a_stride,
                              (const char *)(p->b.data + column), a_stride, a_advance,
                              p->b.stride * OW_WORD};
        float *sums = ow_floats_row(p->sums, row) + column;
        vf acc[MR][TILE_VECTORS];
        load_accumulators(acc, rows, vectors, p->accumulates ? sums : NULL, p->sums.stride);
        if (p->factors) {
            OW_UNROLL
            for (int i = 0; i < rows * vectors; i++)
                acc[i / vectors][i % vectors] *= ((const vf *)(p->factors + column))[i % vectors];
        }
        rank1_updates(acc, rows, vectors, &cursor, p->words);
        store_accumulators(acc, rows, vectors, sums, p->sums.stride);
    }
}

OW_INLINE void column_with_rows(const ow_attention_product *p, int64_t row, int64_t end,
                                int64_t column, int rows) {
    const int64_t columns = p->columns - column;
    if (columns > (TILE_VECTORS - 1) * VF_LANES)
        multiply_column(p, row, end, column, rows, TILE_VECTORS);
    else if (columns <= VF_LANES || TILE_VECTORS == 2)
        multiply_column(p, row, end, column, rows, 1);
    else if (columns <= 2 * VF_LANES)
        multiply_column(p, row, end, column, rows, 2);
    else
        multiply_column(p, row, end, column, rows, TILE_VECTORS - 1);
}

/* Only a product of under 8 rows has lower tiles. They go row by row. */
static __attribute__((noinline)) void multiply_tiles(const ow_attention_product *p, int64_t row,
                                                     int64_t end, int64_t column, int rows) {
    switch (rows) {
    case 6: column_with_rows(p, row, end, column, 6); break;
    case 5: column_with_rows(p, row, end, column, 5); break;
    case 4: column_with_rows(p, row, end, column, 4); break;
    default: column_with_rows(p, row, end, column, 1); break;
    }
}

static void multiply(const ow_attention_product *p) {
    const row_split split = split_rows(p->rows, MR);
    const int64_t middle = (int64_t)split.taller * (split.height + 1);
    for (int64_t column = 0; column < p->columns; column += NR) {
        if (split.taller)
            multiply_tiles(p, 0, middle, column, split.height + 1);
        multiply_tiles(p, middle, p->rows, column, split.height);
    }
}

#endif
