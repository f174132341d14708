#include "gemm/float_small.h"

#include "gemm/split.h"

/* A tile's share of the prefetches is spread over its steps; all at once they would stall it. */
static void run_and_prefetch(const ow_float_tier *tier, ow_float_tile *tile, ow_walks *walks) {
    ow_float_ahead ahead = {0};
    tile->ahead = walks->count && tile->steps ? &ahead : NULL;
    if (!tile->ahead) {
        tier->tile(tile);
        return;
    }
    ow_walk *last = &walks->walk[walks->count - 1];
    const int64_t lines = last->lines;
    ahead.b = *last;
    ahead.b.lines = (int)lines / (int)ow_ceil_div(tile->steps, OW_FLOAT_CHUNK) + 1;
    tier->tile(tile);
    *last = ahead.b;
    last->lines = lines;
    ow_walks_drop_finished(walks);
}

void ow_float_small(const ow_float_tier *tier, const ow_small_product *product, ow_walks *ahead) {
    const ow_small_product p = *product;
    if (p.rows == 0)
        return;
    const row_split split = split_rows(p.rows, tier->tile_rows);
    const int64_t row_stride = p.a_is_transposed ? 1 : p.a.stride;
    const int64_t step_stride = p.a_is_transposed ? p.a.stride : 1;
    ow_float_tile tile = {
        .a_stride = row_stride * OW_WORD,
        .a_step = step_stride * OW_WORD,
        .b_step = p.b.stride * OW_WORD,
        .sums_stride = p.sums.stride,
    };
    for (int64_t column = 0; column < p.columns; column += tier->panel_width)
        for (int t = 0, row = 0; t < split.count; t++, row += tile.rows) {
            tile.rows = height_of(split, t);
            int64_t first = 0, end = p.depth, columns = p.columns;
            if (p.triangle == OW_UPPER_A)
                first = row - row % p.block;
            else if (p.triangle == OW_LOWER_A)
                end = ow_min(end, ow_round_up(row + tile.rows, p.block));
            else if (p.triangle == OW_LOWER_SUMS)
                columns = ow_min(columns, ow_round_up(row + tile.rows, p.block));
            if (columns <= column)
                continue;
            tile.columns = (int)ow_min(tier->panel_width, columns - column);
            tile.steps = end - first;
            tile.a = (const char *)(p.a.data + row * row_stride + first * step_stride);
            tile.b = (const char *)(ow_floats_row(p.b, first) + column);
            tile.sums = ow_floats_row(p.sums, row) + column;
            tile.start = p.start ? p.start + row * p.sums.stride + column : NULL;
            tile.factors = p.factors ? p.factors + row : NULL;
            run_and_prefetch(tier, &tile, ahead);
        }
}
