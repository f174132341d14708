/* The vector loop of PReLU, forward and backward. See space.h for the operands. */
#ifndef OW_OPS_ACTIVATION_PRELU_KERNEL_H
#define OW_OPS_ACTIVATION_PRELU_KERNEL_H

#include "ops/activation/prelu/space.h"
#include "simd/dispatch.h"

/* A matrix of each operand, with dense columns. Either the result or the sums may be NULL. */
typedef struct ow_prelu_plane {
    opw_dtype dtype;
    bool slope_per_column; /* else one per row */
    bool is_forward;       /* the value is x */
    bool is_nontemporal;   /* the stores of the result, whose rows are whole cache lines */
    bool prefetches;       /* the large operands, into L1 */
    int64_t rows, columns;
    int64_t row_stride[OW_PRELU_OPERANDS];
    char *data[OW_PRELU_OPERANDS];
} ow_prelu_plane;

typedef struct ow_prelu_kernels {
    void (*rectify)(const ow_prelu_plane *plane);
} ow_prelu_kernels;

OW_SIMD_DECLARE(ow_prelu_kernels, ow_prelu_planes);

#endif
