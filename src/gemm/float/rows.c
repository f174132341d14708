#include "gemm/float/rows.h"

static ow_block gather_rows(const void *source, int64_t first, int64_t count, int64_t k,
                            int64_t depth, char *buffer) {
    const ow_view *view = source;
    const int64_t size = ow_dtype_size(view->dtype), stride = ow_view_column_stride(view);
    for (int64_t r = 0; buffer && r < count; r++)
        ow_copy_strided(buffer + r * depth * size, size, ow_view_row(view, first + r) + k * stride,
                        stride, depth, size);
    return (ow_block){buffer, view->dtype, depth * size, size};
}

ow_float_operand ow_float_rows(const ow_view *view) {
    int64_t stride;
    if (!ow_view_merge_axes(view, view->rank - 1, &stride))
        return (ow_float_operand){.fetch = gather_rows, .source = view};
    return (ow_float_operand){
        .matrix = {view->data, view->dtype, stride, ow_view_column_stride(view)}};
}

ow_float_traits ow_float_rows_traits(const ow_view *view) {
    const ow_float_operand rows = ow_float_rows(view);
    const bool gathers = rows.fetch, is_dense = ow_view_rows_are_dense(view);
    return (ow_float_traits){view->dtype, gathers || is_dense, gathers, .cycles = gathers ? 0.2 : 0,
                             .row_stride = rows.matrix.row_stride};
}

void ow_float_store_rows(const void *sink, ow_float_range block, float *sums, int64_t stride) {
    const ow_float_store *store = sink;
    for (int64_t r = 0; r < block.rows; r++)
        ow_narrow(store->convert,
                  ow_span_from(ow_span_of(store->view, block.row + r), block.column),
                  sums + r * stride, block.columns);
}
