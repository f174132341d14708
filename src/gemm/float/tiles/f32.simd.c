/* Float micro-kernels on f32 multiply-adds, for every dtype that has no instruction of its own. */
#include "simd/simd.h"

enum { WORD_DEPTH = 1 };

#define multiply_add vf_accumulate
#include "gemm/float/tiles/body.h"

const ow_float_tier OW_SIMD_NAME(ow_float_f32) = {
    .isa = OW_SIMD_ISA, .macs_per_cycle = 2 * VF_LANES, OW_FLOAT_BODY};
