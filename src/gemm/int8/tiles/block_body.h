/* The tiles of int8_body.h for rows with scale blocks: the same inner loops, run a block at a time.
 * A block costs a conversion and a fused multiply-add for each vector of sums. */
#ifndef OW_GEMM_INT8_TILES_BLOCK_BODY_H
#define OW_GEMM_INT8_TILES_BLOCK_BODY_H

/* A dot tile pays a sum across the lanes for each row and block. */
enum { BLOCK_DOT_ROWS = DOT_ROWS < 3 ? DOT_ROWS : 3 };

static void prepare_blocks(char *row, int64_t padded_depth, int64_t scale_block,
                           ow_i8_block_scale *blocks) {
    widen_row(row, padded_depth);
    for (int64_t k = 0; k < padded_depth; blocks += 4) {
        vi sums[4];
        OW_UNROLL
        for (int i = 0; i < 4; i++, k += scale_block)
            sums[i] = offset_products(row, k, ow_min(k + scale_block, padded_depth));
        const u32x4 starts = -sum_across(sums);
        OW_UNROLL
        for (int i = 0; i < 4; i++)
            blocks[i].start = (int32_t)starts[i];
    }
}

/* ---- Panel tiles ---- */

OW_INLINE void block_panel_tile_of(const ow_i8_tile *tile, int rows, int vectors) {
    panel_cursor at = {tile->a, tile->b, tile->a_stride, tile->prefetch};
    const char *blocks = tile->a + tile->scales_at;
    int32_t *totals = tile->partial;
    if (tile->is_first)
        clear_totals(totals, rows);
    for (int64_t left = tile->depth; left > 0; left -= tile->scale_block) {
        const int64_t depth = ow_min(tile->scale_block, left);
        OW_ASSUME(depth > 0);
        vi sum[MR][TILE_VECTORS];
        begin_block(sum, blocks, at.a_stride, rows, vectors);
        add_panel(sum, rows, vectors, &at, depth);
        end_block(sum, totals, blocks, at.a_stride, rows, vectors);
        blocks = ow_stride_on(blocks, sizeof(ow_i8_block_scale));
    }
}

OW_INLINE void block_panel_tile_with_rows(const ow_i8_tile *tile, int rows) {
    if (tile->columns > (TILE_VECTORS - 1) * VF_LANES)
        block_panel_tile_of(tile, rows, TILE_VECTORS);
    else if (tile->columns <= VF_LANES || TILE_VECTORS == 2)
        block_panel_tile_of(tile, rows, 1);
    else if (tile->columns <= 2 * VF_LANES)
        block_panel_tile_of(tile, rows, 2);
    else
        block_panel_tile_of(tile, rows, TILE_VECTORS - 1);
}

static void block_panel_tile(const ow_i8_tile *tile) {
    switch (tile->rows) {
    case 1: block_panel_tile_with_rows(tile, 1); break;
    case 2: block_panel_tile_with_rows(tile, 2); break;
    case 3: block_panel_tile_with_rows(tile, 3); break;
    case 4: block_panel_tile_with_rows(tile, 4); break;
    case 5: block_panel_tile_with_rows(tile, (int)ow_min(5, MR)); break;
    default: block_panel_tile_with_rows(tile, MR); break;
    }
    if (tile->is_last)
        store_totals(tile);
}

/* ---- One row times several panels. Each panel stands for a row, with a stride of 0. ---- */

static void block_stream_tile(const ow_i8_tile *given) {
    const ow_i8_tile tile = *given;
    const char *blocks = tile.a + tile.scales_at;
    clear_totals(tile.partial, OW_I8_STREAMS);
    for (int64_t k = 0; k < tile.depth;
         k += tile.scale_block, blocks += sizeof(ow_i8_block_scale)) {
        vi sum[OW_I8_STREAMS][TILE_VECTORS];
        begin_block(sum, blocks, 0, OW_I8_STREAMS, TILE_VECTORS);
        add_streams(sum, &tile, k, ow_min(k + tile.scale_block, tile.depth));
        end_block(sum, tile.partial, blocks, 0, OW_I8_STREAMS, TILE_VECTORS);
    }
}

/* ---- Dot tiles ---- */

OW_INLINE void end_dot_block(vi sum[][DOT_COLUMNS], f32x4 *total, const char *blocks,
                             int64_t stride, int rows) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const ow_i8_block_scale block = block_of_row(blocks, stride, r);
        const i32x4 exact = (i32x4)(sum_across(sum[r]) + (uint32_t)block.start);
        total[r] = fused_x4(__builtin_convertvector(exact, f32x4), block.scale, total[r]);
    }
}

/* A block is one or two cache lines of each column, so whole ones need no loop. */
OW_INLINE void block_dot_tile_of(const ow_i8_tile *given, int rows) {
    ow_i8_tile tile = *given;
    const char *blocks = tile.a + tile.scales_at, *column[DOT_COLUMNS];
    find_columns(column, &tile);
    f32x4 total[BLOCK_DOT_ROWS] = {{0}};
    int64_t k = 0;
    for (; k + tile.scale_block <= tile.depth; k += tile.scale_block) {
        vi sum[BLOCK_DOT_ROWS][DOT_COLUMNS] = {{{0}}};
        dot_line(sum, &tile, rows, column, k);
        if (tile.scale_block > OW_CACHE_LINE)
            dot_line(sum, &tile, rows, column, k + OW_CACHE_LINE);
        end_dot_block(sum, total, blocks, tile.a_stride, rows);
        blocks += sizeof(ow_i8_block_scale);
    }
    if (k < tile.depth) {
        vi sum[BLOCK_DOT_ROWS][DOT_COLUMNS] = {{{0}}};
        add_dots(sum, &tile, rows, column, k);
        end_dot_block(sum, total, blocks, tile.a_stride, rows);
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++)
        u8x16_store(tile.partial + r * NR, (u8x16)total[r]);
}

static void block_dot_tile(const ow_i8_tile *tile) {
    switch (ow_min(tile->rows, BLOCK_DOT_ROWS)) {
    case 1: block_dot_tile_of(tile, 1); break;
    case 2: block_dot_tile_of(tile, 2); break;
    default: block_dot_tile_of(tile, BLOCK_DOT_ROWS); break;
    }
}

/* ---- Sweeps ---- */

static void add_swept_block(const ow_i8_tile *given, const int32_t *sums) {
    const ow_i8_tile tile = *given;
    for (int r = 0; r < tile.rows; r++) {
        const ow_i8_block_scale block = block_of_row(tile.a + tile.scales_at, tile.a_stride, r);
        for (int c = 0; c < tile.columns; c += VF_LANES) {
            const int64_t at = (c - c % NR) * tile.rows + r * NR + c % NR;
            const vf total = tile.is_first ? vf_splat(0) : (vf)vi_load(tile.partial + at);
            const vf sum = vi_to_float(vi_load(sums + at) + block.start);
            vi_store(tile.partial + at, (vi)vf_fused(sum, vf_splat(block.scale), total));
        }
    }
}

#endif
