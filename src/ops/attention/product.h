/* Products of matrices of words (gemm/float/tile.h) in a task's scratch. */
#ifndef OW_OPS_ATTENTION_PRODUCT_H
#define OW_OPS_ATTENTION_PRODUCT_H

#include "simd/blocks.h"

/* sums = A * B, or sums * diag(factors) + A * B if it accumulates. */
typedef struct ow_attention_product {
    int64_t rows, columns, words;
    ow_floats a, b, sums;
    bool a_is_transposed, accumulates;
    const float *factors; /* NULL for ones */
} ow_attention_product;

typedef struct ow_attention_multiplier {
    ow_isa isa;
    int word_depth, macs_per_cycle;
    void (*multiply)(const ow_attention_product *product);
} ow_attention_multiplier;

OW_SIMD_DECLARE(ow_attention_multiplier, ow_attention_f32);
extern const ow_attention_multiplier ow_attention_avx512_bf16;

#endif
