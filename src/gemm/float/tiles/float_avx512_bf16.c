/* Float tiles on vdpbf16ps: 32 multiply-adds each, two a cycle, 6 cycles of latency.
 * The instruction takes subnormal inputs and sums for zero. */
#ifndef __AVX512BF16__
#error "this file needs the flags of its tier"
#endif

#include "simd/simd.h"

enum { WORD_DEPTH = 2 };

/* As assembly, because gcc copies the accumulator around the intrinsic. */
OW_INLINE vf multiply_add(vf sum, vf a, vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "gemm/float/tiles/body.h"

const ow_float_tier ow_float_avx512_bf16 = {
    .isa = OW_ISA_AVX512_BF16,
    .word_depth = WORD_DEPTH,
    .mr = MR,
    .nr = NR,
    .dot_rows = DOT_ROWS,
    .dot_columns = DOT_COLUMNS,
    .macs_per_cycle = 4 * VF_LANES,
    .tile = panel_tile,
    .dots = dot_tiles,
    .sweep = sweep_tiles,
};
