/* The loops around the register tiles. */
#include "gemm/int8/kernels.h"
#include "gemm/split.h"

/* ---- One panel of columns ---- */

/* A tile and the memory it points to. */
typedef struct panel_work {
    ow_i8_tile tile;
    _Alignas(OW_CACHE_LINE) float scale[OW_I8_MAX_NR];
    float bias[OW_I8_MAX_NR];
} panel_work;

static void widen_channels(float *to, const ow_i8_tiling *tiling, const ow_view *channels,
                           int64_t column, int columns) {
    const int given = channels ? columns : 0;
    if (channels)
        tiling->convert->widen(to, channels->data + column * channels->stride[0],
                               channels->stride[0], channels->dtype, columns);
    for (int c = given; c < tiling->tier->nr; c++)
        to[c] = -0.0f; /* adding it changes nothing, not even the sign of a zero */
}

/* The top tile for k in [k, k + depth) of the panel that starts at `column`. */
static ow_i8_tile tile_at(const ow_i8_task *task, int64_t column, int64_t k, int64_t depth) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiling *tiling = gemm->tiling;
    const int64_t scale_block = tiling->problem.scale_block, a_at = k * tiling->tier->a_size;
    const int64_t block = scale_block ? k / scale_block : 0;
    return (ow_i8_tile){
        .columns = (int)ow_min(tiling->tier->nr, task->column + task->columns - column),
        .k = k,
        .depth = depth,
        .a = task->scratch + a_at,
        .a_stride = tiling->a_stride,
        .scale_block = scale_block,
        .scales_at = tiling->scales_at + block * (int64_t)sizeof(ow_i8_block_scale) - a_at,
        .partial =
            (int32_t *)(task->scratch + tiling->partial_at) + (column - task->column) * task->rows,
        .is_first = k == 0,
        .is_last = k + depth == tiling->problem.k,
        .row = (const ow_i8_row *)(task->scratch + tiling->rows_at),
        .out_offset = column * gemm->out_stride,
        .out_dtype = gemm->out_dtype,
    };
}

static void begin_panel(panel_work *work, const ow_i8_task *task, int64_t column, int64_t k,
                        int64_t depth) {
    const ow_i8_gemm *gemm = task->gemm;
    work->tile = tile_at(task, column, k, depth);
    work->tile.scale = work->scale;
    work->tile.bias = work->bias;
    if (work->tile.is_last) {
        widen_channels(work->scale, gemm->tiling, gemm->scale, column, work->tile.columns);
        widen_channels(work->bias, gemm->tiling, gemm->bias, column, work->tile.columns);
    }
}

/* Tiles store dense rows; any other output goes through the stack. */
static void tile_and_scatter(const ow_i8_gemm *gemm, const ow_i8_tile *tile) {
    float dense[OW_I8_MAX_MR][OW_I8_MAX_NR];
    ow_i8_row rows[OW_I8_MAX_MR];
    ow_i8_tile staged = *tile;
    staged.row = rows;
    staged.out_offset = 0;
    for (int r = 0; r < tile->rows; r++)
        rows[r] = (ow_i8_row){(char *)dense[r], tile->row[r].scale, tile->row[r].start};
    gemm->tiling->tiles->panel(&staged);
    const int64_t size = ow_dtype_size(gemm->out_dtype);
    for (int r = 0; r < tile->rows; r++)
        ow_copy_strided(tile->row[r].out + tile->out_offset, gemm->out_stride, rows[r].out, size,
                        tile->columns, size);
}

static void run_panel_tile(const ow_i8_gemm *gemm, const ow_i8_tile *tile) {
    if (tile->is_last && gemm->out_stride != ow_dtype_size(gemm->out_dtype))
        tile_and_scatter(gemm, tile);
    else
        gemm->tiling->tiles->panel(tile);
}

static void step_down(ow_i8_tile *tile, int nr) {
    tile->a += tile->rows * tile->a_stride;
    tile->partial += tile->rows * nr;
    tile->row += tile->rows;
}

/* A panel tile of no depth scales the sums that wait in `partial`. */
static void finish_panel(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    panel_work work;
    begin_panel(&work, task, column, tiling->problem.k, 0);
    for (int t = 0; t < split.count; t++) {
        work.tile.rows = height_of(split, t);
        run_panel_tile(task->gemm, &work.tile);
        step_down(&work.tile, tiling->tier->nr);
    }
}

/* ---- Panel tiles ---- */

/* Lets `tiles` tiles share the prefetching of as many bytes from `address` as their piece has. */
static ow_i8_prefetch share_prefetch(uintptr_t address, int nr, int tiles) {
    const int64_t step = ow_ceil_div(nr * OW_I8_GROUP, tiles);
    return (ow_i8_prefetch){address, step > OW_CACHE_LINE ? ow_ceil_div(step, 4) : 0, step};
}

static void next_tile(ow_i8_tile *tile, int nr) {
    step_down(tile, nr);
    tile->prefetch.address += (uintptr_t)(tile->prefetch.step * (tile->depth / OW_I8_GROUP));
}

static const char *packed_panel(const ow_i8_gemm *gemm, int64_t column) {
    return gemm->b.data + ow_i8_column_offset(gemm->tiling->tier, gemm->tiling->problem.k, column);
}

/* A tile takes panels that lie as far apart as they can, so each stream goes on into the next. */
static void multiply_streams(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int width = tiling->tier->nr;
    const int64_t panels = ow_ceil_div(task->columns, width),
                  apart = ow_ceil_div(panels, OW_I8_STREAMS);
    int32_t sums[OW_I8_STREAMS * OW_I8_MAX_NR];
    ow_i8_tile tile = tile_at(task, task->column, 0, tiling->problem.k);
    int32_t *partial = tile.partial;
    tile.partial = sums;
    tile.b_stride = apart * ow_i8_panel_bytes(tiling->tier, tile.depth);
    for (int64_t first = 0; first < apart; first++) {
        tile.columns = (int)ow_ceil_div(panels - first, apart) * width;
        tile.b = packed_panel(task->gemm, task->column + first * width);
        tiling->tiles->stream(&tile);
        for (int c = 0; c < tile.columns; c += width) {
            const int64_t offset = first * width + c * apart;
            memcpy(partial + offset, sums + c, (size_t)width * sizeof *sums);
            finish_panel(task, task->column + offset);
        }
    }
}

/* For the tiles of a piece of packed weights. The next piece follows it in memory. */
static ow_i8_prefetch prefetch_after(const ow_i8_tiling *tiling, const char *piece, int tiles) {
    const int width = tiling->tier->nr;
    const int64_t bytes = ow_min(tiling->kc, tiling->problem.k) * width;
    const bool is_whole = tiling->nc >= width;
    if (is_whole && ow_i8_prefetches_streams(tiling, tiles)) /* the next piece's quarters */
        return (ow_i8_prefetch){(uintptr_t)piece + (uintptr_t)bytes, bytes / 4,
                                ow_ceil_div(width, tiles)};
    const uintptr_t next = (uintptr_t)piece + (uintptr_t)(tiles == 1 ? OW_FAR_LEAD : bytes);
    if (is_whole && tiles > 1)
        return share_prefetch(next, width, tiles);
    /* The lines of a group that this task uses; the others are another thread's. */
    const int64_t own = ow_min(tiling->nc, width) * OW_I8_GROUP;
    const int64_t gap = ow_ceil_div(ow_max(own - OW_CACHE_LINE, 0), 3);
    return (ow_i8_prefetch){next, tiles == 1 ? ow_min(gap, tiling->prefetch_gap) : gap,
                            width * OW_I8_GROUP};
}

/* Returns the k that it has summed, which panel tiles can go on from. */
static int64_t multiply_spread(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const ow_i8_tier *tier = tiling->tier;
    ow_i8_tile tile = tile_at(task, column, 0, tiling->problem.k & -OW_I8_ROW_PADDING);
    if (!tiling->likes_streams || !tiling->tiles->spread || task->rows > tier->mr ||
        tile.columns < tier->nr)
        return 0;
    tile.rows = (int)task->rows;
    tile.b = packed_panel(task->gemm, column);
    tile.b_stride = ow_i8_panel_bytes(tier, tiling->problem.k);
    tiling->tiles->spread(&tile);
    return tile.depth;
}

static void multiply_packed_panel(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int width = tiling->tier->nr;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    const int64_t all = tiling->problem.k;
    const char *panel = packed_panel(task->gemm, column);
    int64_t k = multiply_spread(task, column);
    do {
        panel_work work;
        ow_i8_tile *tile = &work.tile;
        begin_panel(&work, task, column, k, ow_min(tiling->kc, all - k));
        tile->b = panel + k * width;
        tile->prefetch = prefetch_after(tiling, tile->b, split.count);
        for (int t = 0; t < split.count; t++) {
            tile->rows = height_of(split, t);
            run_panel_tile(task->gemm, tile);
            next_tile(tile, width);
        }
        k += tile->depth;
    } while (k < all);
}

void ow_i8_multiply_packed(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int width = tiling->tier->nr;
    if (task->rows == 1 && task->columns > width && tiling->tiles->stream)
        multiply_streams(task);
    else
        for (int64_t c = 0; c < task->columns; c += width)
            multiply_packed_panel(task, task->column + c);
}

/* Rows of B are too far apart for a tile's prefetching, so they are asked for between tiles. */
static void prefetch_rows(const ow_i8_task *task, int64_t k, int64_t count) {
    const ow_i8_weights *b = &task->gemm->b;
    uintptr_t row = (uintptr_t)b->data + (uintptr_t)(k * b->k_stride + task->column);
    for (; count > 0; count--, row += (uintptr_t)b->k_stride) {
        ow_prefetch_run(row, task->columns);
        if (row % OW_CACHE_LINE)
            ow_prefetch(row + (uintptr_t)task->columns - 1);
    }
}

void ow_i8_multiply_repacked(const ow_i8_task *task) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiling *tiling = gemm->tiling;
    const int width = tiling->tier->nr;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    const int64_t all = tiling->problem.k, end = task->column + task->columns;
    const int64_t tiles = ow_ceil_div(task->columns, width) * split.count;
    const bool is_row_major = tiling->problem.b_layout == OW_I8_ROW_MAJOR;
    const bool columns_follow =
        gemm->b.k_stride == 1 && (uint64_t)gemm->b.n_stride <= 2 * (uint64_t)all;
    const int taken = (int)ow_min(width, tiling->nc);
    char *panel = task->scratch + tiling->panel_at;
    ow_i8_task next_task = *task;
    next_task.column = end;

    int64_t k = 0;
    do {
        const int64_t depth = ow_min(tiling->kc, all - k);
        const int64_t share = ow_ceil_div(tiling->kc, tiles);
        int64_t ahead = k + depth < all ? k + depth : 0;
        for (int64_t column = task->column; column < end; column += width) {
            panel_work work;
            ow_i8_tile *tile = &work.tile;
            begin_panel(&work, task, column, k, depth);
            ow_i8_pack_panel(tiling->tier, panel, &gemm->b, k, depth, column, tile->columns);
            tile->b = panel;
            tile->prefetch.address = (uintptr_t)panel;
            if (columns_follow)
                tile->prefetch = share_prefetch((uintptr_t)gemm->b.data +
                                                    (uintptr_t)(end * gemm->b.n_stride + k * taken),
                                                taken, split.count);
            for (int t = 0; t < split.count; t++, ahead += share) {
                if (is_row_major)
                    prefetch_rows(k + depth < all ? task : &next_task, ahead, share);
                tile->rows = height_of(split, t);
                run_panel_tile(gemm, tile);
                next_tile(tile, width);
            }
        }
        k += depth;
    } while (k < all);
}

/* ---- Few rows on plain weights ---- */

/* A tile takes columns that lie as far apart as they can, so each stream goes on into the next. */
static void multiply_dot_streams(const ow_i8_task *task) {
    const ow_i8_weights *b = &task->gemm->b;
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int width = tiling->tier->nr, columns = (int)task->columns;
    const int apart = (int)ow_ceil_div(columns, OW_I8_DOT_COLUMNS);
    int32_t sums[OW_I8_MAX_MR * OW_I8_MAX_NR];
    ow_i8_tile dots = tile_at(task, task->column, 0, tiling->problem.k);
    int32_t *partial = dots.partial;
    dots.rows = (int)task->rows;
    dots.partial = sums;
    dots.b_stride = apart * b->n_stride;
    for (int first = 0; first < apart; first++) {
        dots.columns = (columns - first + apart - 1) / apart;
        dots.b = b->data + (task->column + first) * b->n_stride;
        dots.prefetch =
            (ow_i8_prefetch){(uintptr_t)dots.b + OW_STREAM_LEAD, dots.b_stride, OW_CACHE_LINE};
        tiling->tiles->dot(&dots);
        for (int c = 0, at = first; c < dots.columns; c++, at += apart)
            for (int r = 0, within = at & (width - 1); r < dots.rows; r++)
                partial[(at - within) * dots.rows + r * width + within] = sums[r * width + c];
    }
}

static void multiply_dot_panel(const ow_i8_task *task, int64_t column, int64_t end) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiles *tiles = gemm->tiling->tiles;
    const int64_t depth = gemm->tiling->problem.k, stride = gemm->b.n_stride;
    const row_split split = split_rows(task->rows, tiles->dot_rows);
    /* The tiles of a few columns share the prefetching of a later few. */
    const int64_t share = ow_ceil_div(OW_CACHE_LINE, split.count);
    const bool is_stream =
        stride == depth && split.count == 1; /* which memory likes better than several */
    const bool is_in_order = is_stream && tiles->dots_in_order && task->rows == 1;
    const int64_t gap = is_in_order ? gemm->tiling->prefetch_gap
                        : is_stream ? share
                                    : stride,
                  step = is_stream ? 4 * share : share;
    const int64_t lead = OW_I8_DOT_COLUMNS * ow_ceil_div(OW_FAR_LEAD, OW_I8_DOT_COLUMNS * depth);
    for (int64_t c = column; c < end; c += OW_I8_DOT_COLUMNS) {
        ow_i8_tile dots = tile_at(task, column, 0, depth);
        dots.columns = (int)ow_min(OW_I8_DOT_COLUMNS, end - c);
        dots.partial += c - column;
        dots.b = gemm->b.data + c * stride;
        dots.b_stride = stride;
        dots.prefetch =
            (ow_i8_prefetch){(uintptr_t)dots.b + (uintptr_t)lead * (uintptr_t)stride, gap, step};
        for (int t = 0; t < split.count; t++) {
            dots.rows = height_of(split, t);
            (is_in_order ? tiles->dots_in_order : tiles->dot)(&dots);
            step_down(&dots, gemm->tiling->tier->nr);
            dots.prefetch.address += (uintptr_t)(step * (depth / OW_CACHE_LINE));
        }
    }
}

void ow_i8_multiply_dots(const ow_i8_task *task) {
    const ow_i8_tier *tier = task->gemm->tiling->tier;
    const int64_t end = task->column + task->columns;
    const bool streams = task->gemm->tiling->likes_streams &&
                         task->rows <= task->gemm->tiling->tiles->dot_rows &&
                         task->columns > OW_I8_STREAMS * OW_I8_DOT_COLUMNS;
    if (streams)
        multiply_dot_streams(task);
    for (int64_t column = task->column; column < end; column += tier->nr) {
        if (!streams)
            multiply_dot_panel(task, column, ow_min(column + tier->nr, end));
        finish_panel(task, column);
    }
}

/* Leaves the int32 sums over k in [first, end) in `sums`. */
static void sweep_range(const ow_i8_task *task, int64_t first, int64_t end, int32_t *sums) {
    const ow_i8_weights *b = &task->gemm->b;
    const ow_i8_tiling *tiling = task->gemm->tiling;
    for (int64_t k = first; k < end; k += tiling->kc) {
        ow_i8_tile tile = tile_at(task, task->column, k, ow_min(tiling->kc, end - k));
        tile.rows = (int)task->rows;
        tile.columns = (int)task->columns;
        tile.b = b->data + k * b->k_stride + task->column;
        tile.b_stride = b->k_stride;
        tile.rows_are_streams = tiling->likes_streams;
        tile.partial = sums;
        tile.is_first = k == first;
        tiling->tier->sweep(&tile);
    }
}

static void sweep_scale_blocks(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int64_t all = tiling->problem.k, scale_block = tiling->problem.scale_block;
    int32_t *sums = (int32_t *)(task->scratch + tiling->swept_at);
    for (int64_t k = 0; k < all; k += scale_block) {
        ow_i8_tile tile = tile_at(task, task->column, k, ow_min(scale_block, all - k));
        tile.rows = (int)task->rows;
        tile.columns = (int)task->columns;
        sweep_range(task, k, k + tile.depth, sums);
        tiling->tier->add_swept_block(&tile, sums);
    }
}

void ow_i8_multiply_sweeps(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    if (tiling->problem.scale_block)
        sweep_scale_blocks(task);
    else
        sweep_range(task, 0, tiling->problem.k, (int32_t *)(task->scratch + tiling->partial_at));
    for (int64_t c = 0; c < task->columns; c += tiling->tier->nr)
        finish_panel(task, task->column + c);
}

/* ---- Tasks ---- */

void ow_i8_load_block(const ow_i8_gemm *gemm, char *scratch, int64_t first, int64_t rows) {
    const ow_i8_tiling *tiling = gemm->tiling;
    const int64_t k = tiling->problem.k, padded = ow_round_up(k, OW_I8_ROW_PADDING);
    const int64_t scale_block = tiling->problem.scale_block;
    ow_i8_row *row = (ow_i8_row *)(scratch + tiling->rows_at);
    gemm->load_rows(gemm->source, tiling, first, rows, scratch, row);
    for (int64_t r = 0; r < rows; r++) {
        char *codes = scratch + r * tiling->a_stride;
        memset(codes + k, 0, (size_t)(padded - k));
        row[r].start = scale_block ? 0 : tiling->tier->prepare_row(codes, padded);
        if (scale_block)
            tiling->tier->prepare_blocks(codes, padded, scale_block,
                                         ow_i8_blocks_of(tiling, codes));
    }
}

void ow_i8_block(const ow_i8_gemm *gemm, char *scratch, int64_t rows, int64_t column,
                 int64_t columns) {
    gemm->tiling->kernel->multiply(&(ow_i8_task){gemm, scratch, rows, column, columns});
}

static void multiply(const void *job, ow_worker *worker) {
    const ow_i8_gemm *gemm = job;
    const ow_i8_tiling *tiling = gemm->tiling;
    int64_t loaded = -1, rows = 0;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        if (loaded != task / tiling->column_blocks) {
            loaded = task / tiling->column_blocks;
            const int64_t first = ow_part_start(tiling->problem.m, tiling->row_blocks, loaded);
            rows = ow_part_start(tiling->problem.m, tiling->row_blocks, loaded + 1) - first;
            ow_i8_load_block(gemm, worker->scratch, first, rows);
        }
        const int64_t column = task % tiling->column_blocks * tiling->nc;
        ow_i8_block(gemm, worker->scratch, rows, column,
                    ow_min(tiling->nc, tiling->problem.n - column));
    }
}

void ow_i8_run(const ow_i8_gemm *gemm, const ow_team *team) {
    ow_parallel(team, ow_i8_task_count(gemm->tiling), multiply, gemm);
}
