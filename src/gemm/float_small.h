/* Products of f32 matrices in a kernel's own scratch, on the tiles of the float engine. */
#ifndef OW_GEMM_FLOAT_SMALL_H
#define OW_GEMM_FLOAT_SMALL_H

#include "gemm/walks.h"

/* Lets a product skip work. A triangle includes the squares of `block` on its diagonal. */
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

/* For a tier of single words. Before each tile it prefetches a share of `ahead`. */
void ow_float_small(const ow_float_tier *tier, const ow_small_product *product, ow_walks *ahead);

static inline int64_t ow_float_small_tiles(const ow_float_tier *tier, int64_t rows,
                                           int64_t columns) {
    return ow_ceil_div(rows, tier->tile_rows) * ow_ceil_div(columns, tier->panel_width);
}

#endif
