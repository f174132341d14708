/* The entry points: loading a block of A, and multiplying it by a block of B. */
#include "gemm/int8/kernels.h"
#include "gemm/split.h"

/* Weaves the rows into `woven` where that is given and suits them, or else prepares each in place.
 */
static void prepare_tile(const ow_i8_tiling *tiling, const ow_i8_raw_tile *rows, char *woven) {
    const ow_i8_tier *tier = tiling->tier;
    const int64_t k = rows->depth, padded = ow_round_up(k, OW_I8_ROW_PADDING);
    for (int r = 0; r < rows->count; r++) {
        memset(rows->a + r * rows->a_stride + k, 0, (size_t)(padded - k));
        rows->row[r].compensation = 0;
        rows->row[r].woven = NULL;
    }
    if (woven && tier->weaver->weave(woven, rows)) {
        rows->row[0].woven = woven;
        return;
    }
    for (int r = 0; r < rows->count; r++) {
        char *row = rows->a + r * rows->a_stride;
        if (rows->scale_block)
            tier->prepare_blocks(row, padded, rows->scale_block, ow_i8_blocks_of(tiling, row));
        else
            rows->row[r].compensation = tier->prepare_row(row, padded);
    }
}

void ow_i8_load_block(const ow_i8_gemm *gemm, char *scratch, int64_t first, int64_t rows) {
    OW_ASSUME(scratch);
    const ow_i8_tiling *tiling = gemm->tiling;
    const ow_i8_scratch block = ow_i8_lay_out(&(ow_arena){scratch, 0}, tiling);
    gemm->load_rows(gemm->source, tiling, first, rows, block.a, block.rows);

    const row_split split = split_rows(rows, tiling->tier->mr);
    const bool weaves = ow_i8_weaves(tiling, rows);
    ow_i8_raw_tile tile = {.a = block.a,
                           .a_stride = tiling->a_stride,
                           .scales_offset = tiling->scales_offset,
                           .row = block.rows,
                           .depth = tiling->problem.k,
                           .scale_block = tiling->problem.scale_block};
    for (int t = 0; t < split.count; t++) {
        tile.count = height_of(split, t);
        prepare_tile(tiling, &tile, weaves ? block.woven + t * tiling->woven_stride : NULL);
        tile.a += tile.count * tile.a_stride;
        tile.row += tile.count;
    }
    ow_arena_release(scratch, tiling->scratch_bytes);
}

/* The epilogue would otherwise wait for memory at each panel. */
static void prefetch_channels(const ow_view *channels, int64_t column, int64_t columns) {
    if (channels && ow_view_rows_are_dense(channels))
        ow_prefetch_span((uintptr_t)(channels->data + column * channels->stride[0]),
                         columns * channels->stride[0] + OW_CACHE_LINE - 1);
}

void ow_i8_block(const ow_i8_gemm *gemm, char *scratch, int64_t rows, int64_t column,
                 int64_t columns) {
    const ow_i8_tiling *tiling = gemm->tiling;
    const ow_i8_task task = {gemm, ow_i8_lay_out(&(ow_arena){scratch, 0}, tiling), rows, column,
                             columns};
    prefetch_channels(gemm->scale, column, columns);
    prefetch_channels(gemm->bias, column, columns);
    tiling->kernel->multiply(&task);
    ow_arena_release(scratch, tiling->scratch_bytes);
}
