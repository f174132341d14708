/* int8 products on vpdpbusd: unsigned by signed bytes, with 4 cycles of latency. */
#ifndef OW_GEMM_INT8_TILES_VNNI_H
#define OW_GEMM_INT8_TILES_VNNI_H

#include "gemm/int8/tiles/x86.h"

enum { PARTS = 1 };

OW_INLINE vi weights_of(vi bytes, int part) {
    (void)part;
    return bytes;
}

/* As assembly, because gcc copies the accumulator around the intrinsic. Without the prefix it is
 * encoded for AVX-512. */
OW_INLINE vi multiply_add(vi acc, vi weights, vi a) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(weights), "v"(a));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(weights), "x"(a));
#endif
    return acc;
}

#include "gemm/int8/tiles/body.h"

#endif
