#include "gemm/float/tiles/bf16_pairs.h"

#include "ops/attention/product_body.h"

const ow_attention_multiplier ow_attention_avx512_bf16 = {OW_ISA_AVX512_BF16, 2, 4 * VF_LANES,
                                                          multiply};
