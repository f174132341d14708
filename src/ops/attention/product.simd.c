#include "simd/simd.h"

#define multiply_add vf_accumulate
#include "ops/attention/product_body.h"

const ow_attention_multiplier OW_SIMD_NAME(ow_attention_f32) = {OW_SIMD_ISA, 1, 2 * VF_LANES,
                                                                multiply};
