/* One tile of PReLU, forward or backward: result = x > 0 ? value : slope * value.
 * Forward, the value is x itself; backward it is the gradient, and x * value is summed too. */
#ifndef OW_OPS_ACTIVATION_PRELU_PRELU_KERNEL_H
#define OW_OPS_ACTIVATION_PRELU_PRELU_KERNEL_H

#include "ops/activation/prelu/prelu_space.h"
#include "simd/dispatch.h"

/* Columns are dense. The result and the sums (doubles, one per slope) may each be NULL. */
typedef struct ow_prelu_tile {
    opw_dtype dtype;
    int64_t rows, columns;
    bool slope_per_column; /* else one per row */
    bool is_forward;       /* the value is x */
    bool streams;          /* the result goes past the caches; its rows are whole cache lines */
    bool prefetches;       /* x and the others, into L1 */
    char *data[OW_PRELU_OPERANDS];
    int64_t row_stride[OW_PRELU_OPERANDS];
} ow_prelu_tile;

typedef struct ow_prelu_kernel {
    void (*run)(const ow_prelu_tile *tile);
} ow_prelu_kernel;

OW_SIMD_DECLARE(ow_prelu_kernel, ow_prelu_tiles);

#endif
