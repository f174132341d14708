/* One block of ow_dense_multiply, built for each vector ISA. */
#ifndef OW_REFERENCE_PRODUCT_H
#define OW_REFERENCE_PRODUCT_H

#include "reference/dense.h"
#include "simd/dispatch.h"

enum { OW_PRODUCT_ROWS = 192, OW_PRODUCT_COLUMNS = 256 };

typedef struct ow_product {
    double *c;
    ow_factor a, b;
    int64_t m, n, k;
} ow_product;

/* Its job is an ow_product, and its items the blocks of c in row-major order. */
typedef struct ow_product_body {
    ow_dense_body *add_block;
} ow_product_body;

OW_SIMD_DECLARE(ow_product_body, ow_product_block);

#endif
