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

/* As assembly, and with one fixed register for the product. Otherwise gcc hoists the products, and
 * moves or spills the accumulators to make room. */
#ifdef __AVX512F__
#define PRODUCT "%%zmm15"
#else
#define PRODUCT "%%ymm15"
#endif

OW_INLINE vi multiply_add(vi acc, vi weights, vi a, bool is_narrow) {
    if (is_narrow)
        __asm__ volatile("vpmaddubsw %1, %2, " PRODUCT "\n\tvpaddw " PRODUCT ", %0, %0"
                         : "+v"(acc)
                         : "v"(a), "v"(weights)
                         : "xmm15");
    else
        __asm__ volatile("vpmaddwd %1, %2, " PRODUCT "\n\tvpaddd " PRODUCT ", %0, %0"
                         : "+v"(acc)
                         : "v"(a), "v"(weights)
                         : "xmm15");
    return acc;
}

OW_INLINE vi end_run(vi acc, bool is_narrow) {
    return is_narrow ? pair_products(acc, vi_splat(0x10001)) : acc;
}

#include "gemm/lowbit/tiles/body.h"

#endif
