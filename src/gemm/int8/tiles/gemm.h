/* The micro-kernels on packed panels. See body.h. */
#ifndef OW_GEMM_INT8_TILES_GEMM_H
#define OW_GEMM_INT8_TILES_GEMM_H

#include "gemm/int8/tiles/prepare.h"

/* One group of 4 k: a rank-4 update of the tile. */
OW_INLINE void multiply_groups(vi acc[][TILE_VECTORS], int rows, int vectors, const char *a,
                               int64_t a_stride, const char *b) {
    OW_UNROLL
    for (int part = 0; part < PARTS; part++) {
        vi weights[TILE_VECTORS];
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = weights_of(vi_load(b + v * VECTOR_BYTES), part);
        OW_UNROLL
        for (int r = 0; r < rows; r++) {
            const vi group = load_group(a + r * a_stride + part * VECTOR_BYTES);
            OW_UNROLL
            for (int v = 0; v < vectors; v++)
                acc[r][v] = multiply_group(acc[r][v], weights[v], group);
        }
    }
}

/* A tier with a matrix instruction defines OW_I8_HAS_MMLA and this. It returns how many k it has
 * added, and moves the cursor past them. */
#ifndef OW_I8_HAS_MMLA
OW_INLINE int64_t add_mmla(vi acc[][TILE_VECTORS], int rows, int vectors, panel_cursor *cursor,
                           int64_t depth) {
    (void)acc, (void)rows, (void)vectors, (void)cursor, (void)depth;
    return 0;
}
#endif

/* The loop over k. `depth` is whole vectors of A unless it ends the row. The pointers are hidden
 * from gcc, or it derives one from them for each row and part, and runs out of registers. */
OW_INLINE void add_panel(vi acc[][TILE_VECTORS], int rows, int vectors, panel_cursor *cursor,
                         int64_t depth) {
    if (GROUP_BYTES <= (int)OW_CACHE_LINE)
        cursor->prefetch.gap = 0; /* as it is anyway, but now the loop need not ask */
    depth -= add_mmla(acc, rows, vectors, cursor, depth);
    const int64_t adjacent = PARTS == 1 ? depth : VECTOR_BYTES; /* k that are contiguous in A */
    for (; depth > 0; depth -= adjacent, cursor->a += (PARTS - 1) * VECTOR_BYTES) {
        const char *end = cursor->a + ow_min(adjacent, depth);
        do {
            ow_i8_prefetch_issue(&cursor->prefetch);
            multiply_groups(acc, rows, vectors, cursor->a, cursor->a_stride, cursor->b);
            cursor->a = ow_stride_on(cursor->a, OW_I8_GROUP);
            cursor->b = ow_stride_on(cursor->b, GROUP_BYTES);
        } while (cursor->a < end);
    }
    pin(acc, rows, vectors);
}

/* ---- GEMM: mr rows times one panel ---- */

OW_INLINE void gemm_tile(const ow_i8_tile *tile, int rows, int vectors) {
    vi acc[MR][TILE_VECTORS];
    load_accumulators(acc, tile, rows, vectors);
    panel_cursor cursor = {tile->a, tile->b, tile->a_stride, tile->prefetch};
    add_panel(acc, rows, vectors, &cursor, tile->depth);
    finish_tile(acc, tile, rows, vectors);
}

OW_INLINE void scaled_gemm_tile(const ow_i8_tile *tile, int rows, int vectors) {
    panel_cursor cursor = {tile->a, tile->b, tile->a_stride, tile->prefetch};
    const char *blocks = tile->a + tile->scales_offset;
    int32_t *totals = tile->partial;
    if (tile->is_first)
        clear_totals(totals, rows);
    for (int64_t left = tile->depth; left > 0; left -= tile->scale_block) {
        const int64_t depth = ow_min(tile->scale_block, left);
        OW_ASSUME(depth > 0);
        vi acc[MR][TILE_VECTORS];
        begin_scale_block(acc, blocks, cursor.a_stride, rows, vectors);
        add_panel(acc, rows, vectors, &cursor, depth);
        end_scale_block(acc, totals, blocks, cursor.a_stride, rows, vectors);
        blocks = ow_stride_on(blocks, sizeof(ow_i8_block_scale));
    }
}

#include "gemm/int8/tiles/shapes.h"

/* ---- GEMV: one row times several panels ---- */

/* Over k in [first, end). With fewer panels than OW_I8_GEMV_PANELS, the last one is repeated. */
OW_INLINE void add_panels(vi acc[][TILE_VECTORS], const ow_i8_tile *tile, int64_t first,
                          int64_t end) {
    const char *panel[OW_I8_GEMV_PANELS];
    OW_UNROLL
    for (int p = 0; p < OW_I8_GEMV_PANELS; p++)
        panel[p] = tile->b + ow_min(p, tile->columns / NR - 1) * tile->b_stride;
    for (int64_t k = first; k < end; k += OW_I8_GROUP) {
        OW_UNROLL
        for (int p = 0; p < OW_I8_GEMV_PANELS; p++) {
            const char *b = panel[p] + k * NR;
            ow_prefetch((uintptr_t)b + OW_STREAM_LEAD);
            multiply_groups(acc + p, 1, TILE_VECTORS, tile->a + row_offset(k, 0), 0, b);
        }
    }
}

static void gemv_panels(const ow_i8_tile *tile) {
    vi acc[OW_I8_GEMV_PANELS][TILE_VECTORS];
    OW_UNROLL
    for (int p = 0; p < OW_I8_GEMV_PANELS; p++)
        load_accumulators(acc + p, tile, 1, TILE_VECTORS);
    add_panels(acc, tile, 0, tile->depth);
    spill_accumulators(acc, tile->partial, OW_I8_GEMV_PANELS, TILE_VECTORS);
}

/* The panels take the place of a tile's rows, and all have the scales of the one row of A. */
static void scaled_gemv_panels(const ow_i8_tile *given) {
    const ow_i8_tile tile = *given;
    const char *blocks = tile.a + tile.scales_offset;
    clear_totals(tile.partial, OW_I8_GEMV_PANELS);
    for (int64_t k = 0; k < tile.depth;
         k += tile.scale_block, blocks += sizeof(ow_i8_block_scale)) {
        vi acc[OW_I8_GEMV_PANELS][TILE_VECTORS];
        begin_scale_block(acc, blocks, 0, OW_I8_GEMV_PANELS, TILE_VECTORS);
        add_panels(acc, &tile, k, ow_min(k + tile.scale_block, tile.depth));
        end_scale_block(acc, tile.partial, blocks, 0, OW_I8_GEMV_PANELS, TILE_VECTORS);
    }
}

/* ---- GEMV: a few rows times one panel, whose depth is split into streams ---- */

OW_INLINE void gemv_split_k_tile(const ow_i8_tile *tile, int rows) {
    vi acc[MR][TILE_VECTORS];
    load_accumulators(acc, tile, rows, TILE_VECTORS);
    const char *a = tile->a, *b = tile->b;
    const int64_t a_stride = tile->a_stride, depth = tile->depth,
                  split_depth = depth / OW_I8_K_SPLITS;
    for (int64_t first = 0; first < split_depth; first += OW_I8_GROUP) {
        /* Near its end, a stream prefetches the same split of the next panel. */
        const bool is_ending = (split_depth - first) * NR <= OW_STREAM_LEAD;
        const int64_t lead = OW_STREAM_LEAD + is_ending * (tile->b_stride - split_depth * NR);
        for (int64_t k = first; k < depth; k += split_depth) {
            OW_UNROLL
            for (int line = 0; line < GROUP_BYTES; line += OW_CACHE_LINE)
                ow_prefetch_near((uintptr_t)b + (uintptr_t)(k * NR + lead + line));
            multiply_groups(acc, rows, TILE_VECTORS, a + row_offset(k, 0), a_stride, b + k * NR);
        }
    }
    pin(acc, rows, TILE_VECTORS);
    spill_accumulators(acc, tile->partial, rows, TILE_VECTORS);
}

static void gemv_split_k(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: gemv_split_k_tile(tile, 1); break;
    case 2: gemv_split_k_tile(tile, 2); break;
    case 3: gemv_split_k_tile(tile, 3); break;
    case 4: gemv_split_k_tile(tile, 4); break;
    case 5: gemv_split_k_tile(tile, (int)ow_min(5, MR)); break;
    default: gemv_split_k_tile(tile, MR); break;
    }
}

#endif
