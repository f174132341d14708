#ifndef __AVX2__
#error "this file needs the flags of its tier"
#endif

enum { MR = 5, TILE_VECTORS = 2, DOT_ROWS = 2 };

#include "gemm/int8/tiles/widening.h"

const ow_i8_tier ow_i8_avx2 = {.isa = OW_ISA_AVX2, .macs_per_cycle = 28, OW_I8_BODY};
