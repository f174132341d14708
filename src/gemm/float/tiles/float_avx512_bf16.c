/* Float micro-kernels on vdpbf16ps: 32 multiply-adds each, two a cycle, 6 cycles of latency.
 * The instruction flushes subnormal inputs and sums to zero. */
#ifndef __AVX512BF16__
#error "this file needs the flags of its tier"
#endif

#include "simd/simd.h"

enum { WORD_DEPTH = 2 };

/* As assembly, because gcc copies the accumulator around the intrinsic. */
OW_INLINE vf multiply_add(vf acc, vf a, vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    return acc;
}

#include "gemm/float/tiles/body.h"

const ow_float_tier ow_float_avx512_bf16 = {
    .isa = OW_ISA_AVX512_BF16, .macs_per_cycle = 4 * VF_LANES, OW_FLOAT_BODY};
