/* Low-bit products on x86 without VNNI. Narrow weights take vpmaddubsw into int16 sums. Others
 * would saturate it, so their even and odd k are widened for vpmaddwd. */
#ifndef OW_GEMM_LOWBIT_TILES_MADDUBS_H
#define OW_GEMM_LOWBIT_TILES_MADDUBS_H

#include "gemm/lowbit/tiles/x86.h"

enum { OFFSET = OW_LOWBIT_NARROW, NARROW_RUN = 32, WIDE_SIZE = 2 };

OW_INLINE vi begin_run(vi zeros, const ow_lowbit_run *run, bool is_narrow) {
    const vi sums = load_sums(run);
    return is_narrow ? (vi)((halves)zeros * (halves)sums) : pair_products(zeros, sums);
}

OW_INLINE vi weights_of(vi bytes, int part, bool is_narrow) {
    return is_narrow ? bytes : (vi)(part ? (halves)bytes >> 8 : (halves)bytes & 0xff);
}

/* As assembly, because gcc otherwise hoists the products and spills the accumulators. */
OW_INLINE vi multiply_add(vi acc, vi weights, vi a, bool is_narrow) {
    vi product;
    if (is_narrow)
        __asm__("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0"
                : "+v"(acc), "=&v"(product)
                : "v"(a), "v"(weights));
    else
        __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0"
                : "+v"(acc), "=&v"(product)
                : "v"(a), "v"(weights));
    return acc;
}

OW_INLINE vi end_run(vi acc, bool is_narrow) {
    return is_narrow ? pair_products(acc, vi_splat(0x10001)) : acc;
}

#include "gemm/lowbit/tiles/body.h"

#endif
