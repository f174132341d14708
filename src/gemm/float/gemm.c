/* The macro-kernel that packs B: the loops over nr and mr. */
#include "gemm/float/kernels.h"
#include "gemm/split.h"

/* The part of B that this worker will most likely need after the `width` columns at `column`: the
 * next columns of the block, or its next slice, or the start of the next task. */
static ow_prefetch_cursor next_b(const ow_float_slice *slice, int64_t column, int64_t width,
                                 int64_t issues) {
    const ow_float_tiling *tiling = slice->gemm->tiling;
    int64_t k = slice->k;
    column += width;
    if (column >= slice->block.column + slice->block.columns) {
        k = k + slice->depth < slice->k_end ? k + slice->depth : 0;
        column = k ? slice->block.column : column;
    }
    if (column >= tiling->n)
        return (ow_prefetch_cursor){0};
    const int64_t count = ow_min(width, tiling->n - column);
    const int64_t depth = ow_min(tiling->kc, slice->k_end - k);
    const ow_block b = ow_float_fetch_block(&slice->gemm->b, column, count, k, depth, NULL);
    return ow_prefetch_cursor_over(b, count, depth, issues);
}

/* One panel, from the top of the block down. */
static void multiply_tiles(ow_float_slice *slice, ow_float_tile tile, row_split split) {
    const ow_float_tiling *tiling = slice->gemm->tiling;
    for (int t = 0; t < split.count; t++) {
        tile.a += tile.rows * tile.a_stride;
        tile.sums += tile.rows * tile.sums_stride;
        tile.rows = height_of(split, t);
        if (tiling->prefetches_next_tile) {
            const bool is_last = t + 1 == split.count;
            slice->prefetch.a = is_last ? slice->a : tile.a + tile.rows * tile.a_stride;
            slice->prefetch.sums = is_last ? tile.sums : tile.sums + tile.rows * tile.sums_stride;
        }
        tiling->tier->gemm(&tile);
    }
}

void ow_float_gemm_panels(ow_float_slice *slice, const ow_block *b, int64_t offset, int columns) {
    const ow_float_tiling *tiling = slice->gemm->tiling;
    const ow_float_tier *tier = tiling->tier;
    char *panel = slice->scratch.panel;
    ow_float_tile tile = {
        .words = ow_ceil_div(slice->depth, tier->word_depth),
        .a = slice->a,
        .a_stride = slice->a_stride,
        .b_stride = tiling->fetch_width * OW_WORD,
        .sums_stride = tiling->sums_stride,
        .accumulates = slice->k > 0,
        .prefetch = &slice->prefetch,
    };
    tiling->packer->pack(panel, tile.b_stride, false, tier->word_depth, *b, columns, slice->depth);
    const row_split split = split_rows(slice->block.rows, tier->mr);
    /* A row-major B is prefetched across the whole block, which gives memory long spans. */
    const int64_t width = tiling->is_b_row_major ? slice->block.columns : tiling->fetch_width;
    const int64_t tiles = ow_ceil_div(width, tier->nr) * split.count;
    if (offset % width == 0)
        slice->prefetch.b = next_b(slice, slice->block.column + offset, width,
                                   tiles * ow_ceil_div(tile.words, OW_LINE_WORDS));
    for (int c = 0; c < columns; c += tier->nr) {
        tile.columns = (int)ow_min(tier->nr, columns - c);
        tile.b = panel + c * OW_WORD;
        tile.sums = slice->scratch.sums + offset + c;
        multiply_tiles(slice, tile, split);
    }
}
