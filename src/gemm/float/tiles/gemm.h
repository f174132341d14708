/* The GEMM micro-kernel: mr rows times one panel. See body.h. */
#ifndef OW_GEMM_FLOAT_TILES_GEMM_H
#define OW_GEMM_FLOAT_TILES_GEMM_H

#include "gemm/float/tile.h"
#include "gemm/float/tiles/rank1.h"

/* Cache line `line` of each of its rows of A, and its row `line` of sums. */
OW_INLINE void prefetch_next_tile(const ow_float_tile *tile, int64_t line) {
    const ow_float_prefetch *prefetch = tile->prefetch;
    OW_UNROLL
    for (int r = 0; r < MR; r++)
        ow_prefetch((uintptr_t)prefetch->a +
                    (uintptr_t)(r * tile->a_stride + line * OW_CACHE_LINE));
    if (line < MR) {
        OW_UNROLL
        for (size_t offset = 0; offset < sizeof(vf[TILE_VECTORS]); offset += OW_CACHE_LINE)
            ow_prefetch((uintptr_t)prefetch->sums +
                        (uintptr_t)(line * tile->sums_stride * OW_WORD) + offset);
    }
}

OW_INLINE void gemm_tile(const ow_float_tile *tile, int rows, int vectors) {
    tile_cursor cursor = {tile->a, tile->b, tile->a_stride, OW_WORD, tile->b_stride};
    vf acc[MR][TILE_VECTORS];
    load_accumulators(acc, rows, vectors, tile->accumulates ? tile->sums : NULL, tile->sums_stride);
    for (int64_t done = 0; done < tile->words; done += OW_LINE_WORDS) {
        if (tile->prefetch->a)
            prefetch_next_tile(tile, done / OW_LINE_WORDS);
        ow_prefetch_cursor_issue(&tile->prefetch->b, tile->prefetch->b.lines);
        rank1_updates(acc, rows, vectors, &cursor, ow_min(tile->words - done, OW_LINE_WORDS));
    }
    store_accumulators(acc, rows, vectors, tile->sums, tile->sums_stride);
}

OW_INLINE void gemm_with_rows(const ow_float_tile *tile, int rows) {
    if (tile->columns > (TILE_VECTORS - 1) * VF_LANES)
        gemm_tile(tile, rows, TILE_VECTORS);
    else if (tile->columns <= VF_LANES || TILE_VECTORS == 2)
        gemm_tile(tile, rows, 1);
    else if (tile->columns <= 2 * VF_LANES)
        gemm_tile(tile, rows, 2);
    else
        gemm_tile(tile, rows, TILE_VECTORS - 1);
}

static void gemm(const ow_float_tile *tile) {
    switch (tile->rows) {
    case 1: gemm_with_rows(tile, 1); break;
    case 2: gemm_with_rows(tile, 2); break;
    case 3: gemm_with_rows(tile, 3); break;
    case 4: gemm_with_rows(tile, 4); break;
    case 5: gemm_with_rows(tile, 5); break;
    default: gemm_with_rows(tile, 6); break;
    }
}

#endif
