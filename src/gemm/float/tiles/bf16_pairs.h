/* The multiply_add of rank1.h on words of two bf16, for a file of the tier avx512_bf16. */
#ifndef OW_GEMM_FLOAT_TILES_BF16_PAIRS_H
#define OW_GEMM_FLOAT_TILES_BF16_PAIRS_H

#include "simd/simd.h"

/* As assembly, because gcc copies the accumulator around the intrinsic. */
OW_INLINE vf multiply_add(vf acc, vf a, vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    return acc;
}

#endif
