#include "bench/probes.h"

#include <immintrin.h>

/* The fastest exact form, that of woven tiles: vpmaddubsw, vpmaddwd, then vpaddd. */
double probe_int8_avx2(int64_t steps) {
    const __m256i a = _mm256_set1_epi32(0x1f5ae7c3), b = _mm256_set1_epi32(0x62e79439);
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i sum[PROBE_CHAINS] = {0}, product;
    for (int64_t step = 0; step < steps; step++) {
        OW_UNROLL
        for (int i = 0; i < PROBE_CHAINS; i++)
            __asm__ volatile("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                             : "+x"(sum[i]), "=&x"(product)
                             : "x"(a), "x"(b), "x"(ones));
    }
    return 2.0 * 32 * PROBE_CHAINS * (double)steps;
}
