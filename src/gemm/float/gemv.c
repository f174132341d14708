/* The macro-kernels for few rows, which read B in place. */
#include "gemm/float/kernels.h"
#include "gemm/split.h"

static ow_float_gemv gemv_of(const ow_float_slice *slice, const ow_block *b, int64_t offset,
                             int columns) {
    return (ow_float_gemv){.rows = (int)slice->block.rows,
                           .columns = columns,
                           .depth = slice->depth,
                           .a = slice->a,
                           .a_stride = slice->a_stride,
                           .b = *b,
                           .sums = slice->scratch.sums + offset,
                           .sums_stride = slice->gemm->tiling->sums_stride,
                           .accumulates = slice->k > 0};
}

/* ---- B dense in k: dot products ---- */

static int dot_columns(const ow_float_tier *tier, int rows) {
    return rows == 1 ? OW_FLOAT_MAX_DOT_COLUMNS : tier->dot_columns;
}

/* Moves to the top tile of up to `width` of the columns first, first + sums_spacing, ... It sets
 * single fields: a copy of the struct for each tile would cost a short row a fifth of its time. */
OW_INLINE void move_to(ow_float_dots *dots, const ow_float_gemv *all, int64_t first, int width) {
    const int64_t spacing = dots->sums_spacing;
    dots->gemv.columns = first + (width - 1) * spacing < all->columns
                             ? width
                             : ow_ceil_div(all->columns - first, spacing);
    dots->gemv.a = all->a;
    dots->gemv.b.data = all->b.data + first * all->b.row_stride;
    dots->gemv.sums = all->sums + first;
    dots->gemv.rows = 0;
}

OW_INLINE void move_down(ow_float_gemv *gemv, int rows) {
    gemv->a += gemv->rows * gemv->a_stride;
    gemv->sums += gemv->rows * gemv->sums_stride;
    gemv->rows = rows;
}

/* Tile i takes the columns i, i + spacing, i + 2 * spacing, ..., so that each stream goes on
 * unbroken in tile i + 1. Two tiles of rows, which read the same columns in turn, prefetch half of
 * the next ones each. */
void ow_float_gemv_dots(ow_float_slice *slice, const ow_block *b, int64_t offset, int columns) {
    const ow_float_tier *tier = slice->gemm->tiling->tier;
    const ow_float_gemv all = gemv_of(slice, b, offset, columns);
    const row_split split = split_rows(all.rows, tier->dot_rows);
    const int width = dot_columns(tier, all.rows);
    const int64_t spacing = ow_ceil_div(columns, width);
    const int64_t bytes = all.depth * ow_dtype_size(b->dtype);
    ow_float_dots dots = {all, .sums_spacing = spacing, .advance = OW_CACHE_LINE / split.count};
    dots.gap = dots.gemv.b.row_stride = spacing * b->row_stride;
    for (int64_t first = 0; first < spacing; first++) {
        move_to(&dots, &all, first, width);
        for (int t = 0; t < split.count; t++) {
            const int64_t lead =
                split.count == 1 ? OW_STREAM_LEAD : b->row_stride + t * bytes / split.count;
            dots.address = (uintptr_t)dots.gemv.b.data + (uintptr_t)lead;
            move_down(&dots.gemv, height_of(split, t));
            tier->dot(&dots);
        }
    }
}

/* A tile takes neighbouring columns and prefetches the next ones: as one stream, if nothing lies
 * between them. */
void ow_float_gemv_dots_one_stream(ow_float_slice *slice, const ow_block *b, int64_t offset,
                                   int columns) {
    const ow_float_tiling *tiling = slice->gemm->tiling;
    const ow_float_tier *tier = tiling->tier;
    const ow_float_gemv all = gemv_of(slice, b, offset, columns);
    const row_split split = split_rows(all.rows, tier->dot_rows);
    const int width = dot_columns(tier, all.rows);
    const bool columns_adjoin = b->row_stride == all.depth * ow_dtype_size(b->dtype);
    const int64_t gap = columns_adjoin ? OW_CACHE_LINE : b->row_stride;
    ow_float_dots dots = {all, .sums_spacing = 1,
                          .gap = all.rows == 1 ? tiling->one_stream_gap : gap,
                          .advance = (columns_adjoin ? width : 1) * OW_CACHE_LINE};
    for (int64_t first = 0; first < columns; first += width) {
        move_to(&dots, &all, first, width);
        dots.address = (uintptr_t)dots.gemv.b.data + (uintptr_t)width * (uintptr_t)b->row_stride;
        for (int t = 0; t < split.count; t++) {
            move_down(&dots.gemv, height_of(split, t));
            (all.rows == 1 ? tier->dot_one_stream : tier->dot)(&dots);
        }
    }
}

/* ---- B dense in n: axpys ---- */

void ow_float_gemv_axpys(ow_float_slice *slice, const ow_block *b, int64_t offset, int columns) {
    const ow_float_gemv gemv = gemv_of(slice, b, offset, columns);
    slice->gemm->tiling->tier->axpy(&gemv);
}

void ow_float_gemv_axpys_one_stream(ow_float_slice *slice, const ow_block *b, int64_t offset,
                                    int columns) {
    const ow_float_gemv gemv = gemv_of(slice, b, offset, columns);
    slice->gemm->tiling->tier->axpy_one_stream(&gemv);
}
