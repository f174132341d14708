/* Low-bit micro-kernels on smull. No activation is -128, so two products fit an int16. */
#ifndef OW_TIER_NEON
#error "this file needs the flags of its tier"
#endif

#include "simd/simd.h"

enum { MR = 5 };

OW_INLINE vi add_byte_products(vi acc, vi weights, vi a) {
    const int8x16_t w = (int8x16_t)weights, q = (int8x16_t)a;
    return vpadalq_s16(acc,
                       vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(q)), vmull_high_s8(w, q)));
}

#include "gemm/lowbit/tiles/signed.h"

const ow_lowbit_tier ow_lowbit_neon = {.isa = OW_ISA_NEON, OW_LOWBIT_BODY};
