/* The two ends of every tier's panel tile: where its sums come from and where they go.
 * Inlined with constant `rows` and `vectors`, so the sums never leave their registers.
 * The including file defines TILE_VECTORS, the vectors in a panel's width. */
#ifndef OW_GEMM_INT8_SUMS_H
#define OW_GEMM_INT8_SUMS_H

#include "gemm/int8_tile.h"
#include "simd/simd.h"

enum { PANEL_WIDTH = TILE_VECTORS * VF_LANES, GROUP_BYTES = PANEL_WIDTH * OW_I8_GROUP };

OW_INLINE void begin_sums(vi sum[][TILE_VECTORS], const ow_i8_tile *tile, int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = tile->is_first ? vi_splat(tile->row[r].start)
                                       : vi_load(tile->partial + r * PANEL_WIDTH + v * VF_LANES);
    }
}

/* float(sum) * channel scale * token scale + bias, each step rounded to f32. */
OW_INLINE void store_scaled(vi sum[][TILE_VECTORS], const ow_i8_tile *given, int rows, int vectors,
                            opw_dtype dtype) {
    const ow_i8_tile tile = *given; /* which the stores below cannot change */
    const int last_lanes = tile.columns - (vectors - 1) * VF_LANES;
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        char *out = tile.row[r].out + tile.out_offset;
        const vf token_scale = vf_splat(tile.row[r].scale);
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const vf scale = vf_load(tile.scale + v * VF_LANES, OPW_FLOAT32);
            const vf bias = vf_load(tile.bias + v * VF_LANES, OPW_FLOAT32);
            vf value = vi_to_float(sum[r][v]) * scale * token_scale + bias;
            if (dtype == OPW_FLOAT32)
                value = vf_unify_nan(value);
            char *to = out + v * VF_LANES * ow_dtype_size(dtype);
            if (v + 1 < vectors || last_lanes == VF_LANES)
                vf_store(to, dtype, value);
            else
                vf_store_part(to, dtype, value, last_lanes);
        }
    }
}

OW_INLINE void park_sums(vi sum[][TILE_VECTORS], int32_t *partial, int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            vi_store(partial + r * PANEL_WIDTH + v * VF_LANES, sum[r][v]);
    }
}

OW_INLINE void end_sums(vi sum[][TILE_VECTORS], const ow_i8_tile *tile, int rows, int vectors) {
    if (!tile->is_last)
        park_sums(sum, tile->partial, rows, vectors);
    else if (tile->out_dtype == OPW_BFLOAT16)
        store_scaled(sum, tile, rows, vectors, OPW_BFLOAT16);
    else if (tile->out_dtype == OPW_FLOAT16)
        store_scaled(sum, tile, rows, vectors, OPW_FLOAT16);
    else
        store_scaled(sum, tile, rows, vectors, OPW_FLOAT32);
}

#endif
