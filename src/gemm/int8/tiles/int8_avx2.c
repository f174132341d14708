#ifndef __AVX2__
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tile.h"

enum { MR = OW_I8_AVX2_MR, TILE_VECTORS = 2, DOT_ROWS = 2 };

#include "gemm/int8/tiles/widening.h"

const ow_i8_tier ow_i8_avx2 = {
    .isa = OW_ISA_AVX2, .macs_per_cycle = 28, .weaver = &ow_i8_weaver_avx2, OW_I8_BODY};
