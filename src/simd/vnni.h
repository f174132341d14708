/* vpdpbusd, on the tier's vectors. It has 4 cycles of latency. */
#ifndef OW_SIMD_VNNI_H
#define OW_SIMD_VNNI_H

#include "simd/simd.h"

/* Each lane of `acc` plus the products of its 4 unsigned and signed bytes. As assembly, because gcc
 * copies the accumulator around the intrinsic. Without the prefix it is encoded for AVX-512. */
OW_INLINE vi vi_add_byte_products(vi acc, vi unsigned_bytes, vi signed_bytes) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return acc;
}

#endif
