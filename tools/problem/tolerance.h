/* What the `tolerance` of a declaration means, for the C tests and for `opwright verify`. */
#ifndef OW_TOOLS_TOLERANCE_H
#define OW_TOOLS_TOLERANCE_H

#include <math.h>

#include "base/base.h"

/* An upper bound on the ULP of a dtype at a value; 0 for float64 and the integers. */
static inline double ulp_bound(opw_dtype dtype, double value) {
    switch (dtype) {
    case OPW_BFLOAT16: return fmax(fabs(value) * 0x1p-7, 0x1p-133);
    case OPW_FLOAT16: return fmax(fabs(value) * 0x1p-10, 0x1p-24);
    case OPW_FLOAT32: return fmax(fabs(value) * 0x1p-23, 0x1p-149);
    default: return 0;
    }
}

/* The absolute error that `tolerance: [tolerance, roundings]` allows in a tensor of this magnitude,
 * before the rounding of each element to the dtype. */
static inline double tolerance_bound(double magnitude, opw_dtype dtype, double tolerance,
                                     int roundings) {
    return tolerance * magnitude + roundings * ulp_bound(dtype, magnitude) / 2;
}

#endif
