/* rmsnorm_gated and its gradient. With u = x, or x * act(z) if the gate comes first:
 *
 *     for each range of rows                  a task
 *         for each row, and group of channels
 *             first sweep: sigmoid(z), the sum of u^2, and backward its dot with the gradient
 *             second sweep, from cache: the results
 *
 * Backward, each task sums dweight and dbias in doubles, and those add up in order. */
#ifndef OW_OPS_NORM_GATED_KERNEL_H
#define OW_OPS_NORM_GATED_KERNEL_H

#include "ops/norm/gated/call.h"
#include "simd/blocks.h"

typedef struct ow_gated_norm_task {
    const ow_gated_norm *op;
    ow_floats weight, bias, dweight, dbias; /* a row for each group */
    ow_floats x, z, grad; /* stage one group of a strided tensor, or of its gradient */
    ow_floats sigmoid;
    double *sums; /* [2, D]: of dweight and dbias */
} ow_gated_norm_task;

/* Either pass on one group of one row, in doubles. It needs `weight` and `bias` loaded. */
void ow_gated_norm_float64(const ow_gated_norm_task *task, int64_t row, int64_t group);

typedef struct ow_gated_norm_kernels {
    void (*forward)(const ow_gated_norm_task *task, int64_t first_row, int64_t end);
    void (*backward)(const ow_gated_norm_task *task, int64_t first_row, int64_t end);
} ow_gated_norm_kernels;

OW_SIMD_DECLARE(ow_gated_norm_kernels, ow_gated_norm_rows);

#endif
