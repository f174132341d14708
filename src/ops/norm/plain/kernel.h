/* rmsnorm, layer_norm and their gradients:
 *
 *     for each range of rows                  a task
 *         for each row
 *             first sweep: u = input_scale * input + residual into scratch, and its moments
 *             forward, second sweep: the result
 *             backward, second sweep: the sums; third sweep: the gradients
 *
 * Forward, all tensors are read where they lie, the weight too, so one token pays for no copy.
 * Backward, each task sums dweight and dbias in doubles, and those add up in order. */
#ifndef OW_OPS_NORM_PLAIN_KERNEL_H
#define OW_OPS_NORM_PLAIN_KERNEL_H

#include "ops/norm/plain/call.h"
#include "simd/dispatch.h"

typedef struct ow_norm_task {
    const ow_norm *op;
    opw_dtype dense;            /* of the tensors [..., D]; see simd/spans.h */
    bool has_dense_parameters;  /* in that dtype */
    float *u, *dweight, *dbias; /* [D] each, or NULL if not needed */
    float *weight;              /* backward: a copy in floats, or NULL without a weight */
    double *sums;               /* [2, D]: of dweight and dbias, or NULL */
} ow_norm_task;

typedef void ow_norm_kernel(const ow_norm_task *task, int64_t first_row, int64_t end);

typedef struct ow_norm_kernels {
    ow_norm_kernel *forward, *backward;
} ow_norm_kernels;

OW_SIMD_DECLARE(ow_norm_kernels, ow_norm_rows);

#endif
