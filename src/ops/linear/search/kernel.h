/* The search for scales and zeros.
 *
 * A vector lane is a row. No value leaves its lane and no multiply-add is fused, so the bits depend
 * on neither the ISA nor the rows beside it. */
#ifndef OW_OPS_LINEAR_SEARCH_KERNEL_H
#define OW_OPS_LINEAR_SEARCH_KERNEL_H

#include "generated/quant.h"
#include "simd/dispatch.h"

enum { OW_SEARCH_ROWS = 16 }; /* of a task: the most lanes that a vector has */

typedef struct ow_search_task {
    const ow_quantize_groups *op;
    float *weights;    /* one group of some rows, [inputs, lanes] */
    float *importance; /* of that group */
} ow_search_task;

typedef struct ow_search_kernels {
    void (*quantize)(const ow_search_task *task, int64_t first_row, int64_t end);
} ow_search_kernels;

OW_SIMD_DECLARE(ow_search_kernels, ow_search_rows);

#endif
