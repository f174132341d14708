#include "gemm/prefetch.h"

#include "base/dtype.h"

ow_prefetch_cursor ow_prefetch_cursor_over(ow_block block, int64_t rows, int64_t columns,
                                           int64_t issues) {
    const int64_t size = ow_dtype_size(block.dtype);
    const bool by_rows = block.column_stride == size;
    ow_prefetch_cursor cursor = {.span = (uintptr_t)block.data};
    if (block.data && (by_rows || block.row_stride == size)) {
        cursor.span_stride = by_rows ? block.row_stride : block.column_stride;
        cursor.span_bytes =
            (by_rows ? columns : rows) * size + (int64_t)(cursor.span % OW_CACHE_LINE);
        cursor.spans_left = by_rows ? rows : columns;
        cursor.lines =
            ow_ceil_div(cursor.spans_left * ow_ceil_div(cursor.span_bytes, OW_CACHE_LINE), issues);
    }
    return cursor;
}
