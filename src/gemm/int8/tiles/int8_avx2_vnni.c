/* int8 micro-kernels on the 256-bit vpdpbusd. A group of 4 k on the 6 x 16 tile is 12 of them on 8
 * loads. */
#ifndef __AVXVNNI__
#error "this file needs the flags of its tier"
#endif

enum { MR = 6, TILE_VECTORS = 2, DOT_ROWS = 2 };

#include "gemm/int8/tiles/vnni.h"

const ow_i8_tier ow_i8_avx2_vnni = {.isa = OW_ISA_AVX2_VNNI, .macs_per_cycle = 64, OW_I8_BODY};
