/* The macro-kernels for few rows times plain weights, which they read in place. */
#include "gemm/int8/kernels.h"
#include "gemm/split.h"

static void finish_panels(const ow_i8_task *task) {
    for (int64_t c = 0; c < task->columns; c += task->gemm->tiling->tier->nr)
        ow_i8_finish_panel(task, task->column + c);
}

/* ---- Column-major B: dot products ---- */

/* The columns [column, end) of one panel, a few neighbours at a time. */
static void dot_panel(const ow_i8_task *task, int64_t column, int64_t end) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiling *tiling = gemm->tiling;
    const int64_t depth = tiling->problem.k, stride = gemm->b.n_stride;
    const row_split split = split_rows(task->rows, tiling->micro.dot_rows);

    /* The tiles of a few columns prefetch a later few, `lead` columns on: a share of each column
     * per tile, or all of them as one stream if there is one tile and nothing between them. */
    const int64_t lead = OW_I8_DOT_COLUMNS * ow_ceil_div(OW_FAR_LEAD, OW_I8_DOT_COLUMNS * depth);
    ow_i8_micro_kernel *dot = tiling->micro.dot;
    int64_t gap = stride, advance = ow_ceil_div(OW_CACHE_LINE, split.count);
    if (stride == depth && split.count == 1) {
        gap = OW_CACHE_LINE;
        advance = OW_I8_DOT_COLUMNS * OW_CACHE_LINE;
        if (task->rows == 1 && tiling->micro.dot_one_stream) {
            dot = tiling->micro.dot_one_stream;
            gap = tiling->one_stream_gap;
        }
    }

    for (int64_t c = column; c < end; c += OW_I8_DOT_COLUMNS) {
        ow_i8_tile tile;
        ow_i8_top_tile(&tile, task, column, 0, depth);
        tile.columns = (int)ow_min(OW_I8_DOT_COLUMNS, end - c);
        tile.partial += c - column;
        tile.b = gemm->b.data + c * stride;
        tile.b_stride = stride;
        tile.prefetch =
            (ow_i8_prefetch){(uintptr_t)tile.b + (uintptr_t)lead * (uintptr_t)stride, gap, advance};
        for (int t = 0; t < split.count; t++) {
            tile.rows = height_of(split, t);
            dot(&tile);
            ow_i8_move_down(&tile, tiling->tier->nr);
            tile.prefetch.address += (uintptr_t)(advance * (depth / OW_CACHE_LINE));
        }
    }
}

void ow_i8_gemv_dots(const ow_i8_task *task) {
    const int nr = task->gemm->tiling->tier->nr;
    const int64_t end = task->column + task->columns;
    for (int64_t column = task->column; column < end; column += nr) {
        dot_panel(task, column, ow_min(column + nr, end));
        ow_i8_finish_panel(task, column);
    }
}

/* Tile i takes the columns i, i + spacing, i + 2 * spacing, ..., so that each stream goes on
 * unbroken in tile i + 1. That needs a single tile of rows, and streams of some length. */
void ow_i8_gemv_dot_streams(const ow_i8_task *task) {
    enum { MIN_SPACING = 5 };
    const ow_i8_weights *b = &task->gemm->b;
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int nr = tiling->tier->nr, columns = (int)task->columns;
    const int spacing = (int)ow_ceil_div(columns, OW_I8_DOT_COLUMNS);
    if (task->rows > tiling->micro.dot_rows || spacing < MIN_SPACING) {
        ow_i8_gemv_dots(task);
        return;
    }
    int32_t sums[OW_I8_MAX_MR * OW_I8_MAX_NR], *partial = task->scratch.partial;
    ow_i8_tile tile;
    ow_i8_top_tile(&tile, task, task->column, 0, tiling->problem.k);
    tile.rows = (int)task->rows;
    tile.partial = sums;
    tile.b_stride = spacing * b->n_stride;
    for (int first = 0; first < spacing; first++) {
        tile.columns = (columns - first + spacing - 1) / spacing;
        tile.b = b->data + (task->column + first) * b->n_stride;
        tile.prefetch =
            (ow_i8_prefetch){(uintptr_t)tile.b + OW_STREAM_LEAD, tile.b_stride, OW_CACHE_LINE};
        tiling->micro.dot(&tile);
        for (int c = 0, column = first; c < tile.columns; c++, column += spacing)
            for (int r = 0, within = column & (nr - 1); r < tile.rows; r++)
                partial[(column - within) * tile.rows + r * nr + within] = sums[r * nr + c];
    }
    finish_panels(task);
}

/* ---- Row-major B: axpys ---- */

/* Leaves the int32 sums over k in [first, end) in `sums`. */
static void axpy_range(const ow_i8_task *task, int64_t first, int64_t end, int32_t *sums) {
    const ow_i8_weights *b = &task->gemm->b;
    const ow_i8_tiling *tiling = task->gemm->tiling;
    for (int64_t k = first; k < end; k += tiling->kc) {
        ow_i8_tile tile;
        ow_i8_top_tile(&tile, task, task->column, k, ow_min(tiling->kc, end - k));
        tile.rows = (int)task->rows;
        tile.columns = (int)task->columns;
        tile.b = b->data + k * b->k_stride + task->column;
        tile.b_stride = b->k_stride;
        tile.partial = sums;
        tile.is_first = k == first;
        tiling->micro.axpy(&tile);
    }
}

static void axpy_scale_blocks(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int64_t k_end = tiling->problem.k, scale_block = tiling->problem.scale_block;
    for (int64_t k = 0; k < k_end; k += scale_block) {
        ow_i8_tile tile;
        ow_i8_top_tile(&tile, task, task->column, k, ow_min(scale_block, k_end - k));
        tile.rows = (int)task->rows;
        tile.columns = (int)task->columns;
        axpy_range(task, k, k + tile.depth, task->scratch.block_sums);
        tiling->tier->add_scale_block(&tile, task->scratch.block_sums);
    }
}

void ow_i8_gemv_axpys(const ow_i8_task *task) {
    const ow_i8_problem *problem = &task->gemm->tiling->problem;
    if (problem->scale_block)
        axpy_scale_blocks(task);
    else
        axpy_range(task, 0, problem->k, task->scratch.partial);
    finish_panels(task);
}
