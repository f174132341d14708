/* The loops around the float tiles. */
#include "gemm/float/float.h"

#include "base/dtype.h"
#include "gemm/split.h"

static ow_block piece_of(const ow_float_operand *operand, int64_t first, int64_t count, int64_t k,
                         int64_t depth, char *buffer) {
    return operand->fetch ? operand->fetch(operand->source, first, count, k, depth, buffer)
                          : ow_block_from(operand->matrix, first, k);
}

ow_walk ow_walk_over(ow_block matrix, int64_t outer, int64_t depth, int64_t shares) {
    const int64_t size = ow_dtype_size(matrix.dtype);
    const bool along_depth = matrix.column_stride == size;
    ow_walk walk = {.run = (uintptr_t)matrix.data};
    if (matrix.data && (along_depth || matrix.row_stride == size)) {
        walk.run_stride = along_depth ? matrix.row_stride : matrix.column_stride;
        walk.run_bytes = (along_depth ? depth : outer) * size + (int64_t)(walk.run % OW_CACHE_LINE);
        walk.runs_left = along_depth ? outer : depth;
        walk.lines =
            ow_ceil_div(walk.runs_left * ow_ceil_div(walk.run_bytes, OW_CACHE_LINE), shares);
    }
    return walk;
}

/* ---- One piece of k ---- */

typedef struct piece {
    const ow_float_gemm *gemm;
    ow_float_range block;
    int64_t k, depth, total_depth;
    char *scratch;
    float *sums;
    const char *a; /* words */
    int64_t a_stride;
    ow_float_ahead ahead;
} piece;

static void load_a(piece *work) {
    const ow_float_tiling *tiling = work->gemm->tiling;
    const int word_depth = tiling->tier->word_depth;
    const ow_block a = piece_of(&work->gemm->a, work->block.row, work->block.rows, work->k,
                                work->depth, work->scratch + tiling->a_buffer_at);
    if (!tiling->packs_a) {
        work->a = a.data;
        work->a_stride = a.row_stride;
        return;
    }
    tiling->packer->pack(work->scratch, tiling->a_stride, true, word_depth, a, work->block.rows,
                         work->depth);
    work->a = work->scratch;
    work->a_stride = tiling->a_stride;
}

/* The piece of B that this worker will most likely need after the `width` columns at `column`. */
static ow_walk next_piece(const piece *work, int64_t column, int64_t width, int64_t chunks) {
    const ow_float_tiling *tiling = work->gemm->tiling;
    int64_t k = work->k;
    column += width;
    if (column >= work->block.column + work->block.columns) {
        k = k + work->depth < work->total_depth ? k + work->depth : 0;
        column = k ? work->block.column : column;
    }
    if (column >= tiling->n)
        return (ow_walk){0};
    const int64_t count = ow_min(width, tiling->n - column);
    const int64_t depth = ow_min(tiling->kc, work->total_depth - k);
    return ow_walk_over(piece_of(&work->gemm->b, column, count, k, depth, NULL), count, depth,
                        chunks);
}

/* One column of tiles, from the top of the block down. */
static void multiply_tiles(piece *work, ow_float_tile tile, row_split split) {
    for (int t = 0; t < split.count; t++) {
        tile.a += tile.rows * tile.a_stride;
        tile.sums += tile.rows * tile.sums_stride;
        tile.rows = height_of(split, t);
        if (!work->gemm->tiling->is_compact) {
            const bool is_last = t + 1 == split.count;
            work->ahead.a = is_last ? work->a : tile.a + tile.rows * tile.a_stride;
            work->ahead.sums = is_last ? tile.sums : tile.sums + tile.rows * tile.sums_stride;
        }
        work->gemm->tiling->tier->tile(&tile);
    }
}

static void multiply_panel(piece *work, ow_block b, int64_t offset, int columns) {
    const ow_float_tiling *tiling = work->gemm->tiling;
    const ow_float_tier *tier = tiling->tier;
    char *panel = work->scratch + tiling->panel_at;
    ow_float_tile tile = {
        .steps = ow_ceil_div(work->depth, tier->word_depth),
        .a = work->a,
        .a_stride = work->a_stride,
        .b_step = tiling->fetch_width * OW_WORD,
        .sums_stride = tiling->sums_stride,
        .accumulates = work->k > 0,
        .ahead = &work->ahead,
    };
    tiling->packer->pack(panel, tile.b_step, false, tier->word_depth, b, columns, work->depth);
    const row_split split = split_rows(work->block.rows, tier->mr);
    /* Flat pieces are prefetched across the whole block, which gives memory long runs. */
    const int64_t width = tiling->has_flat_pieces ? work->block.columns : tiling->fetch_width;
    const int64_t tiles = ow_ceil_div(width, tier->nr) * split.count;
    if (offset % width == 0)
        work->ahead.b = next_piece(work, work->block.column + offset, width,
                                   tiles * ow_ceil_div(tile.steps, OW_FLOAT_CHUNK));
    for (int c = 0; c < columns; c += tier->nr) {
        tile.columns = (int)ow_min(tier->nr, columns - c);
        tile.b = panel + c * OW_WORD;
        tile.sums = work->sums + offset + c;
        multiply_tiles(work, tile, split);
    }
}

static ow_float_strip strip_of(const piece *work, ow_block b, int64_t offset, int64_t columns) {
    return (ow_float_strip){(int)work->block.rows, columns,
                            work->depth,           work->a,
                            work->a_stride,        b,
                            work->sums + offset,   work->gemm->tiling->sums_stride,
                            work->k > 0,           work->gemm->tiling->likes_streams};
}

/* Each of the tile's columns is a stream of its own. Two tiles of rows, which take the same columns
 * in turn, prefetch half of the next ones each. */
static void prefetch_streams(ow_float_dots *dots, ow_block b, int tile, int tiles) {
    const int64_t bytes = dots->strip.depth * ow_dtype_size(b.dtype);
    const int64_t lead = tiles == 1 ? OW_STREAM_LEAD : b.row_stride + tile * bytes / tiles;
    dots->address = (uintptr_t)dots->strip.b.data + (uintptr_t)lead;
    dots->gap = dots->strip.b.row_stride;
    dots->step = OW_CACHE_LINE / tiles;
}

/* The tile's columns are neighbours. If nothing lies between them, the next ones are one stream. */
static void prefetch_neighbours(ow_float_dots *dots, ow_block b, int width, int64_t gap) {
    const bool is_stream = b.row_stride == dots->strip.depth * ow_dtype_size(b.dtype);
    dots->address = (uintptr_t)dots->strip.b.data + (uintptr_t)width * (uintptr_t)b.row_stride;
    dots->gap = dots->strip.rows == 1 ? gap : is_stream ? OW_CACHE_LINE : b.row_stride;
    dots->step = (is_stream ? width : 1) * OW_CACHE_LINE;
}

static void multiply_dots(const ow_float_tiling *tiling, ow_float_strip all) {
    const ow_float_tier *tier = tiling->tier;
    const row_split split = split_rows(all.rows, tier->dot_rows);
    const int width = all.rows == 1 ? OW_MOST_DOT_COLUMNS : tier->dot_columns;
    const int64_t count = ow_ceil_div(all.columns, width), gap = all.likes_streams ? count : 1;
    for (int64_t i = 0; i < count; i++) {
        const int64_t first = all.likes_streams ? i : i * width;
        ow_float_dots dots = {all, .sums_gap = gap};
        dots.strip.columns =
            first + (width - 1) * gap < all.columns ? width : ow_ceil_div(all.columns - first, gap);
        dots.strip.b = ow_block_from(all.b, first, 0);
        dots.strip.b.row_stride *= gap;
        for (int t = 0, row = 0; t < split.count; t++, row += dots.strip.rows) {
            dots.strip.rows = height_of(split, t);
            dots.strip.a = all.a + row * all.a_stride;
            dots.strip.sums = all.sums + row * all.sums_stride + first;
            if (all.likes_streams)
                prefetch_streams(&dots, all.b, t, split.count);
            else
                prefetch_neighbours(&dots, all.b, width, tiling->prefetch_gap);
            tier->dots(&dots);
        }
    }
}

/* ---- The ways in ---- */

float *ow_float_block(const ow_float_gemm *gemm, ow_float_range block, int64_t depth,
                      char *scratch) {
    const ow_float_tiling *tiling = gemm->tiling;
    const bool takes_all = tiling->uses_axpy || (tiling->uses_dots && !gemm->b.fetch);
    const int64_t width = takes_all ? block.columns : tiling->fetch_width;
    piece work = {gemm, block, .total_depth = depth, .scratch = scratch,
                  .sums = (float *)(scratch + tiling->sums_at)};
    if (depth == 0)
        memset(work.sums, 0, (size_t)(block.rows * tiling->sums_stride) * sizeof(float));
    for (; work.k < depth && block.rows > 0; work.k += work.depth) {
        work.depth = ow_min(tiling->kc, depth - work.k);
        load_a(&work);
        for (int64_t offset = 0; offset < block.columns; offset += width) {
            const int columns = (int)ow_min(width, block.columns - offset);
            const ow_block b = piece_of(&gemm->b, block.column + offset, columns, work.k,
                                        work.depth, scratch + tiling->b_buffer_at);
            const ow_float_strip strip = strip_of(&work, b, offset, columns);
            if (tiling->uses_dots)
                multiply_dots(tiling, strip);
            else if (tiling->uses_axpy)
                tiling->tier->sweep(&strip);
            else
                multiply_panel(&work, b, offset, columns);
        }
    }
    return work.sums;
}

static void multiply(const void *job, ow_worker *worker) {
    const ow_float_gemm *gemm = job;
    const ow_float_tiling *tiling = gemm->tiling;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t row = task / tiling->column_blocks * tiling->mc;
        const int64_t column = task % tiling->column_blocks * tiling->nc;
        const ow_float_range block = {row, ow_min(tiling->mc, tiling->m - row), column,
                                      ow_min(tiling->nc, tiling->n - column)};
        float *sums = ow_float_block(gemm, block, tiling->k, worker->scratch);
        gemm->epilogue(gemm->sink, block, sums, tiling->sums_stride);
    }
}

void ow_float_run(const ow_float_gemm *gemm, const ow_team *team) {
    ow_parallel(team, gemm->tiling->row_blocks * gemm->tiling->column_blocks, multiply, gemm);
}
