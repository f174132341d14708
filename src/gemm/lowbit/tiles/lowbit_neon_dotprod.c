/* Low-bit micro-kernels on sdot. */
#ifndef __ARM_FEATURE_DOTPROD
#error "this file needs the flags of its tier"
#endif

#include "simd/simd.h"

enum { MR = 6 };

OW_INLINE vi add_byte_products(vi acc, vi weights, vi a) {
    return vdotq_s32(acc, (int8x16_t)weights, (int8x16_t)a);
}

#include "gemm/lowbit/tiles/signed.h"

const ow_lowbit_tier ow_lowbit_neon_dotprod = {.isa = OW_ISA_NEON_DOTPROD, OW_LOWBIT_BODY};
