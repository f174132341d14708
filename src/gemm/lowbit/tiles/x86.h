/* What the low-bit tiers of x86 share, on 256-bit or 512-bit vectors. A zero is an int16 in both
 * halves of its lane, where it meets the two sums of a run. See body.h. */
#ifndef OW_GEMM_LOWBIT_TILES_X86_H
#define OW_GEMM_LOWBIT_TILES_X86_H

#include "gemm/lowbit/tiles/decode.h"

enum { MR = VF_REGISTERS == 32 ? 6 : 5 };

typedef uint16_t halves __attribute__((vector_size(sizeof(vi))));

/* Hidden, or gcc multiplies by it with a shift and a subtraction. */
OW_INLINE vi splat_zero(int zero) {
    vi zeros = vi_splat(zero * 0x10001);
    __asm__ volatile("" : "+v"(zeros));
    return zeros;
}

/* An index with bit 7 set gives 0. On AVX2 it reads 8 bytes too many: other zeros, or codes. */
OW_INLINE vi load_zeros(const char *bytes) {
    return vi_look_up(vi_load_repeated(bytes), (vi)((vu)vi_lanes() * 0x10001 | 0x80008000));
}

OW_INLINE vi load_sums(const ow_lowbit_run *run) {
    int32_t both;
    memcpy(&both, run->sums, sizeof both);
    return vi_splat(both);
}

/* In each lane, the sum of the products of its two int16. */
OW_INLINE vi pair_products(vi a, vi b) {
#ifdef __AVX512F__
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

#endif
