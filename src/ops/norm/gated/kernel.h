/* rmsnorm_gated and its gradient. A worker stages a row as a row for each of its groups. */
#ifndef OW_OPS_NORM_GATED_KERNEL_H
#define OW_OPS_NORM_GATED_KERNEL_H

#include "core/call.h"
#include "simd/blocks.h"

/* Tensors that the call lacks are NULL. */
typedef struct ow_gated_norm {
    const ow_view *x, *weight, *bias, *z, *out;
    const ow_view *out_grad, *x_grad, *weight_grad, *bias_grad, *z_grad;
    int64_t rows, D, group, groups;
    double eps;
    bool gates_first;
} ow_gated_norm;

ow_gated_norm ow_gated_norm_of(const ow_call *call);

typedef struct ow_gated_norm_work {
    const ow_gated_norm *op;
    ow_floats weight, bias, dweight, dbias; /* a row for each group */
    ow_floats x, z, grad, sigmoid;          /* of one group */
    double *sums;                           /* [2, D]: of dweight and dbias */
} ow_gated_norm_work;

/* Either pass on one group of one row, in doubles. It needs `weight` and `bias` loaded. */
void ow_gated_norm_wide(const ow_gated_norm_work *work, int64_t row, int64_t group);

typedef struct ow_gated_norm_kernels {
    void (*forward)(const ow_gated_norm_work *work, int64_t first_row, int64_t end);
    void (*backward)(const ow_gated_norm_work *work, int64_t first_row, int64_t end);
} ow_gated_norm_kernels;

OW_SIMD_DECLARE(ow_gated_norm_kernels, ow_gated_norm_rows);

#endif
