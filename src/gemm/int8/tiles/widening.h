/* int8 products on x86 without VNNI. vpmaddubsw could saturate, so both sides are widened to int16
 * for vpmaddwd, which is exact. A mask and a shift split B's bytes into the even and the odd k.
 * This suits any codes; woven_avx2.c is faster on most. */
#ifndef OW_GEMM_INT8_TILES_WIDENING_H
#define OW_GEMM_INT8_TILES_WIDENING_H

#include "gemm/int8/tiles/x86.h"

enum { PARTS = 2 };

OW_INLINE vi weights_of(vi bytes, int part) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vi))));
    return (vi)(part ? (halves)bytes >> 8 : (halves)bytes & 0xff);
}

/* As assembly, because gcc otherwise hoists the products and spills the accumulators. */
OW_INLINE vi multiply_add(vi acc, vi weights, vi a) {
    vi product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(acc), "=&v"(product)
            : "v"(a), "v"(weights));
    return acc;
}

#include "gemm/int8/tiles/body.h"

#endif
