/* int8 tiles for any CPU. The products are taken in f32, where every vector unit has a full-width
 * multiply: 512 of them, each below 2^15, sum exactly. */

enum { TILE_ROWS = 2, TILE_VECTORS = 4, EXACT_DEPTH = 512 };

#include "gemm/int8_sums.h"

static int32_t prepare_row(char *row, int64_t padded_depth) {
    int32_t sum = 0;
    for (int64_t k = padded_depth - 1; k >= 0; k--) {
        const int8_t value = (int8_t)row[k];
        sum += value;
        ((float *)row)[k] = value;
    }
    return -OW_I8_OFFSET * sum;
}

OW_INLINE void add_products(vi sum[][TILE_VECTORS], const ow_i8_tile *tile, int rows, int vectors,
                            int64_t first, int64_t end) {
    vf exact[TILE_ROWS][TILE_VECTORS] = {{{0}}};
    for (int64_t k = first; k < end; k += OW_I8_GROUP) {
        OW_UNROLL
        for (int i = 0; i < OW_I8_GROUP; i++) {
            OW_UNROLL
            for (int v = 0; v < vectors; v++) {
                const vu groups = (vu)vi_load(tile->b + k * PANEL_WIDTH + v * sizeof(vi));
                const vf weights = vi_to_float((vi)(groups >> 8 * i & 0xff));
                OW_UNROLL
                for (int r = 0; r < rows; r++)
                    exact[r][v] += weights * ((const float *)(tile->a + r * tile->a_stride))[k + i];
            }
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++)
            sum[r][v] = (vi)((vu)sum[r][v] + (vu) __builtin_convertvector(exact[r][v], vi));
}

static void panel_tile(const ow_i8_tile *tile) {
    const int vectors = (int)ow_ceil_div(tile->columns, VF_LANES);
    vi sum[TILE_ROWS][TILE_VECTORS] = {{{0}}};
    begin_sums(sum, tile, tile->rows == 1 ? 1 : TILE_ROWS, (int)ow_min(vectors, TILE_VECTORS));
    for (int64_t k = 0; k < tile->depth; k += EXACT_DEPTH) {
        const int64_t end = ow_min(k + EXACT_DEPTH, tile->depth);
        if (tile->rows == 1)
            add_products(sum, tile, 1, TILE_VECTORS, k, end);
        else
            add_products(sum, tile, TILE_ROWS, TILE_VECTORS, k, end);
    }
    end_sums(sum, tile, tile->rows == 1 ? 1 : TILE_ROWS, (int)ow_min(vectors, TILE_VECTORS));
}

const ow_i8_tier ow_i8_portable = {
    .isa = OW_ISA_PORTABLE,
    .panel_width = PANEL_WIDTH,
    .tile_rows = TILE_ROWS,
    .a_size = sizeof(float),
    .macs_per_cycle = 4,
    .prepare_row = prepare_row,
    .pack_row_major = ow_i8_pack_row_major,
    .pack_column_major = ow_i8_pack_column_major,
    .panel_tile = panel_tile,
};
