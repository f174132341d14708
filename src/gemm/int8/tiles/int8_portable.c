/* int8 micro-kernels for any CPU. The products are taken in f32, where every vector unit has a
 * full-width multiply: 512 of them, each below 2^15, sum exactly. */

enum { MR = 2, TILE_VECTORS = 4, EXACT_DEPTH = 512 };

#include "gemm/int8/tiles/accumulators.h"

/* Widens to f32 in place, so from the end. Returns the compensation for these k. */
static int32_t widen(char *row, int64_t first, int64_t end) {
    int32_t sum = 0;
    for (int64_t k = end - 1; k >= first; k--) {
        const int8_t value = (int8_t)row[k];
        sum += value;
        ((float *)row)[k] = value;
    }
    return -128 * sum;
}

static int32_t prepare_row(char *row, int64_t padded_depth) {
    return widen(row, 0, padded_depth);
}

static void prepare_blocks(char *row, int64_t padded_depth, int64_t scale_block,
                           ow_i8_block_scale *blocks) {
    for (int64_t i = ow_ceil_div(padded_depth, scale_block) - 1; i >= 0; i--)
        blocks[i].compensation =
            widen(row, i * scale_block, ow_min((i + 1) * scale_block, padded_depth));
}

OW_INLINE void add_products(vi acc[][TILE_VECTORS], const ow_i8_tile *tile, int rows, int64_t first,
                            int64_t end) {
    vf exact[MR][TILE_VECTORS] = {{{0}}};
    for (int64_t k = first; k < end; k += OW_I8_GROUP) {
        OW_UNROLL
        for (int i = 0; i < OW_I8_GROUP; i++) {
            OW_UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                const vu groups =
                    (vu)vi_load(tile->b + k * NR + v * sizeof(vi)) ^ OW_I8_TO_UNSIGNED;
                const vf weights = vi_to_float((vi)(groups >> 8 * i & 0xff));
                OW_UNROLL
                for (int r = 0; r < rows; r++)
                    exact[r][v] += weights * ((const float *)(tile->a + r * tile->a_stride))[k + i];
            }
        }
    }
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < TILE_VECTORS; v++)
            acc[r][v] = (vi)((vu)acc[r][v] + (vu) __builtin_convertvector(exact[r][v], vi));
}

OW_INLINE void gemm_tile(const ow_i8_tile *tile, int rows) {
    vi acc[MR][TILE_VECTORS];
    load_accumulators(acc, tile, rows, TILE_VECTORS);
    for (int64_t k = 0; k < tile->depth; k += EXACT_DEPTH)
        add_products(acc, tile, rows, k, ow_min(k + EXACT_DEPTH, tile->depth));
    switch (ow_ceil_div(tile->columns, VF_LANES)) {
    case 1: finish_tile(acc, tile, rows, 1); break;
    case 2: finish_tile(acc, tile, rows, 2); break;
    case 3: finish_tile(acc, tile, rows, 3); break;
    default: finish_tile(acc, tile, rows, 4); break;
    }
}

static void gemm(const ow_i8_tile *tile) {
    if (tile->rows == 1)
        gemm_tile(tile, 1);
    else
        gemm_tile(tile, 2);
}

OW_INLINE void scaled_gemm_tile(const ow_i8_tile *tile, int rows) {
    const char *blocks = tile->a + tile->scales_offset;
    if (tile->is_first)
        clear_totals(tile->partial, rows);
    for (int64_t k = 0; k < tile->depth;
         k += tile->scale_block, blocks += sizeof(ow_i8_block_scale)) {
        vi acc[MR][TILE_VECTORS];
        begin_scale_block(acc, blocks, tile->a_stride, rows, TILE_VECTORS);
        add_products(acc, tile, rows, k, ow_min(k + tile->scale_block, tile->depth));
        end_scale_block(acc, tile->partial, blocks, tile->a_stride, rows, TILE_VECTORS);
    }
}

static void scaled_gemm(const ow_i8_tile *tile) {
    if (tile->rows == 1)
        scaled_gemm_tile(tile, 1);
    else
        scaled_gemm_tile(tile, 2);
    if (tile->is_last)
        store_totals(tile);
}

const ow_i8_tier ow_i8_portable = {
    .isa = OW_ISA_PORTABLE,
    .nr = NR,
    .mr = MR,
    .a_size = sizeof(float),
    .macs_per_cycle = 4,
    .prepare_row = prepare_row,
    .prepare_blocks = prepare_blocks,
    .pack_row_major = ow_i8_pack_row_major,
    .pack_column_major = ow_i8_pack_column_major,
    .per_token.gemm = gemm,
    .per_block.gemm = scaled_gemm,
};
