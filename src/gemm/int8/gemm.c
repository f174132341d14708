/* The macro-kernels on panels: the loops over kc, nr and mr. */
#include "gemm/int8/kernels.h"
#include "gemm/split.h"

/* ---- The epilogue ---- */

/* A tile, with room for the scales and biases of its panel as floats. */
typedef struct panel_tile {
    ow_i8_tile tile;
    _Alignas(OW_CACHE_LINE) float scale[OW_I8_MAX_NR];
    float bias[OW_I8_MAX_NR];
} panel_tile;

/* The bias of a layer without one: adding it changes nothing, not even the sign of a zero. */
#define EIGHT(x) x, x, x, x, x, x, x, x
static const float absent[] = {EIGHT(-0.0f), EIGHT(-0.0f), EIGHT(-0.0f), EIGHT(-0.0f),
                               EIGHT(-0.0f), EIGHT(-0.0f), EIGHT(-0.0f), EIGHT(-0.0f)};
#undef EIGHT
static_assert(OW_COUNT(absent) == OW_I8_MAX_NR, "a bias for each column of the widest panel");

/* nr floats for the tile's columns: the channels' own, or else a copy in `buffer`. */
static const float *channels_of(float *buffer, const ow_i8_tiling *tiling, const ow_view *channels,
                                int64_t column, int columns) {
    if (!channels)
        return absent;
    const char *from = channels->data + column * channels->stride[0];
    if (columns == tiling->tier->nr && channels->dtype == OPW_FLOAT32 &&
        channels->stride[0] == sizeof(float) && (uintptr_t)from % sizeof(float) == 0)
        return (const float *)from;
    memcpy(buffer, absent, sizeof absent);
    tiling->convert->widen(buffer, from, channels->stride[0], channels->dtype, columns);
    return buffer;
}

static ow_i8_tile *begin_panel(panel_tile *storage, const ow_i8_task *task, int64_t column,
                               int64_t k, int64_t depth) {
    const ow_i8_gemm *gemm = task->gemm;
    ow_i8_tile *tile = &storage->tile;
    ow_i8_top_tile(tile, task, column, k, depth);
    if (tile->is_last) {
        tile->scale = channels_of(storage->scale, gemm->tiling, gemm->scale, column, tile->columns);
        tile->bias = channels_of(storage->bias, gemm->tiling, gemm->bias, column, tile->columns);
    }
    return tile;
}

static ow_i8_micro_kernel *micro_kernel_for(const ow_i8_tiling *tiling, const ow_i8_tile *tile) {
    const ow_i8_weaver *weaver = tiling->tier->weaver;
    if (!tile->row->woven)
        return tiling->micro.gemm;
    return tile->scale_block ? weaver->scaled_gemm : weaver->gemm;
}

/* The micro-kernel stores dense rows; any other output goes through the stack. */
static void multiply_and_scatter(const ow_i8_gemm *gemm, const ow_i8_tile *tile) {
    float dense[OW_I8_MAX_MR][OW_I8_MAX_NR];
    ow_i8_row rows[OW_I8_MAX_MR];
    ow_i8_tile staged = *tile;
    staged.row = rows;
    staged.out_offset = 0;
    for (int r = 0; r < tile->rows; r++) {
        rows[r] = tile->row[r];
        rows[r].out = (char *)dense[r];
    }
    micro_kernel_for(gemm->tiling, tile)(&staged);
    const int64_t size = ow_dtype_size(gemm->out_dtype);
    for (int r = 0; r < tile->rows; r++)
        ow_copy_strided(tile->row[r].out + tile->out_offset, gemm->out_stride, rows[r].out, size,
                        tile->columns, size);
}

static void multiply_tile(const ow_i8_gemm *gemm, const ow_i8_tile *tile) {
    if (tile->is_last && gemm->out_stride != ow_dtype_size(gemm->out_dtype))
        multiply_and_scatter(gemm, tile);
    else
        micro_kernel_for(gemm->tiling, tile)(tile);
}

/* With a depth of 0, all that is left of the micro-kernel is its epilogue. */
void ow_i8_finish_panel(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    panel_tile storage;
    ow_i8_tile *tile = begin_panel(&storage, task, column, tiling->problem.k, 0);
    for (int t = 0; t < split.count; t++) {
        tile->rows = height_of(split, t);
        multiply_tile(task->gemm, tile);
        ow_i8_move_down(tile, tiling->tier->nr);
    }
}

/* ---- Prefetching ---- */

/* Lets `tiles` tiles prefetch, a share each, kc x `columns` bytes from `address` on. */
static ow_i8_prefetch shared_prefetch(uintptr_t address, int columns, int tiles) {
    const int64_t advance = ow_ceil_div(columns * OW_I8_GROUP, tiles);
    return (ow_i8_prefetch){address, advance > OW_CACHE_LINE ? ow_ceil_div(advance, 4) : 0,
                            advance};
}

/* The tile below takes up the prefetching where this one has stopped. */
static void next_tile(ow_i8_tile *tile, int nr) {
    ow_i8_move_down(tile, nr);
    tile->prefetch.address += (uintptr_t)(tile->prefetch.advance * (tile->depth / OW_I8_GROUP));
}

/* For the tiles that read `slice`, kc x nr of packed weights. Several tiles prefetch the next
 * slice, which follows it in memory; a single one stays a fixed distance ahead of itself. */
static ow_i8_prefetch packed_prefetch(const ow_i8_tiling *tiling, const char *slice, int tiles) {
    const int nr = tiling->tier->nr;
    const int64_t bytes = ow_min(tiling->kc, tiling->problem.k) * nr;
    const bool has_whole_panel = tiling->nc >= nr;
    if (has_whole_panel && ow_i8_prefetches_quarters(tiling, tiles))
        return (ow_i8_prefetch){(uintptr_t)slice + (uintptr_t)bytes, bytes / 4,
                                ow_ceil_div(nr, tiles)};
    const uintptr_t next = (uintptr_t)slice + (uintptr_t)(tiles == 1 ? OW_FAR_LEAD : bytes);
    if (has_whole_panel && tiles > 1)
        return shared_prefetch(next, nr, tiles);
    /* Of each group, only the lines of this task's columns; the others are another thread's. */
    const int64_t own_bytes = ow_min(tiling->nc, nr) * OW_I8_GROUP;
    const int64_t gap = ow_ceil_div(ow_max(own_bytes - OW_CACHE_LINE, 0), 3);
    return (ow_i8_prefetch){next, tiles == 1 ? ow_min(gap, tiling->one_stream_gap) : gap,
                            nr * OW_I8_GROUP};
}

/* The rows of a row-major B are too far apart for an ow_i8_prefetch, so they are prefetched between
 * the tiles. */
static void prefetch_rows(const ow_i8_task *task, int64_t column, int64_t k, int64_t count) {
    const ow_i8_weights *b = &task->gemm->b;
    uintptr_t row = (uintptr_t)b->data + (uintptr_t)(k * b->k_stride + column);
    for (; count > 0; count--, row += (uintptr_t)b->k_stride) {
        ow_prefetch_span(row, task->columns);
        if (row % OW_CACHE_LINE)
            ow_prefetch(row + (uintptr_t)task->columns - 1);
    }
}

/* ---- Packed weights ---- */

static const char *packed_panel(const ow_i8_gemm *gemm, int64_t column) {
    return gemm->b.data + ow_i8_column_offset(gemm->tiling->tier, gemm->tiling->problem.k, column);
}

/* Call i takes the panels i, i + spacing, i + 2 * spacing, ..., so that each stream goes on
 * unbroken in call i + 1. */
static void gemv_panels(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int nr = tiling->tier->nr;
    const int64_t panels = ow_ceil_div(task->columns, nr);
    const int64_t spacing = ow_ceil_div(panels, OW_I8_GEMV_PANELS);
    int32_t sums[OW_I8_GEMV_PANELS * OW_I8_MAX_NR];
    ow_i8_tile tile;
    ow_i8_top_tile(&tile, task, task->column, 0, tiling->problem.k);
    tile.partial = sums;
    tile.b_stride = spacing * ow_i8_panel_bytes(tiling->tier, tile.depth);
    for (int64_t first = 0; first < spacing; first++) {
        tile.columns = (int)ow_ceil_div(panels - first, spacing) * nr;
        tile.b = packed_panel(task->gemm, task->column + first * nr);
        tiling->micro.gemv_panels(&tile);
        for (int c = 0; c < tile.columns; c += nr) {
            const int64_t offset = first * nr + c * spacing;
            memcpy(task->scratch.partial + offset, sums + c, (size_t)nr * sizeof *sums);
            ow_i8_finish_panel(task, task->column + offset);
        }
    }
}

/* Returns the k that it has summed, or 0 where it does not apply. */
static int64_t gemv_split_k(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const ow_i8_tier *tier = tiling->tier;
    if (!tiling->micro.gemv_split_k || task->rows > tier->mr ||
        column + tier->nr > task->column + task->columns)
        return 0;
    ow_i8_tile tile;
    ow_i8_top_tile(&tile, task, column, 0, tiling->problem.k & -OW_I8_ROW_PADDING);
    tile.rows = (int)task->rows;
    tile.b = packed_panel(task->gemm, column);
    tile.b_stride = ow_i8_panel_bytes(tier, tiling->problem.k);
    tiling->micro.gemv_split_k(&tile);
    return tile.depth;
}

static void multiply_packed_panel(const ow_i8_task *task, int64_t column) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int nr = tiling->tier->nr;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    const int64_t k_end = tiling->problem.k;
    const char *panel = packed_panel(task->gemm, column);
    int64_t k = gemv_split_k(task, column);
    do { /* at least once, for the epilogue */
        panel_tile storage;
        ow_i8_tile *tile = begin_panel(&storage, task, column, k, ow_min(tiling->kc, k_end - k));
        tile->b = panel + k * nr;
        tile->prefetch = packed_prefetch(tiling, tile->b, split.count);
        for (int t = 0; t < split.count; t++) {
            tile->rows = height_of(split, t);
            multiply_tile(task->gemm, tile);
            next_tile(tile, nr);
        }
        k += tile->depth;
    } while (k < k_end);
}

void ow_i8_gemm_packed(const ow_i8_task *task) {
    const ow_i8_tiling *tiling = task->gemm->tiling;
    const int nr = tiling->tier->nr;
    if (task->rows == 1 && task->columns > nr && tiling->micro.gemv_panels)
        gemv_panels(task);
    else
        for (int64_t c = 0; c < task->columns; c += nr)
            multiply_packed_panel(task, task->column + c);
}

/* ---- Plain weights ---- */

void ow_i8_gemm_repacked(const ow_i8_task *task) {
    const ow_i8_gemm *gemm = task->gemm;
    const ow_i8_tiling *tiling = gemm->tiling;
    const int nr = tiling->tier->nr;
    const row_split split = split_rows(task->rows, tiling->tier->mr);
    const int64_t k_end = tiling->problem.k, end = task->column + task->columns;
    const bool is_row_major = tiling->problem.b_layout == OW_I8_ROW_MAJOR;
    const int64_t rows_per_tile =
        ow_ceil_div(tiling->kc, ow_ceil_div(task->columns, nr) * split.count);
    /* If so, the next task's columns are one stream, which the tiles prefetch. */
    const bool columns_adjoin =
        gemm->b.k_stride == 1 && (uint64_t)gemm->b.n_stride <= 2 * (uint64_t)k_end;
    const int next_columns = (int)ow_min(nr, tiling->nc);
    char *panel = task->scratch.panel;

    int64_t k = 0;
    do { /* at least once, for the epilogue */
        const int64_t depth = ow_min(tiling->kc, k_end - k);
        /* The next slice of a row-major B lies below this one, or at the top of the next task. */
        const int64_t next_column = k + depth < k_end ? task->column : end;
        int64_t next_k = k + depth < k_end ? k + depth : 0;
        for (int64_t column = task->column; column < end; column += nr) {
            panel_tile storage;
            ow_i8_tile *tile = begin_panel(&storage, task, column, k, depth);
            ow_i8_pack_panel(tiling->tier, panel, &gemm->b, k, depth, column, tile->columns);
            tile->b = panel;
            tile->prefetch.address = (uintptr_t)panel;
            if (columns_adjoin)
                tile->prefetch =
                    shared_prefetch((uintptr_t)gemm->b.data +
                                        (uintptr_t)(end * gemm->b.n_stride + k * next_columns),
                                    next_columns, split.count);
            for (int t = 0; t < split.count; t++, next_k += rows_per_tile) {
                if (is_row_major)
                    prefetch_rows(task, next_column, next_k, rows_per_tile);
                tile->rows = height_of(split, t);
                multiply_tile(gemm, tile);
                next_tile(tile, nr);
            }
        }
        k += depth;
    } while (k < k_end);
}
