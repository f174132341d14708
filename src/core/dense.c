#include "core/dense.h"

#include <stdlib.h>

#include "core/element.h"
#include "core/status.h"

double *ow_dense_zeros(int64_t rows, int64_t columns) {
    size_t count;
    if (__builtin_mul_overflow((size_t)rows, (size_t)columns, &count))
        return NULL;
    return calloc(count ? count : 1, sizeof(double));
}

static void add_multiple(double *restrict to, double factor, const double *restrict from,
                         int64_t count) {
    for (int64_t j = 0; j < count; j++)
        to[j] += factor * from[j];
}

void ow_dense_multiply(double *c, const double *a, int64_t a_row, int64_t a_column, const double *b,
                       int64_t m, int64_t n, int64_t k) {
    enum { COLUMNS = 512, DEPTH = 48 }; /* a block of b that stays in L2 */
    for (int64_t j = 0; j < n; j += COLUMNS)
        for (int64_t first = 0; first < k; first += DEPTH)
            for (int64_t i = 0; i < m; i++)
                for (int64_t at = first; at < ow_min(first + DEPTH, k); at++)
                    add_multiple(c + i * n + j, a[i * a_row + at * a_column], b + at * n + j,
                                 ow_min(COLUMNS, n - j));
}

static void place_doubles(ow_view *view, double *values) {
    int64_t stride = sizeof(double);
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        view->stride[axis] = stride;
        stride *= view->numel ? view->shape[axis] : 1;
    }
    view->dtype = OPW_FLOAT64;
    view->data = (char *)values;
}

opw_status ow_dense_accumulate(const ow_call *call, opw_status (*body)(const ow_call *call)) {
    const int first = call->op->info.input_count, end = ow_tensor_count(call->op);
    int64_t start[OW_MAX_TENSORS + 1] = {0};
    for (int i = first; i < end; i++)
        start[i + 1] = start[i] + (ow_call_tensor(call, i) ? call->tensor[i].numel : 0);
    double *values = ow_dense_zeros(1, start[end]);
    if (!values)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, call->op->info.name,
                       "no memory for the results as doubles");
    ow_call wide = *call;
    for (int i = first; i < end; i++)
        if (ow_call_tensor(call, i))
            place_doubles(&wide.tensor[i], values + start[i]);
    const opw_status status = body(&wide);
    for (int i = first; status == OPW_OK && i < end; i++)
        for (int64_t at = start[i]; at < start[i + 1]; at++)
            ow_set(&call->tensor[i], at - start[i], values[at]);
    free(values);
    return status;
}
