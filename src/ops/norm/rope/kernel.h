/* rmsnorm_rope and its gradient:
 *
 *     for each range of rows                  a task
 *         for each row
 *             first sweep: x into scratch, and its squares
 *             forward, second sweep: the result
 *             backward, second sweep: the sums; third sweep: the gradient
 *
 * Backward, each task sums weight_grad in doubles, and those add up in order. */
#ifndef OW_OPS_NORM_ROPE_KERNEL_H
#define OW_OPS_NORM_ROPE_KERNEL_H

#include "base/view.h"
#include "simd/dispatch.h"

typedef struct ow_norm_rope {
    const ow_view *x, *weight, *cos, *sin;
    const ow_view *out_grad, *result, *weight_grad; /* each may be NULL */
    double eps;
} ow_norm_rope;

typedef struct ow_rope_task {
    const ow_norm_rope *op;
    opw_dtype dense; /* of the tensors [..., D]; see simd/spans.h */
    int64_t width, pairs;
    float *weight, *x;   /* [D] each */
    float *dn, *dweight; /* backward: [D] each */
    float *cos, *sin;    /* [2 * pairs] each */
    double *sums;        /* [D], or NULL */
} ow_rope_task;

typedef void ow_rope_kernel(const ow_rope_task *task, int64_t first_row, int64_t end);

typedef struct ow_rope_kernels {
    ow_rope_kernel *forward, *backward;
} ow_rope_kernels;

OW_SIMD_DECLARE(ow_rope_kernels, ow_rope_rows);

#endif
