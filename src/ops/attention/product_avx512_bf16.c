#include "simd/simd.h"

/* As assembly, because gcc copies the accumulator around the intrinsic. */
OW_INLINE vf multiply_add(vf acc, vf a, vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    return acc;
}

#include "ops/attention/product_body.h"

const ow_attention_multiplier ow_attention_avx512_bf16 = {OW_ISA_AVX512_BF16, 2, 4 * VF_LANES,
                                                          multiply};
