/* One row of rmsnorm_rope, on dense floats. The kernels overwrite `x` and `grad`. */
#ifndef OW_OPS_NORM_ROPE_KERNEL_H
#define OW_OPS_NORM_ROPE_KERNEL_H

#include "simd/dispatch.h"

typedef struct ow_rope_row {
    int64_t width, pairs;
    double eps;
    opw_dtype dtype; /* to which the norm is rounded before the rotation */
    float *x, *weight, *cos, *sin, *grad;
} ow_rope_row;

typedef struct ow_rope_kernels {
    /* Leaves the result in `x`. */
    void (*forward)(const ow_rope_row *row);
    /* Leaves x's gradient in `grad`, and adds the weight's to `sums` unless that is NULL. */
    void (*backward)(const ow_rope_row *row, double *sums);
} ow_rope_kernels;

OW_SIMD_DECLARE(ow_rope_kernels, ow_rope_rows);

#endif
