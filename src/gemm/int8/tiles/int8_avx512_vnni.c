/* int8 micro-kernels on the 512-bit vpdpbusd. A group of 4 k on the 6 x 64 tile is 24 of them on 10
 * loads. */
#ifndef __AVX512VNNI__
#error "this file needs the flags of its tier"
#endif

enum { MR = 6, TILE_VECTORS = 4, DOT_ROWS = 6 };

#include "gemm/int8/tiles/vnni.h"

const ow_i8_tier ow_i8_avx512_vnni = {.isa = OW_ISA_AVX512_VNNI, .macs_per_cycle = 128, OW_I8_BODY};
