/* The macro-kernels, each of which works through one task. */
#include "gemm/lowbit/lowbit.h"
#include "gemm/split.h"

enum { COLUMNS = OW_LOWBIT_COLUMNS };

typedef struct task {
    const ow_lowbit_product *product;
    const char *a;
    int64_t rows, panels;
    const char *b; /* the first panel */
    ow_lowbit_scratch scratch;
} task;

static const char *panel_of(const ow_lowbit_product *product, int64_t column) {
    const ow_lowbit_matrix *matrix = &product->matrix;
    return product->packed + matrix->panels_at + column / COLUMNS * matrix->panel_bytes;
}

/* All rows times the task's panel p, from k on. */
static ow_lowbit_tile top_tile(const task *t, int64_t p, int64_t k, int64_t depth) {
    const ow_lowbit_product *product = t->product;
    const ow_lowbit_matrix *matrix = &product->matrix;
    return (ow_lowbit_tile){
        .rows = (int)t->rows,
        .panels = 1,
        .depth = depth,
        .a = t->a,
        .a_stride = product->row_bytes,
        .matrix = matrix,
        .b = ow_lowbit_cursor_at(matrix, t->b + p * matrix->panel_bytes, k),
        .b_stride = matrix->panel_bytes,
        .totals = t->scratch.totals.data + p * COLUMNS,
        .totals_stride = t->scratch.totals.stride,
        .totals_gap = COLUMNS,
        .accumulates = k > 0,
    };
}

/* ---- Few rows, in place ---- */

/* Tile i takes the panels i, i + spacing, i + 2 * spacing, ..., so that each stream goes on
 * unbroken in tile i + 1. The panels that remain go one by one. */
static void gemv(const task *t, ow_lowbit_micro_kernel *kernel, int streams) {
    const ow_lowbit_matrix *matrix = &t->product->matrix;
    const int64_t spacing = t->panels / streams;
    const int64_t lines_per_prefetch = t->product->tiling->prefetches_each_line ? 1 : 4;
    for (int64_t i = 0; i < t->panels - spacing * (streams - 1); i++) {
        const int64_t p = i < spacing ? i : i + spacing * (streams - 1);
        ow_lowbit_tile tile = top_tile(t, p, 0, matrix->depth);
        tile.panels = i < spacing ? streams : 1;
        tile.b_stride = spacing * matrix->panel_bytes;
        tile.totals_gap = spacing * COLUMNS;
        tile.prefetch.mask = (uintptr_t)(-lines_per_prefetch * OW_CACHE_LINE);
        kernel(&tile);
    }
}

/* ---- Many rows ---- */

/* What `expand` makes of a slice. */
static ow_lowbit_matrix expanded_matrix(const ow_lowbit_matrix *matrix) {
    return ow_lowbit_matrix_of(&(ow_lowbit_header){.group_size = matrix->scale_block,
                                                   .kind = OW_LOWBIT_U8,
                                                   .scale_type = OW_LOWBIT_SCALE_F32});
}

static void expand(const task *t, ow_lowbit_tile *tile, const ow_lowbit_matrix *bytes) {
    const ow_lowbit_tier *tier = t->product->tiling->tier;
    const bool is_narrow = t->product->is_narrow;
    const int64_t panel_stride = is_narrow ? OW_LOWBIT_LINE : t->scratch.expanded_stride;
    const int64_t line_stride = OW_LOWBIT_LINE * (is_narrow ? tile->panels : 1);
    for (int p = 0; p < tile->panels; p++) {
        const ow_lowbit_cursor from = {tile->b.prefix + p * tile->b_stride,
                                       tile->b.codes + p * tile->b_stride, tile->b.left};
        tier->expand(t->scratch.expanded + p * panel_stride, line_stride, tile->matrix, from,
                     tile->depth, is_narrow ? tier->offset : 128);
    }
    tile->matrix = bytes;
    tile->b = ow_lowbit_cursor_at(bytes, t->scratch.expanded, 0);
    tile->b_stride = panel_stride;
}

/* Where the next slice starts: that of the next panels, of the next k, or of the next task. */
static uintptr_t next_slice(const task *t, int64_t next_p, int64_t k, int64_t next_k) {
    const ow_lowbit_matrix *matrix = &t->product->matrix;
    if (next_p == t->panels) {
        k = next_k < matrix->depth ? next_k : 0;
        next_p = k ? 0 : next_p;
    }
    const int64_t within = ow_lowbit_cursor_at(matrix, t->b, k).codes - t->b - matrix->prefix_bytes;
    return (uintptr_t)t->b + (uintptr_t)(next_p * matrix->panel_bytes + within);
}

/* One slice of some panels, from the top of the block down. The first tiles share the prefetching
 * of the next slice: so many that memory keeps up, and the others are spared the instructions. */
static void multiply_tiles(const task *t, ow_lowbit_tile *tile, row_split split, int64_t k) {
    enum { PREFETCHING_TILES = 8 };
    const ow_lowbit_product *product = t->product;
    const ow_lowbit_tier *tier = product->tiling->tier;
    const int64_t runs_before = k >> __builtin_ctzll((uint64_t)product->run);
    const int64_t bytes_before = k * product->a_size + runs_before * (int64_t)sizeof(ow_lowbit_run);
    const int prefetching = (int)ow_min(split.count, PREFETCHING_TILES);
    const int64_t advance = ow_ceil_div(product->matrix.panel_bytes,
                                        prefetching * product->matrix.depth / OW_LOWBIT_MIN_BLOCK);
    const char *a = t->a;
    for (int i = 0; i < split.count; i++) {
        tile->prefetch.advance = i < prefetching ? advance : 0;
        tile->rows = height_of(split, i);
        tile->a = a + tile->rows * bytes_before;
        (product->is_narrow ? tier->gemm_narrow : tier->gemm_wide)(tile);
        a += tile->rows * product->row_bytes;
        tile->totals += tile->rows * tile->totals_stride;
        tile->prefetch.address += (uintptr_t)(advance * tile->depth / OW_LOWBIT_MIN_BLOCK);
    }
}

static void gemm(const task *t) {
    const ow_lowbit_product *product = t->product;
    const ow_lowbit_matrix *matrix = &product->matrix, bytes = expanded_matrix(matrix);
    const ow_lowbit_tier *tier = product->tiling->tier;
    const row_split split = split_rows(t->rows, tier->mr);
    for (int64_t k = 0; k < matrix->depth; k += product->tiling->kc) {
        const int64_t depth = ow_min(product->tiling->kc, matrix->depth - k);
        for (int64_t p = 0; p < t->panels;) {
            ow_lowbit_tile tile = top_tile(t, p, k, depth);
            tile.panels = t->panels - p >= tier->panels ? tier->panels : 1;
            tile.prefetch.address = next_slice(t, p + tile.panels, k, k + depth);
            tile.prefetch.gap = matrix->panel_bytes;
            if (matrix->header.kind == OW_LOWBIT_U4)
                expand(t, &tile, &bytes);
            multiply_tiles(t, &tile, split, k);
            p += tile.panels;
        }
    }
}

/* ---- Many rows of floats ---- */

ow_block ow_lowbit_widen_block(const ow_lowbit_product *product, char *buffer, int64_t column,
                               int64_t columns, int64_t k, int64_t depth,
                               bool applies_channel_scale) {
    const ow_lowbit_matrix *matrix = &product->matrix;
    const int64_t first_column = column / COLUMNS * COLUMNS;
    const int64_t first_k = k / OW_LOWBIT_MIN_BLOCK * OW_LOWBIT_MIN_BLOCK;
    const int64_t width = ow_round_up(column + columns, COLUMNS) - first_column;
    const int64_t stride = ow_skewed_stride(width * OW_WORD);
    const ow_block panels = {buffer, OPW_FLOAT32, OW_WORD, stride};
    if (!buffer)
        return panels;
    for (int64_t j = first_column; j < column + columns; j += COLUMNS)
        product->tiling->widener->widen(
            (float *)buffer + (j - first_column), stride / OW_WORD, matrix,
            ow_lowbit_cursor_at(matrix, panel_of(product, j), first_k),
            ow_round_up(k + depth, OW_LOWBIT_MIN_BLOCK) - first_k,
            applies_channel_scale ? ow_lowbit_channel_scales(product, j) : NULL);
    return ow_block_from(panels, column - first_column, k - first_k);
}

/* An ow_float_fetch. */
static ow_block fetch_weights(const void *product, int64_t column, int64_t columns, int64_t k,
                              int64_t depth, char *buffer) {
    return ow_lowbit_widen_block(product, buffer, column, columns, k, depth, false);
}

static ow_floats float_gemm(const ow_lowbit_product *product, const char *a, ow_float_range block,
                            char *scratch) {
    const ow_float_gemm floats = {
        .tiling = &product->tiling->floats,
        .a.matrix = {(char *)a, OPW_FLOAT32, product->row_bytes, OW_WORD},
        .b = {.fetch = fetch_weights, .source = product},
    };
    return (ow_floats){ow_float_block(&floats, block, product->matrix.header.k, scratch),
                       floats.tiling->sums_stride};
}

ow_floats ow_lowbit_multiply(const ow_lowbit_product *product, const char *a, int64_t rows,
                             int64_t column, int64_t columns, char *scratch) {
    const ow_lowbit_tiling *tiling = product->tiling;
    const ow_lowbit_tier *tier = tiling->tier;
    if (product->is_float && !tiling->is_gemv)
        return float_gemm(product, a, (ow_float_range){0, rows, column, columns}, scratch);

    OW_ASSUME(scratch);
    const task t = {product,
                    a,
                    rows,
                    ow_ceil_div(columns, COLUMNS),
                    panel_of(product, column),
                    ow_lowbit_lay_out(&(ow_arena){scratch, 0}, tiling)};
    const int streams = !tiling->has_many_streams ? 1
                        : rows == 1               ? OW_LOWBIT_STREAMS
                                                  : tier->panels;
    if (product->matrix.depth == 0)
        memset(t.scratch.totals.data, 0, (size_t)(rows * t.scratch.totals.stride) * sizeof(float));
    else if (product->is_float)
        gemv(&t, tiling->widener->few_rows,
             rows == 1 ? OW_LOWBIT_STREAMS : tiling->widener->panels);
    else if (tiling->is_gemv && (product->is_narrow || product->matrix.header.kind == OW_LOWBIT_U8))
        gemv(&t, tier->gemv, streams);
    else
        gemm(&t);
    ow_arena_release(scratch, tiling->scratch_bytes);
    return t.scratch.totals;
}
