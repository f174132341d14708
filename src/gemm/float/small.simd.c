#include "gemm/float/small.h"

#include "gemm/split.h"
#include "simd/simd.h"

#define multiply_add vf_accumulate
#include "gemm/float/tiles/rank1.h"

/* Tiles of one height, below each other: the rows [row, end) of one panel. */
typedef struct tile_column {
    const ow_small_product *product;
    ow_prefetch_queue *queue;
    int64_t row, end, column, columns;
} tile_column;

/* What a tile is specialised for. */
typedef struct tile_shape {
    int rows, vectors;
    bool a_is_transposed;
} tile_shape;

OW_INLINE void multiply_tile(tile_shape shape, const tile_column *tiles, int64_t row, int64_t first,
                             int64_t end) {
    const ow_small_product *p = tiles->product;
    const int64_t stride = p->a.stride * OW_WORD, corner = row * p->sums.stride + tiles->column;
    tile_cursor cursor = {
        .a_stride = shape.a_is_transposed ? OW_WORD : stride,
        .a_advance = shape.a_is_transposed ? stride : OW_WORD,
        .b = (const char *)(ow_floats_row(p->b, first) + tiles->column),
        .b_advance = p->b.stride * OW_WORD,
    };
    cursor.a = (const char *)p->a.data + row * cursor.a_stride + first * cursor.a_advance;
    vf acc[MR][TILE_VECTORS];
    load_accumulators(acc, shape.rows, shape.vectors, p->start ? p->start + corner : NULL,
                      p->sums.stride);
    if (p->factors) {
        OW_UNROLL
        for (int i = 0; i < shape.rows * shape.vectors; i++)
            acc[i / shape.vectors][i % shape.vectors] *= p->factors[row + i / shape.vectors];
    }
    const int words_per_issue = OW_SMALL_MACS_PER_ISSUE / (MR * shape.vectors * VF_LANES);
    for (; first < end; first += words_per_issue) {
        ow_prefetch_queue_issue(tiles->queue);
        rank1_updates(acc, shape.rows, shape.vectors, &cursor,
                      ow_min(end - first, words_per_issue));
    }
    store_accumulators(acc, shape.rows, shape.vectors, p->sums.data + corner, p->sums.stride);
}

OW_INLINE void multiply_column(tile_shape shape, const tile_column *tiles) {
    const ow_small_product *p = tiles->product;
    const uint32_t block = (uint32_t)p->block; /* a 32-bit division is quicker */
    for (uint32_t row = (uint32_t)tiles->row; row < tiles->end; row += (uint32_t)shape.rows) {
        int64_t first = 0, end = p->depth;
        if (p->triangle == OW_UPPER_A)
            first = row - row % block;
        else if (p->triangle == OW_LOWER_A)
            end = ow_min(end, (row + (uint32_t)shape.rows + block - 1) / block * block);
        multiply_tile(shape, tiles, row, first, end);
    }
}

OW_INLINE void column_with_shape(const tile_column *tiles, int rows, int vectors) {
    if (tiles->product->a_is_transposed)
        multiply_column((tile_shape){rows, vectors, true}, tiles);
    else
        multiply_column((tile_shape){rows, vectors, false}, tiles);
}

OW_INLINE void column_with_rows(const tile_column *tiles, int rows) {
    if (tiles->columns > (TILE_VECTORS - 1) * VF_LANES)
        column_with_shape(tiles, rows, TILE_VECTORS);
    else if (tiles->columns <= VF_LANES || TILE_VECTORS == 2)
        column_with_shape(tiles, rows, 1);
    else if (tiles->columns <= 2 * VF_LANES)
        column_with_shape(tiles, rows, 2);
    else
        column_with_shape(tiles, rows, TILE_VECTORS - 1);
}

static __attribute__((noinline)) void multiply_tiles(const tile_column *tiles, int rows) {
    switch (rows) {
    case 1: column_with_rows(tiles, 1); break;
    case 2: column_with_rows(tiles, 2); break;
    case 3: column_with_rows(tiles, 3); break;
    case 4: column_with_rows(tiles, 4); break;
    case 5: column_with_rows(tiles, 5); break;
    default: column_with_rows(tiles, 6); break;
    }
}

/* Starts at the diagonal, and each tile goes only as far right as that. */
static void multiply_lower_sums(tile_column tiles) {
    const ow_small_product *p = tiles.product;
    tiles.end = tiles.column - tiles.column % p->block;
    const row_split split = split_rows(ow_max(p->rows - tiles.end, 1), MR);
    for (int t = 0; tiles.end < p->rows; t++) {
        tiles.row = tiles.end;
        tiles.end += height_of(split, t);
        tiles.columns = ow_min(p->columns, ow_round_up(tiles.end, p->block)) - tiles.column;
        multiply_tiles(&tiles, height_of(split, t));
    }
}

static void multiply(const ow_small_product *p, ow_prefetch_queue *queue) {
    if (p->rows == 0)
        return;
    const row_split split = split_rows(p->rows, MR);
    const int64_t middle = split.taller * (split.height + 1);
    for (int64_t column = 0, left = p->columns; left > 0; column += NR, left -= NR) {
        if (p->triangle == OW_LOWER_SUMS) {
            multiply_lower_sums((tile_column){p, queue, .column = column});
            continue;
        }
        if (split.taller)
            multiply_tiles(&(tile_column){p, queue, 0, middle, column, left}, split.height + 1);
        multiply_tiles(&(tile_column){p, queue, middle, p->rows, column, left}, split.height);
    }
}

const ow_small_multiplier OW_SIMD_NAME(ow_float_small) = {multiply};
