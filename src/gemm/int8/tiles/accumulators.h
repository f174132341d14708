/* The prologue and the epilogue of every tier's GEMM micro-kernel. They are inlined with constant
 * `rows` and `vectors`, so the accumulators never leave their registers. The including file defines
 * TILE_VECTORS, which is nr in vectors. */
#ifndef OW_GEMM_INT8_TILES_ACCUMULATORS_H
#define OW_GEMM_INT8_TILES_ACCUMULATORS_H

#include "gemm/int8/tile.h"
#include "simd/simd.h"

enum { NR = TILE_VECTORS * VF_LANES, GROUP_BYTES = NR * OW_I8_GROUP };

/* Where a micro-kernel is in k. */
typedef struct panel_cursor {
    const char *a, *b;
    int64_t a_stride;
    ow_i8_prefetch prefetch;
} panel_cursor;

OW_INLINE void load_accumulators(vi acc[][TILE_VECTORS], const ow_i8_tile *tile, int rows,
                                 int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            acc[r][v] = tile->is_first ? vi_splat(tile->row[r].compensation)
                                       : vi_load(tile->partial + r * NR + v * VF_LANES);
    }
}

/* Emits no instruction, but separates the loop over k from the code after it. Without it, gcc
 * copies accumulators between registers inside the loop. */
OW_INLINE void pin(vi acc[][TILE_VECTORS], int rows, int vectors) {
#ifdef __AVX2__
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        __asm__ volatile("" : "+v"(acc[i / vectors][i % vectors]));
#else
    (void)acc, (void)rows, (void)vectors;
#endif
}

/* value * channel scale * token scale + bias, each operation rounded to f32, for vector v of a row.
 */
OW_INLINE void store_vector(const ow_i8_tile *tile, char *out, int v, vf value, vf token_scale,
                            opw_dtype dtype, int lanes) {
    const vf scale = vf_load(tile->scale + v * VF_LANES, OPW_FLOAT32);
    const vf bias = vf_load(tile->bias + v * VF_LANES, OPW_FLOAT32);
    value = value * scale * token_scale + bias;
    if (dtype == OPW_FLOAT32)
        value = vf_unify_nan(value);
    vf_store_upto(out + v * VF_LANES * ow_dtype_size(dtype), dtype, value, lanes);
}

OW_INLINE void store_scaled(vi acc[][TILE_VECTORS], const ow_i8_tile *given, int rows, int vectors,
                            opw_dtype dtype) {
    const ow_i8_tile tile = *given; /* a copy, which the stores below cannot alias */
    const int last_lanes = tile.columns - (vectors - 1) * VF_LANES;
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        char *out = tile.row[r].out + tile.out_offset;
        const vf token_scale = vf_splat(tile.row[r].scale);
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            store_vector(&tile, out, v, vi_to_float(acc[r][v]), token_scale, dtype,
                         v + 1 < vectors ? VF_LANES : last_lanes);
    }
}

OW_INLINE void spill_accumulators(vi acc[][TILE_VECTORS], int32_t *partial, int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            vi_store(partial + r * NR + v * VF_LANES, acc[r][v]);
    }
}

OW_INLINE void finish_tile(vi acc[][TILE_VECTORS], const ow_i8_tile *tile, int rows, int vectors) {
    if (!tile->is_last)
        spill_accumulators(acc, tile->partial, rows, vectors);
    else if (tile->out_dtype == OPW_BFLOAT16)
        store_scaled(acc, tile, rows, vectors, OPW_BFLOAT16);
    else if (tile->out_dtype == OPW_FLOAT16)
        store_scaled(acc, tile, rows, vectors, OPW_FLOAT16);
    else
        store_scaled(acc, tile, rows, vectors, OPW_FLOAT32);
}

/* ---- With scale blocks. The accumulators fill the registers, so the totals stay in L1. ---- */

/* `blocks` is the top row's entry, and rows are `stride` apart. */
OW_INLINE ow_i8_block_scale block_of_row(const char *blocks, int64_t stride, int r) {
    return *(const ow_i8_block_scale *)(blocks + r * stride);
}

OW_INLINE void clear_totals(int32_t *totals, int rows) {
    OW_UNROLL
    for (int i = 0; i < rows * TILE_VECTORS; i++)
        vi_store(totals + i * VF_LANES, vi_splat(0));
}

OW_INLINE void begin_scale_block(vi acc[][TILE_VECTORS], const char *blocks, int64_t stride,
                                 int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vi compensation = vi_splat(block_of_row(blocks, stride, r).compensation);
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            acc[r][v] = compensation;
    }
}

OW_INLINE void end_scale_block(vi acc[][TILE_VECTORS], int32_t *totals, const char *blocks,
                               int64_t stride, int rows, int vectors) {
    totals =
        (int32_t *)ow_stride_on((char *)totals, 0); /* hidden, or gcc copies them to the stack */
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf scale = vf_splat(block_of_row(blocks, stride, r).scale);
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            int32_t *total = totals + r * NR + v * VF_LANES;
            vi_store(total, (vi)vf_fused(vi_to_float(acc[r][v]), scale, (vf)vi_load(total)));
        }
    }
}

OW_INLINE void store_totals_as(const ow_i8_tile *given, opw_dtype dtype) {
    const ow_i8_tile tile = *given; /* a copy, which the stores below cannot alias */
    for (int r = 0; r < tile.rows; r++) {
        char *out = tile.row[r].out + tile.out_offset;
        const vf token_scale = vf_splat(tile.row[r].scale);
        OW_UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            if (v * VF_LANES < tile.columns)
                store_vector(&tile, out, v, (vf)vi_load(tile.partial + r * NR + v * VF_LANES),
                             token_scale, dtype, tile.columns - v * VF_LANES);
    }
}

static void store_totals(const ow_i8_tile *tile) {
    if (tile->out_dtype == OPW_BFLOAT16)
        store_totals_as(tile, OPW_BFLOAT16);
    else if (tile->out_dtype == OPW_FLOAT16)
        store_totals_as(tile, OPW_FLOAT16);
    else
        store_totals_as(tile, OPW_FLOAT32);
}

#endif
