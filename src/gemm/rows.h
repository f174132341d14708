/* The rows that a product reads or writes: those of a tensor, of a workspace, or gathered ones. */
#ifndef OW_GEMM_ROWS_H
#define OW_GEMM_ROWS_H

#include "base/arena.h"
#include "simd/convert.h"

typedef struct ow_rows {
    ow_span top;
    int64_t stride; /* in bytes */
    int64_t first;  /* the number of the top row, where the memory holds only a range of rows */

    /* Unless `divisor` is 0, row r is the stored row index[r] / divisor. A plan needs no index. */
    int64_t divisor;
    const int64_t *index;

    const ow_view *view; /* only for a tensor whose rows are not one stride apart */
} ow_rows;

/* Of a tensor [..., columns]. */
static inline ow_rows ow_rows_of(const ow_view *view) {
    ow_rows rows = {{view->data, view->dtype, ow_view_column_stride(view)},
                    .stride = view->stride[0]};
    if (view->rank != 2 && !ow_view_merge_axes(view, view->rank - 1, &rows.stride))
        rows.view = view;
    return rows;
}

/* Row r is row index[r] / divisor of a matrix. */
static inline ow_rows ow_rows_gathered(const ow_view *matrix, const int64_t *index,
                                       int64_t divisor) {
    return (ow_rows){ow_span_of(matrix, 0), matrix->stride[0], .divisor = divisor, .index = index};
}

/* Dense rows in a workspace. */
static inline ow_rows ow_rows_in(char *memory, opw_dtype dtype, int64_t columns) {
    const int64_t size = ow_dtype_size(dtype);
    return (ow_rows){{memory, dtype, size}, .stride = ow_skewed_stride(columns * size)};
}

static inline ow_rows ow_rows_take(ow_arena *arena, int64_t count, opw_dtype dtype,
                                   int64_t columns) {
    ow_rows rows = ow_rows_in(NULL, dtype, columns);
    rows.top.data = ow_arena_take(arena, count, rows.stride);
    return rows;
}

/* Whether consecutive rows lie `stride` apart, so that an engine can read them in place. */
static inline bool ow_rows_are_strided(const ow_rows *rows) {
    return !rows->divisor && !rows->view;
}

static inline ow_span ow_row(const ow_rows *rows, int64_t r) {
    if (rows->view)
        return ow_span_of(rows->view, r);
    ow_span row = rows->top;
    row.data += (rows->divisor ? rows->index[r] / rows->divisor : r - rows->first) * rows->stride;
    return row;
}

#endif
