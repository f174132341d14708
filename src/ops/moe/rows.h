/* Rows of floats as the family moves them about. */
#ifndef OW_OPS_MOE_ROWS_H
#define OW_OPS_MOE_ROWS_H

#include "simd/convert.h"

/* A matrix under the row numbers of a sort by expert. */
typedef struct ow_rows {
    ow_span top;
    int64_t stride;
    int64_t first; /* the number of the top row, if the matrix holds only some */
    int64_t k;     /* unless 0, row r is that of the token route[r] / k */
    const int64_t *route;
} ow_rows;

static inline ow_rows ow_rows_of(const ow_view *matrix) {
    return (ow_rows){.top = ow_span_of(matrix, 0), .stride = matrix->stride[0]};
}

static inline ow_rows ow_rows_of_tokens(const ow_view *tokens, const int64_t *route, int64_t k) {
    return (ow_rows){ow_span_of(tokens, 0), tokens->stride[0], 0, k, route};
}

/* Dense rows in a workspace. */
static inline ow_rows ow_rows_in(char *memory, opw_dtype dtype, int64_t columns) {
    const int64_t size = ow_dtype_size(dtype);
    return (ow_rows){.top = {memory, dtype, size}, .stride = ow_skewed_stride(columns * size)};
}

static inline int64_t ow_rows_bytes(int64_t rows, opw_dtype dtype, int64_t columns) {
    return rows * ow_skewed_stride(columns * ow_dtype_size(dtype));
}

static inline ow_span ow_row(const ow_rows *rows, int64_t r) {
    ow_span row = rows->top;
    row.data += (rows->k ? rows->route[r] / rows->k : r - rows->first) * rows->stride;
    return row;
}

#endif
