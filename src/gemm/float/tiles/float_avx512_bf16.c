/* Float micro-kernels on vdpbf16ps: 32 multiply-adds each, two a cycle, 6 cycles of latency.
 * The instruction flushes subnormal inputs and sums to zero. */
#ifndef __AVX512BF16__
#error "this file needs the flags of its tier"
#endif

#include "gemm/float/tiles/bf16_pairs.h"

enum { WORD_DEPTH = 2 };

#include "gemm/float/tiles/body.h"

const ow_float_tier ow_float_avx512_bf16 = {
    .isa = OW_ISA_AVX512_BF16, .macs_per_cycle = 4 * VF_LANES, OW_FLOAT_BODY};
