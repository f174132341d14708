/* The micro-kernels `gemm` and `scaled_gemm`, with a copy of their loops for each shape of tile.
 * The including file defines those loops, as gemm_tile and scaled_gemm_tile. */
#ifndef OW_GEMM_INT8_TILES_SHAPES_H
#define OW_GEMM_INT8_TILES_SHAPES_H

OW_INLINE void gemm_with_shape(const ow_i8_tile *tile, bool is_scaled, int rows, int vectors) {
    if (is_scaled)
        scaled_gemm_tile(tile, rows, vectors);
    else
        gemm_tile(tile, rows, vectors);
}

OW_INLINE void gemm_with_rows(const ow_i8_tile *tile, bool is_scaled, int rows) {
    if (tile->columns > (TILE_VECTORS - 1) * VF_LANES)
        gemm_with_shape(tile, is_scaled, rows, TILE_VECTORS);
    else if (tile->columns <= VF_LANES || TILE_VECTORS == 2)
        gemm_with_shape(tile, is_scaled, rows, 1);
    else if (tile->columns <= 2 * VF_LANES)
        gemm_with_shape(tile, is_scaled, rows, 2);
    else
        gemm_with_shape(tile, is_scaled, rows, TILE_VECTORS - 1);
}

OW_INLINE void gemm_with_scaling(const ow_i8_tile *tile, bool is_scaled) {
    switch (tile->rows) {
    case 1: gemm_with_rows(tile, is_scaled, 1); break;
    case 2: gemm_with_rows(tile, is_scaled, 2); break;
    case 3: gemm_with_rows(tile, is_scaled, 3); break;
    case 4: gemm_with_rows(tile, is_scaled, 4); break;
    case 5: gemm_with_rows(tile, is_scaled, (int)ow_min(5, MR)); break;
    default: gemm_with_rows(tile, is_scaled, MR); break;
    }
}

static void gemm(const ow_i8_tile *tile) {
    gemm_with_scaling(tile, false);
}

static void scaled_gemm(const ow_i8_tile *tile) {
    gemm_with_scaling(tile, true);
    if (tile->is_last)
        store_totals(tile);
}

#endif
