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

static inline const ow_attention_multiplier *ow_attention_multiplier_for(const ow_cpu *cpu,
                                                                         opw_dtype dtype) {
#ifdef OW_HAVE_AVX512_BF16
    if (dtype == OPW_BFLOAT16 && ow_cpu_has(cpu, OW_ISA_AVX512_BF16))
        return &ow_attention_avx512_bf16;
#endif
    (void)dtype;
    return OW_SIMD_SELECT(ow_attention_f32, cpu);
}

#endif
