/* What the linear ops share. */
#ifndef OW_OPS_LINEAR_ROWS_H
#define OW_OPS_LINEAR_ROWS_H

#include "base/view.h"

/* The m of a layer from x [..., k] to out [..., n], or 0 if both are empty: then there may be
 * any number of rows, but none needs work. */
static inline int64_t ow_linear_rows(const ow_view *x, const ow_view *out) {
    const ow_view *tensor = out->numel ? out : x;
    return tensor->numel ? tensor->numel / tensor->shape[tensor->rank - 1] : 0;
}

#endif
