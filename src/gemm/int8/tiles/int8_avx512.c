#ifndef __AVX512BW__
#error "this file needs the flags of its tier"
#endif

enum { MR = 6, TILE_VECTORS = 4, DOT_ROWS = 4 };

#include "gemm/int8/tiles/widening.h"

const ow_i8_tier ow_i8_avx512 = {.isa = OW_ISA_AVX512, .macs_per_cycle = 32, OW_I8_BODY};
