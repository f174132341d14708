/* int8 tiles on the 256-bit vpdpbusd. A step of the 6 x 16 tile is 12 of them on 8 loads. */
#ifndef __AVXVNNI__
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8_x86.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 2, DOT_ROWS = 2, PARTS = 1 };

OW_INLINE vi weights_of(vi bytes, int part) {
    (void)part;
    return bytes;
}

/* As assembly, because gcc copies the accumulator around the intrinsic. Without the prefix it would
 * be encoded for AVX-512. */
OW_INLINE vi multiply_add(vi sum, vi weights, vi a) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(a));
    return sum;
}

#include "gemm/int8_body.h"

const ow_i8_tier ow_i8_avx2_vnni = {.isa = OW_ISA_AVX2_VNNI, .macs_per_cycle = 64, OW_I8_BODY};
