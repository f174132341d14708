/* The definitions that references of other int8 ops build on. */
#ifndef OW_OPS_LINEAR_W8A8_REFERENCE_H
#define OW_OPS_LINEAR_W8A8_REFERENCE_H

#include "reference/dense.h"

/* The product of `quant_matmul` up to its bias, on arrays of doubles that serve many calls. */
typedef struct ow_reference_int8 {
    const ow_dense *dense;
    int64_t n, k;
    int64_t block_size, blocks; /* both 0 for a scale per token alone */
    double *a_scale, *a_block_scale;
    double *block_sums, *slab;
} ow_reference_int8;

ow_reference_int8 ow_reference_int8_for(ow_dense *dense, int64_t most_rows, int64_t n, int64_t k,
                                        int64_t block_size);

/* Replaces the values of `a` [m, k] by their codes, and sets the product's scales. */
void ow_reference_quantize_rows(const ow_reference_int8 *product, double *a, int64_t m);

/* out [m, n] = the exact sums of codes a [m, k] times plain or packed weights b [k, n], or with
 * blocks their total. `b_scale` and `a_scale` are left to the caller. */
void ow_reference_sum_int8(const ow_reference_int8 *product, double *out, const double *a,
                           const ow_view *b, int64_t m);

#endif
