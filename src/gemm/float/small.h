/* Products of f32 matrices in a kernel's own scratch, on the float engine's inner loop. */
#ifndef OW_GEMM_FLOAT_SMALL_H
#define OW_GEMM_FLOAT_SMALL_H

#include "gemm/float/tile.h"

/* Lets a product skip work. A triangle includes the squares of `block` x `block` on its diagonal.
 */
typedef enum ow_triangle {
    OW_FULL,
    OW_LOWER_A,   /* A is zero above it */
    OW_UPPER_A,   /* A is zero below it */
    OW_LOWER_SUMS /* sums above it may be left as they were */
} ow_triangle;

/* sums = diag(factors) * start + A * B */
typedef struct ow_small_product {
    int64_t rows, columns, depth;
    ow_floats a, b, sums;
    bool a_is_transposed;
    const float *start;   /* with the stride of the sums, which it may be; NULL for zeros */
    const float *factors; /* NULL for ones */
    ow_triangle triangle;
    int64_t block;
} ow_small_product;

/* A product calls ow_prefetch_queue_issue about once for so many multiply-adds. */
enum { OW_SMALL_MACS_PER_ISSUE = 6144 };

typedef struct ow_small_multiplier {
    void (*multiply)(const ow_small_product *product, ow_prefetch_queue *queue);
} ow_small_multiplier;

OW_SIMD_DECLARE(ow_small_multiplier, ow_float_small);

#endif
