/* int8 micro-kernels on sdot. A group of 4 k on the 6 x 16 tile is 24 of them on 10 loads. */
#ifndef __ARM_FEATURE_DOTPROD
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tiles/arm.h"
#include "gemm/int8/tiles/body.h"

const ow_i8_tier ow_i8_neon_dotprod = {
    .isa = OW_ISA_NEON_DOTPROD, .macs_per_cycle = 32, OW_I8_BODY};
