/* Functions of one element, for references. */
#ifndef OW_REFERENCE_SCALAR_H
#define OW_REFERENCE_SCALAR_H

#include <math.h>

#include "base/element.h"

static inline double ow_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double ow_silu(double x) {
    return x / (1 + exp(-x));
}

static inline double ow_silu_slope(double x) {
    return (1 + x / (1 + exp(x))) / (1 + exp(-x));
}

static inline double ow_get_or_zero(const ow_view *view, int64_t index) {
    return view ? ow_get(view, index) : 0;
}

#endif
